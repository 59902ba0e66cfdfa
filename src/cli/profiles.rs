//! The heap profiles that dhat writes into `--out`.

use std::path::{Path, PathBuf};
use std::{fs, io};

use shardcheck_report::{ReportError, Status, Workload};

const MAIN_PROFILE: &str = "dhat-heap.json";

/// The profile that CI uploads, and that dhat's viewer opens by default.
pub fn main(out: &Path) -> PathBuf {
    out.join(MAIN_PROFILE)
}

/// The profile of the workload with this index in the report.
pub fn of_workload(out: &Path, workload: usize) -> PathBuf {
    out.join(format!("dhat-heap-{}.json", workload + 1))
}

/// Removes the profiles of an earlier run, which must not pass for this one's.
pub fn remove_earlier(out: &Path) -> Result<(), ReportError> {
    let failed = ReportError::writing(out);
    let entries = fs::read_dir(out).map_err(&failed)?.flatten();
    let named = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_profile));
    let profiles: Vec<_> = named.map(|entry| entry.path()).collect();
    if let Some(path) = profiles.iter().find(|path| !is_own_profile(path)) {
        return Err(ReportError::Foreign { path: path.clone() });
    }
    profiles.iter().try_for_each(fs::remove_file).map_err(failed)
}

/// The main profile is that of the first workload that failed, or else of the first workload.
pub fn choose_main(out: &Path, workloads: &[Workload]) -> io::Result<()> {
    let failed = workloads.iter().position(|workload| workload.verdict == Status::Fail);
    let chosen = of_workload(out, failed.unwrap_or(0));
    match workloads.len() {
        _ if !chosen.exists() => Ok(()),
        0 => Ok(()),
        1 => fs::rename(chosen, main(out)),
        _ => fs::copy(chosen, main(out)).map(drop),
    }
}

fn is_profile(file_name: &str) -> bool {
    let number = file_name.strip_prefix("dhat-heap-").and_then(|rest| rest.strip_suffix(".json"));
    file_name == MAIN_PROFILE || number.is_some_and(|number| number.parse::<usize>().is_ok())
}

/// dhat gives every program's profile this name. Ours has shardcheck in its command or its frames, or
/// was written by this binary.
fn is_own_profile(path: &Path) -> bool {
    let text = fs::read_to_string(path);
    let binary = std::env::args_os().next().map(PathBuf::from).unwrap_or_default();
    let is_of_binary = |text: &str| {
        let profile: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
        let command = profile["cmd"].as_str().and_then(|line| line.split(' ').next());
        command.is_some_and(|command| Path::new(command).file_name() == binary.file_name())
    };
    text.is_ok_and(|text| {
        text.is_empty() || text.contains(env!("CARGO_PKG_NAME")) || is_of_binary(&text)
    })
}
