//! What a program's names hold on one rank, and the training statements.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::OnceLock;

use rustc_hash::FxHashMap;
use shardcheck_core::nn::Parameter;
use shardcheck_core::optim::{AdamW, Implementation, Optimizer, Sgd, clip_grad_norm};
use shardcheck_core::{DType, Error, Mesh, Rank, Result, Scalar, Tensor, checkpoint};
use shardcheck_model::{self as model, Instruction, Name, Op, Subject};
use shardcheck_verify::contract::{Data, Observation, Work};
use tempfile::TempDir;

use super::convert;
use super::net::Net;
use super::parts::Parts;

/// The folder of a launch's checkpoints.
pub enum CheckpointFolder {
    /// A folder that is made on first use, and removed on drop.
    Temporary(OnceLock<Result<TempDir>>),
    /// A folder that rank 0's process made, and removes.
    Shared(PathBuf),
}

impl Default for CheckpointFolder {
    fn default() -> Self {
        Self::Temporary(OnceLock::new())
    }
}

impl CheckpointFolder {
    /// Ranks on several machines are taken to share the working directory.
    pub fn make_folder(is_on_one_machine: bool) -> Result<TempDir> {
        let folder = if is_on_one_machine {
            shardcheck_report::base::files::memory_folder()
        } else {
            tempfile::tempdir_in(".")
        };
        folder.map_err(|error| Error::Unavailable(format!("no folder for checkpoints: {error}")))
    }

    fn path(&self, slot: i64) -> Result<PathBuf> {
        let folder = match self {
            Self::Temporary(folder) => folder
                .get_or_init(|| Self::make_folder(true))
                .as_ref()
                .map_err(Error::clone)?
                .path(),
            Self::Shared(folder) => folder,
        };
        Ok(folder.join(slot.to_string()))
    }
}

/// What a name of the program holds.
pub enum Entity {
    Tensor(Tensor),
    /// The result of `to_local`, with what it takes to undo that.
    Local {
        part: Tensor,
        whole: Tensor,
    },
    Number(Scalar),
    Net(Net),
    Optimizer(BoundOptimizer),
}

pub struct BoundOptimizer {
    optimizer: RefCell<Box<dyn Optimizer>>,
    /// The net's parameters, in the order in which the model indexes them.
    parameters: Rc<[Parameter]>,
    /// The names of the optimizer's state tensors, in the order of the model's slots.
    state: &'static [&'static str],
}

pub struct Executor<'a> {
    pub mesh: Mesh,
    /// The same mesh, as the model has it.
    pub axes: &'a model::Mesh,
    pub parts: Rc<Parts>,
    checkpoints: &'a CheckpointFolder,
    names: FxHashMap<Name, Entity>,
}

fn not_a(what: &str, name: &str) -> Error {
    Error::invalid("name", format_args!("`{name}` is not {what}"))
}

impl<'a> Executor<'a> {
    pub fn new(
        rank: &Rank,
        axes: &'a model::Mesh,
        checkpoints: &'a CheckpointFolder,
    ) -> Result<Self> {
        let mesh = rank.mesh(axes.axes.iter().map(|axis| (&*axis.name, axis.size)))?;
        Ok(Self { mesh, axes, parts: Rc::default(), checkpoints, names: FxHashMap::default() })
    }

    pub fn execute(&mut self, work: &Work) -> Result<()> {
        let instruction = &work.instruction;
        if let (Some(result), Some(name)) = (self.evaluate(work)?, &instruction.target) {
            self.names.insert(name.clone(), result);
        } else if instruction.op == Op::Del {
            self.names.remove(instruction.name("name"));
        }
        Ok(())
    }

    /// Does the work and drops its result.
    pub fn attempt(&mut self, work: &Work) -> Result<()> {
        self.evaluate(work).map(drop)
    }

    pub fn observe(&self, subject: &Subject) -> Result<Observation> {
        let tensor = match subject {
            Subject::Part(_) | Subject::PartGradient(_) => return Ok(self.parts.take(subject)),
            Subject::Tensor(name) if let Entity::Number(number) = self.get(name)? => {
                return Ok(Observation::Held(convert::number(*number, self.axes)));
            }
            Subject::Tensor(name) => Some(self.tensor(name)?.clone()),
            Subject::LeafGradient(name) => self.tensor(name)?.grad(),
            Subject::Parameter { net, index } => match self.net(net)?.if_built() {
                Some(built) => Some(built.parameters[*index].value()?),
                None => return Ok(Observation::Deferred),
            },
            Subject::ParameterGradient { net, index } => {
                self.net(net)?.if_built().and_then(|built| built.parameters[*index].grad())
            }
            Subject::OptimizerState { optimizer, index, slot } => {
                let BoundOptimizer { optimizer, parameters, state } = self.optimizer(optimizer)?;
                let mut held = optimizer.borrow().state(&parameters[*index]).into_iter();
                match held.find(|(name, _)| Some(name) == state.get(*slot)) {
                    // The step count is a plain tensor on each rank, so it is observed as a replicated
                    // one.
                    Some(("step", count)) => {
                        Some(self.mesh.from_local(&count, &[], &self.mesh.replicated())?)
                    }
                    held => held.map(|(_, tensor)| tensor),
                }
            }
        };
        tensor.map_or(Ok(Observation::Absent), |tensor| {
            convert::shard(&tensor).map(Observation::Held)
        })
    }

    pub(super) fn get(&self, name: &str) -> Result<&Entity> {
        self.names.get(name).ok_or_else(|| not_a("defined", name))
    }

    pub(super) fn tensor(&self, name: &str) -> Result<&Tensor> {
        let Entity::Tensor(tensor) = self.get(name)? else { return Err(not_a("a tensor", name)) };
        Ok(tensor)
    }

    pub(super) fn net(&self, name: &str) -> Result<&Net> {
        let Entity::Net(net) = self.get(name)? else { return Err(not_a("a net", name)) };
        Ok(net)
    }

    fn optimizer(&self, name: &str) -> Result<&BoundOptimizer> {
        let Entity::Optimizer(bound) = self.get(name)? else {
            return Err(not_a("an optimizer", name));
        };
        Ok(bound)
    }

    pub(super) fn declare_net(&self, Work { instruction, data }: &Work) -> Result<Entity> {
        let Data::Weights(weights) = data else {
            return Err(Error::invalid("Sequential", "its layers cannot be made"));
        };
        let recomputed = convert::all_unsigned(instruction.ints("recompute"))?;
        Ok(Entity::Net(Net::new(
            instruction.layers().copied().collect(),
            weights,
            recomputed,
            &self.parts,
        )))
    }

    pub(super) fn declare_optimizer(&self, instruction: &Instruction) -> Result<Entity> {
        let built = self.net(instruction.name("net"))?.built(&self.mesh)?;
        let (lr, weight_decay) = (instruction.float("lr"), instruction.float("weight_decay"));
        let parameters = built.module().parameters();
        let (optimizer, state): (Box<dyn Optimizer>, &[_]) = if instruction.op == Op::Sgd {
            let sgd = Sgd::new(parameters, lr).momentum(instruction.float("momentum"));
            (Box::new(sgd.weight_decay(weight_decay)), &["momentum_buffer"])
        } else {
            let implementation = match (instruction.flag("fused"), instruction.flag("foreach")) {
                (true, _) => Implementation::Fused,
                (_, true) => Implementation::Foreach,
                _ => Implementation::PerParameter,
            };
            let (first, second) = instruction.pair("betas");
            let adamw =
                AdamW::new(parameters, lr).betas(first, second).eps(instruction.float("eps"));
            let adamw = adamw.weight_decay(weight_decay).implementation(implementation);
            (Box::new(adamw), &["exp_avg", "exp_avg_sq", "step"])
        };
        let parameters = Rc::clone(&built.parameters);
        Ok(Entity::Optimizer(BoundOptimizer {
            optimizer: RefCell::new(optimizer),
            parameters,
            state,
        }))
    }

    pub(super) fn forward(&self, instruction: &Instruction, input: &Tensor) -> Result<Tensor> {
        let built = self.net(instruction.name("net"))?.built(&self.mesh)?;
        let mut skip = convert::all_unsigned(instruction.ints("skip"))?;
        if let Some(skipper) = instruction.opt_int("skip_on") {
            skip.retain(|_| built.shard_coordinate as i64 == skipper);
        }
        let forward = || built.forward(input, &skip);
        if instruction.flag("grad") { forward() } else { self.mesh.rank().no_grad(forward) }
    }

    pub(super) fn clip(&self, instruction: &Instruction) -> Result<Tensor> {
        let built = self.net(instruction.name("net"))?.built(&self.mesh)?;
        // Without parameters the runtime has no mesh for the norm, but the language still gives a
        // replicated zero.
        if built.parameters.is_empty() {
            return self.mesh.full(&[], 0, DType::F32, &self.mesh.replicated());
        }
        clip_grad_norm(&built.module().parameters(), instruction.float("max_norm"))
    }

    pub(super) fn optimize(&self, instruction: &Instruction) -> Result<()> {
        let mut optimizer = self.optimizer(instruction.name("optimizer"))?.optimizer.borrow_mut();
        match instruction.op {
            Op::SetLr => optimizer.set_lr(instruction.float("lr")),
            Op::ZeroGrad => optimizer.zero_grad(),
            _ => optimizer.step()?,
        }
        Ok(())
    }

    pub(super) fn checkpoint(&self, instruction: &Instruction) -> Result<()> {
        let built = self.net(instruction.name("net"))?.built(&self.mesh)?;
        let bound =
            instruction.opt_name("optimizer").map(|name| self.optimizer(name)).transpose()?;
        let mut optimizer = bound.map(|bound| bound.optimizer.borrow_mut());
        let optimizer = optimizer.as_mut().map(|optimizer| &mut ***optimizer as &mut dyn Optimizer);
        let folder = self.checkpoints.path(instruction.int("slot"))?;
        if instruction.op == Op::Save {
            checkpoint::save(folder, &self.mesh, built.module(), optimizer.as_deref())
        } else {
            checkpoint::load(folder, &self.mesh, built.module(), optimizer)
        }
    }
}
