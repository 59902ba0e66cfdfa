//! Finds a model's published weights.

use std::path::{Path, PathBuf};

use hf_hub::api::sync::{ApiBuilder, ApiError};
use hf_hub::{Cache, Repo};
use shardcheck_core::{Error, Result};

const FILE_NAME: &str = "model.safetensors";

/// The weights in the folder `model`, or else those of the hub's model of that name.
pub fn locate(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(Path::new(model).join(FILE_NAME));
    }
    download(model).map_err(|error| {
        Error::Unavailable(format!(
            "{model:?} is no folder, and the hub did not deliver it: {error}"
        ))
    })
}

fn download(model: &str) -> Result<PathBuf, Box<dyn std::error::Error>> {
    let repository = ApiBuilder::from_env().build()?.model(model.to_owned());
    let folder = Cache::from_env().path().join(Repo::model(model.to_owned()).folder_name());
    let untagged = folder.join(FILE_NAME);
    if untagged.exists() {
        return Ok(untagged);
    }
    match repository.get(FILE_NAME) {
        // Some mirrors leave out the headers by which the client files a download.
        Err(ApiError::MissingHeader(_)) => {
            std::fs::create_dir_all(&folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
            std::io::copy(
                &mut ureq::get(&repository.url(FILE_NAME)).call()?.into_reader(),
                &mut draft,
            )?;
            draft.persist(&untagged)?;
            Ok(untagged)
        }
        found => Ok(found?),
    }
}
