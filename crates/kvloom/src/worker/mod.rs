//! `kvloom engine`, and the flags of a worker, which `serve` shares.

pub(crate) mod engine;
pub(crate) mod images;
pub(crate) mod kv;
mod memory;
mod model;
mod pooling;
pub(crate) mod publish;
pub(crate) mod ranks;
pub(crate) mod speculation;
pub(crate) mod start;
