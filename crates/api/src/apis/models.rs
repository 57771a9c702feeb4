//! `/v1/models`.

use serde_json::{Value, json};

/// One entry for each of the model's served `names`. `created` is Unix time in seconds.
pub fn model_list(names: &[String], max_model_len: usize, created: u64) -> Value {
    let entries: Vec<_> = names.iter().map(|name| model_entry(name, names, max_model_len, created)).collect();
    json!({"object": "list", "data": entries})
}

/// The entry of `name` in [`model_list`].
pub fn model_entry(name: &str, names: &[String], max_model_len: usize, created: u64) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "kvloom",
        "root": names.first(),
        "parent": null,
        "max_model_len": max_model_len,
    })
}
