//! Each API's own spelling of a request and its reply, and the routes that stop before generation.

pub(crate) mod api_type;
pub(crate) mod chat;
pub(crate) mod completions;
pub(crate) mod generate;
pub(crate) mod messages;
pub(crate) mod models;
pub(crate) mod pooling;
pub(crate) mod responses;
pub(crate) mod tokenize;
