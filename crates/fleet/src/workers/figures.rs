//! Reads from a metrics page the series that a config names.

use kvloom_api::scrape::{MAX_CACHE_TOKENS, label, rank_label, samples};
use kvloom_config::{Engine, Series};
use kvloom_route::{CacheSize, Pod, Seconds, Tokens};

/// What one page says. A figure that it lacks stays as it was.
pub(super) struct Figures<'a> {
    /// Waiting, running and KV usage.
    load: [Option<f64>; 3],
    /// The labels of the newest series about adapters.
    adapters: Option<&'a str>,
    attributes: Vec<(&'a str, f64)>,
    pub cache: Option<CacheSize>,
}

impl<'a> Figures<'a> {
    /// Of a series that several data-parallel ranks have, the sample of `rank` is read.
    pub(super) fn read(engine: &'a Engine, page: &'a str, rank: Option<usize>) -> Self {
        let is_own = |(labels, _): &&(&str, f64)| rank_label(labels) == rank;
        let first = |series| {
            let mut samples = matching(page, series);
            // With priorities, SGLang has a sample for each, and their total under the empty one.
            samples.sort_by_key(|(labels, _)| label(labels, "priority").is_some_and(|one| !one.is_empty()));
            samples.iter().find(is_own).or(samples.first()).copied()
        };
        let value = |series| first(series).map(|(_, value)| value);
        let info = |name: &Option<String>, usual| -> Option<f64> {
            label(first(&engine.cache_info_spec)?.0, name.as_deref().unwrap_or(usual))?.parse().ok()
        };
        let block_tokens =
            value(&engine.cache_block_size_spec).or_else(|| info(&engine.cache_block_size_label_name, "block_size"));
        // vLLM's `num_gpu_blocks` is the total of its ranks.
        let own_tokens = info(&None, "kv_cache_size_tokens")
            .filter(|_| engine.cache_num_blocks_label_name.as_deref().is_none_or(|name| name == "num_gpu_blocks"));
        let blocks = value(&engine.cache_num_blocks_spec)
            .or_else(|| Some(own_tokens? / block_tokens?))
            .or_else(|| info(&engine.cache_num_blocks_label_name, "num_gpu_blocks"));
        let size = |(size, blocks): (f64, f64)| CacheSize::new((size * blocks) as Tokens, size as Tokens);
        Self {
            load: load_series(engine).map(value),
            // Its value is a timestamp.
            adapters: matching(page, &engine.lora_spec)
                .into_iter()
                .max_by(|a, b| a.1.total_cmp(&b.1))
                .map(|(labels, _)| labels),
            attributes: engine.attributes().filter_map(|(key, series)| Some((key, value(series)?))).collect(),
            cache: block_tokens.zip(blocks).map(size).filter(|size| (1..=MAX_CACHE_TOKENS).contains(&size.tokens)),
        }
    }

    /// Whether the page lacks a series of the worker's load that `engine` names.
    pub(super) fn lacks_load(&self, engine: &Engine) -> bool {
        load_series(engine).iter().zip(self.load).any(|(series, figure)| !series.name.is_empty() && figure.is_none())
    }

    pub(super) fn apply(&self, now: Seconds, pod: &mut Pod) {
        let readings = &mut pod.readings;
        for (reading, figure) in
            [&mut readings.waiting, &mut readings.running, &mut readings.kv_usage].into_iter().zip(self.load)
        {
            *reading = figure.map_or(*reading, |figure| figure.max(0.0));
        }
        if let Some(labels) = self.adapters {
            let names = |key| {
                let names = label(labels, key).unwrap_or_default().split(',').map(str::trim);
                names.filter(|name| !name.is_empty()).map(str::to_owned).collect()
            };
            (readings.running_adapters, readings.waiting_adapters) =
                (names("running_lora_adapters"), names("waiting_lora_adapters"));
            readings.max_adapters = label(labels, "max_lora").and_then(|most| most.parse().ok()).unwrap_or(0);
        }
        pod.attributes.extend(self.attributes.iter().map(|&(key, value)| (key.to_owned(), value)));
        if self.load.iter().any(Option::is_some) {
            pod.read_at = now;
        }
    }
}

fn load_series(engine: &Engine) -> [&Series; 3] {
    [&engine.queued_requests_spec, &engine.running_requests_spec, &engine.kv_usage_spec]
}

/// The use of the busiest of a pod's GPUs, from 0 to 1. A node's exporter names the pods, and a pod's own does not.
pub(super) fn gpu_use(page: &str, pod: &str) -> Option<f64> {
    let own = samples(page, &["DCGM_FI_DEV_GPU_UTIL"])
        .filter(|(labels, _)| label(labels, "pod").is_none_or(|named| named == pod));
    own.map(|(_, percent)| percent / 100.0).reduce(f64::max)
}

/// A page has hundreds of lines and is read twenty times a second, so only those with the name are parsed.
fn matching<'a>(page: &'a str, series: &Series) -> Vec<(&'a str, f64)> {
    if series.name.is_empty() {
        return Vec::new();
    }
    let starts = memchr::memmem::find_iter(page.as_bytes(), &series.name);
    let lines = starts
        .filter(|&start| start == 0 || page[..start].ends_with('\n'))
        .filter_map(|start| page[start..].lines().next());
    let is_wanted = |labels| series.labels.iter().all(|(key, value)| label(labels, key) == Some(value));
    lines.filter_map(|line| samples(line, &[&series.name]).next()).filter(|&(labels, _)| is_wanted(labels)).collect()
}
