//! What the checker knows and refuses without values.

use shardcheck_model::{Cause, Checker, DType};

use crate::program;

const TENSORS: &str = "f = randn([2, 3]); h = randn([3], dtype=bfloat16); n = randint(3, [2, 3]); b = gt(f, 0); \
    s = randn([]); k = tensor(2); e = randn([0, 3]); w = randn([2, 3], requires_grad=True); p = scalar_tensor(2.0); \
    net = Sequential(Linear(3, 4), ReLU(), Linear(4, 3))";

/// The checker before the last statement, and what it says to that one.
fn last(text: &str) -> (Checker, Result<Checker, Cause>) {
    let program = program(&format!("{TENSORS}; {text}"));
    let mut instructions: Vec<_> = program.instructions(0).map(Result::unwrap).collect();
    let last = instructions.pop().unwrap();
    let mut checker = Checker::new(&program.mesh);
    instructions
        .iter()
        .for_each(|each| checker.apply(each).unwrap_or_else(|error| panic!("{text}: {error}")));
    let mut after = checker.clone();
    let outcome = after.apply(&last);
    assert!(
        outcome.is_ok() || format!("{after:?}") == format!("{checker:?}"),
        "{text} changed the checker"
    );
    (checker, outcome.map(|()| after).map_err(|error| error.cause))
}

#[test]
fn shapes_and_dtypes_are_pytorchs() {
    use DType::{BFloat16, Bool, Float32, Int64};
    let cases: [(&str, &[usize], DType); 22] = [
        ("add(f, h)", &[2, 3], Float32),
        ("add(h, s)", &[3], BFloat16),
        ("mul(h, p)", &[3], BFloat16),
        ("mul(n, h)", &[2, 3], BFloat16),
        ("add(n, s)", &[2, 3], Float32),
        ("add(n, 0.5)", &[2, 3], Float32),
        ("add(b, 1)", &[2, 3], Int64),
        ("add(b, k)", &[2, 3], Int64),
        ("mul(b, True)", &[2, 3], Bool),
        ("div(n, 2)", &[2, 3], Float32),
        ("exp(b)", &[2, 3], Float32),
        ("clamp(n, max=0.5)", &[2, 3], Float32),
        ("where(b, 1, h)", &[2, 3], BFloat16),
        ("sum(b, -1, True)", &[2, 1], Int64),
        ("sum(s, -1)", &[], Float32),
        ("amax(e, 1)", &[0], Float32),
        ("argmax(f, keepdim=True)", &[1, 1], Int64),
        ("cat([n, e, b])", &[4, 3], Float32),
        ("stack([s, k], -1)", &[2], Float32),
        ("expand(h, 2, -1)", &[2, 3], BFloat16),
        ("embedding(n, e)", &[2, 3, 3], Float32),
        ("forward(net, e, skip=[2])", &[0, 4], Float32),
    ];
    for (call, shape, dtype) in cases {
        let checker =
            last(&format!("y = {call}")).1.unwrap_or_else(|cause| panic!("{call}: {cause:?}"));
        let result = checker.tensor("y").unwrap();
        assert_eq!((&result.shape[..], result.dtype), (shape, dtype), "{call}");
    }
}

#[test]
fn what_every_runtime_must_refuse() {
    let cases = [
        (
            Cause::Shape,
            &["add(f, e)", "matmul(f, f)", "reshape(f, [4, -1])", "max(e)", "narrow(f, 1, 2, 2)"][..],
        ),
        (
            Cause::Shape,
            &["cat([f, h])", "expand(f, [4, 3])", "add_(s, f)", "backward(w)", "forward(net, s)"],
        ),
        (
            Cause::Dim,
            &[
                "sum(f, 2)",
                "sum(f, [0, -2])",
                "permute(f, [0])",
                "unsqueeze(s, 1)",
                "softmax(f, -3)",
            ],
        ),
        (
            Cause::DType,
            &[
                "mean(n)",
                "neg(b)",
                "sub(f, b)",
                "matmul(f, h)",
                "add_(n, 0.5)",
                "where(f, 1, 2)",
                "pow(n, -1)",
            ],
        ),
        (
            Cause::Placement,
            &["randn([], at=[Shard(0)])", "redistribute(f, [Replicate(), Shard(0)])"],
        ),
    ];
    for (cause, texts) in cases {
        assert!(cause.binds_runtimes());
        texts.iter().for_each(|text| assert_eq!(last(text).1.err(), Some(cause), "{text}"));
    }
}

#[test]
fn what_only_the_language_refuses() {
    let pass = "y = forward(net, f); l = sum(y)";
    let texts = [
        "add(p, 1)",
        "randint(3, [2], at=[Partial('avg')])",
        "add_(w, 1)",
        "v = flip(f, 0); add_(v, 1)",
        "v = detach(f); u = flip(v, 0); del v; add_(f, 1)",
        "y = mul(w, f); add_(f, 1)",
        "y = exp(w); add_(y, 1)",
        "grad(w)",
        "y = neg(w); l = sum(y); m = mean(y); backward(l); backward(m)",
        "o = SGD(net); freeze(net, 0)",
        "fully_shard(net); parallelize(net, 'dp')",
        "tie(net, 0, 2)",
        "load(net)",
        "o = SGD(net); save(net, o); a = AdamW(net); load(net, a)",
        &format!("o = SGD(net); {pass}; step(o); backward(l)"),
        &format!("fully_shard(net); o = SGD(net); {pass}; backward(l, sync=False); step(o)"),
    ];
    for text in texts {
        assert_eq!(last(text).1.err(), Some(Cause::Language), "{text}");
    }
    assert!(!Cause::Language.binds_runtimes());
}

#[test]
fn a_tensor_can_change_again_once_nothing_needs_it() {
    let texts = [
        "v = flip(f, 0); del v",
        "y = mul(w, f); del y",
        "y = mul(w, f); backward(y, f)",
        "y = add(w, f)",
    ];
    for text in texts {
        assert!(last(&format!("{text}; add_(f, 1)")).1.is_ok(), "{text}");
    }
    assert!(last("add_(f, w)").1.unwrap().tensor("f").unwrap().requires_grad);
}

#[test]
fn the_state_does_not_grow_with_the_steps() {
    let size = |steps: u32| {
        let body = "net = Sequential(Linear(3, 3));  o = AdamW(net);  y = forward(net, w);  backward(y, f);  f = detach(y)";
        format!("{:?}", last(&format!("for i in range({steps}):;  {body}")).0).len()
    };
    assert_eq!(size(300), size(900));
}

#[test]
fn repetition_is_read_from_the_text() {
    let cases = [
        ("y = mul(x, 1 / (i + 1))", Some((1, 1))),
        ("y = randn([i % 4 + 1, (i * i) % 6], seed=i)", Some((12, 12))),
        ("y = randn([i // 3 % 2])", Some((6, 6))),
        ("x = transpose(x, 0, 1)", Some((0, 2))),
        ("y = randn([i + 2])", None),
        ("y = tril(x, i)", None),
        ("x = cat([x, x])", None),
    ];
    for (body, expected) in cases {
        let repetition =
            program(&format!("x = randn([1, 2]); for i in range(5):;  {body}")).repetition();
        assert_eq!(repetition.map(|found| (found.first_step, found.period)), expected, "{body}");
    }
}
