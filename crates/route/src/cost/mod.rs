//! The policies, which price each endpoint for a leg, and what they learn of workers' speeds.

pub(crate) mod backlog;
pub(crate) mod balancer;
mod fit;
pub(crate) mod policy;
pub(crate) mod price;
pub(crate) mod pull;
pub(crate) mod speed;
pub(crate) mod transfer;
pub(crate) mod warmth;
