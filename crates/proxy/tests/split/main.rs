//! The split protocols against recording workers, through the sidecar and through the router.

mod chunked;
mod coordinator;
mod encode;
mod failures;
mod handshakes;
mod intake;
mod legs;
mod metrics;
mod moriio;
mod ranks;
mod rig;
mod sglang;
mod sidecar;
mod usage;
mod waits;
mod worker;
