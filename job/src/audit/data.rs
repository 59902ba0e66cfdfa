//! Checks that ranks read the samples that they should: different ones under data parallelism, the
//! same under tensor parallelism, and each once in an epoch.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::joined::{JoinedStep, PerRank};
use super::location::of_all;
use super::records::{Model, Rank};
use super::scorecard::Scorecard;
use super::words;
use crate::finding::Finding;
use shardcheck_report::base::figures::{Count, amount};
use shardcheck_report::{Kind, SourceLine};

/// An estimate from a part of the indices counts only if it rests on at least this many.
const LEAST_SAMPLED: u64 = 16;

/// A DataLoader that feeds one rank's training.
#[derive(Deserialize)]
pub struct Loader {
    /// The dataset's class and its length. An `IterableDataset` has none.
    dataset: String,
    size: Option<u64>,
    /// A hash of the dataset's contents, if it keeps them in its attributes.
    contents: Option<String>,
    /// The number of workers, if each has its own copy of an `IterableDataset`.
    workers: usize,
    /// A hash of each of the first batches.
    batches: Vec<String>,
    epoch: Option<Epoch>,
    why_no_epoch: Option<String>,
    lines: Vec<SourceLine>,
}

/// The indices that a rank's sampler gives in one epoch.
#[derive(Deserialize)]
struct Epoch {
    /// A hash of all of them.
    order: String,
    batch_size: u64,
    /// Only the indices that the stride divides are in `samples`.
    stride: u64,
    samples: Vec<u64>,
    /// The samplers that each take one rank's share.
    sharded_by: Vec<String>,
    /// Whether its samplers are known to be meant to give every sample.
    is_complete: bool,
    repeats_on_purpose: bool,
}

/// What the audited steps show of one rank.
#[derive(Default)]
struct Reader<'a> {
    /// The lowest of the ranks that compute one forward together with this one.
    team: u32,
    /// A hash of the arguments of each forward, and the terms of each loss.
    inputs: Vec<&'a str>,
    losses: Vec<u64>,
    has_draws: bool,
}

fn readers<'a>(steps: &[JoinedStep<'a>]) -> Option<BTreeMap<u32, Reader<'a>>> {
    let mut readers: BTreeMap<u32, Reader> = BTreeMap::new();
    for step in steps {
        for &(rank, tape) in &step.tapes {
            let reader = readers.entry(rank).or_insert(Reader { team: rank, ..Reader::default() });
            reader.losses.extend(tape.terms.iter().map(|term| term.value.to_bits()));
            reader.has_draws |= tape.has_draws;
        }
        for &(rank, model) in step.models.iter().flat_map(|model| &model.0) {
            let batches = model.batches.iter().filter(|batch| !batch.is_empty());
            readers.entry(rank).or_default().inputs.extend(batches.map(String::as_str));
        }
    }
    for &(rank, tape) in &steps.last()?.tapes {
        for partner in tape.partners.as_ref().filter(|_| tape.failure.is_none())? {
            let [a, b] = [readers.get(&rank)?.team, readers.get(partner)?.team];
            let joined = readers.values_mut().filter(|reader| reader.team == a.max(b));
            joined.for_each(|reader| reader.team = a.min(b));
        }
    }
    Some(readers)
}

impl Reader<'_> {
    /// Equal inputs are not enough, since a model may take its rank's part of them by itself. But
    /// then the losses differ, and without dropout nothing else would explain that.
    fn has_samples_of(&self, other: &Self) -> bool {
        let varies = self.inputs.iter().any(|batch| *batch != self.inputs[0]);
        let is_redundant = self.losses == other.losses || (self.has_draws && varies);
        !self.inputs.is_empty() && self.inputs == other.inputs && is_redundant
    }
}

impl Loader {
    /// Whether both read the same indices of one dataset, which then augments them at random.
    /// Batches that are equal may still be cut up by the script, so the models' inputs decide those.
    fn has_samples_of(&self, other: &Self) -> bool {
        let [Some(a), Some(b)] = [&self.epoch, &other.epoch] else { return false };
        let is_same_data = self.contents.is_some() && self.contents == other.contents;
        is_same_data && a.order == b.order && self.batches != other.batches
    }
}

pub fn judge(ranks: &[&Rank], steps: &[JoinedStep], scorecard: &mut Scorecard) {
    let (Some(step), Some(readers)) = (steps.first(), readers(steps)) else { return };
    scorecard.step = step.number();
    let mut datasets: BTreeMap<_, Vec<(u32, &Loader)>> = BTreeMap::new();
    for rank in ranks {
        for loader in rank.end.iter().flat_map(|end| &end.loaders) {
            let key = (&loader.dataset, loader.size);
            datasets.entry(key).or_default().push((rank.process.rank, loader));
        }
    }
    if let Some(finding) = same_samples(&readers, datasets.values()) {
        let lines = datasets.values().flatten().flat_map(|(_, loader)| &loader.lines);
        return scorecard.add_finding(finding.at(lines).at(of_all(step, |tape| &tape.backward)));
    }
    for loaders in datasets.values() {
        let repeated = loaders.iter().find_map(|(_, loader)| repeated_by_workers(loader));
        if let Some(finding) = repeated.or_else(|| judge_epoch(loaders, &readers, scorecard)) {
            scorecard.add_finding(finding.at(&loaders[0].1.lines));
        }
    }
}

fn same_samples<'a>(
    readers: &BTreeMap<u32, Reader>,
    datasets: impl Iterator<Item = &'a Vec<(u32, &'a Loader)>> + Clone,
) -> Option<Finding> {
    let share_a_loader = |a: u32, b: u32| {
        datasets.clone().any(|loaders| {
            let of = |rank| loaders.iter().find(|(each, _)| *each == rank);
            of(a).zip(of(b)).is_some_and(|(a, b)| a.1.has_samples_of(b.1))
        })
    };
    let same = readers.iter().find_map(|(&rank, reader)| {
        let twins = readers.iter().filter(|&(&other, theirs)| {
            theirs.team != reader.team
                && (reader.has_samples_of(theirs) || share_a_loader(rank, other))
        });
        let same: BTreeSet<_> = twins.map(|(&other, _)| other).chain([rank]).collect();
        (same.len() > 1).then(|| Vec::from_iter(same))
    })?;
    let message = format!("{} are data-parallel, and read the same samples", words::ranks(&same));
    let finding = Finding::new(Kind::Data, message)
        .note("their gradients are alike, so the batch is smaller than it seems")
        .note(
            "give the DataLoader a `DistributedSampler`, shard an `IterableDataset` by rank, or \
             seed generated data by the data-parallel rank",
        );
    Some(finding.about("same-samples"))
}

/// A finding if ranks that divide one forward were given different inputs. They may be meant to,
/// as under context parallelism, so this only explains outputs or gradients that are wrong.
pub fn differing_batches(step: &JoinedStep, model: &PerRank<Model>) -> Option<Finding> {
    let batches = |rank: u32| Some(&model.0.iter().find(|(each, _)| *each == rank)?.1.batches);
    let has_twin = model.any(|local| !local.calls.is_empty());
    let pair = step.tapes.iter().find_map(|&(rank, tape)| {
        let differs = |peer: &&u32| batches(**peer).is_some_and(|own| Some(own) != batches(rank));
        Some([rank, *tape.summed_with.iter().find(differs)?])
    });
    let is_planned = has_twin && model.distinct_batches() > model.first().data_parallel as usize;
    let ranks = pair.map(|pair| words::ranks(&pair)).or(is_planned.then(|| "ranks".to_owned()))?;
    let message = format!(
        "{ranks} share one forward of {}, as in tensor parallelism, and were given different batches at step {}",
        model.first().name,
        step.number()
    );
    let finding = Finding::new(Kind::Data, message)
        .note("shard the data by the data-parallel rank and size, and not by the global ones");
    Some(finding.at(of_all(step, |tape| &tape.backward)).about("peers-differ"))
}

/// Workers take turns, so consecutive batches are equal if each has the whole dataset.
fn repeated_by_workers(loader: &Loader) -> Option<Finding> {
    let [first, second, ..] = &loader.batches[..] else { return None };
    let is_constant = loader.batches.get(loader.workers) == Some(first);
    if loader.workers < 2 || first != second || is_constant {
        return None;
    }
    let message = format!(
        "each of the DataLoader's {} workers yields the same samples of {}",
        loader.workers, loader.dataset
    );
    let finding = Finding::new(Kind::Data, message).note(
        "each worker has its own copy of an `IterableDataset`, which must take its share by \
         `torch.utils.data.get_worker_info()`",
    );
    Some(finding.about("repeated-by-workers"))
}

/// How many more samples there are than different ones.
fn repeats<'a>(epochs: impl IntoIterator<Item = &'a Epoch>) -> u64 {
    let all: Vec<_> = epochs.into_iter().flat_map(|epoch| &epoch.samples).collect();
    (all.len() - BTreeSet::from_iter(&all).len()) as u64
}

fn judge_epoch(
    loaders: &[(u32, &Loader)],
    readers: &BTreeMap<u32, Reader>,
    scorecard: &mut Scorecard,
) -> Option<Finding> {
    let Loader { dataset, size, .. } = loaders[0].1;
    if let Some(reason) = loaders.iter().find_map(|(_, loader)| loader.why_no_epoch.as_ref()) {
        let fact = format!("an epoch of {dataset} was not worked out, because {reason}");
        scorecard.audit.epochs.push(fact);
        return None;
    }
    // Ranks count once if they read alike, or if the model gets the same inputs on both.
    let (mut orders, mut inputs) = (BTreeSet::new(), BTreeSet::new());
    let mut by_contents: BTreeMap<_, Vec<&Epoch>> = BTreeMap::new();
    for (rank, Loader { contents, epoch, .. }) in loaders {
        let (epoch, given) = (epoch.as_ref()?, &readers.get(rank)?.inputs);
        if orders.insert((contents, &epoch.order)) && (given.is_empty() || inputs.insert(given)) {
            by_contents.entry(contents).or_default().push(epoch);
        }
    }
    let epochs: Vec<_> = by_contents.values().flatten().copied().collect();
    let (size, Epoch { stride, sharded_by, is_complete, .. }) = ((*size)?, epochs[0]);
    // The last batch of every rank may be padded or dropped.
    let allowed: u64 = epochs.iter().map(|epoch| epoch.batch_size + 1).sum();
    let is_many = |count: u64| {
        count > allowed || (count >= LEAST_SAMPLED && count * stride > 2 * allowed && *stride > 1)
    };
    let read = BTreeSet::from_iter(epochs.iter().flat_map(|epoch| &epoch.samples)).len() as u64;
    let missed = size.div_ceil((*stride).max(1)).saturating_sub(read);
    let about = if *stride > 1 { "about " } else { "" };
    let summary = format!(
        "an epoch reads {about}{} of the {} of {dataset}",
        amount((read * stride).min(size) as f64),
        Count(size, "sample")
    );
    if epochs.iter().any(|&epoch| epoch.repeats_on_purpose || is_many(repeats([epoch]))) {
        let fact = format!("the sampler of {dataset} repeats samples on purpose");
        scorecard.audit.epochs.push(fact);
        return None;
    }
    scorecard.audit.epochs.push(summary.clone());
    // Unless a sampler takes a rank's share, or the contents are known, ranks may have their own data.
    let shared = by_contents.iter().filter(|(data, _)| data.is_some() || !sharded_by.is_empty());
    let repeated: u64 = shared.map(|(_, epochs)| repeats(epochs.iter().copied())).sum();
    let finding = |message: String| Finding::new(Kind::Data, message);
    if is_many(missed) && sharded_by.len() > 1 {
        let finding = finding(format!("{summary}, because the data is sharded twice"))
            .note(format!("{} each take one rank's share", words::list(sharded_by)))
            .note("a trainer that shards the DataLoader needs one without a `DistributedSampler`");
        Some(finding.about("sharded-twice"))
    } else if is_many(repeated) {
        let times = amount((repeated * stride) as f64);
        let remedy = match sharded_by.is_empty() {
            true => {
                "each rank goes through the whole dataset; give the DataLoader a `DistributedSampler`"
            }
            false => {
                "the ranks' shares overlap; all must shuffle with the same seed and epoch, and each needs its own data-parallel rank"
            }
        };
        let message = format!("{summary}, and has {about}{times} repeats between ranks");
        Some(finding(message).note(remedy).about("repeated"))
    } else if is_many(missed) && *is_complete {
        let finding = finding(summary).note(
            "the sampler's length must be the dataset's, and its number of replicas that of the \
             data-parallel ranks",
        );
        Some(finding.about("missed"))
    } else {
        None
    }
}
