//! The inference engine: token ids in, token ids out. It knows no HTTP and no text.
//!
//! [`Scheduler`] is the logic, one step at a time, over any [`kvloom_model::Backend`]. [`Engine`] gives one a thread.

mod ahead;
mod checkpoints;
mod config;
mod constraint;
mod cores;
mod disk;
mod draft;
mod engine;
mod export;
mod exporter;
mod format;
mod images;
mod lookup;
mod plan;
mod pooler;
mod queue;
mod rank;
mod request;
mod sampler;
mod scheduler;
mod sequence;
mod spans;
mod store;
mod strand;

pub use ahead::Expected;
pub use config::{EngineConfig, EngineInfo, StartError};
pub use constraint::{Constraint, Progress};
pub use cores::Cores;
pub use disk::{DiskError, DiskTier};
pub use draft::{Draft, DraftInfo, Drafter};
pub use engine::Engine;
pub use export::{Exported, Exports};
pub use format::KvFormat;
pub use images::{Embeddings, EncodeError, Encoder, EncoderStats, Encoding, Image, ImageHash, Images, Picture};
pub use kvloom_cache::{
    BlockHash, CacheGroup, CacheShape, Chain, FORK_TOKENS, ImageKey, Observer, Recipe, RepairKey, Stored,
};
pub use kvloom_model::{PoolingConfig, PoolingInput};
pub use lookup::Lookup;
pub use pooler::Pooler;
pub use request::{Event, Finish, Generation, Logprobs, Request, Sampling, SubmitError, TokenField};
pub use scheduler::{Scheduler, Stats};
pub use sequence::Sequence;
pub use spans::{Prophet, Repair, Spans};
pub use store::{Export, Import, KvStore};
