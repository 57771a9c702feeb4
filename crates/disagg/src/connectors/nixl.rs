//! `nixlv2`: the prefill worker answers with the place of its blocks, and the decode worker pulls them from there.

use std::sync::Arc;

use axum_core::response::Response;
use http::HeaderValue;
use kvloom_api::{JsonObject, REQUEST_ID};
use serde::Serialize;
use uuid::Uuid;

use super::RemoteStage;
use super::moriio::Moriio;
use crate::handover::Handover;
use crate::{Call, Config, Failure, Link, Source, chunked};

/// The prefill leg's parameters. The worker fills in the nulls.
#[derive(Serialize)]
struct ToPrefill {
    #[serde(flatten)]
    role: RemoteStage,
    remote_engine_id: (),
    remote_block_ids: (),
    remote_host: (),
    remote_port: (),
    #[serde(skip_serializing_if = "Option::is_none")]
    remote_kv_source: Option<Source>,
}

pub(crate) async fn split(
    config: &Config,
    moriio: Option<&Moriio>,
    mut call: Call,
    source: Option<Source>,
    prefiller: Arc<dyn Link>,
    decoder: Arc<dyn Link>,
) -> Result<Response, Failure> {
    let id = Uuid::new_v4().to_string();
    let id_header = HeaderValue::from_str(&id).expect("a UUID is printable");
    let write = moriio.map(|moriio| moriio.transfer(&id));
    if let Some(write) = &write
        && let Some(prefill_timeout) = write.parallel_wait()
    {
        call.headers.insert(REQUEST_ID, id_header);
        return write.concurrently(call, to_prefill(source), prefiller, &*decoder, prefill_timeout).await;
    }

    call.headers.append(REQUEST_ID, id_header);
    let prefill = match &write {
        Some(write) => write.prefill_leg(&call, to_prefill(source)),
        None => call.capped().with_transfer(to_prefill(source)),
    };
    let (api, mut handover) = (call.api, Handover::of(prefiller, prefill, config.retries).await?);
    let decode = match &write {
        Some(write) => write.decode_leg(call, handover.params.take()),
        None => handover.pulling(call),
    };
    handover.finish(api, chunked::decode(decode, decoder, config.decode_chunk).await?).await
}

pub(crate) fn to_prefill(remote_kv_source: Option<Source>) -> JsonObject {
    JsonObject::of(ToPrefill {
        role: RemoteStage::PREFILL,
        remote_engine_id: (),
        remote_block_ids: (),
        remote_host: (),
        remote_port: (),
        remote_kv_source,
    })
}
