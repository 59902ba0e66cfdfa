//! Statements that are ill-shaped on purpose: a valid one with one argument spoiled.

use shardcheck_model::limits::MAX_DIMS;
use shardcheck_model::{Argument, DType, Expr, Number, Op, Placement, Statement};

use super::builder::{Builder, Values};

const ATTEMPTS: usize = 6;
/// The name of an ill-shaped statement's result. Nothing reads it, so the rest of the program is
/// valid without that statement.
const TARGET: &str = "refused";

impl Builder<'_, '_> {
    /// Adds the statement that every runtime must refuse, if this case is still to have one.
    pub fn mistake(&mut self) {
        let written = self.section.len();
        if !self.needs_mistake || written == 0 {
            return;
        }
        for _ in 0..ATTEMPTS {
            let statement = self.section[written - 1 - self.draw.below(written.min(3))].clone();
            if self.add_spoiled(statement) {
                return;
            }
        }
    }

    /// As [`mistake`](Self::mistake), but spoils a copy of a statement that is still to come,
    /// because it cannot run twice.
    pub fn mistake_before(&mut self, statement: &Statement) {
        if self.needs_mistake {
            (0..ATTEMPTS).any(|_| self.add_spoiled(statement.clone()));
        }
    }

    fn add_spoiled(&mut self, mut statement: Statement) -> bool {
        statement.target = statement.target.map(|_| TARGET.into());
        if self.spoil_indices(&mut statement).or_else(|| self.spoil(&mut statement)).is_none() {
            return false;
        }
        self.needs_mistake = false;
        self.mistakes.push(statement.clone());
        self.section.push(statement);
        true
    }

    fn spoil(&mut self, statement: &mut Statement) -> Option<()> {
        let index = self.draw.below(statement.arguments.len());
        let Argument { value, .. } = statement.arguments.get_mut(index)?;
        self.spoil_value(value)?;
        let refusal = self.checker.preview(&self.bind(statement)?).err()?;
        refusal.cause.binds_runtimes().then_some(())
    }

    fn spoil_value(&mut self, value: &mut Expr) -> Option<()> {
        match value {
            Expr::Name(name) => {
                let info = self.checker.tensor(name)?;
                let (mut shape, mut dtype) = (info.shape.clone(), info.dtype);
                let dim = self.draw.below(shape.len());
                match (self.draw.below(4), shape.get_mut(dim)) {
                    (0 | 1, Some(size)) => *size += 1,
                    (2, _) => shape = self.shape(0..=MAX_DIMS),
                    _ => dtype = self.draw.pick(&DType::ALL),
                }
                *name = self.create(&shape, dtype, Values::default(), false)?.name;
            }
            Expr::List(items) => {
                let index = self.draw.below(items.len());
                let item = items.get_mut(index)?;
                if self.draw.one_in(3) {
                    let repeated = item.clone();
                    items.push(repeated);
                } else {
                    self.spoil_value(item)?;
                }
            }
            Expr::Number(Number::Int(int)) => *int += self.draw.pick(&[1, 4, -5]),
            Expr::Placement(placement) => {
                *placement = Placement::Shard(self.draw.pick(&[4, 2, -5]))
            }
            Expr::DType(dtype) => *dtype = self.draw.pick(&[DType::Int64, DType::Bool]),
            _ => return None,
        }
        Some(())
    }

    /// Indices out of range, which only a kernel can notice.
    fn spoil_indices(&mut self, statement: &mut Statement) -> Option<()> {
        const BEYOND: i64 = 1000;
        let position = match statement.op {
            Op::Embedding if self.draw.one_in(2) => 0,
            Op::CrossEntropy | Op::Index if self.draw.one_in(2) => 1,
            _ => return None,
        };
        self.checker.preview(&self.bind(statement)?).ok()?;
        let Expr::Name(name) = &mut statement.arguments[position].value else { return None };
        let shape = self.checker.tensor(name)?.shape.clone();
        let low = self.draw.pick(&[BEYOND, -BEYOND]);
        *name = self.indices(&shape, low..low + 2)?;
        Some(())
    }
}
