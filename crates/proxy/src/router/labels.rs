//! The headers in which the router says how it has routed a request.

use std::sync::Arc;

use axum::response::Response;
use http::{HeaderName, HeaderValue};
use kvloom_api::{RANK_HEADER, WORKER_HEADER};
use kvloom_fleet::Member;
pub use kvloom_net::headers::{MISS_HEADER, PREFILL_HEADER};
use kvloom_net::{cors, headers};
use kvloom_route::Miss;

/// Lists the workers that encoded the request's images, if the one that computed the prompt did not.
pub const ENCODE_HEADER: HeaderName = HeaderName::from_static("x-kvloom-encode");

/// The worker that a response is from, in that response's extensions.
#[derive(Clone, Debug)]
pub(super) struct Answerer(pub Arc<Member>);

/// Makes a worker's response the router's.
pub(super) fn label(response: Response, member: &Arc<Member>) -> Response {
    let mut response = headers::for_client(response);
    cors::strip(response.headers_mut());
    response.extensions_mut().insert(Answerer(member.clone()));
    response.headers_mut().insert(WORKER_HEADER, member.header.clone());
    if let Some(rank) = member.upstream.rank() {
        response.headers_mut().insert(RANK_HEADER, HeaderValue::from(rank));
    }
    response
}

pub(super) fn label_miss(response: &mut Response, miss: Miss) {
    response.headers_mut().insert(MISS_HEADER, HeaderValue::from_static(miss.name()));
}
