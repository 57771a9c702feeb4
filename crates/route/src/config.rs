//! The scheduler's settings.

use crate::profiles::{
    Admitter, Burst, Detector, Handler, InFlightLoad, PeerSource, Predictor, PrefixBlocks, Profile, RolloutScreener,
    TopologyLabels,
};
use crate::{FlowControl, PolicyConfig, TierSize};

/// The default is the cost policy with no admission stage. `kvloom-config` compiles llm-d's configs into this.
#[derive(Clone, Debug, Default)]
pub struct SchedulerConfig {
    pub selector: Selector,
    pub policy: PolicyConfig,
    pub profiles: Vec<Profile>,
    pub admitters: Vec<Admitter>,
    pub rollout: Option<RolloutScreener>,
    /// Judges how full the workers are. Without one, no request is shed for saturation.
    pub detector: Option<Detector>,
    pub flow_control: Option<FlowControl>,
    pub blocks: PrefixBlocks,
    pub in_flight: InFlightLoad,
    pub burst: Option<Burst>,
    pub predictor: Option<Predictor>,
    pub peer_source: Option<PeerSource>,
    pub pulls: Pulls,
    /// The slower tier that every worker has, unless it reports its own.
    pub tier: Option<TierSize>,
    pub topology: TopologyLabels,
    /// How many images or sounds a worker's encoder cache holds.
    pub media_items: usize,
    pub emit_scores: bool,
    /// Whether a sidecar runs the legs, so that the driver sees only the decode leg's reply.
    pub behind_sidecar: bool,
}

/// What chooses the endpoints of a request's legs.
#[derive(Clone, Debug, Default)]
pub enum Selector {
    /// [`SchedulerConfig::policy`] prices the endpoints for each leg, and may hold the request until one has room.
    #[default]
    Policy,
    /// This handler runs [`SchedulerConfig::profiles`], which place all legs at once.
    Profiles(Handler),
}

/// Which workers may be told to pull a prefix from another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pulls {
    Off,
    /// Those that have named the format of their KV, from the others of that format.
    #[default]
    ByFormat,
    /// Those that have named none also pull from each other, as vLLM's do with the `offloading` connector.
    All,
}

impl SchedulerConfig {
    pub fn runs_profiles(&self) -> bool {
        matches!(self.selector, Selector::Profiles(_))
    }

    /// The policy's name, or `profiles`.
    pub fn name(&self) -> &'static str {
        if self.runs_profiles() { "profiles" } else { self.policy.policy.name() }
    }
}

impl From<PolicyConfig> for SchedulerConfig {
    fn from(policy: PolicyConfig) -> Self {
        Self { policy, ..Self::default() }
    }
}
