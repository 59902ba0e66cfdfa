//! Checking a whole program before it runs.

use crate::cost::{Cost, check_mesh_elements};
use crate::diagnostic::{Position, Result};
use crate::limits::MAX_GRAPH_STEPS;
use crate::{Cause, Checker, Instruction, Program, Statement, Step};

/// The most instructions of a loop that validation follows, beyond the steps that show a growing graph.
const FOLLOWED_INSTRUCTIONS: u64 = 1 << 16;

impl Program {
    /// Checks the program without values, in a time that does not grow with a large step count.
    ///
    /// Of a long loop it follows the first steps and tries the last. A mistake that only a step
    /// between them makes, such as dividing by `i - 100000`, is reported when that step runs.
    pub fn validate(&self) -> Result<()> {
        self.walk(|checker, instruction, _| checker.apply(instruction))
    }

    /// As [`validate`](Self::validate), and also that an [`Evaluator`](crate::Evaluator) can afford the
    /// program in memory and time.
    pub fn validate_for_evaluation(&self) -> Result<()> {
        let mut cost = Cost::default();
        self.walk(|checker, instruction, repeats| cost.apply(checker, instruction, repeats))
    }

    /// Hands instructions to `apply`, each with the number of steps that it stands for.
    fn walk(
        &self,
        mut apply: impl FnMut(&mut Checker, &Instruction, u64) -> Result<()>,
    ) -> Result<()> {
        self.mesh.validate().map_err(|error| error.at(Position { line: 1, column: 1 }))?;
        let mut checker = Checker::new(&self.mesh);
        let mut follow = |statements: &[Statement], step: Option<Step<'_>>, repeats: u64| {
            statements.iter().try_for_each(|statement| {
                let mut instruction = statement.bind(step, 0)?;
                // No graph spans the steps that were skipped.
                if repeats > 1 {
                    instruction.step = None;
                }
                let applied = apply(&mut checker, &instruction, repeats)
                    .and_then(|()| check_mesh_elements(&checker, &instruction));
                applied.map_err(|mut error| {
                    if repeats > 1 {
                        error.message.push_str(" (by the last step)");
                    }
                    error
                })
            })
        };
        follow(&self.before, None, 1)?;
        let affordable =
            (FOLLOWED_INSTRUCTIONS / self.body().len().max(1) as u64).max(MAX_GRAPH_STEPS + 1);
        let followed = self.steps().min(affordable);
        (0..followed).try_for_each(|index| follow(self.body(), self.step(index), 1))?;
        if followed == self.steps() {
            return follow(&self.after, None, 1);
        }
        // The state is now that of an earlier step, so only mistakes that do not depend on it count.
        let last = follow(self.body(), self.step(self.steps() - 1), self.steps() - followed);
        match last.and_then(|()| follow(&self.after, None, 1)) {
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
}
