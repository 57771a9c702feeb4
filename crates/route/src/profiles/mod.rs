//! llm-d's scheduling plugins as typed stages: filters, scorers, pickers, profile handlers and admitters.
//!
//! The fields of each stage are its plugin's parameters, under llm-d's names.

mod admission;
mod burst;
pub(crate) mod cycle;
mod filter;
pub(crate) mod handler;
mod latency;
mod picker;
mod producers;
pub(crate) mod profile;
pub(crate) mod rollout;
pub(crate) mod scorer;
mod session;

pub use admission::{Admitter, Concurrency, Detector, Probabilistic, Utilization};
pub use burst::Burst;
pub use filter::{AttributeFilter, ByLabel, Filter, LabelSelector, LoadFilter, PrefixAffinity, TopologyFilter};
pub use handler::{Decider, Disaggregation, Handler, PrefixDecider};
pub use latency::{LatencyScorer, Predictor, SloTier};
pub use picker::{Draw, Picker};
pub use producers::{InFlightLoad, PeerSource, PrefixBlocks, TopologyLabels};
pub use profile::Profile;
pub use rollout::{GatingMode, HeaderSelector, RevisionGating, RolloutScreener};
pub use scorer::{ActiveRequest, AttributeScorer, ContextLength, HeaderLabel, PrefixScorer, Scorer};
pub use session::Session;
