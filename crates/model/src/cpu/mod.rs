//! The CPU back end.

mod forward;
mod weights;

pub use forward::CpuBackend;
pub use weights::{Arithmetic, CpuModel};
