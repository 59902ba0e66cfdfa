//! Finds the published weights, and has each rank read its own shards of them.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use hf_hub::api::sync::{ApiBuilder, ApiError};
use hf_hub::{Cache, Repo};
use shardcheck_core::checkpoint::SafetensorsFile;
use shardcheck_core::nn::{Init, Module};
use shardcheck_core::{Error, Result};

const FILE_NAME: &str = "model.safetensors";

/// Parts of our parameters' names, and what the file calls them.
const RENAMED: [(&str, &str); 12] = [
    ("tokens.", "wte."),
    ("positions.", "wpe."),
    ("blocks.", "h."),
    ("norm1.", "ln_1."),
    ("norm2.", "ln_2."),
    ("norm.", "ln_f."),
    ("attention.query.", "attn.c_attn."),
    ("attention.key.", "attn.c_attn."),
    ("attention.value.", "attn.c_attn."),
    ("attention.output.", "attn.c_proj."),
    ("up.", "mlp.c_fc."),
    ("down.", "mlp.c_proj."),
];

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

pub fn start_from(path: &Path, model: &dyn Module) -> Result<()> {
    let file = Rc::new(SafetensorsFile::open(path)?);
    for (name, parameter) in model.named_parameters() {
        let renamed =
            RENAMED.iter().fold(name.clone(), |name, (ours, theirs)| name.replace(ours, theirs));
        let (stored, file) = (format!("transformer.{renamed}"), Rc::clone(&file));
        // The file joins the three projections of attention, and has every projection transposed.
        let third = [".query.", ".key.", ".value."].iter().position(|part| name.contains(part));
        let first_output = third.unwrap_or(0) * parameter.shape()[0];
        let is_transposed = name.starts_with("blocks.");
        parameter.set_init(Init::read(move |block| {
            let outputs = first_output + block[0].start..first_output + block[0].end;
            match block {
                [_] => file.read(&stored, &[outputs]),
                [_, inputs] if is_transposed => {
                    let values = file.read(&stored, &[inputs.clone(), outputs.clone()])?;
                    let column = |output| values.iter().skip(output).step_by(outputs.len());
                    Ok((0..outputs.len()).flat_map(column).copied().collect())
                }
                _ => file.read(&stored, block),
            }
        }));
    }
    Ok(())
}
