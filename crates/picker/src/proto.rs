//! The fields of `envoy.service.ext_proc.v3` that a picker reads or writes. Others are skipped when decoding.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::{Message, Oneof};
use prost_types::Struct;

pub(crate) const SERVICE: &str = "envoy.service.ext_proc.v3.ExternalProcessor";
pub(crate) const PROCESS: &str = "/envoy.service.ext_proc.v3.ExternalProcessor/Process";

#[derive(Clone, PartialEq, Message)]
pub(crate) struct ProcessingRequest {
    #[prost(oneof = "Event", tags = "2, 3, 4, 5, 6, 7")]
    pub event: Option<Event>,
    #[prost(message, optional, tag = "8")]
    pub metadata_context: Option<Metadata>,
}

#[derive(Clone, PartialEq, Oneof)]
pub(crate) enum Event {
    #[prost(message, tag = "2")]
    RequestHeaders(HttpHeaders),
    #[prost(message, tag = "3")]
    ResponseHeaders(HttpHeaders),
    #[prost(message, tag = "4")]
    RequestBody(Chunk),
    #[prost(message, tag = "5")]
    ResponseBody(Chunk),
    #[prost(message, tag = "6")]
    RequestTrailers(()),
    #[prost(message, tag = "7")]
    ResponseTrailers(()),
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Metadata {
    #[prost(btree_map = "string, message", tag = "1")]
    pub filter_metadata: BTreeMap<String, Struct>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct HttpHeaders {
    #[prost(message, optional, tag = "1")]
    pub headers: Option<HeaderList>,
    #[prost(bool, tag = "3")]
    pub end_of_stream: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct HeaderList {
    #[prost(message, repeated, tag = "1")]
    pub headers: Vec<Header>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Header {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    pub raw_value: Bytes,
}

/// `HttpBody` on the way in, and `StreamedBodyResponse` on the way out.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Chunk {
    #[prost(bytes = "bytes", tag = "1")]
    pub body: Bytes,
    #[prost(bool, tag = "2")]
    pub end_of_stream: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct ProcessingResponse {
    #[prost(oneof = "Reply", tags = "1, 2, 3, 4, 5, 6, 7")]
    pub reply: Option<Reply>,
    #[prost(message, optional, tag = "8")]
    pub dynamic_metadata: Option<Struct>,
}

#[derive(Clone, PartialEq, Oneof)]
pub(crate) enum Reply {
    #[prost(message, tag = "1")]
    RequestHeaders(Wrapped),
    #[prost(message, tag = "2")]
    ResponseHeaders(Wrapped),
    #[prost(message, tag = "3")]
    RequestBody(Wrapped),
    #[prost(message, tag = "4")]
    ResponseBody(Wrapped),
    #[prost(message, tag = "5")]
    RequestTrailers(()),
    #[prost(message, tag = "6")]
    ResponseTrailers(()),
    #[prost(message, tag = "7")]
    Immediate(ImmediateResponse),
}

/// `HeadersResponse` or `BodyResponse`.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Wrapped {
    #[prost(message, optional, tag = "1")]
    pub response: Option<CommonResponse>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct CommonResponse {
    #[prost(message, optional, tag = "2")]
    pub header_mutation: Option<HeaderMutation>,
    #[prost(message, optional, tag = "3")]
    pub body_mutation: Option<BodyMutation>,
    #[prost(bool, tag = "5")]
    pub clear_route_cache: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct HeaderMutation {
    #[prost(message, repeated, tag = "1")]
    pub set_headers: Vec<HeaderOption>,
    #[prost(string, repeated, tag = "2")]
    pub remove_headers: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct HeaderOption {
    #[prost(message, optional, tag = "1")]
    pub header: Option<Header>,
    #[prost(int32, tag = "3")]
    pub append_action: i32,
}

/// An `append_action`.
pub(crate) const OVERWRITE_OR_ADD: i32 = 2;

#[derive(Clone, PartialEq, Message)]
pub(crate) struct BodyMutation {
    #[prost(message, optional, tag = "3")]
    pub streamed_response: Option<Chunk>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct ImmediateResponse {
    /// `HttpStatus` has the shape of a wrapped number.
    #[prost(message, optional, tag = "1")]
    pub status: Option<u32>,
    #[prost(message, optional, tag = "2")]
    pub headers: Option<HeaderMutation>,
    #[prost(string, tag = "3")]
    pub body: String,
}
