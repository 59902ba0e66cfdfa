//! The source lines behind a dhat profile, and behind the difference between two.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::path::Path;
use std::{fs, io};

use rustc_hash::FxHashMap;
use serde::Deserialize;
use shardcheck_report::growth::{HeapSite, Site};

/// How many lines a site names: the allocating line and its callers.
const FRAMES_NAMED: usize = 4;
/// The location of what the verifier allocates to drive the runtime.
const OUTSIDE: &str = "the verifier's inputs and replies";

const CLOSURE: &str = "a closure";

/// Where a runtime's source lies, so that a profile can name its lines.
#[derive(Debug)]
pub struct Sources {
    /// The folder of its sources: a whole path, or the end of one such as `core/src`.
    pub folder: &'static str,
    /// Its package, if it may be built from a registry's copy, in a folder such as `package-1.0.0/src`.
    pub package: Option<&'static str>,
    /// The paths below `folder` of the device layer. Its allocations are charged to the line that
    /// called it.
    pub device: &'static [&'static str],
    /// The paths below `folder` whose lines tell which feature asked for memory.
    pub features: &'static [&'static str],
    /// The paths below `folder` of the files that allocate tensors' buffers and nothing else.
    pub buffers: &'static [&'static str],
}

impl Sources {
    /// The sources in this folder, such as `concat!(env!("CARGO_MANIFEST_DIR"), "/src")`.
    pub const fn new(folder: &'static str) -> Self {
        Self { folder, package: None, device: &[], features: &[""], buffers: &[] }
    }

    /// The start of each site's name. It must not depend on where the runtime was built.
    fn name(&self) -> &str {
        let last = self.folder.strip_prefix('/').and_then(|path| path.rsplit('/').next());
        last.unwrap_or(self.folder)
    }

    fn is_in(&self, parts: &[&str], location: &str) -> bool {
        let file = location.get(self.name().len() + 1..).unwrap_or_default();
        parts.iter().any(|part| file.starts_with(part))
    }

    pub(crate) fn is_buffer(&self, site: &Site) -> bool {
        self.is_in(self.buffers, &site.location)
    }

    /// The innermost function of each feature's file among these callers. Line numbers are left
    /// out, so that two commits agree.
    fn features_among(&self, callers: &[Line]) -> String {
        let mut named: Vec<(&str, &str)> = Vec::new();
        for Line { location, function } in callers {
            let file = location.split(':').next().unwrap_or_default();
            let is_feature = self.is_in(self.features, location);
            if is_feature && function != CLOSURE && named.iter().all(|(own, _)| *own != file) {
                named.push((file, function));
            }
        }
        let named = named
            .iter()
            .take(FRAMES_NAMED - 1)
            .map(|(file, function)| format!("{function} in {file}"));
        named.collect::<Vec<_>>().join(", from ")
    }

    /// The part of a path below the runtime's folder, in a checkout or in a registry's copy.
    fn file<'a>(&self, path: &'a str) -> Option<&'a str> {
        let in_checkout = path.rsplit_once(&format!("{}/", self.folder)).filter(|(above, _)| {
            // Rust's own crates lie in `library`, and one of them is called `core`.
            (above.is_empty() || above.ends_with('/')) && !above.ends_with("library/")
        });
        let in_copy = path.rsplit_once("/src/").filter(|(above, _)| {
            let version =
                self.package.and_then(|package| above.rsplit('/').next()?.strip_prefix(package));
            version.is_some_and(|version| version.starts_with('-'))
        });
        in_checkout.or(in_copy).map(|(_, file)| file)
    }
}

#[derive(Deserialize)]
struct Stored {
    #[serde(rename = "pps")]
    points: Vec<Point>,
    #[serde(rename = "ftbl")]
    frames: Vec<String>,
}

#[derive(Deserialize)]
struct Point {
    #[serde(rename = "eb")]
    bytes_at_end: i64,
    #[serde(rename = "gb")]
    bytes_at_peak: u64,
    #[serde(rename = "tbk")]
    allocations: u64,
    #[serde(rename = "fs")]
    frames: Vec<usize>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Line {
    location: String,
    function: String,
}

/// Each call stack of a profile, with its lines in the runtime, innermost first.
pub(crate) struct Profile(Vec<(Point, Vec<Line>)>, &'static Sources);

impl Profile {
    /// Reads a dhat profile. It must come from this process, because its addresses are resolved
    /// here.
    pub fn read(file: &Path, sources: &'static Sources) -> io::Result<Self> {
        let Stored { points, frames } = serde_json::from_slice(&fs::read(file)?)?;
        let mut resolved = FxHashMap::default();
        let with_lines = |point: Point| {
            let texts = point.frames.iter().filter_map(|&frame| frames.get(frame));
            let mut addresses: Vec<_> = texts.filter_map(|frame| address(frame)).collect();
            // Inlined frames share an address.
            addresses.dedup();
            let mut lines = Vec::new();
            for at in addresses {
                lines.extend_from_slice(
                    resolved.entry(at).or_insert_with(|| runtime_lines(at, sources)),
                );
            }
            lines.dedup_by(|a, b| a.location == b.location);
            (point, lines)
        };
        Ok(Self(points.into_iter().map(with_lines).collect(), sources))
    }

    /// The sites that hold more than in the profile `early`, `steps` before this one, largest first.
    pub fn grown_since(&self, early: &Self, steps: u64) -> Vec<Site> {
        let mut growth = BTreeMap::<&[Line], i64>::new();
        for (profile, sign) in [(early, -1), (self, 1)] {
            for (point, lines) in &profile.0 {
                let named = &lines[..lines.len().min(FRAMES_NAMED)];
                *growth.entry(named).or_default() += sign * point.bytes_at_end;
            }
        }
        let site = |(lines, bytes): (&[Line], i64)| {
            let (Line { location, function }, callers) =
                lines.split_first().filter(|_| bytes > 0)?;
            Some(Site {
                location: location.clone(),
                callers: callers.iter().map(|caller| caller.location.clone()).collect(),
                function: (function != CLOSURE).then(|| function.clone()),
                bytes_per_step: bytes as f64 / steps as f64,
            })
        };
        let mut sites: Vec<_> = growth.into_iter().filter_map(site).collect();
        sites.sort_by(|a, b| b.bytes_per_step.total_cmp(&a.bytes_per_step));
        sites
    }

    /// Every site, the largest at the peak first.
    pub fn sites(&self) -> Vec<HeapSite> {
        let outside = Line { location: OUTSIDE.to_owned(), function: String::new() };
        let mut totals = BTreeMap::<&Line, HeapSite>::new();
        for (point, lines) in &self.0 {
            // All buffers come from one line of the device, which tells nothing.
            let is_device = |line: &Line| self.1.is_in(self.1.device, &line.location);
            let asker = lines.iter().position(|line| !is_device(line));
            let line = asker.map(|at| &lines[at]).or(lines.last()).unwrap_or(&outside);
            let site = totals.entry(line).or_insert_with(|| {
                let Line { location, function } = line.clone();
                HeapSite { location, function, ..HeapSite::default() }
            });
            site.peak_bytes += point.bytes_at_peak;
            site.allocations += point.allocations;
            if let Some(at) = asker.filter(|_| point.bytes_at_peak > 0) {
                let callers = self.1.features_among(&lines[at + 1..]);
                *site.peak_bytes_by_callers.entry(callers).or_default() += point.bytes_at_peak;
            }
        }
        let mut sites: Vec<_> = totals.into_values().collect();
        sites.sort_by_key(|site| std::cmp::Reverse(site.peak_bytes));
        sites
    }
}

/// A frame reads `0x55d0: name (src/vec/mod.rs:1:2)`.
fn address(frame: &str) -> Option<usize> {
    usize::from_str_radix(frame.strip_prefix("0x")?.split_once(':')?.0, 16).ok()
}

/// dhat keeps three components of a path, too few to tell the runtime's `core` from Rust's, so the
/// address is resolved again.
fn runtime_lines(address: usize, sources: &Sources) -> Vec<Line> {
    let mut lines = Vec::new();
    backtrace::resolve(address as *mut c_void, |symbol| {
        let path = symbol.filename().map(|path| path.to_string_lossy().replace('\\', "/"));
        if let (Some(file), Some(line @ 1..)) =
            (path.as_deref().and_then(|path| sources.file(path)), symbol.lineno())
        {
            let name = symbol.name().map(|name| format!("{name:#}")).unwrap_or_default();
            let function = plain_name(&name);
            lines.push(Line { location: format!("{}/{file}:{line}", sources.name()), function });
        }
    });
    lines
}

/// A function's name without its path or type arguments, which depend on whether it was inlined.
fn plain_name(symbol: &str) -> String {
    // The arrow in a function's type closes no bracket.
    let symbol = symbol.replace("->", "");
    let mut depth = 0usize;
    let mut pieces = symbol.split_inclusive(['<', '>']).filter_map(|piece| {
        let is_outside = depth == 0;
        match piece.chars().last() {
            Some('<') => depth += 1,
            Some('>') => depth = depth.saturating_sub(1),
            _ => {}
        }
        is_outside.then(|| piece.trim_end_matches('<'))
    });
    let path = pieces.by_ref().filter(|piece| !piece.is_empty()).last().unwrap_or_default();
    let name = path.rsplit("::").find(|name| !name.is_empty()).unwrap_or_default();
    if name.starts_with('{') { CLOSURE } else { name }.to_owned()
}

#[cfg(test)]
mod tests {
    use super::{Sources, plain_name};

    #[test]
    fn only_the_runtimes_files_are_named() {
        let sources = Sources { package: Some("shardcheck-core"), ..Sources::new("core/src") };
        let runtime_file = |path| sources.file(path);
        assert_eq!(runtime_file("/home/a/src/x/core/src/layout/spec.rs"), Some("layout/spec.rs"));
        assert_eq!(runtime_file("/r/src/i/shardcheck-core-0.1.0/src/rank.rs"), Some("rank.rs"));
        assert_eq!(runtime_file("/rustc/59807/library/core/src/option.rs"), None);
        assert_eq!(runtime_file("/r/src/i/smallvec-1.16.7/src/lib.rs"), None);
        let own = Sources::new("/home/a/mine/src");
        assert_eq!((own.name(), own.file("/home/a/mine/src/a/b.rs")), ("src", Some("a/b.rs")));
        assert_eq!(own.file("/r/src/i/smallvec-1.16.7/src/lib.rs"), None);
    }

    #[test]
    fn a_function_has_one_name_whether_or_not_it_is_inlined() {
        for symbol in [
            "run",
            "run<fn() -> a::B<C>>",
            "run<a::B<c::D>>",
            "a::b::Link::run",
            "<a::B as c::D<E>>::run",
        ] {
            assert_eq!(plain_name(symbol), "run");
        }
        assert_eq!(plain_name("a::run::{{closure}}"), plain_name("{closure#0}<a::B>"));
    }
}
