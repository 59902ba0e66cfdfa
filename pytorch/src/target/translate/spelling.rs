//! Names, numbers and other arguments as Python spells them.

use std::fmt::Display;

use shardcheck_model::{DType, Dense, Expr, Number, Value};

/// The prefix of an escaped name. A name that starts with it is escaped too, so no two names collide.
const ESCAPE: &str = "v_";
/// The names that a program's variable must not shadow: Python's keywords, those that the lines and
/// scripts use, and those of `support.py`. A debug build checks the last group when it starts PyTorch.
const TAKEN: &str = "False None True and as assert async await break class continue def del elif else \
    except finally for from global if import in is lambda nonlocal not or pass raise return try \
    while with yield bool range device folder given layer mesh rank counts \
    Any CausalSelfAttention ColwiseParallel DTensor DeviceMesh F MixedPrecisionPolicy Net Partial \
    Replicate RowwiseParallel Sequence Shard TransformerBlock allocated_blocks annotations as_parts \
    check_close check_independent check_kind check_parts check_type check_value checkpoint dcp dist distribute distribute_tensor \
    forward forward_whole from_local from_part fully_shard functools gc inf init_device_mesh join \
    join_on_gpu collections container_items ctypes malloc_bytes share timedelta weighted_sum \
    live_specs load math nn os parallelize parallelize_module reordered replicated resource save \
    scale_gradient state sys tempfile to_local torch \
    Callable FSDPModule ParallelLoss change_output divide divide_whole get_model_state_dict get_state_dict \
    loss_parallel parallel_cross_entropy plain_state recompute set_model_state_dict set_state_dict \
    wrap_output items_in \
    LlamaBlock RotaryAttention abs allclose kept_parts showing take_part contextlib Iterator faulthandler";

pub fn is_taken(name: &str) -> bool {
    TAKEN.split(' ').any(|taken| taken == name)
}

/// A program's name as a variable.
pub fn name(name: &str) -> String {
    let is_plain = name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.chars().all(|each| each.is_ascii_alphanumeric() || each == '_');
    if is_plain && !name.starts_with(ESCAPE) && !is_taken(name) {
        return name.to_owned();
    }
    let escape = |each: char| match each {
        'a'..='z' | 'A'..='Z' | '0'..='9' => each.to_string(),
        _ => format!("_{:x}_", u32::from(each)),
    };
    ESCAPE.to_owned() + &name.chars().map(escape).collect::<String>()
}

/// A Python string literal. Every JSON string is one.
pub fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    format!("[{}]", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", "))
}

pub fn dtype(dtype: DType) -> String {
    format!("torch.{dtype}")
}

/// An element, with no more digits than its dtype has.
pub fn number(value: f64, dtype: DType) -> String {
    match dtype {
        _ if value.is_nan() => "(inf - inf)".to_owned(),
        DType::Bool => Number::Bool(value != 0.0).to_string(),
        DType::Int64 => format!("{value}"),
        DType::Float32 | DType::BFloat16 => format!("{:?}", value as f32),
    }
}

pub fn value(value: &Value) -> String {
    match value {
        Value::None => "None".to_owned(),
        Value::Name(variable) => name(variable),
        Value::Names(names) => list(names.iter().map(|each| name(each))),
        Value::Number(number) => number.to_string(),
        Value::Ints(ints) => list(ints),
        Value::Pair(first, second) => format!("({first:?}, {second:?})"),
        Value::Str(text) => quoted(text),
        Value::DType(element) => dtype(*element),
        Value::Placements(placements) => list(placements),
        Value::Literal(_) | Value::Layers(_) => {
            unreachable!("data and layers have lines of their own")
        }
    }
}

/// Arithmetic on the loop variable, or lists of it, which Python reads as the language does.
pub fn expression(expression: &Expr) -> String {
    let mut renamed = expression.clone();
    shardcheck_verify::program::arguments::visit(&mut renamed, &mut |each| {
        if let Expr::Name(variable) = each {
            *variable = name(variable).into();
        }
    });
    renamed.to_string()
}

/// A tensor written out.
pub fn tensor(dense: &Dense) -> String {
    let keyword = format!(", dtype={}", dtype(dense.dtype));
    match dense.dtype {
        _ if dense.values.is_empty() => format!("torch.empty({}{keyword})", list(&dense.shape)),
        DType::BFloat16 => {
            format!("torch.tensor({}{keyword})", nested(&dense.shape, &dense.values, dense.dtype))
        }
        _ => format!("torch.tensor({})", nested(&dense.shape, &dense.values, dense.dtype)),
    }
}

fn nested(shape: &[usize], values: &[f64], dtype: DType) -> String {
    match shape {
        [] => number(values[0], dtype),
        [size, rest @ ..] => {
            list(values.chunks(values.len() / size).map(|row| nested(rest, row, dtype)))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn names_that_python_or_the_lines_use_are_escaped_and_stay_distinct() {
        let written =
            ["x_1", "torch", "lambda", "forward", "Shard", "F", "v_torch", "_x", "ﬁ", "fi"];
        let spelled = written.map(name);
        assert_eq!(spelled[..6], ["x_1", "v_torch", "v_lambda", "v_forward", "v_Shard", "v_F"]);
        assert_eq!(spelled.iter().collect::<BTreeSet<_>>().len(), written.len());
        assert!(spelled.iter().all(|each| each.is_ascii()));
    }
}
