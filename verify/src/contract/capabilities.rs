//! What a target can do and what it promises, as data.

use shardcheck_model::limits::MAX_AXES;
use shardcheck_model::{
    Allowances, Checker, DType, Instruction, Op, Placement, Program, Reduction,
};

use crate::heap::Sources;

/// A loop is checked against a [`Language`] for this many steps. Later ones use the same ops and
/// dtypes.
const FOLLOWED_STEPS: u64 = 2;

/// What a target can do and promises. Each promise turns on the oracles that hold it to that.
#[derive(Clone, Debug, Default)]
pub struct Capabilities {
    /// The target's name in messages.
    pub name: String,
    /// The part of the language that it supports. Programs beyond that are refused, and none is
    /// generated.
    pub language: Language,
    /// Random programs get at most this many ranks. Set it if ranks are expensive.
    pub max_ranks: Option<usize>,
    /// Random loops get at most this many steps. Set it if steps are expensive.
    pub max_steps: Option<u64>,
    /// It sums in float32 or better whatever the dtype, and is quick. A share of the random programs then
    /// has dimensions of thousands, up to 64 ranks, or hundreds of backwards into one gradient.
    pub takes_real_sizes: bool,
    /// Results that it may give besides the model's.
    pub allowances: Allowances,
    /// It reduces a tensor that is `Partial("max")` or `Partial("min")` on one mesh axis, and
    /// another `Partial` on a second, in the model's order.
    pub orders_reductions: bool,
    /// Tensors have the placements that `at=`, `parallelize` and `fully_shard` ask for, and keep
    /// them under in-place ops.
    pub keeps_placements: bool,
    /// It refuses an ill-shaped statement on all ranks, and stays usable.
    pub rejects_mistakes: bool,
    /// It shows AdamW's count of steps for each parameter, as a float32 in slot 2 of its state.
    pub counts_steps: bool,
    /// It shows the [activations inside a net](shardcheck_model::Subject::Part) and their gradients, so a deep
    /// net is checked one part at a time. A part that it reports as absent is left out.
    pub shows_parts: bool,
    /// Its replies list FSDP's collectives, which must be those that the model expects.
    pub reports_traffic: bool,
    /// Its replies and exits have a [`Census`](super::Census) of its resources, which must stay
    /// within the model's bound.
    pub has_census: bool,
    /// It gives the same bits under every schedule.
    pub repeats_exactly: bool,
    /// It carries out an injected failure, after which no rank hangs or holds anything.
    pub contains_failures: bool,
    /// A program can leave something behind for the next. Findings are then confirmed in fresh
    /// processes, and there are no extra runs.
    pub keeps_state: bool,
    /// It runs on unsharded tensors, as another target's [reference](super::Target::reference).
    pub is_reference: bool,
    /// If set, it answers a [`Probe`](super::Probe) with samples of its memory, and growth that has
    /// not slowed by this step is a leak.
    pub sampled_until: Option<u64>,
    /// If set, it allocates and frees on the thread that calls it, its heap must not grow in a loop, and
    /// heap profiles name lines of these sources.
    pub heap_sources: Option<&'static Sources>,
}

impl Capabilities {
    /// A target that has the whole language, and promises only right values, gradients and shapes.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// The names of the oracles that need something that this target lacks.
    pub fn oracles_not_applied(&self) -> Vec<String> {
        let gets_extra_runs = !self.keeps_state;
        let is_sampled = self.sampled_until.is_some() && !self.is_reference;
        let oracles = [
            ("gradient", self.language.has(Op::Backward)),
            ("layout", self.keeps_placements),
            ("rejection", self.rejects_mistakes),
            ("traffic", self.reports_traffic),
            ("bound", self.has_census),
            ("teardown", self.has_census),
            ("steady state", (self.has_census && gets_extra_runs) || is_sampled),
            ("replay", self.repeats_exactly && gets_extra_runs),
            ("containment", self.contains_failures && gets_extra_runs),
        ];
        oracles.into_iter().filter(|(_, applies)| !applies).map(|(name, _)| name.into()).collect()
    }
}

/// A part of the language. The default is all of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Language {
    /// The supported ops. At least one must create tensors.
    pub ops: Vec<Op>,
    /// The supported dtypes.
    pub dtypes: Vec<DType>,
    /// The reductions that a `Partial` placement in `at=` may have.
    pub reductions: Vec<Reduction>,
    /// The largest number of mesh axes.
    pub max_axes: usize,
}

impl Language {
    /// Whether the op is supported.
    pub fn has(&self, op: Op) -> bool {
        self.ops.contains(&op)
    }

    fn is_whole(&self) -> bool {
        (&self.ops[..], &self.dtypes[..], &self.reductions[..], self.max_axes)
            == (Op::ALL, &DType::ALL[..], &Reduction::ALL[..], MAX_AXES)
    }

    /// The op, placement or dtype that an instruction needs and this language lacks, if any.
    pub(crate) fn lack_at(&self, checker: &Checker, instruction: &Instruction) -> Option<String> {
        if self.is_whole() {
            return None;
        } else if !self.has(instruction.op) {
            return Some(format!("`{}`", instruction.op.name()));
        }
        let dtype = checker.preview(instruction).ok()??.dtype;
        let is_lacking = |placement: &Placement<i64>| matches!(placement, Placement::Partial(placement) if !self.reductions.contains(placement));
        let placements =
            instruction.get("at").map(|_| instruction.written_placements(checker.mesh()));
        let placement = placements
            .into_iter()
            .flatten()
            .find(is_lacking)
            .map(|placement| placement.to_string());
        placement.or((!self.dtypes.contains(&dtype)).then(|| dtype.to_string()))
    }

    /// The first thing that a program needs and this language lacks, if any.
    pub fn lack(&self, program: &Program) -> Option<String> {
        if self.is_whole() {
            return None;
        } else if program.mesh.axes.len() > self.max_axes {
            return Some(format!("meshes of {} axes", program.mesh.axes.len()));
        }
        let (mut checker, mut short) = (Checker::new(&program.mesh), program.clone());
        short.repeat.iter_mut().for_each(|repeat| repeat.count = repeat.count.min(FOLLOWED_STEPS));
        short.instructions(0).flatten().find_map(|instruction| {
            // An invalid statement is ignored here. The run reports it.
            self.lack_at(&checker, &instruction)
                .or_else(|| checker.apply(&instruction).ok().and(None))
        })
    }
}

impl Default for Language {
    fn default() -> Self {
        let (ops, dtypes) = (Op::ALL.to_vec(), DType::ALL.to_vec());
        Self { ops, dtypes, reductions: Reduction::ALL.to_vec(), max_axes: MAX_AXES }
    }
}
