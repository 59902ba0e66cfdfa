//! What makes the runtime a target: its capabilities, its ops by name, and its census.

use std::collections::BTreeMap;
use std::rc::Rc;

use ndarray::{ArrayD, arr0};
use shardcheck::contract::{
    Capabilities, Census, Data, Drive, Exit, Failure, FailureKind, Measure, Observation,
    ObservedShard, Setup, Sources, Target, Work, World, serve,
};
use shardcheck::model::Placement::Replicate;
use shardcheck::model::{
    DType, Dense, Instruction, Layout, Mesh, Name, Op, Operand, Reduction, Subject,
};

use super::autograd::{Formula, Tensor};
use super::sharded::{Counts, Sharded, Spec};

/// In a crate of your own, this is `/src`.
static SOURCES: Sources =
    Sources::new(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/ndarray_runtime"));

#[derive(Clone, Copy, PartialEq)]
pub enum Mistake {
    /// A mean divides by the size of a rank's own part.
    Mean,
    /// The spec of a scalar operand is never freed, as in pytorch/pytorch#181761.
    Leak,
}

pub struct Ndarray {
    pub mistake: Option<Mistake>,
}

impl Target for Ndarray {
    fn capabilities(&self) -> Capabilities {
        use Op::{
            Add, Backward, Del, Full, Mean, Mul, Neg, Randn, Redistribute, Relu, Sum, Transpose,
        };
        let mut capabilities = Capabilities::new("the ndarray runtime");
        let language = &mut capabilities.language;
        language.ops = vec![
            Randn,
            Full,
            Redistribute,
            Neg,
            Relu,
            Add,
            Mul,
            Sum,
            Mean,
            Transpose,
            Backward,
            Del,
        ];
        (language.dtypes, language.reductions) = (vec![DType::Float32], vec![Reduction::Sum]);
        language.max_axes = 1;
        capabilities.keeps_placements = true;
        capabilities.has_census = true;
        capabilities.heap_sources = Some(&SOURCES);
        capabilities
    }

    fn launch(&self, setup: &Setup<'_>, drive: &mut Drive<'_>) -> Vec<Exit> {
        let (mesh, counts) = (setup.mesh, Counts::new(setup.mesh.ranks()));
        serve(Tensors { mistake: self.mistake, mesh, counts, names: BTreeMap::new() }, setup, drive)
    }
}

struct Tensors<'a> {
    mistake: Option<Mistake>,
    mesh: &'a Mesh,
    counts: Rc<Counts>,
    names: BTreeMap<Name, Tensor>,
}

impl Tensors<'_> {
    fn scalar(&self, value: f32) -> Rc<Sharded> {
        if self.mistake == Some(Mistake::Leak) {
            std::hint::black_box(Box::leak(Spec::new(&self.counts, &[], Replicate)));
        }
        let parts = vec![arr0(value).into_dyn(); self.mesh.ranks()];
        Sharded::new(Spec::new(&self.counts, &[], Replicate), parts)
    }

    fn operand(&self, call: &Instruction, param: &str) -> Tensor {
        match call.operand(param) {
            Operand::Tensor(name) => self.names[name].clone(),
            Operand::Number(number) => Tensor::leaf(self.scalar(number.to_f64() as f32), false),
        }
    }

    fn call(&self, call: &Instruction) -> Result<Tensor, Failure> {
        let input = self.operand(call, "input");
        let (x, ndim) = (Rc::clone(&input.value), input.value.spec.shape.len());
        let dim = |written: i64| written.rem_euclid(ndim.max(1) as i64) as usize;
        let (value, formula): (_, Formula) = match call.op {
            Op::Add | Op::Mul => return Ok(binary(call, &input, &self.operand(call, "other"))),
            Op::Redistribute => {
                (x.moved(call.placements(self.mesh, ndim).unwrap()[0]), Box::new(|grad| grad))
            }
            Op::Neg => (x.map(|value| -value), Box::new(|grad| grad.map(|value| -value))),
            Op::Relu => {
                let slope = x.resolved().map(|value| f32::from(value > 0.0));
                (
                    x.resolved().map(|value| value.max(0.0)),
                    Box::new(move |grad| grad.zip(&slope, |a, b| a * b)),
                )
            }
            _ if ndim == 0 => (x, Box::new(|grad| grad)),
            Op::Transpose => {
                let (first, second) = (dim(call.int("dim0")), dim(call.int("dim1")));
                (x.transposed(first, second), Box::new(move |grad| grad.transposed(first, second)))
            }
            Op::Sum | Op::Mean => {
                let is_reduced = |own: &usize| {
                    call.opt_ints("dim")
                        .is_none_or(|dims| dims.iter().any(|&each| dim(each) == *own))
                };
                self.reduce(call, x, (0..ndim).rev().filter(is_reduced).collect())
            }
            op => return Err(Failure::new(FailureKind::Declined, op.name())),
        };
        Ok(Tensor::result(value, [(&input, formula)]))
    }

    fn reduce(
        &self,
        call: &Instruction,
        x: Rc<Sharded>,
        dims: Vec<usize>,
    ) -> (Rc<Sharded>, Formula) {
        let shape = x.spec.shape.clone();
        let sizes = if self.mistake == Some(Mistake::Mean) { x.parts[0].shape() } else { &shape };
        let averaged = dims.iter().filter(|_| call.op == Op::Mean);
        let count: f32 = averaged.map(|&dim| sizes[dim] as f32).product();
        let sum = dims.iter().fold(x, |x, &dim| x.summed(dim, call.flag("keepdim")));
        let formula = move |grad: Rc<Sharded>| {
            let kept: Vec<_> = (0..shape.len())
                .map(|dim| if dims.contains(&dim) { 1 } else { shape[dim] })
                .collect();
            let kept = grad.gather().to_shape(kept).unwrap().mapv(|value| value / count);
            grad.scatter(&kept.broadcast(shape).unwrap().mapv(|value| value), Replicate)
        };
        (sum.map(|value| value / count), Box::new(formula))
    }
}

fn binary(call: &Instruction, left: &Tensor, right: &Tensor) -> Tensor {
    let (a, b) = (&left.value, &right.value);
    let alpha = if call.op == Op::Add { call.float("alpha") as f32 } else { 1.0 };
    let formula = |own: &Sharded, other: &Rc<Sharded>, scale: f32| -> Formula {
        let (shape, factor) =
            (own.spec.shape.clone(), (call.op == Op::Mul).then(|| Rc::clone(other)));
        Box::new(move |grad| {
            let scaled = factor.map_or_else(
                || grad.map(|value| value * scale),
                |factor| grad.zip(&factor, |a, b| a * b),
            );
            scaled.summed_to(&shape)
        })
    };
    let value = a.zip(b, |a, b| if call.op == Op::Mul { a * b } else { a + &(b * alpha) });
    Tensor::result(value, [(left, formula(a, b, 1.0)), (right, formula(b, a, alpha))])
}

impl World for Tensors<'_> {
    fn execute(&mut self, work: &Work) -> Result<(), Failure> {
        let call = &work.instruction;
        let result = if let Data::Tensor(new) = &work.data {
            let array = |part: &Dense| {
                let values = part.values.iter().map(|&value| value as f32).collect();
                ArrayD::from_shape_vec(&part.shape[..], values).unwrap()
            };
            let spec = Spec::new(&self.counts, &new.shape, new.layout.placements[0]);
            Tensor::leaf(
                Sharded::new(spec, new.parts.iter().map(array).collect()),
                call.flag("requires_grad"),
            )
        } else if call.op == Op::Backward {
            let given = call.opt_name("gradient").map(|name| Rc::clone(&self.names[name].value));
            let root = self.operand(call, "input");
            root.backward(given.unwrap_or_else(|| root.value.moved(Replicate).map(|_| 1.0)));
            return Ok(());
        } else if call.op == Op::Del {
            self.names.remove(call.name("name"));
            return Ok(());
        } else {
            self.call(call)?
        };
        self.names.extend(call.target.clone().map(|name| (name, result)));
        Ok(())
    }

    fn observe(&mut self, subject: &Subject, rank: usize) -> Result<Observation, Failure> {
        let array = match subject {
            Subject::Tensor(name) => Some(Rc::clone(&self.names[name].value)),
            Subject::LeafGradient(name) => self.names[name].gradient(),
            _ => None,
        };
        let Some(Sharded { spec, parts }) = array.as_deref() else {
            return Ok(Observation::Absent);
        };
        let values = parts[rank].iter().map(|&value| value.into()).collect();
        let part = Dense { shape: parts[rank].shape().to_vec(), dtype: DType::Float32, values };
        Ok(Observation::Held(ObservedShard::new(
            spec.shape.clone(),
            Layout::new(vec![spec.at]),
            part,
        )))
    }

    fn census(&self, rank: usize) -> Census {
        Census::from_fn(|measure| match measure {
            // Each spec has one owner.
            Measure::Specs | Measure::SpecReferences => self.counts.specs.get(),
            Measure::BuffersInUse => self.counts.buffers.get(),
            Measure::BytesInUse => self.counts.bytes.borrow()[rank],
            _ => 0,
        })
    }

    fn clear(&mut self) {
        self.names.clear();
    }
}
