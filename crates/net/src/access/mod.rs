//! What is kept of each request that a face answers: a line of the access log, a span, and its tenant's usage.
//!
//! All three are written from one [`AccessRecord`] when the reply ends. None holds a key, a query, a prompt or a reply.

mod line;
mod log;
mod middleware;
mod record;
mod tokens;

pub use log::AccessLog;
pub(crate) use middleware::{ClientAddress, record_requests};
pub use record::AccessRecord;
pub(crate) use record::TenantSlot;
pub(crate) use tokens::TokenCounts;

/// Whether this process has an access log or exports traces.
pub fn is_on() -> bool {
    AccessLog::get().is_some() || kvloom_trace::is_on()
}
