//! What a worker's metrics and its list of models tell the router. What is malformed is passed over.

use kvloom_api::scrape::{CacheShape, Scrape};
use kvloom_route::CacheSize;
use serde_json::Value;

/// Of all its ranks together.
pub fn cache_size(scrape: &Scrape) -> Option<CacheSize> {
    scrape.cache.map(|CacheShape { tokens, block_tokens, checkpoint_interval }| CacheSize {
        tokens,
        block_tokens,
        checkpoint_interval,
    })
}

pub fn model_entries(page: &[u8]) -> Option<Vec<Value>> {
    let page: Value = serde_json::from_slice(page).ok()?;
    Some(page["data"].as_array()?.iter().filter(|entry| entry["id"].is_string()).cloned().collect())
}

/// Sorted, so that workers of the same models have equal lists.
pub fn model_ids(entries: &[Value]) -> Vec<String> {
    let mut ids: Vec<_> = entries.iter().filter_map(|entry| entry["id"].as_str()).map(str::to_owned).collect();
    ids.sort_unstable();
    ids
}
