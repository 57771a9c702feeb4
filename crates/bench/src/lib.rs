//! Measuring servers from a client's side, and simulating fleets.
//!
//! A [`Workload`](workload::Workload) is sent to a real server by [`load`], or to modelled workers by [`simulation`].
//! Either gives a [`Run`](run::Run), and a [`Report`](report::Report) shows some of those side by side.
#![forbid(unsafe_code)]

pub mod calibration;
mod client;
mod json_lines;
pub mod load;
pub mod planning;
mod progress;
pub mod report;
pub mod reuse;
pub mod run;
pub mod simulation;
pub mod speeds;
pub mod transfers;
pub mod workload;

pub use client::{Chunk, Chunks, Client};
