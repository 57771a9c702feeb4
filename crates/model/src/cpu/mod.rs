//! The CPU back end.

mod converted;
mod feed_forward;
mod forward;
mod load;
mod memory;
mod mixers;
mod model;
mod passes;
mod weights;

pub use model::CpuModel;
