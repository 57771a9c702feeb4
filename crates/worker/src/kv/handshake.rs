//! `kv_transfer_params`, as an engine reads and writes them under the NIXL handshake.

use kvloom_api::{Request, Usage};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::lease::Grant;

/// Whether the request is the prefill leg of a handshake in which a decode worker will come for the KV.
///
/// The shared-storage handshake also sets `do_remote_decode`, but names no remote engine; Mooncake's has a
/// `transfer_id`; and a stream has no place for the answer.
pub(super) fn wants_lease(request: &Request, has_disk: bool) -> bool {
    request.kv_transfer_params.as_ref().is_some_and(|params| {
        let pulled = params.contains_key("remote_engine_id") || !(has_disk || params.contains_key("transfer_id"));
        params.get("do_remote_decode") == Some(&Value::Bool(true)) && pulled && !request.stream
    })
}

/// What a prefill leg's reply says of its lease.
pub(super) fn offer(grant: Grant, host: String, port: u16, usage: Usage) -> Map<String, Value> {
    let params = [
        ("do_remote_prefill", json!(true)),
        ("do_remote_decode", json!(false)),
        ("remote_block_ids", json!([grant.block_ids])),
        ("remote_engine_id", json!(format!("{host}:{port}"))),
        ("remote_request_id", json!(grant.id)),
        ("remote_host", json!(host)),
        ("remote_port", json!(port)),
        ("tp_size", json!(1)),
        ("remote_num_tokens", json!(grant.tokens)),
        ("remote_prefill_cached_tokens", json!(usage.cached_tokens)),
        ("kvloom_recomputed_tokens", json!(usage.recomputed_tokens)),
        ("kvloom_lease", json!(grant.hand_over())),
    ];
    params.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

/// The same, as the decode leg brings it. Another kind of engine's offer has no `kvloom_lease`, and is never dialled.
#[derive(Clone, Deserialize)]
pub(crate) struct Offer {
    do_remote_prefill: bool,
    pub(super) remote_host: String,
    pub(super) remote_port: u16,
    pub(super) kvloom_lease: String,
    remote_prefill_cached_tokens: Option<usize>,
    #[serde(default)]
    kvloom_recomputed_tokens: usize,
}

impl Offer {
    /// What the prefill worker computed is no cache hit, wherever it is found now.
    pub(crate) fn amend(&self, usage: Usage) -> Usage {
        Usage {
            cached_tokens: usage.cached_tokens.min(self.remote_prefill_cached_tokens.unwrap_or(usize::MAX)),
            recomputed_tokens: usage.recomputed_tokens.max(self.kvloom_recomputed_tokens).min(usage.prompt_tokens),
            ..usage
        }
    }

    pub(crate) fn of(request: &Request) -> Option<Offer> {
        Offer::deserialize(request.kv_transfer_params.as_ref()?).ok().filter(|offer| offer.do_remote_prefill)
    }
}
