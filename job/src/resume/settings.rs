//! Compares the optimizers' numbers between the runs: step counts, settings and the loss scale.

use super::comparison::{Compared, Comparison, finding};
use super::records::{Call, Schedule, Step};
use crate::finding::Finding;
use crate::words;

const RATE: &str = "lr";
/// Schedulers note these in the groups. They count only through the rates that they lead to.
const OF_SCHEDULERS: [&str; 6] =
    ["initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"];
/// A number may have been stored in float32.
const ROUNDING: f64 = 1e-6;
const SAVE_SCHEDULER: &str =
    "save the scheduler's `state_dict()` after its step, and load it after the scheduler is built";

fn is_same(a: f64, b: f64) -> bool {
    a == b || words::is_near(a, b, ROUNDING)
}

fn rate(step: &Step) -> Option<f64> {
    *step.calls().next()?.settings.first()?.get(RATE)?
}

/// The first of a call's settings that `is_wanted` and that differs, with both values.
fn differing<'a>(
    a: &'a Call,
    b: &'a Call,
    is_wanted: fn(&str) -> bool,
) -> Option<(&'a str, [f64; 2])> {
    a.settings.iter().zip(&b.settings).find_map(|(ours, theirs)| {
        ours.iter().filter(|(key, _)| is_wanted(key)).find_map(|(key, ours)| {
            let values = [(*ours)?, (*theirs.get(key)?)?];
            (!is_same(values[0], values[1])).then_some((key.as_str(), values))
        })
    })
}

fn values(step: &Step, [first, second]: [f64; 2]) -> String {
    let shown = |value: f64| format!("{value:.5e}").parse().unwrap_or(value);
    format!(
        "at step {} it is {}, and was {} without the stop",
        step.number,
        shown(second),
        shown(first)
    )
}

fn has_same_future(a: &Schedule, b: &Schedule) -> bool {
    let [Some(a), Some(b)] = [&a.forecast, &b.forecast] else { return a.position == b.position };
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.zip(*b).is_none_or(|(a, b)| is_same(a, b)))
}

impl Comparison<'_> {
    pub fn step_count(&self) -> Compared {
        let (step, resumed) = &self.steps[0];
        let counts: Vec<_> =
            step.paired_states(resumed).map(|(_, a, b)| [a.count, b.count]).collect();
        // A count that only the second run has was made with its empty state.
        match counts.iter().find(|[a, b]| a != b && *a > 0.0) {
            Some([first, second]) => {
                let message = format!(
                    "the optimizer's count of steps goes on from {second}, and not from {first}"
                );
                Compared::Differs(
                    finding(step, message).note("Adam's bias correction depends on it"),
                )
            }
            None if counts.iter().any(|[first, _]| *first > 0.0) => Compared::Same,
            None => Compared::Absent,
        }
    }

    fn first_differing(&self, is_wanted: fn(&str) -> bool) -> Option<(usize, &str, [f64; 2])> {
        self.steps.iter().enumerate().find_map(|(at, (first, second))| {
            let (key, values) = first
                .paired(second)
                .into_iter()
                .find_map(|(_, a, b)| differing(a, b, is_wanted))?;
            Some((at, key, values))
        })
    }

    /// What the rate does in the second run, if it is `resumed` in place of the right one.
    fn course(&self, at: usize, resumed: f64) -> &'static str {
        let was =
            |step: u64| rate(&self.first.step(step)).is_some_and(|rate| is_same(rate, resumed));
        let number = self.steps[at].0.number;
        if was(at as u64 + 1) && rate(&self.first.step(2)) > rate(&self.first.step(1)) {
            "starts again from its warm-up"
        } else if was(at as u64 + 1) {
            "starts its schedule again"
        } else if was(number - 1) {
            "is one step behind"
        } else if was(number + 1) {
            "is one step ahead"
        } else {
            "is not restored"
        }
    }

    pub fn learning_rate(&self) -> Compared {
        if let Some((at, _, rates)) = self.first_differing(|key| key == RATE) {
            let step = &self.steps[at].0;
            let finding = finding(step, format!("the learning rate {}", self.course(at, rates[1])));
            return Compared::Differs(finding.note(values(step, rates)).note(SAVE_SCHEDULER));
        }
        let (step, resumed) = &self.steps[0];
        let schedules = step.paired_states(resumed).filter(|(_, a, b)| {
            a.schedules.iter().map(|each| &each.name).eq(b.schedules.iter().map(|each| &each.name))
        });
        let mut pairs = schedules.flat_map(|(_, a, b)| a.schedules.iter().zip(&b.schedules));
        // On another number of ranks, a script may rightly stretch its schedule.
        let is_lost = |(a, b): &(&Schedule, &Schedule)| {
            !has_same_future(a, b) && (self.is_same_mesh || a.position != b.position)
        };
        let Some((first, second)) = pairs.find(is_lost) else { return Compared::Same };
        let message = format!(
            "the learning rate will leave its schedule, because {} is not restored",
            first.name
        );
        let evidence = match first.position == second.position {
            true => "it is at the right step, and its later rates differ".to_owned(),
            false => format!(
                "it goes on from its step {}, and not from {}",
                second.position, first.position
            ),
        };
        Compared::Differs(finding(step, message).note(evidence).note(SAVE_SCHEDULER))
    }

    pub fn settings(&self) -> Compared {
        let is_other = |key: &str| key != RATE && !OF_SCHEDULERS.contains(&key);
        self.first_differing(is_other).map_or(Compared::Same, |(at, key, both)| {
            let step = &self.steps[at].0;
            let finding = finding(step, format!("the optimizer's {key} is not restored"));
            Compared::Differs(finding.note(values(step, both)))
        })
    }

    pub fn loss_scale(&self) -> Compared {
        let (step, resumed) = &self.steps[0];
        let mut scales: Vec<_> = (step.paired_states(resumed))
            .flat_map(|(_, a, b)| {
                a.scales.iter().filter_map(|(key, a)| Some((key, [(*a)?, (*b.scales.get(key)?)?])))
            })
            .collect();
        // The scale itself comes before the count that decides when it grows.
        scales.sort_by_key(|(key, _)| key.len());
        let lost = |(key, both): &(&String, [f64; 2])| -> Finding {
            finding(step, format!("the {key} is not restored"))
                .note(values(step, *both))
                .note("save and load the scaler's `state_dict()`")
        };
        match scales.iter().find(|(_, [a, b])| a != b) {
            Some(scale) => Compared::Differs(lost(scale)),
            None if scales.iter().all(|(_, [scale, _])| *scale == 1.0) => Compared::Absent,
            None => Compared::Same,
        }
    }
}
