//! What no oracle can see: that the runtime takes the cheapest of several right ways, and that its
//! census counts no less than there is.

use shardcheck::{Measured, Options, Verdict, Verifier};
use shardcheck_model::Program;

/// The bytes of a 64×64 tensor, and of one row.
const WHOLE: f64 = 16_384.0;
const ROW: f64 = 256.0;

const OPERANDS: &str = r#"mesh(dp=2)
rows = randn([64, 64], at=[Shard(0)])
columns = randn([64, 64], at=[Shard(1)])
pending = randn([64, 64], at=[Partial("sum")])
replica = randn([64, 64])
short = randn([4, 64], at=[Shard(0)])
half = randn([32, 64], at=[Shard(0)])
row = randn([64], at=[Shard(0)])
pending_row = randn([64], at=[Partial("sum")])
column = randn([100, 1], at=[Shard(0)])
pending_column = randn([50, 1], at=[Partial("sum")])
mask = gt(replica, 0)
"#;

fn measure(before: &str, statement: &str) -> Measured {
    let program =
        Program::parse(&format!("{before}for i in range(2):\n    {statement}\n")).unwrap();
    let outcome = Verifier::new(Options::default()).leak(&program, None, &|_| {});
    assert_eq!(outcome.verdict, Verdict::Pass, "{statement}");
    outcome.measured
}

/// The sizes of the collectives that one call takes.
fn moved(before: &str, call: &str) -> f64 {
    measure(before, &format!("result = {call}")).collective_bytes_per_step.unwrap()
}

#[test]
fn an_op_moves_its_cheapest_operand() {
    for (statement, bytes) in [
        ("add(rows, replica)", 0.0),
        ("add(pending, replica)", 0.0),
        ("matmul(columns, rows)", 0.0),
        ("div(pending, replica)", 0.0),
        ("div(replica, pending)", WHOLE),
        ("add(rows, columns)", WHOLE / 2.0),
        ("add(rows, row)", ROW),
        ("add(row, rows)", ROW),
        ("add(pending, rows)", WHOLE),
        ("add(rows, pending_row)", ROW),
        ("add(pending, row)", 0.0),
        ("mul(pending, row)", ROW),
        ("mul(pending, pending_row)", ROW),
        ("mul(pending_row, pending)", ROW),
        ("mul(pending_row, column)", 400.0),
        ("add(row, pending_column)", 200.0),
        ("where(mask, pending, pending)", 0.0),
        ("matmul(short, rows)", 2.0 * ROW),
        ("matmul(half, columns)", WHOLE / 2.0),
        ("stack([columns, rows, rows])", WHOLE / 2.0),
    ] {
        assert_eq!(moved(OPERANDS, statement), bytes, "{statement}");
    }
}

#[test]
fn a_redistribution_shrinks_the_data_first_and_moves_nothing_twice() {
    for (from, to, bytes) in [
        (r#"Partial("sum"), Replicate()"#, "Replicate(), Shard(0)", WHOLE / 2.0),
        (r#"Partial("sum"), Partial("sum")"#, "Shard(0), Replicate()", WHOLE * 1.5),
        (r#"Shard(0), Partial("sum")"#, "Replicate(), Replicate()", WHOLE * 1.5),
        (r#"Partial("sum"), Partial("avg")"#, r#"Partial("sum"), Replicate()"#, WHOLE),
        (r#"Partial("max"), Partial("max")"#, r#"Partial("max"), Replicate()"#, WHOLE),
        ("Shard(0), Shard(0)", "Shard(0), Replicate()", WHOLE / 2.0),
        ("Shard(0), Shard(1)", "Shard(0), Shard(0)", WHOLE / 4.0),
        ("Shard(0), Replicate()", r#"Partial("sum"), Shard(1)"#, 0.0),
    ] {
        let before = format!("mesh(dp=2, tp=2)\nx = randn([64, 64], at=[{from}])\n");
        assert_eq!(moved(&before, &format!("redistribute(x, at=[{to}])")), bytes, "{from} to {to}");
    }
}

#[test]
fn the_census_is_exact_and_the_cache_fills_to_its_limit() {
    let before = "mesh(dp=2)\nlimits(cache_entries=2)\nx = randn([4, 4, 4])\n";
    let measured = measure(before, "y = sum(x, dim=i % 3)");
    // The two tensors, and in each entry the input as given, the input as needed and the result.
    let counts = [measured.cache_entries, measured.specs, measured.spec_references];
    assert_eq!(counts.map(|held| held.live), [2, 2, 2 + 2 * 3]);
}

#[test]
fn a_cached_decision_is_not_made_again() {
    // Both ops keep the spec of `x`, so only their decisions can cost more when they are evicted.
    let allocations = |entries| {
        let before = format!("mesh(dp=1)\nlimits(cache_entries={entries})\nx = randn([4])\n");
        measure(&before, "y = neg(x)\n    z = abs(x)").allocations_per_step.unwrap()
    };
    assert!(allocations(2) < allocations(1));
}

#[test]
fn only_fused_adamw_updates_in_one_op() {
    let entries = |flag| {
        let before = format!(
            "mesh(dp=2)\nnet = Sequential(Linear(2, 2))\nopt = AdamW(net, {flag}=True)\n\
            x = randn([2])\ny = forward(net, x)\nbackward(y, gradient=x)\n"
        );
        let [stepping, idle] = ["step(opt)", "set_lr(opt, 1)"].map(|each| measure(&before, each));
        stepping.cache_entries.live - idle.cache_entries.live
    };
    // The weight and the bias.
    assert_eq!(entries("fused"), 2);
    assert!(entries("foreach") > 2);
}
