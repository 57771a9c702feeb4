//! The protocols that split a request among encode, prefill and decode workers. It opens no socket and chooses no
//! worker.
//!
//! A driver turns a client's request into a [`Call`] and gives it to a [`Protocol`], with a [`Link`] to each worker.
//! Dropping the future, or the body of the reply, cancels both legs and gives back what they hold.
#![forbid(unsafe_code)]

mod address;
mod call;
mod chunked;
mod concurrent;
mod config;
mod connectors;
mod continuation;
mod encode;
mod failure;
mod handover;
mod lease;
mod link;
mod prefill;
mod protocol;
mod reply;
mod source;
mod staged;
mod usage;

pub use address::{Address, AddressError};
pub use call::{Call, asks_for};
pub use config::{Config, Connector};
pub use connectors::moriio::{MoriioConfig, MoriioHosts, MoriioPorts};
pub use connectors::offloading::P2pPorts;
pub use connectors::sglang::no_prefill_worker;
pub use connectors::shared_storage::Unsplit;
pub use continuation::{can_start_anywhere, continued_chat};
pub use encode::{EcConnector, Encoded, EncoderLeg, OnConflict, drop_repeats};
pub use failure::{Failure, LegFailure};
pub use link::{LeaseRelease, Link, SendError};
pub use prefill::{Retries, ask};
pub use protocol::Protocol;
pub use source::{Source, with_key};
pub use staged::{Prefilled, Staged};
