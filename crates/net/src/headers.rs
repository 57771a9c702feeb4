//! Which headers cross the proxy.

use http::header::{self, HeaderMap, HeaderName};
use http::{Request, Response, Version};

/// The headers by which a client steers llm-d: each one's name, and its older one.
pub const OBJECTIVE: [&str; 2] = ["x-llm-d-inference-objective", "x-gateway-inference-objective"];
pub const FAIRNESS_ID: [&str; 2] = ["x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id"];
pub const MODEL_REWRITE: [&str; 2] = ["x-llm-d-model-name-rewrite", "x-gateway-model-name-rewrite"];
pub const FIRST_TOKEN_TARGET: [&str; 2] = ["x-llm-d-slo-ttft-ms", "x-slo-ttft-ms"];
pub const TOKEN_TARGET: [&str; 2] = ["x-llm-d-slo-tpot-ms", "x-slo-tpot-ms"];

/// The headers in which an endpoint picker tells a sidecar the other workers of a request.
pub const PREFILLERS: HeaderName = HeaderName::from_static("x-prefiller-host-port");
pub const RANK: HeaderName = HeaderName::from_static("x-data-parallel-host-port");
pub const ENCODERS: HeaderName = HeaderName::from_static("x-encoder-hosts-ports");
pub const SOURCE: HeaderName = HeaderName::from_static("x-kv-cache-source-host-port");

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
    response.headers_mut().insert(header::CONNECTION, header::HeaderValue::from_static("close"));
    response
}

/// A worker's response, with nothing left of the connection that it came on.
pub fn for_client<B>(mut response: Response<B>) -> Response<B> {
    strip_hop_by_hop(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    response
}
