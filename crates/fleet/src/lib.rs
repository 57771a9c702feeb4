//! Drives the scheduler of `kvloom-route` with real workers: finds them, watches them, and reads requests for it.
#![forbid(unsafe_code)]

pub mod body;
pub mod discovery;
pub mod events;
pub mod fleet;
pub mod journal;
mod kube;
pub mod metrics;
pub mod prompt;
pub mod scrape;
mod spans;
pub mod ticket;

pub use self::kube::{Cluster, Election, KubeError};
pub use fleet::WorkerSpec;
