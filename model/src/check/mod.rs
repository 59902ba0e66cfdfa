//! The static checker, which infers shapes, dtypes and autograd state without computing values.
//!
//! Each instruction is first planned, which changes nothing and may fail, and then committed,
//! which cannot fail.

mod function;
pub(crate) mod graph;
mod names;
mod net;
mod storages;
mod strides;
mod training;

use std::collections::BTreeMap;

pub use net::{Fsdp, Net, NetId, Optimizer, OptimizerKind, Parameter};

use crate::census::PRIMITIVE_INPUTS;
use crate::diagnostic::{Result, problem, require, suggestion};
use crate::ops::Rule;
use crate::ops::infer::Call;
use crate::{DType, Instruction, Kind, Mesh, Name, Op};
use function::NewTensor;
use graph::{Graph, NodeId};
use names::Names;
use net::Checkpoint;
pub(crate) use storages::StorageId;
use training::Training;

/// How a tensor may be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// A distributed tensor, like PyTorch's `DTensor`.
    Distributed,
    /// A non-distributed tensor, which only `scalar_tensor` makes.
    Plain,
    /// The result of `to_local`.
    Local,
    /// A Python number, such as the result of `item`. Its dtype is the widest of its kind.
    Number,
}

/// A tensor's metadata. Placements are not part of it, since the target chooses them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The global shape.
    pub shape: Vec<usize>,
    /// The element type.
    pub dtype: DType,
    /// Whether the tensor is distributed, plain or local.
    pub role: Role,
    /// Whether gradients flow through the tensor.
    pub requires_grad: bool,
    /// Whether the tensor was created with `requires_grad=True`, and so keeps its gradient.
    pub is_leaf: bool,
    /// Whether the tensor may share another's storage, which forbids in-place ops on both.
    pub is_view: bool,
    pub(crate) storage: StorageId,
    /// The storages of the named, non-view tensors that this tensor is a view of.
    pub(crate) bases: Vec<StorageId>,
    /// The size of the largest buffer that the tensor may hold on one rank: its own or its base's.
    pub(crate) buffer_bytes: usize,
    pub(crate) node: Option<NodeId>,
    /// The strides on one device, if they are known.
    pub(crate) strides: Option<strides::Strides>,
    pub(crate) sharing: Sharing,
}

/// What a tensor has in common with others in PyTorch. Lowering refuses text whose meaning rests on that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sharing {
    /// The same for tensors that may share their memory.
    pub memory: StorageId,
    /// Whether the tensor stands for the very object that another name holds.
    pub is_alias: bool,
    /// The leaf whose `.grad` this is or views, and whether a backward has added to that since.
    pub gradient_of: Option<NodeId>,
    pub is_stale: bool,
}

/// What a name holds.
#[derive(Clone, Debug, PartialEq)]
pub enum Entity {
    /// A tensor of any role.
    Tensor(TensorInfo),
    /// A net; see [`Checker::net_by_id`].
    Net(NetId),
    /// An optimizer.
    Optimizer(Optimizer),
}

/// A program's state without its values. Memory use depends on what is live, not on how many statements have run.
#[derive(Clone, Debug)]
pub struct Checker {
    mesh: Mesh,
    pub(crate) names: Names,
    /// The nets that a name, an optimizer or a live graph still holds.
    pub(crate) nets: BTreeMap<NetId, Net>,
    pub(crate) graph: Graph,
    checkpoints: BTreeMap<usize, Checkpoint>,
    /// The number of instructions applied, which serves as the id of the next storage or net.
    serial: u64,
    has_looped: bool,
    /// Whether ranks have run different layers, after which no runtime can go on.
    has_diverged: bool,
    /// The most tensors that one primitive has taken, which sets the size of a cache entry.
    pub(crate) widest_primitive: usize,
}

/// What an accepted instruction will change.
pub(crate) enum Effect {
    Tensor(NewTensor),
    Training(Training),
    Release,
    Nothing,
}

impl Effect {
    pub fn result(&self) -> Option<&TensorInfo> {
        if let Self::Tensor(output) = self { Some(&output.info) } else { None }
    }
}

impl Checker {
    /// The state right after `mesh(...)`.
    pub fn new(mesh: &Mesh) -> Self {
        Self {
            mesh: mesh.clone(),
            names: Names::default(),
            nets: BTreeMap::new(),
            graph: Graph::default(),
            checkpoints: BTreeMap::new(),
            serial: 0,
            has_looped: false,
            has_diverged: false,
            widest_primitive: PRIMITIVE_INPUTS,
        }
    }

    /// Checks an instruction without applying it, and returns the tensor that it would create or change.
    pub fn preview(&self, instruction: &Instruction) -> Result<Option<TensorInfo>> {
        Ok(self.plan(instruction)?.result().cloned())
    }

    /// Applies one instruction. After an error, the state is unchanged.
    pub fn apply(&mut self, instruction: &Instruction) -> Result<()> {
        let effect = self.plan(instruction)?;
        self.commit(instruction, effect);
        Ok(())
    }

    pub(crate) fn commit(&mut self, instruction: &Instruction, effect: Effect) {
        self.graph.retired.clear();
        match effect {
            Effect::Tensor(output) => self.commit_tensor(instruction, output),
            Effect::Training(training) => self.commit_training(instruction, training),
            Effect::Release => {
                let old = self.names.remove(instruction.name("name"));
                self.release(old);
            }
            Effect::Nothing => {}
        }
        self.drop_unreferenced_nets();
        self.serial += 1;
        self.has_looped |= instruction.step.is_some();
        self.has_diverged |= instruction.ranks_diverge();
    }

    /// The mesh.
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// The number of instructions applied so far.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    /// The live names, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = (&Name, &Entity)> {
        self.names.iter()
    }

    /// What a name holds.
    pub fn get(&self, name: &str) -> Option<&Entity> {
        self.names.get(name)
    }

    /// The live tensors of every role, in alphabetical order.
    pub fn tensors(&self) -> impl Iterator<Item = (&Name, &TensorInfo)> {
        self.names().filter_map(|(name, entity)| {
            if let Entity::Tensor(info) = entity { Some((name, info)) } else { None }
        })
    }

    /// The tensor with this name.
    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        if let Entity::Tensor(info) = self.get(name)? { Some(info) } else { None }
    }

    /// Whether the name holds a leaf that has a gradient.
    pub fn has_grad(&self, name: &str) -> bool {
        self.tensor(name).and_then(|info| info.node).is_some_and(|node| self.graph[node].has_grad())
    }

    /// The net with this name, or the net of the optimizer with this name.
    pub fn net(&self, name: &str) -> Option<&Net> {
        self.net_by_id(self.net_id(name)?)
    }

    /// The id of the net that [`net`](Self::net) returns.
    pub fn net_id(&self, name: &str) -> Option<NetId> {
        self.get(name)?.net()
    }

    /// A net that a name, an optimizer or a live graph still holds.
    pub fn net_by_id(&self, id: NetId) -> Option<&Net> {
        self.nets.get(&id)
    }

    /// The optimizer with this name.
    pub fn optimizer(&self, name: &str) -> Option<&Optimizer> {
        if let Entity::Optimizer(optimizer) = self.get(name)? { Some(optimizer) } else { None }
    }

    pub(crate) fn plan(&self, instruction: &Instruction) -> Result<Effect> {
        let call = Call { instruction, checker: self };
        let effect = self.check_names(instruction).and_then(|()| {
            match (instruction.op, instruction.op.spec().rule) {
                (_, Rule::Function(infer, _, keeps)) => {
                    function::plan(&call, infer, keeps).map(Effect::Tensor)
                }
                (Op::Del, _) => Ok(Effect::Release),
                (Op::Expect, _) => Ok(Effect::Nothing),
                (Op::Grad, _) => function::plan_grad(&call).map(Effect::Tensor),
                (Op::Forward, _) => function::plan_forward(&call).map(Effect::Tensor),
                (Op::ClipGradNorm, _) => function::plan_clip(&call).map(Effect::Tensor),
                _ => training::plan(&call).map(Effect::Training),
            }
        });
        effect.map_err(|error| instruction.locate(error))
    }

    fn check_names(&self, instruction: &Instruction) -> Result<()> {
        let may_run = !self.has_diverged || instruction.op == Op::Del;
        require!(may_run, Language, "nothing can follow a forward with `skip_on`");
        require!(
            instruction.target.is_none() || instruction.op.has_result(),
            Language,
            "this op returns nothing to assign"
        );
        for (param, (value, position)) in
            instruction.op.spec().params.iter().zip(&instruction.values)
        {
            for name in value.names() {
                let Some(entity) = self.get(name) else {
                    let hint = suggestion(name, self.names().map(|(known, _)| &**known));
                    return Err(problem!(Name, "`{name}` is not defined{hint}").at(*position));
                };
                let (found, kinds): (_, &[_]) = match entity {
                    Entity::Net(_) => ("a net", &[Kind::Net]),
                    Entity::Optimizer(_) => ("an optimizer", &[Kind::Optimizer]),
                    Entity::Tensor(info) => match info.role {
                        Role::Distributed => {
                            ("a tensor", &[Kind::Tensor, Kind::Tensors, Kind::Operand])
                        }
                        Role::Number if instruction.op == Op::Expect => continue,
                        Role::Number => ("a number", &[Kind::Operand]),
                        Role::Plain => ("a plain tensor", &[Kind::Operand]),
                        Role::Local => ("the result of `to_local`", &[Kind::Local]),
                    },
                };
                if param.kind != Kind::Any && !kinds.contains(&param.kind) {
                    let wanted = match param.kind {
                        Kind::Tensor => "a distributed tensor".to_owned(),
                        kind => kind.to_string(),
                    };
                    let error =
                        problem!(Name, "`{}` takes {wanted}, and `{name}` is {found}", param.name);
                    return Err(error.at(*position));
                }
            }
        }
        Ok(())
    }

    /// Assigns `entity` to the name, or drops it at once if the statement assigns no name.
    fn assign(&mut self, name: Option<&Name>, entity: Entity) {
        let dropped = match name {
            Some(name) => self.names.insert(name, entity),
            None => Some(entity),
        };
        self.release(dropped);
    }

    fn release(&mut self, entity: Option<Entity>) {
        if let Some(Entity::Tensor(TensorInfo { node: Some(node), .. })) = entity {
            self.graph.release(node);
        }
    }

    fn drop_unreferenced_nets(&mut self) {
        let Self { nets, names, graph, .. } = self;
        nets.retain(|&id, _| {
            names.nets_and_optimizers().any(|(_, entity)| entity.net() == Some(id))
                || graph.passes().any(|pass| pass.net == id)
        });
    }
}

impl Entity {
    fn net(&self) -> Option<NetId> {
        match self {
            Self::Tensor(_) => None,
            Self::Net(id) | Self::Optimizer(Optimizer { net: id, .. }) => Some(*id),
        }
    }
}
