//! A finding in the form that reports store, and the folder in which its reproducer is saved.

use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Key;
use crate::base::files::replace;
use crate::base::text::shell_word;

pub(crate) const SCRIPT_FILE: &str = "repro.py";

/// A finding as it is reported. It displays as a compiler's error does, and derefs to its [`Key`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReportedFinding {
    /// The kind and the cause, which identify the finding.
    #[serde(flatten)]
    pub key: Key,
    /// The headline, and then each note on a line of its own.
    pub message: String,
    /// The step of the loop or of the job at which it shows.
    pub step: Option<u64>,
    /// For a job, the lines of its source to look at, the most suspicious first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lines: Vec<SourceLine>,
    /// The given programs, the processes or the fuzz targets that showed it.
    pub found_in: Vec<String>,
    /// How many random programs or cases showed it, or 0 if they were not counted.
    #[serde(default)]
    pub hits: u64,
    /// The file that its case is saved to or, for a job, the folder of its records.
    pub path: String,
    /// The shell command that reproduces it.
    pub replay: String,
    /// Whether `--known` lists its cause, so that it does not fail the run.
    pub known: bool,
    /// The program that shows it. There is none for a finding in a job, or for a crash on fuzzer
    /// input that is not a program.
    #[serde(flatten, serialize_with = "write_case", deserialize_with = "read_case")]
    pub case: Option<SavedCase>,
}

/// A line of a job's source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceLine {
    /// The file, relative to the job's working directory or to `site-packages`.
    pub file: String,
    /// The line's number, from 1.
    pub line: u32,
    /// Its text.
    pub text: String,
    /// What happens there.
    pub label: String,
}

/// The program, or the call of one op, that shows a finding.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedCase {
    /// The text of the file at [`ReportedFinding::path`].
    pub program: String,
    /// The number of its statements, not counting `mesh`, `limits` and `for`.
    pub statements: usize,
    /// The line at which the finding shows.
    pub line: Option<u32>,
    /// The dtypes, shapes and placements of that line's operands.
    pub operands: Vec<String>,
    /// The line of the given program before it was shrunk, with marks under the expression at fault.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub written: Option<String>,
    /// For a finding in PyTorch. Its files are saved beside the program.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repro: Option<Repro>,
    /// From `ops`: the names in PyTorch's op database of all ops that show the finding.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ops: Vec<String>,
}

/// Version 1 of the JSON gives every finding the fields of a case, with empty values if it has none.
fn write_case<S: Serializer>(case: &Option<SavedCase>, serializer: S) -> Result<S::Ok, S::Error> {
    case.as_ref().unwrap_or(&SavedCase::default()).serialize(serializer)
}

fn read_case<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Option<SavedCase>, D::Error> {
    Ok(Some(SavedCase::deserialize(deserializer)?).filter(|case| !case.program.is_empty()))
}

/// A reproducer that needs only PyTorch, and the text of a bug report.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repro {
    /// `repro.py`, which fails while the bug exists.
    pub script: String,
    /// `issue.md`, with the version and the expected and actual result.
    pub issue: String,
}

impl Deref for ReportedFinding {
    type Target = Key;

    fn deref(&self) -> &Key {
        &self.key
    }
}

impl DerefMut for ReportedFinding {
    fn deref_mut(&mut self) -> &mut Key {
        &mut self.key
    }
}

impl ReportedFinding {
    /// A finding without a case, which `--known` does not excuse.
    pub fn new(key: Key, headline: &str, notes: &[String], path: String, replay: String) -> Self {
        let lines: Vec<_> =
            [headline].into_iter().chain(notes.iter().map(String::as_str)).collect();
        let message = lines.join("\n");
        Self {
            key,
            message,
            step: None,
            lines: Vec::new(),
            found_in: Vec::new(),
            hits: 0,
            path,
            replay,
            known: false,
            case: None,
        }
    }

    /// Where to save a case with these bytes: a file of this name, in a folder named after the cause.
    ///
    /// If that folder holds another case, or any of the user's files, the name gets a number. An
    /// earlier case may be the only result of a night's search, so it is never overwritten.
    pub fn free_path(out: &Path, cause: &str, file: &str, bytes: &[u8]) -> String {
        // A cause that was read from a report must not lead out of the folder.
        let cause = cause.replace(|each: char| !each.is_alphanumeric() && each != '_', "-");
        let mut folder = cause.clone();
        for number in 2u64.. {
            let path = out.join(&folder);
            let is_taken = match fs::read(path.join(file)) {
                Ok(other) => other != bytes,
                Err(_) => {
                    path.is_file()
                        || fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_some())
                }
            };
            if !is_taken {
                break;
            }
            folder = format!("{cause}-{number}");
        }
        out.join(folder).join(file).to_string_lossy().into_owned()
    }

    /// Writes the case atomically to its [`path`](Self::path), and the finding's text beside it.
    pub fn save(&self) -> io::Result<()> {
        self.case.iter().try_for_each(|case| self.save_bytes(case.program.as_bytes()))
    }

    /// As [`save`](Self::save), with these bytes for the case.
    pub fn save_bytes(&self, bytes: &[u8]) -> io::Result<()> {
        let path = Path::new(&self.path);
        replace(path, bytes)?;
        if let Some(repro) = self.repro() {
            replace(&path.with_file_name(SCRIPT_FILE), repro.script.as_bytes())?;
            replace(&path.with_file_name("issue.md"), repro.issue.as_bytes())?;
        }
        replace(&path.with_file_name("finding.txt"), format!("{self}\n").as_bytes())
    }

    /// Copies a finding of the report in `folder`, which may have been moved since, to `out`.
    pub fn copy_to(&self, folder: &Path, out: &Path) -> io::Result<Self> {
        let old = Path::new(&self.path);
        let file = old.file_name().unwrap_or_default().to_string_lossy();
        let bytes = match &self.case {
            Some(case) => case.program.clone().into_bytes(),
            None => {
                let case_folder = old.parent().and_then(Path::file_name).unwrap_or_default();
                fs::read(folder.join(case_folder).join(&*file))?
            }
        };
        let copy = self.moved_to(Self::free_path(out, &self.cause, &file, &bytes));
        copy.save_bytes(&bytes).map(|()| copy)
    }

    /// The same finding with its case at another path, which its replay command then names.
    #[must_use]
    pub fn moved_to(&self, path: String) -> Self {
        let replay = self.replay.replacen(&shell_word(&self.path), &shell_word(&path), 1);
        Self { path, replay, ..self.clone() }
    }

    /// The first line of the message, and the notes below it.
    pub(crate) fn headline_and_notes(&self) -> (&str, &str) {
        self.message.split_once('\n').unwrap_or((&self.message, ""))
    }

    /// Whether the program of this name showed the finding, at one of its lines or as a whole.
    pub fn was_found_in(&self, program: &str) -> bool {
        let mut rests = self.found_in.iter().filter_map(|place| place.strip_prefix(program));
        rests.any(|rest| rest.is_empty() || rest.starts_with(':'))
    }

    /// The script that shows the finding without shardcheck, if there is one.
    pub fn repro(&self) -> Option<&Repro> {
        self.case.as_ref()?.repro.as_ref()
    }

    /// The ops of PyTorch's op database that show the finding.
    pub fn ops(&self) -> &[String] {
        self.case.as_ref().map_or(&[], |case| &case.ops)
    }
}
