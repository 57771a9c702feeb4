//! The flags of data-parallel ranks and of conversation affinity, which are the same for engines and routers.

use anyhow::ensure;
use clap::builder::BoolishValueParser;
use kvloom_route::AffinityConfig;

use crate::cli::values::whole;

const MAX_RANKS: u64 = 256;
const MAX_CONVERSATIONS: u64 = 1 << 24;

#[derive(clap::Args)]
#[command(next_help_heading = "Ranks and conversations")]
pub(crate) struct RankFlags {
    /// The data-parallel ranks of each worker. Each has its own scheduler and KV cache
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = whole::<usize>(1..=MAX_RANKS))]
    pub(crate) data_parallel_size: usize,
    #[command(flatten)]
    pub(crate) conversations: AffinityFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Ranks and conversations")]
pub(crate) struct AffinityFlags {
    /// Keep each conversation, as x-conversation-id names it, where its first turn ran
    #[arg(long, default_value = "false")]
    conversation_affinity: bool,
    /// Start a conversation where the fewest tokens live, and not on the next rank or worker in turn
    #[arg(long, env = "TLLM_ADP_TOKEN_AWARE_PLACEMENT", value_parser = BoolishValueParser::new(), default_value = "false")]
    token_aware_placement: bool,
    /// A silent conversation stops counting after this many tokens for each rank are written; 0 is never
    /// [default: what a rank's cache holds]
    #[arg(long, value_name = "TOKENS", env = "TLLM_ADP_TOKEN_AWARE_WINDOW_TOKENS")]
    token_aware_window: Option<u64>,
    /// The most conversations whose homes are remembered
    #[arg(long, value_name = "N", value_parser = whole::<usize>(1..=MAX_CONVERSATIONS))]
    #[arg(default_value_t = AffinityConfig::default().max_conversations)]
    max_conversations: usize,
}

impl AffinityFlags {
    pub(crate) fn affinity(&self) -> anyhow::Result<Option<AffinityConfig>> {
        let Self { token_aware_placement: token_aware, token_aware_window: window, max_conversations, .. } = *self;
        ensure!(
            self.conversation_affinity || !token_aware,
            "token-aware placement (--token-aware-placement or TLLM_ADP_TOKEN_AWARE_PLACEMENT) places conversations: \
             add --conversation-affinity"
        );
        Ok(self.conversation_affinity.then_some(AffinityConfig { token_aware, window, max_conversations }))
    }
}
