//! The weights that a step's loss gives its tokens, as data and as they are shown.

use std::fmt::{self, Display};

use maud::{Markup, html};
use serde::{Deserialize, Serialize};

use super::words::number;
use shardcheck_report::base::figures::amount;

/// The real weights in the largest term of one step's loss.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossWeights {
    /// The step.
    pub step: u64,
    /// What the term is a mean or a sum of: `token` or `element`.
    pub unit: String,
    /// The number of ranks that compute the same loss, and so share each token's weight.
    pub copies: u32,
    /// Each rank's micro-batches.
    pub micro_batches: Vec<MicroBatch>,
}

/// One micro-batch on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MicroBatch {
    /// The rank.
    pub rank: u32,
    /// Its position in the step, from 1.
    pub number: u32,
    /// The number of its tokens.
    pub count: f64,
    /// The weight of all of them together.
    pub weight: f64,
}

impl LossWeights {
    fn of_token(&self, batch: &MicroBatch) -> f64 {
        batch.weight * f64::from(self.copies) / batch.count
    }

    /// The weights of the lightest and of the heaviest token.
    fn range(&self) -> [f64; 2] {
        let weights =
            || self.micro_batches.iter().filter(|b| b.count > 0.0).map(|b| self.of_token(b));
        [f64::min, f64::max].map(|pick| weights().reduce(pick).unwrap_or(0.0))
    }

    pub(super) fn spread(&self) -> f64 {
        let [least, most] = self.range();
        most / least
    }

    pub(super) fn section(&self) -> Markup {
        html! {
            section {
                h2 { "Weights in the loss" }
                p { "At step " (self.step) ", " (self) "." }
                details {
                    summary { "By rank and micro-batch" }
                    table {
                        tr { th { "Rank" } th { "Micro-batch" } th { "Count" } th { "Weight" } th { "Each" } }
                        @for batch in &self.micro_batches {
                            tr {
                                td { (batch.rank) } td { (batch.number) } td { (amount(batch.count)) }
                                td { (number(batch.weight)) }
                                td { @if batch.count > 0.0 { (number(self.of_token(batch))) } }
                            }
                        }
                    }
                }
            }
        }
    }
}

impl Display for LossWeights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sum = |get: fn(&MicroBatch) -> f64| self.micro_batches.iter().map(get).sum::<f64>();
        let count = amount(sum(|batch| batch.count) / f64::from(self.copies));
        let [least, most] = self.range().map(number);
        let each = if least == most { least } else { format!("{least} to {most}") };
        let (unit, total) = (&self.unit, number(sum(|batch| batch.weight)));
        write!(f, "each of the loss's {count} {unit}s weighs {each}, and all together {total}")
    }
}
