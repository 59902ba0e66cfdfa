//! What lowering needs to know of a tensor, such as its shape.
//!
//! A statement is the same in every step of the loop, so the answer must be too, or else arithmetic on
//! the loop variable. It is found on a few steps, and then held to all that validation follows.

use super::Lowering;
use super::value::Value;
use crate::diagnostic::{Position, Result, problem};
use crate::validate::Follower;
use crate::{Checker, DType, Expr, Layer, Name, Number, Program, Role, Step};

const SAMPLED_STEPS: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub(super) enum Question {
    Ndim,
    Size(usize),
    /// Its position in `DType::ALL`.
    DType,
    IsDistributed,
    IsLocal,
    RequiresGrad,
    IsLeaf,
    HasGrad,
}

impl Question {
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
        })
    }

    fn varies(self) -> crate::Diagnostic {
        let what = match self {
            Self::Ndim | Self::Size(_) => "shape",
            Self::DType | Self::IsDistributed | Self::IsLocal => "type",
            Self::RequiresGrad | Self::IsLeaf | Self::HasGrad => "gradient",
        };
        problem!(
            Syntax,
            "this is not supported on a tensor whose {what} changes in this way from step to step"
        )
    }
}

/// An answer that lowering has built on.
struct Assumption {
    /// The statements before it, and whether it is in the loop.
    place: (usize, bool),
    tensor: Name,
    question: Question,
    answer: Expr,
    position: Position,
}

#[derive(Default)]
pub(super) struct Facts {
    /// One for each sampled step inside the loop, and else one. They start at the first question.
    followers: Vec<(Option<u64>, Follower)>,
    /// The statements that they have followed.
    followed: usize,
    /// In order of place.
    assumptions: Vec<Assumption>,
}

impl Facts {
    pub fn start_again(&mut self) {
        (self.followers, self.followed) = (Vec::new(), 0);
    }

    pub fn forget_after(&mut self, statements: usize) {
        self.assumptions.truncate(self.assumptions.partition_point(|it| it.place.0 <= statements));
    }

    pub fn is_about(&self, tensor: &Name) -> bool {
        self.assumptions.iter().any(|it| it.tensor == *tensor)
    }

    pub fn rename(&mut self, from: &Name, to: &Name, line_start: usize) {
        let own = self.assumptions.iter_mut().rev().take_while(|it| it.place.0 >= line_start);
        own.filter(|it| it.tensor == *from).for_each(|it| it.tensor = to.clone());
    }

    pub fn verify(&self, program: &Program) -> Result<()> {
        if self.assumptions.is_empty() {
            return Ok(());
        }
        let mut follower = Follower::new(&program.mesh);
        let check = |follower: &Follower, place: (usize, bool), step: Option<Step<'_>>| {
            let first = self.assumptions.partition_point(|it| it.place.0 < place.0);
            let near = self.assumptions[first..].iter().take_while(|it| it.place.0 == place.0);
            for it in near.filter(|it| it.place == place && follower.has(&it.tensor).is_ok()) {
                if !gives(&it.answer, step, it.question.answer(&follower.checker, &it.tensor)) {
                    return Err(it.question.varies().at(it.position));
                }
            }
            Ok(())
        };
        for visit in program.visits() {
            check(&follower, (visit.index, visit.step.is_some()), visit.step)?;
            _ = follower.apply(&visit);
            check(&follower, (visit.index + 1, visit.step.is_some()), visit.step)?;
        }
        check(&follower, (program.statements().count(), false), None)
    }
}

fn gives(expr: &Expr, step: Option<Step<'_>>, answer: Option<usize>) -> bool {
    answer.is_some_and(|answer| expr.evaluate(step) == Ok(Number::Int(answer as i64)))
}

impl Lowering<'_> {
    /// Brings followers from one statement to a later one.
    fn follow(
        &self,
        followers: &mut Vec<(Option<u64>, Follower)>,
        statements: std::ops::Range<usize>,
    ) {
        for index in statements.start..=statements.end {
            let repeat = self
                .repeat
                .as_ref()
                .filter(|it| it.start <= index && it.end.is_none_or(|end| index < end));
            match (repeat, followers.pop().expect("there is a follower")) {
                (Some(repeat), (None, before)) => {
                    let last = repeat.count.saturating_sub(1);
                    let steps = (0..last.min(SAMPLED_STEPS)).chain([last]);
                    *followers = steps.map(|step| (Some(step), before.clone())).collect();
                }
                (None, (_, last)) => *followers = vec![(None, last)],
                (_, last) => followers.push(last),
            }
            for (step, follower) in followers.iter_mut().filter(|_| index < statements.end) {
                let step =
                    step.zip(repeat).map(|(index, it)| Step { variable: &it.variable, index });
                _ = follower.apply(&crate::validate::Visit::once(
                    index,
                    &self.statements[index],
                    step,
                ));
            }
        }
    }

    /// What each sampled step has to say of a name at this point.
    fn sample<T>(
        &mut self,
        name: &Name,
        read: impl Fn(&Checker) -> T,
    ) -> Result<Vec<(Option<u64>, T)>> {
        let mut followers = std::mem::take(&mut self.facts.followers);
        if followers.is_empty() {
            followers.push((None, Follower::new(&self.mesh_so_far())));
        }
        self.follow(&mut followers, self.facts.followed..self.line_start);
        self.facts.followed = self.line_start;
        let answers = |followers: &[(Option<u64>, Follower)]| {
            followers
                .iter()
                .map(|(step, it)| it.has(name).map(|()| (*step, read(&it.checker))))
                .collect()
        };
        // The statements of this line may yet change, so copies follow them.
        let own = &self.statements[self.line_start..];
        let changes =
            |it: &crate::Statement| it.target.as_ref() == Some(name) || !it.op.has_result();
        let (answers, cost) = if own.iter().any(changes) {
            let mut copies = followers.clone();
            self.follow(&mut copies, self.line_start..self.statements.len());
            (answers(&copies), copies.len() * (own.len() + self.names.len() / 32))
        } else {
            (answers(&followers), own.len() / 32)
        };
        self.facts.followers = followers;
        self.spend(cost).and(answers)
    }

    /// `None` if it differs from step to step, and no arithmetic in the loop gives it.
    fn answer(&mut self, name: &Name, question: Question) -> Result<Option<Expr>> {
        let answers = self.sample(name, |checker| question.answer(checker, name))?;
        let first = answers[0].1.ok_or_else(|| problem!(Name, "`{name}` is no tensor"))?;
        let variable = self.step().map_or("", |step| step.variable);
        let fits = |expr: &Expr| {
            answers.iter().all(|&(step, answer)| {
                gives(expr, step.map(|index| Step { variable, index }), answer)
            })
        };
        let mut answer = Some(Expr::from(first)).filter(fits);
        if let (None, Question::Size(_), Some(repeat)) = (&answer, question, &self.repeat) {
            let arguments = self.statements[repeat.start..].iter().flat_map(|it| &it.arguments);
            answer = arguments.flat_map(|it| it.value.nodes()).find(|it| fits(it)).cloned();
            self.spend(self.statements.len() - repeat.start)?;
        }
        // Before the loop, the one follower has seen all that there is.
        if let Some(answer) = answer.clone().filter(|_| self.repeat.is_some()) {
            let (place, position) =
                ((self.statements.len(), self.step().is_some()), self.site.position);
            self.facts.assumptions.push(Assumption {
                place,
                tensor: name.clone(),
                question,
                answer,
                position,
            });
        }
        Ok(answer)
    }

    pub(super) fn ask(&mut self, name: &Name, question: Question) -> Result<usize> {
        match self.answer(name, question)? {
            Some(Expr::Number(Number::Int(answer))) => Ok(answer as usize),
            _ => Err(question.varies()),
        }
    }

    pub(super) fn holds(&mut self, name: &Name, question: Question) -> Result<bool> {
        Ok(self.ask(name, question)? == 1)
    }

    pub(super) fn size(&mut self, name: &Name, dim: usize) -> Result<Value> {
        let size = self.answer(name, Question::Size(dim))?;
        Ok(size.map_or(
            Value::opaque("a size that changes in this way from step to step"),
            Value::from,
        ))
    }

    pub(super) fn shape(&mut self, name: &Name) -> Result<Vec<Value>> {
        (0..self.ask(name, Question::Ndim)?).map(|dim| self.size(name, dim)).collect()
    }

    pub(super) fn layers(&mut self, net: &Name) -> Result<Vec<Layer>> {
        let mut nets =
            self.sample(net, |checker| checker.net(net).map(|net| net.layers.clone()))?;
        nets.swap_remove(0).1.ok_or_else(|| problem!(Name, "`{net}` is no net"))
    }
}
