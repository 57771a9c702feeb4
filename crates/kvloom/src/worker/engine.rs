//! `kvloom engine`, and the engine's flags.

use bytesize::ByteSize;
use kvloom_api::{AutoSpans, limits};
use kvloom_engine::EngineConfig;
use kvloom_model::Pool;
use kvloom_net::{ApiKey, require_keys};

use crate::cli::config_file::ConfigFlag;
use crate::cli::listen::ListenFlags;
use crate::worker::images::ImageFlags;
use crate::worker::kv::KvFlags;
use crate::worker::model::{ModelFlags, Needs};
use crate::worker::publish::PublishFlags;
use crate::worker::ranks::RankFlags;
use crate::worker::speculation::Speculation;
use crate::worker::start::Layout;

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
        let (ranks, affinity) = (self.ranks.data_parallel_size, self.ranks.conversations.affinity()?);
        let layout = Layout {
            workers: 1,
            ranks,
            affinity,
            channel_host: &self.listen.host,
            more_models: &[],
            warms_spans: false,
        };
        let start = async {
            let model = self.engine.start(layout, &self.listen).await?.models.remove(0);
            let hand_over = async move {
                for worker in model.workers {
                    worker.hand_over().await;
                }
            };
            let keys = self.api_key.iter().cloned().collect();
            Ok((require_keys(model.routers[0].clone(), &keys), hand_over))
        };
        self.listen.serve_then(start).await
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Engine")]
pub(crate) struct EngineFlags {
    #[command(flatten)]
    pub(super) model: ModelFlags,
    /// The names that clients may call the model by [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    pub(super) served_model_name: Vec<String>,
    /// The memory for responses that `previous_response_id` can name; the least recently used go first, and 0 stores none
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(limits::STORED_RESPONSE_BYTES as u64))]
    pub(super) max_stored_responses_size: ByteSize,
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
    pub(super) kv_cache_memory: Option<ByteSize>,
    /// The most tokens in one step. Fewer means shorter pauses in streams while a long prompt is read
    #[arg(long, value_name = "TOKENS", default_value_t = EngineConfig::default().max_num_batched_tokens)]
    max_num_batched_tokens: usize,
    /// The most sequences that run at once
    #[arg(long, value_name = "N", default_value_t = EngineConfig::default().max_num_seqs)]
    max_num_seqs: usize,
    /// Reuse documents' KV at any position, approximately, for clients that mark no spans. Documents are Anthropic
    /// `document` blocks. With the SEPARATOR '\n\n' they are also the retrieved paragraphs in a prompt, as LlamaIndex,
    /// LangChain and Haystack write it, and with any other whatever stands between two of it
    #[arg(long, value_name = "SEPARATOR", num_args = 0..=1, default_missing_value = "")]
    auto_spans: Option<String>,
    #[command(flatten)]
    pub(super) kv: KvFlags,
    #[command(flatten)]
    images: ImageFlags,
    #[command(flatten)]
    pub(super) events: PublishFlags,
}

impl EngineFlags {
    /// What the flags ask of the first model that generates.
    pub(super) fn needs(&self, engine: &EngineConfig) -> Needs {
        let draft =
            if let Some(Speculation::Draft(draft)) = &self.speculative_config { Some(draft.clone()) } else { None };
        Needs { engine: engine.clone(), auto_spans: self.auto_spans.is_some(), images: self.images.clone(), draft }
    }

    pub(crate) fn auto_spans(&self) -> Option<AutoSpans> {
        self.auto_spans.as_deref().map(AutoSpans::new)
    }

    /// All but what depends on the model.
    pub(super) fn config(&self, engines: usize) -> EngineConfig {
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
