//! The layers of `src/`, in the order of `lib.rs`: each uses only those before it.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

fn layers() -> Vec<String> {
    let name = |line: &str| {
        Some(line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';')?.to_owned())
    };
    read("src/lib.rs").lines().filter_map(name).collect()
}

/// Relative to the checkout.
fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(ROOT).join(folder)).unwrap();
    let below = |path: PathBuf| match path.extension() {
        None => rust_files(&path),
        Some(extension) => Vec::from_iter((extension == "rs").then_some(path)),
    };
    entries.flat_map(|entry| below(folder.join(entry.unwrap().file_name()))).collect()
}

fn code(text: &str) -> String {
    text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// What follows each path from the crate's root, in a file that lies `depth` modules below it.
fn reached(text: &str, depth: usize) -> Vec<String> {
    let text = code(text).replace(&"super::".repeat(depth.max(2)), "crate::");
    // In a layer's own `mod.rs`, an import from `super` outside a module of tests leaves the layer.
    let text = if depth == 1 { text.replace("\nuse super::", "\nuse crate::") } else { text };
    let first = |rest: &str| {
        rest.split(|it: char| !it.is_alphanumeric() && it != '_').next().map(str::to_owned)
    };
    text.split("crate::").skip(1).filter_map(first).collect()
}

#[test]
fn paths_are_read_however_they_are_written() {
    let text = "// crate::a\nuse crate::b::C;\nuse crate::{D, e};\nfn f() { super::super::g::h() }";
    assert_eq!(reached(text, 2), ["b", "", "g"]);
    assert_eq!(reached("\nuse super::i::J;", 1), ["i"]);
}

#[test]
fn each_layer_uses_only_those_before_it() {
    let layers = layers();
    for (at, layer) in layers.iter().enumerate() {
        for file in rust_files(&Path::new("src").join(layer)) {
            let depth = file.components().count() - 1 - usize::from(file.ends_with("mod.rs"));
            // A re-export of the root names no layer, and would hide the one that it comes from.
            for used in reached(&read(&file), depth) {
                assert!(layers[..=at].contains(&used), "{} uses crate::{used}", file.display());
            }
        }
    }
}

#[test]
fn the_judges_and_what_they_stand_on_name_no_runtime() {
    for layer in ["contract", "program", "verify"] {
        for file in rust_files(&Path::new("src").join(layer)) {
            let code = code(&read(&file)).to_lowercase();
            let named = ["torch", "shardcheck_core", "native"].map(|name| code.contains(name));
            assert_eq!(named, [false; 3], "{}", file.display());
        }
    }
}

#[test]
fn the_architecture_page_lists_them_in_that_order() {
    let page = read("docs/architecture.md");
    let table = page.split("## The verifier's layers").nth(1).unwrap().split("\n## ").next();
    let listed =
        table.unwrap().lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next());
    assert_eq!(listed.collect::<Vec<_>>(), [layers(), vec!["cli".to_owned()]].concat());
}
