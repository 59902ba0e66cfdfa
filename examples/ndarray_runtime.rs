//! A runtime of your own under the verifier: float32 tensors of `ndarray`, sharded over one axis.
//!
//! `cargo run --example ndarray_runtime` checks it, and `-- --mistake` shows a mistake being found.

use std::collections::HashMap;
use std::process::ExitCode;
use std::sync::Arc;

use ndarray::{ArrayD, Axis, Slice, arr0, concatenate};
use shardcheck::contract::{
    Capabilities, Data, Drive, Exit, Failure, FailureKind, Observation, ObservedShard, Setup,
    Target, Work, World, serve,
};
use shardcheck::model::Placement::{self, Partial, Replicate, Shard};
use shardcheck::model::{
    DType, Dense, Instruction, Layout, Mesh, Name, Op, Operand, Reduction, Subject,
};
use shardcheck::{Options, Search};

// The runtime.

#[derive(Clone)]
struct Sharded {
    shape: Vec<usize>,
    at: Placement,
    /// One for each rank.
    parts: Vec<ArrayD<f32>>,
}

impl Sharded {
    fn scatter(whole: &ArrayD<f32>, at: Placement, ranks: usize) -> Self {
        let part = |rank: usize| match at {
            Shard(dim) => {
                let len = whole.shape()[dim];
                let start = |rank: usize| len.min(rank * len.div_ceil(ranks));
                whole.slice_axis(Axis(dim), Slice::from(start(rank)..start(rank + 1))).to_owned()
            }
            Partial(_) if rank > 0 => ArrayD::zeros(whole.shape()),
            _ => whole.clone(),
        };
        Self { shape: whole.shape().to_vec(), at, parts: (0..ranks).map(part).collect() }
    }

    fn gather(&self) -> ArrayD<f32> {
        let parts = self.parts.iter();
        match self.at {
            Shard(dim) => {
                concatenate(Axis(dim), &parts.map(|part| part.view()).collect::<Vec<_>>()).unwrap()
            }
            Partial(_) => parts.fold(ArrayD::zeros(&self.shape[..]), |sum, part| sum + part),
            Replicate => self.parts[0].clone(),
        }
    }

    fn moved(&self, at: Placement) -> Self {
        if at == self.at {
            self.clone()
        } else {
            Self::scatter(&self.gather(), at, self.parts.len())
        }
    }

    /// Only a linear function may work on the parts of a pending sum.
    fn resolved(&self) -> Self {
        self.moved(if matches!(self.at, Partial(_)) { Replicate } else { self.at })
    }

    fn map(self, function: impl Fn(f32) -> f32) -> Self {
        Self { parts: self.parts.iter().map(|part| part.mapv(&function)).collect(), ..self }
    }

    /// Equal shapes keep the first one's shards. Whatever broadcasts is replicated.
    fn zip(&self, other: &Self, join: impl Fn(&ArrayD<f32>, &ArrayD<f32>) -> ArrayD<f32>) -> Self {
        let own = if self.shape == other.shape { self.resolved() } else { self.moved(Replicate) };
        let other = other.moved(own.at);
        let parts: Vec<_> = own.parts.iter().zip(&other.parts).map(|(a, b)| join(a, b)).collect();
        let shape = if own.at == Replicate { parts[0].shape().to_vec() } else { own.shape };
        Self { shape, at: own.at, parts }
    }

    fn transposed(mut self, first: usize, second: usize) -> Self {
        self.shape.swap(first, second);
        self.parts.iter_mut().for_each(|part| part.swap_axes(first, second));
        self.at = match self.at {
            Shard(dim) if dim == first => Shard(second),
            Shard(dim) if dim == second => Shard(first),
            at => at,
        };
        self
    }

    fn summed(mut self, dim: usize, keepdim: bool) -> Self {
        for part in &mut self.parts {
            let sum = part.sum_axis(Axis(dim));
            *part = if keepdim { sum.insert_axis(Axis(dim)) } else { sum };
        }
        self.shape.splice(dim..=dim, keepdim.then_some(1));
        self.at = match self.at {
            Shard(own) if own == dim => Partial(Reduction::Sum),
            Shard(own) if own > dim && !keepdim => Shard(own - 1),
            at => at,
        };
        self
    }
}

// What makes it a target.

/// With `has_mistake`, a mean divides by the size of a rank's own part.
pub struct Ndarray {
    /// Whether to make the mistake.
    pub has_mistake: bool,
}

impl Target for Ndarray {
    fn capabilities(&self) -> Capabilities {
        use Op::{Add, Full, Mean, Mul, Neg, Randn, Redistribute, Relu, Sum, Transpose};
        let mut capabilities = Capabilities::new("the ndarray runtime");
        let language = &mut capabilities.language;
        language.ops = vec![Randn, Full, Redistribute, Neg, Relu, Add, Mul, Sum, Mean, Transpose];
        (language.dtypes, language.reductions) = (vec![DType::Float32], vec![Reduction::Sum]);
        language.max_axes = 1;
        capabilities.keeps_placements = true;
        capabilities
    }

    fn launch(&self, setup: &Setup<'_>, drive: &mut Drive<'_>) -> Vec<Exit> {
        serve(Tensors { runtime: self, mesh: setup.mesh, names: HashMap::new() }, setup, drive)
    }
}

struct Tensors<'a> {
    runtime: &'a Ndarray,
    mesh: &'a Mesh,
    names: HashMap<Name, Sharded>,
}

impl Tensors<'_> {
    fn operand(&self, call: &Instruction, param: &str) -> Sharded {
        match call.operand(param) {
            Operand::Tensor(name) => self.names[name].clone(),
            Operand::Number(number) => {
                let whole = arr0(number.to_f64() as f32).into_dyn();
                Sharded::scatter(&whole, Replicate, self.mesh.ranks())
            }
        }
    }

    fn call(&self, call: &Instruction) -> Result<Sharded, Failure> {
        let x = self.operand(call, "input");
        let ndim = x.shape.len();
        let dim = |written: i64| written.rem_euclid(ndim.max(1) as i64) as usize;
        Ok(match call.op {
            Op::Redistribute => x.moved(call.placements(self.mesh, ndim).unwrap()[0]),
            Op::Neg => x.map(|value| -value),
            Op::Relu => x.resolved().map(|value| value.max(0.0)),
            Op::Mul => x.zip(&self.operand(call, "other"), |a, b| a * b),
            Op::Add => {
                let alpha = call.float("alpha") as f32;
                x.zip(&self.operand(call, "other"), |a, b| a + &(b * alpha))
            }
            _ if ndim == 0 => x,
            Op::Transpose => x.transposed(dim(call.int("dim0")), dim(call.int("dim1"))),
            Op::Sum | Op::Mean => {
                let is_reduced = |own: &usize| {
                    call.opt_ints("dim").is_none_or(|dims| dims.iter().any(|&it| dim(it) == *own))
                };
                let dims: Vec<_> = (0..ndim).rev().filter(is_reduced).collect();
                let sizes = if self.runtime.has_mistake { x.parts[0].shape() } else { &x.shape };
                let count = dims.iter().map(|&dim| sizes[dim] as f32).product::<f32>();
                let sum = dims.iter().fold(x, |x, &dim| x.summed(dim, call.flag("keepdim")));
                if call.op == Op::Sum { sum } else { sum.map(|value| value / count) }
            }
            op => return Err(Failure::new(FailureKind::Declined, op.name())),
        })
    }
}

impl World for Tensors<'_> {
    fn execute(&mut self, work: &Work) -> Result<(), Failure> {
        let result = if let Data::Tensor(new) = &work.data {
            let array = |part: &Dense| {
                let values = part.values.iter().map(|&value| value as f32).collect();
                ArrayD::from_shape_vec(&part.shape[..], values).unwrap()
            };
            let parts = new.parts.iter().map(array).collect();
            Sharded { shape: new.shape.clone(), at: new.layout.placements[0], parts }
        } else {
            self.call(&work.instruction)?
        };
        self.names.extend(work.instruction.target.clone().map(|name| (name, result)));
        Ok(())
    }

    fn observe(&mut self, subject: &Subject, rank: usize) -> Result<Observation, Failure> {
        let Subject::Tensor(name) = subject else { return Ok(Observation::Absent) };
        let Sharded { shape, at, parts } = &self.names[name];
        let values = parts[rank].iter().map(|&value| value.into()).collect();
        let part = Dense { shape: parts[rank].shape().to_vec(), dtype: DType::Float32, values };
        Ok(Observation::Held(ObservedShard::new(shape.clone(), Layout::new(vec![*at]), part)))
    }
}

fn main() -> ExitCode {
    let target = Arc::new(Ndarray { has_mistake: std::env::args().any(|it| it == "--mistake") });
    let found = Search::with_target(target, Options::default()).cases(5000).run(|_| {});
    println!("{found}");
    if found.passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
