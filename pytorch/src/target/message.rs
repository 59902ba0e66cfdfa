//! What the verifier and `rank.py` say to each other.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shardcheck_model::{DType, Dense, Layout, Mesh, Name, Placement};
use shardcheck_report::growth::{Counts, Explanation};
use shardcheck_verify::contract::{Failure, FailureKind, ObservedShard, Probe};

/// How many collectives a rank has begun in each of its groups.
pub type Collectives = BTreeMap<String, u64>;

/// How many ranks a world has, and of which kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ranks {
    Real(usize),
    /// One process stands for them all.
    Simulated(usize),
}

/// One request to a rank: lines of Python to run, and the tensors to report afterwards.
#[derive(Default, Serialize)]
pub struct Question<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub program: Option<&'a MeshSpec>,
    /// The tensors whose elements follow.
    pub given: Vec<Meta>,
    pub lines: &'a [String],
    /// The Python expressions whose tensors the rank reports after the lines.
    pub subjects: &'a [String],
    pub timed: bool,
    pub probe: Option<Probe>,
    /// Work for the op sweep or for a bug report, instead of lines.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<serde_json::Value>,
    /// Whether to check each `aten` op as it runs.
    pub blames: bool,
    /// Whether to use the shortcuts of `screen.py`, where one rank propagates shardings for all.
    pub screens: bool,
    /// Whether PyTorch still finds a result's shape with fake tensors while `screens` is set.
    pub keeps_fakes: bool,
}

/// The device mesh that the ranks build. It is sent with a program's first question.
#[derive(Clone, PartialEq, Serialize)]
pub struct MeshSpec {
    pub axes: Vec<Name>,
    pub sizes: Vec<usize>,
    pub flattened: Vec<Name>,
}

#[derive(Serialize, Deserialize)]
pub struct Meta {
    shape: Vec<usize>,
    dtype: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Answer {
    pub seconds: f64,
    pub observations: Vec<Option<ObservedTensor>>,
    pub error: Option<Raised>,
    /// Whether PyTorch warned about a call, outside `torch.distributed`.
    pub warned: bool,
    pub counts: Option<Counts>,
    pub explanation: Option<Explanation>,
    pub collectives: Collectives,
    /// The result of a [`Question::task`].
    pub result: serde_json::Value,
    #[serde(skip)]
    pub elements: Vec<f64>,
}

/// A DTensor as one rank reports it: the global and the local metadata, and the placements.
#[derive(Deserialize)]
pub struct ObservedTensor {
    whole: Meta,
    part: Meta,
    /// The placement on each axis of the tensor's own mesh, which may have fewer axes than the
    /// program's, or another order.
    placements: Vec<(String, Placement<i64>)>,
    unnamed: Vec<String>,
}

/// An exception that a rank raised.
#[derive(Deserialize)]
pub struct Raised {
    pub text: String,
    /// The last file and line of `torch.distributed` in the traceback.
    pub place: Option<String>,
    /// The text without what differs from one program to the next.
    pub reason: String,
    /// Whether PyTorch said that it does not support the call, as opposed to failing by accident.
    pub is_refusal: bool,
    /// Whether a sharding rule raised it, which happens on all ranks alike.
    pub is_of_rule: bool,
    pub is_out_of_memory: bool,
}

/// What a rank says of itself while it works.
#[derive(Deserialize)]
pub struct Status {
    pub collectives: Collectives,
    pub lines: u64,
    /// The processor time of the rank's computing threads, in seconds.
    pub busy: f64,
    pub endless: Option<EndlessLoop>,
}

/// A function of PyTorch's sharding propagation that has returned to an earlier state, and so never ends.
#[derive(Deserialize)]
pub struct EndlessLoop {
    pub function: String,
    pub place: String,
}

impl MeshSpec {
    pub fn of(mesh: &Mesh, flattened: &[Name], is_plain: bool) -> Self {
        let axes =
            mesh.axes.iter().map(|axis| (axis.name.clone(), if is_plain { 1 } else { axis.size }));
        let (axes, sizes) = axes.unzip();
        Self { axes, sizes, flattened: if is_plain { Vec::new() } else { flattened.to_vec() } }
    }

    pub fn of_sizes(sizes: &[usize]) -> Self {
        let axes = (0..sizes.len()).map(|axis| format!("axis{axis}").into()).collect();
        Self { axes, sizes: sizes.to_vec(), flattened: Vec::new() }
    }

    pub fn ranks(&self) -> usize {
        self.sizes.iter().product()
    }
}

impl Raised {
    pub fn failure(&self, kind: FailureKind) -> Failure {
        Failure { kind, message: self.message(), place: self.place.clone() }
    }

    pub fn message(&self) -> String {
        self.place.as_ref().map_or(self.text.clone(), |place| format!("{}, at {place}", self.text))
    }
}

impl Meta {
    pub fn new(shape: &[usize], dtype: &str) -> Self {
        Self { shape: shape.to_vec(), dtype: dtype.to_owned() }
    }

    pub fn of(dense: &Dense) -> Self {
        Self::new(&dense.shape, dense.dtype.name())
    }

    fn dtype(&self) -> Result<DType, String> {
        let known = DType::ALL.into_iter().find(|dtype| dtype.name() == self.dtype);
        known.ok_or_else(|| format!("the result is {}, which no program asks for", self.dtype))
    }
}

impl ObservedTensor {
    /// The rank's local shard, whose elements are taken from the front of `elements`.
    pub fn shard(
        &self,
        mesh: &Mesh,
        rank: usize,
        elements: &mut &[f64],
    ) -> Result<ObservedShard, String> {
        let count = self.part.shape.iter().product();
        let values = elements.split_off(..count).ok_or("a rank sent too few elements")?.to_vec();
        let mut part = Dense { shape: self.part.shape.clone(), dtype: self.part.dtype()?, values };
        let (shape, layout) = (self.whole.shape.clone(), self.layout(mesh));
        // PyTorch gives an empty local shard an arbitrary shape, so any empty shape is accepted.
        if count == 0 && layout.fits(mesh, shape.len()) {
            let due = layout.local_shape(mesh, &shape, rank);
            part.shape = if due.contains(&0) { due } else { part.shape };
        }
        Ok(ObservedShard {
            shape,
            dtype: self.whole.dtype()?,
            layout,
            unnamed: self.unnamed.clone(),
            part,
        })
    }

    fn layout(&self, mesh: &Mesh) -> Layout {
        let mut layout = Layout::replicated(mesh);
        let position = |axis: usize| {
            self.placements.iter().position(|(name, _)| **name == *mesh.axes[axis].name)
        };
        layout.split_order.sort_by_key(|&axis| position(axis));
        for (axis, placement) in layout.placements.iter_mut().enumerate() {
            let Some((_, written)) = position(axis).map(|at| &self.placements[at]) else {
                continue;
            };
            // A shard dimension that is out of range stays out of range, for the oracles to report.
            let ndim = self.whole.shape.len();
            *placement = written.resolve(ndim).unwrap_or(Placement::Shard(ndim));
        }
        if layout.split_order.iter().filter(|&&axis| position(axis).is_some()).is_sorted() {
            layout.split_order.sort_unstable();
        }
        layout
    }
}
