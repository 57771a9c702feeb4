//! Wire formats of the inference APIs, in vLLM's shapes. It opens no socket.
//!
//! [`ApiType::parse`] turns a body into a [`Request`], which no longer knows which API it came by, and a [`Reply`],
//! which writes API-neutral [`Output`] back in that API's shape. Each API is one module between those two.

mod apis;
mod error;
mod json;
pub mod kv_events;
pub mod limits;
mod reply;
mod request;
pub mod scrape;
mod split;
mod transport;

pub use apis::api_type::ApiType;
pub use apis::generate::{Render, Tokenized};
pub use apis::messages::count_tokens;
pub use apis::models::{model_entry, model_list};
pub use apis::pooling::{Pooling, Task};
pub use apis::responses::store::{ResponseStore, TENANT_HEADER, TenantResponses};
pub use apis::tokenize::{Detokenize, Tokenize};
pub use error::ApiError;
pub use json::edit::{JsonObject, NotAnObject};
pub use json::outline;
pub use reply::output::{CallDelta, Candidate, Finish, Generated, Output, PromptInfo, Scored, Usage};
pub use reply::sse;
pub use reply::usage::{ReplyObserver, ReportedUsage, Reuse, has_output};
pub use reply::{Header, Reply, StreamEvent};
pub use request::billing::{without_billing_line, without_billing_line_escaped};
pub use request::conversation::Conversation;
pub use request::grammar::{Grammar, Structure};
pub use request::media::{
    EC_TRANSFER_PARAMS, ENCODE_STAGE, Feature, Features, ImageInput, Media, MediaPart, STAGE_HEADER, STAGE_HEADERS,
};
pub use request::options::{MaxTokens, Options, SEED_HEADER, Sampling, SamplingDefaults, Stop};
pub use request::prompt::Prompt;
pub use request::spans::{AutoSpans, KvReuse, MarkedText, Offsets, Passage, ReusePolicy, Speaker, Warm};
pub use request::tools::{Function, Tools};
pub use request::{REQUEST_ID, Request};
pub use split::transfer_params::{SGLANG_PREFILL_RANK_FIELD, remove_transfer_headers, without_transfer_params};
pub use transport::body::{BodyBudget, BodyBuffer, BodyTimeout, Reservation, edited_body, read_body};
pub use transport::connection::LocalAddress;
pub use transport::kv_routes;
pub use transport::metrics::{metrics_response, metrics_response_of};
pub use transport::notes::{Notes, PromptEstimate, RequestNotes, RunningUsage};
pub use transport::placement::{
    DATA_PARALLEL_RANK, RANK_HEADER, SGLANG_RANK_FIELD, WORKER_HEADER, conversation_name, pin_to_rank, requested_rank,
};
pub use transport::series;
