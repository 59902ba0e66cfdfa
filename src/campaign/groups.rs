//! Groups the findings that one mistake probably explains.
//!
//! A wrong `mean` is also a wrong `mse_loss`, `var` and `LayerNorm`, each with a cause of its own. A
//! finding joins the group of a simpler one if its shrunk program needs what that one fails in.

use std::collections::BTreeSet;

use shardcheck_model::{Family, Instruction, Layer, Op, Placement, Program};
use shardcheck_report::ReportedFinding;

/// Names of ops, and of parts of a runtime.
type Parts = BTreeSet<&'static str>;

/// The ops that do the same work as another, under whose name they count.
const VARIANTS: &[(&[&str], &str)] = &[
    (&["index"], "embedding"),
    (&["mm", "bmm", "mv", "dot", "outer"], "matmul"),
    (&["amin", "max", "min", "all", "any", "equal", "allclose"], "amax"),
    (&["view", "flatten", "unflatten"], "reshape"),
];

/// The ops and layers that are defined in terms of others.
const BUILT_ON: &[(&[&str], &[&str])] = &[
    (&["mse_loss", "l1_loss", "var", "layer_norm", "rms_norm"], &["mean"]),
    (&["std"], &["var"]),
    (&["mean", "vector_norm", "softmax", "log_softmax"], &["sum"]),
    (&["cross_entropy"], &["log_softmax", "embedding", "mean"]),
    (&["linear"], &["matmul"]),
    (&["scaled_dot_product_attention"], &["matmul", "softmax"]),
    (&["attention"], &["linear", "scaled_dot_product_attention"]),
    (&["transformer block"], &["attention", "layer_norm", "gelu"]),
    (&["llama block"], &["attention", "rms_norm", "silu"]),
];

/// What a finding's shrunk program is made of.
#[derive(Default)]
struct Anatomy {
    /// The op at which it fails or, where that is a pass over a whole graph, the likeliest parts of that.
    suspects: Parts,
    /// All that it runs, with all that this is built on.
    needs: Parts,
}

fn op_name(op: Op) -> &'static str {
    let name = op.name().trim_end_matches('_');
    VARIANTS.iter().find(|(variants, _)| variants.contains(&name)).map_or(name, |(_, base)| base)
}

fn layer_name(layer: &Layer) -> &'static str {
    match layer {
        Layer::Linear { .. } => "linear",
        Layer::Embedding { .. } => "embedding",
        Layer::LayerNorm { .. } => "layer_norm",
        Layer::RmsNorm { .. } => "rms_norm",
        Layer::Gelu { .. } => "gelu",
        Layer::Relu => "relu",
        Layer::Silu => "silu",
        Layer::Tanh => "tanh",
        Layer::Sigmoid => "sigmoid",
        Layer::CausalSelfAttention { .. } => "attention",
        Layer::TransformerBlock { .. } => "transformer block",
        Layer::LlamaBlock { .. } => "llama block",
    }
}

fn is_sharding(instruction: &Instruction, program: &Program) -> bool {
    let placements = instruction.get("at").map(|_| instruction.written_placements(&program.mesh));
    instruction.op == Op::Parallelize
        || placements.into_iter().flatten().any(|placement| placement != Placement::Replicate)
}

fn anatomy(finding: &ReportedFinding) -> Option<Anatomy> {
    let case = finding.case.as_ref()?;
    let mut program = Program::parse(&case.program).ok()?;
    program.repeat.iter_mut().for_each(|repeat| repeat.count = 1);
    // Shrinking has removed every feature of training that the finding does not need.
    let (mut features, mut ops, mut needs) = (Parts::new(), Parts::new(), Parts::new());
    for instruction in program.instructions(0).flatten() {
        needs.extend(is_sharding(&instruction, &program).then_some(Op::Redistribute.name()));
        match (instruction.op, instruction.op.family()) {
            (Op::Sequential, _) => {
                ops.extend(instruction.layers().map(layer_name));
                features.extend((!instruction.ints("recompute").is_empty()).then_some("recompute"));
            }
            (Op::Forward | Op::Backward, _) | (_, Family::Create | Family::Program) => {}
            (op, Family::Training) => _ = features.insert(op.name()),
            (op, _) => _ = ops.insert(op_name(op)),
        }
    }
    needs.extend(ops.iter().chain(&features));
    while let Some(base) = BUILT_ON
        .iter()
        .filter(|(built, _)| built.iter().any(|part| needs.contains(part)))
        .flat_map(|(_, bases)| *bases)
        .find(|base| !needs.contains(*base))
    {
        needs.insert(base);
    }
    let failing = program.statements().find(|each| Some(each.position.line) == case.line);
    let suspects =
        match failing.map(|statement| statement.op).filter(|op| op.family() != Family::Training) {
            Some(op) => Parts::from([op_name(op)]),
            None if !features.is_empty() => features,
            None => ops,
        };
    needs.extend(&suspects);
    Some(Anatomy { suspects, needs })
}

/// The causes of each group, with its smallest program first.
pub fn groups(findings: &[ReportedFinding]) -> Vec<Vec<String>> {
    let size = |finding: &ReportedFinding| finding.case.as_ref().map(|case| case.statements);
    let mut findings: Vec<_> =
        findings.iter().map(|each| (each, anatomy(each).unwrap_or_default())).collect();
    findings.sort_by_key(|(finding, anatomy)| (anatomy.needs.len(), size(finding), &finding.cause));
    let mut groups: Vec<Vec<(&ReportedFinding, Anatomy)>> = Vec::new();
    for (finding, anatomy) in findings {
        let explains =
            |(first, simplest): &(&ReportedFinding, Anatomy)| match (&first.root, &finding.root) {
                // PyTorch's findings say themselves which of its ops is wrong.
                (Some(one), Some(other)) => one.place == other.place,
                _ if first.repro().is_some() || finding.repro().is_some() => false,
                _ => !simplest.suspects.is_disjoint(&anatomy.needs),
            };
        match groups.iter_mut().find(|group| explains(&group[0])) {
            Some(group) => group.push((finding, anatomy)),
            None => groups.push(vec![(finding, anatomy)]),
        }
    }
    let causes = |mut group: Vec<(&ReportedFinding, Anatomy)>| {
        group.sort_by_key(|(finding, _)| size(finding));
        group.into_iter().map(|(finding, _)| finding.cause.clone()).collect()
    };
    groups.into_iter().map(causes).collect()
}
