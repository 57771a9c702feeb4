//! What a request says about where it should run, and a response about where it ran.

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, HeaderName, Request};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{ApiError, ApiType, JsonObject, edited_body, limits};

/// vLLM's and SGLang's way to ask for a data-parallel rank.
pub const DATA_PARALLEL_RANK: HeaderName = HeaderName::from_static("x-data-parallel-rank");
/// The field by which a body asks SGLang for a data-parallel rank.
pub const SGLANG_RANK_FIELD: &str = "routed_dp_rank";
/// On a response, the rank that served it. On a request, a router's order, which no conversation's home overrides.
pub const RANK_HEADER: HeaderName = HeaderName::from_static("x-kvloom-rank");
/// Names the worker that answered.
pub const WORKER_HEADER: HeaderName = HeaderName::from_static("x-kvloom-worker");

/// The first that is not blank names the conversation. All but the first are TensorRT-LLM's.
const CONVERSATION_HEADERS: [&str; 5] =
    ["x-conversation-id", "x-session-id", "x-correlation-id", "x-session-affinity", "x-multi-turn-session-id"];
/// The headers in which Claude Code and Codex name a session. Each of Codex's sub-agents has a thread of its own.
const AGENT_HEADERS: [&str; 4] = ["x-claude-code-session-id", "thread-id", "session-id", "session_id"];
const CONVERSATION_FIELD: &str = "conversation_params.conversation_id";

/// Addresses a request to one data-parallel rank of its worker.
pub fn pin_to_rank(request: &mut Request<Bytes>, rank: usize) {
    request.headers_mut().insert(DATA_PARALLEL_RANK, rank.into());
    request.headers_mut().insert(RANK_HEADER, rank.into());
    // On this route SGLang ignores the header.
    if request.uri().path() == ApiType::SGLANG_GENERATE_PATH
        && let Ok(mut body) = JsonObject::parse(request.body().clone())
    {
        body.set(SGLANG_RANK_FIELD, rank);
        *request.body_mut() = edited_body(request.body(), body.to_bytes());
        request.headers_mut().remove(CONTENT_LENGTH);
    }
}

/// The rank in the header `name`, which must be one of `ranks`.
pub fn requested_rank(headers: &HeaderMap, name: &HeaderName, ranks: usize) -> Result<Option<usize>, ApiError> {
    let Some(value) = headers.get(name) else { return Ok(None) };
    let rank = value.to_str().ok().and_then(|text| text.trim().parse().ok()).filter(|&rank| rank < ranks);
    let message = || format!("The header `{name}` must be a rank from 0 to {}.", ranks.saturating_sub(1));
    rank.map(Some).ok_or_else(|| ApiError::bad_value(name.as_str(), message()))
}

/// The client's name for the conversation, without the space around it. A name that was set for routing stands over
/// one that an agent sends for its own reasons, and only the former is refused for its length or type.
pub fn conversation_name(headers: &HeaderMap, body: &[u8]) -> Result<Option<Vec<u8>>, ApiError> {
    let (field, cache_key) = body_fields(body)?;
    let in_body = field.iter().map(|name| (CONVERSATION_FIELD, name.as_bytes()));
    let in_headers = CONVERSATION_HEADERS.iter().filter_map(|&source| Some((source, headers.get(source)?.as_bytes())));
    let mut names = in_body.chain(in_headers).map(|(source, name)| (source, name.trim_ascii()));
    match names.find(|(_, name)| !name.is_empty()) {
        Some((source, name)) if name.len() > limits::CONVERSATION_ID_BYTES => {
            let (bytes, limit) = (name.len(), limits::CONVERSATION_ID_BYTES);
            Err(ApiError::bad_value(source, format!("`{source}` has {bytes} bytes, above the limit of {limit}.")))
        }
        Some((_, name)) => Ok(Some(name.to_vec())),
        None => {
            let in_headers = AGENT_HEADERS.iter().filter_map(|&source| Some(headers.get(source)?.as_bytes()));
            let mut names = in_headers.chain(cache_key.as_deref().map(str::as_bytes)).map(<[u8]>::trim_ascii);
            Ok(names.find(|name| !name.is_empty()).map(<[u8]>::to_vec))
        }
    }
}

/// The conversation's id and the `prompt_cache_key`. A body that is no JSON object has neither: refusing that is for
/// whoever reads the rest.
fn body_fields(body: &[u8]) -> Result<(Option<String>, Option<String>), ApiError> {
    #[derive(Default, Deserialize)]
    struct Body<'a> {
        #[serde(borrow)]
        conversation_params: Option<&'a RawValue>,
        prompt_cache_key: Option<&'a RawValue>,
    }
    #[derive(Deserialize)]
    struct Params {
        conversation_id: Option<String>,
    }
    let Body { conversation_params, prompt_cache_key } = serde_json::from_slice(body).unwrap_or_default();
    let misshapen = |_| ApiError::schema(CONVERSATION_FIELD, format!("`{CONVERSATION_FIELD}` must be a string."));
    let params = conversation_params.map(|params| serde_json::from_str::<Params>(params.get()));
    let id = params.transpose().map_err(misshapen)?.and_then(|params| params.conversation_id);
    Ok((id, prompt_cache_key.and_then(|key| serde_json::from_str(key.get()).ok())))
}
