//! The evaluator, which computes a program's values one instruction at a time.

mod compare;
#[cfg(test)]
mod finite_differences;
mod optimize;
mod parts;
mod subjects;
mod training;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

pub use compare::{Counts, Mismatch};
pub use parts::Part;
pub(crate) use parts::Parts;
pub use subjects::Subject;

use crate::check::graph::NodeId;
use crate::diagnostic::Result;
use crate::meaning::{Inputs, Recording, Tape, layers};
use crate::numeric::{Numerics, Tensor};
use crate::ops::Rule;
use crate::ops::infer::Call;
use crate::{
    Allowances, Checker, DType, Dense, Family, Instruction, Mesh, Name, NetId, Op, TensorInfo,
};

/// The values behind a [`Net`](crate::Net), by parameter.
struct Weights {
    values: Vec<Tensor>,
    gradients: Vec<Option<Tensor>>,
    unsynchronized: Vec<Option<Tensor>>,
}

/// An optimizer's tensors by parameter, none before the parameter's first step.
type OptimizerState = Vec<Vec<Tensor>>;

/// Runs a program on one device in `f64`, and judges a target's observations as it goes.
///
/// [`apply`](Self::apply) returns the [`Subject`]s to read from the target. Pass each to
/// [`compare`](Self::compare), and the model continues from the target's values, so rounding does not compound.
/// If a subject is not compared, its tolerance carries over into what depends on it.
///
/// ```
/// use shardcheck_model::{DType, Dense, Evaluator, Program, Subject};
///
/// let program = Program::parse("mesh(dp=2)\nx = tensor([1.0, 2.0], at=[Shard(0)])\ny = mean(x)")?;
/// let mut model = Evaluator::new(&program.mesh);
/// for instruction in program.instructions(0) {
///     model.apply(&instruction?)?;
/// }
/// let seen = |value| Dense { shape: vec![], dtype: DType::Float32, values: vec![value] }.into();
/// let y = Subject::Tensor("y".into());
/// assert!(model.compare(&y, Some(&seen(1.501))).is_err());
/// assert!(model.compare(&y, Some(&seen(1.5))).is_ok());
/// # Ok::<(), shardcheck_model::Diagnostic>(())
/// ```
pub struct Evaluator {
    checker: Checker,
    numerics: Numerics,
    tensors: FxHashMap<Name, Tensor>,
    /// The tape of each live node in the checker's autograd graph.
    recordings: BTreeMap<NodeId, Recording>,
    leaf_gradients: BTreeMap<NodeId, Option<Tensor>>,
    nets: BTreeMap<NetId, Weights>,
    optimizers: BTreeMap<Name, OptimizerState>,
    checkpoints: BTreeMap<i64, (Vec<Tensor>, OptimizerState)>,
    counts: Counts,
    has_step_counts: bool,
    /// What the target has shown, while an instruction is applied by parts.
    parts: RefCell<Option<Parts>>,
    /// The live nodes of the forwards that were applied by parts.
    checked_by_parts: BTreeSet<NodeId>,
}

impl Evaluator {
    /// The state right after `mesh(...)`.
    pub fn new(mesh: &Mesh) -> Self {
        Self {
            checker: Checker::new(mesh),
            numerics: Numerics::new(mesh),
            tensors: FxHashMap::default(),
            recordings: BTreeMap::new(),
            leaf_gradients: BTreeMap::new(),
            nets: BTreeMap::new(),
            optimizers: BTreeMap::new(),
            checkpoints: BTreeMap::new(),
            counts: Counts::default(),
            has_step_counts: false,
            parts: RefCell::default(),
            checked_by_parts: BTreeSet::new(),
        }
    }

    /// Judges the instructions from here on with these allowances, in place of any earlier ones.
    pub fn allow(&mut self, allowances: Allowances) {
        self.numerics.allowances = allowances;
    }

    /// Also compares AdamW's step counts. All-zero optimizer state is then accepted in place of no state, since
    /// training continues the same from both.
    pub fn observe_step_counts(&mut self) {
        self.has_step_counts = true;
    }

    /// The checker, which has the shapes and dtypes of the program so far.
    pub fn checker(&self) -> &Checker {
        &self.checker
    }

    /// The counts of the elements compared so far.
    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// The value of a tensor.
    pub fn value(&self, name: &str) -> Option<Dense> {
        self.expected(&Subject::Tensor(name.into()))
    }

    /// The value of any subject, if it exists.
    pub fn expected(&self, subject: &Subject) -> Option<Dense> {
        let tensor = self.subject(subject)?;
        let values = tensor.data.iter().map(|ball| ball.value).collect();
        Some(Dense { shape: tensor.shape.clone(), dtype: tensor.dtype, values })
    }

    /// Applies one instruction, and returns the subjects to compare after it. After an error, the state is unchanged.
    pub fn apply(&mut self, instruction: &Instruction) -> Result<Vec<Subject>> {
        let locate = |error| instruction.locate(error);
        let effect = self.checker.plan(instruction)?;
        let node = effect.result().filter(|info| !info.is_leaf).and_then(|info| info.node);
        let computed = effect
            .result()
            .map(|info| self.compute(instruction, info))
            .transpose()
            .map_err(locate)?;
        let replaced = if instruction.op == Op::Del {
            Some(instruction.name("name"))
        } else {
            instruction.written()
        };
        let created = self.train(instruction).map_err(locate)?;
        self.checker.commit(instruction, effect);
        if let Some(name) = replaced {
            self.tensors.remove(name);
            self.optimizers.remove(name);
            self.store(name, created);
            if let Some((tensor, recording)) = computed {
                self.tensors.insert(name.clone(), tensor);
                self.recordings.extend(node.zip(recording));
            }
        }
        self.drop_unreferenced();
        Ok(subjects::after(&self.checker, instruction, self.has_step_counts))
    }

    fn compute(
        &self,
        instruction: &Instruction,
        result: &TensorInfo,
    ) -> Result<(Tensor, Option<Recording>)> {
        let call = Call { instruction, checker: &self.checker };
        let mut numerics = self.numerics;
        let has_steps = matches!(instruction.op.family(), Family::Neural | Family::InPlace)
            || matches!(instruction.op, Op::Forward | Op::Pow)
            || (numerics.allowances.rounded_norm_parts && instruction.op == Op::VectorNorm);
        numerics.is_bfloat16 = has_steps
            && call.tensors().chain([result]).any(|tensor| tensor.dtype == DType::BFloat16);
        let mut ran = Vec::new();
        if instruction.op == Op::Forward {
            let net = call.net("net").1;
            ran = net.layers_except(instruction.ints("skip"))?;
            // In float32, the worst case of one part is tight enough.
            let is_bounded = self.parts.borrow().is_some() && !numerics.is_bfloat16;
            numerics.estimates = !is_bounded && layers::is_deep(net, &ran, numerics.is_bfloat16);
        }
        let tape = Tape::new(numerics);
        let inputs = Inputs { call, tensors: &self.tensors, tape: &tape, result };
        let var = match (instruction.op.spec().rule, instruction.op) {
            (Rule::Function(_, meaning, _), _) => inputs.stored(meaning(&inputs)?),
            (_, Op::Forward) => {
                layers::forward(&inputs, &ran, &self.nets[&call.net("net").0].values, &self.parts)?
            }
            (_, Op::ClipGradNorm) => tape.constant(self.gradient_norm(call.net("net").0)),
            _ => {
                let gradient =
                    self.subject(&Subject::LeafGradient(instruction.name("input").clone()));
                tape.constant(
                    gradient.expect("the checker knows which leaves have gradients").clone(),
                )
            }
        };
        let (mut tensor, recording) = var.reshape(&result.shape).finish();
        debug_assert_eq!(
            (tensor.dtype, tensor.data.len()),
            (result.dtype, result.shape.iter().product())
        );
        let inherits = instruction
            .names_read()
            .any(|name| self.tensors.get(name).is_some_and(|read| read.estimated));
        tensor.estimated |= numerics.estimates || inherits;
        Ok((tensor, recording))
    }

    fn drop_unreferenced(&mut self) {
        let Checker { graph, nets, .. } = &self.checker;
        for id in &graph.retired {
            self.recordings.remove(id);
            self.checked_by_parts.remove(id);
            self.leaf_gradients.remove(id);
        }
        self.nets.retain(|id, _| nets.contains_key(id));
    }
}
