//! The known bugs of PyTorch, one for each file in `catalogue/`.

use std::sync::LazyLock;

use include_dir::{Dir, include_dir};
use serde::Deserialize;

use crate::{Key, Kind, Root};

static FILES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/catalogue");

/// One known bug. `docs/pytorch-findings.md` describes the keys of its file.
#[derive(Debug, Deserialize)]
pub struct Entry {
    /// The file's name without its extension.
    #[serde(skip)]
    pub name: &'static str,
    /// The file's contents. Unless it has a `program`, the file is also a case for `ops --case`.
    #[serde(skip)]
    pub text: &'static str,
    /// The bug in one line.
    pub title: String,
    /// The kind of finding that the bug causes.
    pub kind: Kind,
    /// The number of its issue or pull request in pytorch/pytorch.
    pub upstream: Option<u32>,
    /// The numbers of those that are about a similar bug, or the same code.
    #[serde(default)]
    pub related: Vec<u32>,
    /// The tested versions that have the bug. All lists of versions are in ascending order.
    pub affected: Vec<String>,
    /// The tested versions that do not have it.
    #[serde(default)]
    pub free: Vec<String>,
    /// The tested versions that raise an error instead.
    #[serde(default)]
    pub refused: Vec<String>,
    /// The op and the placements that trigger it.
    pub root: Option<Root>,
    /// The roots of other ops that make the same mistake.
    #[serde(default)]
    also: Vec<Root>,
    /// For a bug without a root of its own: the start of its findings' causes.
    cause: Option<String>,
    /// The texts that such a finding or its shrunk program must all have, since other bugs share its cause.
    #[serde(default)]
    evidence: Vec<String>,
    /// The ops and placements that expose a job to the bug, where they differ from its roots.
    pub meets: Option<Vec<Root>>,
    /// For a leak: the Python function that allocates the memory.
    pub leaks_in: Option<String>,
    /// A `.shard` program that shows the bug, if one op's call does not.
    pub program: Option<String>,
}

/// All known bugs.
pub fn entries() -> &'static [Entry] {
    static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| {
        let read = |file: &'static include_dir::File<'_>| {
            let (name, text) = file.path().file_stem()?.to_str().zip(file.contents_utf8())?;
            Some(Entry { name, text, ..basic_toml::from_str(text).ok()? })
        };
        FILES.files().map(|file| read(file).expect("a test reads the catalogue")).collect()
    });
    &ENTRIES
}

/// The known bug that a finding shows, unless this version is known not to have it.
pub fn of(finding: &Key, version: &str) -> Option<&'static Entry> {
    let shows = |entry: &&Entry| {
        let is_rooted =
            finding.root.as_ref().is_some_and(|root| entry.roots().any(|known| known.covers(root)));
        is_rooted && entry.kind.is_loud() == finding.kind.is_loud()
            || entry.is_allocator_of(finding)
            || entry.has_evidence_in(finding, version)
    };
    let closeness = |entry: &&Entry| {
        let is_allocator = entry.is_allocator_of(finding);
        let traits = entry.root.as_ref().map(|root| root.traits.len());
        (entry.affects(version), is_allocator, entry.cause.is_some(), entry.evidence.len(), traits)
    };
    entries().iter().filter(|entry| !entry.spares(version)).filter(shows).max_by_key(closeness)
}

/// Adds a note that names the known bug which a finding shows, if any.
pub fn name(finding: &Key, notes: &mut Vec<String>, version: Option<&str>) {
    let note = of(finding, version.unwrap_or_default()).map(Entry::note);
    // A leak's notes are long, and those of a crash start with its error.
    let at = if finding.kind == Kind::Leak { 0 } else { notes.len() };
    notes.splice(at..at, note);
}

/// The numbers of a version such as `2.10.0+cpu`, or `PyTorch 2.10.0 on Python 3.12.1`.
fn numbers(version: &str) -> Vec<u32> {
    version
        .trim_start_matches("PyTorch ")
        .split(['.', '+', ' '])
        .map_while(|part| part.parse().ok())
        .collect()
}

impl Entry {
    fn roots(&self) -> impl Iterator<Item = &Root> {
        self.root.iter().chain(&self.also)
    }

    fn is_allocator_of(&self, finding: &Key) -> bool {
        let is_named = |function: &String| finding.evidence.contains(&format!(" in {function}()"));
        finding.kind == Kind::Leak && self.leaks_in.as_ref().is_some_and(is_named)
    }

    fn has_evidence_in(&self, finding: &Key, version: &str) -> bool {
        let starts = |cause: &String| {
            finding.names().any(|name| format!("{name}-").starts_with(&format!("{cause}-")))
        };
        // A cause says less than a root, so the bug must be known near this version.
        self.cause.as_ref().is_some_and(starts)
            && self.may_affect(version)
            && !finding.evidence.is_empty()
            && self.evidence.iter().all(|text| finding.evidence.contains(text))
    }

    /// Whether the finding is in another op that makes this bug's mistake, which its title may not name.
    pub fn is_only_like(&self, finding: &Key) -> bool {
        self.root.as_ref().zip(finding.root.as_ref()).is_some_and(|(own, found)| !own.covers(found))
    }

    fn affects(&self, version: &str) -> bool {
        self.affected.iter().any(|tried| numbers(tried) == numbers(version))
    }

    /// Whether this version was tested, and did not show the bug.
    fn spares(&self, version: &str) -> bool {
        self.free.iter().chain(&self.refused).any(|tried| numbers(tried) == numbers(version))
    }

    /// Whether this version has the bug or, if it was not tested, the nearest tested one on either
    /// side does.
    pub fn may_affect(&self, version: &str) -> bool {
        let tried = || [&self.affected, &self.free, &self.refused].into_iter().flatten();
        let before = tried()
            .filter(|tried| numbers(tried) <= numbers(version))
            .max_by_key(|tried| numbers(tried));
        let after = tried()
            .filter(|tried| numbers(tried) >= numbers(version))
            .min_by_key(|tried| numbers(tried));
        before.into_iter().chain(after).any(|tried| self.affects(tried))
    }

    /// The latest tested version before this one that does not have the bug.
    pub fn last_good(&self, version: &str) -> Option<&str> {
        self.free.iter().rfind(|tried| numbers(tried) < numbers(version)).map(String::as_str)
    }

    /// Whether a job that runs this op on these placements is exposed to the bug.
    pub fn is_met_by(&self, run: &Root) -> bool {
        let covers = |root: &Root| root.covers(run);
        self.meets
            .as_ref()
            .map_or_else(|| self.roots().any(covers), |roots| roots.iter().any(covers))
    }

    /// The note for a finding: the bug's name or issue, its title, and the versions.
    pub fn note(&self) -> String {
        let known = || format!("the known fault {}", self.name);
        let name = self.upstream.map_or_else(known, |number| format!("pytorch/pytorch#{number}"));
        let free = match &self.free[..] {
            [] => String::new(),
            [one] => format!("; {one} is free of it"),
            [most @ .., last] => format!("; {} and {last} are free of it", most.join(", ")),
        };
        format!("this is {name}{free}\n  {}, as seen on {}", self.title, self.affected.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fault_is_named_but_not_on_a_version_without_it() {
        for entry in entries() {
            let mut finding = Key::new(entry.kind);
            finding.root.clone_from(&entry.root);
            finding.cause = entry.cause.clone().unwrap_or_default();
            finding.evidence = entry.evidence.join("\n") + "\n";
            finding
                .evidence
                .extend(entry.leaks_in.iter().map(|function| format!(" in {function}()")));
            let named =
                |version: &str| of(&finding, &format!("{version}+cpu")).map(|entry| entry.name);
            assert!(
                entry.affected.iter().all(|version| named(version) == Some(entry.name)),
                "{}",
                entry.name
            );
            assert!(
                entry.free.iter().all(|version| named(version) != Some(entry.name)),
                "{}",
                entry.name
            );
            assert!(
                [&entry.free, &entry.affected]
                    .iter()
                    .all(|versions| versions.is_sorted_by_key(|version| numbers(version)))
            );
        }
        assert!(of(&Key::new(Kind::Leak), "2.10.0").is_none());
        let (cause, evidence) = ("crash-load".to_owned(), "another error".to_owned());
        assert!(of(&Key { cause, evidence, ..Key::new(Kind::Crash) }, "2.16.0").is_none());
    }
}
