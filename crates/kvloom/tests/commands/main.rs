//! The built binary, driven as a user would drive it, with a real model.

mod access;
mod chat;
mod compare;
mod config_files;
mod descriptors;
mod handover;
mod hybrids;
mod images;
mod limits;
mod measuring;
mod precise;
mod pricing;
mod publishing;
mod pulls;
mod ranks;
mod released;
mod routing;
mod serving;
mod sidecar;
mod soak;
mod split;
mod start_up;
mod support;
mod transfer;
mod turns;
mod uploads;
