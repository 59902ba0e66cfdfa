//! Instructions as lines of Python, for the ranks and for `repro.py` alike.
//!
//! The lines call PyTorch and `support.py`. Nothing of a program's text gets into them as it was
//! written: only names that are known to be harmless, numbers, and quoted strings.

mod create;
mod function;
mod spelling;
mod training;

use std::collections::{BTreeMap, BTreeSet};

use shardcheck_model::{
    Checker, Dense, Entity, Family, Instruction, Kind, Mesh, Name, NetId, Op, OptimizerKind,
    Statement, Subject,
};
use shardcheck_verify::contract::Work;
use shardcheck_verify::program::arguments::param_of;

pub use self::spelling::{is_taken, list, name, number, quoted};

/// Where the lines get the elements of new tensors and weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    /// From the list `given`, which [`Translator::take_given`] fills.
    Given,
    /// From literals in the lines.
    Literal,
    /// From PyTorch's own generator, where only shapes matter.
    Random,
}

/// Why a valid statement has no translation.
pub type Untranslatable = String;

/// Turns one program's instructions into Python. It tracks the program's state, so they must come in
/// order.
pub struct Translator {
    checker: Checker,
    values: Values,
    /// Whether to leave out all sharding, and use plain tensors.
    is_plain: bool,
    /// Whether nets are written as a user would write them, without the wrappers that make their values
    /// match the model's.
    pub is_bare: bool,
    /// Whether a line so far calls `fully_shard`.
    pub uses_fsdp: bool,
    /// The tensors to send with the lines. Each entry is one tensor for all ranks, or one for each
    /// rank.
    given: Vec<Vec<Dense>>,
    /// What each net's `set_requires_gradient_sync` and `set_requires_all_reduce` were last given.
    syncs: BTreeMap<NetId, [bool; 2]>,
    /// The serial of the forward that is to keep its activations and their gradients.
    shown: Option<u64>,
    /// The names that hold what a net returned.
    outputs: BTreeSet<Name>,
    /// The nets that a backward from each tensor would pass through.
    upstream: BTreeMap<Name, BTreeSet<NetId>>,
}

/// An instruction, and the statement from which to take arguments that change with the step.
#[derive(Clone, Copy)]
struct Call<'a> {
    instruction: &'a Instruction,
    looping: Option<(&'a Statement, &'a str)>,
}

impl std::ops::Deref for Call<'_> {
    type Target = Instruction;

    fn deref(&self) -> &Instruction {
        self.instruction
    }
}

impl Call<'_> {
    /// The argument for a parameter.
    fn argument(&self, param: &str) -> String {
        self.changing(param).unwrap_or_else(|| spelling::value(self.value(param)))
    }

    /// The argument as an expression of the loop variable, if it is one.
    fn changing(&self, param: &str) -> Option<String> {
        let (statement, variable) = self.looping?;
        let is_for = |index| param_of(statement, index).is_some_and(|each| each.name == param);
        let written = statement.arguments.iter().enumerate().filter(|&(index, _)| is_for(index));
        let written: Vec<_> = written.map(|(_, argument)| &argument.value).collect();
        if !written.iter().any(|value| value.mentions(variable)) {
            return None;
        }
        let mut spelled = written.iter().map(|value| spelling::expression(value));
        let kind = self.arguments().find(|(each, _)| each.name == param)?.0.kind;
        match (kind, &written[..]) {
            (Kind::Flag, _) => Some(format!("bool({})", spelled.next()?)),
            (_, [shardcheck_model::Expr::List(_)]) => spelled.next(),
            (Kind::Shape | Kind::Dims | Kind::Positions, _) => Some(list(spelled)),
            _ => spelled.next(),
        }
    }

    /// `param=argument` for each of these that is not at its default.
    fn keywords<'p>(&self, params: impl IntoIterator<Item = &'p str>) -> Vec<String> {
        let is_default = |name: &str| {
            let mut arguments = self.arguments();
            arguments.any(|(param, value)| param.name == name && param.is_default(value))
        };
        let given =
            params.into_iter().filter(|param| self.changing(param).is_some() || !is_default(param));
        given.map(|param| format!("{param}={}", self.argument(param))).collect()
    }

    /// The line that gives the expression to the instruction's target.
    fn assign(&self, expression: String) -> String {
        match &self.target {
            Some(target) => format!("{} = {expression}", name(target)),
            None => expression,
        }
    }
}

fn call(callee: &str, arguments: impl IntoIterator<Item = String>) -> String {
    format!("{callee}({})", arguments.into_iter().collect::<Vec<_>>().join(", "))
}

impl Translator {
    pub fn new(mesh: &Mesh, values: Values, is_plain: bool) -> Self {
        let (given, syncs, outputs, upstream) = Default::default();
        Self {
            checker: Checker::new(mesh),
            values,
            is_plain,
            is_bare: false,
            uses_fsdp: false,
            shown: None,
            given,
            syncs,
            outputs,
            upstream,
        }
    }

    /// Has the forward that this subject is a part of keep its parts.
    pub fn show(&mut self, subject: Option<&Subject>) {
        self.shown = match subject {
            Some(Subject::Part(part) | Subject::PartGradient(part)) => Some(part.forward),
            _ => None,
        };
    }

    /// The lines for one instruction. With `looping`, its statement and the loop's variable, they are
    /// written to hold for every step.
    pub fn translate(
        &mut self,
        Work { instruction, data }: &Work,
        looping: Option<(&Statement, &str)>,
    ) -> Result<Vec<String>, Untranslatable> {
        let call = Call { instruction, looping };
        let result = self.checker.preview(instruction).map_err(|mistake| mistake.message)?;
        let has_graph = result.as_ref().is_some_and(|result| result.requires_grad);
        let nets = |name: &Name| {
            self.upstream.get(name).into_iter().flatten().copied().chain(self.checker.net_id(name))
        };
        let upstream = instruction.names_read().filter(|_| has_graph).flat_map(nets).collect();
        let lines = match (instruction.op.family(), result) {
            (Family::Create, Some(result)) => vec![call.assign(self.create(call, data, &result)?)],
            (Family::Training, _) => self.training(call, data)?,
            _ if instruction.op == Op::Del => vec![format!("del {}", call.argument("name"))],
            _ if function::scales_its_mask(instruction) => {
                return Err(
                    "causal attention gives NaN, even unsharded, unless `scale` is positive"
                        .to_owned(),
                );
            }
            (_, Some(result)) => vec![call.assign(self.function(call, &result))],
            (_, None) => Vec::new(),
        };
        self.checker.apply(instruction).map_err(|mistake| mistake.message)?;
        self.uses_fsdp |= instruction.op == Op::FullyShard && !self.is_plain;
        self.upstream.extend(instruction.written().cloned().zip(Some(upstream)));
        if function::needs_whole_tensor(instruction.op) {
            self.outputs.remove(instruction.name("input"));
        }
        if let Some(target) = &instruction.target {
            let is_wrapped = instruction.op == Op::Forward && !self.is_plain && !self.is_bare;
            self.outputs.remove(target);
            self.outputs.extend(is_wrapped.then(|| target.clone()));
        }
        self.syncs.retain(|&id, _| self.checker.net_by_id(id).is_some());
        Ok(lines)
    }

    /// The tensors that the lines since the last call take from `given`.
    pub fn take_given(&mut self) -> Vec<Vec<Dense>> {
        std::mem::take(&mut self.given)
    }

    /// An expression that gives a tensor or `None`, unless the subject cannot be seen now.
    pub fn subject(&self, subject: &Subject) -> Option<String> {
        Some(match subject {
            Subject::Tensor(tensor) => name(tensor),
            Subject::Part(part) | Subject::PartGradient(part) => {
                let suffix = if matches!(subject, Subject::Part(_)) { "" } else { ".grad" };
                format!("take_part({}, \"{}.{}{suffix}\")", part.forward, part.layer, part.name)
            }
            Subject::LeafGradient(leaf) => format!("{}.grad", name(leaf)),
            Subject::Parameter { net, index } => format!("{}.held()[{index}]", name(net)),
            Subject::ParameterGradient { net, index } => {
                // A plain net has no separate buffer for unsynchronized gradients, so its `.grad`
                // cannot be compared yet.
                let waits = self.checker.net(net)?.parameters[*index].has_unsynchronized_grad;
                if self.is_plain && waits {
                    return None;
                }
                format!("{}.held()[{index}].grad", name(net))
            }
            Subject::OptimizerState { optimizer, index, slot } => {
                let key = match self.checker.optimizer(optimizer)?.kind {
                    OptimizerKind::Sgd { .. } => "momentum_buffer",
                    OptimizerKind::AdamW { .. } => ["exp_avg", "exp_avg_sq", "step"][*slot],
                };
                let position = self
                    .checker
                    .net(optimizer)?
                    .distinct()
                    .position(|parameter| parameter.0 == *index)?;
                format!("state({}, {position}, \"{key}\")", name(optimizer))
            }
        })
    }

    /// The nets that have a name.
    fn nets(&self) -> impl Iterator<Item = (String, NetId)> {
        self.checker.names().filter_map(|(variable, entity)| match entity {
            Entity::Net(id) => Some((name(variable), *id)),
            _ => None,
        })
    }
}
