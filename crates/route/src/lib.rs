//! Every placement decision, free of I/O and of any clock, so that a proxy and a simulator can drive the same code.
//!
//! A driver turns a request into a [`Demand`] and hands it to [`Router::submit`]. [`Router::poll`] answers with a
//! [`Verdict`], at once or when a worker has room. The driver then reports what it sees of the request, its first
//! token and its end, and from those the router learns each worker's speed and the size of its cache.
#![forbid(unsafe_code)]

mod affinity;
mod cost;
mod endpoint;
mod fleet;
mod index;
pub mod profiles;
mod queue;
mod request;
mod router;

pub use affinity::ranks::{Ranks, RanksConfig, Stay, Turn};
pub use affinity::{AffinityConfig, Charge, ConversationId, Homes, Pick, Seat};
pub use cost::policy::{Policy, UnknownPolicy};
pub use endpoint::{EndpointId, Load, Role, Status};
pub use index::approximate::{CacheSize, PrefixIndex, PrefixMatch, Receipt};
pub use index::miss::{Miss, MissReason};
pub use index::precise::{CacheEvent, Coverage, GroupKind, PreciseIndex, Scope, StoredBlocks, Tier, TokenPrompt};
pub use index::prompt::{Prompt, PromptBuilder, PromptKind};
pub use queue::QueueSize;
pub use request::{Demand, Ending, Explanation, Placement, Quote, Refusal, RequestId, Usage, Verdict};
pub use router::{Router, RouterConfig};

/// A count of tokens. Text that was not tokenized counts as one token for every four bytes.
pub type Tokens = u64;

/// A length of time, or a moment on the driver's clock, which may start anywhere but never runs backwards.
pub type Seconds = f64;
