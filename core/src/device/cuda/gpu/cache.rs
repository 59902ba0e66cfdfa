//! Compiled kernels on disk, since NVRTC takes seconds in every process.
//!
//! A file holds its whole key, the machine code and a checksum of both, so neither a clash of names
//! nor damage can hand the driver wrong code. Whatever goes wrong here only costs a compilation.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::Result;

/// Far above the size of the kernels.
const MOST_BYTES: u64 = 64 << 20;

fn folder() -> Option<PathBuf> {
    let chosen = env::var_os("SHARDCHECK_CACHE").filter(|folder| !folder.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("shardcheck")))
}

/// What `make` gave for `key` in an earlier process, or else what it gives now.
pub(super) fn get_or_make(key: &[u8], make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let Some(folder) = folder() else { return make() };
    let file = folder.join(format!("kernels-{:08x}.bin", crc32fast::hash(key)));
    if let Some(code) = read(&file, key) {
        return Ok(code);
    }
    let code = make()?;
    _ = write(&folder, &file, key, &code);
    Ok(code)
}

fn read(file: &Path, key: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(file).ok()?.take(MOST_BYTES).read_to_end(&mut bytes).ok()?;
    let (content, checksum) = bytes.split_last_chunk()?;
    let is_whole = crc32fast::hash(content) == u32::from_le_bytes(*checksum);
    content.strip_prefix(key).filter(|_| is_whole).map(<[u8]>::to_vec)
}

/// The ranks of a job all write at once, so a file appears whole or not at all.
fn write(folder: &Path, file: &Path, key: &[u8], code: &[u8]) -> io::Result<()> {
    let content = [key, code].concat();
    fs::create_dir_all(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(&content)?;
    draft.write_all(&crc32fast::hash(&content).to_le_bytes())?;
    Ok(draft.persist(file).map(drop)?)
}
