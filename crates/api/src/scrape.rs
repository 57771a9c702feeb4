//! Reads a worker's metrics page. What is malformed is passed over.

use std::collections::HashMap;

/// A larger cache is a garbled figure.
pub const MAX_CACHE_TOKENS: u64 = 1 << 32;

#[derive(Clone, Copy, Debug)]
pub struct CacheShape {
    pub tokens: u64,
    pub block_tokens: u64,
    /// Set if the worker can resume only at checkpoints: the tokens between regular ones, or 0 if it makes none.
    pub checkpoint_interval: Option<u64>,
}

/// What vLLM's or SGLang's metrics tell of a worker. The series of its ranks are added up.
#[derive(Debug, Default)]
pub struct Scrape {
    pub cache: Option<CacheShape>,
    /// How many data-parallel ranks the worker has, or 0 if the page does not say.
    pub ranks: usize,
    /// Whether the worker is a kvloom engine.
    pub is_kvloom: bool,
    /// The format of a kvloom engine's KV, if it can pull from and serve the engines of that format.
    pub kv_format: Option<String>,
    /// What a kvloom engine's disk tier can hold. Its ranks share that.
    pub disk_tokens: Option<u64>,
    /// The tokens that a kvloom engine has pulled from others and the seconds that took, and the same of its disk tier.
    pub pulled: Option<(f64, f64)>,
    pub loaded: Option<(f64, f64)>,
    /// A figure that is the same until the worker restarts.
    started: Option<f64>,
    prompt_tokens: Option<f64>,
}

impl Scrape {
    pub fn read(page: &str) -> Self {
        let sum = |names: &[&str]| samples(page, names).map(|(_, value)| value).reduce(|sum, value| sum + value);
        let is_sglang = page.starts_with("sglang:") || page.contains("\nsglang:");
        let ranks = if is_sglang { sglang_caches(page) } else { vllm_caches(page) };
        let add =
            |sum: CacheShape, rank: CacheShape| CacheShape { tokens: sum.tokens.saturating_add(rank.tokens), ..sum };
        let cache = ranks.iter().flatten().copied().reduce(add);
        // Other workers' pages are long, and have none of these series.
        let own_page = if page.contains("kvloom_kv_") { page } else { "" };
        let own = |names: &'static [&str]| samples(own_page, names);
        let total = |names| own(names).map(|(_, value)| value).reduce(|sum, value| sum + value);
        let format = own(&["kvloom_kv_pull_info"]).find(|&(_, value)| value > 0.0);
        let disk_tokens = own(&["kvloom_kv_disk_capacity_tokens"]).map(|(_, tokens)| tokens as u64).max();
        Self {
            cache: cache.filter(|size| (1..=MAX_CACHE_TOKENS).contains(&size.tokens)),
            ranks: ranks.len(),
            is_kvloom: page.contains("\nkvloom_prefill_tokens_computed"),
            kv_format: format.and_then(|(labels, _)| label(labels, "format")).map(str::to_owned),
            disk_tokens: disk_tokens.filter(|&tokens| tokens > 0).map(|tokens| tokens.min(MAX_CACHE_TOKENS)),
            pulled: total(&["kvloom_kv_pulled_tokens_total"]).zip(total(&["kvloom_kv_pull_seconds_total"])),
            loaded: total(&["kvloom_kv_loaded_tokens_total"]).zip(total(&["kvloom_kv_load_seconds_total"])),
            started: if is_sglang { sglang_load_seconds(page) } else { sum(&["process_start_time_seconds"]) },
            // SGLang has no such series until it has served a request.
            prompt_tokens: sum(&["vllm:prompt_tokens_total", "sglang:prompt_tokens_total"])
                .or(is_sglang.then_some(0.0)),
        }
    }

    /// A quick restart can fall between two health checks.
    pub fn restarted_since(&self, earlier: &Self) -> bool {
        self.started.zip(earlier.started).is_some_and(|(now, then)| now != then)
            || self.prompt_tokens.zip(earlier.prompt_tokens).is_some_and(|(now, then)| now < then)
    }
}

/// The labels and the value of each series that has one of `names`.
pub fn samples<'a>(page: &'a str, names: &[&str]) -> impl Iterator<Item = (&'a str, f64)> {
    page.lines().filter_map(|line| {
        let rest = names.iter().find_map(|name| line.strip_prefix(name))?;
        let (labels, rest) = match rest.strip_prefix('{') {
            Some(rest) => rest.rsplit_once('}')?,
            None => ("", rest.strip_prefix(' ')?),
        };
        Some((labels, rest.split_whitespace().next()?.parse().ok().filter(|value: &f64| value.is_finite())?))
    })
}

/// The value of one of a sample's `labels` as it is written, with any escapes.
pub fn label<'a>(mut labels: &'a str, key: &str) -> Option<&'a str> {
    loop {
        let (name, rest) = labels.split_once("=\"")?;
        let mut is_escaped = false;
        let end = rest.bytes().position(|byte| {
            let was_escaped = is_escaped;
            is_escaped = byte == b'\\' && !was_escaped;
            byte == b'"' && !was_escaped
        })?;
        if name.trim_matches([',', ' ']) == key {
            return Some(&rest[..end]);
        }
        labels = &rest[end + 1..];
    }
}

/// The data-parallel rank that a sample is of, in vLLM's label or SGLang's.
pub fn rank_label(labels: &str) -> Option<usize> {
    label(labels, "engine").or_else(|| label(labels, "dp_rank"))?.parse().ok()
}

/// The cache of each data-parallel rank, where it can be read.
fn vllm_caches(page: &str) -> Vec<Option<CacheShape>> {
    let ranks = Vec::from_iter(samples(page, &["vllm:cache_config_info"]));
    ranks.iter().map(|(labels, _)| cache_size(labels, ranks.len() as u64)).collect()
}

/// The cache of each data-parallel rank. Each of a rank's tensor- and pipeline-parallel parts repeats its size.
fn sglang_caches(page: &str) -> Vec<Option<CacheShape>> {
    let block_tokens = samples(page, &["sglang:page_size"]).next().map_or(1, |(_, size)| (size as u64).max(1));
    let plain = |tokens: f64| CacheShape { tokens: tokens as u64, block_tokens, checkpoint_interval: None };
    let sized = samples(page, &["sglang:max_total_num_tokens"]).map(|(labels, tokens)| (labels, plain(tokens)));
    let configured =
        samples(page, &["sglang:cache_config_info"]).filter_map(|(labels, _)| Some((labels, cache_size(labels, 1)?)));
    let by_rank: HashMap<_, _> =
        sized.chain(configured).map(|(labels, size)| (rank_label(labels), Some(size))).collect();
    by_rank.into_values().collect()
}

/// SGLang's page has no start time, but no two starts take just as long to load the weights.
fn sglang_load_seconds(page: &str) -> Option<f64> {
    let mut phases = samples(page, &["sglang:startup_time_seconds"]);
    phases.find(|(labels, _)| label(labels, "phase") == Some("load_weight")).map(|(_, seconds)| seconds)
}

/// One rank's cache. vLLM's `num_gpu_blocks` is the total of all `ranks`, and `kv_cache_size_tokens` is the rank's own.
fn cache_size(labels: &str, ranks: u64) -> Option<CacheShape> {
    let label = |names: &[&str]| names.iter().find_map(|name| label(labels, name));
    let number = |names: &[&str]| label(names)?.parse::<u64>().ok();
    let block_tokens = number(&["block_size", "page_size"])?;
    let has_checkpoints = label(&["mamba_cache_mode"]) == Some("align") || number(&["sliding_window"]).is_some();
    let share = || block_tokens.checked_mul(number(&["num_gpu_blocks", "num_pages"])? / ranks);
    Some(CacheShape {
        tokens: number(&["kv_cache_size_tokens"]).or_else(share)?,
        block_tokens,
        checkpoint_interval: has_checkpoints
            .then(|| number(&["prefix_cache_retention_interval"]).unwrap_or(block_tokens)),
    })
}
