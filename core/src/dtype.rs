//! Element types, and PyTorch's rules for mixing them.

use std::fmt;

use half::bf16;

/// The type of a tensor's elements. The order is that of promotion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum DType {
    /// One byte, 0 or 1.
    Bool,
    /// A 64-bit integer. Arithmetic wraps.
    I64,
    /// bfloat16. Kernels compute in `f32` and round the result.
    BF16,
    /// float32.
    F32,
}

impl DType {
    /// The size of one element.
    pub(crate) const fn size_bytes(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::I64 => 8,
            Self::BF16 => 2,
            Self::F32 => 4,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::BF16 | Self::F32)
    }

    /// Bool, integer or floating point, in rising order.
    pub(crate) const fn category(self) -> u8 {
        match self {
            Self::Bool => 0,
            Self::I64 => 1,
            Self::BF16 | Self::F32 => 2,
        }
    }

    /// The result type of an op that only has a floating-point meaning.
    pub(crate) const fn or_float(self) -> Self {
        if self.is_float() { self } else { Self::F32 }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bool => "bool",
            Self::I64 => "int64",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
        })
    }
}

/// A number given as an operand in place of a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    /// `true` or `false`.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// A floating-point number.
    Float(f64),
}

impl Scalar {
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Bool(_) => DType::Bool,
            Self::Int(_) => DType::I64,
            Self::Float(_) => DType::F32,
        }
    }

    pub(crate) fn to_f32(self) -> f32 {
        match self {
            Self::Bool(value) => value.into(),
            Self::Int(value) => value as f32,
            Self::Float(value) => value as f32,
        }
    }

    pub(crate) fn to_i64(self) -> i64 {
        match self {
            Self::Bool(value) => value.into(),
            Self::Int(value) => value,
            Self::Float(value) => value as i64,
        }
    }

    pub(crate) fn negated(self) -> Self {
        match self {
            Self::Float(value) => Self::Float(-value),
            integer => Self::Int(integer.to_i64().wrapping_neg()),
        }
    }

    /// The nearest value that a tensor of `dtype` can hold.
    pub(crate) fn rounded_to(self, dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Bool(self.to_f32() != 0.0),
            DType::I64 => Self::Int(self.to_i64()),
            DType::BF16 => Self::Float(bf16::from_f32(self.to_f32()).into()),
            DType::F32 => Self::Float(self.to_f32().into()),
        }
    }
}

macro_rules! scalar_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Scalar {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
scalar_from!(bool => Bool, i32 => Int, i64 => Int, f32 => Float, f64 => Float);

mod sealed {
    pub trait Sealed: bytemuck::NoUninit {
        /// Decodes one element from its native-endian bytes.
        fn from_bytes(bytes: &[u8]) -> Self;
    }
}

/// A Rust type that tensors hold: `f32`, [`bf16`], `i64` or `bool`.
pub trait Element: sealed::Sealed {
    /// The dtype of a tensor of such elements.
    const DTYPE: DType;
}

macro_rules! element {
    ($($type:ty => $dtype:ident, $decode:expr;)*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
        impl sealed::Sealed for $type {
            #[inline]
            fn from_bytes(bytes: &[u8]) -> Self {
                $decode(bytes)
            }
        }
    )*};
}
element! {
    f32 => F32, bytemuck::pod_read_unaligned;
    bf16 => BF16, bytemuck::pod_read_unaligned;
    i64 => I64, bytemuck::pod_read_unaligned;
    bool => Bool, |bytes: &[u8]| bytes[0] != 0;
}
