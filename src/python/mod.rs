//! The Python that runs inside the user's interpreter. It travels in the binary.

use std::path::Path;
use std::{fs, io};

macro_rules! files {
    ($($path:literal),* $(,)?) => { &[$(($path, include_str!($path))),*] };
}

const PACKAGE: &str = "_shardcheck";
const FILES: &[(&str, &str)] = files![
    "_shardcheck/__init__.py",
    "_shardcheck/census.py",
    "_shardcheck/errors.py",
    "_shardcheck/holders.py",
    "_shardcheck/hooks.py",
    "_shardcheck/inspection.py",
    "_shardcheck/observe.py",
    "_shardcheck/places.py",
    "_shardcheck/rank.py",
    "_shardcheck/sampler.py",
    "_shardcheck/support.py",
    "_shardcheck/wire.py",
    "_shardcheck/zygote.py",
    "sitecustomize.py",
];

/// What a translated program calls besides PyTorch.
const SUPPORT: &str = include_str!("_shardcheck/support.py");

/// Makes `folder` one from which Python can import it all.
pub fn unpack(folder: &Path) -> io::Result<()> {
    fs::create_dir(folder.join(PACKAGE))?;
    FILES.iter().try_for_each(|(path, text)| fs::write(folder.join(path), text))
}

/// The identifiers in some code, and whatever looks like one in its strings and comments.
pub fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|each: char| !each.is_alphanumeric() && each != '_').filter(|word| !word.is_empty())
}

/// The identifiers in some code that are no attributes, and stand in no comment or docstring.
pub fn variables(code: &str) -> impl Iterator<Item = &str> {
    let lines = code.lines().filter(|line| !line.trim_start().starts_with(['#', '"']));
    let is_part = |each: char| each.is_alphanumeric() || "_.".contains(each);
    let paths = lines.flat_map(move |line| line.split(move |each| !is_part(each)));
    paths.filter_map(|path| path.split('.').next())
}

/// The names that an import, a `def` or a `class` brings into being.
pub fn defined_by(definition: &str) -> Vec<&str> {
    let Some(line) = definition.lines().find(|line| !line.starts_with('@')) else {
        return Vec::new();
    };
    let code = line.split('#').next().unwrap_or_default();
    match code.split_once("import ") {
        Some((_, names)) => match names.split_once(" as ") {
            Some((_, alias)) => words(alias).collect(),
            None => words(names).collect(),
        },
        None => words(code).skip(1).take(1).collect(),
    }
}

/// The imports of [`SUPPORT`], and then its definitions.
pub fn support_parts() -> (impl Iterator<Item = &'static str>, impl Iterator<Item = &'static str>) {
    let mut blocks = SUPPORT.split("\n\n\n").map(str::trim_end);
    let is_import = |line: &&str| line.starts_with("import ") || line.starts_with("from ");
    (blocks.next().unwrap_or_default().lines().filter(is_import), blocks)
}
