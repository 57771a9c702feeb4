//! Wire formats of the inference APIs, in vLLM's shapes. It opens no socket.
//!
//! [`ApiType::parse`] turns a body into a [`Request`], which no longer knows which API it came by, and a [`Reply`],
//! which writes API-neutral [`Output`] back in that API's shape. Each API is one module between those two.

mod api_type;
mod body;
mod cap;
mod chat;
mod completions;
mod connection;
mod conversation;
mod edit;
mod error;
mod generate;
mod grammar;
mod json;
pub mod kv_events;
pub mod limits;
mod logprobs;
mod media;
mod message;
mod messages;
mod metrics;
mod models;
mod options;
pub mod outline;
mod output;
mod placement;
mod reply;
mod request;
mod responses;
pub mod scrape;
mod spans;
pub mod sse;
mod tokenize;
mod tools;
mod transfer_params;
mod unsupported;
mod usage;

pub use api_type::ApiType;
pub use body::{BodyBudget, BodyBuffer, BodyTimeout, Reservation, edited_body, read_body};
pub use connection::LocalAddress;
pub use conversation::Conversation;
pub use edit::{JsonObject, NotAnObject};
pub use error::ApiError;
pub use generate::{Render, Tokenized};
pub use grammar::{Grammar, Structure};
pub use media::{EC_TRANSFER_PARAMS, ENCODE_STAGE, Feature, Features, ImageInput, Media, MediaPart, STAGE_HEADER};
pub use messages::{BILLING_BLOCK, count_tokens};
pub use metrics::{metrics_response, metrics_response_of};
pub use models::model_list;
pub use options::{MaxTokens, Options, SEED_HEADER, Sampling, SamplingDefaults, Stop};
pub use output::{Candidate, Finish, Generated, Output, PromptInfo, Scored, Usage};
pub use placement::{DATA_PARALLEL_RANK, RANK_HEADER, WORKER_HEADER, conversation_name, requested_rank};
pub use reply::{Header, Reply, StreamEvent};
pub use request::{Prompt, REQUEST_ID, Request};
pub use spans::{AutoSpans, KvReuse, MarkedText, Offsets, Passage, ReusePolicy, Warm};
pub use tokenize::{Detokenize, Tokenize};
pub use tools::{Function, ToolCall, Tools};
pub use transfer_params::without_transfer_params;
pub use usage::{ReplyObserver, ReportedUsage, Reuse, has_output};
