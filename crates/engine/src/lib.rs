//! The inference engine: token ids in, token ids out. It knows no HTTP and no text.
//!
//! [`Scheduler`] is the logic, one step at a time, over any [`kvloom_model::Backend`]. [`Engine`] gives one a thread.

mod config;
mod engine;
mod request;
mod sampler;
mod scheduler;
mod sequence;

pub use config::{EngineConfig, EngineInfo, StartError};
pub use engine::Engine;
pub use request::{Event, Finish, Generation, Logprobs, Request, Sampling, SubmitError, TokenField};
pub use scheduler::{Scheduler, Stats};
pub use sequence::Sequence;
