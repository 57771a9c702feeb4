//! What a prefill leg's answer leaves for the decode leg: transfer parameters, a lease, and the true usage.

use std::sync::Arc;

use axum_core::response::Response;
use kvloom_api::{ApiType, JsonObject};
use serde::de::IgnoredAny;

use crate::call::TRANSFER_PARAMS;
use crate::lease::Lease;
use crate::prefill::{self, PrefillReply};
use crate::usage::UsageRewriter;
use crate::{Call, Failure, LegFailure, Link, Retries, reply};

/// The outcome of a prefill leg. Dropping it releases the worker's lease.
pub(crate) struct Handover {
    answer: PrefillReply,
    pub(crate) params: Option<JsonObject>,
    lease: Option<Lease>,
}

impl Handover {
    /// Runs the prefill leg.
    pub(crate) async fn of(prefiller: Arc<dyn Link>, leg: Call, retries: Retries) -> Result<Self, LegFailure> {
        let (link, headers) = (prefiller.clone(), leg.headers.clone());
        let answer = prefill::run(prefiller, leg, retries).await?;
        let params = returned_params(&answer.object()?);
        let lease = params.as_ref().and_then(|params| Lease::named_in(params, link, &headers));
        Ok(Self { answer, params, lease })
    }

    /// Makes `call` a decode leg that pulls the blocks, if there are any.
    pub(crate) fn pulling(&mut self, call: Call) -> Call {
        match self.params.take().filter(|params| !lacks_blocks(params)) {
            Some(params) => call.with_transfer(params),
            None => {
                self.lease = None;
                call.with_no_transfer()
            }
        }
    }

    /// The decode worker's reply in `api`, as one worker would have written it.
    pub(crate) async fn finish(self, api: ApiType, decoded: Response) -> Result<Response, Failure> {
        let reply = UsageRewriter::new(api, self.answer.reuse()).apply(decoded).await?;
        Ok(match self.lease {
            Some(lease) => reply::on_completion(reply, || lease.settle()),
            None => reply,
        })
    }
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
