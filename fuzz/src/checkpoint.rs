//! Damages a real checkpoint and loads it.
//!
//! Checksums stop random damage at the door, so a case may also forge them, as a buggy writer would.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use arbitrary::Arbitrary;
use serde_json::{Value, json};
use shardcheck_core::nn::{Linear, Module};
use shardcheck_core::optim::{AdamW, Optimizer};
use shardcheck_core::{DType, FsdpOptions, Result, checkpoint, fully_shard, launch};
use tempfile::TempDir;

const INDEX: &str = "index.json";
const SAVING_RANKS: usize = 3;

type Files = BTreeMap<String, Vec<u8>>;

/// A checkpoint's files, and the values that loading them gives.
static SAVED: LazyLock<(Files, Vec<f32>)> = LazyLock::new(|| {
    let folder = scratch();
    let values = train(SAVING_RANKS, folder.path(), true).expect("saving works");
    let entries = fs::read_dir(&folder).unwrap().map(Result::unwrap);
    let files =
        entries.map(|it| (it.file_name().into_string().unwrap(), fs::read(it.path()).unwrap()));
    (files.collect(), values)
});

/// What happens to a checkpoint between the save and the load.
#[derive(Arbitrary, Debug)]
pub struct Case {
    loading_ranks: u8,
    forges_checksums: bool,
    edits: Vec<(u8, Edit)>,
}

#[derive(Arbitrary, Debug)]
enum Edit {
    Remove,
    Truncate(u16),
    Overwrite(u16, Vec<u8>),
    /// Changes a value of the index, or of a shard's header.
    Json(u16, Change),
}

#[derive(Arbitrary, Debug)]
enum Change {
    Small(u8),
    Large(u64),
    Text(String),
    /// Takes another value of the same document.
    Copy(u16),
    Pop,
    Repeat,
    Rename(String),
}

impl Case {
    /// # Panics
    /// If the loader does, or if it accepts damage that the checksums must reveal.
    pub fn check(self) {
        let (mut files, saved) = SAVED.clone();
        for (file, edit) in &self.edits {
            let Some(name) = files.keys().nth(usize::from(*file) % files.len().max(1)).cloned()
            else {
                break;
            };
            edit.apply(&name, &mut files);
        }
        if self.forges_checksums {
            forge(&mut files);
        }
        let folder = scratch();
        files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
        match train(usize::from(self.loading_ranks % 4) + 1, folder.path(), false) {
            Ok(loaded) => {
                assert!(self.forges_checksums || loaded == saved, "damage went unnoticed")
            }
            Err(error) => assert!(files != SAVED.0, "a whole checkpoint was refused: {error}"),
        }
        _ = checkpoint::export(&folder, folder.path().join("whole.safetensors"));
    }
}

fn scratch() -> TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).expect("a temporary folder")
}

/// Saves after a step, or loads. Gives the parameters and the optimizer's state.
fn train(ranks: usize, folder: &Path, saves: bool) -> Result<Vec<f32>> {
    let mut values = launch(ranks, |rank| {
        let mesh = rank.mesh([("dp", ranks)])?;
        let net = fully_shard(Linear::new(2, 5), &mesh, FsdpOptions::default())?;
        let mut optimizer = AdamW::new(net.parameters(), 0.1);
        if saves {
            net.forward(&mesh.randn(&[3, 2], DType::F32, 0, &mesh.replicated())?)?
                .sum_all()?
                .backward()?;
            optimizer.step()?;
            checkpoint::save(folder, &mesh, &net, Some(&optimizer))?;
        } else {
            checkpoint::load(folder, &mesh, &net, Some(&mut optimizer))?;
        }
        let mut values = Vec::new();
        for parameter in net.parameters() {
            let state = optimizer.state(&parameter).into_iter().map(|(_, tensor)| tensor);
            for tensor in state.chain([parameter.value()?]) {
                values.extend(tensor.values::<f32>()?);
            }
        }
        Ok(values)
    })?;
    Ok(values.swap_remove(0))
}

impl Edit {
    fn apply(&self, name: &str, files: &mut Files) {
        let Some(bytes) = files.get_mut(name) else { return };
        match self {
            Self::Remove => _ = files.remove(name),
            Self::Truncate(len) => bytes.truncate(usize::from(*len) % (bytes.len() + 1)),
            Self::Overwrite(at, new) => {
                let at = usize::from(*at) % (bytes.len() + 1);
                bytes.splice(at..bytes.len().min(at + new.len()), new.iter().copied());
            }
            Self::Json(at, change) if name == INDEX => _ = change.apply(*at, bytes),
            Self::Json(at, change) => _ = change.apply_to_header(*at, bytes),
        }
    }
}

/// The JSON pointer of every value in a document.
fn pointers(value: &Value, own: String, all: &mut Vec<String>) {
    for (at, inner) in value.as_array().into_iter().flatten().enumerate() {
        pointers(inner, format!("{own}/{at}"), all);
    }
    for (key, inner) in value.as_object().into_iter().flatten() {
        pointers(inner, format!("{own}/{key}"), all);
    }
    all.push(own);
}

impl Change {
    fn apply(&self, at: u16, bytes: &mut Vec<u8>) -> Option<()> {
        let (mut document, mut all) = (serde_json::from_slice::<Value>(bytes).ok()?, Vec::new());
        pointers(&document, String::new(), &mut all);
        let pointer = |at: u16| &all[usize::from(at) % all.len()];
        let original = document.clone();
        match (self, document.pointer_mut(pointer(at))?) {
            (Self::Small(number), value) => *value = json!(number % 8),
            (Self::Large(number), value) => *value = json!(number),
            (Self::Text(text), value) => *value = json!(text),
            (Self::Copy(from), value) => value.clone_from(original.pointer(pointer(*from))?),
            (Self::Pop, Value::Array(items)) => _ = items.pop(),
            (Self::Pop, Value::Object(fields)) => {
                _ = fields.remove(&fields.keys().next_back()?.clone())
            }
            (Self::Repeat, Value::Array(items)) => items.push(items.last()?.clone()),
            (Self::Rename(key), Value::Object(fields)) => {
                fields.insert(key.clone(), fields.values().next()?.clone());
            }
            _ => {}
        }
        // Copies of copies would double the document with every edit.
        *bytes = serde_json::to_vec(&document).ok().filter(|bytes| bytes.len() < 1 << 16)?;
        Some(())
    }

    fn apply_to_header(&self, at: u16, bytes: &mut Vec<u8>) -> Option<()> {
        let (len, rest) = bytes.split_first_chunk()?;
        let (header, data) = rest.split_at_checked(u64::from_le_bytes(*len).try_into().ok()?)?;
        let mut header = header.to_vec();
        self.apply(at, &mut header)?;
        *bytes = [&(header.len() as u64).to_le_bytes(), &header[..], data].concat();
        Some(())
    }
}

fn forge(files: &mut Files) -> Option<()> {
    let mut index: Value = serde_json::from_slice(files.get(INDEX)?).ok()?;
    let contents = index.get_mut("contents")?;
    for (name, entry) in contents.get_mut("files")?.as_object_mut()? {
        if let Some(bytes) = files.get(name) {
            *entry = json!({"bytes": bytes.len(), "crc32": crc32fast::hash(bytes)});
        }
    }
    let crc32 = crc32fast::hash(contents.to_string().as_bytes());
    index["crc32"] = json!(crc32);
    files.insert(INDEX.to_owned(), serde_json::to_vec(&index).ok()?);
    Some(())
}
