//! Compares each rank's random state between the runs, as far as the training draws from it.

use super::comparison::{Compared, Comparison, finding};
use super::records::{State, Step};

/// Positions in [`State::random`].
const AFTER_LAST_STEP: usize = 0;
const AT_FORWARD: usize = 1;
const AT_STEP: usize = 2;

/// A generator whose state differs between the runs when a step's forward begins.
struct Mismatch<'a> {
    at: usize,
    rank: usize,
    generator: &'a str,
    resumed: &'a str,
    /// Whether the run that did not stop drew from it before the forward, and from then to the step.
    draws: [bool; 2],
}

fn at_forward<'a>(step: &Step<'a>, rank: usize, generator: &str) -> Option<&'a str> {
    Some(step.ranks.get(rank)?.first()?.state.as_ref()?.random[AT_FORWARD].get(generator)?)
}

fn draws(state: &State, generator: &str) -> [bool; 2] {
    let [before, forward, step] =
        [AFTER_LAST_STEP, AT_FORWARD, AT_STEP].map(|at| state.random[at].get(generator));
    [before.is_some() && before != forward, forward != step]
}

impl<'a> Comparison<'a> {
    fn mismatches(&self) -> Vec<Mismatch<'a>> {
        let mut found = Vec::new();
        for (at, (first, second)) in self.steps.iter().enumerate() {
            for (rank, ours, theirs) in first.paired_states(second) {
                for (generator, state) in &ours.random[AT_FORWARD] {
                    let resumed = theirs.random[AT_FORWARD]
                        .get(generator)
                        .filter(|resumed| *resumed != state);
                    let draws = draws(ours, generator);
                    found.extend(resumed.map(|resumed| Mismatch {
                        at,
                        rank,
                        generator,
                        resumed,
                        draws,
                    }));
                }
            }
        }
        found
    }

    /// Whether the draws from a generator show in the step's batch or in its gradients.
    fn has_effect(&self, mismatch: &Mismatch) -> bool {
        let [before, within] = mismatch.draws;
        match self.differing_batch() {
            // A wrong place in the data shifts the draws too, so the state must be wrong from the start.
            Some((at, _)) if at <= mismatch.at => {
                at == mismatch.at && before && self.is_unseeded(mismatch)
            }
            _ => {
                (before || within)
                    && self.gradient_error(mismatch.at) > self.tolerance(mismatch.at) / 8.0
            }
        }
    }

    /// Whether the generator makes the batches: it is drawn from before every step, and not only when
    /// an epoch begins.
    fn is_unseeded(&self, mismatch: &Mismatch) -> bool {
        let steps = (2..=self.first.last_step()).map(|number| self.first.step(number));
        let states: Vec<_> =
            steps.filter_map(|step| step.ranks[mismatch.rank].first()?.state.as_ref()).collect();
        states.iter().all(|state| draws(state, mismatch.generator)[0])
    }

    pub fn random_state(&self) -> Compared {
        let mismatches = self.mismatches();
        if !self.is_same_mesh {
            let mut states = self.steps[0].0.states();
            let is_used = states
                .any(|state| state.random[AT_FORWARD].keys().any(|each| draws(state, each)[1]));
            let reason =
                "on another mesh, ranks cannot draw the random numbers that they would have";
            return if is_used {
                Compared::Incomparable(reason.to_owned())
            } else {
                Compared::Absent
            };
        }
        let mut effective: Vec<_> =
            mismatches.iter().filter(|each| self.has_effect(each)).collect();
        // Of several generators, one that the forward draws from is the likeliest cause.
        effective.sort_by_key(|each| (each.at, !each.draws[1]));
        let Some(&Mismatch { at, rank, generator, resumed, .. }) = effective.first().copied()
        else {
            // Python and NumPy seed themselves anew in every process, and most jobs never use them.
            let is_drawn = |each: &Mismatch| {
                each.draws.contains(&true) || each.generator.starts_with("PyTorch")
            };
            return match mismatches.iter().any(is_drawn) {
                true if self.differing_batch().is_some() => Compared::Incomparable(String::new()),
                true => Compared::Unused,
                false => Compared::Same,
            };
        };
        let step = &self.steps[at].0;
        let has_it = |step: &Step, rank| at_forward(step, rank, generator) == Some(resumed);
        let (message, remedy) = if has_it(&self.first.step(at as u64 + 1), rank) {
            (
                format!("rank {rank}'s random state starts again from its seed"),
                "save each rank's random state, and restore it",
            )
        } else if let Some(other) = (0..step.ranks.len()).find(|&other| has_it(step, other)) {
            (
                format!("rank {rank} has rank {other}'s random state"),
                "save each rank's own random state, and give it back to that rank",
            )
        } else {
            (
                format!("rank {rank}'s random state is not restored"),
                "restore each rank's random state last: building a model draws from it, and so does \
                 `iter(loader)` unless the DataLoader has its own `generator`",
            )
        };
        let evidence = format!(
            "step {} draws other numbers from {generator} than it did without the stop",
            step.number
        );
        Compared::Differs(finding(step, message).note(evidence).note(remedy))
    }
}
