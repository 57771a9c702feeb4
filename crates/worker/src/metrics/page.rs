//! The name and meaning of every series. The encoder appends `_total` to counters.

use std::fmt;
use std::sync::Arc;

use kvloom_engine::Stats;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::TypedMetric;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;

use super::series::{Histograms, Outcome, WorkerMetrics};

/// Name, help text, and how to read it.
type Series<F> = (&'static str, &'static str, F);
type Read<T> = fn(&WorkerMetrics, &Stats) -> T;
type Pick = fn(&Histograms) -> &Histogram;
type Labels = Vec<(&'static str, String)>;

const GAUGES: [Series<Read<f64>>; 8] = [
    ("kvloom_images_waiting", "Images that the encoder has yet to finish.", |worker, _| {
        worker.images.encoder().waiting as f64
    }),
    ("kvloom_encoder_cache_bytes", "Embeddings in the encoder cache.", |worker, _| {
        worker.images.encoder().cache_bytes as f64
    }),
    ("kvloom_pinned_tokens", "Tokens of the live conversations at home here.", |worker, _| {
        worker.pinned_tokens.get() as f64
    }),
    ("kvloom_prompts_expected", "Next turns that wait for idle time to be computed.", |_, stats| stats.expected as f64),
    ("kvloom_kv_leases", "Leases that wait for a decode worker.", |worker, _| worker.kv.leases.get() as f64),
    ("vllm:num_requests_running", "Sequences in the running batch.", |_, stats| stats.running as f64),
    ("vllm:num_requests_waiting", "Sequences waiting to run.", |_, stats| stats.waiting as f64),
    ("vllm:kv_cache_usage_perc", "Share of KV blocks held by sequences, from 0 to 1.", |worker, stats| {
        stats.active_blocks as f64 / worker.engine.info().num_blocks as f64
    }),
];

const COUNTERS: [Series<Read<u64>>; 26] = [
    ("vllm:prompt_tokens", "Prompt tokens, cached or computed.", |worker, _| worker.prompt_tokens.get()),
    ("vllm:prompt_tokens_cached", "Prompt tokens taken from the cache.", |worker, _| worker.cached_tokens.get()),
    ("vllm:generation_tokens", "Tokens generated.", |_, stats| stats.generated_tokens),
    ("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.", |_, stats| stats.prefix_cache_queries),
    ("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", |_, stats| stats.prefix_cache_hits),
    ("vllm:num_preemptions", "Times that a sequence gave up its blocks.", |_, stats| stats.preemptions),
    ("vllm:spec_decode_num_draft_tokens", "Tokens guessed by prompt lookup.", |_, stats| stats.guessed_tokens),
    ("vllm:spec_decode_num_accepted_tokens", "Those that were right.", |_, stats| stats.right_guesses),
    ("kvloom_prefill_tokens_computed", "Prompt tokens run through the model.", |_, stats| {
        stats.prefill_tokens_computed
    }),
    ("kvloom_tokens_computed_ahead", "Tokens of next turns computed in idle time.", |_, stats| {
        stats.tokens_computed_ahead
    }),
    ("kvloom_span_tokens_repaired", "Span tokens recomputed in context.", |worker, _| worker.repaired_tokens.get()),
    ("kvloom_kv_leases_expired", "Leases that nobody took or released.", |worker, _| worker.kv.expired_leases.get()),
    ("kvloom_kv_blocks_served", "Blocks sent to other workers.", |worker, _| worker.kv.served_blocks.get()),
    ("kvloom_kv_blocks_pulled", "Blocks taken from other workers.", |worker, _| worker.kv.pulled_blocks.get()),
    ("kvloom_kv_pulled_tokens", "Tokens taken from the caches of peers.", |worker, _| worker.kv.pulls.tokens.get()),
    ("kvloom_kv_loaded_tokens", "Tokens read from disk.", |worker, _| worker.kv.loads.tokens.get()),
    ("kvloom_kv_pulls_failed", "Pulls that gave way to a recompute.", |worker, _| worker.kv.failed_pulls.get()),
    ("kvloom_kv_blocks_stored", "Blocks written to disk.", |worker, _| worker.kv.stored_blocks.get()),
    ("kvloom_kv_blocks_loaded", "Blocks read from disk.", |worker, _| worker.kv.loaded_blocks.get()),
    ("kvloom_kv_stores_failed", "Prompts and replies that could not be written.", |worker, _| {
        worker.kv.failed_stores.get()
    }),
    ("vllm:mm_cache_queries", "Images looked up in the encoder cache.", |worker, _| worker.images.queries.get()),
    ("vllm:mm_cache_hits", "Images found in the encoder cache.", |worker, _| worker.images.hits.get()),
    ("kvloom_images_encoded", "Images run through the encoder.", |worker, _| worker.images.encoder().images_encoded),
    ("kvloom_images_pulled", "Embeddings taken from other workers.", |worker, _| worker.images.pulled.get()),
    ("kvloom_image_pulls_failed", "Pulls of embeddings that failed.", |worker, _| worker.images.failed_pulls.get()),
    ("kvloom_images_loaded", "Embeddings read from disk.", |worker, _| worker.images.loaded.get()),
];

const TIMES: [Series<Read<f64>>; 2] = [
    ("kvloom_kv_pull_seconds", "Time spent on the pulled tokens.", |worker, _| worker.kv.pulls.seconds.get()),
    ("kvloom_kv_load_seconds", "Time spent on the tokens read from disk.", |worker, _| worker.kv.loads.seconds.get()),
];

const HISTOGRAMS: [Series<Pick>; 13] = [
    ("vllm:request_prompt_tokens", "Prompt tokens of a sequence.", |all| &all.prompt_tokens),
    ("vllm:request_prefill_kv_computed_tokens", "Uncached prompt tokens of a sequence.", |all| &all.computed_tokens),
    ("vllm:request_generation_tokens", "Tokens generated by a sequence.", |all| &all.generation_tokens),
    ("vllm:request_params_max_tokens", "The token limit of a sequence.", |all| &all.max_tokens),
    ("vllm:request_params_n", "The n of the request of a sequence.", |all| &all.n),
    ("vllm:time_to_first_token_seconds", "From arrival to the first token.", |all| &all.first_token),
    ("vllm:inter_token_latency_seconds", "From one token to the next.", |all| &all.inter_token),
    ("vllm:request_time_per_output_token_seconds", "Mean gap between tokens of a sequence.", |all| &all.per_token),
    ("vllm:e2e_request_latency_seconds", "From arrival to the last token.", |all| &all.end_to_end),
    ("vllm:request_queue_time_seconds", "From submission to the start of prefill.", |all| &all.queue),
    ("vllm:request_inference_time_seconds", "From the start of prefill to the last token.", |all| &all.inference),
    ("vllm:request_prefill_time_seconds", "From the start of prefill to the first token.", |all| &all.prefill),
    ("vllm:request_decode_time_seconds", "From the first token to the last.", |all| &all.decode),
];

pub(super) fn encode(encoder: DescriptorEncoder, workers: &[Arc<WorkerMetrics>]) -> fmt::Result {
    // One snapshot for each worker, so that its series agree with each other.
    let mut page = Page { encoder, workers: workers.iter().map(|worker| (&**worker, worker.engine.stats())).collect() };
    for (name, help, read) in GAUGES {
        page.family(name, help, |worker, stats| [(vec![], ConstGauge::new(read(worker, stats)))])?;
    }
    for (name, help, read) in COUNTERS {
        page.family(name, help, |worker, stats| [(vec![], ConstCounter::new(read(worker, stats)))])?;
    }
    for (name, help, read) in TIMES {
        page.family(name, help, |worker, stats| [(vec![], ConstCounter::new(read(worker, stats)))])?;
    }
    page.family("kvloom_kv_pull_info", "Engines of one format can pull KV from each other.", |worker, _| {
        let labels = vec![("format", worker.engine.kv_format().to_string())];
        worker.serves_pulls.then_some((labels, ConstGauge::new(1.0)))
    })?;
    page.family("kvloom_kv_disk_capacity_tokens", "Tokens that the disk tier may hold.", |worker, _| {
        worker.disk_tokens.map(|tokens| (vec![], ConstGauge::new(tokens as f64)))
    })?;
    page.family("vllm:request_success", "Sequences that ended, by reason.", |worker, _| {
        let labels = |outcome: Outcome| vec![("finished_reason", outcome.label().into())];
        Outcome::ALL.map(|outcome| (labels(outcome), worker.outcomes[outcome as usize].clone()))
    })?;
    for (name, help, pick) in HISTOGRAMS {
        page.family(name, help, |worker, _| [(vec![], pick(&worker.histograms).clone())])?;
    }
    // A gauge, as in vLLM: parsers of the older text format refuse the `info` type.
    page.family("vllm:cache_config_info", "The shape of the KV cache.", |worker, _| {
        [(cache_config(worker), ConstGauge::new(1.0))]
    })
}

/// Routers read `num_gpu_blocks` whatever the device.
fn cache_config(worker: &WorkerMetrics) -> Labels {
    let info = worker.engine.info();
    let mut labels = vec![
        ("block_size", info.block_size.to_string()),
        ("num_gpu_blocks", info.num_blocks.to_string()),
        ("kv_cache_size_tokens", (info.num_blocks * info.block_size).to_string()),
        ("enable_prefix_caching", "True".into()),
    ];
    if let Some(interval) = info.checkpoint_interval() {
        labels
            .extend([("mamba_cache_mode", "align".into()), ("prefix_cache_retention_interval", interval.to_string())]);
    }
    labels
}

struct Page<'a, 'b> {
    encoder: DescriptorEncoder<'a>,
    workers: Vec<(&'b WorkerMetrics, Stats)>,
}

impl Page<'_, '_> {
    /// Writes every worker's series of one name. `series` gives their labels beyond the worker's own.
    fn family<M: EncodeMetric + TypedMetric, S: IntoIterator<Item = (Labels, M)>>(
        &mut self,
        name: &str,
        help: &str,
        series: impl Fn(&WorkerMetrics, &Stats) -> S,
    ) -> fmt::Result {
        let mut family = self.encoder.encode_descriptor(name, help, None, M::TYPE)?;
        for (worker, stats) in &self.workers {
            for (mut labels, metric) in series(worker, stats) {
                labels.extend(worker.labels.clone());
                // Sorted as vLLM's are, for scripts that match whole lines.
                labels.sort();
                metric.encode(family.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}
