//! The edits that a proxy makes to a request that may be split between workers.

pub(crate) mod cap;
pub(crate) mod transfer_params;
