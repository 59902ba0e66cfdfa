//! Conversions between the four stored types and the two that kernels compute in.

use half::bf16;

/// An element in memory. `u8` stands for `bool`, since a fresh buffer may hold any byte.
pub(super) trait Stored: Copy {
    fn to_f32(self) -> f32;
    fn to_i64(self) -> i64;
    fn from_f32(value: f32) -> Self;
    fn from_i64(value: i64) -> Self;
}

macro_rules! stored {
    ($type:ty: $to_f32:expr, $to_i64:expr, $from_f32:expr, $from_i64:expr) => {
        impl Stored for $type {
            #[inline(always)]
            fn to_f32(self) -> f32 {
                $to_f32(self)
            }
            #[inline(always)]
            fn to_i64(self) -> i64 {
                $to_i64(self)
            }
            #[inline(always)]
            fn from_f32(value: f32) -> Self {
                $from_f32(value)
            }
            #[inline(always)]
            fn from_i64(value: i64) -> Self {
                $from_i64(value)
            }
        }
    };
}
stored!(f32: |x| x, |x| x as i64, |x| x, |x| x as f32);
stored!(i64: |x| x as f32, |x| x, |x| x as i64, |x| x);
stored!(u8: f32::from, i64::from, |x| u8::from(x != 0.0), |x| u8::from(x != 0));
stored!(bf16: bf16::to_f32, |x| bf16::to_f32(x) as i64, bf16::from_f32, |x| bf16::from_f32(x as f32));

/// Evaluates `$body` with `$T` as the stored type of `$dtype`.
macro_rules! with_stored {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F32 => {
                type $T = f32;
                $body
            }
            $crate::DType::BF16 => {
                type $T = half::bf16;
                $body
            }
            $crate::DType::I64 => {
                type $T = i64;
                $body
            }
            $crate::DType::Bool => {
                type $T = u8;
                $body
            }
        }
    };
}
pub(super) use with_stored;
