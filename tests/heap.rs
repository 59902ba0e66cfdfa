//! The heap under dhat. There is one profiler to a process, so this has a process to itself.

use std::fs;
use std::path::Path;

use shardcheck::{Fault, LeakOutcome, Options, Verdict, Verifier};
use shardcheck_model::Program;

#[global_allocator]
static ALLOCATOR: shardcheck::Allocator = shardcheck::Allocator;

const TRAINING: &str = "
mesh(dp=3)
net = Sequential(Linear(4, 5), Tanh(), Linear(5, 2))
fully_shard(net, per_layer=True)
opt = AdamW(net, fused=True)
for i in range(300):
    x = randn([i % 3 + 1, 4], at=[Shard(0)])
    y = forward(net, x)
    loss = mean(y)
    backward(loss)
    step(opt)
    zero_grad(opt)
";

/// One dispatch a step, so the fault loses 8 bytes every 100 steps.
const ONE_OP: &str = "
mesh(dp=1)
x = randn([2])
for i in range(10):
    y = neg(x)
";

fn leak(text: &str, fault: Option<Fault>, profile: Option<&Path>) -> LeakOutcome {
    let mut options = Options::default();
    options.fault = fault;
    Verifier::new(options).leak(&Program::parse(text).unwrap(), profile, &|_| {})
}

#[test]
fn training_grows_by_no_byte_and_leaves_a_profile() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("dhat-heap.json");
    let LeakOutcome { verdict, measured, .. } = leak(TRAINING, None, Some(&file));
    assert_eq!(verdict, Verdict::Pass);
    assert_eq!(measured.growth_per_step.unwrap().heap_bytes, Some(0.0));
    assert_eq!(measured.profiled.unwrap().heap_bytes_per_step, 0.0);
    let profile: serde_json::Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let points = profile["pps"].as_array().unwrap();
    assert!(points.iter().any(|point| point["eb"].as_u64() > Some(0)), "the net was not alive");
}

#[test]
fn eight_bytes_in_a_hundred_steps_are_found_and_traced() {
    let LeakOutcome { verdict, measured, .. } = leak(ONE_OP, Some(Fault::SlowHeapLeak), None);
    let Verdict::Fail(finding) = verdict else { panic!("{verdict}") };
    assert_eq!(finding.cause, "leak-heap-bytes");
    let growth = measured.growth_per_step.unwrap();
    assert_eq!((growth.specs, growth.spec_references), (0.0, 0.0));
    assert!((0.06..0.1).contains(&growth.heap_bytes.unwrap()), "{growth}");
    // dhat and the allocator's own count are separate books.
    assert_eq!(Some(measured.profiled.unwrap().heap_bytes_per_step), growth.heap_bytes);

    let (file, line) = measured.sites[0].location.split_once(':').unwrap();
    let source = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(file)).unwrap();
    let line: usize = line.parse().unwrap();
    let mut nearby = source.lines().take(line).skip(line.saturating_sub(8));
    assert!(nearby.any(|text| text.contains("SlowHeapLeak")), "{file}:{line} is not the fault");
}
