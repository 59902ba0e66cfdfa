//! Canaries: each breaks one rule that the emulation claims to enforce.

use super::{Backend, Cuda, open};
use crate::device::cuda::driver::{Gemm, GemmMatrices};
use crate::device::kernel::{Kernel, Map, MapOp, Source, View};
use crate::device::{Address, Device, Stream};
use crate::{DType, Error, Result};

const LEN: usize = 16;
const BYTES: usize = LEN * size_of::<f32>();

fn assert_breaks(rule: &str, result: Result<()>) {
    assert!(matches!(&result, Err(Error::Device(reason)) if reason.contains(rule)), "{result:?}");
}

fn copy(cuda: &Cuda, stream: Stream, from: Address, to: Address) -> Result<()> {
    let (out, inputs) = (View::flat(to, DType::F32), [Source::View(View::flat(from, DType::F32))]);
    let map = Map { op: MapOp::Copy, shape: &[LEN], out, inputs: &inputs };
    // SAFETY: the emulation refuses any access outside an allocation.
    unsafe { cuda.launch(stream, &Kernel::Map(map)) }
}

/// Copies a buffer on a side stream and then frees it, with or without the waits that this needs.
fn copy_aside(waits_until_ready: bool, waits_until_done: bool) -> Result<()> {
    let cuda = open(Backend::Emulation);
    let (from, to) = (cuda.allocate(BYTES)?, cuda.allocate(BYTES)?);
    cuda.wait(Stream::Gather, &cuda.record(Stream::Compute)?)?;
    // SAFETY: the buffer has this size.
    unsafe { cuda.upload(from, &[0; BYTES])? };
    if waits_until_ready {
        cuda.wait(Stream::Gather, &cuda.record(Stream::Compute)?)?;
    }
    copy(&cuda, Stream::Gather, from, to)?;
    if waits_until_done {
        cuda.wait(Stream::Compute, &cuda.record(Stream::Gather)?)?;
    }
    // SAFETY: both are live and not used again.
    unsafe { [from, to].into_iter().for_each(|buffer| cuda.free(buffer, BYTES)) };
    cuda.record(Stream::Compute).map(drop)
}

#[test]
fn a_missing_wait_is_reported() {
    assert_eq!(copy_aside(true, true), Ok(()));
    assert_breaks("use before ready", copy_aside(false, true));
    assert_breaks("reuse before done", copy_aside(true, false));
}

#[test]
fn a_stray_access_is_reported() {
    for (offset, rule) in [(4, "out of bounds"), (2, "not aligned")] {
        let cuda = open(Backend::Emulation);
        let [from, to] = [(); 2].map(|()| cuda.allocate(BYTES).unwrap());
        assert_breaks(rule, copy(&cuda, Stream::Compute, from, to.offset(offset)));
    }
}

#[test]
fn overwriting_a_staged_upload_is_reported() {
    let cuda = open(Backend::Emulation);
    let to = cuda.allocate(BYTES).unwrap();
    // SAFETY: the emulation checks both ranges.
    let upload = || unsafe { cuda.driver.upload(to, 1024, &[0; BYTES]) };
    upload().unwrap();
    cuda.driver.synchronize(&cuda.record(Stream::Compute).unwrap()).unwrap();
    upload().unwrap();
    assert_breaks("staging", upload());
}

#[test]
fn arguments_that_cublas_refuses_are_reported() {
    let multiply = |change: fn(&mut Gemm)| {
        let cuda = open(Backend::Emulation);
        let [a, b, c] = [2, 4, 2].map(|leading| {
            let address = cuda.allocate(BYTES).unwrap();
            GemmMatrices { address, transposed: false, leading, batch_stride: 0 }
        });
        let (dtype, allow_tf32) = (DType::F32, false);
        let mut gemm = Gemm {
            dtype,
            out_dtype: dtype,
            accumulates: false,
            allow_tf32,
            m: 2,
            n: 3,
            k: 4,
            batch: 1,
            a,
            b,
            c,
        };
        change(&mut gemm);
        // SAFETY: the emulation checks the matrices.
        unsafe { cuda.driver.gemm(&gemm) }
    };
    assert_eq!(multiply(|_| ()), Ok(()));
    assert_breaks("leading dimension", multiply(|gemm| gemm.a.transposed = true));
    assert_breaks("out of bounds", multiply(|gemm| gemm.b.leading = 7));
    assert_breaks("batch overlap", multiply(|gemm| gemm.batch = 2));
    assert_breaks("overlaps an input", multiply(|gemm| gemm.c.address = gemm.a.address));
}
