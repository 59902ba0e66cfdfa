//! Gives each random statement a seed, so that two draws are equal exactly if they would be in PyTorch.
//!
//! After `manual_seed(s)`, a draw's seed is a multiple of `s` plus its position in that stream of numbers. In the
//! loop, the position grows with the step. So an unrolled loop draws what the program's one loop does.

use std::collections::BTreeSet;

use super::Lowering;
use super::operators::{arithmetic, folded};
use super::value::Value;
use crate::bind::default_seed;
use crate::diagnostic::{Position, Result, problem, require};
use crate::shape::numel;
use crate::{Argument, BinaryOp, Expr, Kind, Op, Statement, Step};

/// The distance between the streams of neighbouring seeds. It is prime, so that no regular stride links two.
const STREAM_LENGTH: i64 = 1_000_000_007;

/// Where something is, relative to the program's loop.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Before,
    Inside,
    After,
}

/// One call of `manual_seed`.
pub(super) struct Seeding {
    /// Where the call is: the phase, and the number of statements before it.
    place: (Phase, usize),
    /// The first position of its stream, or `None` if the seed is opaque.
    start: Option<Expr>,
    position: Position,
}

/// Whether the statement draws random numbers, and has no `seed=`.
fn needs_seed(statement: &Statement) -> bool {
    statement.op.spec().params.iter().any(|param| param.kind == Kind::Seed)
        && statement.arguments.iter().all(|argument| argument.keyword.as_deref() != Some("seed"))
}

/// How far a draw advances the stream. Each distribution uses PyTorch's generator in its own way.
fn advance(statement: &Statement, step: Option<Step<'_>>) -> i64 {
    let Ok(draw) = statement.bind(step, 0) else { return 0 };
    let (elements, factor) = match draw.op {
        Op::Sequential => {
            let parameters =
                draw.layers().take(crate::limits::MAX_LAYERS).flat_map(|layer| layer.parameters());
            (parameters.map(|parameter| numel(&parameter.shape) as i64).sum(), 3001)
        }
        op => {
            let elements =
                draw.ints("size").iter().fold(1, |all: i64, &size| all.saturating_mul(size));
            (
                elements,
                [(Op::Rand, 1009), (Op::Randint, 2003)]
                    .into_iter()
                    .find(|it| it.0 == op)
                    .map_or(1, |it| it.1),
            )
        }
    };
    elements.clamp(i64::from(step.is_some()), 1 << 26) * factor
}

fn plus(expr: Expr, offset: i64) -> Expr {
    let sum = if offset == 0 { expr } else { Expr::binary(expr, BinaryOp::Add, offset) };
    sum.evaluate(None).map_or(sum, Expr::from)
}

impl Lowering<'_> {
    fn phase(&self) -> Phase {
        match &self.repeat {
            None => Phase::Before,
            Some(span) if span.end.is_none() => Phase::Inside,
            Some(_) => Phase::After,
        }
    }

    pub(super) fn manual_seed(&mut self, seed: Value) -> Result<Value> {
        let start = match (&seed, seed.int()) {
            (Value::Opaque(..), _) => {
                let is_once =
                    self.step().is_none() && self.seedings.iter().all(|it| it.start.is_some());
                require!(is_once, Syntax, "`manual_seed` of {seed} is supported only once");
                None
            }
            (_, Ok(seed)) => Some(Expr::from(seed % (1 << 32) * STREAM_LENGTH)),
            _ => {
                let is_integer =
                    matches!(seed.expr()?.evaluate(self.step()), Ok(crate::Number::Int(_)));
                require!(is_integer, Argument, "`manual_seed` takes an integer, not {seed}");
                Some(folded(arithmetic(&seed, "*", &STREAM_LENGTH.into())?).expr()?)
            }
        };
        let place = (self.phase(), self.statements.len());
        self.seedings.push(Seeding { place, start, position: self.site.position });
        Ok(Value::environment("`manual_seed()`"))
    }

    /// `torch.cuda.manual_seed` acts only on some devices, so it is supported where it makes no difference.
    pub(super) fn seed_device(&self) -> Result<()> {
        let since = self
            .seedings
            .last()
            .filter(|last| last.place.0 == self.phase())
            .map(|last| last.place.1);
        let has_drawn = self.statements.iter().skip(since.unwrap_or(0)).any(needs_seed);
        let is_idle = !has_drawn && (since.is_some() || self.step().is_none());
        require!(
            is_idle,
            Syntax,
            "seeding one device is not supported here; use `torch.manual_seed`"
        );
        Ok(())
    }

    pub(super) fn assign_seeds(&mut self) -> Result<()> {
        let all = self.statements.len();
        let (start, end) =
            self.repeat.as_ref().map_or((all, all), |span| (span.start, span.end.unwrap_or(all)));
        let (variable, count) = self
            .repeat
            .as_ref()
            .map(|span| (span.variable.clone(), span.count))
            .unwrap_or_default();
        let first_step = Some(Step { variable: &variable, index: 0 });
        self.require_repeatable(start..end, &variable)?;
        let reseeds = self.seedings.iter().any(|seeding| seeding.place.0 == Phase::Inside);
        let draws = self.statements[start..end].iter().filter(|statement| needs_seed(statement));
        let per_step: i64 = draws.map(|draw| advance(draw, first_step)).sum();

        let mut seedings = self.seedings.iter().peekable();
        let (mut stream, mut position, mut names) = (None::<Expr>, 0_i64, BTreeSet::new());
        for (phase, range) in
            [(Phase::Before, 0..start), (Phase::Inside, start..end), (Phase::After, end..all)]
        {
            let step = first_step.filter(|_| phase == Phase::Inside);
            for index in range.start..=range.end {
                while let Some(seeding) =
                    seedings.next_if(|it| it.place.0 == phase && it.place.1.min(range.end) <= index)
                {
                    (stream, position) =
                        (Some(seeding.start.clone().unwrap_or((-STREAM_LENGTH / 2).into())), 0);
                }
                let Some(draw) =
                    self.statements[..range.end].get_mut(index).filter(|it| needs_seed(it))
                else {
                    continue;
                };
                let Some(mut seed) = stream.clone().map(|start| plus(start, position)) else {
                    // The default seed comes from the name, which several draws may have.
                    let name = draw.target.clone().unwrap_or_default();
                    if !names.insert(name.clone()) {
                        draw.arguments
                            .push(Argument::keyword("seed", default_seed(index as u64, &name)));
                    }
                    continue;
                };
                position = position.saturating_add(advance(draw, step));
                if step.is_some() && !reseeds {
                    seed = Expr::binary(
                        seed,
                        BinaryOp::Add,
                        Expr::binary(&variable, BinaryOp::Mul, per_step),
                    );
                }
                draw.arguments.push(Argument::keyword("seed", seed));
                draw.arguments.extend(step.map(|_| Argument::keyword("varies", false)));
            }
            let later_steps = i64::try_from(count).unwrap_or(i64::MAX) - 1;
            if step.is_some() && reseeds {
                stream.iter_mut().for_each(|start| start.replace(&variable, &later_steps.into()));
            } else if step.is_some() {
                position = position.saturating_add(later_steps.saturating_mul(per_step));
            }
        }
        Ok(())
    }

    /// Refuses a loop in which a draw's position is not linear in the step.
    fn require_repeatable(&self, body: std::ops::Range<usize>, variable: &str) -> Result<()> {
        let inside = self.seedings.iter().find(|seeding| seeding.place.0 == Phase::Inside);
        if let Some(first) = inside
            && self.statements.iter().take(first.place.1).skip(body.start).any(needs_seed)
        {
            let mistake =
                problem!(Syntax, "a loop must call `manual_seed` before its first random numbers");
            return Err(mistake.at(first.position));
        }
        let changes =
            |draw: &Statement| draw.arguments.iter().any(|it| it.value.mentions(variable));
        let is_irregular =
            self.statements[body].iter().any(|draw| needs_seed(draw) && changes(draw));
        let mut outside = self.seedings.iter().filter(|seeding| seeding.place.0 != Phase::Inside);
        match outside.nth(usize::from(inside.is_none())).filter(|_| is_irregular) {
            Some(again) => Err(problem!(
                Syntax,
                "a second `manual_seed` is not supported with random tensors whose size changes from step to step"
            )
            .at(again.position)),
            None => Ok(()),
        }
    }
}
