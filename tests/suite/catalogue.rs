//! The catalogue against PyTorch, and the page that is made from it. `UPDATE_DOCS=1` rewrites that.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde::Deserialize;
use serde_json::Value;
use shardcheck::{Extras, Options, Verifier};
use shardcheck_model::Program;

use crate::pytorch::python;
use crate::scratch::Scratch;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const VERSIONS: [&str; 3] = ["2.8.0", "2.10.0", "2.16.0"];
const TABLE: &str = "<!-- The rest is made from catalogue/. -->\n";
const KEYS: &str = "title kind upstream related affected free refused root also cause evidence meets leaks_in program call form compare mesh tensors";

#[derive(Deserialize)]
struct Entry {
    #[serde(skip)]
    path: PathBuf,
    title: String,
    kind: String,
    upstream: Option<u32>,
    #[serde(default)]
    related: Vec<u32>,
    affected: Vec<String>,
    #[serde(default)]
    free: Vec<String>,
    #[serde(default)]
    refused: Vec<String>,
    root: Option<String>,
    program: Option<String>,
}

impl Entry {
    fn name(&self) -> &str {
        self.path.file_stem().unwrap().to_str().unwrap()
    }

    fn on(&self, version: &str) -> &'static str {
        let lists = [("wrong", &self.affected), ("right", &self.free), ("refused", &self.refused)];
        let found = lists.into_iter().find(|(_, versions)| versions.iter().any(|it| it == version));
        found.unwrap_or_else(|| panic!("{} says nothing of {version}", self.name())).0
    }
}

fn entries() -> Vec<Entry> {
    let read = |path: PathBuf| {
        let text = fs::read_to_string(&path).unwrap();
        let keys: serde_json::Map<_, _> = basic_toml::from_str(&text).unwrap();
        assert!(keys.keys().all(|key| KEYS.split(' ').any(|it| it == key)), "{path:?}");
        Entry { path, ..basic_toml::from_str(&text).unwrap() }
    };
    let files = fs::read_dir(Path::new(ROOT).join("catalogue")).unwrap();
    let mut entries: Vec<_> = files.map(|file| read(file.unwrap().path())).collect();
    entries.sort_by(|a, b| a.name().cmp(b.name()));
    entries
}

pub fn program(name: &str) -> String {
    entries().into_iter().find(|entry| entry.name() == name).unwrap().program.unwrap()
}

#[test]
fn the_page_has_the_catalogue() {
    let (mut text, entries) = (String::new(), entries());
    let groups: [(_, &[_]); 4] = [
        ("Wrong values and gradients", &["value", "gradient"]),
        ("Wrong shapes and dtypes", &["metadata"]),
        ("Hangs and crashes", &["divergence", "crash"]),
        ("Leaks", &["leak"]),
    ];
    let counts = VERSIONS.map(|version| {
        format!("{version} has {}", entries.iter().filter(|it| it.on(version) == "wrong").count())
    });
    writeln!(text, "\nOf these {} faults, {}.", entries.len(), counts.join(", ")).unwrap();
    for (title, kinds) in groups {
        writeln!(
            text,
            "\n## {title}\n\n| Name | Fault | {} |\n|{}",
            VERSIONS.join(" | "),
            " --- |".repeat(5)
        )
        .unwrap();
        for entry in entries.iter().filter(|it| kinds.contains(&&*it.kind)) {
            let link = |number: &u32| {
                format!("[#{number}](https://github.com/pytorch/pytorch/issues/{number})")
            };
            let related: Vec<_> = entry.related.iter().map(link).collect();
            let link = match &entry.upstream {
                Some(number) => format!(" ({})", link(number)),
                None if related.is_empty() => String::new(),
                None => format!(" (related: {})", related.join(", ")),
            };
            let name = entry.name();
            let cells = VERSIONS.map(|it| entry.on(it).replace("wrong", "**wrong**")).join(" | ");
            writeln!(
                text,
                "| [{name}](../catalogue/{name}.toml) | {}{link} | {cells} |",
                entry.title
            )
            .unwrap();
        }
    }
    let path = Path::new(ROOT).join("docs/pytorch-findings.md");
    let page = fs::read_to_string(&path).unwrap();
    let due = format!("{}{TABLE}{text}", page.split_once(TABLE).unwrap().0);
    if env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(path, due).unwrap();
    }
    assert!(
        page == due,
        "docs/pytorch-findings.md is stale: run `UPDATE_DOCS=1 cargo test catalogue`"
    );
}

#[test]
fn the_native_runtime_has_none_of_the_faults() {
    let mut options = Options::default();
    options.extras = Extras::Always;
    for entry in entries() {
        let Some(text) = &entry.program else { continue };
        let outcome = Verifier::new(options.clone()).verify(&Program::parse(text).unwrap());
        assert!(outcome.passed(), "{}: {}", entry.name(), outcome.verdict);
    }
}

/// Each entry has its result, and its root on the latest version that has it.
fn holds_on(version: &str) {
    let (scratch, entries) = (Scratch::new(), entries());
    let python = python(&version.trim_end_matches(".0").replace('.', "_"));
    let (programs, cases): (Vec<_>, Vec<_>) = entries.iter().partition(|it| it.program.is_some());
    let file = |entry: &&Entry| {
        let Some(program) = &entry.program else { return format!(" '{}'", entry.path.display()) };
        fs::write(scratch.path(entry.name()), program).unwrap();
        format!(" ./{}", entry.name())
    };
    let mut mistakes = Vec::new();
    for (command, entries) in [("ops --case", cases), ("run --target torch --cutoff 128", programs)]
    {
        let files: String = entries.iter().map(file).collect();
        let report = scratch.json(&format!("--python '{python}' {command}{files}"), 1);
        let files = report["files"].as_array().unwrap();
        assert_eq!(files.len(), entries.len());
        for (entry, file) in entries.iter().zip(files) {
            let found = match file["verdict"].as_str().unwrap() {
                "pass" => "right",
                // An error on all ranks is as good as a refusal beside a silent fault.
                "fail" if file["kind"] == "crash" && entry.kind != "crash" => "refused",
                "fail" => "wrong",
                _ if file["refusal"].is_string() => "refused",
                other => other,
            };
            let is_its = |it: &&Value| it["cause"] == file["cause"];
            let finding = report["findings"].as_array().unwrap().iter().find(is_its);
            let root = finding.and_then(|it| it["root"].as_str());
            let is_latest = entry.affected.last().is_some_and(|it| it == version);
            if found != entry.on(version)
                || (is_latest && entry.root.is_some() && root != entry.root.as_deref())
            {
                mistakes.push(format!("{}: {file}, with the root {root:?}", entry.name()));
            }
        }
    }
    assert!(mistakes.is_empty(), "on {version}:\n{}", mistakes.join("\n"));
}

#[test]
#[ignore = "needs PyTorch 2.8.0, 2.10.0 and 2.16.0; `ci/pytorch all` runs it"]
fn every_entry_holds_on_every_version() {
    VERSIONS.into_iter().for_each(holds_on);
}

/// Runs `reproducers` on the entries that `is_chosen`, and each written script this many times.
fn assert_written_up(version: &str, is_chosen: impl Fn(&Entry) -> bool, runs: usize) -> Scratch {
    let (scratch, mut entries) = (Scratch::new(), entries());
    entries.retain(|entry| entry.on(version) == "wrong" && is_chosen(entry));
    let python = python(&version.trim_end_matches(".0").replace('.', "_"));
    let names: Vec<_> = entries.iter().map(Entry::name).collect();
    scratch.run(
        &format!("reproducers --python '{python}' --cutoff 128 --out . {}", names.join(" ")),
        0,
    );
    for name in names {
        let issue = scratch.read(&format!("{name}/issue.md"));
        let has_ending = issue.contains("Traceback (most recent call last)")
            || issue.contains("There is no traceback");
        assert!(
            has_ending && issue.contains("### Versions\n\n````text\nPyTorch version"),
            "{issue}"
        );
        assert!(!issue.contains("(tolerance") && !issue.contains("_shardcheck"), "{issue}");
        // A script that cannot run fails too, but not with the bug.
        assert!(!issue.contains("NameError") && !issue.contains("TypeError"), "{issue}");
        for _ in 0..runs {
            let output = Command::new(&python)
                .arg("repro.py")
                .current_dir(scratch.path(name))
                .output()
                .unwrap();
            assert!(
                String::from_utf8_lossy(&output.stderr)
                    .contains("torch.multiprocessing.spawn.Process"),
                "{name}: {output:?}"
            );
        }
    }
    scratch
}

#[test]
#[ignore = "needs PyTorch 2.16.0; `ci/pytorch` runs it"]
fn newest_faults_are_written_up_for_upstream() {
    let scratch = assert_written_up(
        "2.16.0",
        |entry| ["inference-list", "mse-uneven", "save-before-first-step"].contains(&entry.name()),
        0,
    );
    let leak = scratch.read("inference-list/repro.py");
    assert!(
        leak.contains("items_in(\"FSDPCommContext\", \"post_forward_order\")")
            && leak.lines().count() < 60,
        "{leak}"
    );
    let with_classes = scratch.read("save-before-first-step/issue.md");
    assert!(with_classes.contains("ends with") && with_classes.contains("CheckpointException"));
    assert!(!scratch.read("inference-list/issue.md").contains("json"));
    let loss = scratch.read("mse-uneven/issue.md");
    assert!(
        loss.starts_with("# [DTensor] `mse_loss`") && loss.contains("Related: #162692"),
        "{loss}"
    );
    // A scalar target would be smaller, but PyTorch warns about it.
    assert!(scratch.read("mse-uneven/program.shard").contains("t = tensor(["), "{loss}");
}

#[test]
#[ignore = "needs PyTorch 2.8.0, 2.10.0 and 2.16.0; `ci/pytorch all` runs it"]
fn every_entry_is_recognized_on_the_latest_version_that_has_it() {
    for version in VERSIONS {
        assert_written_up(
            version,
            |entry| entry.affected.last().is_some_and(|last| last == version),
            1,
        );
    }
}

#[test]
fn reproducers_refuses_an_unknown_name() {
    assert!(Scratch::new().run("reproducers no-such-fault", 2).1.contains("no fault named"));
}
