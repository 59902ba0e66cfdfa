//! The pointwise kernel, which loads a block of each input into the type computed in, applies the
//! op to plain slices and stores the block, so no code is compiled for each pair of op and dtype.

use std::mem::MaybeUninit;

use pulp::Simd;

use super::elements::{Stored, with_stored};
use super::{math, pointer};
use crate::device::MAX_DIMS;
use crate::device::kernel::{Map, MapOp, Source, View};
use crate::fault::{Fault, Faults};
use crate::{DType, Scalar};

/// Four blocks of `f32` fit a page of the stack.
const BLOCK: usize = 192;

trait Computed: Copy {
    const DTYPE: DType;
    fn load(stored: impl Stored) -> Self;
    fn store<T: Stored>(self) -> T;
    fn from_number(number: Scalar) -> Self;
    fn apply<S: Simd>(
        op: MapOp,
        out: &mut [MaybeUninit<Self>],
        inputs: [&[Self]; 3],
        faults: Faults,
    );
}

/// Writes `$value` to each element of `$out`, with the names bound to the elements of the inputs.
macro_rules! each {
    ($out:ident, $a:ident => $value:expr) => {
        for (out, &$a) in $out.iter_mut().zip($a) {
            out.write($value);
        }
    };
    ($out:ident, $a:ident, $b:ident => $value:expr) => {
        for ((out, &$a), &$b) in $out.iter_mut().zip($a).zip($b) {
            out.write($value);
        }
    };
    ($out:ident, $a:ident, $b:ident, $c:ident => $value:expr) => {
        for (((out, &$a), &$b), &$c) in $out.iter_mut().zip($a).zip($b).zip($c) {
            out.write($value);
        }
    };
}

impl Computed for f32 {
    const DTYPE: DType = DType::F32;

    #[inline(always)]
    fn load(stored: impl Stored) -> Self {
        stored.to_f32()
    }

    #[inline(always)]
    fn store<T: Stored>(self) -> T {
        T::from_f32(self)
    }

    fn from_number(number: Scalar) -> Self {
        number.to_f32()
    }

    #[inline(always)]
    fn apply<S: Simd>(
        op: MapOp,
        out: &mut [MaybeUninit<Self>],
        [a, b, c]: [&[Self]; 3],
        faults: Faults,
    ) {
        match op {
            MapOp::Copy => each!(out, a => a),
            MapOp::Neg => each!(out, a => -a),
            MapOp::Abs => each!(out, a => a.abs()),
            MapOp::Sign => each!(out, a => f32::from(a > 0.0) - f32::from(a < 0.0)),
            MapOp::Relu => each!(out, a => math::maximum(a, 0.0)),
            MapOp::AddScaled => each!(out, a, b, c => a + b * c),
            MapOp::Mul => each!(out, a, b => a * b),
            MapOp::Pow => each!(out, a, b => a.powf(b)),
            MapOp::Maximum => each!(out, a, b => math::maximum(a, b)),
            MapOp::Minimum => each!(out, a, b => math::minimum(a, b)),
            MapOp::Greater => each!(out, a, b => f32::from(a > b)),
            MapOp::Equal => each!(out, a, b => f32::from(a == b)),
            MapOp::Select => each!(out, a, b, c => if a != 0.0 { b } else { c }),
            MapOp::Div => each!(out, a, b => a / b),
            MapOp::Exp => each!(out, a => math::exp::<S>(a)),
            MapOp::Log => each!(out, a => a.ln()),
            MapOp::Sqrt => each!(out, a => a.sqrt()),
            MapOp::Tanh if faults.has(Fault::KernelError) => each!(out, a => a.tanh() * 1.001),
            MapOp::Tanh => each!(out, a => a.tanh()),
            MapOp::Sigmoid => each!(out, a => math::sigmoid::<S>(a)),
            MapOp::Silu => each!(out, a, b => math::silu::<S>(a + b)),
            MapOp::Gelu => each!(out, a, b => math::gelu::<S>(a + b)),
            MapOp::GeluTanh => each!(out, a, b => math::gelu_tanh::<S>(a + b)),
            MapOp::SiluSlope => each!(out, a, b, c => c * math::silu_slope::<S>(a + b)),
            MapOp::GeluSlope => each!(out, a, b, c => c * math::gelu_slope::<S>(a + b)),
            MapOp::GeluTanhSlope => each!(out, a, b, c => c * math::gelu_tanh_slope::<S>(a + b)),
        }
    }
}

impl Computed for i64 {
    const DTYPE: DType = DType::I64;

    #[inline(always)]
    fn load(stored: impl Stored) -> Self {
        stored.to_i64()
    }

    #[inline(always)]
    fn store<T: Stored>(self) -> T {
        T::from_i64(self)
    }

    fn from_number(number: Scalar) -> Self {
        number.to_i64()
    }

    #[inline(always)]
    fn apply<S: Simd>(
        op: MapOp,
        out: &mut [MaybeUninit<Self>],
        [a, b, c]: [&[Self]; 3],
        _: Faults,
    ) {
        match op {
            MapOp::Copy => each!(out, a => a),
            MapOp::Neg => each!(out, a => a.wrapping_neg()),
            MapOp::Abs => each!(out, a => a.wrapping_abs()),
            MapOp::Sign => each!(out, a => a.signum()),
            MapOp::Relu => each!(out, a => a.max(0)),
            MapOp::AddScaled => each!(out, a, b, c => a.wrapping_add(b.wrapping_mul(c))),
            MapOp::Mul => each!(out, a, b => a.wrapping_mul(b)),
            MapOp::Pow => each!(out, a, b => math::integer_power(a, b)),
            MapOp::Maximum => each!(out, a, b => a.max(b)),
            MapOp::Minimum => each!(out, a, b => a.min(b)),
            MapOp::Greater => each!(out, a, b => i64::from(a > b)),
            MapOp::Equal => each!(out, a, b => i64::from(a == b)),
            MapOp::Select => each!(out, a, b, c => if a != 0 { b } else { c }),
            _ => unreachable!("{op:?} has no integer meaning"),
        }
    }
}

/// A run of elements of a view, along the last dimension.
struct Run {
    first: *mut u8,
    dtype: DType,
    stride: isize,
}

impl Run {
    #[inline(always)]
    fn at(view: &View, index: &[usize]) -> Self {
        let offset: isize = index.iter().zip(&view.strides).map(|(&i, by)| i as isize * by).sum();
        let bytes = offset * view.dtype.size_bytes() as isize;
        let first = pointer::<u8>(view.address).wrapping_offset(bytes);
        Self { first, dtype: view.dtype, stride: view.strides[index.len() - 1] }
    }

    #[inline(always)]
    fn is_slice_of<C: Computed>(&self) -> bool {
        self.dtype == C::DTYPE && self.stride == 1
    }

    /// # Safety
    /// The run has `block.len()` elements.
    #[inline(always)]
    unsafe fn load<C: Computed>(&self, block: &mut [MaybeUninit<C>]) {
        with_stored!(self.dtype, T => {
            // SAFETY: the caller upholds this function's safety contract.
            let read = |offset: isize| C::load(unsafe { self.first.cast::<T>().offset(offset).read() });
            match self.stride {
                0 => block.fill(MaybeUninit::new(read(0))),
                1 => (0..block.len()).for_each(|at| _ = block[at].write(read(at as isize))),
                by => (0..block.len()).for_each(|at| _ = block[at].write(read(at as isize * by))),
            }
        });
    }

    /// # Safety
    /// The run has `block.len()` elements, which nothing borrows.
    #[inline(always)]
    unsafe fn store<C: Computed>(&self, block: &[C]) {
        with_stored!(self.dtype, T => {
            // SAFETY: the caller upholds this function's safety contract.
            let write = |at, value: C| unsafe { self.first.cast::<T>().offset(at).write(value.store()) };
            match self.stride {
                1 => block.iter().zip(0..).for_each(|(&value, at)| write(at, value)),
                by => block.iter().zip(0..).for_each(|(&value, at)| write(at * by, value)),
            }
        });
    }
}

/// Moves `index` on by `step` along the last dimension, or to the next line. Returns `false` after the last.
#[inline(always)]
fn advance(index: &mut [usize], shape: &[usize], mut step: usize) -> bool {
    for (position, &size) in index.iter_mut().zip(shape).rev() {
        *position += std::mem::replace(&mut step, 1);
        if *position < size {
            return true;
        }
        *position = 0;
    }
    false
}

/// # Safety
/// As for [`Device::launch`](crate::device::Device::launch).
#[inline(always)]
unsafe fn run_as<C: Computed, S: Simd>(map: &Map<'_>, faults: Faults) {
    let mut blocks = [[MaybeUninit::<C>::uninit(); BLOCK]; 3];
    let mut result = [MaybeUninit::<C>::uninit(); BLOCK];
    let last = map.shape.len() - 1;
    let index = &mut [0; MAX_DIMS][..=last];
    for (source, block) in map.inputs.iter().zip(&mut blocks) {
        if let Source::Number(number) = source {
            block[..BLOCK.min(map.shape[last])].fill(MaybeUninit::new(C::from_number(*number)));
        }
    }
    loop {
        let len = BLOCK.min(map.shape[last] - index[last]);
        let out = Run::at(&map.out, index);
        let mut inputs: [&[C]; 3] = [&[]; 3];
        // SAFETY: every run has `len` elements from `index`. An input that is also the output is
        // copied to its block, so the output is never borrowed twice. Blocks are read only as far
        // as they were written.
        unsafe {
            for ((source, block), input) in map.inputs.iter().zip(&mut blocks).zip(&mut inputs) {
                if let Source::View(view) = source {
                    let run = Run::at(view, index);
                    if run.is_slice_of::<C>() && run.first != out.first {
                        *input = std::slice::from_raw_parts(run.first.cast(), len);
                        continue;
                    }
                    run.load(&mut block[..len]);
                }
                *input = block[..len].assume_init_ref();
            }
            let is_direct = out.is_slice_of::<C>();
            let to = if is_direct { out.first.cast() } else { result.as_mut_ptr() };
            C::apply::<S>(map.op, std::slice::from_raw_parts_mut(to, len), inputs, faults);
            if !is_direct {
                out.store(result[..len].assume_init_ref());
            }
        }
        if !advance(index, map.shape, BLOCK) {
            return;
        }
    }
}

/// Copies whole lines of consecutive elements.
///
/// # Safety
/// As for [`Device::launch`](crate::device::Device::launch), and both views are of one dtype with a
/// last stride of 1.
unsafe fn copy_lines(shape: &[usize], from: &View, to: &View) {
    if let [len] = shape {
        let bytes = len * to.dtype.size_bytes();
        // SAFETY: the only line has `len` elements.
        return unsafe { pointer::<u8>(to.address).copy_from(pointer(from.address), bytes) };
    }
    let (index, len) = (&mut [0; MAX_DIMS][..shape.len()], shape[shape.len() - 1]);
    loop {
        let (from, to) = (Run::at(from, index), Run::at(to, index));
        // SAFETY: each line has `len` elements from `index`.
        unsafe { to.first.copy_from(from.first, len * to.dtype.size_bytes()) };
        if !advance(index, shape, len) {
            return;
        }
    }
}

/// The floating-point kernel as a `WithSimd` type. A closure would be too large to be inlined, and
/// so would not get the wider instructions. Whoever constructs this type must uphold the safety
/// contract of [`Device::launch`](crate::device::Device::launch).
struct Floats<'a>(&'a Map<'a>, Faults);

impl pulp::WithSimd for Floats<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        // SAFETY: whoever constructed `self` upholds the contract of `Device::launch`.
        unsafe { run_as::<f32, S>(self.0, self.1) }
    }
}

/// # Safety
/// As for [`Device::launch`](crate::device::Device::launch).
#[inline(always)]
pub(super) unsafe fn run(arch: pulp::Arch, map: &Map<'_>, faults: Faults) {
    let line = |view: &View| (view.dtype, view.strides[map.shape.len() - 1]);
    match (map.op, map.inputs) {
        (MapOp::Copy, [Source::View(from)])
            if [from, &map.out].map(line) == [(from.dtype, 1); 2] =>
        {
            // SAFETY: the caller upholds the safety contract, and the guard.
            unsafe { copy_lines(map.shape, from, &map.out) }
        }
        _ if map.is_float() => arch.dispatch(Floats(map, faults)),
        // SAFETY: the caller upholds this function's safety contract.
        _ => unsafe { run_integers(map, faults) },
    }
}

/// # Safety
/// As for [`Device::launch`](crate::device::Device::launch).
#[inline(never)]
unsafe fn run_integers(map: &Map<'_>, faults: Faults) {
    // SAFETY: the caller upholds this function's safety contract.
    unsafe { run_as::<i64, pulp::Scalar>(map, faults) }
}
