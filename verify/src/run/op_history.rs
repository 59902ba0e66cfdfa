//! The op history of a run: each op with the traits of its operands, such as `partial` or `uneven`.
//!
//! Failures are grouped by these situations, and later programs avoid the ones that failed.

use std::collections::{BTreeMap, BTreeSet};

use shardcheck_model::{
    Checker, DType, Instruction, Kind, Layer, Layout, Name, Net, Op, Param, Placement, Program,
    Reduction, Role, Value,
};

use crate::program::coverage::Split;

use crate::program::generate::repair;

/// The traits that tell causes apart, in the order in which a cause names them.
const DISTINGUISHING: [&str; 24] = [
    "fsdp",
    "hsdp",
    "tp",
    "mixed",
    "tied",
    "frozen",
    "skip",
    "fused",
    "foreach",
    "partial",
    "extreme",
    "norm",
    "masked",
    "strided",
    "product",
    "shard",
    "number",
    "skip_on",
    "parallel",
    "sequence",
    "recomputed",
    "divided",
    "all_reduce",
    "flattened",
];
/// The implementations of an optimizer, besides the default for-loop.
pub const IMPLEMENTATIONS: [&str; 2] = ["fused", "foreach"];
/// The trait of an op with an operand that requires grad.
pub const NEEDS_GRADIENT: &str = "gradient";

/// The placements that a tensor has on the target.
#[derive(Clone)]
pub struct Placed {
    pub layout: Layout,
    /// Its placements that programs cannot name.
    pub unnamed: Vec<String>,
}

/// An op, and what is special about its operands and keywords.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Situation {
    pub op: Op,
    pub traits: BTreeSet<&'static str>,
}

/// The situations that one run has met, and those that it must avoid.
#[derive(Default)]
pub struct OpHistory {
    /// The situations met so far, each with the index of its statement. One that recurs in a loop
    /// is listed once, where it was last met.
    pub met: Vec<(usize, Situation)>,
    /// What the run leaves out.
    pub steering: Steering,
    is_flattened: bool,
    /// How each optimizer is implemented, which the model does not keep.
    optimizers: BTreeMap<Name, &'static str>,
}

impl Situation {
    /// Whether `other` has the same op and at least these traits. An op with a scalar operand
    /// counts as a different op.
    pub fn covers(&self, other: &Self) -> bool {
        let op = |situation: &Self| (situation.op, situation.traits.contains("number"));
        op(self) == op(other) && self.traits.is_subset(&other.traits)
    }

    /// The name of the situation in a cause, such as `add-partial`.
    pub fn topic(&self) -> String {
        [self.op.name()]
            .into_iter()
            .chain(self.named_traits())
            .collect::<Vec<_>>()
            .join("-")
            .to_lowercase()
    }

    /// The [`topic`](Self::topic) without the optimizer's implementation, if it ends with one.
    pub fn topic_for_any_implementation(&self) -> Option<String> {
        let implementation =
            self.named_traits().last().filter(|name| IMPLEMENTATIONS.contains(name))?;
        let mut general = self.clone();
        general.traits.remove(implementation);
        Some(general.topic())
    }

    fn named_traits(&self) -> impl Iterator<Item = &'static str> {
        DISTINGUISHING.into_iter().filter(|name| self.traits.contains(name))
    }

    /// Whether it has a trait that tells causes apart, and that the other lacks.
    pub fn goes_beyond(&self, other: &Self) -> bool {
        self.traits.difference(&other.traits).any(|each| DISTINGUISHING.contains(each))
    }

    /// Keeps the traits that tell causes apart, and those that the other has too.
    pub fn widen_to(&mut self, other: &Self) {
        self.traits.retain(|each| DISTINGUISHING.contains(each) || other.traits.contains(each));
    }
}

/// Keeps a run out of the situations that would only show a known cause or refusal again.
#[derive(Default)]
pub struct Steering {
    /// The run drops a statement that would meet one of these, and later ones that depend on it.
    pub avoided: Vec<Situation>,
    /// How many more statements may be dropped for meeting one.
    pub drops_left: usize,
    /// The indices of the dropped statements.
    pub dropped: BTreeSet<usize>,
    /// Whether the run had to stop, because it dropped a statement that an earlier step of the loop had run.
    pub is_cut_short: bool,
}

impl Steering {
    /// The program without the dropped statements.
    pub fn apply_to(&self, program: &Program) -> Program {
        let mut rest = program.clone();
        self.dropped.iter().rev().for_each(|&index| repair::remove(&mut rest, index));
        repair::drop_refused(&mut rest, |_| false);
        rest
    }
}

impl OpHistory {
    /// Renumbers the statements that were met, for the program without the dropped ones.
    pub fn close_gaps(&mut self) {
        for (index, _) in &mut self.met {
            *index -= self.steering.dropped.range(..*index).count();
        }
    }

    pub fn of(program: &Program, steering: Steering) -> Self {
        Self { steering, is_flattened: !program.flattened.is_empty(), ..Self::default() }
    }

    /// Records a statement that is about to run. Returns false if it must be avoided.
    pub fn enter<'a>(
        &mut self,
        statement: usize,
        instruction: &Instruction,
        checker: &Checker,
        layout_of: impl Fn(&Name) -> Option<&'a Placed>,
    ) -> bool {
        let (mesh, mut traits) = (checker.mesh(), BTreeSet::new());
        traits.extend(self.is_flattened.then_some("flattened"));
        for name in instruction.names_read() {
            traits.extend(checker.net(name).into_iter().flat_map(net_traits));
            traits.extend(self.optimizers.get(name).filter(|_| checker.optimizer(name).is_some()));
            let Some(info) = checker.tensor(name) else { continue };
            traits.extend(info.requires_grad.then_some(NEEDS_GRADIENT));
            traits.extend((info.dtype != DType::Float32).then(|| info.dtype.name()));
            traits.extend(info.shape.is_empty().then_some("0-d"));
            let Some(Placed { layout: Layout { placements, .. }, unnamed }) = layout_of(name)
            else {
                continue;
            };
            traits.extend(unnamed.iter().map(|kind| unnamed_trait(kind)));
            traits.extend(placements.iter().filter_map(placement_trait));
            traits.extend(match Split::of(placements, &info.shape, mesh) {
                Split::Even => &[][..],
                Split::Uneven => &["uneven"],
                Split::Empty => &["uneven", "empty"],
            });
        }
        if instruction.get("at").is_some() {
            let asked = instruction.written_placements(mesh);
            traits.extend(asked.iter().filter_map(placement_trait));
            traits.extend(
                asked
                    .iter()
                    .any(|placement| matches!(placement, Placement::Partial(_)))
                    .then_some("to-pending"),
            );
        }
        let given = instruction.arguments().filter(|(param, value)| {
            let is_optional = param.absent != shardcheck_model::Absent::Required;
            is_optional
                && !param.is_default(value)
                && !matches!(param.kind, Kind::Seed | Kind::Placements)
        });
        traits.extend(given.map(|(param, _)| param.name));
        let is_number = |(param, value): (&Param, &Value)| {
            param.kind == Kind::Operand && matches!(value, Value::Number(_))
        };
        let is_plain = |name: &Name| {
            checker.tensor(name).is_some_and(|info| matches!(info.role, Role::Plain | Role::Number))
        };
        let has_number =
            instruction.arguments().any(is_number) || instruction.names_read().any(is_plain);
        traits.extend(has_number.then_some("number"));
        if instruction.op == Op::Forward && instruction.flag("grad") {
            traits.insert(NEEDS_GRADIENT);
        }
        if let (Op::AdamW | Op::Sgd, Some(name)) = (instruction.op, &instruction.target) {
            let implementation = IMPLEMENTATIONS.into_iter().find(|name| traits.contains(name));
            self.optimizers.insert(name.clone(), implementation.unwrap_or(instruction.op.name()));
        }
        let met = (statement, Situation { op: instruction.op, traits });
        let Steering { avoided, drops_left, .. } = &mut self.steering;
        if *drops_left > 0 && avoided.iter().any(|avoided| avoided.covers(&met.1)) {
            *drops_left -= 1;
            return false;
        }
        self.met.retain(|earlier| *earlier != met);
        self.met.push(met);
        true
    }
}

fn placement_trait<Dim>(placement: &Placement<Dim>) -> Option<&'static str> {
    match placement {
        Placement::Replicate => None,
        Placement::Shard(_) => Some("shard"),
        Placement::Partial(Reduction::Sum | Reduction::Avg) => Some("partial"),
        Placement::Partial(Reduction::Max | Reduction::Min) => Some("extreme"),
    }
}

fn unnamed_trait(kind: &str) -> &'static str {
    let known = [("Norm", "norm"), ("Mask", "masked"), ("Strided", "strided")];
    known.into_iter().find(|(part, _)| kind.contains(part)).map_or("product", |(_, name)| name)
}

fn net_traits(net: &Net) -> impl Iterator<Item = &'static str> {
    let has = |wanted: fn(&Layer) -> bool| net.layers.iter().any(wanted);
    let traits = [
        ("fsdp", net.fsdp.is_some()),
        ("hsdp", net.fsdp.is_some_and(|fsdp| fsdp.replicate_axis.is_some())),
        ("per-layer", net.fsdp.is_some_and(|fsdp| fsdp.per_layer)),
        ("mixed", net.compute_dtype() != DType::Float32),
        ("tp", net.parallel_axis.is_some()),
        ("split", net.parameters.iter().any(|each| each.parallel_dim.is_some())),
        ("sequence", net.is_sequence_parallel),
        ("recomputed", !net.recomputed.is_empty()),
        ("divided", net.fsdp.is_some_and(|fsdp| fsdp.divide_factor.is_some())),
        ("narrow-reduce", net.fsdp.is_some_and(|fsdp| fsdp.reduce_dtype != DType::Float32)),
        ("gradients", net.parameters.iter().any(|each| each.has_grad)),
        ("tied", net.parameters.iter().any(|each| each.tied_to.is_some())),
        ("frozen", net.parameters.iter().any(|each| each.frozen)),
        ("unsynchronized", net.parameters.iter().any(|each| each.has_unsynchronized_grad)),
        ("embedding", has(|layer| matches!(layer, Layer::Embedding { .. }))),
        ("layer-norm", has(|layer| matches!(layer, Layer::LayerNorm { .. }))),
        ("rms-norm", has(|layer| matches!(layer, Layer::RmsNorm { .. }))),
        ("llama", has(|layer| matches!(layer, Layer::LlamaBlock { .. }))),
        ("attention", has(|layer| matches!(layer, Layer::CausalSelfAttention { .. }))),
        ("block", has(|layer| matches!(layer, Layer::TransformerBlock { .. }))),
    ];
    traits.into_iter().filter_map(|(name, holds)| holds.then_some(name))
}
