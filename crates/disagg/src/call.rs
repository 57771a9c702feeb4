//! A client's request, and the legs that are made from it.

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH};
use http::{HeaderMap, Method, Request, Uri};
use kvloom_api::{ApiType, JsonObject, NotAnObject};
use serde::Serialize;

use crate::Source;

pub(crate) const TRANSFER_PARAMS: &str = "kv_transfer_params";

/// An inference request. A clone shares the body's bytes.
#[derive(Clone, Debug)]
pub struct Call {
    pub api: ApiType,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: JsonObject,
    /// A peer that has a prefix of the prompt cached, for the worker that computes the prompt to pull.
    pub source: Option<Source>,
}

impl Call {
    /// The driver has already removed the headers that are not for workers.
    pub fn new(api: ApiType, request: Request<Bytes>) -> Result<Self, NotAnObject> {
        let (mut head, body) = request.into_parts();
        head.headers.remove(CONTENT_LENGTH);
        // Replies are read on their way through.
        head.headers.remove(ACCEPT_ENCODING);
        Ok(Self { api, uri: head.uri, headers: head.headers, body: JsonObject::parse(body)?, source: None })
    }

    pub(crate) fn capped(&self) -> Self {
        Self { body: self.api.cap(&self.body), ..self.clone() }
    }

    /// Replaces the client's `kv_transfer_params`, in each place where a worker looks for them.
    pub(crate) fn with_transfer(self, params: impl Serialize) -> Self {
        self.with_params(TRANSFER_PARAMS, params)
    }

    pub(crate) fn with_params(self, name: &str, params: impl Serialize) -> Self {
        let mut call = self.with_field(name, &params);
        if call.has_extra_args() {
            let set = |extra: &mut JsonObject| extra.set(name, &params);
            call.body.edit("sampling_params", |sampling| sampling.edit("extra_args", set));
        }
        call
    }

    /// Tells the worker that there is nothing to transfer, whatever the client said.
    pub(crate) fn with_no_transfer(self) -> Self {
        let mut call = self.with_field(TRANSFER_PARAMS, ());
        if call.has_extra_args() {
            let remove = |extra: &mut JsonObject| extra.remove(TRANSFER_PARAMS);
            call.body.edit_existing("sampling_params", |sampling| sampling.edit_existing("extra_args", remove));
        }
        call
    }

    pub fn with_field(mut self, name: &str, value: impl Serialize) -> Self {
        self.body.set(name, value);
        self
    }

    pub fn request(&self) -> Request<Bytes> {
        let mut request = Request::new(self.body.to_bytes());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = self.headers.clone();
        request
    }

    /// Whether the request refers to something that only the decode worker has stored, or is to store.
    pub(crate) fn needs_stored_state(&self) -> bool {
        match self.api {
            ApiType::Responses => {
                let has_reference = |input: &Bytes| memchr::memmem::find(input, br#""item_reference""#).is_some();
                let names = ["previous_response_id", "conversation", "background"];
                names.iter().any(|name| asks_for(&self.body, name)) || self.body.raw("input").is_some_and(has_reference)
            }
            ApiType::Chat | ApiType::Completions | ApiType::Messages | ApiType::Generate => false,
        }
    }

    pub(crate) fn has_several_prompts(&self) -> bool {
        match self.api {
            ApiType::Completions => {
                let items = self.body.raw("prompt").and_then(|prompt| prompt.strip_prefix(b"["));
                let holds_prompts = items.is_some_and(|items| matches!(items.trim_ascii(), [b'"' | b'[', ..]));
                holds_prompts && self.body.get::<[serde::de::IgnoredAny; 1]>("prompt").is_none()
            }
            ApiType::Chat | ApiType::Responses | ApiType::Messages | ApiType::Generate => false,
        }
    }

    /// Older vLLM reads a generate request's transfer parameters only from `sampling_params.extra_args`.
    fn has_extra_args(&self) -> bool {
        match self.api {
            ApiType::Generate => true,
            ApiType::Chat | ApiType::Completions | ApiType::Responses | ApiType::Messages => false,
        }
    }
}

/// Whether a field is there and asks for something: it is not null, false, zero or empty.
pub fn asks_for(body: &JsonObject, name: &str) -> bool {
    let is_empty = |raw: &[u8]| matches!(raw, [b'"' | b'[' | b'{', inner @ .., _] if inner.trim_ascii().is_empty());
    let is_off = |raw: &[u8]| matches!(raw, b"null" | b"false") || body.get(name) == Some(0.0);
    body.raw(name).is_some_and(|raw| !is_empty(raw) && !is_off(raw))
}
