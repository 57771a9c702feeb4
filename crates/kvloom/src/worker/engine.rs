//! `kvloom engine`, and the engine's flags.

use bytesize::ByteSize;
use kvloom_api::{AutoSpans, ResponseStore, limits};
use kvloom_engine::{Engine, EngineConfig, EngineInfo};
use kvloom_model::Pool;
use kvloom_net::{ApiKey, require_keys};
use kvloom_route::AffinityConfig;
use kvloom_worker::{Metrics, Worker, WorkerOptions};

use crate::cli::config_file::ConfigFlag;
use crate::cli::listen::ListenFlags;
use crate::worker::images::ImageFlags;
use crate::worker::kv::KvFlags;
use crate::worker::model::{Loaded, ModelFlags, Needs};
use crate::worker::publish::PublishFlags;
use crate::worker::ranks::RankFlags;
use crate::worker::speculation::Speculation;

#[derive(clap::Args)]
pub(crate) struct Command {
    /// A key that clients, routers among them, must show. Repeat it for more
    #[arg(long, value_name = "KEY", env = "KVLOOM_ENGINE_API_KEY", hide_env_values = true)]
    api_key: Vec<ApiKey>,
    #[command(flatten)]
    config: ConfigFlag,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    ranks: RankFlags,
    #[command(flatten)]
    listen: ListenFlags,
}

impl Command {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let layout =
            Layout { workers: 1, ranks: self.ranks.data_parallel_size, affinity: self.ranks.conversations.affinity()? };
        let start = async {
            let Started { workers, .. } = self.engine.start_on(&self.listen.host, layout, &self.listen).await?;
            Ok((require_keys(workers[0].router(), &self.api_key), workers[0].clone().hand_over()))
        };
        self.listen.serve_then(start).await
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Engine")]
pub(crate) struct EngineFlags {
    #[command(flatten)]
    model: ModelFlags,
    /// The names that clients may call the model by [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    served_model_name: Vec<String>,
    /// The memory for responses that `previous_response_id` can name; the least recently used go first, and 0 stores none
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(limits::STORED_RESPONSE_BYTES as u64))]
    max_stored_responses_size: ByteSize,
    /// Compute threads of each worker or rank [default: the usable cores, shared among them]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Guess tokens ahead, which speeds up replies and changes none: '{"model": "DRAFT_MODEL"}' asks a small model, and
    /// '{"method": "ngram"}' copies from earlier text
    #[arg(long, value_name = "JSON", value_parser = crate::worker::speculation::parse)]
    speculative_config: Option<Speculation>,
    /// The most tokens in a prompt and its reply together [default: the model's context, or what the KV cache holds]
    #[arg(long, value_name = "TOKENS")]
    max_model_len: Option<usize>,
    /// Tokens in a block of the KV cache: a multiple of 16
    #[arg(long, value_name = "TOKENS", default_value_t = EngineConfig::default().block_size)]
    block_size: usize,
    /// The most memory that the KV cache of each worker or rank may take, such as 512MiB or 4GiB [default: half of the
    /// free memory, shared among them]
    #[arg(long, value_name = "SIZE", visible_alias = "kv-cache-memory-bytes")]
    kv_cache_memory: Option<ByteSize>,
    /// The most tokens in one step. Fewer means shorter pauses in streams while a long prompt is read
    #[arg(long, value_name = "TOKENS", default_value_t = EngineConfig::default().max_num_batched_tokens)]
    max_num_batched_tokens: usize,
    /// The most sequences that run at once
    #[arg(long, value_name = "N", default_value_t = EngineConfig::default().max_num_seqs)]
    max_num_seqs: usize,
    /// Reuse documents' KV at any position, approximately, for clients that mark no spans. Documents are Anthropic
    /// `document` blocks, and whatever stands between two of SEPARATOR
    #[arg(long, value_name = "SEPARATOR", num_args = 0..=1, default_missing_value = "")]
    auto_spans: Option<String>,
    #[command(flatten)]
    kv: KvFlags,
    #[command(flatten)]
    images: ImageFlags,
    #[command(flatten)]
    events: PublishFlags,
}

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) workers: usize,
    /// The engines of each.
    pub(crate) ranks: usize,
    /// Among the ranks of each.
    pub(crate) affinity: Option<AffinityConfig>,
}

/// Equal workers over one copy of the weights.
pub(crate) struct Started {
    pub(crate) workers: Vec<Worker>,
    pub(crate) metrics: Metrics,
    pub(crate) info: EngineInfo,
}

impl EngineFlags {
    /// Workers that pass KV only to each other.
    pub(crate) async fn start(&self, layout: Layout, listen: &ListenFlags) -> anyhow::Result<Started> {
        self.start_on("127.0.0.1", layout, listen).await
    }

    async fn start_on(&self, channel_host: &str, layout: Layout, listen: &ListenFlags) -> anyhow::Result<Started> {
        let channel = self.kv.channel(channel_host).await?;
        let Layout { workers, ranks, affinity } = layout;
        let count = workers * ranks;
        let (mut config, name) = (self.config(count), &self.model.model);
        let Loaded { model, prompts, sight, draft, memory } = self.model.load(self.needs(&config)).await?;
        config.draft = draft;
        let within_memory = || config.cache_memory_within(&*model, memory.for_each_of(count));
        config.kv_cache_memory = self.kv_cache_memory.map_or_else(within_memory, |size| size.as_u64());
        let names =
            if self.served_model_name.is_empty() { std::slice::from_ref(name) } else { &self.served_model_name };
        let engines = (0..count).map(|_| Engine::start(model.clone(), &config)).collect::<Result<Vec<_>, _>>()?;
        self.events.start(&engines).await?;
        let options = WorkerOptions {
            model_names: names.to_vec(),
            max_body_bytes: listen.max_body_size(),
            body_budget: kvloom_api::BodyBudget::new(listen.max_total_body_size()),
            channel: Some(channel),
            auto_spans: self.auto_spans(),
            affinity,
            disk: self.kv.disk(&engines[0])?,
            responses: ResponseStore::new(self.max_stored_responses_size.as_u64().try_into().unwrap_or(usize::MAX)),
            ..WorkerOptions::new(name)
        };
        let (info, metrics) = (*engines[0].info(), Metrics::default());
        tracing::info!(
            kernels = %self.model.kernels,
            workers,
            ranks,
            threads = config.threads,
            context = info.max_model_len,
            cache_tokens = info.num_blocks * info.block_size,
            "loaded {name}",
        );
        let worker = |(index, engines)| {
            let vision = sight.as_ref().map(|sight| sight.start(config.threads * ranks)).transpose()?;
            let options = WorkerOptions { vision, ..options.clone() };
            Ok(Worker::new(engines, prompts.clone(), options, &metrics, index * ranks))
        };
        let workers = engines.chunks(ranks).enumerate().map(worker).collect::<anyhow::Result<_>>()?;
        Ok(Started { workers, metrics, info })
    }

    fn needs(&self, engine: &EngineConfig) -> Needs {
        let draft =
            if let Some(Speculation::Draft(draft)) = &self.speculative_config { Some(draft.clone()) } else { None };
        Needs { engine: engine.clone(), auto_spans: self.auto_spans.is_some(), images: self.images.clone(), draft }
    }

    pub(crate) fn auto_spans(&self) -> Option<AutoSpans> {
        self.auto_spans.as_deref().map(AutoSpans::new)
    }

    /// All but what depends on the model.
    fn config(&self, engines: usize) -> EngineConfig {
        EngineConfig {
            threads: self.threads.unwrap_or((Pool::default_threads() / engines).max(1)),
            max_model_len: self.max_model_len,
            block_size: self.block_size,
            max_num_batched_tokens: self.max_num_batched_tokens,
            max_num_seqs: self.max_num_seqs,
            lookup: if let Some(Speculation::Lookup(lookup)) = self.speculative_config { Some(lookup) } else { None },
            ..EngineConfig::default()
        }
    }
}
