//! An endpoint picker's decisions: llm-d's filters, scorers, pickers, profile handlers and flow control, as typed
//! stages over the same [`crate::Router`] that the proxy drives.
//!
//! A [`Plan`] is a compiled config. A [`Scheduler`] runs it: a [`Job`] is submitted, may wait, and ends in a
//! [`Decision`] or a [`Rejection`]. The stages' fields are the plugins' parameters, under llm-d's names.

mod admission;
mod burst;
mod filter;
mod flow;
mod handler;
mod job;
mod latency;
mod ledger;
mod picker;
mod plan;
mod pod;
mod round;
mod scheduler;
mod scorer;
mod session;

pub use admission::{Admitter, Concurrency, Detector, Probabilistic, Utilization};
pub use burst::Burst;
pub use filter::{AttributeFilter, ByLabel, Filter, LabelSelector, LoadFilter, PrefixAffinity, TopologyFilter};
pub use flow::{Band, Ceiling, Fairness, FlowControl, Holdback, Limits, Order, ProgramAware};
pub use handler::{Decider, Disaggregation, Handler, PrefixDecider};
pub use job::{Decision, Job, JobId, Outcome, Rejection, Subset};
pub use latency::{LatencyScorer, Predictor, SloTier};
pub use picker::{Draw, Picker};
pub use plan::{InFlight, PeerSource, Plan, PrefixBlocks, Profile, TopologyLabels};
pub use pod::{Labels, Pod, Readings, Stage};
pub use scheduler::Scheduler;
pub use scorer::{ActiveRequest, AttributeScorer, ContextLength, HeaderLabel, PrefixScorer, Scorer};
pub use session::Session;
