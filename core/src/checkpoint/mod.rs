//! Checkpoints of a model and its optimizer, which load on any mesh.
//!
//! A checkpoint is a folder that all ranks can reach, with one safetensors file per rank and an
//! `index.json` that says where each piece belongs. A save writes new files, then replaces the index
//! in one rename, and only then deletes the old ones: whenever it stops, the folder holds one whole
//! checkpoint.
//!
//! ```
//! use shardcheck_core::nn::{Linear, Module};
//! use shardcheck_core::{FsdpOptions, checkpoint, fully_shard, launch};
//!
//! let folder = tempfile::tempdir().unwrap();
//! let weights = |ranks, saves| {
//!     launch(ranks, |rank| {
//!         let mesh = rank.mesh([("dp", ranks)])?;
//!         let net = fully_shard(Linear::new(3, 5), &mesh, FsdpOptions::default())?;
//!         net.seed(ranks as u64);
//!         if saves {
//!             checkpoint::save(&folder, &mesh, &net, None)?;
//!         } else {
//!             checkpoint::load(&folder, &mesh, &net, None)?;
//!         }
//!         net.module().weight.value()?.values::<f32>()
//!     })
//! };
//! assert_eq!(weights(3, true)?[0], weights(2, false)?[0]);
//! # Ok::<(), shardcheck_core::Error>(())
//! ```

mod file;
mod index;
mod load;
mod save;

pub use file::SafetensorsFile;
pub use load::{export, load};
pub use save::save;

use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Rank, Result};

/// Gives every rank the outcomes of all, or the first error, so that they go on or stop together.
fn agree<T: Serialize + DeserializeOwned>(rank: &Rank, outcome: Result<T>) -> Result<Vec<T>> {
    let garbled = |error| Error::invalid("checkpoint", error);
    let shared = outcome.as_ref().map_err(|error| match error {
        Error::File { path, reason } => (Some(path.to_string_lossy()), reason.clone()),
        other => (None, other.to_string()),
    });
    let messages = rank.exchange(&serde_json::to_vec(&shared).map_err(garbled)?)?;
    outcome?;
    let read = |(rank, message): (usize, &Vec<u8>)| {
        let outcome: Result<T, (Option<PathBuf>, String)> =
            serde_json::from_slice(message).map_err(garbled)?;
        outcome.map_err(|(path, reason)| match path {
            Some(path) => Error::File { path, reason },
            None => Error::PeerFailed { rank, reason },
        })
    };
    messages.iter().enumerate().map(read).collect()
}
