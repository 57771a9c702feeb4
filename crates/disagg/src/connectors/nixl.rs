//! `nixlv2`: the prefill worker answers with the place of its blocks, and the decode worker pulls them from there.

use std::sync::Arc;

use axum_core::response::Response;
use http::HeaderValue;
use kvloom_api::JsonObject;
use serde::Serialize;
use serde::de::IgnoredAny;
use uuid::Uuid;

use super::Role;
use super::moriio::Moriio;
use super::offloading::Peer;
use crate::call::{REQUEST_ID, TRANSFER_PARAMS};
use crate::lease::Lease;
use crate::{Call, Config, Failure, Link, Prefiller, chunked, reply};

/// The prefill leg's parameters. The worker fills in the nulls.
#[derive(Serialize)]
struct ToPrefill {
    #[serde(flatten)]
    role: Role,
    remote_engine_id: (),
    remote_block_ids: (),
    remote_host: (),
    remote_port: (),
    #[serde(skip_serializing_if = "Option::is_none")]
    remote_kv_source: Option<Peer>,
}

pub(crate) async fn split(
    config: &Config,
    moriio: Option<&Moriio>,
    mut call: Call,
    source: Option<Peer>,
    prefiller: Prefiller,
    decoder: Arc<dyn Link>,
) -> Result<Response, Failure> {
    let id = Uuid::new_v4().to_string();
    let id_header = HeaderValue::from_str(&id).expect("a UUID is printable");
    let write = moriio.map(|moriio| moriio.transfer(&id));
    if let Some(write) = &write
        && let Some(patience) = write.parallel_wait()
    {
        call.headers.insert(REQUEST_ID, id_header);
        return write.at_once(call, to_prefill(source), prefiller, &*decoder, patience).await;
    }

    call.headers.append(REQUEST_ID, id_header);
    let prefill = match &write {
        Some(write) => write.prefill_leg(&call, to_prefill(source)),
        None => call.capped().with_transfer(to_prefill(source)),
    };
    let link = prefiller.link.clone();
    let answer = prefiller.run(prefill, config.retries).await?;
    let params = returned_params(&answer.object()?);
    let lease = params.as_ref().and_then(|params| Lease::named_in(params, link, &call.headers));
    let (decode, lease) = match (&write, params) {
        (Some(write), params) => (write.decode_leg(call, params), lease),
        (None, Some(params)) if !lacks_blocks(&params) => (call.with_transfer(params), lease),
        (None, _) => (call.with_no_transfer(), None),
    };
    let reply = answer.correct(chunked::decode(decode, decoder, config.decode_chunk).await?).await?;
    Ok(match lease {
        Some(lease) => reply::on_completion(reply, || lease.settle()),
        None => reply,
    })
}

fn to_prefill(remote_kv_source: Option<Peer>) -> JsonObject {
    JsonObject::of(ToPrefill {
        role: Role::PREFILL,
        remote_engine_id: (),
        remote_block_ids: (),
        remote_host: (),
        remote_port: (),
        remote_kv_source,
    })
}

fn returned_params(answer: &JsonObject) -> Option<JsonObject> {
    let nested = || answer.object("sampling_params")?.object("extra_args")?.object(TRANSFER_PARAMS);
    answer.object(TRANSFER_PARAMS).or_else(nested)
}

/// Told to pull and not what, vLLM's scheduler fails an assertion, and the whole engine with it.
fn lacks_blocks(params: &JsonObject) -> bool {
    let blocks: Vec<IgnoredAny> = params.get("remote_block_ids").unwrap_or_default();
    params.get("do_remote_prefill") == Some(true) && blocks.is_empty()
}
