//! The device against the CPU's, at sizes that random programs do not reach.

mod checker;
mod fused;
mod kernels;
mod training;

use std::rc::Rc;

use super::{Backend, Cuda};
use crate::device::cpu::Cpu;
use crate::device::kernel::Pattern;
use crate::device::{Array, Pool};
use crate::fault::Faults;
use crate::{DType, Limits, Result};

const GPU: Backend = Backend::Gpu { ordinal: 0 };

/// Runs each function on the emulation, and on a GPU when asked to.
macro_rules! on_each_backend {
    ($($test:ident),* $(,)?) => {
        mod emulated {
            $(#[test]
            fn $test() {
                super::$test(super::Backend::Emulation);
            })*
        }
        mod on_gpu {
            $(#[test]
            #[ignore = "needs a GPU; ci/gpu runs it"]
            fn $test() {
                super::$test($crate::device::cuda::tests::GPU);
            })*
        }
    };
}
use on_each_backend;

fn open(backend: Backend) -> Cuda {
    Cuda::open(backend, false, Faults::default()).unwrap()
}

fn pool(device: impl crate::device::Device + 'static) -> Rc<Pool> {
    Pool::new(Rc::new(device), Limits::default(), Faults::default())
}

fn generated(pool: &Rc<Pool>, shape: &[usize], dtype: DType, pattern: Pattern) -> Result<Array> {
    let array = Array::empty(pool, shape, dtype)?;
    array.generate(pattern, shape, &vec![0; shape.len()])?;
    Ok(array)
}

/// Seeded values that both devices make alike: floats within ±2, small integers, or bits.
fn random(pool: &Rc<Pool>, shape: &[usize], dtype: DType, seed: u64) -> Result<Array> {
    let pattern = match dtype {
        DType::Bool => Pattern::Integer { seed, low: 0, span: 2 },
        DType::I64 => Pattern::Integer { seed, low: -9, span: 19 },
        DType::BF16 | DType::F32 => Pattern::Uniform { seed, low: -2.0, high: 2.0 },
    };
    generated(pool, shape, dtype, pattern)
}

fn floats(bytes: &[u8], dtype: DType) -> Vec<f32> {
    let decode = |bytes: &[u8]| match dtype {
        DType::BF16 => bytemuck::pod_read_unaligned::<half::bf16>(bytes).to_f32(),
        _ => bytemuck::pod_read_unaligned(bytes),
    };
    bytes.chunks(dtype.size_bytes()).map(decode).collect()
}

/// The CPU and the device under test.
struct Pair([Rc<Pool>; 2]);

impl Pair {
    fn new(backend: Backend) -> Self {
        Self([pool(Cpu::new(Faults::default())), pool(open(backend))])
    }

    /// Requires equal integers, and floats within `tolerance * (1 + |expected|)`. Unless that is 0,
    /// a bfloat16 may round the other way.
    fn agree(&self, case: &str, tolerance: f32, compute: impl Fn(&Rc<Pool>) -> Result<Array>) {
        self.agree_on_all(case, tolerance, |pool| Ok(vec![compute(pool)?]));
    }

    fn agree_on_all(
        &self,
        case: &str,
        tolerance: f32,
        compute: impl Fn(&Rc<Pool>) -> Result<Vec<Array>>,
    ) {
        let [expected, actual] = self.0.each_ref().map(|pool| {
            let read = |array: &Array| Ok((array.dtype(), array.download()?));
            let results =
                compute(pool).and_then(|all| all.iter().map(read).collect::<Result<Vec<_>>>());
            results.unwrap_or_else(|error| panic!("{case}: {error}"))
        });
        for (at, ((dtype, expected), (_, actual))) in expected.into_iter().zip(actual).enumerate() {
            Self::compare(&format!("{case}, result {at}"), tolerance, dtype, [actual, expected]);
        }
    }

    fn compare(case: &str, tolerance: f32, dtype: DType, [actual, expected]: [Vec<u8>; 2]) {
        assert_eq!(actual.len(), expected.len(), "{case}");
        if !dtype.is_float() {
            let difference = actual.iter().zip(&expected).position(|(a, b)| a != b);
            return assert_eq!(difference, None, "{case}: the first byte that differs");
        }
        let rounding = if dtype == DType::BF16 && tolerance > 0.0 { 1.0 / 128.0 } else { 0.0 };
        let pairs = floats(&actual, dtype).into_iter().zip(floats(&expected, dtype));
        for (at, (actual, expected)) in pairs.enumerate() {
            let bound = tolerance * (1.0 + expected.abs()) + rounding * expected.abs();
            let is_same = actual == expected || (actual.is_nan() && expected.is_nan());
            let is_close = expected.is_finite() && (actual - expected).abs() <= bound;
            assert!(is_same || is_close, "{case}: element {at} is {actual}, not {expected}");
        }
    }
}
