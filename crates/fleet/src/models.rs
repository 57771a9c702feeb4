//! What the entries of a worker's `/v1/models` say of its engine, and of the names by which requests reach its adapters.
//!
//! vLLM serves a LoRA adapter to a request whose `model` is the adapter's id. SGLang lists adapters in the same way, but
//! serves one only for a `model` of `BASE:ADAPTER`, or for a `lora_path` of `ADAPTER`.

use serde_json::Value;

pub(crate) fn is_sglang(models: &[Value]) -> bool {
    models.first().is_some_and(|entry| entry["owned_by"] == "sglang")
}

/// Every `model` that a worker with these entries answers to.
pub(crate) fn names(models: &[Value]) -> impl Iterator<Item = String> {
    let qualified = models.iter().filter(|_| is_sglang(models));
    let qualified = qualified.filter_map(|entry| Some(qualify(entry["parent"].as_str()?, entry["id"].as_str()?)));
    models.iter().filter_map(|entry| Some(entry["id"].as_str()?.to_owned())).chain(qualified)
}

/// SGLang's name for a base model with an adapter.
pub(crate) fn qualify(base: &str, adapter: &str) -> String {
    format!("{base}:{adapter}")
}

/// Whether `model` is one of [`names`].
pub(crate) fn lists(models: &[Value], model: &str) -> bool {
    models.iter().any(|entry| entry["id"] == model) || adapter(models, Some(model), None).is_some()
}

/// The adapter with which a worker computes a request that has these fields.
pub(crate) fn adapter<'a>(models: &'a [Value], model: Option<&str>, lora_path: Option<&'a str>) -> Option<&'a str> {
    let mut adapters = models.iter().filter_map(|entry| entry["parent"].as_str().zip(entry["id"].as_str()));
    if is_sglang(models) {
        let suffix = |base: &str| model?.strip_prefix(base)?.strip_prefix(':');
        adapters.find(|&(base, id)| suffix(base) == Some(id)).map(|(_, id)| id).or(lora_path)
    } else {
        adapters.map(|(_, id)| id).find(|&id| Some(id) == model)
    }
}
