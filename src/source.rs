//! Programs from files, folders and the bundled workloads.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use shardcheck_model::limits::MAX_FILE_BYTES;
use shardcheck_model::{Diagnostic, Position, Program, SourceMap};

use shardcheck_report::base::files::holds_report;
use shardcheck_report::base::text::{Excerpt, MAX_QUOTED_CHARS, printable};
use shardcheck_verify::program::ILL_SHAPED_MARK;

macro_rules! workloads {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../workloads/", $name, ".shard")))),*]
    };
}

const WORKLOADS: &[(&str, &str)] = workloads![
    "fsdp-adamw",
    "fsdp-foreach-uneven",
    "changing-shapes",
    "transformer",
    "llama",
    "annealed-metric"
];

/// A parsed program with its text.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Source {
    /// Its path, or its name as a bundled workload.
    pub name: String,
    /// Its text.
    pub text: String,
    /// The program, which is yet to be validated.
    pub program: Program,
    map: SourceMap,
}

/// Why a program could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SourceError {
    /// A file or folder cannot be read.
    #[error("cannot read {}: {error}", path.display())]
    Io {
        /// Its path.
        path: PathBuf,
        /// The reason.
        error: io::Error,
    },
    /// It is neither a file nor a bundled workload.
    #[error("{}: no such file, and the bundled workloads are {}", .0.display(), workload_names())]
    NotFound(PathBuf),
    /// A folder holds no program.
    #[error("{} holds no .shard file", .0.display())]
    Empty(PathBuf),
    /// The text is not a valid program.
    #[error("{}\n{excerpt}", diagnostic.message)]
    Invalid {
        /// The mistake.
        diagnostic: Diagnostic,
        /// The file, line and column, with the line quoted.
        excerpt: String,
    },
}

fn workload_names() -> String {
    WORKLOADS.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
}

/// The first mistake, with the others below its excerpt.
fn invalid(name: &str, text: &str, diagnostic: Diagnostic, others: &[Diagnostic]) -> SourceError {
    let quote = |mistake: &Diagnostic| {
        let Position { line, column } = mistake.position;
        let (line, column) = (Some(line), Some(column));
        Excerpt { path: name, text, line, column, ..Excerpt::default() }.render()
    };
    let headed =
        |other: &Diagnostic| format!("\nerror: {}\n{}", printable(&other.message), quote(other));
    let excerpt = quote(&diagnostic) + &others.iter().map(headed).collect::<String>();
    SourceError::Invalid { excerpt, diagnostic }
}

impl Source {
    /// Parses the contents of a file.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self, SourceError> {
        let text = Program::decode(bytes).map_err(|mistake| invalid(name, "", mistake, &[]))?;
        let (program, map) = SourceMap::parse(&text);
        let source = Self { name: name.to_owned(), text, program, map };
        match source.map.syntax_mistakes.first() {
            Some(mistake) => Err(source.refuse(mistake.clone())),
            None => Ok(source),
        }
    }

    /// The workloads that are built into the crate.
    pub fn bundled() -> impl Iterator<Item = Result<Self, SourceError>> {
        WORKLOADS.iter().map(|(name, text)| Self::parse(name, text.as_bytes()))
    }

    /// Reads a file or, if there is none at that path, the bundled workload of that name.
    pub fn open(path: &Path) -> Result<Self, SourceError> {
        let bundled = WORKLOADS.iter().find(|(name, _)| path == Path::new(name));
        if let Some((name, text)) = bundled.filter(|_| !path.is_file()) {
            return Self::parse(name, text.as_bytes());
        }
        let mut bytes = Vec::new();
        // One byte more than the limit is enough for the parser to refuse a file.
        let read = |file: File| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes);
        File::open(path).and_then(read).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => SourceError::NotFound(path.to_owned()),
            _ => SourceError::Io { path: path.to_owned(), error },
        })?;
        Self::parse(&path.to_string_lossy(), &bytes)
    }

    /// As [`open`](Self::open), but a folder gives every `.shard` file below it, in order of path.
    /// The output folders of earlier runs below it are left out.
    pub fn open_all(path: &Path) -> Result<Vec<Self>, SourceError> {
        if !path.is_dir() {
            return Ok(vec![Self::open(path)?]);
        }
        let mut files = Vec::new();
        find_programs(path, &mut files)?;
        if files.is_empty() {
            return Err(SourceError::Empty(path.to_owned()));
        }
        files.sort();
        files.iter().map(|file| Self::open(file)).collect()
    }

    /// Whether the text says that some statements are ill-shaped on purpose.
    pub fn is_ill_shaped(&self) -> bool {
        self.text.lines().any(|line| line.trim() == ILL_SHAPED_MARK)
    }

    /// Refuses the program for the mistake that `validate` finds, unless it is made on purpose.
    pub fn check(
        &self,
        validate: fn(&Program) -> Result<(), Diagnostic>,
    ) -> Result<(), SourceError> {
        match validate(&self.program) {
            Err(mistake) if !(mistake.cause.binds_runtimes() && self.is_ill_shaped()) => {
                Err(self.refuse(mistake))
            }
            _ => Ok(()),
        }
    }

    /// The error for one mistake in this program, which also lists its others.
    pub fn refuse(&self, mistake: Diagnostic) -> SourceError {
        let Self { name, text, program, map } = self;
        let (mut all, is_ill_shaped) = (map.mistakes(text, program), self.is_ill_shaped());
        all.retain(|other| {
            other.position == mistake.position || !(is_ill_shaped && other.cause.binds_runtimes())
        });
        let is_listed = all.iter().any(|other| other.position == mistake.position);
        match all.split_first().filter(|_| is_listed) {
            Some((first, others)) => invalid(name, text, first.clone(), others),
            None => invalid(name, text, mistake, &[]),
        }
    }

    /// The line that a statement comes from with its expression marked, unless the line is just that statement.
    pub fn quote(&self, index: usize) -> Option<String> {
        let statement = self.program.statements().nth(index)?;
        let bytes = self.map.spans.get(index)?.clone();
        let start = self.text[..bytes.start].rfind('\n').map_or(0, |at| at + 1);
        let (line, expression) =
            (self.text[start..].lines().next()?, self.text[bytes.clone()].lines().next()?);
        let width = |text: &str| text.chars().count();
        let before = width(self.text[start..bytes.start].trim_start());
        let marks = " ".repeat(before) + &"^".repeat(width(expression));
        let is_plain = line.contains(&statement.to_string());
        (!is_plain && width(line) <= MAX_QUOTED_CHARS)
            .then(|| format!("{}\n{marks}", printable(line.trim())))
    }
}

fn find_programs(folder: &Path, files: &mut Vec<PathBuf>) -> Result<(), SourceError> {
    let unreadable = |error| SourceError::Io { path: folder.to_owned(), error };
    for entry in fs::read_dir(folder).map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        let path = entry.path();
        // A link to a folder is not followed, since it may form a cycle.
        if entry.file_type().map_err(unreadable)?.is_dir() {
            if !holds_report(&path) {
                find_programs(&path, files)?;
            }
        } else if path.extension().is_some_and(|extension| extension == "shard") {
            files.push(path);
        }
    }
    Ok(())
}
