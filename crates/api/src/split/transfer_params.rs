//! Removes a client's transfer parameters: vLLM's `kv_transfer_params`, `ec_transfer_params` and `kv_hints`, and
//! SGLang's `bootstrap_host`, `bootstrap_port`, `bootstrap_room` and `disagg_prefill_dp_rank`. With them, a client
//! could have a worker dial any host, or pin its blocks.

use std::sync::LazyLock;

use bytes::Bytes;
use http::HeaderMap;
use memchr::memmem::Finder;

use crate::{ApiError, EC_TRANSFER_PARAMS, JsonObject, NotAnObject, edited_body};

/// Tells SGLang's two workers which data-parallel rank of the prefill worker has the prompt.
pub const SGLANG_PREFILL_RANK_FIELD: &str = "disagg_prefill_dp_rank";

const NAMES: [&str; 7] = [
    "kv_transfer_params",
    EC_TRANSFER_PARAMS,
    "kv_hints",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    SGLANG_PREFILL_RANK_FIELD,
];
/// SGLang can be set to take these in place of the body's fields.
const HEADERS: [&str; 4] = [
    "x-override-bootstrap-host",
    "x-override-bootstrap-port",
    "x-override-bootstrap-room",
    "x-override-disagg-prefill-dp-rank",
];
/// The objects in which workers look for them, besides the body itself.
const HOLDERS: [&str; 3] = ["vllm_xargs", "sampling_params", "extra_args"];
/// As in `sampling_params.extra_args`.
const HOLDER_DEPTH: usize = 2;

/// `None` if the body has none. A body that may have some and cannot be read is refused, since a worker's parser may
/// be more lenient than ours.
pub fn without_transfer_params(body: &Bytes) -> Result<Option<Bytes>, ApiError> {
    if !may_name_them(body) {
        return Ok(None);
    }
    let stripped = strip(body, HOLDER_DEPTH).map_err(|error| ApiError::schema("body", format!("The body is {error}.")));
    Ok(stripped?.map(|stripped| edited_body(body, stripped)))
}

/// Removes the headers that stand for transfer parameters.
pub fn remove_transfer_headers(headers: &mut HeaderMap) {
    // A request has few headers, and comparing their names costs less than parsing and hashing four.
    while let Some(name) = headers.keys().find(|name| HEADERS.contains(&name.as_str())).cloned() {
        headers.remove(name);
    }
}

/// Whether the text has one of their names, or the end of one, or the JSON escape of a letter or an underscore.
fn may_name_them(text: &[u8]) -> bool {
    static FINDERS: LazyLock<[Finder; 5]> = LazyLock::new(|| {
        ["_transfer_params", "kv_hints", "bootstrap_", SGLANG_PREFILL_RANK_FIELD, r"\u00"].map(Finder::new)
    });
    let [params, hints, bootstrap, rank, escape] = &*FINDERS;
    let is_letter = |at: usize| matches!(text[at + 4..], [b'5'..=b'7', last, ..] if last.is_ascii_hexdigit());
    let is_name = |at: usize| NAMES.iter().any(|name| text[at..].starts_with(name.as_bytes()));
    params.find(text).is_some()
        || hints.find(text).is_some()
        || rank.find(text).is_some()
        || bootstrap.find_iter(text).any(is_name)
        || escape.find_iter(text).any(is_letter)
}

fn strip(text: &Bytes, depth: usize) -> Result<Option<Bytes>, NotAnObject> {
    let mut object = JsonObject::parse(text.clone())?;
    NAMES.iter().for_each(|name| object.remove(name));
    object.replace_each(|name, value| {
        let is_holder = depth > 0 && HOLDERS.contains(&name) && value.starts_with(b"{");
        if is_holder { strip(value, depth - 1) } else { Ok(None) }
    })?;
    Ok(Some(object.to_bytes()).filter(|stripped| stripped.len() < text.len()))
}
