//! `docs/ops.md` is made from the op table. `UPDATE_DOCS=1 cargo test -p shardcheck-model` rewrites it.

use std::path::Path;
use std::{env, fs};

use shardcheck_model::{Absent, LayerKind, Op, Param, Spelling};

const INTRODUCTION: &str = "# Ops

Every op and layer that a [`.shard` program](language.md) may call. Arguments after `*` need their keyword, and
`*name` takes a list or its items one by one.

This page is generated from the model's tables by `UPDATE_DOCS=1 cargo test -p shardcheck-model`.
";
const SPELLINGS: &str = "Functions for which PyTorch itself runs another op, or none. The parser replaces each by an expression. It also knows
`arange`, `linspace`, `eye`, `linalg.norm` of vectors, `nn.Parameter`, `requires_grad_` and `testing.assert_close`.";
const COLUMNS: &str = "| Call | Meaning |\n| --- | --- |\n";

fn row(name: &str, params: &[Param], doc: &str) -> String {
    let mut parts = Vec::new();
    let mut starred = false;
    for param in params {
        if param.keyword_only && !starred {
            parts.push("*".to_owned());
        }
        starred |= param.keyword_only || param.variadic;
        let default = match param.absent {
            Absent::Required => String::new(),
            Absent::Number(number) => format!("={number}"),
            Absent::Str(text) => format!("={text:?}"),
            Absent::DType(dtype) => format!("={dtype}"),
            Absent::Pair(first, second) => format!("=({first}, {second})"),
            Absent::Empty => "=[]".to_owned(),
            _ => "=None".to_owned(),
        };
        parts.push(format!("{}{}{default}", if param.variadic { "*" } else { "" }, param.name));
    }
    format!("| `{name}({})` | {doc} |\n", parts.join(", "))
}

fn page() -> String {
    let mut page = INTRODUCTION.to_owned();
    for family in Op::ALL.chunk_by(|a, b| a.family() == b.family()) {
        page +=
            &format!("\n## {:?}\n\n{COLUMNS}", family[0].family()).replace("InPlace", "In place");
        page.extend(family.iter().map(|op| row(op.name(), op.spec().params, op.spec().doc)));
    }
    page += &format!("\n## Spellings\n\n{SPELLINGS}\n\n| Call | Replaced by |\n| --- | --- |\n");
    page.extend(
        Spelling::ALL.iter().map(|it| format!("| `{}` | `{}` |\n", it.signature, it.definition)),
    );
    page += &format!("\n## Layers\n\n{COLUMNS}");
    page.extend(LayerKind::ALL.iter().map(|kind| row(kind.name(), kind.params(), kind.doc())));
    page
}

#[test]
fn the_op_reference_is_current() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/ops.md");
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&path, page()).unwrap();
    }
    let current = fs::read_to_string(path).unwrap() == page();
    assert!(current, "docs/ops.md is stale: run `UPDATE_DOCS=1 cargo test -p shardcheck-model`");
}
