//! Small scope in full: every op on every input layout, and every pair of layouts for
//! `redistribute`, forward and backward, on meshes up to 2×2 and sizes 0 to 5.

use std::collections::HashSet;
use std::fmt::Write;

use shardcheck::generate::well_formed;
use shardcheck::{Extras, Options, Verifier};
use shardcheck_model::{Checker, DType, Family, Op, Placement, Program, Reduction};

const MESHES: [(&str, usize); 3] = [("mesh(dp=1)", 1), ("mesh(dp=2)", 1), ("mesh(dp=2, tp=2)", 2)];
/// The sizes `M` and `N`, each of which takes every value from 0 to 5.
const SIZES: [(usize, usize); 6] = [(0, 3), (1, 5), (2, 4), (3, 1), (4, 0), (5, 2)];

/// How an input is made. Its sizes are digits, `M` or `N`.
#[derive(Clone, Copy)]
enum Input {
    Normal(&'static str),
    /// With ties and zeros.
    Small(&'static str),
    Positive(&'static str),
    /// Positive, and without a gradient, as the target of an in-place op is.
    Constant(&'static str),
    Mask(&'static str),
    /// Integers below `N`.
    Index(&'static str),
}
use Input::{Constant, Index, Mask, Normal, Positive, Small};

/// Inputs, which are named `a`, `b` and `c`, and the calls to make on them.
#[rustfmt::skip]
const CALLS: &[(&[Input], &[&str])] = &[
    (&[Normal("MN")], &[
        "clone(a)", "detach(a)", "to(a, bfloat16)", "to(a, int64)", "l = to_local(a)\nfrom_local(l)",
        "neg(a)", "gelu(a)", "silu(a)", "tanh(a)", "sigmoid(a)", "exp(a)", "add(a, 2)", "mul(a, -3)",
        "sum(a)", "sum(a, dim=0)", "mean(a)", "mean(a, dim=1)", "prod(a, dim=0)", "cumsum(a, 0)",
        "var(a, dim=1, correction=0)", "vector_norm(a, dim=0)", "softmax(a, 0)", "log_softmax(a, 1)",
        "reshape(a, [N, M])", "reshape(a, [M * N])", "transpose(a, 0, 1)", "permute(a, [1, 0])",
        "squeeze(a)", "unsqueeze(a, 1)", "expand(a, [2, M, N])", "narrow(a, 0, M // 3, M // 2)",
        "flip(a, [0])", "tril(a)", "layer_norm(a, [N])",
        "full_tensor(a)", "contiguous(a)", "zeros_like(a)", "ones_like(a)", "full_like(a, 2)", "softplus(a)",
        "rsub(a, 2)", "std(a, dim=1, correction=0)", "view(a, [N, M])", "flatten(a)", "unflatten(a, 0, [1, M])",
        "t(a)", "select(a, 0, -1)", "slice(a, 0, step=2)", "split(a, 2, part=0)", "chunk(a, 2, 1, part=0)",
        "unbind(a, part=0)", "triu(a)", "rms_norm(a, [N])",
    ]),
    (&[Small("MN")], &[
        "abs(a)", "relu(a)", "clamp(a, min=-1, max=1)", "max(a)", "max(a, dim=0)", "min(a, dim=1)",
        "amax(a, dim=0)", "amin(a)", "argmax(a)", "argmax(a, dim=0)", "all(a, dim=0)", "any(a, dim=1)",
        "clamp_min(a, 0)", "clamp_max(a, 0)", "logical_not(a)", "argmin(a)", "max_indices(a, 0)",
        "min_indices(a, 1)", "s = sum(a)\nn = item(s)\nnumber(n, '*', 2)",
    ]),
    (&[Positive("MN")], &["log(a)", "sqrt(a)", "div(2, a)", "rsqrt(a)", "reciprocal(a)"]),
    (&[Constant("MN")], &["clamp_(a, max=2)", "fill_(a, 3)", "add_(a, 1)", "tril_(a)", "triu_(a)"]),
    (&[Constant("M")], &[
        "zero_(a)", "sub_(a, 1)", "div_(a, 2)", "pow_(a, 2)", "neg_(a)", "abs_(a)", "relu_(a)", "tanh_(a)",
        "sigmoid_(a)", "exp_(a)", "log_(a)", "sqrt_(a)", "rsqrt_(a)", "reciprocal_(a)", "clamp_min_(a, 2)",
        "clamp_max_(a, 2)",
    ]),
    (&[Mask("M"), Mask("M")], &[
        "bitwise_not(a)", "bitwise_and(a, b)", "bitwise_or(a, b)", "bitwise_and_(a, b)", "bitwise_or_(a, b)",
    ]),
    (&[Normal("M"), Mask("M")], &["masked_fill(a, b, 2)"]),
    (&[Constant("M"), Mask("M")], &["masked_fill_(a, b, 2)"]),
    (&[Small("M"), Small("M")], &[
        "ge(a, b)", "le(a, b)", "ne(a, b)", "logical_and(a, b)", "logical_or(a, b)", "equal(a, b)",
        "allclose(a, b, atol=2.5)", "dot(a, b)", "outer(a, b)", "l1_loss(a, b)",
    ]),
    (&[Normal("N3"), Index("M")], &["index(a, b)"]),
    (&[Normal("M12"), Normal("M21")], &["bmm(a, b)"]),
    (&[Normal("MN"), Normal("MN")], &[
        "add(a, b)", "mul(a, b)", "cat([a, b])", "stack([a, b], dim=1)", "mse_loss(a, b)",
    ]),
    (&[Normal("MN"), Normal("N")], &["sub(a, b, alpha=2)", "matmul(a, b)", "mv(a, b)"]),
    (&[Normal("M1"), Positive("N")], &["div(a, b)"]),
    (&[Positive("M"), Small("M")], &["pow(a, b)"]),
    (&[Small("M"), Small("M")], &["maximum(a, b)", "minimum(a, b)", "gt(a, b)", "lt(a, b)", "eq(a, b)"]),
    (&[Constant("M"), Normal("M")], &["add_(a, b)", "mul_(a, b)", "copy_(a, b)"]),
    (&[Normal("MN"), Normal("N3")], &["matmul(a, b)"]),
    (&[Normal("M2"), Normal("21")], &["mm(a, b)"]),
    (&[Index("M"), Normal("N3")], &["embedding(a, b)"]),
    (&[Mask("M"), Normal("M"), Normal("M")], &["where(a, b, c)"]),
    (&[Normal("MN"), Normal("3N"), Normal("3")], &["linear(a, b, c)"]),
    (&[Normal("MN"), Normal("N"), Normal("N")], &["layer_norm(a, [N], b, c)"]),
    (&[Normal("MN"), Index("M"), Constant("N")], &["cross_entropy(a, b, c, ignore_index=1)"]),
    (&[Normal("M2"), Normal("N2"), Normal("N3")], &["scaled_dot_product_attention(a, b, c, is_causal=True)"]),
];

/// Every `at=` that a tensor can be created with.
fn layouts(axes: usize, ndim: usize, dtype: DType) -> Vec<String> {
    let splits =
        |kind: &Reduction| dtype.is_float() || (dtype == DType::Int64 && *kind != Reduction::Avg);
    let mut placements = vec![Placement::Replicate];
    placements.extend((0..ndim).map(Placement::Shard));
    placements.extend(Reduction::ALL.into_iter().filter(splits).map(Placement::Partial));
    let mut layouts: Vec<String> = placements.iter().map(ToString::to_string).collect();
    for _ in 1..axes {
        let longer = |outer: &String| {
            placements.iter().map(|inner| format!("{outer}, {inner}")).collect::<Vec<_>>()
        };
        layouts = layouts.iter().flat_map(longer).collect();
    }
    layouts
}

impl Input {
    /// The call that makes it at each layout, still with `M` and `N` in it.
    fn creations(self, axes: usize) -> Vec<String> {
        let learns = ", dtype=float32, requires_grad=True";
        let (start, sizes, keywords, dtype) = match self {
            Normal(sizes) => ("randn(", sizes, learns, DType::Float32),
            Small(sizes) => ("randint(-2, 3, ", sizes, learns, DType::Float32),
            Positive(sizes) => ("randint(1, 5, ", sizes, learns, DType::Float32),
            Constant(sizes) => ("randint(1, 5, ", sizes, ", dtype=float32", DType::Float32),
            Mask(sizes) => ("randint(0, 2, ", sizes, ", dtype=bool", DType::Bool),
            Index(sizes) => ("randint(0, N, ", sizes, "", DType::Int64),
        };
        let shape = sizes.chars().map(String::from).collect::<Vec<_>>().join(", ");
        let creation = |layout| format!("{start}[{shape}]{keywords}, at=[{layout}])");
        layouts(axes, sizes.len(), dtype).into_iter().map(creation).collect()
    }
}

/// The call, and then a backward whose upstream gradient has the layout that `turn` picks.
fn program(inputs: &str, call: &str, (m, n): (usize, usize), turn: usize) -> Program {
    let (prelude, call) = call.rsplit_once('\n').unwrap_or(("", call));
    let (assignment, result) = if call.contains("_(") { ("", "a") } else { ("y = ", "y") };
    let text = format!("{inputs}{prelude}\n{assignment}{call}\n");
    let mut text = text.replace('M', &m.to_string()).replace('N', &n.to_string());
    let forward = Program::parse(&text).unwrap();
    let mut checker = Checker::new(&forward.mesh);
    let valid =
        forward.instructions(0).all(|bound| bound.and_then(|bound| checker.apply(&bound)).is_ok());
    let Some(info) = checker.tensor(result).filter(|info| valid && info.requires_grad) else {
        return forward;
    };
    let layouts = layouts(forward.mesh.axes.len(), info.shape.len(), info.dtype);
    let (shape, dtype, at) = (&info.shape, info.dtype, &layouts[turn % layouts.len()]);
    writeln!(
        text,
        "g = randn({shape:?}, dtype={dtype}, at=[{at}])\nbackward({result}, gradient=g)"
    )
    .unwrap();
    Program::parse(&text).unwrap()
}

fn verifier() -> Verifier {
    let mut options = Options::default();
    options.ill_shaped = true;
    options.extras = Extras::Never;
    Verifier::new(options)
}

fn assert_passes(verifier: &mut Verifier, program: &Program) {
    let outcome = verifier.verify(program);
    assert!(outcome.passed(), "{}\n{program}", outcome.verdict);
}

/// Runs each call with this many inputs. Where there are more than `most` combinations of layouts
/// and sizes, it runs that many, spread over all of them.
fn sweep(arity: usize, most: usize) {
    /// A prime that divides no count of combinations, so stepping by it visits each once.
    const STRIDE: usize = 100_003;
    let mut verifier = verifier();
    for (inputs, calls) in CALLS.iter().filter(|(inputs, _)| inputs.len() == arity) {
        for (mesh, axes) in MESHES {
            let creations: Vec<_> = inputs.iter().map(|input| input.creations(axes)).collect();
            let all = creations.iter().map(Vec::len).product::<usize>() * SIZES.len();
            for call in *calls {
                let (planned, mut ran) = (all.min(most), 0);
                for turn in 0..planned {
                    let mut rest = turn * STRIDE % all;
                    let mut text = format!("{mesh}\n");
                    for (name, options) in ["a", "b", "c"].into_iter().zip(&creations) {
                        writeln!(text, "{name} = {}", options[rest % options.len()]).unwrap();
                        rest /= options.len();
                    }
                    let program = program(&text, call, SIZES[rest], turn / 2);
                    // The language has no index below 0, and no attention without keys.
                    if SIZES[rest].1 > 0 || well_formed(&program) {
                        assert_passes(&mut verifier, &program);
                        ran += 1;
                    }
                }
                assert!(ran * 4 >= planned * 3, "{call}: {ran} of {planned}");
            }
        }
    }
}

#[test]
fn the_calls_name_every_op_on_tensors() {
    let lines = CALLS.iter().flat_map(|(_, calls)| *calls).flat_map(|call| call.lines());
    let named: HashSet<_> =
        lines.filter_map(|line| line.split('(').next()?.rsplit(' ').next()).collect();
    for op in Op::ALL.iter().filter(|&&op| op != Op::Redistribute) {
        let takes_tensors =
            !matches!(op.family(), Family::Create | Family::Training | Family::Program);
        assert!(!takes_tensors || named.contains(op.name()), "{}", op.name());
    }
}

#[test]
fn ops_of_one_tensor_on_every_layout_and_size() {
    sweep(1, usize::MAX);
}

#[test]
fn ops_of_several_tensors_on_a_spread_of_layouts_and_sizes() {
    sweep(2, 600);
    sweep(3, 600);
}

#[test]
#[ignore = "runs for about a minute"]
fn ops_of_two_tensors_on_every_layout_and_size() {
    sweep(2, usize::MAX);
}

#[test]
#[ignore = "runs for many minutes"]
fn ops_of_three_tensors_on_every_layout_and_size() {
    sweep(3, usize::MAX);
}

#[test]
fn redistribution_between_every_pair_of_layouts() {
    let mut verifier = verifier();
    let vectors = (0..=5).map(|size| vec![size]);
    let shapes: Vec<_> = vectors.chain(SIZES.map(|(m, n)| vec![m, n])).chain([vec![]]).collect();
    let thin_meshes = [("mesh(dp=1, tp=2)", 2), ("mesh(dp=2, tp=1)", 2)];
    for (mesh, axes) in MESHES.into_iter().chain(thin_meshes) {
        for shape in &shapes {
            let layouts = layouts(axes, shape.len(), DType::Float32);
            for (turn, from) in layouts.iter().enumerate() {
                let mut text =
                    format!("{mesh}\nx = randn({shape:?}, at=[{from}], requires_grad=True)\n");
                let upstream = &layouts[(turn * 5 + 1) % layouts.len()];
                writeln!(text, "g = randn({shape:?}, at=[{upstream}])").unwrap();
                for to in &layouts {
                    writeln!(text, "y = redistribute(x, [{to}])\nbackward(y, gradient=g)").unwrap();
                }
                assert_passes(&mut verifier, &Program::parse(&text).unwrap());
            }
        }
    }
}
