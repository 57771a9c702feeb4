//! Every placement decision, free of I/O, so that a proxy and a simulator can drive the same code.
//!
//! A caller turns a request into a [`Prompt`] and hands it to [`Router::place`]. The prefix index publishes one
//! [`PrefixMatch`] for each endpoint, the [`Policy`] picks among them, and the [`InFlight`] in the answer counts
//! the request against its endpoint until it is dropped.
#![forbid(unsafe_code)]

mod index;
mod load;
mod policy;
mod prompt;
mod router;

pub use index::PrefixMatch;
pub use load::{InFlight, Load};
pub use policy::{Policy, UnknownPolicy};
pub use prompt::{Prompt, PromptBuilder, PromptKind};
pub use router::{EndpointId, Placement, Router};

/// A count of tokens. Text that was not tokenized counts as one token for every four bytes.
pub type Tokens = u64;
