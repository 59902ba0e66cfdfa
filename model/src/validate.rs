//! Checking a whole program before it runs.

use crate::diagnostic::{Position, Result};
use crate::limits::MAX_GRAPH_STEPS;
use crate::{Cause, Checker, Program, Statement, Step};

/// The most instructions of a loop that validation follows, beyond the steps that show a growing graph.
const FOLLOWED_INSTRUCTIONS: u64 = 1 << 16;

impl Program {
    /// Checks the program without values, in a time that does not grow with a large step count.
    ///
    /// Of a long loop it follows the first steps and tries the last. A mistake that only a step
    /// between them makes, such as dividing by `i - 100000`, is reported when that step runs.
    pub fn validate(&self) -> Result<()> {
        self.mesh.validate().map_err(|error| error.at(Position { line: 1, column: 1 }))?;
        let mut checker = Checker::new(&self.mesh);
        checker.follow(&self.before, None)?;
        let affordable =
            (FOLLOWED_INSTRUCTIONS / self.body().len().max(1) as u64).max(MAX_GRAPH_STEPS + 1);
        let followed = self.steps().min(affordable);
        for index in 0..followed {
            checker.follow(self.body(), self.step(index))?;
        }
        if followed == self.steps() {
            return checker.follow(&self.after, None);
        }
        // The state is now that of an earlier step, so only mistakes that do not depend on it count.
        let last = checker.follow_as(self.body(), self.step(self.steps() - 1), Some(followed));
        match last.and_then(|()| checker.follow(&self.after, None)) {
            Err(error) if matches!(error.cause, Cause::Limit | Cause::Argument | Cause::Name) => {
                Err(error)
            }
            _ => Ok(()),
        }
    }
}

impl Checker {
    pub(crate) fn follow(
        &mut self,
        statements: &[Statement],
        step: Option<Step<'_>>,
    ) -> Result<()> {
        statements.iter().try_for_each(|statement| self.apply(&statement.bind(step, 0)?))
    }

    /// Follows the statements of one step as if they came at another, so that no graph seems to span the gap.
    fn follow_as(
        &mut self,
        statements: &[Statement],
        step: Option<Step<'_>>,
        seen_as: Option<u64>,
    ) -> Result<()> {
        statements.iter().try_for_each(|statement| {
            let mut instruction = statement.bind(step, 0)?;
            let real = instruction.clone();
            instruction.step = seen_as;
            self.apply(&instruction).map_err(|error| self.preview(&real).err().unwrap_or(error))
        })
    }
}
