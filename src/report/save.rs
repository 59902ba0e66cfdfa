//! Turns a case into a file and a command that shows it again.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use shardcheck_model::Program;

use super::Filed;
use crate::source::ILL_SHAPED_MARK;
use crate::{Case, Options, TargetKind};

/// The command that shows a finding again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Replay {
    /// `shardcheck run`
    Run,
    /// `shardcheck leak`
    Leak,
    /// `shardcheck bench`
    Bench,
}

impl Filed {
    /// Describes a case that [`save`](Self::save) will put into a folder of its own under `out`.
    pub fn new(case: &Case, replay: Replay, options: &Options, out: &Path) -> Self {
        let Case { program, finding, seed, ill_shaped } = case;
        let mut text = program.to_string();
        let printed = Program::parse(&text).ok();
        let line = finding
            .statement
            .zip(printed.as_ref())
            .and_then(|(index, printed)| Some(printed.statements().nth(index)?.position.line));
        if *ill_shaped {
            text += &format!("{ILL_SHAPED_MARK}\n");
        }
        let path = free_path(out, &finding.cause, &text).to_string_lossy().into_owned();
        let notes = finding.notes.iter().map(String::as_str);
        Self {
            kind: finding.kind,
            cause: finding.cause.clone(),
            message: [finding.message.as_str()]
                .into_iter()
                .chain(notes)
                .collect::<Vec<_>>()
                .join("\n"),
            program: text,
            statements: program.statements().count(),
            line,
            step: finding.step,
            operands: finding.operands.clone(),
            found_in: Vec::new(),
            replay: command(replay, &path, *seed, options),
            path,
        }
    }

    /// Writes the program to its [`path`](Self::path), whole or not at all, and the finding beside it.
    pub fn save(&self) -> io::Result<()> {
        let path = Path::new(&self.path);
        let folder = path.parent().unwrap_or(Path::new("."));
        std::fs::create_dir_all(folder)?;
        let partial = path.with_extension("partial");
        std::fs::write(&partial, &self.program)?;
        std::fs::rename(&partial, path)?;
        writeln!(std::fs::File::create(folder.join("finding.txt"))?, "{self}")
    }
}

/// A folder that holds another program is kept: it may be all that is left of a night's search.
fn free_path(out: &Path, cause: &str, text: &str) -> PathBuf {
    let mut folder = cause.to_owned();
    for number in 2u64.. {
        match std::fs::read(out.join(&folder).join("program.shard")) {
            Ok(other) if other != text.as_bytes() => folder = format!("{cause}-{number}"),
            _ => break,
        }
    }
    out.join(folder).join("program.shard")
}

fn command(replay: Replay, path: &str, seed: u64, options: &Options) -> String {
    let verb = match replay {
        Replay::Run => "run",
        Replay::Leak => "leak",
        Replay::Bench => "bench",
    };
    let path = if path.starts_with('-') { format!("./{path}") } else { path.to_owned() };
    // Only a NUL cannot be quoted, and no path has one.
    let mut command = format!("shardcheck {verb} {}", shlex::try_quote(&path).unwrap_or_default());
    if options.target != TargetKind::default() {
        command += &format!(" --target {}", options.target.name());
    }
    if seed != 0 {
        command += &format!(" --seed {seed}");
    }
    if let Some(fault) = options.fault {
        command += &format!(" --inject {}", fault.name());
    }
    command
}
