//! The one driver of the scheduler in `kvloom-route`. It finds and watches workers, reads requests for the scheduler,
//! and serves the pages that explain its choices. It does not know which face a request came by.
//!
//! A face calls [`Fleet::read_request`] and [`Fleet::submit`], and gets a [`Route`] with a [`Leg`] for each worker.
//! A leg counts as its worker's load until it is dropped.
#![forbid(unsafe_code)]

pub mod body;
mod config;
pub mod discovery;
mod driver;
pub mod events;
mod journal;
mod kube;
mod leg;
mod member;
mod metrics;
mod models;
mod notes;
pub mod pages;
mod pull;
pub mod refusal;
mod request;
mod scaling;
mod shared;
mod stored;
mod workers;

pub use self::kube::{Cluster, Election, KubeError};
pub use config::FleetConfig;
pub use driver::Fleet;
pub use leg::{Eviction, Leg, Route};
pub use member::{Member, WorkerSpec};
pub use request::{Incoming, Prepared};
pub use scaling::DeletionCosts;
pub use shared::{SharedState, SharedStateError};
pub use workers::StartError;
