//! dhat profiles, and the source lines that explain the difference between two of them.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fmt, fs, io};

use serde::{Deserialize, Serialize};

use super::METER;

/// Enough to get past the containers to a few of the runtime's own frames. Each costs time.
const FRAMES_RECORDED: usize = 12;
/// The allocating line and its callers.
const FRAMES_NAMED: usize = 4;

/// dhat allows one profiler in a process.
static TURN: Mutex<()> = Mutex::new(());

/// Profiles the runtime's allocations on this thread until it is dropped.
pub(crate) struct Profiler {
    _dhat: dhat::Profiler,
    _turn: MutexGuard<'static, ()>,
}

impl Profiler {
    /// The profile is written to `file`, if there is one, when the profiler is dropped.
    pub fn start(file: Option<&Path>) -> Self {
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let builder = dhat::Profiler::builder().trim_backtraces(Some(FRAMES_RECORDED));
        let dhat = match file {
            Some(file) => builder.file_name(file).build(),
            None => builder.testing().build(),
        };
        METER.with(|meter| meter.profiling.set(true));
        Self { _dhat: dhat, _turn: turn }
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        METER.with(|meter| meter.profiling.set(false));
    }
}

/// A line of the runtime whose allocations grew.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Site {
    /// The line, as `core/src/file.rs:12`.
    pub location: String,
    /// The lines of the runtime that called it, innermost first.
    pub callers: Vec<String>,
    /// How fast its live bytes grew.
    pub bytes_per_step: f64,
}

impl Site {
    /// Whether the pool asked the device for these bytes, which makes them tensor buffers.
    pub(crate) fn is_buffer(&self) -> bool {
        let is_pool = |line: &String| line.starts_with("core/src/device/pool.rs:");
        !is_pool(&self.location) && self.callers.first().is_some_and(is_pool)
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = crate::report::Figure(self.bytes_per_step);
        write!(f, "{bytes} bytes per step allocated at {}", self.location)?;
        self.callers.iter().try_for_each(|caller| write!(f, "\n      called from {caller}"))
    }
}

#[derive(Deserialize)]
struct Profile {
    #[serde(rename = "pps")]
    points: Vec<Point>,
    #[serde(rename = "ftbl")]
    frames: Vec<String>,
}

#[derive(Deserialize)]
struct Point {
    #[serde(rename = "eb")]
    bytes_at_end: i64,
    #[serde(rename = "fs")]
    frames: Vec<usize>,
}

/// The sites that hold more in the profile `late` than in `early`, `steps` before it, largest first.
/// Both must come from this process.
pub(crate) fn grown_sites(early: &Path, late: &Path, steps: u64) -> io::Result<Vec<Site>> {
    let mut growth = BTreeMap::<Vec<String>, i64>::new();
    for (file, sign) in [(early, -1), (late, 1)] {
        let profile: Profile = serde_json::from_slice(&fs::read(file)?)?;
        for point in profile.points.iter().filter(|point| point.bytes_at_end > 0) {
            let frames = point.frames.iter().filter_map(|&frame| profile.frames.get(frame));
            let mut addresses: Vec<_> = frames.filter_map(|frame| address(frame)).collect();
            // Inlined frames share an address.
            addresses.dedup();
            let mut lines: Vec<_> = addresses.into_iter().flat_map(runtime_lines).collect();
            lines.dedup();
            lines.truncate(FRAMES_NAMED);
            *growth.entry(lines).or_default() += sign * point.bytes_at_end;
        }
    }
    let site = |(lines, bytes): (Vec<String>, i64)| {
        let (location, callers) = lines.split_first().filter(|_| bytes > 0)?;
        let bytes_per_step = bytes as f64 / steps as f64;
        Some(Site { location: location.clone(), callers: callers.to_vec(), bytes_per_step })
    };
    let mut sites: Vec<_> = growth.into_iter().filter_map(site).collect();
    sites.sort_by(|a, b| b.bytes_per_step.total_cmp(&a.bytes_per_step));
    Ok(sites)
}

/// A frame reads `0x55d0: name (src/vec/mod.rs:1:2)`.
fn address(frame: &str) -> Option<usize> {
    usize::from_str_radix(frame.strip_prefix("0x")?.split_once(':')?.0, 16).ok()
}

/// dhat keeps three components of a path, too few to tell the runtime's `core` from Rust's, so the
/// address is resolved again.
fn runtime_lines(address: usize) -> Vec<String> {
    let mut lines = Vec::new();
    backtrace::resolve(address as *mut c_void, |symbol| {
        let path = symbol.filename().map(|path| path.to_string_lossy().replace('\\', "/"));
        if let (Some(file), Some(line @ 1..)) =
            (path.as_deref().and_then(runtime_file), symbol.lineno())
        {
            lines.push(format!("core/src/{file}:{line}"));
        }
    });
    lines
}

/// The part of a path below the runtime's `src`, in a checkout or in a registry's copy.
fn runtime_file(path: &str) -> Option<&str> {
    let (package, file) = path.rsplit_once("/src/")?;
    let folder = package.rsplit('/').next()?;
    let is_checkout = folder == "core" && !package.ends_with("library/core");
    (is_checkout || folder.starts_with("shardcheck-core-")).then_some(file)
}

#[cfg(test)]
mod tests {
    use super::runtime_file;

    #[test]
    fn only_the_runtimes_files_are_named() {
        assert_eq!(runtime_file("/home/a/src/x/core/src/layout/spec.rs"), Some("layout/spec.rs"));
        assert_eq!(runtime_file("/r/src/i/shardcheck-core-0.1.0/src/rank.rs"), Some("rank.rs"));
        assert_eq!(runtime_file("/rustc/59807/library/core/src/option.rs"), None);
        assert_eq!(runtime_file("/r/src/i/smallvec-1.16.7/src/lib.rs"), None);
    }
}
