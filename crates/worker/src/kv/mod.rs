//! KV that comes from elsewhere before a request runs, and goes elsewhere once its prompt is computed: between
//! workers, and to and from disk. Whatever fails here costs a recompute and nothing more.

mod channel;
mod embeddings;
mod gather;
mod handover;
mod handshake;
mod holder;
mod keep;
mod lease;
mod peer;
mod pull;
mod routes;
mod supply;
mod tickets;
mod wire;

pub use channel::{ChannelOptions, KvChannel};
pub(crate) use gather::gather;
pub(crate) use handover::{Drain, Ledger, Record, Running};
pub(crate) use handshake::Offer;
pub(crate) use holder::Holder;
pub(crate) use keep::{Keeper, Keeping};
pub(crate) use pull::Source;
pub(crate) use routes::routes;
