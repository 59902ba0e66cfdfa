//! Programs as people type them. `tests/regressions/typed-expressions.shard` holds values to PyTorch's.

use shardcheck_model::{Cause, Program, Spelling};

use crate::{evaluate, program};

/// What the text is lowered to, after its mesh.
fn lowered(text: &str) -> String {
    let program = program(text);
    assert_eq!(program.validate(), Ok(()), "{program}");
    assert_eq!(Program::parse(&program.to_string()).as_ref(), Ok(&program));
    program.to_string().lines().skip(1).collect::<Vec<_>>().join("; ")
}

fn mistakes(text: &str) -> Vec<String> {
    let text = format!("mesh(dp=2)\n{}", text.replace("; ", "\n"));
    Program::mistakes(&text).iter().map(ToString::to_string).collect()
}

#[test]
fn a_line_becomes_statements_and_releases_its_temporaries() {
    let cases = [
        (
            "x = randn(2, 3); t1 = (x + 1).relu().sum(0)",
            "x = randn(2, 3); t2 = add(x, 1); t3 = relu(t2); t1 = sum(t3, 0); del t2; del t3",
        ),
        (
            "N, (A, B) = 2 * 3, (1, 2); w = distribute_tensor(torch.ones(N, B), mesh, [Shard(A)]).requires_grad_()",
            "w = full([6, 2], 1, dtype=float32, at=[Shard(1)], requires_grad=True)",
        ),
        (
            "x = randn(2, requires_grad=True); d = distribute_tensor(x, mesh)",
            "x = randn(2, requires_grad=True); t2 = detach(x); d = redistribute(t2, at=[Replicate()]); \
             d = detach(d, requires_grad=True); del t2",
        ),
        ("x = randn(2); x -= 1; x *= x", "x = randn(2); sub_(x, 1); mul_(x, x)"),
        (
            "for step in range(3, 11, 2):;  x = randn(step, 3);  y = x[1:, :2].view(x.size(0) - 1, -1)",
            "for step in range(4):;     x = randn(step * 2 + 3, 3);     t2 = slice(x, 0, 1);     \
             t3 = slice(t2, 1, None, 2);     y = view(t3, step * 2 + 3 - 1, -1);     del t2;     del t3",
        ),
    ];
    for (typed, expected) in cases {
        assert_eq!(lowered(typed), expected);
    }
}

#[test]
fn a_training_script_is_lowered_to_the_training_statements() {
    let script = r#"
"""A bug report."""
import os
import torch, torch.nn as nn
import torch.distributed as dist
from torch.distributed.fsdp import (fully_shard as shard, MixedPrecisionPolicy,)

def main() -> None:
    dist.init_process_group("nccl")
    rank = int(os.environ["LOCAL_RANK"])
    device = f"cuda:{rank}" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
    model = nn.Sequential(*[nn.Linear(4, 4, device=device) for _ in range(2)], checkpoint_wrapper(nn.ReLU(inplace=True))).to(device)
    model[0].requires_grad_(False)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    options = dict(mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    for layer in model:
        shard(layer, **options)
    model = shard(model, **options)
    model.set_gradient_divide_factor(2)
    optim = torch.optim.Adam(model.parameters(), lr=0.1)
    for step in range(4):
        optim.param_groups[0]["lr"] = 1 / (step + 1); model.zero_grad()
        for micro in range(2):
            model.set_requires_gradient_sync(micro == 1)
            model(torch.randn(2, 4)).sum().backward()
        optim.step()
        if rank == 0: print(f"{step=:3d} {{}}")
    dist.destroy_process_group()

if __name__ == "__main__":
    main()
"#;
    let expected = r#"mesh(dp=2, tp=2)
model = Sequential(Linear(4, 4), Linear(4, 4), ReLU(), recompute=[2])
freeze(model, 0)
parallelize(model, axis="tp", colwise=[0], rowwise=[1])
fully_shard(model, shard="dp", param_dtype=bfloat16, groups=[0, 1], divide_factor=2)
optim = AdamW(model, lr=0.1, weight_decay=0.0)
for step in range(4):
    set_lr(optim, 1 / (step + 1))
    zero_grad(optim)
    t3 = randn(2, 4)
    t4 = forward(model, t3)
    t5 = sum(t4)
    backward(t5, sync=False)
    t6 = randn(2, 4)
    t7 = forward(model, t6)
    t8 = sum(t7)
    backward(t8)
    step(optim)
"#;
    let program = Program::parse(script).unwrap();
    assert_eq!(program.validate(), Ok(()));
    let text = program.to_string();
    let kept: String =
        text.split_inclusive('\n').filter(|line| !line.starts_with("    del ")).collect();
    assert_eq!(kept, expected);
}

#[test]
fn names_mean_what_they_do_in_python() {
    let texts = [
        "a = tensor(1); b = tensor(2); a, b = b, a + b; expect(a, 2); expect(b, 3)",
        "a = tensor(1); b = tensor(2); a, b = b + 5, a + 1; expect(a, 7); expect(b, 2)",
        "a = tensor(1); b = a; b += 1; expect(a, 2); a = a * 5; expect(b, 2)",
        "a = b = tensor(1) + 1; a = a + 1; expect(b, 2)",
        "first = tensor(1); h = first; for i in range(3):;  h = h * 2; expect(h, 8); expect(first, 1)",
        "for i in range(3):;  n = i * 2; expect(tensor(n + i), 6)",
        "x = tensor(1); x = 5; expect(tensor(x), 5)",
        "low, high = arange(4).chunk(2); total = 0; for part in (low, high):;  total = total + part; expect(total, [2, 4])",
        "value, at = tensor([3, 9, 1]).min(dim=0); expect(value, 1); expect(at, 2)",
        "expect(tensor([1.0, 3.0]).var(unbiased=False), 1.0); expect(tensor([1.0, 3.0]).var(unbiased=True), 2.0)",
        "tensor = torch.ones(2); expect(tensor.sum() + tensor.pow(2)[0], 3.0)",
        "w = tensor(3.0); w.requires_grad = True; (w * w).backward(); expect(w.grad, 6.0); \
         w.grad = None; (w * 2).backward(); expect(w.grad, 2.0)",
        "w = tensor(3.0, requires_grad=True); for i in range(2):;  (w * w).backward();  \
         with torch.no_grad():;   for p in [w]:;    p -= 0.25 * p.grad; expect(w, -0.75); expect(w.grad, 9.0)",
        "w = tensor(3.0, requires_grad=True); with no_grad(): y = w * 2; assert not y.requires_grad",
        "x = DTensor.from_local(arange(2), mesh, [Shard(0)]); expect(x, [0, 1, 0, 1]); \
         expect(DTensor.from_local(ones(1), mesh, [Partial()]), [2.0]); \
         expect(DTensor.from_local(x.to_local(), x.device_mesh, x.placements), [0, 1, 0, 1])",
        "x = rand(50); assert ((x >= 0) & (x < 1)).all(); assert x.shape == (50,); \
         torch.testing.assert_close(x + 1e-7, x); assert torch.equal(x, x.full_tensor())",
    ];
    for text in texts {
        lowered(text);
        evaluate(&program(text));
    }
}

#[test]
fn a_mesh_may_be_written_as_in_pytorch() {
    for ranks in ["[[0, 1, 2], [3, 4, 5]]", "torch.arange(6).view(2, 3)"] {
        let text = format!("m = DeviceMesh('cpu', {ranks})\nm._flatten()");
        let printed = Program::parse(&text).unwrap().to_string();
        assert_eq!(printed, "mesh(dim0=2, dim1=3)\nmesh[\"dim0\", \"dim1\"]._flatten()\n");
    }
    for ranks in ["[1, 0]", "torch.arange(6).view(2, 3).T"] {
        let mistake = Program::parse(&format!("m = DeviceMesh('cpu', {ranks})")).unwrap_err();
        assert!(mistake.message.contains("in order"), "{mistake}");
    }
}

#[test]
fn an_assertion_can_fail() {
    for check in ["assert_close(x + 1e-3, x)", "assert torch.equal(x, -x)", "assert x[0] > 1"] {
        let program = program(&format!("x = ones(2); {check}"));
        assert!(std::panic::catch_unwind(|| evaluate(&program)).is_err(), "{check}");
    }
}

#[test]
fn stored_programs_that_are_no_python_keep_their_meaning() {
    let cases = [
        ("lambda = tensor(007); class = neg(lambda); not = neg(class)", 3),
        ("F = tensor(1.0, dtype=F.float32); y = F.relu(F); z = F.to(y, F.long)", 3),
        ("x = tensor(1); y = neg(torch.x)", 2),
        ("relu = Sequential(Linear(1, 2)); x = randn(3); y = relu(x); z = neg(y)", 4),
        ("i = tensor(1); for i in range(2):;    x = tensor(i);  y =\u{a0}neg(x); z = neg(i)", 4),
    ];
    for (text, statements) in cases {
        lowered(text);
        assert_eq!(program(text).statements().count(), statements, "{text}");
    }
}

#[test]
fn all_mistakes_come_in_one_go_and_none_that_follows_from_another() {
    let text = "x = randn(2, 3); a = x.sort(); b = a + 1; c = (x + 1; d = c * 2; e = x @ x; f = e[0]; \
        class Net:;  def forward(self): pass; n = Net(); g = x $ 2; (x * 2).sum(5); h = randn(2, sed=1)";
    assert_eq!(
        mistakes(text),
        [
            "3:7: `sort` is not supported; did you mean `sqrt`?",
            "5:5: this `(` is never closed",
            "7:7: matmul: [2, 3] and [2, 3] cannot be multiplied",
            "9:1: `class` is not supported",
            "12:7: unexpected character '$'",
            "13:9: sum: dim 5 is out of the range -2..=1",
            "14:14: randn: unknown keyword `sed`; did you mean `seed`?",
        ]
    );
    assert_eq!(
        mistakes("x = randn(2); x[0].add_(1)"),
        ["3:6: add_: `x[0]` counts as a view; clone it first"]
    );
}

#[test]
fn what_cannot_be_said_is_refused_rather_than_dropped() {
    let cases = [
        ("y = torch.einsum('i->', x)", "`einsum` is not supported"),
        ("print(f'{x.cos()}')", "`cos` is not supported"),
        ("x[0] = 1", "assigning to an index is not supported"),
        ("y = x[[0, 1]]", "a list is not supported as an index here"),
        ("y = x % 2", "`%` is not supported on tensors"),
        ("y = x.to(torch.float16)", "`float16` is not supported"),
        ("if x.sum() > 0:;  y = -x", "a condition on a tensor is not supported"),
        ("if dist.get_rank() == 0:;  y = -x", "a condition on `get_rank()` is not supported"),
        ("import numpy as np; y = np.ones(2)", "`np` is from `numpy`, which is not supported"),
        ("def main():;  y = -x", "`main` is never called"),
        ("def main():;  main(); main()", "calls nest more than"),
        ("x.sum", "`sum` is a method"),
        ("y = q + 1", "`q` is not defined"),
        ("y = relu(q + 1)", "`q` is not defined"),
        ("x.sum().backward(); x.grad.mul_(2)", "changing a gradient is not supported"),
        ("n = 1; for i in range(3):;  y = x * n;  n += 1", "a constant that the loop changes"),
        ("xs = [x]; x = -x; y = cat(xs)", "`x`, which has been reassigned"),
        (
            "x = x.detach(); for i in range(3):;  y = x.chunk(2);  x = cat([x, x])",
            "whose shape changes",
        ),
        (
            "for i in range(99):;  z = randn(i % 50 // 49 + 2);  y = z.chunk(2)",
            "whose shape changes",
        ),
        ("net = nn.Linear(2, 2); fully_shard(net[0])", "end with `fully_shard(net)`"),
        (
            "net = nn.Linear(2, 2); net.bias.data.zero_()",
            "`.zero_` is not supported on a layer's parameter",
        ),
        ("g = torch.autograd.grad(x, x)", "`autograd` is not supported"),
        ("assert_close(x.to_local(), x)", "the shape of one rank's part"),
        ("opt = AdamW([x])", "only on a net's `.parameters()`"),
        ("assert x.ndim == 2", "this assertion does not hold"),
    ];
    for (text, expected) in cases {
        let found = mistakes(&format!("x = randn(2, requires_grad=True); {text}"));
        assert!(matches!(&found[..], [only] if only.contains(expected)), "{text}: {found:?}");
    }
}

/// The text after the lines with which a Python script starts.
fn as_python(text: &str) -> String {
    let start = "import torch; mesh = init_device_mesh('cpu', (2,)); x = torch.tensor([[1.0, 2.0], [3, 4]]); \
        w = torch.tensor([1.0, 2.0], requires_grad=True)";
    format!("{start}; {text}").replace("; ", "\n")
}

#[test]
fn forms_that_are_easily_misread_have_pythons_meaning() {
    for text in [
        "(w * float(w.sum())).sum().backward(); expect(w.grad, [3.0, 3.0])",
        "a = torch.randn(4); b = a.clone(); a = torch.randn(4); assert not torch.equal(a, b)",
        "torch.manual_seed(0); a = torch.randn(4); torch.manual_seed(0); assert torch.equal(a, torch.randn(4))",
        "torch.manual_seed(1); for i in range(3):;  a = torch.randn(2) * 1; torch.manual_seed(1); \
         for j in range(3):;  b = torch.randn(2); assert torch.equal(a, b)",
        "torch.manual_seed(0); a = nn.Linear(2, 3); torch.manual_seed(0); b = nn.Linear(2, 3); \
         assert torch.equal(a(x), b(x)); assert not torch.equal(a(x), nn.Linear(2, 3)(x))",
        "assert x.shape != [2, 2] and x.shape == (2, 2)",
        "expect(x.long() * x.sum().item(), [[10.0, 20.0], [30.0, 40.0]]); expect(x.long() * int(x.long().max()), [[4, 8], [12, 16]])",
        "expect(nn.LayerNorm(2, eps=0.0)(x), [[-1.0, 1.0], [-1.0, 1.0]])",
        "y = x; y @= x; expect(x, [[1.0, 2.0], [3.0, 4.0]])",
        "n = 1; for i in range(0):;  n = 2; assert n == 1",
        "relu = nn.Linear(2, 1); assert relu(x).shape == (2, 1)",
        "nn.ReLU(inplace=True)(x.sub_(2)); expect(x, [[0.0, 0.0], [1.0, 2.0]])",
    ] {
        evaluate(
            &Program::parse(&as_python(text)).unwrap_or_else(|error| panic!("{text}: {error}")),
        );
    }
}

#[test]
fn forms_whose_meaning_we_cannot_give_are_refused_by_name() {
    let cases = [
        ("r = sum(x)", "Python's own `sum`"),
        ("r = torch.linalg.norm(x, 2)", "a matrix norm"),
        ("r = x.t().view(-1)", "use `reshape`"),
        (
            "w.sum().backward(); g = w.grad; w.sum().backward(); r = g + 0",
            "a later backward has added to",
        ),
        ("w.sum().backward(); g = w.grad; g *= 2", "changing a gradient"),
        (
            "d = w.detach(); with torch.no_grad(): w -= 1; r = d + 0",
            "whose memory, gradient or graph it shares",
        ),
        ("a = [1]; b = a; b += [2]", "a list that something else refers to"),
        ("r = torch.ones(2, dtype=float)", "Python's own `float`"),
        ("r = x.max(0) + 1", "a pair of `.values` and `.indices`"),
        ("dist.get_rank() == 0 and x.add_(1)", "a condition on"),
        ("if dist.get_rank() == 0: print(x.add_(1))", "a condition on"),
        (
            "r = x.to(torch.bfloat16 if torch.cuda.is_available() else torch.float32)",
            "a choice that depends on",
        ),
        ("layers = [nn.Linear(2, 2)]; r = layers[0](layers[0](x))", "using one `Linear` twice"),
        ("net = nn.Linear(2, 2); p = net.parameters(); SGD(p); SGD(p)", "only once"),
        ("import sys; sys.exit()", "`.exit` is not supported"),
        (
            "for i in range(2):;  a = torch.randn(2);  torch.manual_seed(0)",
            "before its first random numbers",
        ),
    ];
    for (text, expected) in cases {
        let found: Vec<_> =
            Program::mistakes(&as_python(text)).iter().map(ToString::to_string).collect();
        assert!(matches!(&found[..], [only] if only.contains(expected)), "{text}: {found:?}");
    }
}

#[test]
fn a_target_runs_the_op_that_was_written() {
    let text = "x = randn(2, 2); y = x.view(4); y = x.triu(); y = rms_norm(x, [2]); n = x.sum().item(); y = x[0]; y = 2 - x";
    let program = program(text);
    let ops: Vec<_> =
        program.statements().map(|it| it.op.name()).filter(|&it| it != "del").collect();
    assert_eq!(ops, ["randn", "view", "triu", "rms_norm", "sum", "item", "select", "rsub"]);
}

#[test]
fn a_short_text_cannot_stand_for_a_huge_program() {
    let doubled = |start: &str, line: &str| format!("a = {start}; {}", [line; 60].join("; "));
    let texts = [
        doubled("[1]", "a = a + a"),
        doubled("[1]", "a = [a, a]"),
        doubled("[1]", "a = [a]"),
        format!("for i in range(2):;  {}", doubled("i", " a = a + a")),
        "x = arange(10 ** 12)".to_owned(),
        "x = eye(4000)".to_owned(),
        "x = [0] * 10 ** 12".to_owned(),
        "x = randn(10 ** 7).unbind()".to_owned(),
        "x = randn(4 ** 7).unbind()".to_owned(),
        "for i in range(9):;  for j in range(10 ** 5):;   for k in range(10 ** 5): pass".to_owned(),
        format!("x = randn(1){}", ".neg()".repeat(100_000)),
        (0..1000).map(|depth| format!("{}with no_grad():\n", " ".repeat(depth))).collect(),
    ];
    for text in texts {
        let mistake =
            Program::parse(&format!("mesh(dp=2)\n{}", text.replace("; ", "\n"))).unwrap_err();
        assert_eq!(mistake.cause, Cause::Limit, "{mistake}");
    }
}

#[test]
fn each_statement_knows_its_expression() {
    let text = "mesh(dp=2)\nx = randn(2)\ny = (x * 2).mean() + 1\n";
    let spans: Vec<_> = shardcheck_model::SourceMap::parse(text)
        .1
        .spans
        .into_iter()
        .map(|bytes| &text[bytes])
        .collect();
    assert_eq!(spans[..4], ["randn(2)", "x * 2", "(x * 2).mean()", "(x * 2).mean() + 1"]);
    assert_eq!(spans.len(), Program::parse(text).unwrap().statements().count());
}

#[test]
fn every_spelling_is_tested() {
    let tests = [
        include_str!("typed.rs"),
        include_str!("../../../tests/regressions/typed-expressions.shard"),
    ];
    lowered(
        "x = ones(2).cuda(0); y = nn.Parameter(randn_like(x)); rand_like(x).square_().clip_(0, 1); z = x.ge(1).logical_and(x.le(1).logical_or(x.ne(1))).logical_not(); assert allclose(x, x)",
    );
    for spelling in Spelling::ALL {
        let call = format!("{}(", spelling.name());
        assert!(tests.iter().any(|text| text.contains(&call)), "{call}");
    }
}
