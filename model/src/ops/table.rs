//! One entry for each op: its parameters, then its shape inference, its value, and which tensors its result keeps.

use super::Keeps::{Everything, Nothing, Operands, View};
use super::Rule::{Function, Statement};
use super::infer;
use super::{Absent, Family, Kind, OpSpec, Param};
use crate::DType;
use crate::meaning::{convert, neural, number, pointwise, rearrange, reduce};

const fn required(name: &'static str, kind: Kind) -> Param {
    Param::new(name, kind)
}

const fn optional(name: &'static str, kind: Kind) -> Param {
    Param::optional(name, kind)
}

const fn tensor(name: &'static str) -> Param {
    required(name, Kind::Tensor)
}

const fn positions(name: &'static str) -> Param {
    required(name, Kind::Positions).or(Absent::Empty).by_keyword()
}

const INPUT: Param = tensor("input");
const LEFT: Param = required("input", Kind::Operand);
const OTHER: Param = required("other", Kind::Operand);
const ALPHA: Param = required("alpha", Kind::Number).or_int(1).by_keyword();
const MIN: Param = optional("min", Kind::Number);
const MAX: Param = optional("max", Kind::Number);
const SIZE: Param = required("size", Kind::Shape);
const DTYPE: Param = optional("dtype", Kind::DType).by_keyword();
const FLOAT32: Param = DTYPE.or(Absent::DType(DType::Float32));
const AT: Param = optional("at", Kind::Placements).by_keyword();
const REQUIRES_GRAD: Param = Param::flag("requires_grad", false).by_keyword();
const SEED: Param = optional("seed", Kind::Seed).by_keyword();
const VARIES: Param = Param::flag("varies", true).by_keyword();
const DIAGONAL: Param = required("diagonal", Kind::Int).or_int(0);
const EXPONENT: Param = required("exponent", Kind::Operand);
const MASKED: [Param; 2] = [tensor("mask"), required("value", Kind::Operand)];
const PART: Param = required("part", Kind::Int).by_keyword();
const CORRECTION: Param = required("correction", Kind::Number).or_int(1).by_keyword();
const NORMALIZED_SHAPE: Param = required("normalized_shape", Kind::Shape);
const OPERATORS: &[&str] = &["+", "-", "*", "/", "<", "<=", ">", ">=", "==", "!=", "abs"];
const DIM: Param = required("dim", Kind::Dim);
const ANY_DIM: Param = optional("dim", Kind::Dim);
const ANY_DIMS: Param = optional("dim", Kind::Dims);
const KEEPDIM: Param = Param::flag("keepdim", false);
const TENSORS: Param = required("tensors", Kind::Tensors);
const WEIGHT: Param = optional("weight", Kind::Tensor);
const BIAS: Param = optional("bias", Kind::Tensor);
const REDUCTION: Param = required("reduction", Kind::Choice(&["mean", "sum", "none"]))
    .or(Absent::Str("mean"))
    .by_keyword();
const NET: Param = required("net", Kind::Net);
const OPTIMIZER: Param = required("optimizer", Kind::Optimizer);
const LR: Param = Param::float("lr", 1e-3);
const SLOT: Param = required("slot", Kind::Int).or_int(0);
const VIA: Param = required("via", Kind::Choice(&["get_state_dict", "state_dict"]))
    .or(Absent::Str("get_state_dict"))
    .by_keyword();
pub(crate) const APPROXIMATE: Param =
    required("approximate", Kind::Choice(&["none", "tanh"])).or(Absent::Str("none"));

macro_rules! ops {
    ($($family:ident { $(#[doc = $doc:literal] $op:ident $name:literal [$($param:expr),*] => $rule:expr;)* })*) => {
        /// An op. [`spec`](Self::spec) gives its entry in the table.
        ///
        /// Targets should match on it exhaustively, so that a new op cannot be forgotten.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        pub enum Op {
            $($(#[doc = $doc] $op,)*)*
        }

        static TABLE: &[OpSpec] = &[$($(OpSpec {
            name: $name,
            doc: $doc.trim_ascii(),
            family: Family::$family,
            params: &[$($param),*],
            rule: $rule,
        },)*)*];

        impl Op {
            /// Every op, by family.
            pub const ALL: &[Self] = &[$($(Self::$op,)*)*];

            /// The op's entry in the table.
            pub fn spec(self) -> &'static OpSpec {
                &TABLE[self as usize]
            }

            /// The op with this name.
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($($name => Some(Self::$op),)*)*
                    _ => None,
                }
            }
        }
    };
}

ops! {
    Create {
        /// A tensor of the given numbers.
        Tensor "tensor" [required("data", Kind::Literal), DTYPE, AT, REQUIRES_GRAD]
            => Function(infer::create::tensor, convert::created, Nothing);
        /// Random numbers, close to the standard normal distribution.
        Randn "randn" [SIZE.spread(), FLOAT32, AT, REQUIRES_GRAD, SEED, VARIES]
            => Function(infer::create::randn, convert::created, Nothing);
        /// `mean + std * randn(size)`. `outlier` is added to the last element of each row.
        Normal "normal" [required("mean", Kind::Number), required("std", Kind::Number), SIZE,
            Param::float("outlier", 0.0).by_keyword(), FLOAT32, AT, REQUIRES_GRAD, SEED, VARIES]
            => Function(infer::create::normal, convert::created, Nothing);
        /// Random numbers between 0 and 1.
        Rand "rand" [SIZE.spread(), FLOAT32, AT, REQUIRES_GRAD, SEED, VARIES]
            => Function(infer::create::randn, convert::created, Nothing);
        /// Random integers from `low` up to but not including `high`.
        Randint "randint" [
            required("low", Kind::Int).or_int(0), required("high", Kind::Int), SIZE,
            DTYPE.or(Absent::DType(DType::Int64)), AT, REQUIRES_GRAD, SEED, VARIES
        ] => Function(infer::create::randint, convert::created, Nothing);
        /// A tensor filled with one number.
        Full "full" [SIZE, required("fill_value", Kind::Number), DTYPE, AT, REQUIRES_GRAD]
            => Function(infer::create::full, convert::created, Nothing);
        /// A plain, non-distributed 0-d tensor, as an operand of a pointwise or in-place op.
        ScalarTensor "scalar_tensor" [required("s", Kind::Number), FLOAT32]
            => Function(infer::create::scalar, convert::created, Nothing);
    }
    Convert {
        /// A copy.
        Clone "clone" [INPUT] => Function(infer::create::same, convert::same, Nothing);
        /// The same values, detached from the autograd graph. `requires_grad` makes them a new leaf.
        Detach "detach" [INPUT, REQUIRES_GRAD] => Function(infer::create::detach, convert::same, View);
        /// A cast. To int64 it truncates toward zero.
        To "to" [INPUT, required("dtype", Kind::DType)]
            => Function(infer::create::to, convert::to, View);
        /// The same values under other placements.
        Redistribute "redistribute" [INPUT, optional("at", Kind::Placements)]
            => Function(infer::create::redistribute, convert::redistribute, View);
        /// The same values, replicated.
        FullTensor "full_tensor" [INPUT]
            => Function(infer::create::same, convert::gathered, View);
        /// The same values, with the strides that any `view` takes.
        Contiguous "contiguous" [INPUT]
            => Function(infer::create::same, convert::same, View);
        /// Zeros of the input's shape.
        ZerosLike "zeros_like" [INPUT, DTYPE, REQUIRES_GRAD]
            => Function(infer::create::like, convert::filled, Nothing);
        /// Ones of the input's shape.
        OnesLike "ones_like" [INPUT, DTYPE, REQUIRES_GRAD]
            => Function(infer::create::like, convert::filled, Nothing);
        /// One number in the input's shape.
        FullLike "full_like" [INPUT, required("fill_value", Kind::Number), DTYPE, REQUIRES_GRAD]
            => Function(infer::create::like, convert::filled, Nothing);
        /// Each rank's local tensor, as a handle that only `from_local` takes.
        ToLocal "to_local" [INPUT] => Function(infer::create::same, convert::same, View);
        /// The distributed tensor behind a result of `to_local`, with its shape and placements.
        FromLocal "from_local" [required("input", Kind::Local)]
            => Function(infer::create::same, convert::same, View);
    }
    Pointwise {
        /// `-input`
        Neg "neg" [INPUT] => Function(infer::pointwise::signed, pointwise::neg, Nothing);
        /// The absolute value, with gradient 0 at 0.
        Abs "abs" [INPUT] => Function(infer::pointwise::signed, pointwise::abs, Operands);
        /// `max(input, 0)`, with gradient 0 at 0.
        Relu "relu" [INPUT] => Function(infer::pointwise::signed, pointwise::relu, Everything);
        /// `input` times the normal distribution function of `input`.
        Gelu "gelu" [INPUT, APPROXIMATE.by_keyword()]
            => Function(infer::pointwise::float_only, pointwise::gelu, Everything);
        /// `input * sigmoid(input)`
        Silu "silu" [INPUT] => Function(infer::pointwise::float_only, pointwise::silu, Everything);
        /// The hyperbolic tangent.
        Tanh "tanh" [INPUT] => Function(infer::pointwise::to_float, pointwise::tanh, Everything);
        /// `1 / (1 + exp(-input))`
        Sigmoid "sigmoid" [INPUT]
            => Function(infer::pointwise::to_float, pointwise::sigmoid, Everything);
        /// The exponential.
        Exp "exp" [INPUT] => Function(infer::pointwise::to_float, pointwise::exp, Everything);
        /// The natural logarithm.
        Log "log" [INPUT] => Function(infer::pointwise::to_float, pointwise::log, Everything);
        /// The square root.
        Sqrt "sqrt" [INPUT] => Function(infer::pointwise::to_float, pointwise::sqrt, Everything);
        /// `1 / sqrt(input)`
        Rsqrt "rsqrt" [INPUT]
            => Function(infer::pointwise::to_float, pointwise::rsqrt, Everything);
        /// `1 / input`
        Reciprocal "reciprocal" [INPUT]
            => Function(infer::pointwise::to_float, pointwise::reciprocal, Everything);
        /// `log(1 + exp(beta * input)) / beta`, or `input` where `beta * input` is above `threshold`.
        Softplus "softplus" [INPUT, Param::float("beta", 1.0), Param::float("threshold", 20.0)]
            => Function(infer::pointwise::float_only, pointwise::softplus, Everything);
        /// `input` to the power of `exponent`.
        Pow "pow" [LEFT, EXPONENT]
            => Function(infer::pointwise::pow, pointwise::pow, Everything);
        /// `input + alpha * other`
        Add "add" [LEFT, OTHER, ALPHA] => Function(infer::pointwise::add, pointwise::add, Nothing);
        /// `input - alpha * other`
        Sub "sub" [LEFT, OTHER, ALPHA] => Function(infer::pointwise::sub, pointwise::add, Nothing);
        /// `other - input`
        Rsub "rsub" [INPUT, OTHER]
            => Function(infer::pointwise::sub, pointwise::rsub, Nothing);
        /// `input * other`
        Mul "mul" [LEFT, OTHER] => Function(infer::pointwise::promoted, pointwise::mul, Operands);
        /// `input / other`, which is always floating.
        Div "div" [LEFT, OTHER] => Function(infer::pointwise::to_float, pointwise::div, Everything);
        /// The larger operand. A tie halves the gradient.
        Maximum "maximum" [LEFT, OTHER]
            => Function(infer::pointwise::promoted, pointwise::maximum, Everything);
        /// The smaller operand. A tie halves the gradient.
        Minimum "minimum" [LEFT, OTHER]
            => Function(infer::pointwise::promoted, pointwise::minimum, Everything);
        /// `min(max(input, min), max)`. The gradient passes at the bounds.
        Clamp "clamp" [INPUT, MIN, MAX]
            => Function(infer::pointwise::clamp, pointwise::clamp, Everything);
        /// `clamp` from below.
        ClampMin "clamp_min" [INPUT, required("min", Kind::Number)]
            => Function(infer::pointwise::clamp, pointwise::clamp, Everything);
        /// `clamp` from above.
        ClampMax "clamp_max" [INPUT, required("max", Kind::Number)]
            => Function(infer::pointwise::clamp, pointwise::clamp, Everything);
        /// `input`, with a number or a 0-d tensor's value where `mask` holds. The dtype stays.
        MaskedFill "masked_fill" [INPUT, MASKED[0], MASKED[1]]
            => Function(infer::pointwise::masked_fill, pointwise::masked_fill, Operands);
        /// `input` where `condition` holds, and `other` elsewhere.
        Where "where" [required("condition", Kind::Operand), LEFT, OTHER]
            => Function(infer::pointwise::choose, pointwise::choose, Operands);
        /// `input > other`
        Gt "gt" [LEFT, OTHER] => Function(infer::pointwise::compare, pointwise::compare, Nothing);
        /// `input < other`
        Lt "lt" [LEFT, OTHER] => Function(infer::pointwise::compare, pointwise::compare, Nothing);
        /// `input == other`
        Eq "eq" [LEFT, OTHER] => Function(infer::pointwise::compare, pointwise::compare, Nothing);
        /// `input >= other`
        Ge "ge" [LEFT, OTHER]
            => Function(infer::pointwise::compare, pointwise::compare, Nothing);
        /// `input <= other`
        Le "le" [LEFT, OTHER]
            => Function(infer::pointwise::compare, pointwise::compare, Nothing);
        /// `input != other`
        Ne "ne" [LEFT, OTHER]
            => Function(infer::pointwise::compare, pointwise::compare, Nothing);
        /// Whether `input` is zero.
        LogicalNot "logical_not" [INPUT]
            => Function(infer::pointwise::compare, pointwise::not, Nothing);
        /// Whether neither operand is zero.
        LogicalAnd "logical_and" [INPUT, tensor("other")]
            => Function(infer::pointwise::compare, pointwise::and, Nothing);
        /// Whether some operand is not zero.
        LogicalOr "logical_or" [INPUT, tensor("other")]
            => Function(infer::pointwise::compare, pointwise::or, Nothing);
        /// `~input`, on bool.
        BitwiseNot "bitwise_not" [INPUT]
            => Function(infer::pointwise::bitwise, pointwise::not, Nothing);
        /// `input & other`, on bool.
        BitwiseAnd "bitwise_and" [INPUT, OTHER]
            => Function(infer::pointwise::bitwise, pointwise::and, Nothing);
        /// Python's operator for *or*, on bool.
        BitwiseOr "bitwise_or" [INPUT, OTHER]
            => Function(infer::pointwise::bitwise, pointwise::or, Nothing);
    }
    InPlace {
        /// `add` in place.
        AddInPlace "add_" [INPUT, OTHER, ALPHA]
            => Function(infer::pointwise::add, pointwise::add, Nothing);
        /// `mul` in place.
        MulInPlace "mul_" [INPUT, OTHER]
            => Function(infer::pointwise::promoted, pointwise::mul, Everything);
        /// `clamp` in place.
        ClampInPlace "clamp_" [INPUT, MIN, MAX]
            => Function(infer::pointwise::clamp, pointwise::clamp, Everything);
        /// `sub` in place.
        SubInPlace "sub_" [INPUT, OTHER, ALPHA]
            => Function(infer::pointwise::sub, pointwise::add, Nothing);
        /// `div` in place.
        DivInPlace "div_" [INPUT, OTHER]
            => Function(infer::pointwise::to_float, pointwise::div, Everything);
        /// `pow` in place.
        PowInPlace "pow_" [INPUT, EXPONENT]
            => Function(infer::pointwise::pow, pointwise::pow, Everything);
        /// `neg` in place.
        NegInPlace "neg_" [INPUT]
            => Function(infer::pointwise::signed, pointwise::neg, Nothing);
        /// `abs` in place.
        AbsInPlace "abs_" [INPUT]
            => Function(infer::pointwise::signed, pointwise::abs, Everything);
        /// `relu` in place.
        ReluInPlace "relu_" [INPUT]
            => Function(infer::pointwise::signed, pointwise::relu, Everything);
        /// `tanh` in place.
        TanhInPlace "tanh_" [INPUT]
            => Function(infer::pointwise::to_float, pointwise::tanh, Everything);
        /// `sigmoid` in place.
        SigmoidInPlace "sigmoid_" [INPUT]
            => Function(infer::pointwise::to_float, pointwise::sigmoid, Everything);
        /// `exp` in place.
        ExpInPlace "exp_" [INPUT]
            => Function(infer::pointwise::to_float, pointwise::exp, Everything);
        /// `log` in place.
        LogInPlace "log_" [INPUT]
            => Function(infer::pointwise::to_float, pointwise::log, Everything);
        /// `sqrt` in place.
        SqrtInPlace "sqrt_" [INPUT]
            => Function(infer::pointwise::to_float, pointwise::sqrt, Everything);
        /// `rsqrt` in place.
        RsqrtInPlace "rsqrt_" [INPUT]
            => Function(infer::pointwise::to_float, pointwise::rsqrt, Everything);
        /// `reciprocal` in place.
        ReciprocalInPlace "reciprocal_" [INPUT]
            => Function(infer::pointwise::to_float, pointwise::reciprocal, Everything);
        /// `clamp_min` in place.
        ClampMinInPlace "clamp_min_" [INPUT, required("min", Kind::Number)]
            => Function(infer::pointwise::clamp, pointwise::clamp, Everything);
        /// `clamp_max` in place.
        ClampMaxInPlace "clamp_max_" [INPUT, required("max", Kind::Number)]
            => Function(infer::pointwise::clamp, pointwise::clamp, Everything);
        /// `masked_fill` in place.
        MaskedFillInPlace "masked_fill_" [INPUT, MASKED[0], MASKED[1]]
            => Function(infer::pointwise::masked_fill, pointwise::masked_fill, Operands);
        /// `tril` in place.
        TrilInPlace "tril_" [INPUT, DIAGONAL]
            => Function(infer::rearrange::tril, rearrange::tril, Nothing);
        /// `triu` in place.
        TriuInPlace "triu_" [INPUT, DIAGONAL]
            => Function(infer::rearrange::tril, rearrange::triu, Nothing);
        /// `bitwise_and` in place.
        BitwiseAndInPlace "bitwise_and_" [INPUT, OTHER]
            => Function(infer::pointwise::bitwise, pointwise::and, Nothing);
        /// `bitwise_or` in place.
        BitwiseOrInPlace "bitwise_or_" [INPUT, OTHER]
            => Function(infer::pointwise::bitwise, pointwise::or, Nothing);
        /// Sets every element to 0.
        Zero "zero_" [INPUT]
            => Function(infer::create::same, pointwise::overwrite, Nothing);
        /// Sets every element to a number or to a 0-d tensor's value.
        Fill "fill_" [INPUT, required("value", Kind::Operand)]
            => Function(infer::pointwise::fill, pointwise::overwrite, Nothing);
        /// Takes the values of `src`, broadcast and cast.
        Copy "copy_" [INPUT, required("src", Kind::Operand)]
            => Function(infer::pointwise::copy, pointwise::overwrite, Nothing);
    }
    Reduction {
        /// The sum. In every reduction, `dtype` casts the input first.
        Sum "sum" [INPUT, ANY_DIMS, KEEPDIM, DTYPE]
            => Function(infer::reduce::total, reduce::sum, Nothing);
        /// The mean.
        Mean "mean" [INPUT, ANY_DIMS, KEEPDIM, DTYPE]
            => Function(infer::reduce::floating, reduce::mean, Nothing);
        /// The product.
        Prod "prod" [INPUT, ANY_DIM, KEEPDIM, DTYPE]
            => Function(infer::reduce::total, reduce::prod, Everything);
        /// The largest value. Ties share the gradient; with `dim`, the first takes it.
        Max "max" [INPUT, ANY_DIM, KEEPDIM]
            => Function(infer::reduce::extreme, reduce::extreme, Everything);
        /// The smallest value. Ties share the gradient; with `dim`, the first takes it.
        Min "min" [INPUT, ANY_DIM, KEEPDIM]
            => Function(infer::reduce::extreme, reduce::extreme, Everything);
        /// The largest value. Ties share the gradient.
        Amax "amax" [INPUT, ANY_DIMS, KEEPDIM]
            => Function(infer::reduce::extreme, reduce::extreme, Everything);
        /// The smallest value. Ties share the gradient.
        Amin "amin" [INPUT, ANY_DIMS, KEEPDIM]
            => Function(infer::reduce::extreme, reduce::extreme, Everything);
        /// The index of the first largest value; without `dim`, in the flattened tensor.
        Argmax "argmax" [INPUT, ANY_DIM, KEEPDIM]
            => Function(infer::reduce::argmax, reduce::argmax, Nothing);
        /// The index of the first smallest value.
        Argmin "argmin" [INPUT, ANY_DIM, KEEPDIM]
            => Function(infer::reduce::argmax, reduce::argmax, Nothing);
        /// The `.indices` of `max` along a dimension.
        MaxIndices "max_indices" [INPUT, DIM, KEEPDIM]
            => Function(infer::reduce::indices, reduce::argmax, Nothing);
        /// The `.indices` of `min` along a dimension.
        MinIndices "min_indices" [INPUT, DIM, KEEPDIM]
            => Function(infer::reduce::indices, reduce::argmax, Nothing);
        /// The square root of `var`.
        Std "std" [INPUT, ANY_DIMS, CORRECTION, KEEPDIM.by_keyword()]
            => Function(infer::reduce::floating, reduce::var, Everything);
        /// The variance: the sum of squared deviations from the mean, divided by their count minus `correction`.
        Var "var" [INPUT, ANY_DIMS, CORRECTION, KEEPDIM.by_keyword()]
            => Function(infer::reduce::floating, reduce::var, Everything);
        /// The norm of order `ord`, which is positive or `inf`. The gradient is 0 at a zero norm.
        VectorNorm "vector_norm" [INPUT, required("ord", Kind::Number).or_int(2), ANY_DIMS, KEEPDIM]
            => Function(infer::reduce::norm, reduce::norm, Everything);
        /// Whether no element is zero.
        All "all" [INPUT, ANY_DIMS, KEEPDIM]
            => Function(infer::reduce::logical, reduce::logical, Nothing);
        /// Whether some element is not zero.
        Any "any" [INPUT, ANY_DIMS, KEEPDIM]
            => Function(infer::reduce::logical, reduce::logical, Nothing);
        /// Running sums along `dim`.
        Cumsum "cumsum" [INPUT, DIM, DTYPE]
            => Function(infer::reduce::cumsum, reduce::cumsum, Nothing);
    }
    Shape {
        /// The same elements in another shape. One size may be -1.
        Reshape "reshape" [INPUT, required("shape", Kind::Shape).spread()]
            => Function(infer::rearrange::reshape, convert::same, View);
        /// `reshape`, if the input's strides allow it without a copy.
        View "view" [INPUT, required("shape", Kind::Shape).spread()]
            => Function(infer::rearrange::reshape, convert::same, View);
        /// Merges a range of dimensions.
        Flatten "flatten" [INPUT, required("start_dim", Kind::Dim).or_int(0), required("end_dim", Kind::Dim).or_int(-1)]
            => Function(infer::rearrange::reshape, convert::same, View);
        /// Splits a dimension. One size may be -1.
        Unflatten "unflatten" [INPUT, DIM, required("sizes", Kind::Shape)]
            => Function(infer::rearrange::reshape, convert::same, View);
        /// Transposes a matrix, and leaves a smaller tensor as it is.
        T "t" [INPUT]
            => Function(infer::rearrange::permute, rearrange::permute, View);
        /// Swaps two dimensions.
        Transpose "transpose" [INPUT, required("dim0", Kind::Dim), required("dim1", Kind::Dim)]
            => Function(infer::rearrange::permute, rearrange::permute, View);
        /// Reorders all dimensions.
        Permute "permute" [INPUT, required("dims", Kind::Dims).spread()]
            => Function(infer::rearrange::permute, rearrange::permute, View);
        /// Drops the dimensions of size 1, or those of them in `dim`.
        Squeeze "squeeze" [INPUT, ANY_DIMS]
            => Function(infer::rearrange::squeeze, convert::same, View);
        /// Inserts a dimension of size 1.
        Unsqueeze "unsqueeze" [INPUT, DIM]
            => Function(infer::rearrange::unsqueeze, convert::same, View);
        /// Repeats dimensions of size 1 and adds leading ones. A size of -1 keeps a dimension.
        Expand "expand" [INPUT, SIZE.spread()]
            => Function(infer::rearrange::expand, rearrange::expand, View);
        /// `length` slices along `dim` from `start`, which may count from the end.
        Narrow "narrow" [INPUT, DIM, required("start", Kind::Int), required("length", Kind::Int)]
            => Function(infer::rearrange::sliced, rearrange::sliced, View);
        /// One slice along `dim`, without that dimension.
        Select "select" [INPUT, DIM, required("index", Kind::Int)]
            => Function(infer::rearrange::sliced, rearrange::sliced, View);
        /// `start:end:step` along `dim`, as in Python.
        Slice "slice" [INPUT, DIM, optional("start", Kind::Int), optional("end", Kind::Int), required("step", Kind::Int).or_int(1)]
            => Function(infer::rearrange::sliced, rearrange::sliced, View);
        /// One of the parts of this size, or of these sizes. Without `part`, all of them.
        Split "split" [INPUT, required("split_size", Kind::Shape), DIM.or_int(0), PART]
            => Function(infer::rearrange::sliced, rearrange::sliced, View);
        /// One of up to `chunks` parts of equal size. Without `part`, all of them.
        Chunk "chunk" [INPUT, required("chunks", Kind::Int), DIM.or_int(0), PART]
            => Function(infer::rearrange::sliced, rearrange::sliced, View);
        /// One of the slices along `dim`. Without `part`, all of them.
        Unbind "unbind" [INPUT, DIM.or_int(0), PART]
            => Function(infer::rearrange::sliced, rearrange::sliced, View);
        /// Reverses the given dimensions.
        Flip "flip" [INPUT, required("dims", Kind::Dims).spread()]
            => Function(infer::rearrange::flip, rearrange::flip, View);
        /// Zeroes what lies above `diagonal` in the last two dimensions.
        Tril "tril" [INPUT, DIAGONAL]
            => Function(infer::rearrange::tril, rearrange::tril, View);
        /// Zeroes what lies below `diagonal` in the last two dimensions.
        Triu "triu" [INPUT, DIAGONAL]
            => Function(infer::rearrange::tril, rearrange::triu, View);
        /// Joins tensors along a dimension that they have.
        Cat "cat" [TENSORS, DIM.or_int(0)]
            => Function(infer::rearrange::cat, rearrange::join, View);
        /// Joins tensors along a new dimension.
        Stack "stack" [TENSORS, DIM.or_int(0)]
            => Function(infer::rearrange::stack, rearrange::join, View);
    }
    Neural {
        /// The product of vectors, matrices or broadcast batches of matrices.
        Matmul "matmul" [INPUT, tensor("other")]
            => Function(infer::neural::matmul, neural::matmul, Operands);
        /// `matmul` of two matrices.
        Mm "mm" [INPUT, tensor("mat2")]
            => Function(infer::neural::matmul, neural::matmul, Operands);
        /// `matmul` of two equal batches of matrices.
        Bmm "bmm" [INPUT, tensor("mat2")]
            => Function(infer::neural::matmul, neural::matmul, Operands);
        /// `matmul` of a matrix and a vector.
        Mv "mv" [INPUT, tensor("vec")]
            => Function(infer::neural::matmul, neural::matmul, Operands);
        /// `matmul` of two vectors.
        Dot "dot" [INPUT, tensor("tensor")]
            => Function(infer::neural::matmul, neural::matmul, Operands);
        /// The outer product of two vectors.
        Outer "outer" [INPUT, tensor("vec2")]
            => Function(infer::neural::outer, neural::outer, Operands);
        /// `input` times the transpose of `weight`, plus `bias`.
        Linear "linear" [INPUT, tensor("weight"), BIAS]
            => Function(infer::neural::linear, neural::linear, Operands);
        /// The rows of `weight` at the indices in `input`.
        Embedding "embedding" [INPUT, tensor("weight")]
            => Function(infer::neural::embedding, neural::embedding, Operands);
        /// `input[indices]`, for int64 indices that may count from the end.
        Index "index" [INPUT, tensor("indices")]
            => Function(infer::neural::index, neural::index, Operands);
        /// Exponentials that sum to 1 along `dim`.
        Softmax "softmax" [INPUT, DIM, optional("dtype", Kind::DType)]
            => Function(infer::neural::softmax, neural::softmax, Everything);
        /// The logarithm of `softmax`.
        LogSoftmax "log_softmax" [INPUT, DIM, optional("dtype", Kind::DType)]
            => Function(infer::neural::softmax, neural::log_softmax, Everything);
        /// Mean 0 and variance 1 over the last dimensions, then times `weight`, plus `bias`.
        LayerNorm "layer_norm" [INPUT, NORMALIZED_SHAPE, WEIGHT, BIAS, Param::float("eps", 1e-5)]
            => Function(infer::neural::layer_norm, neural::layer_norm, Everything);
        /// `input / sqrt(mean(input^2) + eps)` over the last dimensions, times `weight`. `eps` defaults to 2^-23.
        RmsNorm "rms_norm" [INPUT, NORMALIZED_SHAPE, WEIGHT, optional("eps", Kind::Number)]
            => Function(infer::neural::layer_norm, neural::rms_norm, Everything);
        /// `softmax(query * key^T * scale) * value`; `scale` defaults to one over the root of the last size.
        Attention "scaled_dot_product_attention" [
            tensor("query"), tensor("key"), tensor("value"), Param::flag("is_causal", false).by_keyword(),
            optional("scale", Kind::Number).by_keyword()
        ] => Function(infer::neural::attention, neural::attention, Everything);
        /// The negative log-likelihood of the classes in `target`. Classes are dimension 1 of `input`, and `parallel` shards them over that mesh axis.
        CrossEntropy "cross_entropy" [
            INPUT, tensor("target"), WEIGHT, required("ignore_index", Kind::Int).or_int(-100).by_keyword(), REDUCTION,
            optional("parallel", Kind::Axis).by_keyword()
        ] => Function(infer::neural::cross_entropy, neural::cross_entropy, Everything);
        /// The squared difference.
        MseLoss "mse_loss" [INPUT, tensor("target"), REDUCTION]
            => Function(infer::neural::mse_loss, neural::mse_loss, Everything);
        /// The absolute difference, times `weight`. A weighted mean divides by the sum of the weights.
        L1Loss "l1_loss" [INPUT, tensor("target"), REDUCTION, WEIGHT.by_keyword()]
            => Function(infer::neural::l1_loss, neural::l1_loss, Everything);
    }
    Number {
        /// The only element.
        Item "item" [INPUT]
            => Function(infer::number::item, number::item, Nothing);
        /// Whether the shapes and all elements are equal.
        Equal "equal" [INPUT, tensor("other")]
            => Function(infer::number::equal, number::equal, Nothing);
        /// Whether all elements are equal, or differ by at most `atol + rtol * abs(other)`.
        Allclose "allclose" [INPUT, tensor("other"), Param::float("rtol", 1e-5), Param::float("atol", 1e-8)]
            => Function(infer::number::allclose, number::allclose, Nothing);
        /// Python's arithmetic or comparison on such numbers. `"abs"` takes no `other`, and no operator gives `input`.
        Number "number" [LEFT, optional("operator", Kind::Choice(OPERATORS)), optional("other", Kind::Operand)]
            => Function(infer::number::arithmetic, number::arithmetic, Nothing);
    }
    Training {
        /// Adds to the gradients of the leaves and parameters that `input` depends on.
        Backward "backward" [
            INPUT, optional("gradient", Kind::Tensor), Param::flag("sync", true).by_keyword(),
            Param::flag("all_reduce", true).by_keyword()
        ] => Statement;
        /// A copy of a leaf's gradient.
        Grad "grad" [INPUT] => Statement;
        /// A net of the given layers, repeated `repeat` times with fresh weights. The layers in `recompute` use activation checkpointing. With `random_norms`, a norm starts near the identity and not at it, so that a mistake in its weights shows.
        Sequential "Sequential" [
            required("layers", Kind::Layers).spread(), required("repeat", Kind::Int).or_int(1).by_keyword(), SEED,
            positions("recompute"), VARIES, Param::flag("random_norms", true).by_keyword()
        ] => Statement;
        /// Makes layer `second` use the weight of layer `first`.
        Tie "tie" [NET, required("first", Kind::Int), required("second", Kind::Int)] => Statement;
        /// Stops the parameters of these layers from requiring gradients.
        Freeze "freeze" [NET, required("layers", Kind::Positions).spread()] => Statement;
        /// Tensor parallelism over one axis: shards `Linear` and `Embedding` layers by column or row, and attention layers and blocks by head.
        Parallelize "parallelize" [
            NET, required("axis", Kind::Axis), positions("colwise"), positions("rowwise"), positions("blocks"),
            Param::flag("sequence", false).by_keyword()
        ] => Statement;
        /// Shards the parameters over `shard`, by default the first axis. `replicate` makes it HSDP.
        FullyShard "fully_shard" [
            NET, optional("shard", Kind::Axis).by_keyword(), optional("replicate", Kind::Axis).by_keyword(),
            Param::flag("per_layer", false).by_keyword(), optional("reshard_after_forward", Kind::Flag).by_keyword(),
            optional("param_dtype", Kind::DType).by_keyword(), optional("reduce_dtype", Kind::DType).by_keyword(),
            optional("divide_factor", Kind::Number).by_keyword(), positions("groups")
        ] => Statement;
        /// Stochastic gradient descent with momentum.
        Sgd "SGD" [NET, LR, Param::float("momentum", 0.0), Param::float("weight_decay", 0.0).by_keyword()] => Statement;
        /// Adam with decoupled weight decay, in its `fused`, `foreach` or single-tensor implementation.
        AdamW "AdamW" [
            NET, LR, required("betas", Kind::Pair).or(Absent::Pair(0.9, 0.999)), Param::float("eps", 1e-8),
            Param::float("weight_decay", 1e-2), Param::flag("fused", false).by_keyword(),
            Param::flag("foreach", false).by_keyword()
        ] => Statement;
        /// Sets the learning rate.
        SetLr "set_lr" [OPTIMIZER, required("lr", Kind::Number)] => Statement;
        /// Runs the net, without the layers in `skip`. `grad=False` records no autograd graph.
        Forward "forward" [
            NET, INPUT, Param::flag("grad", true).by_keyword(), positions("skip"),
            optional("skip_on", Kind::Int).by_keyword()
        ] => Statement;
        /// Scales the gradients by `min(1, max_norm / (norm + 1e-6))`, and returns their 2-norm before clipping.
        ClipGradNorm "clip_grad_norm_" [NET, required("max_norm", Kind::Number)] => Statement;
        /// Updates the parameters that have a gradient.
        Step "step" [OPTIMIZER] => Statement;
        /// Drops the net's gradients, the unsynchronized ones too.
        ZeroGrad "zero_grad" [OPTIMIZER] => Statement;
        /// Writes the parameters and the optimizer's state to a checkpoint.
        Save "save" [NET, optional("optimizer", Kind::Optimizer), SLOT, VIA] => Statement;
        /// Loads a checkpoint into any net of the same layers and ties.
        Load "load" [NET, optional("optimizer", Kind::Optimizer), SLOT, VIA] => Statement;
    }
    Program {
        /// Asserts the shape, the dtype's category (bool, integer or floating) and the values, to a relative 1e-5.
        Expect "expect" [INPUT, required("literal", Kind::Literal)] => Statement;
        /// Releases a name, and is written `del name`.
        Del "del" [required("name", Kind::Any)] => Statement;
    }
}
