//! Text encoders that give one vector for a whole input: an embedding, or a reranker's score.

mod config;
mod forward;
mod weights;

pub use config::PoolingConfig;
pub use forward::{PoolingBackend, PoolingInput};
pub use weights::PoolingModel;
