//! Which headers cross the proxy.

use std::fmt;

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Request, Response, Version};

/// The headers by which a client steers llm-d: each one's name, and its older one.
pub const OBJECTIVE: [&str; 2] = ["x-llm-d-inference-objective", "x-gateway-inference-objective"];
pub const FAIRNESS_ID: [&str; 2] = ["x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id"];
pub const MODEL_REWRITE: [&str; 2] = ["x-llm-d-model-name-rewrite", "x-gateway-model-name-rewrite"];
pub const FIRST_TOKEN_TARGET: [&str; 2] = ["x-llm-d-slo-ttft-ms", "x-slo-ttft-ms"];
pub const TOKEN_TARGET: [&str; 2] = ["x-llm-d-slo-tpot-ms", "x-slo-tpot-ms"];

/// Says why the router expects a request's uncached tokens to be uncached.
pub const MISS_HEADER: HeaderName = HeaderName::from_static("x-kvloom-miss");
/// Names the worker that computed the prompt, if that is not the one that answered.
pub const PREFILL_HEADER: HeaderName = HeaderName::from_static("x-kvloom-prefill");

/// A header in which an endpoint picker tells a sidecar another worker of a request. It has llm-d's current name, and
/// may have an older one. All are written, since the reader may know only one.
#[derive(Clone, Copy, Debug)]
pub struct RoutingHeader(&'static [HeaderName]);

pub static PREFILLERS: RoutingHeader = RoutingHeader(&PREFILLER_NAMES);
pub static ENCODERS: RoutingHeader = RoutingHeader(&ENCODER_NAMES);
pub static SOURCE: RoutingHeader = RoutingHeader(&SOURCE_NAMES);
pub static RANK: RoutingHeader = RoutingHeader(&RANK_NAMES);

static PREFILLER_NAMES: [HeaderName; 2] =
    [HeaderName::from_static("x-llm-d-prefiller-host-port"), HeaderName::from_static("x-prefiller-host-port")];
static ENCODER_NAMES: [HeaderName; 2] =
    [HeaderName::from_static("x-llm-d-encoder-hosts-ports"), HeaderName::from_static("x-encoder-hosts-ports")];
static SOURCE_NAMES: [HeaderName; 2] = [
    HeaderName::from_static("x-llm-d-kv-cache-source-host-port"),
    HeaderName::from_static("x-kv-cache-source-host-port"),
];
static RANK_NAMES: [HeaderName; 1] = [HeaderName::from_static("x-data-parallel-host-port")];

impl RoutingHeader {
    /// The current name comes first.
    pub fn names(self) -> &'static [HeaderName] {
        self.0
    }

    pub fn set(self, headers: &mut HeaderMap, value: &HeaderValue) {
        self.0.iter().for_each(|name| _ = headers.insert(name, value.clone()));
    }

    pub fn remove(self, headers: &mut HeaderMap) {
        self.0.iter().for_each(|name| _ = headers.remove(name));
    }

    /// Removes it, and returns the values under the first name that has one that is not empty.
    pub fn take(self, headers: &mut HeaderMap) -> Vec<HeaderValue> {
        let values = |name| Vec::from_iter(headers.get_all(name).iter().filter(|value| !value.is_empty()).cloned());
        let taken = self.0.iter().map(values).find(|values| !values.is_empty());
        self.remove(headers);
        taken.unwrap_or_default()
    }
}

impl fmt::Display for RoutingHeader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(HeaderName::as_str)).join(" or "))
    }
}

static HOP_BY_HOP: [HeaderName; 9] = [
    header::CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    header::PROXY_AUTHENTICATE,
    header::PROXY_AUTHORIZATION,
    header::TE,
    header::TRAILER,
    header::TRANSFER_ENCODING,
    header::UPGRADE,
];

/// The value of the first of `names` that has one.
pub fn control<'a>(headers: &'a HeaderMap, names: [&str; 2]) -> Option<&'a str> {
    // A request has few headers, and comparing their names costs less than parsing and hashing one.
    let named = |name| headers.iter().find(|(own, _)| own.as_str() == name).map(|(_, value)| value);
    let values = names.into_iter().filter_map(|name| str::from_utf8(named(name)?.as_bytes()).ok());
    values.map(str::trim).find(|value| !value.is_empty())
}

/// Removes the headers that describe one connection rather than the message (RFC 9110, section 7.6.1).
pub fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let lists = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed = lists.flat_map(|list| list.split(',')).map(str::trim).filter(|&name| name != "keep-alive");
    let present = headers.keys().filter(|name| HOP_BY_HOP.contains(name)).cloned();
    for name in Vec::from_iter(present.chain(listed.filter_map(|name| name.parse().ok()))) {
        headers.remove(name);
    }
}

/// Also removes what the client asked of the proxy itself, which has already read the whole body.
pub fn strip_for_worker(headers: &mut HeaderMap) {
    strip_hop_by_hop(headers);
    headers.remove(header::HOST);
    headers.remove(header::EXPECT);
}

/// A client's request, with nothing left of the connection that it came on.
pub fn for_worker<B>(mut request: Request<B>) -> Request<B> {
    strip_for_worker(request.headers_mut());
    *request.version_mut() = Version::HTTP_11;
    request.extensions_mut().clear();
    request
}

/// Has the server close the connection after `response`, which frees a file descriptor.
pub fn closing<B>(mut response: Response<B>) -> Response<B> {
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

/// A worker's response, with nothing left of the connection that it came on.
pub fn for_client<B>(mut response: Response<B>) -> Response<B> {
    strip_hop_by_hop(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    response
}
