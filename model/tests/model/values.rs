//! Values and gradients at ties and kinks, and the training statements, against figures worked out by formula.

use shardcheck_model::{Cause, Evaluator, Mismatch, Subject};

use crate::{evaluate, program};

const X: &str = "x = tensor([[1.0, -2.0, 3.0], [3.0, 0.0, 3.0]], requires_grad=True); n = tensor([[2, 0], [1, -3]])";

#[test]
fn ops_give_their_values() {
    let cases = [
        ("to(x, bool)", "[[True, True, True], [True, False, True]]"),
        ("tensor([2.7, -2.7], dtype=int64)", "[2, -2]"),
        ("tensor([1.00390625, 1.01171875], dtype=bfloat16)", "[1.0, 1.015625]"),
        ("sub(1, n, alpha=2)", "[[-3, 1], [-1, 7]]"),
        ("pow(n, 3)", "[[8, 0], [1, -27]]"),
        ("div(n, 4)", "[[0.5, 0.0], [0.25, -0.75]]"),
        ("clamp(n, 2, 1)", "[[1, 1], [1, 1]]"),
        ("gelu(x)", "[[0.8413447, -0.04550026, 2.9959503], [2.9959503, 0.0, 2.9959503]]"),
        ("prod(n, 1)", "[0, -3]"),
        ("argmax(x, 1)", "[2, 0]"),
        ("argmax(x)", "2"),
        ("var(x, 1)", "[6.333333, 3.0]"),
        ("vector_norm(x, 1, 0)", "[4.0, 2.0, 6.0]"),
        ("all(n, 1)", "[False, True]"),
        ("cumsum(n, 0)", "[[2, 0], [3, -3]]"),
        ("flip(n, [0, 1])", "[[-3, 1], [0, 2]]"),
        ("tril(n, -1)", "[[0, 0], [1, 0]]"),
        ("narrow(x, 1, -2, 1)", "[[-2.0], [0.0]]"),
        ("narrow(x, 0, 2, 0)", "[]"),
        ("cat([n, n], 1)", "[[2, 0, 2, 0], [1, -3, 1, -3]]"),
        ("matmul(n, n)", "[[4, 0], [-1, 9]]"),
        ("linear(x, x)", "[[14.0, 12.0], [12.0, 18.0]]"),
        ("softmax(x, 0)", "[[0.1192029, 0.1192029, 0.5], [0.8807971, 0.8807971, 0.5]]"),
        (
            "layer_norm(x, 3, eps=0)",
            "[[0.1622214, -1.2977714, 1.1355499], [0.7071068, -1.4142136, 0.7071068]]",
        ),
        (
            "scaled_dot_product_attention(x, x, x, is_causal=True, scale=0)",
            "[[1.0, -2.0, 3.0], [2.0, -1.0, 3.0]]",
        ),
    ];
    for (call, literal) in cases {
        evaluate(&program(&format!("{X}; y = {call}; expect(y, {literal})")));
    }
}

#[test]
fn ties_and_kinks_follow_pytorch() {
    let cases = [
        ("max(x)", "[[0.0, 0.0, 1 / 3], [1 / 3, 0.0, 1 / 3]]"),
        ("max(x, 1)", "[[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]"),
        ("amax(x, 1)", "[[0.0, 0.0, 1.0], [0.5, 0.0, 0.5]]"),
        ("minimum(x, 1)", "[[0.5, 1.0, 0.0], [0.0, 1.0, 0.0]]"),
        ("clamp(x, 0, 1)", "[[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]"),
        ("relu(x)", "[[1.0, 0.0, 1.0], [1.0, 0.0, 1.0]]"),
        ("abs(x)", "[[1.0, -1.0, 1.0], [1.0, 0.0, 1.0]]"),
    ];
    for (call, literal) in cases {
        evaluate(&program(&format!(
            "{X}; y = {call}; l = sum(y); backward(l); g = grad(x); expect(g, {literal})"
        )));
    }
}

#[test]
fn expect_can_fail() {
    for literal in ["[1.0, 2.001]", "[1, 2]", "[[1.0, 2.0]]"] {
        let program = program(&format!("x = tensor([1.0, 2.0]); expect(x, {literal})"));
        let [create, expect] = [0, 1].map(|index| program.before[index].bind(None, 0).unwrap());
        let mut model = Evaluator::new(&program.mesh);
        model.apply(&create).unwrap();
        assert!(model.expect(&expect).is_err(), "{literal}");
    }
}

#[test]
fn an_index_out_of_range_changes_nothing() {
    let mut model = evaluate(&program(X));
    let error =
        model.apply(&program("x = embedding(n, x)").before[0].bind(None, 0).unwrap()).unwrap_err();
    assert_eq!(error.cause, Cause::Index);
    assert_eq!(model.value("x").unwrap().shape, [2, 3]);
}

/// The one weight of a net whose gradient is 2 after each `{pass}`.
fn weight_after(training: &str) -> f64 {
    let start = "net = Sequential(Linear(1, 1, bias=False)); fully_shard(net); x = tensor([2.0])";
    let text = format!("{start}; {training}").replace("{pass}", "y = forward(net, x); backward(y)");
    evaluate(&program(&text))
        .expected(&Subject::Parameter { net: "net".into(), index: 0 })
        .unwrap()
        .values[0]
}

#[test]
fn optimizers_follow_their_formulas() {
    let start = weight_after("");
    let adam_second = (0.5 * 1.0 + 0.5 * 4.0) / 0.75 / f64::sqrt((0.5 * 2.0 + 0.5 * 16.0) / 0.75);
    let cases = [
        ("o = SGD(net, 0.1, weight_decay=0.5); {pass}; step(o)", start - 0.1 * (2.0 + 0.5 * start)),
        ("o = SGD(net, 0.1, 0.5); {pass}; step(o); set_lr(o, 1); step(o)", start - 0.2 - 3.0),
        ("o = SGD(net, 1); {pass}; zero_grad(o); step(o)", start),
        (
            "o = SGD(net, 1); y = forward(net, x); backward(y, sync=False); {pass}; step(o)",
            start - 4.0,
        ),
        (
            "o = SGD(net, 1); {pass}; n = clip_grad_norm_(net, 0.5); expect(n, 2.0); step(o)",
            start - 0.5,
        ),
        (
            "o = SGD(net, 1, 0.5); {pass}; step(o); save(net, o); step(o); load(net, o); step(o)",
            start - 5.0,
        ),
        ("o = AdamW(net, 0.1); {pass}; step(o)", start * 0.999 - 0.1),
        (
            "o = AdamW(net, 1, (0.5, 0.5), 0, 0); step(o); {pass}; step(o); {pass}; step(o)",
            start - 1.0 - adam_second,
        ),
    ];
    for (training, expected) in cases {
        assert!((weight_after(training) - expected).abs() < 1e-6, "{training}");
    }
}

#[test]
fn missing_gradients_are_observed_too() {
    let net = "net = Sequential(Linear(3, 3, bias=False), repeat=3); freeze(net, 0)";
    let mut model = evaluate(&program(&format!(
        "{X}; u = randn([1], requires_grad=True); {net}; y = forward(net, x, skip=[1])"
    )));
    let subjects =
        model.apply(&program("backward(y, x)").before[0].bind(None, 0).unwrap()).unwrap();
    let missing: Vec<_> = subjects
        .iter()
        .map(|subject| (subject.to_string(), model.compare(subject, None)))
        .collect();
    let expected = [
        ("the gradient of u", Ok(())),
        ("the gradient of x", Err(Mismatch::Missing)),
        ("the gradient of parameter 0 of net", Ok(())),
        ("the gradient of parameter 1 of net", Ok(())),
        ("the gradient of parameter 2 of net", Err(Mismatch::Missing)),
    ];
    assert_eq!(missing, expected.map(|(subject, outcome)| (subject.to_owned(), outcome)));
}
