//! Has the fleet read a request, if a parser takes its path.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use kvloom_api::{ApiType, Warm};
use kvloom_config::{Parser, Route};
use kvloom_fleet::{Fleet, Incoming, Prepared};

use crate::proto::HttpHeaders;
use crate::refusal::Refusal;

/// The head of a request or of a response.
#[derive(Default)]
pub(crate) struct Head {
    pub method: http::Method,
    /// The path, without its query.
    pub path: String,
    pub status: Option<http::StatusCode>,
    pub headers: HeaderMap,
}

impl From<HttpHeaders> for Head {
    fn from(message: HttpHeaders) -> Self {
        let mut head = Self::default();
        for header in message.headers.into_iter().flat_map(|list| list.headers) {
            let value = if header.raw_value.is_empty() { header.value } else { header.raw_value };
            match header.key.as_str() {
                ":path" => head.path = String::from_utf8_lossy(&value).split('?').next().unwrap_or_default().to_owned(),
                ":method" => head.method = http::Method::from_bytes(&value).unwrap_or_default(),
                ":status" | "status" => head.status = head.status.or(http::StatusCode::from_bytes(&value).ok()),
                name => {
                    if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::from_maybe_shared(value)) {
                        _ = head.headers.try_append(name, value);
                    }
                }
            }
        }
        head
    }
}

/// Returns the request's API too, which is `None` on a route that generates nothing.
pub(crate) async fn read(
    fleet: &Fleet,
    parsers: &[Parser],
    head: &Head,
    body: Bytes,
) -> Result<(Prepared, Option<ApiType>), Refusal> {
    let route = Parser::route(parsers, &head.path);
    if route.is_none() && !parsers.contains(&Parser::Passthrough) {
        return Err(Refusal::bad_request(format!("no parser takes the path {:?}", head.path)));
    }
    let (api, required_field) = (route.and_then(api_of), route.map(|route| route.field));
    let warms_spans = head.path == Warm::PATH;
    let is_json = route.is_some() || warms_spans;
    let incoming = Incoming { is_json, warms_spans, required_field, ..Incoming::new(api, &head.headers, body) };
    let prepared = fleet.read_request(incoming).await.map_err(Refusal::bad_request)?;
    if route.is_some() && prepared.model.is_none() && api != Some(ApiType::Generate) {
        return Err(Refusal::bad_request("the body has no `model`"));
    }
    Ok((prepared, api))
}

fn api_of(route: Route) -> Option<ApiType> {
    let named = ApiType::ALL.into_iter().find(|api| api.path().strip_prefix("/v1") == Some(route.suffix));
    named.or(route.field.ends_with("_ids").then_some(ApiType::Generate))
}
