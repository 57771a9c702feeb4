//! The flags that give simulated workers links to each other and a slower tier.

use anyhow::Context;
use kvloom_api::scrape::MAX_CACHE_TOKENS;
use kvloom_bench::speeds::Speeds;
use kvloom_bench::transfers::{SlowTier, Transfers};

use crate::cli::values::{number, whole};

const GBPS: std::ops::RangeInclusive<f64> = 0.01..=1e6;

#[derive(clap::Args)]
#[command(next_help_heading = "Pulls and tiers")]
pub(crate) struct TransferFlags {
    /// Let workers pull prefixes from each other, over network links of this many Gbit/s [default: no pulls]
    #[arg(long, value_name = "GBIT/S", value_parser = number(GBPS))]
    link_gbps: Option<f64>,
    /// Give each worker a slower cache tier of this size, such as host memory or a disk [default: none]
    #[arg(long, value_name = "TOKENS", value_parser = whole::<u64>(1..=MAX_CACHE_TOKENS))]
    tier_tokens: Option<u64>,
    /// The speed at which a worker loads from its slower tier
    #[arg(long, value_name = "GBIT/S", requires = "tier_tokens", default_value_t = 400.0, value_parser = number(GBPS))]
    tier_gbps: f64,
    /// The size of one token's KV [default: that of the preset's model]
    #[arg(long, value_name = "BYTES", value_parser = whole::<u64>(1..=1 << 30))]
    kv_bytes_per_token: Option<u64>,
}

impl TransferFlags {
    /// Returns a line for the report for each thing that it adds. `preset_bytes` is the size of a token's KV, if known.
    pub(crate) fn apply(&self, speeds: &mut Speeds, preset_bytes: Option<u64>) -> anyhow::Result<Vec<String>> {
        let token_time = |gbps: f64| {
            let bytes = self.kv_bytes_per_token.or(preset_bytes);
            let bytes = bytes.context("a calibration does not say how large KV is, so give --kv-bytes-per-token")?;
            anyhow::Ok(8.0 * bytes as f64 / (gbps * 1e9))
        };
        let tier = |tokens| token_time(self.tier_gbps).map(|load_token_s| SlowTier { tokens, load_token_s });
        let pull_token_s = self.link_gbps.map(token_time).transpose()?;
        speeds.transfers = Transfers { pull_token_s, tier: self.tier_tokens.map(tier).transpose()? };
        speeds.transfer_token_s = pull_token_s.unwrap_or(speeds.transfer_token_s);
        let link = self.link_gbps.map(|gbps| format!("Links: {gbps} Gbit/s for each worker"));
        let tier = self.tier_tokens.map(|tokens| format!("Slower tiers: {tokens} tokens at {} Gbit/s", self.tier_gbps));
        Ok(link.into_iter().chain(tier).collect())
    }
}
