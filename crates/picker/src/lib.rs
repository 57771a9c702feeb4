//! The endpoint picker: Envoy's external processor, which tells it where each request goes.
//!
//! An `Exchange` follows one request's stream of messages. It has `kvloom-fleet` read and place the request, and turns
//! the answer into the headers that Envoy and a sidecar obey. This crate never talks to a worker.
#![forbid(unsafe_code)]

mod exchange;
mod grpc;
mod health;
mod metrics;
mod picker;
mod proto;
mod refusal;
mod replies;
mod request;
mod response;
mod service;

pub use picker::{Picker, PickerOptions};
