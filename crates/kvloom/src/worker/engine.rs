//! `kvloom engine`, and the engine's flags.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytesize::ByteSize;
use kvloom_api::{AutoSpans, ResponseStore, limits};
use kvloom_engine::{Engine, EngineConfig, EngineInfo, Lookup};
use kvloom_model::{Arithmetic, CpuModel, Isa, ModelConfig, Pool, Precision};
use kvloom_net::{ApiKey, require_keys};
use kvloom_prompt::{Checks, Hub, ModelFiles, PromptFormat};
use kvloom_route::AffinityConfig;
use kvloom_worker::{Metrics, Worker, WorkerOptions};
use tokio::task::spawn_blocking;

use crate::cli::config_file::ConfigFlag;
use crate::cli::listen::ListenFlags;
use crate::worker::images::{ImageFlags, Sight, read_image_settings};
use crate::worker::kv::KvFlags;
use crate::worker::publish::PublishFlags;
use crate::worker::ranks::RankFlags;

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
    /// A Hugging Face id, or a folder
    #[arg(default_value = "HuggingFaceTB/SmolLM2-360M-Instruct", help_heading = None)]
    model: String,
    /// The branch, tag or commit of the model on Hugging Face [default: main]
    #[arg(long, value_name = "REVISION")]
    revision: Option<String>,
    /// A Jinja chat template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// The names that clients may call the model by [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    served_model_name: Vec<String>,
    /// The memory for responses that `previous_response_id` can name; the least recently used go first, and 0 stores none
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(limits::STORED_RESPONSE_BYTES as u64))]
    max_stored_responses_size: ByteSize,
    /// Compute threads of each worker or rank [default: the usable cores, shared among them]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The vector instructions to use: auto, avx512-bf16, avx512, avx2, neon or portable
    #[arg(long, value_name = "NAME", default_value = "auto")]
    kernels: Isa,
    /// Hold and multiply the weights as 8-bit integers: about twice as fast in half the memory, and slightly less exact
    #[arg(long, value_name = "METHOD", value_parser = ["int8"])]
    quantization: Option<String>,
    /// Guess tokens from earlier text, which speeds up replies that copy and changes none: '{"method": "ngram"}'
    #[arg(long, value_name = "JSON", value_parser = crate::worker::speculation::parse)]
    speculative_config: Option<Lookup>,
    /// The most tokens in a prompt and its reply together [default: the model's context]
    #[arg(long, value_name = "TOKENS")]
    max_model_len: Option<usize>,
    /// Tokens in a block of the KV cache: a multiple of 16
    #[arg(long, value_name = "TOKENS", default_value_t = EngineConfig::default().block_size)]
    block_size: usize,
    /// The most memory that the KV cache of each worker or rank may take, such as 512MiB or 4GiB
    #[arg(long, value_name = "SIZE", visible_alias = "kv-cache-memory-bytes")]
    #[arg(default_value_t = ByteSize(EngineConfig::default().kv_cache_memory))]
    kv_cache_memory: ByteSize,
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
        let config = self.config(count);
        let (model, prompts, sight) = self.load(&config).await?;
        let names = if self.served_model_name.is_empty() { &[self.model.clone()][..] } else { &self.served_model_name };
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
            ..WorkerOptions::new(&self.model)
        };
        let (info, metrics) = (*engines[0].info(), Metrics::default());
        tracing::info!(
            kernels = %self.kernels,
            workers,
            ranks,
            threads = config.threads,
            context = info.max_model_len,
            cache_tokens = info.num_blocks * info.block_size,
            "loaded {}",
            self.model,
        );
        let worker = |(index, engines)| {
            let vision = sight.as_ref().map(|sight| sight.start(config.threads * ranks)).transpose()?;
            let options = WorkerOptions { vision, ..options.clone() };
            Ok(Worker::new(engines, prompts.clone(), options, &metrics, index * ranks))
        };
        let workers = engines.chunks(ranks).enumerate().map(worker).collect::<anyhow::Result<_>>()?;
        Ok(Started { workers, metrics, info })
    }

    /// Finds the model's files. Whatever can be refused without the weights is refused before they are downloaded.
    async fn fetch(&self, engine: EngineConfig) -> anyhow::Result<ModelFiles> {
        let (name, template, auto_spans) = (self.model.clone(), self.chat_template.clone(), self.auto_spans.is_some());
        let hub = Hub { revision: self.revision.clone(), ..Hub::from_env() };
        let fetch = move || {
            let config = |path: &Path| {
                let model = ModelConfig::read(path)?.for_context(engine.max_model_len);
                anyhow::ensure!(
                    !(auto_spans && model.has_recurrent_layers()),
                    "--auto-spans cannot be used: this model has recurrent layers, whose state cannot be moved to another position"
                );
                Ok(engine.check(model.max_positions)?)
            };
            let before_weights = |files: &ModelFiles| {
                PromptFormat::load(&files.clone().with_chat_template(template.clone()))?;
                read_image_settings(files).map(drop)
            };
            let files =
                ModelFiles::fetch_from(&hub, &name, &Checks { config: &config, before_weights: &before_weights });
            files.map(|files| files.with_chat_template(template))
        };
        Ok(spawn_blocking(fetch).await??)
    }

    /// Reads the weights and the tokenizer side by side.
    async fn load(&self, config: &EngineConfig) -> anyhow::Result<(Arc<CpuModel>, Arc<PromptFormat>, Option<Sight>)> {
        let precision = if self.quantization.is_some() { Precision::Int8 } else { Precision::Bf16 };
        let arithmetic = Arithmetic { isa: self.kernels, precision };
        let files = Arc::new(self.fetch(config.clone()).await?);
        let prompts = spawn_blocking({
            let files = files.clone();
            move || PromptFormat::load(&files)
        });
        let (images, theirs) = (self.images.clone(), files.clone());
        let sight = spawn_blocking(move || images.load(&theirs, arithmetic.isa));
        let max_model_len = self.max_model_len;
        let model = spawn_blocking(move || {
            let config = ModelConfig::read(&files.config)?.for_context(max_model_len);
            CpuModel::load(config, &files.weights, arithmetic, Pool::default_threads())
        });
        // The tokenizer is ready first, so a fault in it or in the template shows at once.
        let prompts = Arc::new(prompts.await??);
        Ok((Arc::new(model.await??), prompts, sight.await??))
    }

    pub(crate) fn auto_spans(&self) -> Option<AutoSpans> {
        self.auto_spans.as_deref().map(AutoSpans::new)
    }

    fn config(&self, engines: usize) -> EngineConfig {
        EngineConfig {
            threads: self.threads.unwrap_or((Pool::default_threads() / engines).max(1)),
            max_model_len: self.max_model_len,
            block_size: self.block_size,
            kv_cache_memory: self.kv_cache_memory.as_u64(),
            max_num_batched_tokens: self.max_num_batched_tokens,
            max_num_seqs: self.max_num_seqs,
            lookup: self.speculative_config,
        }
    }
}
