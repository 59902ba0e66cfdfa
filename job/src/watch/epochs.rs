//! Finds epochs that repeat their order although the sampler shuffles.

use serde::Deserialize;

use super::samples::Process;
use crate::finding::Finding;
use shardcheck_report::{Kind, SourceLine};

/// One pass of a shuffling DataLoader during which the job took steps.
#[derive(Deserialize)]
pub struct Epoch {
    dataset: String,
    /// Its number among this dataset's epochs, and its first step.
    number: u64,
    step: u64,
    /// Whether its first samples are those of the epoch before, in the same order.
    is_repeated: bool,
    sampler: String,
    has_set_epoch: bool,
    lines: Vec<SourceLine>,
}

pub fn judge(processes: &[&Process]) -> Option<Finding> {
    let epochs = processes.iter().flat_map(|process| &process.epochs);
    let epoch = epochs.filter(|epoch| epoch.is_repeated).min_by_key(|epoch| epoch.step)?;
    let Epoch { dataset, number, step, sampler, .. } = epoch;
    let message = format!(
        "epoch {number} reads {dataset} in the order of the epoch before, although {sampler} shuffles"
    );
    let remedy = match epoch.has_set_epoch {
        true => "call `sampler.set_epoch(epoch)` before each epoch",
        false => {
            "the sampler's generator is seeded alike before each epoch; seed it once, or by the epoch"
        }
    };
    let finding = Finding::new(Kind::Data, message).note(remedy).at(&epoch.lines);
    Some(Finding { step: Some(*step), ..finding.about("same-order") })
}
