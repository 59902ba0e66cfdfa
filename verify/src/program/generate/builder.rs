//! The program so far, and what the checker knows of it.

use shardcheck_model::{
    BinaryOp, Checker, DType, Expr, Instruction, Loop, Mesh, Name, Number, Op, Program, Role,
    Statement, Step,
};

use super::choices::Choices;
use super::repair;
use super::scale::{Scale, extent};
use super::style::{self, Style};
use crate::contract::Language;
use crate::program::features::Feature;

pub(super) const VARIABLE: &str = "i";
/// While a loop's body is generated, this size is a placeholder for the one that changes with the
/// step. It is a prime above every value of that size, and no drawn size is a multiple of it.
pub(super) const PLACEHOLDER_SIZE: usize = 13;
/// One case in this many has a statement that is ill-shaped on purpose.
const MISTAKE_ODDS: usize = 16;

/// A guess at a tensor's values, to keep most results finite and therefore checked.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Values {
    pub positive: bool,
    pub nonzero: bool,
    /// Too large for an exponent.
    pub large: bool,
}

impl Values {
    pub const POSITIVE: Self = Self { positive: true, nonzero: true, large: false };
    pub const NONZERO: Self = Self { positive: false, nonzero: true, large: false };
}

/// A distributed tensor that later statements may use.
#[derive(Clone, Debug)]
pub(super) struct LiveTensor {
    pub name: Name,
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub requires_grad: bool,
    pub is_leaf: bool,
    pub is_view: bool,
    pub values: Values,
}

pub(super) struct Builder<'u, 'data> {
    pub draw: Choices<'u, 'data>,
    pub language: &'u Language,
    pub style: Style,
    pub checker: Checker,
    /// Oldest first.
    pub held: Vec<LiveTensor>,
    /// The statements since the start, or since the loop began or ended.
    pub section: Vec<Statement>,
    /// The statements that are meant to be refused.
    pub mistakes: Vec<Statement>,
    pub needs_mistake: bool,
    /// Whether ranks may run different layers, which the target must then report.
    pub may_diverge: bool,
    /// A save or a load that is still to be added: how many points of the training step to pass
    /// first, and the variants of the statement to try.
    pub pending_checkpoint: Option<(usize, Vec<Statement>)>,
    pub in_loop: bool,
    /// What [`PLACEHOLDER_SIZE`] stands for, in a loop whose sizes change.
    pub varying: Option<Expr>,
    program: Program,
    names: usize,
}

impl<'u, 'data> Builder<'u, 'data> {
    pub fn new(
        mut draw: Choices<'u, 'data>,
        mesh: Mesh,
        language: &'u Language,
        scale: Scale,
        tiny: bool,
        may_err: bool,
    ) -> Self {
        let mut program = Program::new(mesh);
        program.limits = style::limits(&mut draw);
        program.flattened = style::flattened(&mut draw, &program.mesh);
        Self {
            language,
            style: Style::new(&mut draw, &program.mesh, language, scale, tiny),
            checker: Checker::new(&program.mesh),
            held: Vec::new(),
            section: Vec::new(),
            mistakes: Vec::new(),
            needs_mistake: draw.one_in(MISTAKE_ODDS) && may_err,
            may_diverge: may_err,
            pending_checkpoint: None,
            in_loop: false,
            varying: None,
            program,
            names: 0,
            draw,
        }
    }

    pub fn finish(mut self) -> Program {
        self.mistake();
        if self.program.repeat.is_none() {
            self.program.before = self.section;
            return self.program;
        }
        // The body was checked at one step only, and with the placeholder size.
        self.program.after = self.section;
        repair::drop_refused(&mut self.program, |statement| self.mistakes.contains(statement));
        self.program
    }

    pub fn fresh_name(&mut self, stem: &str) -> Name {
        self.names += 1;
        format!("{stem}{}", self.names).into()
    }

    pub fn seed(&mut self) -> usize {
        self.draw.below(1000)
    }

    pub fn bind(&self, statement: &Statement) -> Option<Instruction> {
        statement.bind(self.in_loop.then_some(Step { variable: VARIABLE, index: 0 }), 0).ok()
    }

    /// Adds the statement if the language has it and the checker accepts it.
    pub fn emit(&mut self, statement: Statement) -> bool {
        let accepted = self.bind(&statement).is_some_and(|bound| {
            self.language.lack_at(&self.checker, &bound).is_none()
                && self.style.scale.affords(&self.checker, &bound)
                && self.checker.apply(&bound).is_ok()
        });
        if accepted {
            self.section.push(statement);
        }
        accepted
    }

    /// Adds the statement under a new name, if the checker accepts it.
    pub fn define(&mut self, stem: &str, statement: Statement) -> Option<Name> {
        let name = self.fresh_name(stem);
        self.emit(statement.assign(name.clone())).then_some(name)
    }

    /// Offers the tensor that now has this name to later statements.
    pub fn hold(&mut self, name: Name, values: Values) -> Option<LiveTensor> {
        self.forget(&name);
        let info = self.checker.tensor(&name).filter(|info| info.role == Role::Distributed)?;
        let held = LiveTensor {
            name,
            shape: info.shape.clone(),
            dtype: info.dtype,
            requires_grad: info.requires_grad,
            is_leaf: info.is_leaf,
            is_view: info.is_view,
            values,
        };
        if extent(&held.shape) <= self.style.scale.max_elements() {
            self.held.push(held.clone());
        }
        Some(held)
    }

    pub fn forget(&mut self, name: &Name) {
        self.held.retain(|held| held.name != *name);
    }

    /// Picks a suitable live tensor, most often the newest.
    pub fn pick_live(&mut self, suits: impl Fn(&LiveTensor) -> bool) -> Option<LiveTensor> {
        let suitable: Vec<&LiveTensor> = self.held.iter().filter(|held| suits(held)).collect();
        if self.draw.one_in(3) { self.draw.pick_any(&suitable) } else { suitable.last().copied() }
            .cloned()
    }

    /// Writes a loop whose body is what `body` emits.
    pub fn repeat(&mut self, count: u64, body: impl FnOnce(&mut Self)) {
        self.program.before = std::mem::take(&mut self.section);
        self.in_loop = true;
        self.varying = self.draw.one_in(2).then(|| self.varying_size(count));
        body(self);
        self.in_loop = false;
        let mut body = std::mem::take(&mut self.section);
        if let Some(size) = self.varying.take() {
            for statement in body.iter_mut().chain(&mut self.mistakes) {
                replace_placeholder(statement, &size);
            }
            // What follows the loop cannot name a size that depends on the step.
            self.held.retain(|held| held.shape.iter().all(|&size| size < PLACEHOLDER_SIZE));
        }
        self.program.repeat = Some(Loop { variable: VARIABLE.into(), count, body });
    }

    fn varying_size(&mut self, count: u64) -> Expr {
        let first = self.draw.within(1..=2);
        let never_repeats = count <= (PLACEHOLDER_SIZE - first) as u64 && self.draw.one_in(2);
        let offset = if never_repeats { step() } else { step_modulo(self.draw.within(2..=4)) };
        Expr::binary(offset, BinaryOp::Add, first)
    }

    /// Whether this case is one for the feature.
    pub fn needs(&self, feature: Feature) -> bool {
        self.style.pair.is_some_and(|pair| pair.asks_for(feature))
    }

    /// Whether to write a feature here: always in a case that is for it, and otherwise with these odds.
    pub fn wants(&mut self, feature: Feature, odds: usize) -> bool {
        self.draw.one_in(odds) || self.needs(feature)
    }

    /// Whether an argument should change with the step.
    pub fn follows_step(&mut self, odds: usize) -> bool {
        self.in_loop && self.draw.one_in(odds)
    }

    /// The smallest size that a dimension of this size has at any step.
    pub fn at_least(&self, size: usize) -> usize {
        if self.varying.is_some() && size >= PLACEHOLDER_SIZE { 1 } else { size }
    }
}

/// The loop variable.
pub(super) fn step() -> Expr {
    Expr::name(VARIABLE)
}

pub(super) fn step_modulo(period: usize) -> Expr {
    Expr::binary(step(), BinaryOp::Mod, period)
}

fn replace_placeholder(statement: &mut Statement, size: &Expr) {
    if matches!(statement.op, Op::Tensor | Op::Expect) {
        return;
    }
    for argument in &mut statement.arguments {
        let Expr::List(items) = &mut argument.value else { continue };
        for item in items {
            let Expr::Number(Number::Int(written @ 1..)) = *item else { continue };
            match (written / PLACEHOLDER_SIZE as i64, written % PLACEHOLDER_SIZE as i64) {
                (1, 0) => *item = size.clone(),
                (factor, 0) => *item = Expr::binary(size.clone(), BinaryOp::Mul, factor),
                _ => {}
            }
        }
    }
}
