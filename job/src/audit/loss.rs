//! The weight that each token, micro-batch and rank has in a step, and the mistakes in it.
//!
//! The tape differentiates the sum of all ranks' losses. A job's gradients are that times one
//! factor, such as 1/8 for the mean over eight ranks. A term's weight on the tape, times that
//! factor, is its real weight.

use std::collections::{BTreeMap, BTreeSet};

use super::joined::JoinedStep;
use super::location::of_all;
use super::loss_weights::{LossWeights, MicroBatch};
use super::scorecard::Scorecard;
use super::tape_records::{Factor, Reduction, Tape, Term};
use super::words::{self, is_near};
use crate::finding::Finding;
use shardcheck_report::Kind;

/// The root mean square of the tokens' deviations from equal weights that fails an audit, and the
/// one that is only noted.
const UNEQUAL: f64 = 0.1;
const SLIGHTLY_UNEQUAL: f64 = 0.01;
/// A factor on a loss in 16 bits is rounded by up to this share.
const SHARE: f64 = 0.01;

/// One term of the loss, on one rank and in one micro-batch.
#[derive(Clone, Copy)]
struct Part<'a> {
    rank: u32,
    tape: &'a Tape,
    term: &'a Term,
}

pub struct Loss<'a> {
    step: &'a JoinedStep<'a>,
    all: Vec<Part<'a>>,
    /// The parts of the largest term. Others, such as an auxiliary loss, have the user's weights.
    main: Vec<Part<'a>>,
    /// The number of ranks that have a loss, and the most micro-batches that one of them has.
    pub ranks: u32,
    micro_batches: u32,
}

impl Part<'_> {
    /// The weight of all its tokens together.
    fn total(self) -> f64 {
        let Term { weight, count, .. } = *self.term;
        if self.term.reduction == Reduction::Sum { weight * count } else { weight }.abs()
    }

    fn divides_by(self, count: f64) -> bool {
        count > 1.0
            && self.term.factors.iter().any(|each| is_near(each.value.abs(), 1.0 / count, SHARE))
    }

    fn is_mean(self) -> bool {
        self.term.reduction == Reduction::Mean || self.divides_by(self.term.count)
    }

    /// Whether a factor is a number in the text of its line, as in `loss / 2`.
    fn is_literal(self, factor: &Factor) -> bool {
        self.tape.at(&factor.lines).take(1).any(|line| {
            let words =
                line.text.split(|each: char| !each.is_alphanumeric() && !"._".contains(each));
            let mut numbers = words.filter_map(|word| word.parse::<f64>().ok());
            numbers
                .any(|n| is_near(n, factor.value, SHARE) || is_near(n, 1.0 / factor.value, SHARE))
        })
    }
}

fn grouped<'a, K: Ord>(parts: &[Part<'a>], key: impl Fn(&Part<'a>) -> K) -> Vec<Vec<Part<'a>>> {
    let mut groups: BTreeMap<K, Vec<Part>> = BTreeMap::new();
    parts.iter().for_each(|part| groups.entry(key(part)).or_default().push(*part));
    groups.into_values().collect()
}

fn total(parts: &[Part]) -> f64 {
    parts.iter().map(|part| part.total()).sum()
}

fn count(parts: &[Part]) -> f64 {
    parts.iter().map(|part| part.term.count).sum()
}

impl<'a> Loss<'a> {
    pub fn new(step: &'a JoinedStep<'a>) -> Self {
        let parts = step
            .tapes
            .iter()
            .flat_map(|&(rank, tape)| tape.terms.iter().map(move |term| Part { rank, tape, term }));
        let all: Vec<_> = parts.filter(|part| part.total().is_finite()).collect();
        let size = |parts: &[Part]| -> f64 {
            parts.iter().map(|part| (part.term.weight * part.term.value).abs()).sum()
        };
        let main = grouped(&all, |part| &part.term.place).into_iter().max_by(|a, b| {
            (a[0].term.is_criterion.cmp(&b[0].term.is_criterion)).then(size(a).total_cmp(&size(b)))
        });
        let losses = || step.tapes.iter().map(|(_, tape)| tape.losses);
        Self {
            step,
            main: main.unwrap_or_default(),
            all,
            ranks: losses().filter(|&losses| losses > 0).count().max(1) as u32,
            micro_batches: losses().max().unwrap_or(1).max(1),
        }
    }

    /// The factor that averages over the ranks.
    pub fn mean(&self) -> f64 {
        1.0 / f64::from(self.ranks)
    }

    /// The factors that sum over some of the ranks, or over all.
    pub fn sums(&self) -> impl Iterator<Item = u32> {
        (2..=self.ranks).filter(|&size| self.ranks.is_multiple_of(size))
    }

    pub fn is_unknown(&self) -> bool {
        self.main.is_empty()
    }

    /// Whether the loss is a sum that nothing divides, so that any fixed factor may be meant.
    pub fn is_plain_sum(&self) -> bool {
        !self.is_unknown() && !self.main.iter().any(|part| part.is_mean()) && !self.is_batch_mean()
    }

    /// The factors that make all weights add up to 1.
    pub fn normalizing(&self) -> impl Iterator<Item = f64> {
        let factors =
            [&self.main, &self.all].map(|parts| self.step.first.loss_scale / total(parts));
        factors.into_iter().filter(|factor| factor.is_finite())
    }

    /// The factors between the job's gradients and the tape's that are right, the usual one first.
    pub fn right_factors(&self) -> Vec<f64> {
        let micro_batches = f64::from(self.micro_batches);
        let mut factors = vec![self.mean(), self.mean() / micro_batches];
        factors.extend(self.normalizing());
        let is_averaged = self.normalizing().any(|factor| is_near(factor, self.mean(), SHARE));
        for size in self.sums().filter(|_| !is_averaged).map(f64::from) {
            let divides =
                |part: &Part| part.divides_by(size) || part.divides_by(size * micro_batches);
            if self.main.iter().any(divides) {
                // A loss that is divided by a number of ranks is meant to be summed over them.
                let is_whole =
                    self.normalizing().any(|each| is_near(each, size * self.mean(), SHARE));
                factors.insert(if is_whole { 0 } else { factors.len() }, size * self.mean());
            } else if self.is_plain_sum() || self.is_batch_mean() {
                factors.push(size * self.mean());
            }
            factors.extend(self.is_plain_sum().then_some(size * self.mean() / micro_batches));
        }
        let mut asked = self.step.parameters.iter().map(|each| each.first().asked_factor);
        let first = asked.next().filter(|&first| asked.all(|other| other == first));
        factors.extend(first.map(|asked| asked * self.mean()));
        factors
    }

    fn loss_copies(&self) -> f64 {
        self.main.first().and_then(|part| part.tape.loss_copies).unwrap_or(1).into()
    }

    /// Whether the sum is divided by the tokens of all micro-batches, or of all ranks too.
    fn is_batch_mean(&self) -> bool {
        let of_rank = |rank: &Vec<Part>| rank.iter().all(|part| part.divides_by(count(rank)));
        self.is_global_mean()
            || (!self.is_unknown() && grouped(&self.main, |part| part.rank).iter().all(of_rank))
    }

    fn is_global_mean(&self) -> bool {
        let tokens = count(&self.main) / self.loss_copies();
        let is_divided =
            |part: &Part| part.term.reduction == Reduction::Sum && part.divides_by(tokens);
        !self.is_unknown() && self.main.iter().all(is_divided)
    }

    /// Reports the weights, given the factor between the job's gradients and the tape's.
    /// `takes_turns` says that other optimizers step after other backward passes.
    pub fn judge(&self, factor: f64, takes_turns: bool, scorecard: &mut Scorecard) {
        let weight = factor / self.step.first.loss_scale;
        if total(&self.main) <= 0.0 {
            return;
        }
        scorecard.audit.note_loss(self.weights(weight));
        let totals = [&self.main, &self.all].map(|parts| weight * total(parts));
        let is_one = totals.iter().any(|&total| is_near(total, 1.0, SHARE));
        let wrong = |total| self.wrong_total(factor, total, takes_turns);
        if let Some(finding) = totals.into_iter().filter(|_| !is_one).find_map(wrong) {
            scorecard.add_finding(finding);
        } else {
            self.judge_counts(weight, scorecard);
        }
    }

    fn weights(&self, weight: f64) -> LossWeights {
        let mut micro_batches = Vec::new();
        for rank in grouped(&self.main, |part| part.rank) {
            for (number, parts) in (1..).zip(grouped(&rank, |part| part.term.pass)) {
                let (rank, count, weight) = (rank[0].rank, count(&parts), weight * total(&parts));
                micro_batches.push(MicroBatch { rank, number, count, weight });
            }
        }
        let unit = if self.main[0].term.is_of_tokens { "token" } else { "element" }.to_owned();
        let copies = self.loss_copies() as u32;
        LossWeights { step: self.step.number(), unit, copies, micro_batches }
    }

    /// `main` is the weight of the largest term, or of all terms, as in a mix of two losses.
    fn wrong_total(&self, factor: f64, main: f64, takes_turns: bool) -> Option<Finding> {
        let own: Vec<_> =
            self.main.iter().filter(|p| p.rank == self.main[0].rank).copied().collect();
        let (part, passes) = (own[0], grouped(&own, |part| part.term.pass).len() as f64);
        let replicas = f64::from(self.ranks) / self.loss_copies();
        let is_mean = self.main.iter().all(|part| part.is_mean());
        let is_loop = grouped(&own, |part| (&part.term.callers, part.term.occurrence))
            .iter()
            .any(|parts| parts.len() > 1);
        // A discriminator adds its losses on real and on fake data.
        let is_loop = is_loop && !(takes_turns && passes == 2.0);
        let (topic, mistake, remedy) = if is_mean && is_loop && is_near(main, passes, SHARE) {
            let mistake =
                format!("the means of {passes} micro-batches are added, and never divided");
            ("undivided", mistake, "divide each loss by the number of micro-batches")
        } else if is_near(main, 1.0 / passes, SHARE) && self.divisions(part, passes, factor) > 1 {
            let mistake = format!("the loss is divided twice for its {passes} micro-batches");
            ("divided-twice", mistake, "divide once: a trainer or a pipeline may do it for you")
        } else if self.is_global_mean() && self.is_off_by_ranks(part, main, replicas) {
            let mistake = "the loss is divided by the tokens of all ranks, and then by the wrong \
                number of ranks";
            let remedy = "if the gradients are averaged over ranks, multiply the loss once by the \
                number of data-parallel ranks";
            ("ranks", mistake.to_owned(), remedy)
        } else {
            return None;
        };
        let message = format!(
            "the weights of the loss add up to {} and not to 1, at step {}",
            words::number(main),
            self.step.number()
        );
        let factors = part.term.factors.iter().flat_map(|factor| part.tape.at(&factor.lines));
        let finding = Finding::new(Kind::Gradient, message)
            .note(mistake)
            .note(remedy)
            .note(format!("if that is meant, add `gradient-loss-{topic}` to the file of --known"));
        let finding = finding.at(factors.chain(part.tape.at(&part.term.lines)));
        Some(finding.at(of_all(self.step, |tape| &tape.backward)).about(&format!("loss-{topic}")))
    }

    /// How often the loss or the gradients are divided for the sake of the micro-batches.
    fn divisions(&self, part: Part, passes: f64, factor: f64) -> usize {
        // With two micro-batches, a half that the user wrote is more likely a coefficient.
        let is_coefficient = |each: &Factor| {
            passes == 2.0 && each.is_users && (!each.is_division || part.is_literal(each))
        };
        let factors = &part.term.factors;
        let is_division = |value: f64| passes > 1.0 && is_near(value.abs(), 1.0 / passes, SHARE);
        let seen = factors.iter().filter(|each| is_division(each.value) && !is_coefficient(each));
        let by_hook = part.term.weight / factors.iter().map(|each| each.value).product::<f64>();
        let is_by_tokens = passes > 1.0 && !part.is_mean() && self.is_batch_mean();
        let others = [is_division(by_hook), is_division(factor / self.mean()), is_by_tokens];
        seen.count() + others.into_iter().filter(|&is| is).count()
    }

    fn is_off_by_ranks(&self, part: Part, total: f64, replicas: f64) -> bool {
        let is_users = |each: &Factor| each.is_users && is_near(each.value, total, SHARE);
        let sizes: BTreeSet<_> = self.sums().chain([replicas as u32]).filter(|&n| n > 1).collect();
        let is_size = |size: f64| is_near(total, size, SHARE) || is_near(total, 1.0 / size, SHARE);
        sizes.into_iter().map(f64::from).any(is_size) && !part.term.factors.iter().any(is_users)
    }

    /// Finds a mean of means over unequal numbers of tokens.
    fn judge_counts(&self, weight: f64, scorecard: &mut Scorecard) {
        let first = |part: &&Part| part.term.occurrence == 0 && part.term.count > 0.0;
        let parts: Vec<_> = self.main.iter().filter(first).copied().collect();
        let each = |part: &Part| weight * part.total() / part.term.count;
        let mean = weight * total(&parts) / count(&parts);
        let squares: f64 =
            parts.iter().map(|p| p.term.count * (each(p) / mean - 1.0).powi(2)).sum();
        let deviation = (squares / count(&parts)).sqrt();
        let are_equal = |groups: Vec<Vec<Part>>| {
            groups.len() > 1
                && groups.iter().all(|g| is_near(total(g), total(&groups[0]), 2.0 * SHARE))
        };
        let over = if are_equal(grouped(&parts, |part| (part.rank, part.term.pass))) {
            if self.micro_batches > 1 { "micro-batch" } else { "rank" }
        } else if are_equal(grouped(&parts, |part| part.term.pass)) {
            "micro-batch"
        } else if are_equal(grouped(&parts, |part| part.rank)) {
            "rank"
        } else {
            return;
        };
        let unit = if parts[0].term.is_of_tokens { "tokens" } else { "elements" };
        if deviation > UNEQUAL {
            let range = |get: &dyn Fn(&Part) -> f64| {
                let [least, most] =
                    [f64::min, f64::max].map(|pick| parts.iter().map(get).reduce(pick));
                [least, most].map(|value| words::number(value.unwrap_or(0.0))).join(" to ")
            };
            let message = format!(
                "the loss is a mean of means over unequal numbers of {unit}, at step {}",
                self.step.number()
            );
            let finding = Finding::new(Kind::Gradient, message)
                .note(format!(
                    "each {over} has the same weight, although the means are over {} {unit}",
                    range(&|part| part.term.count)
                ))
                .note(format!(
                    "one of them weighs {}, where one batch on one device gives each {}",
                    range(&each),
                    words::number(mean * self.loss_copies())
                ))
                .note(format!(
                    "sum the loss, divide it by the {unit} of all micro-batches and ranks, and multiply \
                     it by the number of ranks that the gradients are averaged over"
                ))
                .note("if that weighting is meant, add `gradient-loss-mean-of-means` to the file of --known");
            let Part { tape, term, .. } = parts[0];
            let factors = term.factors.iter().flat_map(|factor| tape.at(&factor.lines));
            scorecard.add_finding(
                finding.at(tape.at(&term.lines).chain(factors)).about("loss-mean-of-means"),
            );
        } else if deviation > SLIGHTLY_UNEQUAL {
            scorecard.warn(format!(
                "each {over} has the same weight in the loss, although their numbers of {unit} differ a little"
            ));
        }
    }
}
