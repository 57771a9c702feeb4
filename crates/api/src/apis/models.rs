//! `/v1/models`.

use serde_json::{Value, json};

/// One entry for each of the model's served `names`. `created` is Unix time in seconds.
pub fn model_list(names: &[String], max_model_len: usize, created: u64) -> Value {
    let entry = |name| {
        json!({
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "kvloom",
            "root": names.first(),
            "parent": null,
            "max_model_len": max_model_len,
        })
    };
    json!({"object": "list", "data": names.iter().map(entry).collect::<Vec<_>>()})
}
