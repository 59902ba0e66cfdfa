//! Converts between the model's types and the runtime's, which share no code.

use shardcheck_core::{self as core, Error, ReduceOp, Result, Scalar, Tensor, bf16};
use shardcheck_model::{
    Collective, CollectiveKind, DType, Dense, Instruction, Layout, Mesh, Number, Placement,
    Reduction,
};
use shardcheck_verify::contract::{Census, Measure, ObservedShard};

pub fn dtype(dtype: DType) -> core::DType {
    match dtype {
        DType::Bool => core::DType::Bool,
        DType::Int64 => core::DType::I64,
        DType::BFloat16 => core::DType::BF16,
        DType::Float32 => core::DType::F32,
    }
}

pub fn scalar(number: Number) -> Scalar {
    match number {
        Number::Bool(flag) => Scalar::Bool(flag),
        Number::Int(int) => Scalar::Int(int),
        Number::Float(float) => Scalar::Float(float),
    }
}

/// A dimension or a size, as the runtime takes those that may be negative.
pub fn signed(int: i64) -> isize {
    int.clamp(isize::MIN as i64, isize::MAX as i64) as isize
}

/// A size or an index. The runtime's types cannot hold a negative one, so that counts as rejected by
/// the runtime.
pub fn unsigned(int: i64) -> Result<usize> {
    usize::try_from(int).map_err(|_| Error::invalid("argument", format_args!("{int} is negative")))
}

pub fn all_unsigned(ints: &[i64]) -> Result<Vec<usize>> {
    ints.iter().copied().map(unsigned).collect()
}

/// The `at` argument, with negative dimensions counted from the end and nothing else checked.
pub fn placements(
    instruction: &Instruction,
    mesh: &Mesh,
    ndim: usize,
) -> Result<Vec<core::Placement>> {
    let convert = |placement| {
        Ok(match placement {
            Placement::Shard(dim @ ..0) => core::Placement::Shard(unsigned(dim + ndim as i64)?),
            Placement::Shard(dim) => core::Placement::Shard(unsigned(dim)?),
            Placement::Replicate => core::Placement::Replicate,
            Placement::Partial(reduction) => core::Placement::Partial(match reduction {
                Reduction::Sum => ReduceOp::Sum,
                Reduction::Avg => ReduceOp::Avg,
                Reduction::Max => ReduceOp::Max,
                Reduction::Min => ReduceOp::Min,
            }),
        })
    };
    instruction.written_placements(mesh).into_iter().map(convert).collect()
}

/// This rank's local shard of a distributed tensor. Reading it runs no collective.
pub fn shard(tensor: &Tensor) -> Result<ObservedShard> {
    fn widen<T: core::Element>(tensor: &Tensor, widen: fn(T) -> f64) -> Result<Vec<f64>> {
        Ok(tensor.local_values()?.into_iter().map(widen).collect())
    }
    let (dtype, values) = match tensor.dtype() {
        core::DType::Bool => (DType::Bool, widen::<bool>(tensor, f64::from)?),
        core::DType::I64 => (DType::Int64, widen::<i64>(tensor, |int| int as f64)?),
        core::DType::BF16 => (DType::BFloat16, widen::<bf16>(tensor, f64::from)?),
        core::DType::F32 => (DType::Float32, widen::<f32>(tensor, f64::from)?),
        other => return Err(unknown(other)),
    };
    let placement = |placement: &core::Placement| match *placement {
        core::Placement::Shard(dim) => Ok(Placement::Shard(dim)),
        core::Placement::Replicate => Ok(Placement::Replicate),
        core::Placement::Partial(ReduceOp::Sum) => Ok(Placement::Partial(Reduction::Sum)),
        core::Placement::Partial(ReduceOp::Avg) => Ok(Placement::Partial(Reduction::Avg)),
        core::Placement::Partial(ReduceOp::Max) => Ok(Placement::Partial(Reduction::Max)),
        core::Placement::Partial(ReduceOp::Min) => Ok(Placement::Partial(Reduction::Min)),
        other => Err(unknown(other)),
    };
    // A plain tensor has no placements, and so fits no mesh.
    let placements =
        tensor.placements().unwrap_or_default().iter().map(placement).collect::<Result<_>>()?;
    let layout = Layout { placements, split_order: tensor.split_order() };
    let part = Dense { shape: tensor.local_shape().to_vec(), dtype, values };
    Ok(ObservedShard::new(tensor.shape().to_vec(), layout, part))
}

/// A Python number as a replicated 0-d tensor. A float keeps all its digits.
pub fn number(number: Scalar, mesh: &Mesh) -> ObservedShard {
    let dtype = match number {
        Scalar::Bool(_) => DType::Bool,
        Scalar::Int(_) => DType::Int64,
        Scalar::Float(_) => DType::Float32,
    };
    let part = Dense { shape: Vec::new(), dtype, values: vec![super::numbers::float(number)] };
    ObservedShard::new(Vec::new(), Layout::replicated(mesh), part)
}

/// A collective of an FSDP group, in the model's terms. `None` if it serves no group.
pub fn owed_collective(collective: &core::Collective) -> Option<Result<Collective>> {
    let group = collective.group.as_ref()?;
    let kind = match collective.kind {
        core::CollectiveKind::AllGather => CollectiveKind::AllGather,
        core::CollectiveKind::ReduceScatter(_) => CollectiveKind::ReduceScatter,
        core::CollectiveKind::AllReduce(_) => CollectiveKind::AllReduce,
        other => return Some(Err(unknown(format_args!("{other} for {group}")))),
    };
    Some(Ok(Collective { kind, axis: collective.axis, bytes: collective.bytes }))
}

fn unknown(what: impl std::fmt::Display) -> Error {
    Error::invalid("observe", format_args!("the model knows no {what}"))
}

pub fn census(census: &core::Census) -> Census {
    Census::from_fn(|measure| match measure {
        Measure::Specs => census.specs,
        Measure::SpecReferences => census.spec_references,
        Measure::CacheEntries => census.cache_entries,
        Measure::AutogradNodes => census.autograd_nodes,
        Measure::BuffersInUse => census.buffers_in_use,
        Measure::BytesInUse => census.bytes_in_use,
        Measure::BuffersPooled => census.buffers_pooled,
        Measure::BytesPooled => census.bytes_pooled,
        Measure::Events => census.events,
        Measure::PendingCollectives => census.pending_collectives,
    })
}
