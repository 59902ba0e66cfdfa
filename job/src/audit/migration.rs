//! Reads the records of version 1, whose reference gradients came from a twin of the whole model.

use serde_json::{Value, json};

const UNSEEN: &str = "no forward of their module was seen; it may be inside a compiled function";

/// Rewrites a step of version 1 as one of version 2.
pub fn upgrade(step: &mut Value) {
    let models = step["models"].as_array().cloned().unwrap_or_default();
    let mut passes = 1;
    for parameter in entries(step, "parameters") {
        let model = models.iter().find(|model| model["name"] == parameter["model"]);
        passes = passes.max(parameter["passes"].as_u64().unwrap_or(1));
        upgrade_parameter(parameter, model);
    }
    for model in entries(step, "models") {
        let batches = entries(model, "calls").map(|call| call["batch"].clone()).collect();
        for call in entries(model, "calls") {
            let results = call["twin_results"].take();
            entries(call, "outputs").for_each(|output| output["twin_whole"] = results.clone());
        }
        let has_twin = model["no_twin"].is_null();
        entries(model, "idle").filter(|_| has_twin).for_each(|idle| idle["scope"] = json!("all"));
        (model["batches"], model["is_divided"]) = (Value::Array(batches), json!(true));
    }
    // Version 1 knew only the last op of the loss.
    let terms = match step["loss"].as_str() {
        Some(reduction @ ("mean" | "sum")) => json!([{ "reduction": reduction }]),
        _ => json!([]),
    };
    if let Some(step) = step.as_object_mut() {
        step.insert(
            "tape".into(),
            json!({ "is_from_twin": true, "losses": passes, "terms": terms }),
        );
    }
}

/// The objects in an array. Whatever else is there is left for the reader to refuse.
fn entries<'a>(value: &'a mut Value, key: &str) -> impl Iterator<Item = &'a mut Value> {
    let array = value.get_mut(key).and_then(Value::as_array_mut);
    array.into_iter().flatten().filter(|each| each.is_object())
}

fn upgrade_parameter(parameter: &mut Value, model: Option<&Value>) {
    let is_unseen = parameter["is_unseen"] == true;
    let no_twin = model.and_then(|model| {
        let (name, reason) = (model["name"].as_str()?, model["no_twin"].as_str()?);
        Some(format!("{name} has no twin: {reason}"))
    });
    // A twin showed that a name means the same tensor on all ranks.
    if !is_unseen && no_twin.is_none() {
        parameter["scope"] = json!("all");
    }
    parameter["no_tape"] = json!(is_unseen.then(|| UNSEEN.to_owned()).or(no_twin));
    (parameter["hand_clip"], parameter["was_discarded_read"]) = (json!(1.0), json!(true));
    let mut twin = parameter["twin"].take();
    if twin.is_object() {
        let amplitude = model.and_then(|model| model["amplitude"].as_f64()).unwrap_or(0.0);
        let epsilon = parameter["epsilon"].as_f64().unwrap_or(0.0);
        twin["rounding"] = json!(2.0 * amplitude.max(epsilon).max(super::joined::LEAST_AMPLITUDE));
    }
    parameter["tape"] = twin;
}
