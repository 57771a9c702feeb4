//! Passing a cache on, when this engine leaves or another arrives.
//!
//! Each request that a router has labelled leaves a [`Record`] in its rank's [`Ledger`]. The router asks for offers
//! from the ledger, and has other engines pull them. [`Drain`] keeps an engine that was told to stop alive for that.

mod drain;
mod ledger;
mod popular;
mod record;
mod routes;
mod running;

pub(crate) use drain::Drain;
pub(crate) use ledger::Ledger;
pub(crate) use record::Record;
pub(super) use record::WireRecord;
pub(super) use routes::{done, offers, pull};
pub(crate) use running::Running;
