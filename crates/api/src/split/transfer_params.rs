//! Removes a client's transfer parameters: vLLM's `kv_transfer_params`, `ec_transfer_params` and `kv_hints`, and
//! SGLang's `bootstrap_host`, `bootstrap_port` and `bootstrap_room`. With them, a client could have a worker dial any
//! host, or pin its blocks.

use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::Finder;

use crate::{ApiError, EC_TRANSFER_PARAMS, JsonObject, NotAnObject, edited_body};

const NAMES: [&str; 6] =
    ["kv_transfer_params", EC_TRANSFER_PARAMS, "kv_hints", "bootstrap_host", "bootstrap_port", "bootstrap_room"];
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

/// Whether the text has one of their names, or the end of one, or the JSON escape of a letter or an underscore.
fn may_name_them(text: &[u8]) -> bool {
    static FINDERS: LazyLock<[Finder; 4]> =
        LazyLock::new(|| ["_transfer_params", "kv_hints", "bootstrap_", r"\u00"].map(Finder::new));
    let [params, hints, bootstrap, escape] = &*FINDERS;
    let is_letter = |at: usize| matches!(text[at + 4..], [b'5'..=b'7', last, ..] if last.is_ascii_hexdigit());
    let is_name = |at: usize| NAMES.iter().any(|name| text[at..].starts_with(name.as_bytes()));
    params.find(text).is_some()
        || hints.find(text).is_some()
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
