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
stored!(bf16: widen, |x| widen(x) as i64, narrow, |x| narrow(x as f32));

// `half`'s own two conversions branch, which keeps loops from being vectorized well.
#[inline(always)]
fn widen(x: bf16) -> f32 {
    f32::from_bits(u32::from(x.to_bits()) << 16)
}

#[inline(always)]
fn narrow(x: f32) -> bf16 {
    let bits = x.to_bits();
    let nearest_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    bf16::from_bits((if x.is_nan() { bits | 0x40_0000 } else { nearest_even } >> 16) as u16)
}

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
