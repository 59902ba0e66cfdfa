//! Sharded arrays, and the counts of those that are alive.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use ndarray::{ArrayD, Axis, Slice, concatenate};
use shardcheck::model::Placement::{self, Partial, Replicate, Shard};
use shardcheck::model::Reduction;

/// What is alive. Constructors and `Drop` keep the counts, so that they include what nothing refers to any more.
pub struct Counts {
    pub specs: Cell<usize>,
    /// Each rank has one buffer of every array.
    pub buffers: Cell<usize>,
    /// The size of each rank's buffers.
    pub bytes: RefCell<Vec<usize>>,
}

impl Counts {
    pub fn new(ranks: usize) -> Rc<Self> {
        Rc::new(Self {
            specs: Cell::new(0),
            buffers: Cell::new(0),
            bytes: RefCell::new(vec![0; ranks]),
        })
    }
}

/// An array's global shape and placement, like PyTorch's `DTensorSpec`.
pub struct Spec {
    pub shape: Vec<usize>,
    pub at: Placement,
    counts: Rc<Counts>,
}

impl Spec {
    pub fn new(counts: &Rc<Counts>, shape: &[usize], at: Placement) -> Box<Self> {
        counts.specs.update(|specs| specs + 1);
        Box::new(Self { shape: shape.to_vec(), at, counts: Rc::clone(counts) })
    }
}

impl Drop for Spec {
    fn drop(&mut self) {
        self.counts.specs.update(|specs| specs - 1);
    }
}

pub struct Sharded {
    pub spec: Box<Spec>,
    /// One for each rank.
    pub parts: Vec<ArrayD<f32>>,
}

impl Drop for Sharded {
    fn drop(&mut self) {
        self.count(|total, own| total - own);
    }
}

impl Sharded {
    pub fn new(spec: Box<Spec>, parts: Vec<ArrayD<f32>>) -> Rc<Self> {
        let array = Self { spec, parts };
        array.count(|total, own| total + own);
        Rc::new(array)
    }

    fn count(&self, change: fn(usize, usize) -> usize) {
        let counts = &self.spec.counts;
        counts.buffers.update(|buffers| change(buffers, 1));
        for (bytes, part) in counts.bytes.borrow_mut().iter_mut().zip(&self.parts) {
            *bytes = change(*bytes, part.len() * size_of::<f32>());
        }
    }

    fn derived(
        &self,
        shape: &[usize],
        at: Placement,
        part: impl Fn(usize) -> ArrayD<f32>,
    ) -> Rc<Self> {
        Self::new(
            Spec::new(&self.spec.counts, shape, at),
            (0..self.parts.len()).map(part).collect(),
        )
    }

    /// Distributes a whole array over the ranks of this one.
    pub fn scatter(&self, whole: &ArrayD<f32>, at: Placement) -> Rc<Self> {
        self.derived(whole.shape(), at, |rank| match at {
            Shard(dim) => {
                let len = whole.shape()[dim];
                let start = |rank: usize| len.min(rank * len.div_ceil(self.parts.len()));
                whole.slice_axis(Axis(dim), Slice::from(start(rank)..start(rank + 1))).to_owned()
            }
            Partial(_) if rank > 0 => ArrayD::zeros(whole.shape()),
            _ => whole.clone(),
        })
    }

    pub fn gather(&self) -> ArrayD<f32> {
        let parts = self.parts.iter();
        match self.spec.at {
            Shard(dim) => {
                concatenate(Axis(dim), &parts.map(|part| part.view()).collect::<Vec<_>>()).unwrap()
            }
            Partial(_) => parts.fold(ArrayD::zeros(&self.spec.shape[..]), |sum, part| sum + part),
            Replicate => self.parts[0].clone(),
        }
    }

    pub fn moved(self: &Rc<Self>, at: Placement) -> Rc<Self> {
        if at == self.spec.at { Rc::clone(self) } else { self.scatter(&self.gather(), at) }
    }

    /// All-reduces a `Partial` array, on whose parts only a linear function may work.
    pub fn resolved(self: &Rc<Self>) -> Rc<Self> {
        self.moved(if matches!(self.spec.at, Partial(_)) { Replicate } else { self.spec.at })
    }

    pub fn map(&self, function: impl Fn(f32) -> f32) -> Rc<Self> {
        self.derived(&self.spec.shape, self.spec.at, |rank| self.parts[rank].mapv(&function))
    }

    /// Equal shapes keep the first one's shards. Whatever broadcasts is replicated.
    pub fn zip(
        self: &Rc<Self>,
        other: &Rc<Self>,
        join: impl Fn(&ArrayD<f32>, &ArrayD<f32>) -> ArrayD<f32>,
    ) -> Rc<Self> {
        if self.spec.shape != other.spec.shape {
            return self.scatter(&join(&self.gather(), &other.gather()), Replicate);
        }
        let own = self.resolved();
        let other = other.moved(own.spec.at);
        own.derived(&own.spec.shape, own.spec.at, |rank| join(&own.parts[rank], &other.parts[rank]))
    }

    pub fn transposed(&self, first: usize, second: usize) -> Rc<Self> {
        let mut shape = self.spec.shape.clone();
        shape.swap(first, second);
        let at = match self.spec.at {
            Shard(dim) if dim == first => Shard(second),
            Shard(dim) if dim == second => Shard(first),
            at => at,
        };
        self.derived(&shape, at, |rank| {
            let mut part = self.parts[rank].clone();
            part.swap_axes(first, second);
            part
        })
    }

    pub fn summed(&self, dim: usize, keepdim: bool) -> Rc<Self> {
        let mut shape = self.spec.shape.clone();
        shape.splice(dim..=dim, keepdim.then_some(1));
        let at = match self.spec.at {
            Shard(own) if own == dim => Partial(Reduction::Sum),
            Shard(own) if own > dim && !keepdim => Shard(own - 1),
            at => at,
        };
        self.derived(&shape, at, |rank| {
            let sum = self.parts[rank].sum_axis(Axis(dim));
            if keepdim { sum.insert_axis(Axis(dim)) } else { sum }
        })
    }

    /// Sums over the dimensions that were broadcast from this shape.
    pub fn summed_to(self: Rc<Self>, shape: &[usize]) -> Rc<Self> {
        let leading =
            (shape.len()..self.spec.shape.len()).fold(self, |array, _| array.summed(0, false));
        let broadcast = (0..shape.len()).filter(|&dim| shape[dim] == 1);
        broadcast.fold(leading, |array, dim| array.summed(dim, true))
    }
}
