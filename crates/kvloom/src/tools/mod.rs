//! The commands that serve nothing: they measure, simulate, check a file or talk to a server.

mod autoscale;
pub(crate) mod bench;
pub(crate) mod chat;
pub(crate) mod check;
pub(crate) mod client;
pub(crate) mod compare;
pub(crate) mod report;
pub(crate) mod simulate;
pub(crate) mod transfers;
pub(crate) mod workload;
