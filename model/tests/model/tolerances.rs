//! What the comparison accepts and what it refuses.

use shardcheck_model::{Allowances, Evaluator, Mismatch, Subject};

use crate::{evaluate, program};

/// Shows the model its own value of `subject`, changed by `change` and rounded to the dtype.
fn observe(
    model: &mut Evaluator,
    subject: &Subject,
    change: impl Fn(f64) -> f64,
) -> Result<(), Mismatch> {
    let mut seen = model.expected(subject).unwrap();
    seen.values = seen.values.iter().map(|&value| seen.dtype.round(change(value))).collect();
    model.compare(subject, Some(&seen.into()))
}

fn refuses_a_thousandth(model: &mut Evaluator, subject: &Subject, context: &str) {
    assert!(observe(model, subject, |value| value * 1.001).is_err(), "{context}: {subject}");
    assert_eq!(observe(model, subject, |value| value), Ok(()), "{context}: {subject}");
}

fn y() -> Subject {
    Subject::Tensor("y".into())
}

#[test]
fn a_thousandth_is_caught_in_values_and_gradients_on_eight_ranks() {
    let unary =
        ["gelu", "silu", "tanh", "sigmoid", "exp", "sum", "mean", "prod", "var", "vector_norm"]
            .map(|op| format!("{op}(x)"));
    let others = [
        "div(x, 3)",
        "pow(x, 3)",
        "matmul(x, x)",
        "softmax(x, 0)",
        "layer_norm(x, 4)",
        "cumsum(x, 1)",
    ];
    for call in unary
        .iter()
        .map(String::as_str)
        .chain(others)
        .chain(["scaled_dot_product_attention(x, x, x)"])
    {
        let text = format!(
            "mesh(dp=8); x = randn([4, 4], at=[Partial()], requires_grad=True); y = {call}"
        );
        let mut model = evaluate(&program(&text));
        refuses_a_thousandth(&mut model, &y(), call);
        let upstream =
            format!("{text}; g = randn({:?}); backward(y, g)", model.value("y").unwrap().shape);
        refuses_a_thousandth(
            &mut evaluate(&program(&upstream)),
            &Subject::LeafGradient("x".into()),
            call,
        );
    }
}

#[test]
fn a_thousandth_is_caught_through_deep_nets() {
    let nets = [
        ("Linear(256, 256), repeat=40", "[4, 256]"),
        ("TransformerBlock(16, 2, 32)", "[3, 5, 16]"),
    ];
    for (layers, shape) in nets {
        let text = format!(
            "net = Sequential({layers}); x = randn({shape}); y = forward(net, x); backward(y, x)"
        );
        let mut model = evaluate(&program(&text));
        refuses_a_thousandth(&mut model, &y(), layers);
        refuses_a_thousandth(
            &mut model,
            &Subject::ParameterGradient { net: "net".into(), index: 0 },
            layers,
        );
        assert_eq!(model.counts().unchecked, 0);
    }
}

#[test]
fn cancellation_is_measured_against_the_terms() {
    let mut model = evaluate(&program("x = tensor([1e6, 1.0, -1e6]); y = sum(x)"));
    assert!(observe(&mut model, &y(), |_| 100.0).is_err());
    assert_eq!(observe(&mut model, &y(), |_| 1.0625), Ok(()));
    assert_eq!(model.value("y").unwrap().values, [1.0625]);
}

#[test]
fn a_near_tie_may_go_either_way_and_an_exact_tie_may_not() {
    let flips =
        |text: &str| observe(&mut evaluate(&program(text)), &y(), |truth| 1.0 - truth).is_ok();
    assert!(flips("x = tensor([0.1, 0.2]); s = sum(x); y = gt(s, 0.3)"));
    assert!(!flips("x = tensor([0.1, 0.2]); s = sum(x); y = gt(s, 0.31)"));
    assert!(!flips("x = tensor(0.3); y = gt(x, 0.3)"));
    assert!(!flips("mesh(dp=2, tp=3); x = tensor(0.3, at=[Partial(), Partial()]); y = eq(x, 0.3)"));
    assert!(!flips("x = tensor([0.3, 0.3], dtype=bfloat16, at=[Partial('avg')]); y = argmax(x)"));
}

#[test]
fn what_leaves_the_range_is_counted_as_unchecked() {
    for text in [
        "x = tensor([100.0, 1.0]); y = exp(x)",
        "x = tensor([0.0, 1.0]); y = div(1, x)",
        "x = tensor([1000000000, 3]); y = mul(x, x)",
    ] {
        let mut model = evaluate(&program(text));
        assert!(observe(&mut model, &y(), |value| value + 1.0).is_err(), "{text}");
        assert_eq!(
            observe(&mut model, &y(), |value| if value < 10.0 { value } else { -5.0 }),
            Ok(()),
            "{text}"
        );
        assert_eq!((model.counts().checked, model.counts().unchecked), (1, 1), "{text}");
    }
    assert!(observe(&mut evaluate(&program("y = tensor(1.0)")), &y(), |_| f64::NAN).is_err());
}

#[test]
fn each_allowance_admits_only_its_own_case() {
    let clamp = "x = tensor(1.0, requires_grad=True); y = clamp(x, max=1); backward(y)";
    let norm = "x = full([64], 1.0, dtype=bfloat16, at=[Shard(0)]); y = vector_norm(x)";
    let admits = |allowances, text: &str, subject: &Subject, seen: f64| {
        let program = program(text);
        let mut model = Evaluator::new(&program.mesh);
        model.allow(allowances);
        program.instructions(0).for_each(|each| drop(model.apply(&each.unwrap()).unwrap()));
        observe(&mut model, subject, |_| seen).is_ok()
    };
    for (slope, parts) in [(false, false), (true, false), (false, true)] {
        let mut allowances = Allowances::default();
        (allowances.either_slope_at_clamp_bound, allowances.rounded_norm_parts) = (slope, parts);
        assert_eq!(admits(allowances, clamp, &Subject::LeafGradient("x".into()), 0.0), slope);
        assert_eq!(admits(allowances, norm, &y(), 8.0625), parts);
    }
    // The exact gradient is 20, from which a running total in bfloat16 drifts.
    for call in [
        "embedding(randint(1, [200]), w)",
        "layer_norm(full([200, 1, 1], 1, dtype=bfloat16), [1, 1], bias=w)",
    ] {
        let text = format!(
            "w = full([1, 1], 1, dtype=bfloat16, requires_grad=True); backward(sum({call} * 0.1))"
        );
        for is_allowed in [false, true] {
            let mut allowances = Allowances::default();
            allowances.narrow_gradient_sums = is_allowed;
            assert_eq!(
                admits(allowances, &text, &Subject::LeafGradient("w".into()), 23.5),
                is_allowed,
                "{call}"
            );
        }
    }
}

/// Each figure is what PyTorch 2.10 gives on the CPU.
#[test]
fn pytorchs_bfloat16_intermediates_are_accepted() {
    let gradient = Subject::LeafGradient("w".into());
    let leaf = |value| format!("w = tensor({value}, requires_grad=True)");
    let cases = [
        ("a = half([-2.0]); b = half([0.4820847]); y = mse_loss(a, b)".to_owned(), y(), 6.1875),
        ("a = half([-11.5554]); y = pow(a, 3)".to_owned(), y(), -1552.0),
        (
            format!("{}; a = half(-0.590078); y = pow(w, a); backward(y)", leaf(0.36206853)),
            gradient.clone(),
            -2.9779277,
        ),
        (
            format!(
                "{}; y = half(-0.117403); mul_(y, w); g = half(-2.15583); backward(y, g)",
                leaf(-0.6929436)
            ),
            gradient,
            0.25195313,
        ),
    ];
    for (text, subject, seen) in cases {
        let text = text.replace("half(", "tensor(dtype=bfloat16, data=");
        assert_eq!(observe(&mut evaluate(&program(&text)), &subject, |_| seen), Ok(()), "{text}");
    }
}
