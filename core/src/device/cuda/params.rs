//! The kernels' parameters. Each struct mirrors the one of its name under `kernels/`, which explains
//! the fields. Enums travel as their position in the declaration.

use bytemuck::{Pod, Zeroable};

use crate::device::MAX_DIMS;

/// Threads in every block.
pub(super) const THREADS: usize = 256;
pub(super) const ADAMW_ITEMS: usize = 64;
pub(super) const ADAMW_CHUNK: usize = THREADS * 4;
/// The size of a `Total`, and more than that of a `Correction`.
pub(super) const TOTAL_BYTES: usize = 16;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Operand {
    pub address: u64,
    pub strides: [isize; MAX_DIMS],
    pub integer: i64,
    pub real: f32,
    pub dtype: i32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct MapParams {
    pub out: Operand,
    pub inputs: [Operand; 3],
    pub shape: [usize; MAX_DIMS],
    pub packs_per_row: usize,
    pub packs: usize,
    pub dims: i32,
    pub op: i32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct LanesParams {
    pub input: u64,
    pub out: u64,
    pub totals: u64,
    pub lanes: usize,
    pub len: usize,
    pub inner: usize,
    pub parts: usize,
    pub part_len: usize,
    pub jobs: usize,
    pub team: i32,
    pub dtype: i32,
    pub fold: i32,
    pub is_second_stage: i32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RowsParams {
    pub input: u64,
    pub gradient: u64,
    pub out: u64,
    pub aside: u64,
    pub weight: u64,
    pub bias: u64,
    pub targets: u64,
    pub count: usize,
    pub len: usize,
    pub first_query: usize,
    pub queries: usize,
    pub scale: f32,
    pub eps: f32,
    pub team: i32,
    pub dtype: i32,
    pub out_dtype: i32,
    pub op: i32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct TableParams {
    pub table: u64,
    pub indices: u64,
    pub rows: u64,
    pub flag: u64,
    pub count: usize,
    pub width: usize,
    pub first_row: usize,
    pub local_rows: usize,
    pub total_rows: usize,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct GenerateParams {
    pub out: u64,
    pub count: usize,
    pub first: usize,
    pub shape: [usize; MAX_DIMS],
    pub strides: [usize; MAX_DIMS],
    pub seed: u64,
    pub integer_low: i64,
    pub span: u64,
    pub low: f32,
    pub scale: f32,
    pub dims: usize,
    pub dtype: i32,
    pub pattern: i32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Matrices {
    pub address: u64,
    pub batch_stride: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct MatmulParams {
    pub lhs: Matrices,
    pub rhs: Matrices,
    pub out: u64,
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct AdamWItem {
    pub value: u64,
    pub gradient: u64,
    pub mean: u64,
    pub square: u64,
    pub step: u64,
    pub len: usize,
    pub first_chunk: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct AdamWParams {
    pub items: [AdamWItem; ADAMW_ITEMS],
    pub corrections: u64,
    pub count: usize,
    pub chunks: usize,
    pub lr: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub eps: f64,
    pub weight_decay: f64,
}

const _: () = assert!(size_of::<AdamWParams>() <= 4096, "the limit on a kernel's parameters");
