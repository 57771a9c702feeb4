//! Measuring servers from a client's side.
#![forbid(unsafe_code)]

mod client;
mod json_lines;
pub mod reuse;

pub use client::{Chunks, Client};
