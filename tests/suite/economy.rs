//! Where several ways are right, the runtime takes the one that moves least. No oracle can see that.

use shardcheck::{Options, Verdict, Verifier};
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
"#;

/// The sizes of the collectives that one statement takes.
fn moved(before: &str, statement: &str) -> f64 {
    let text = format!("{before}for i in range(2):\n    result = {statement}\n");
    let program = Program::parse(&text).unwrap();
    let outcome = Verifier::new(Options::default()).leak(&program, None, &|_| {});
    assert_eq!(outcome.verdict, Verdict::Pass, "{statement}");
    outcome.measured.collective_bytes_per_step.unwrap()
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
