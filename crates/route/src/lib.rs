//! Every placement decision, free of I/O and of any clock, so that the proxy, the picker and the simulator drive the
//! same code.
//!
//! A driver hands a [`RoutingRequest`] to [`Scheduler::submit`]. [`Scheduler::poll`] answers with a [`Decision`] that
//! places all its legs, at once or when workers have room. The driver then reports each leg's first token and end,
//! from which the scheduler learns each worker's speed and the size of its cache.
#![forbid(unsafe_code)]

mod affinity;
mod config;
mod cost;
mod decision;
mod endpoint;
mod ids;
mod index;
pub mod profiles;
mod queue;
mod request;
mod role;
mod scaling;
mod scheduler;

pub use affinity::ledger::{AffinityCandidate, AffinityCharge, ConversationId};
pub use affinity::ranks::{RankPlacement, RankRequest, Ranks, RanksConfig};
pub use affinity::responses::ResponseId;
pub use affinity::{AffinityChoice, AffinityConfig, AffinityTable};
pub use config::{Pulls, SchedulerConfig, Selector};
pub use cost::policy::{Policy, PolicyConfig, QueueSize, UnknownPolicy};
pub use cost::transfer::{TransferTotals, Transferred};
pub use decision::{Decision, Explanation, Outcome, Placement, Prediction, Quote, Rejection};
pub use endpoint::pod::{Pod, Readings};
pub use endpoint::{Load, Status};
pub use ids::{EndpointId, RequestId};
pub use index::approximate::{CacheSize, PrefixIndex, PrefixMatch, Receipt, TierSize};
pub use index::miss::{Miss, MissReason};
pub use index::precise::{CacheEvent, Coverage, GroupKind, PreciseIndex, Scope, StoredBlocks, Tier, TokenPrompt};
pub use index::prompt::{Author, Prompt, PromptBuilder, PromptKind};
pub use queue::flow_config::{Band, Ceiling, Fairness, FlowControl, Holdback, Limits, Order, ProgramAware};
pub use request::{Ending, RoutingRequest, Subset, Usage};
pub use role::{Labels, Role};
pub use scaling::{Demand, Need, ScalingGoal, Sizer};
pub use scheduler::Scheduler;
pub use scheduler::handover::{Handover, Label};
pub use scheduler::replicas::{ReplicaId, Update};

/// A count of tokens. Text that was not tokenized counts as one token for every four bytes.
pub type Tokens = u64;

/// A length of time, or a moment on the driver's clock, which may start anywhere but never runs backwards.
pub type Seconds = f64;
