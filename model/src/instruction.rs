//! Instructions: statements whose arguments are evaluated, defaulted and named.

use crate::diagnostic::{Diagnostic, Position, Result, require};
use crate::{DType, Family, Layer, Mesh, Name, Number, Op, Param, Placement};

/// A nested list of numbers, or one number.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Literal {
    /// The lengths of the lists, outermost first.
    pub shape: Vec<usize>,
    /// The numbers in row-major order.
    pub values: Vec<Number>,
}

impl Literal {
    /// The dtype that `torch.tensor` would infer for these numbers.
    pub fn dtype(&self) -> DType {
        self.values.iter().map(|value| value.dtype()).max().unwrap_or(DType::Float32)
    }
}

/// An evaluated argument. The parameter's [`Kind`](crate::Kind) determines the variant.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Value {
    /// An optional argument that was left out.
    None,
    /// A tensor, a net or an optimizer.
    Name(Name),
    /// A list of tensors.
    Names(Vec<Name>),
    /// A number, an integer or a flag.
    Number(Number),
    /// A shape, dimensions, or positions of layers.
    Ints(Vec<i64>),
    /// Two floats.
    Pair(f64, f64),
    /// A string option, such as `"mean"`, or the name of a mesh axis.
    Str(Name),
    /// A dtype.
    DType(DType),
    /// Placements as written.
    Placements(Vec<Placement<i64>>),
    /// The data of `tensor` or `expect`.
    Literal(Literal),
    /// Layers, before `repeat`.
    Layers(Vec<Layer>),
}

/// An operand of a pointwise op.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operand<'a> {
    /// A distributed or plain tensor.
    Tensor(&'a Name),
    /// A number.
    Number(Number),
}

/// A statement bound at one loop step. Each argument has the right kind, but only a [`Checker`](crate::Checker)
/// can say whether the shapes and dtypes fit.
///
/// # Panics
/// The getters take a parameter's name from the op table. They panic if the op has no such
/// parameter or it is of another kind, which no program can cause.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Instruction {
    /// The op that is called.
    pub op: Op,
    /// The name assigned.
    pub target: Option<Name>,
    /// The loop step, or `None` outside the loop.
    pub step: Option<u64>,
    /// The statement's position in the text.
    pub position: Position,
    /// A value and its position for each of the op's parameters.
    pub(crate) values: Vec<(Value, Position)>,
}

/// Defines a getter for a required parameter and one for an optional parameter.
macro_rules! getters {
    ($($what:literal, $required:ident, $optional:ident -> $type:ty: $pattern:pat => $result:expr;)*) => {$(
        #[doc = concat!($what, ".")]
        #[inline]
        #[track_caller]
        pub fn $required(&self, param: &str) -> $type {
            self.$optional(param).unwrap_or_else(|| self.misread(param))
        }

        #[doc = concat!($what, ", unless it was left out.")]
        #[inline]
        #[track_caller]
        pub fn $optional(&self, param: &str) -> Option<$type> {
            match self.value(param) {
                Value::None => None,
                $pattern => Some($result),
                _ => self.misread(param),
            }
        }
    )*};
}

impl Instruction {
    /// Every parameter with its value, in the order of the op table.
    pub fn arguments(&self) -> impl Iterator<Item = (&'static Param, &Value)> {
        self.op.spec().params.iter().zip(self.values.iter().map(|(value, _)| value))
    }

    /// The value of a parameter, if the op has it.
    // Callers pass a constant, with which the inlined comparison needs no call of `memcmp`.
    #[inline(always)]
    pub fn get(&self, param: &str) -> Option<&Value> {
        let position = self.op.spec().params.iter().position(|known| known.name == param)?;
        self.values.get(position).map(|(value, _)| value)
    }

    /// The value of a parameter.
    #[inline(always)]
    #[track_caller]
    pub fn value(&self, param: &str) -> &Value {
        self.get(param).unwrap_or_else(|| self.misread(param))
    }

    /// The names that the instruction reads, in order, with repeats.
    pub fn names_read(&self) -> impl Iterator<Item = &Name> {
        self.values.iter().flat_map(|(value, _)| value.names())
    }

    /// The name that the instruction assigns, or changes in place.
    pub fn written(&self) -> Option<&Name> {
        if self.op.family() == Family::InPlace {
            self.opt_name("input")
        } else {
            self.target.as_ref()
        }
    }

    /// Whether ranks diverge here, because only some skip layers. A runtime must fail and name a skipped layer.
    pub fn ranks_diverge(&self) -> bool {
        self.op == Op::Forward && self.opt_int("skip_on").is_some()
    }

    /// Gives a mistake this instruction's position, op and step.
    pub(crate) fn locate(&self, error: Diagnostic) -> Diagnostic {
        error.at(self.position).within(self.op.name(), self.step)
    }

    #[cold]
    #[track_caller]
    fn misread(&self, param: &str) -> ! {
        panic!("`{}` has no parameter `{param}` of the kind asked for", self.op.name())
    }

    getters! {
        "The name of a tensor, net or optimizer", name, opt_name -> &Name: Value::Name(name) => name;
        "A number", number, opt_number -> Number: Value::Number(number) => *number;
        "A number as a float", float, opt_float -> f64: Value::Number(number) => number.to_f64();
        "An integer", int, opt_int -> i64: Value::Number(Number::Int(int)) => *int;
        "A flag", flag, opt_flag -> bool: Value::Number(Number::Bool(flag)) => *flag;
        "A choice or a mesh axis", string, opt_string -> &str: Value::Str(text) => text;
        "A dtype", dtype, opt_dtype -> DType: Value::DType(dtype) => *dtype;
    }

    /// A list of integers. A single integer, such as a `dim`, reads as a list of one.
    #[inline]
    #[track_caller]
    pub fn ints(&self, param: &str) -> &[i64] {
        self.opt_ints(param).unwrap_or_else(|| self.misread(param))
    }

    /// A list of integers, unless it was left out.
    #[inline]
    #[track_caller]
    pub fn opt_ints(&self, param: &str) -> Option<&[i64]> {
        match self.value(param) {
            Value::None => None,
            Value::Ints(ints) => Some(ints),
            Value::Number(Number::Int(int)) => Some(std::slice::from_ref(int)),
            _ => self.misread(param),
        }
    }

    /// A list of tensors.
    #[track_caller]
    pub fn names(&self, param: &str) -> &[Name] {
        let Value::Names(names) = self.value(param) else { self.misread(param) };
        names
    }

    /// A tensor or a number.
    #[inline]
    #[track_caller]
    pub fn operand(&self, param: &str) -> Operand<'_> {
        match self.value(param) {
            Value::Name(name) => Operand::Tensor(name),
            Value::Number(number) => Operand::Number(*number),
            _ => self.misread(param),
        }
    }

    /// Two floats.
    #[track_caller]
    pub fn pair(&self, param: &str) -> (f64, f64) {
        let Value::Pair(first, second) = self.value(param) else { self.misread(param) };
        (*first, *second)
    }

    /// The data of `tensor` or `expect`.
    #[track_caller]
    pub fn literal(&self, param: &str) -> &Literal {
        let Value::Literal(literal) = self.value(param) else { self.misread(param) };
        literal
    }

    /// The layers of a `Sequential`, after `repeat`.
    #[track_caller]
    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        let Value::Layers(layers) = self.value("layers") else { self.misread("layers") };
        let repeat = usize::try_from(self.int("repeat")).unwrap_or(0);
        layers.iter().cycle().take(layers.len().saturating_mul(repeat))
    }

    /// The `at` argument as written, not yet checked against the mesh or the tensor. The default is replicated.
    #[track_caller]
    pub fn written_placements(&self, mesh: &Mesh) -> Vec<Placement<i64>> {
        match self.value("at") {
            Value::Placements(placements) => placements.clone(),
            _ => vec![Placement::Replicate; mesh.axes.len()],
        }
    }

    /// The `at` argument, checked and resolved for a tensor of `ndim` dimensions.
    #[track_caller]
    pub fn placements(&self, mesh: &Mesh, ndim: usize) -> Result<Vec<Placement>> {
        let written = self.written_placements(mesh);
        let (given, axes) = (written.len(), mesh.axes.len());
        require!(
            given == axes,
            Placement,
            "`at` needs one placement for each of {axes} mesh axes, not {given}"
        );
        written.into_iter().map(|placement| placement.resolve(ndim)).collect()
    }
}

impl Value {
    pub(crate) fn names(&self) -> &[Name] {
        match self {
            Self::Name(name) => std::slice::from_ref(name),
            Self::Names(names) => names,
            _ => &[],
        }
    }
}
