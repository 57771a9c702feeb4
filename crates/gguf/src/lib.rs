//! The header of a GGUF file: its metadata, and where its tensors are.
//!
//! A model's file comes from anywhere, so nothing here allocates by a count that the file has not backed with bytes, and
//! a header has stated limits.

mod header;
mod parts;
mod reader;
mod tensor;
mod value;

use std::io;
use std::path::PathBuf;

pub use header::{Header, is_gguf};
pub use parts::{Part, read_parts};
pub use tensor::{Tensor, TensorType};
pub use value::Value;

/// Why a header cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("cannot be read: {0}")]
    Unreadable(#[from] io::Error),
    #[error("is truncated: it has {found} bytes and needs at least {needed}")]
    Truncated { found: u64, needed: u64 },
    #[error("is invalid: {0}")]
    Invalid(String),
}

/// One line that names a file and what is wrong with it.
#[derive(Debug, thiserror::Error)]
#[error("{} {fault}", path.display())]
pub struct Error {
    pub path: PathBuf,
    pub fault: Fault,
}

fn invalid<T>(cause: impl Into<String>) -> Result<T, Fault> {
    Err(Fault::Invalid(cause.into()))
}
