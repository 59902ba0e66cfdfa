//! A machine's folder: `job.json`, and a file of JSON lines from each process that the probe saw.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::base::files::{MOST_JSON_BYTES, read_at_most, replace};
use crate::report::ReportError;

pub const JOB_FILE: &str = "job.json";

/// Empties the folder, and unpacks the probe into a temporary one within it.
pub fn prepare(folder: &Path) -> Result<TempDir, ReportError> {
    let prepare = || {
        _ = fs::remove_dir_all(folder);
        fs::create_dir_all(folder)?;
        let probe =
            tempfile::Builder::new().prefix("probe").tempdir_in(std::path::absolute(folder)?)?;
        crate::python::unpack(probe.path()).map(|()| probe)
    };
    prepare().map_err(ReportError::writing(folder))
}

pub fn unreadable(path: &Path, reason: impl ToString) -> ReportError {
    ReportError::Unreadable { path: path.to_owned(), reason: reason.to_string() }
}

/// In order of name.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>, ReportError> {
    let entries = fs::read_dir(folder).map_err(|error| unreadable(folder, error))?;
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    Ok(paths)
}

/// The processes' files.
pub fn journals(folder: &Path) -> Result<impl Iterator<Item = PathBuf>, ReportError> {
    Ok(entries(folder)?.into_iter().filter(|path| path.extension().is_some_and(|it| it == "jsonl")))
}

/// It changes whenever a line is added.
pub fn size(folder: &Path) -> u64 {
    journals(folder)
        .into_iter()
        .flatten()
        .filter_map(|path| Some(path.metadata().ok()?.len()))
        .sum()
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, ReportError> {
    let bytes = read_at_most(path, MOST_JSON_BYTES).map_err(|error| unreadable(path, error))?;
    serde_json::from_slice(&bytes).map_err(|error| unreadable(path, error))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<(), ReportError> {
    let bytes = serde_json::to_vec(value).map_err(io::Error::from);
    bytes.and_then(|bytes| replace(path, &bytes)).map_err(ReportError::writing(path))
}

/// A kill may have cut the last line short, or even the first.
pub fn read_lines<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>, ReportError> {
    let bytes = fs::read(path).map_err(|error| unreadable(path, error))?;
    let lines = bytes.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
    lines
        .map(|line| serde_json::from_slice(line).map_err(|error| unreadable(path, error)))
        .collect()
}

/// Leaves `target` with a copy of each machine's folder and no other. They may lie in it already.
pub fn gather(machines: &[&Path], target: &Path) -> io::Result<()> {
    fs::create_dir_all(target)?;
    let draft = tempfile::tempdir_in(fs::canonicalize(target.join(".."))?)?;
    let copies = draft.path().join("copies");
    fs::create_dir(&copies)?;
    for (index, machine) in machines.iter().enumerate() {
        let mut copy = copies.join(machine.file_name().unwrap_or_default());
        if copy.exists() {
            copy.add_extension(index.to_string());
        }
        fs::create_dir(&copy)?;
        for entry in fs::read_dir(machine)? {
            let entry = entry?;
            if entry.path().is_file() {
                fs::copy(entry.path(), copy.join(entry.file_name()))?;
            }
        }
    }
    fs::rename(target, draft.path().join("earlier"))?;
    fs::rename(copies, target)
}
