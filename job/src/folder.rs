//! A machine's folder: `job.json`, a file of JSON lines from each process that the probe saw, and
//! the small files through which the probes and the command talk to each other.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use shardcheck_report::ReportError;
use shardcheck_report::base::files::{DRAFT_SUFFIX, MOST_JSON_BYTES, read_at_most, replace};

/// The folders in `--out` that hold the machines' folders, for `audit`, for `watch`, and for
/// each of the two runs of `resume`.
pub const AUDIT: &str = "audit";
pub const SAMPLES: &str = "samples";
pub const FIRST_RUN: &str = "first-run";
pub const SECOND_RUN: &str = "second-run";
pub const RECORDS: [&str; 4] = [AUDIT, SAMPLES, FIRST_RUN, SECOND_RUN];
pub const JOB_FILE: &str = "job.json";
/// The command holds a lock on this file for as long as it runs.
pub const LOCK_FILE: &str = "lock";
/// Starts the name of the folder into which the probe is unpacked.
pub const PROBE_PREFIX: &str = "probe";
/// A process's files are named `HOST-PID.EXTENSION`.
const PROCESS_EXTENSIONS: [&str; 8] =
    ["stand", "life", "gone", "draft", "saves", "problem", "loaded", "refused"];

/// A signal between the probes and the command, sent by creating an empty file. `folder.py` has the
/// same names.
#[derive(Clone, Copy)]
pub enum Flag {
    /// From a rank: it has taken its last step, and waits to be killed.
    Held,
    /// From a rank: the audited steps are over, and the job keeps running.
    Audited,
    /// From a rank: an allocation has failed.
    OutOfMemory,
    /// From the command of another machine, or from a process that must not go on: the job is to
    /// be ended.
    EndWanted,
    /// To the probes: report the saves that are under way.
    Ending,
    /// To the held ranks: this machine's saves are over.
    Saved,
    /// To the held ranks that are still alive: kill yourselves.
    Ended,
    /// To the audited ranks: stop waiting for the others, which hang.
    Release,
}

const FLAG_NAMES: [&str; 8] =
    ["held", "audited", "out-of-memory", "end-wanted", "ending", "saved", "ended", "release"];

impl Flag {
    pub fn is_set(self, folder: &Path) -> bool {
        folder.join(FLAG_NAMES[self as usize]).exists()
    }

    /// Errors are ignored: the disk may be full, so every wait for a flag has a time limit.
    pub fn set(self, folder: &Path) {
        _ = fs::write(folder.join(FLAG_NAMES[self as usize]), "");
    }
}

pub fn unreadable(path: &Path, reason: impl ToString) -> ReportError {
    ReportError::Unreadable { path: path.to_owned(), reason: reason.to_string() }
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// A folder's entries, sorted by name, without hidden files such as macOS's `.DS_Store` and
/// `._NAME`.
fn entries(folder: &Path) -> Result<Vec<PathBuf>, ReportError> {
    let entries = fs::read_dir(folder).map_err(|error| unreadable(folder, error))?;
    let paths = entries.flatten().map(|entry| entry.path());
    let mut paths: Vec<_> = paths.filter(|path| !name_of(path).starts_with('.')).collect();
    paths.sort();
    Ok(paths)
}

pub fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let mut paths = entries(folder).unwrap_or_default();
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths
}

/// The *journals* in a machine's folder: each process appends its records to one, as JSON lines.
pub fn journals(folder: &Path) -> Vec<PathBuf> {
    files(folder, "jsonl")
}

pub fn subfolders(folder: &Path) -> Vec<PathBuf> {
    entries(folder).unwrap_or_default()
}

/// The machines' folders in one of the [`RECORDS`]. Whatever else is there is the user's.
pub fn machines(records: &Path) -> Result<Vec<PathBuf>, ReportError> {
    let mut folders = entries(records)?;
    let is_written =
        |path: &PathBuf| is_own(path) && path.metadata().is_ok_and(|file| file.len() > 0);
    folders
        .retain(|folder| is_own(&folder.join(JOB_FILE)) || journals(folder).iter().any(is_written));
    Ok(folders)
}

/// The machines' folders in `records` of each of these `--out` folders.
pub fn machines_in(outs: &[impl AsRef<Path>], records: &str) -> Result<Vec<PathBuf>, ReportError> {
    let each = outs.iter().map(|out| machines(&out.as_ref().join(records)));
    Ok(each.collect::<Result<Vec<_>, _>>()?.concat())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, ReportError> {
    let bytes = read_at_most(path, MOST_JSON_BYTES).map_err(|error| unreadable(path, error))?;
    serde_json::from_slice(&bytes).map_err(|error| unreadable(path, error))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<(), ReportError> {
    let bytes = serde_json::to_vec(value).map_err(io::Error::from);
    bytes.and_then(|bytes| replace(path, &bytes)).map_err(ReportError::writing(path))
}

/// Reads a journal. An incomplete last line is ignored, because the process may have been killed
/// while it wrote.
pub fn read_lines<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>, ReportError> {
    let bytes = fs::read(path).map_err(|error| unreadable(path, error))?;
    let lines = bytes.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
    lines
        .map(|line| serde_json::from_slice(line).map_err(|error| unreadable(path, error)))
        .collect()
}

/// Whether shardcheck wrote this entry of a machine's folder.
fn is_own(path: &Path) -> bool {
    #[derive(Deserialize)]
    #[expect(dead_code, reason = "only their presence matters")]
    struct JobFields {
        command: IgnoredAny,
        host: IgnoredAny,
        seconds: IgnoredAny,
    }
    const JOURNAL_START: &[u8] = br#"{"process":{"version":"#;
    let name = name_of(path);
    let extension = name.rsplit('.').next().unwrap_or_default();
    if name == JOB_FILE {
        read_json::<JobFields>(path).is_ok()
    } else if name == LOCK_FILE || FLAG_NAMES.contains(&&*name) {
        path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0)
    } else if extension == "jsonl" {
        let mut start = Vec::new();
        let read =
            |file: fs::File| file.take(2 * JOURNAL_START.len() as u64).read_to_end(&mut start);
        let was_read = fs::File::open(path).and_then(read).is_ok();
        start.retain(|&byte| byte != b' ');
        // A killed process may have written less than the first bytes. Its journal is then
        // recognized by the process id in its name.
        let has_id = name.split(['-', '.']).skip(1).any(|part| part.parse::<u32>().is_ok());
        was_read
            && (start.starts_with(JOURNAL_START) || (has_id && JOURNAL_START.starts_with(&start)))
    } else if path.is_dir() {
        name.starts_with(PROBE_PREFIX) && path.join("_shardcheck").is_dir()
    } else {
        let stem =
            name.trim_end_matches(|letter: char| letter.is_ascii_lowercase() || letter == '.');
        let is_of_a_process = stem.ends_with(|last: char| last.is_ascii_digit());
        (is_of_a_process && PROCESS_EXTENSIONS.contains(&extension))
            || (name.starts_with(".tmp") && name.ends_with(DRAFT_SUFFIX))
    }
}

/// Refuses a folder with a file of the user's that would be replaced, or read as a record.
pub fn require_own(folder: &Path) -> Result<(), ReportError> {
    let named = FLAG_NAMES.iter().chain(&[JOB_FILE, LOCK_FILE]).map(|name| folder.join(name));
    let mut used = named.chain(journals(folder)).filter(|path| path.exists());
    used.find(|path| !is_own(path)).map_or(Ok(()), |path| Err(ReportError::Foreign { path }))
}

/// Removes what shardcheck wrote to a machine's folder, and the folder if nothing else is in it.
pub fn clear(folder: &Path) -> Result<(), ReportError> {
    for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let removed = match path.is_dir() {
            _ if !is_own(&path) => continue,
            true => fs::remove_dir_all(&path),
            false => fs::remove_file(&path),
        };
        match removed {
            Err(error) if path.exists() => return Err(ReportError::writing(&path)(error)),
            _ => {}
        }
    }
    _ = fs::remove_dir(folder);
    Ok(())
}

/// Replaces the machines' folders in `records` with copies of `sources`, which may themselves be
/// inside `records`.
pub fn gather(sources: &[&Path], records: &Path) -> Result<(), ReportError> {
    let mut targets: Vec<PathBuf> = Vec::new();
    for (index, source) in sources.iter().enumerate() {
        let mut target = records.join(name_of(source));
        if targets.contains(&target) {
            target.add_extension(index.to_string());
        }
        require_own(&target)?;
        targets.push(target);
    }
    let failed = ReportError::writing(records);
    fs::create_dir_all(records).map_err(&failed)?;
    let draft = tempfile::tempdir_in(records).map_err(&failed)?;
    let mut copies = Vec::new();
    for (source, target) in sources.iter().zip(&targets) {
        for file in entries(source)?.iter().filter(|path| path.is_file() && is_own(path)) {
            let copy = draft.path().join(copies.len().to_string());
            fs::copy(file, &copy).map_err(&failed)?;
            copies.push((copy, target, name_of(file)));
        }
    }
    machines(records)?.iter().try_for_each(|earlier| clear(earlier))?;
    let place = |(copy, target, name): (PathBuf, &PathBuf, String)| {
        fs::create_dir_all(target).and_then(|()| fs::rename(copy, target.join(name)))
    };
    copies.into_iter().try_for_each(place).map_err(failed)
}
