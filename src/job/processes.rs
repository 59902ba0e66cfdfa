//! What Linux says of running processes.

use std::path::PathBuf;
use std::{fs, io};

/// Among the fields of `stat` that follow the name.
const PARENT: usize = 1;
const USER_AND_SYSTEM_TICKS: [usize; 2] = [11, 12];
const RESIDENT_PAGES: usize = 21;

#[derive(Clone, Copy)]
pub struct Process {
    pub pid: u32,
}

pub fn children(parent: u32) -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let all = entries
        .filter_map(|entry| Some(Process { pid: entry.file_name().to_str()?.parse().ok()? }));
    all.filter(|process| process.stat(PARENT) == Some(parent.into())).collect()
}

/// A process and all under it, each after its parent.
pub fn family(pid: u32) -> Vec<Process> {
    let mut family = Vec::from_iter(Some(Process { pid }).filter(|it| it.stat(PARENT).is_some()));
    let mut next = 0;
    while let Some(parent) = family.get(next) {
        family.extend(children(parent.pid));
        next += 1;
    }
    family
}

impl Process {
    pub fn folder(self) -> PathBuf {
        format!("/proc/{}", self.pid).into()
    }

    fn text(self, file: &str) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.folder().join(file))?).into_owned())
    }

    fn stat(self, field: usize) -> Option<u64> {
        self.text("stat").ok()?.rsplit_once(')')?.1.split_whitespace().nth(field)?.parse().ok()
    }

    /// The processor time of all its threads.
    pub fn ticks(self) -> Option<u64> {
        USER_AND_SYSTEM_TICKS.into_iter().map(|field| self.stat(field)).sum()
    }

    pub fn resident_bytes(self) -> Option<i64> {
        Some((self.stat(RESIDENT_PAGES)? * rustix::param::page_size() as u64) as i64)
    }

    /// As it was when the process started.
    pub fn variable(self, name: &str) -> Option<String> {
        let variables = self.text("environ").ok()?;
        variables
            .split('\0')
            .find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    }

    pub fn command(self) -> String {
        self.text("cmdline").unwrap_or_default().replace('\0', " ")
    }

    /// It fails only for want of permission.
    pub fn is_python(self) -> io::Result<bool> {
        match fs::read_link(self.folder().join("exe")) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(error),
            path => Ok(path.is_ok_and(|it| {
                it.file_name().is_some_and(|it| it.to_string_lossy().starts_with("python"))
            })),
        }
    }
}
