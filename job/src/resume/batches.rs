//! Compares the inputs that reach the model in the two runs.

use std::collections::BTreeSet;

use super::comparison::{Compared, Comparison, finding};
use super::records::{Batch, Call, Step};

/// Inputs of floats may come from a frozen model, whose rounding differs between runs by this share.
const FLOAT_TOLERANCE: f64 = 0.03;
const REMEDY: &str = "save the place in the data, or skip the batches that were read; `StatefulDataLoader` does the first";

fn is_same(a: &Batch, b: &Batch) -> bool {
    let floats = a.floats.zip(b.floats);
    a.exact == b.exact && floats.is_none_or(|(a, b)| a.distance(b) <= FLOAT_TOLERANCE * a.norm())
}

fn batches(calls: &[Call]) -> impl DoubleEndedIterator<Item = &Batch> {
    calls.iter().flat_map(|call| &call.batches)
}

/// Batches are matched from the last, since a run may begin with a forward and backward to warm up.
fn reads_alike(a: &[Call], b: &[Call]) -> bool {
    a.iter().zip(b).all(|(a, b)| {
        a.batches.iter().rev().zip(b.batches.iter().rev()).all(|(a, b)| is_same(a, b))
    })
}

fn rows<'a>(step: &Step<'a>) -> BTreeSet<&'a String> {
    step.calls().flat_map(|call| &call.batches).flat_map(|batch| &batch.rows).collect()
}

impl Comparison<'_> {
    /// The first step and rank at which the batches differ, if the runs have the same mesh.
    pub fn differing_batch(&self) -> Option<(usize, usize)> {
        self.steps.iter().enumerate().filter(|_| self.is_same_mesh).find_map(
            |(at, (first, second))| {
                Some((
                    at,
                    first.ranks.iter().zip(&second.ranks).position(|(a, b)| !reads_alike(a, b))?,
                ))
            },
        )
    }

    /// The steps of the first run.
    fn earlier(&self) -> impl Iterator<Item = Step<'_>> {
        (1..=self.first.last_step()).map(|number| self.first.step(number))
    }

    pub fn batches(&self) -> Compared {
        if self.steps[0].1.calls().all(|call| call.batches.is_empty()) {
            return Compared::Incomparable(
                "no call of a module was seen, as in a compiled step, so only the gradients show the batches".to_owned(),
            );
        } else if !self.is_same_mesh {
            return self.samples();
        }
        let Some((at, rank)) = self.differing_batch() else { return Compared::Same };
        let (step, resumed) = &self.steps[at];
        let read = batches(resumed.ranks[rank]).next();
        let has_it = |calls: &[Call]| {
            read.is_some_and(|read| batches(calls).any(|each| is_same(each, read)))
        };
        let source = self.earlier().find_map(|earlier| {
            let others = earlier.ranks.iter().position(|calls| has_it(calls));
            Some((earlier.number, if has_it(earlier.ranks[rank]) { rank } else { others? }))
        });
        let number = step.number;
        let finding = match source.filter(|&source| source != (number, rank)) {
            Some((source, owner)) if owner == rank => {
                finding(step, format!("step {number} reads the batch of step {source}")).note(REMEDY)
            }
            Some((source, owner)) => {
                finding(step, format!("in step {number}, rank {rank} reads rank {owner}'s batch of step {source}"))
                    .note("save and load each rank's own place in the data")
            }
            None => finding(step, format!("step {number} reads another batch on rank {rank} than it did without the stop"))
                .note("the place in the data, the epoch's shuffle or the random state of the DataLoader's workers is not restored")
                .note(REMEDY),
        };
        Compared::Differs(finding)
    }

    /// On another mesh, ranks divide the samples differently, and a step may have more or fewer.
    fn samples(&self) -> Compared {
        let (step, resumed) = &self.steps[0];
        let (read, number) = (rows(resumed), step.number);
        let due: BTreeSet<_> = self.steps.iter().flat_map(|(first, _)| rows(first)).collect();
        if self.steps.iter().all(|(first, second)| rows(first) == rows(second)) {
            return Compared::Same;
        }
        let is_old = |earlier: &Step| {
            rows(earlier).iter().any(|row| read.contains(row) && !due.contains(row))
        };
        if let Some(source) =
            self.earlier().take_while(|earlier| earlier.number < number).find(is_old)
        {
            let message = format!("step {number} reads samples of step {} again", source.number);
            Compared::Differs(finding(step, message).note(REMEDY))
        } else if read.is_subset(&rows(step)) || rows(step).is_subset(&read) {
            Compared::Incomparable(
                "the second run goes on at the right sample, with another batch size".to_owned(),
            )
        } else {
            Compared::Undecided(format!(
                "step {number} reads other samples on the other mesh, and it is not known whether some \
                 are skipped; resume on the same mesh to check the place in the data"
            ))
        }
    }
}
