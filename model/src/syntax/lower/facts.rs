//! Answers lowering's queries about a tensor, such as its shape, by running a checker on the statements so far.
//!
//! The loop's body is lowered once, so an answer must be a constant or arithmetic on the loop variable. It is
//! guessed from a few sampled steps, and `Facts::verify` later checks it on every step that validation visits.

use super::Lowering;
use super::aliasing::Claim;
use super::value::{Origin, Value};
use crate::diagnostic::{Position, Result, problem};
use crate::validate::LenientChecker;
use crate::{Checker, DType, Expr, Layer, Name, Number, Program, Role, Step};

const SAMPLED_STEPS: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub(super) enum Query {
    Ndim,
    Size(usize),
    /// The dtype, as an index into `DType::ALL`.
    DType,
    IsDistributed,
    IsLocal,
    RequiresGrad,
    IsLeaf,
    HasGrad,
    IsContiguous,
}

impl Query {
    fn answer(self, checker: &Checker, name: &str) -> Option<usize> {
        let tensor = checker.tensor(name)?;
        Some(match self {
            Self::Ndim => tensor.shape.len(),
            Self::Size(dim) => *tensor.shape.get(dim)?,
            Self::DType => DType::ALL.iter().position(|&dtype| dtype == tensor.dtype)?,
            Self::IsDistributed => usize::from(tensor.role == Role::Distributed),
            Self::IsLocal => usize::from(tensor.role == Role::Local),
            Self::RequiresGrad => tensor.requires_grad.into(),
            Self::IsLeaf => tensor.is_leaf.into(),
            Self::HasGrad => checker.has_grad(name).into(),
            Self::IsContiguous => tensor.is_contiguous().into(),
        })
    }

    fn varies(self) -> crate::Diagnostic {
        let what = match self {
            Self::Ndim | Self::Size(_) | Self::IsContiguous => "shape",
            Self::DType | Self::IsDistributed | Self::IsLocal => "type",
            Self::RequiresGrad | Self::IsLeaf | Self::HasGrad => "gradient",
        };
        problem!(
            Syntax,
            "this is not supported on a tensor whose {what} changes in this way from step to step"
        )
    }
}

/// An answer that lowering has relied on, and that remains to be verified.
struct Assumption {
    /// The number of statements before the query, and whether the query is in the loop.
    place: (usize, bool),
    tensor: Name,
    content: Content,
    position: Position,
}

enum Content {
    Answer(Query, Expr),
    Claim(Claim),
}

impl Assumption {
    fn verify(&self, checker: &Checker, step: Option<Step<'_>>) -> Result<()> {
        match &self.content {
            Content::Answer(query, answer)
                if gives(answer, step, query.answer(checker, &self.tensor)) =>
            {
                Ok(())
            }
            Content::Answer(query, _) => Err(query.varies()),
            Content::Claim(claim) => claim.verify(checker, &self.tensor),
        }
    }
}

#[derive(Default)]
pub(super) struct Facts {
    /// One checker for each sampled step inside the loop, and a single one outside it. Empty until the first query.
    checkers: Vec<(Option<u64>, LenientChecker)>,
    /// The number of statements that the checkers have applied.
    followed: usize,
    /// The assumptions, sorted by `place`.
    assumptions: Vec<Assumption>,
}

impl Facts {
    pub fn start_again(&mut self) {
        (self.checkers, self.followed) = (Vec::new(), 0);
    }

    pub fn forget_after(&mut self, statements: usize) {
        self.assumptions
            .truncate(self.assumptions.partition_point(|fact| fact.place.0 <= statements));
    }

    pub fn is_about(&self, tensor: &Name, line_start: usize) -> bool {
        let mut own = self.assumptions.iter().rev().take_while(|fact| fact.place.0 >= line_start);
        own.any(|fact| fact.tensor == *tensor)
    }

    pub fn rename(&mut self, from: &Name, to: &Name, line_start: usize) {
        let own = self.assumptions.iter_mut().rev().take_while(|fact| fact.place.0 >= line_start);
        own.filter(|fact| fact.tensor == *from).for_each(|fact| fact.tensor = to.clone());
    }

    pub fn verify(&self, program: &Program) -> Result<()> {
        if self.assumptions.is_empty() {
            return Ok(());
        }
        let mut lenient = LenientChecker::new(&program.mesh);
        let check = |lenient: &LenientChecker, place: (usize, bool), step: Option<Step<'_>>| {
            let first = self.assumptions.partition_point(|fact| fact.place.0 < place.0);
            let near = self.assumptions[first..].iter().take_while(|fact| fact.place.0 == place.0);
            for fact in near.filter(|fact| fact.place == place && lenient.has(&fact.tensor).is_ok())
            {
                fact.verify(&lenient.checker, step).map_err(|mistake| mistake.at(fact.position))?;
            }
            Ok(())
        };
        for visit in program.visits() {
            check(&lenient, (visit.index, visit.step.is_some()), visit.step)?;
            _ = lenient.apply(&visit);
            check(&lenient, (visit.index + 1, visit.step.is_some()), visit.step)?;
        }
        check(&lenient, (program.statements().count(), false), None)
    }
}

fn gives(expr: &Expr, step: Option<Step<'_>>, answer: Option<usize>) -> bool {
    answer.is_some_and(|answer| expr.evaluate(step) == Ok(Number::Int(answer as i64)))
}

impl Lowering<'_> {
    /// Applies a range of statements to the checkers, forking them where the loop starts and keeping the last
    /// at its end.
    fn follow(
        &self,
        checkers: &mut Vec<(Option<u64>, LenientChecker)>,
        statements: std::ops::Range<usize>,
    ) {
        for index in statements.start..=statements.end {
            let repeat = self
                .repeat
                .as_ref()
                .filter(|span| span.start <= index && span.end.is_none_or(|end| index < end));
            match (repeat, checkers.pop().expect("there is a checker")) {
                (Some(repeat), (None, before)) => {
                    let last = repeat.count.saturating_sub(1);
                    let steps = (0..last.min(SAMPLED_STEPS)).chain([last]);
                    *checkers = steps.map(|step| (Some(step), before.clone())).collect();
                }
                (None, (_, last)) => *checkers = vec![(None, last)],
                (_, last) => checkers.push(last),
            }
            for (step, lenient) in checkers.iter_mut().filter(|_| index < statements.end) {
                let step =
                    step.zip(repeat).map(|(index, span)| Step { variable: &span.variable, index });
                _ = lenient.apply(&crate::validate::Visit::once(
                    index,
                    &self.statements[index],
                    step,
                ));
            }
        }
    }

    /// Calls `read` on the checker of each sampled step, at the current statement. `name` must be defined.
    pub(super) fn sample<T>(
        &mut self,
        name: &Name,
        read: impl Fn(&Checker) -> T,
    ) -> Result<Vec<(Option<u64>, T)>> {
        let mut checkers = std::mem::take(&mut self.facts.checkers);
        if checkers.is_empty() {
            checkers.push((None, LenientChecker::new(&self.mesh_so_far())));
        }
        self.follow(&mut checkers, self.facts.followed..self.line_start);
        self.facts.followed = self.line_start;
        let answers = |checkers: &[(Option<u64>, LenientChecker)]| {
            checkers
                .iter()
                .map(|(step, lenient)| lenient.has(name).map(|()| (*step, read(&lenient.checker))))
                .collect()
        };
        // The current line's statements may still change, so they are applied to copies of the checkers.
        let own = &self.statements[self.line_start..];
        let changes = |statement: &crate::Statement| {
            statement.target.as_ref() == Some(name) || !statement.op.has_result()
        };
        let (answers, cost) = if own.iter().any(changes) {
            let mut copies = checkers.clone();
            self.follow(&mut copies, self.line_start..self.statements.len());
            (answers(&copies), copies.len() * (own.len() + self.names.len() / 32))
        } else {
            (answers(&checkers), own.len() / 32)
        };
        self.facts.checkers = checkers;
        self.add_size(cost).and(answers)
    }

    /// Answers a query, or returns `None` if the answer varies by step and no expression in the loop computes it.
    fn answer(&mut self, name: &Name, query: Query) -> Result<Option<Expr>> {
        let answers = self.sample(name, |checker| query.answer(checker, name))?;
        let first = answers[0].1.ok_or_else(|| problem!(Name, "`{name}` is not a tensor"))?;
        let variable = self.step().map_or("", |step| step.variable);
        let fits = |expr: &Expr| {
            answers.iter().all(|&(step, answer)| {
                gives(expr, step.map(|index| Step { variable, index }), answer)
            })
        };
        let mut answer = Some(Expr::from(first)).filter(fits);
        if let (None, Query::Size(_), Some(repeat)) = (&answer, query, &self.repeat) {
            let arguments =
                self.statements[repeat.start..].iter().flat_map(|statement| &statement.arguments);
            answer = arguments
                .flat_map(|argument| argument.value.nodes())
                .find(|expr| fits(expr))
                .cloned();
            self.add_size(self.statements.len() - repeat.start)?;
        }
        // An answer from before the loop is exact, and needs no later verification.
        if let Some(answer) = answer.clone().filter(|_| self.repeat.is_some()) {
            self.assume(name, Content::Answer(query, answer));
        }
        Ok(answer)
    }

    fn assume(&mut self, name: &Name, content: Content) {
        let (place, position) =
            ((self.statements.len(), self.step().is_some()), self.site.position);
        self.facts.assumptions.push(Assumption { place, tensor: name.clone(), content, position });
    }

    /// Refuses the program unless the claim is true of this tensor here, in every step.
    pub(super) fn claim(&mut self, name: &Name, claim: Claim) {
        self.assume(name, Content::Claim(claim));
    }

    pub(super) fn ask(&mut self, name: &Name, query: Query) -> Result<usize> {
        match self.answer(name, query)? {
            Some(Expr::Number(Number::Int(answer))) => Ok(answer as usize),
            _ => Err(query.varies()),
        }
    }

    pub(super) fn holds(&mut self, name: &Name, query: Query) -> Result<bool> {
        Ok(self.ask(name, query)? == 1)
    }

    pub(super) fn size(&mut self, name: &Name, dim: usize) -> Result<Value> {
        let size = self.answer(name, Query::Size(dim))?;
        Ok(size.map_or(
            Value::opaque("a size that changes in this way from step to step", Origin::Immutable),
            Value::from,
        ))
    }

    pub(super) fn shape(&mut self, name: &Name) -> Result<Vec<Value>> {
        (0..self.ask(name, Query::Ndim)?).map(|dim| self.size(name, dim)).collect()
    }

    pub(super) fn layers(&mut self, net: &Name) -> Result<Vec<Layer>> {
        let mut nets =
            self.sample(net, |checker| checker.net(net).map(|net| net.layers.clone()))?;
        nets.swap_remove(0).1.ok_or_else(|| problem!(Name, "`{net}` is not a net"))
    }
}
