//! What a request says about where it should run, and a response about where it ran.

use http::{HeaderMap, HeaderName};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{ApiError, limits};

/// vLLM's and SGLang's way to ask for a data-parallel rank.
pub const DATA_PARALLEL_RANK: HeaderName = HeaderName::from_static("x-data-parallel-rank");
/// On a response, the rank that served it. On a request, a router's order, which no conversation's home overrides.
pub const RANK_HEADER: HeaderName = HeaderName::from_static("x-kvloom-rank");
/// Names the worker that answered.
pub const WORKER_HEADER: HeaderName = HeaderName::from_static("x-kvloom-worker");

/// The first that is not blank names the conversation. All but the first are TensorRT-LLM's.
const CONVERSATION_HEADERS: [&str; 5] =
    ["x-conversation-id", "x-session-id", "x-correlation-id", "x-session-affinity", "x-multi-turn-session-id"];
const CONVERSATION_FIELD: &str = "conversation_params.conversation_id";

/// The rank in the header `name`, which must be one of `ranks`.
pub fn requested_rank(headers: &HeaderMap, name: &HeaderName, ranks: usize) -> Result<Option<usize>, ApiError> {
    let Some(value) = headers.get(name) else { return Ok(None) };
    let rank = value.to_str().ok().and_then(|text| text.trim().parse().ok()).filter(|&rank| rank < ranks);
    let message = || format!("The header `{name}` must be a rank from 0 to {}.", ranks.saturating_sub(1));
    rank.map(Some).ok_or_else(|| ApiError::bad_value(name.as_str(), message()))
}

/// The client's name for the conversation, from the body or else a header, without the space around it.
pub fn conversation_name(headers: &HeaderMap, body: &[u8]) -> Result<Option<Vec<u8>>, ApiError> {
    let field = conversation_field(body)?;
    let in_body = field.iter().map(|name| (CONVERSATION_FIELD, name.as_bytes()));
    let in_headers = CONVERSATION_HEADERS.iter().filter_map(|&source| Some((source, headers.get(source)?.as_bytes())));
    let mut names = in_body.chain(in_headers).map(|(source, name)| (source, name.trim_ascii()));
    match names.find(|(_, name)| !name.is_empty()) {
        Some((source, name)) if name.len() > limits::CONVERSATION_ID_BYTES => {
            let (bytes, limit) = (name.len(), limits::CONVERSATION_ID_BYTES);
            Err(ApiError::bad_value(source, format!("`{source}` has {bytes} bytes, above the limit of {limit}.")))
        }
        found => Ok(found.map(|(_, name)| name.to_vec())),
    }
}

/// A body that is no JSON object has none: refusing that is for whoever reads the rest.
fn conversation_field(body: &[u8]) -> Result<Option<String>, ApiError> {
    #[derive(Deserialize)]
    struct Body<'a> {
        #[serde(borrow)]
        conversation_params: Option<&'a RawValue>,
    }
    #[derive(Deserialize)]
    struct Params {
        conversation_id: Option<String>,
    }
    let Ok(Body { conversation_params: Some(params) }) = serde_json::from_slice(body) else { return Ok(None) };
    let misshapen = |_| ApiError::schema(CONVERSATION_FIELD, format!("`{CONVERSATION_FIELD}` must be a string."));
    serde_json::from_str(params.get()).map(|params: Params| params.conversation_id).map_err(misshapen)
}
