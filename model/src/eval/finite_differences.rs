//! Tests the model's gradients against central differences of its own values.

use std::collections::BTreeSet;
use std::rc::Rc;

use crate::{Evaluator, Family, LayerKind, Op, Program, Subject};

const STEP: f64 = 1e-6;

const LEAVES: &str = "mesh(dp=2)
a = randn([2, 3], requires_grad=True)
b = randn([3], requires_grad=True)
c = randn([2, 3, 4], requires_grad=True)
d = randn([2, 4, 4], requires_grad=True)
s = randn([], requires_grad=True)
h = randn([3], dtype=bfloat16, requires_grad=True)
p = tensor([[0.5, 1.5, 2.0], [0.25, 3.0, 1.25]], requires_grad=True)
z = tensor([[0.0, 1.5, 2.0], [0.0, 0.0, 1.25]], requires_grad=True)
k = tensor([[1, 0], [1, 1]])
";

/// Programs that each compute `y`. A `;` ends a line.
#[rustfmt::skip]
const OPS: &[&str] = &[
    "y = clone(a)", "y = to(h, float32)", "y = redistribute(a, at=[Partial('avg')])",
    "l = to_local(a); y = from_local(l)", "t = detach(k); y = mul(t, s)",
    "y = neg(a)", "y = abs(a)", "y = relu(a)", "y = gelu(a)", "y = gelu(a, approximate='tanh')", "y = silu(a)",
    "y = tanh(a)", "y = sigmoid(a)", "y = exp(a)", "y = log(p)", "y = sqrt(p)",
    "y = pow(p, b)", "y = pow(a, 3)", "y = pow(2, a)", "y = pow(p, -0.5)",
    "y = add(a, b, alpha=0.5)", "y = sub(s, a, alpha=-2)", "y = mul(a, a)", "y = mul(a, h)", "y = div(b, p)",
    "y = maximum(a, b)", "y = minimum(a, 0.1)", "y = clamp(a, -0.5, 0.5)", "m = gt(a, 0); y = where(m, a, b)",
    "y = clone(a); add_(y, b, alpha=2)", "y = clone(a); mul_(y, b)", "y = clone(a); clamp_(y, min=0)",
    "y = clone(a); fill_(y, s)", "y = clone(a); copy_(y, b)",
    "y = sum(c, dim=[0, -1])", "y = mean(c, 1, True)", "y = prod(a)", "y = prod(z, 1)", "y = max(a)", "y = max(c, 1)",
    "y = min(c, -1)", "y = amax(c, [0, 2])", "y = amin(c)", "y = var(c, 1)", "y = var(a, correction=0)",
    "y = vector_norm(c, dim=1)", "y = vector_norm(a, 1)", "y = vector_norm(a, inf, 0)", "y = vector_norm(a, 2.5)",
    "y = cumsum(c, 1)", "y = cumsum(s, 0)",
    "y = reshape(c, [4, -1])", "y = transpose(c, 0, 2)", "y = permute(c, [1, 2, 0])",
    "t = unsqueeze(a, 1); y = squeeze(t)", "y = expand(b, [2, 2, 3])", "y = narrow(c, 2, -3, 2)", "y = flip(c, [0, 2])",
    "y = tril(c, 1)", "y = cat([c, d, c], 1)", "y = stack([a, p], -1)",
    "y = matmul(a, c)", "y = matmul(b, c)", "y = matmul(a, b)", "y = matmul(b, b)", "y = matmul(c, d)",
    "t = narrow(b, 0, 1, 2); y = linear(p, a, t)", "y = embedding(k, a)",
    "y = softmax(c, 1)", "y = log_softmax(c, 0)", "y = layer_norm(a, [3], b, b)", "y = layer_norm(c, [3, 4])",
    "y = scaled_dot_product_attention(c, d, d)", "y = scaled_dot_product_attention(d, c, c, is_causal=True, scale=0.3)",
    "t = tensor([2, -100]); y = cross_entropy(a, t)",
    "t = randint(0, 3, [2, 4]); w = tensor([0.5, 1.0, 2.0]); y = cross_entropy(c, t, w)",
    "y = mse_loss(a, b)", "y = mse_loss(a, p, reduction='none')",
    "y = full_tensor(a)", "y = contiguous(a)", "y = rsqrt(p)", "y = reciprocal(p)", "y = softplus(a, 2, 1)",
    "y = rsub(a, b)", "y = clamp_min(a, 0.1)", "y = clamp_max(a, 0.1)", "m = gt(a, 0); y = masked_fill(a, m, s)",
    "y = clone(a); sub_(y, b)", "y = clone(a); div_(y, p)", "y = clone(p); pow_(y, b)", "y = clone(a); neg_(y)",
    "y = clone(a); abs_(y)", "y = clone(a); relu_(y)", "y = clone(a); tanh_(y)", "y = clone(a); sigmoid_(y)",
    "y = clone(a); exp_(y)", "y = clone(p); log_(y)", "y = clone(p); sqrt_(y)", "y = clone(p); rsqrt_(y)",
    "y = clone(p); reciprocal_(y)", "y = clone(a); clamp_min_(y, 0.1)", "y = clone(a); clamp_max_(y, 0.1)",
    "m = gt(a, 0); y = clone(a); masked_fill_(y, m, s)", "y = clone(a); tril_(y)", "y = clone(a); triu_(y)",
    "y = clone(a); zero_(y)", "y = std(c, 1)", "y = view(c, [4, -1])", "y = flatten(c, 1)",
    "y = unflatten(c, 2, [2, 2])", "y = t(a)", "y = select(c, 1, -1)", "y = slice(c, 2, 1, step=2)",
    "y = split(c, [1, 3], 2, part=1)", "y = chunk(c, 2, 1, part=1)", "y = unbind(c, 1, part=2)", "y = triu(c, 1)",
    "r = t(p); y = mm(a, r)", "y = bmm(c, d)", "y = mv(a, b)", "y = dot(b, b)", "y = outer(b, b)", "y = index(c, k)",
    "y = rms_norm(a, [3], b, 0.1)", "y = l1_loss(a, b)", "y = l1_loss(a, b, weight=p)",
];

#[rustfmt::skip]
const NETS: &[&str] = &[
    "net = Sequential(Linear(4, 3), GELU(), Linear(3, 3, bias=False), ReLU()); y = forward(net, c)",
    "net = Sequential(LayerNorm(4), SiLU(), Tanh(), Sigmoid(), repeat=2); y = forward(net, c, skip=[1])",
    "net = Sequential(Embedding(2, 3), Linear(3, 2)); tie(net, 0, 1); fully_shard(net); y = forward(net, k)",
    "net = Sequential(RMSNorm(4), LlamaBlock(4, 2, 1, 3, rope_theta=2.0)); y = forward(net, c)",
    "net = Sequential(CausalSelfAttention(4, 2)); y = forward(net, c)",
    "net = Sequential(TransformerBlock(4, 2, 3)); y = forward(net, c)",
];

/// Runs the program, and moves one element of `subject` by `delta` as soon as it exists.
fn run(program: &Program, mut nudge: Option<(&Subject, usize, f64)>) -> Evaluator {
    let mut model = Evaluator::new(&program.mesh);
    for instruction in program.instructions(7) {
        model.apply(&instruction.unwrap()).unwrap_or_else(|error| panic!("{error}\n{program}"));
        if let Some((tensor, element, delta)) = nudge.and_then(|(subject, element, delta)| {
            Some((model.subject_mut(subject)?, element, delta))
        }) {
            Rc::make_mut(&mut tensor.data)[element].value += delta;
            nudge = None;
        }
    }
    model
}

/// Checks every leaf's and parameter's gradient under a non-uniform upstream gradient.
fn check(case: &str) -> Program {
    let text = format!("{LEAVES}{}\n", case.replace("; ", "\n"));
    let shape = run(&Program::parse(&text).unwrap(), None).value("y").unwrap().shape;
    let program = Program::parse(&format!(
        "{text}u = randn({shape:?})\nv = mul(y, u)\nloss = sum(v)\nbackward(loss)"
    ))
    .unwrap();
    let model = run(&program, None);
    let leaves = model.checker().tensors().filter(|(name, _)| model.checker().has_grad(name));
    let mut pairs: Vec<_> = leaves
        .map(|(name, _)| (Subject::Tensor(name.clone()), Subject::LeafGradient(name.clone())))
        .collect();
    for (index, _) in model.checker().net("net").into_iter().flat_map(|net| net.distinct()) {
        pairs.push((
            Subject::Parameter { net: "net".into(), index },
            Subject::ParameterGradient { net: "net".into(), index },
        ));
    }
    assert!(!pairs.is_empty(), "{case}");
    for (subject, gradient) in pairs {
        for (element, analytic) in model.expected(&gradient).unwrap().values.into_iter().enumerate()
        {
            let loss = |delta| {
                run(&program, Some((&subject, element, delta))).value("loss").unwrap().values[0]
            };
            let numeric = (loss(STEP) - loss(-STEP)) / (2.0 * STEP);
            assert!(
                (numeric - analytic).abs() < 1e-6 * (1.0 + numeric.abs()),
                "{case}: {gradient}[{element}] is {analytic}, not {numeric}"
            );
        }
    }
    program
}

#[test]
fn every_op_has_the_gradient_of_its_value() {
    let without_gradient = "lt eq ge le ne argmax argmin max_indices min_indices all any zeros_like ones_like \
        full_like logical_not logical_and logical_or bitwise_not bitwise_and bitwise_or bitwise_and_ bitwise_or_ \
        item equal allclose number";
    let mut covered: BTreeSet<_> = without_gradient.split(' ').filter_map(Op::from_name).collect();
    for case in OPS {
        covered.extend(check(case).statements().map(|statement| statement.op));
    }
    for op in Op::ALL
        .iter()
        .filter(|op| !matches!(op.family(), Family::Create | Family::Training | Family::Program))
    {
        assert!(covered.contains(op), "no case has `{}`", op.name());
    }
}

#[test]
fn every_layer_has_the_gradient_of_its_value() {
    NETS.iter().for_each(|case| drop(check(case)));
    for kind in LayerKind::ALL {
        assert!(
            NETS.iter().any(|case| case.contains(kind.name())),
            "no case has `{}`",
            kind.name()
        );
    }
}
