//! The flags that shape the scheduler's decisions, whether it is real or simulated.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use kvloom_config::PickerConfig;
use kvloom_disagg::Connector;
use kvloom_fleet::FleetConfig;
use kvloom_route::{Policy, PolicyConfig, Pulls, QueueSize, SchedulerConfig};

use crate::cli::yaml::read_text;
use crate::routing::scaling::GoalFlags;
use crate::worker::ranks::AffinityFlags;

#[derive(clap::Args)]
#[command(next_help_heading = "Router")]
pub(crate) struct PlacementFlags {
    /// With prefill workers, split a request if its decode worker lacks this many of its tokens
    #[arg(long, value_name = "TOKENS", default_value_t = PolicyConfig::default().min_split_tokens)]
    min_split_tokens: u64,
    /// The most requests that one worker is given at a time [default: no limit]
    #[arg(long, value_name = "N")]
    max_in_flight: Option<NonZeroU64>,
    /// The most requests that wait in the router. More get 429
    #[arg(long, value_name = "N", default_value_t = PolicyConfig::default().queue_limit.requests)]
    max_queue_requests: usize,
    /// The most memory that the bodies of waiting requests may take
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(PolicyConfig::default().queue_limit.bytes))]
    pub(crate) max_queue_bytes: ByteSize,
    /// Answer 429 once the waiting prompts would take the workers longer than this, such as 5s [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    max_queue_time: Option<Duration>,
    /// Never have a worker pull a cached prefix from another worker; it computes the prefix again instead
    #[arg(long, default_value = "false")]
    no_pulls: bool,
}

impl PlacementFlags {
    /// The scheduler of `config`, or else of the policy. A flag that is not at its default stands over the config.
    pub(crate) fn scheduler(
        &self,
        policy: Option<Policy>,
        affinity: &AffinityFlags,
        config: Option<&PickerConfig>,
    ) -> anyhow::Result<SchedulerConfig> {
        let mut scheduler = config.map(|config| config.scheduler.clone()).unwrap_or_default();
        let (base, default) = (scheduler.policy, PolicyConfig::default());
        let has_own_limit = self.max_queue_requests != default.queue_limit.requests;
        let has_own_split = self.min_split_tokens != default.min_split_tokens;
        scheduler.policy = PolicyConfig {
            policy: policy.unwrap_or(base.policy),
            queue_limit: QueueSize {
                requests: if has_own_limit { self.max_queue_requests } else { base.queue_limit.requests },
                bytes: self.max_queue_bytes.as_u64(),
            },
            max_queue_time: self.max_queue_time.map(|time| time.as_secs_f64()),
            max_in_flight: self.max_in_flight.map(NonZeroU64::get).or(base.max_in_flight),
            min_split_tokens: if has_own_split { self.min_split_tokens } else { base.min_split_tokens },
            affinity: affinity.affinity()?,
        };
        if self.no_pulls {
            scheduler.pulls = Pulls::Off;
        }
        ensure!(
            !scheduler.runs_profiles() || scheduler.policy == base && policy.is_none(),
            "this config's scheduling profiles choose the workers, so --policy, --min-split-tokens, --max-in-flight, \
             --max-queue-* and --conversation-affinity would have no effect; use its plugins and flowControl instead"
        );
        Ok(scheduler)
    }
}

/// The flags of a scheduler that runs before real workers.
#[derive(clap::Args)]
#[command(next_help_heading = "Router")]
pub(crate) struct SchedulerFlags {
    /// How a worker is chosen: cost, round-robin, least-load, weighted or lmetric [default: cost]
    #[arg(long)]
    policy: Option<Policy>,
    /// Seeds the random choices of an EndpointPickerConfig's plugins, such as tie-breaks [default: a random seed]
    #[arg(long, value_name = "N")]
    routing_seed: Option<u64>,
    #[command(flatten)]
    pub(crate) placement: PlacementFlags,
    #[command(flatten)]
    scaling: GoalFlags,
}

impl SchedulerFlags {
    /// `connector` is how KV moves between the workers.
    pub(crate) fn fleet(
        &self,
        affinity: &AffinityFlags,
        config: Option<&PickerConfig>,
        connector: Connector,
    ) -> anyhow::Result<FleetConfig> {
        let mut scheduler = self.placement.scheduler(self.policy, affinity, config)?;
        if connector == Connector::Offloading && scheduler.pulls != Pulls::Off {
            scheduler.pulls = Pulls::All;
        }
        Ok(FleetConfig {
            scheduler,
            seed: self.routing_seed,
            scaling: self.scaling.goal(),
            data: config.map(|config| config.data.clone()).unwrap_or_default(),
            rules: config.map(|config| config.rules.clone()),
            ..FleetConfig::default()
        })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Router")]
pub(crate) struct PickerConfigFlag {
    /// Route by an llm-d EndpointPickerConfig, as `kvloom epp --config-file` does
    #[arg(long, value_name = "FILE")]
    picker_config: Option<PathBuf>,
}

impl PickerConfigFlag {
    pub(crate) fn read(&self) -> anyhow::Result<Option<PickerConfig>> {
        Ok(self.picker_config.as_deref().map(read_picker_config).transpose()?.inspect(note_unused))
    }
}

pub(crate) fn read_picker_config(path: &Path) -> anyhow::Result<PickerConfig> {
    read_text(path).and_then(|text| Ok(PickerConfig::compile(&text)?)).with_context(|| path.display().to_string())
}

pub(crate) fn note_unused(config: &PickerConfig) {
    if !config.unused.is_empty() {
        tracing::info!("these settings have no effect in kvloom: {}", config.unused.join(", "));
    }
}
