//! MoRIIO's write mode, a dialect of `nixlv2` in which the prefill worker writes into the decode worker's blocks.

use std::num::NonZeroU32;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum_core::response::Response;
use blake2::{Blake2s256, Digest};
use kvloom_api::{DATA_PARALLEL_RANK, JsonObject};
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::timeout;

use super::RemoteStage;
use crate::{Address, Call, Failure, LegFailure, Link, Retries, prefill, reply};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MoriioConfig {
    pub hosts: MoriioHosts,
    pub prefill_ports: MoriioPorts,
    pub decode_ports: MoriioPorts,
    pub tp_size: NonZeroU32,
    pub dp_size: NonZeroU32,
    /// The number of ranks on each host, if a worker spans several hosts.
    pub dp_size_local: Option<NonZeroU32>,
    /// Sends both legs at once, and waits this long for the prefill worker.
    pub parallel_wait: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MoriioHosts {
    /// The decode worker, as the prefill worker reaches it.
    pub local: String,
    /// The hosts of the prefill worker's ranks. Empty unless they span several.
    pub prefill: Vec<String>,
    /// The hosts of the decode worker's ranks. Empty unless they span several.
    pub decode: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MoriioPorts {
    pub notify: u16,
    pub handshake: u16,
}

#[derive(Debug)]
pub(crate) struct Moriio(watch::Sender<MoriioConfig>);

/// One request's handshake.
pub(crate) struct Transfer {
    config: MoriioConfig,
    id: String,
    rank: u32,
}

/// What a worker is told of the other side.
#[derive(Serialize)]
struct Remote<'a> {
    transfer_id: &'a str,
    remote_notify_port: u16,
    remote_handshake_port: u16,
    remote_dp_size: NonZeroU32,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    remote_hosts: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    remote_dp_size_local: Option<NonZeroU32>,
}

/// Stands in for the prefill worker's answer when the decode leg does not wait for it.
#[derive(Serialize)]
struct PredictedParams<'a> {
    #[serde(flatten)]
    role: RemoteStage,
    remote_engine_id: String,
    /// The decode worker allocates its own.
    remote_block_ids: [u32; 0],
    remote_host: &'a str,
    remote_port: u16,
    tp_size: NonZeroU32,
}

impl Moriio {
    pub(crate) fn new(config: MoriioConfig) -> Self {
        Self(watch::Sender::new(config))
    }

    pub(crate) fn set_hosts(&self, hosts: MoriioHosts) {
        self.0.send_modify(|config| config.hosts = hosts);
    }

    pub(crate) fn transfer(&self, request_id: &str) -> Transfer {
        let config = self.0.borrow().clone();
        Transfer { id: format!("tx{request_id}"), rank: rank_of(request_id, config.dp_size), config }
    }
}

impl Transfer {
    pub(crate) fn parallel_wait(&self) -> Option<Duration> {
        self.config.parallel_wait
    }

    /// The prefill leg, whose transfer parameters are the plain `nixlv2` ones in `params` with MoRIIO's added.
    pub(crate) fn prefill_leg(&self, call: &Call, mut params: JsonObject) -> Call {
        let config = &self.config;
        params.set("remote_host", &config.hosts.local);
        params.set("tp_size", config.tp_size);
        params.extend(&self.remote(config.decode_ports, &config.hosts.decode));
        self.pinned(call.capped(), Some(params), self.rank)
    }

    /// Follows the rank that the prefill worker names, and fills in what it leaves out.
    pub(crate) fn decode_leg(&self, call: Call, returned: Option<JsonObject>) -> Call {
        let config = &self.config;
        let is_rank = |rank: &f64| rank.fract() == 0.0 && (0.0..f64::from(config.dp_size.get())).contains(rank);
        let named = returned.as_ref().and_then(|params| params.get("remote_dp_rank")).filter(is_rank);
        let params = returned.map(|returned| {
            let mut params = self.remote(config.decode_ports, &config.hosts.prefill);
            params.extend(&returned);
            params
        });
        self.pinned(call, params, named.map_or(self.rank, |rank| rank as u32))
    }

    /// Sends both legs concurrently. The decode worker's reply counts only once the prefill worker has answered.
    pub(crate) async fn concurrently(
        &self,
        call: Call,
        params: JsonObject,
        prefiller: Arc<dyn Link>,
        decoder: &dyn Link,
        prefill_timeout: Duration,
    ) -> Result<Response, Failure> {
        let prefill = self.prefill_leg(&call, params);
        let decode = self.pinned(call, Some(self.predicted_params(&prefiller.address())), self.rank);
        let mut prefill = pin!(async {
            let answer = timeout(prefill_timeout, prefill::run(prefiller, prefill, Retries::default())).await;
            answer.unwrap_or(Err(LegFailure::TimedOut))
        });
        let mut decode = pin!(reply::decode(decoder, &decode));
        let (answer, reply) = tokio::select! {
            biased;
            answer = &mut prefill => (answer?, decode.await?),
            reply = &mut decode => match reply? {
                // The prefill worker would wait for blocks that will never be offered.
                refusal if !refusal.status().is_success() => return Ok(refusal),
                reply => (prefill.await?, reply),
            },
        };
        answer.correct(reply).await
    }

    fn predicted_params(&self, prefiller: &Address) -> JsonObject {
        let config = &self.config;
        let (remote_host, remote_port) = (&prefiller.host, config.prefill_ports.handshake);
        let mut params = JsonObject::of(PredictedParams {
            role: RemoteStage::DECODE,
            remote_engine_id: format!("{remote_host}:{remote_port}"),
            remote_block_ids: [],
            remote_host,
            remote_port,
            tp_size: config.tp_size,
        });
        params.extend(&self.remote(config.prefill_ports, &config.hosts.prefill));
        params
    }

    fn remote(&self, ports: MoriioPorts, remote_hosts: &[String]) -> JsonObject {
        JsonObject::of(Remote {
            transfer_id: &self.id,
            remote_notify_port: ports.notify,
            remote_handshake_port: ports.handshake,
            remote_dp_size: self.config.dp_size,
            remote_hosts,
            remote_dp_size_local: self.config.dp_size_local.filter(|_| !remote_hosts.is_empty()),
        })
    }

    /// Names `rank` in a leg. A transfer hangs unless the header and the body name the same rank.
    fn pinned(&self, mut call: Call, params: Option<JsonObject>, rank: u32) -> Call {
        if self.config.dp_size.get() > 1 {
            call.headers.insert(DATA_PARALLEL_RANK, rank.into());
        }
        let Some(mut params) = params else { return call.with_no_transfer() };
        params.set("remote_dp_rank", rank);
        params.set("remote_dp_rank_override", true);
        call.with_transfer(params)
    }
}

/// The data-parallel rank of a request, by the hash of its id that vLLM's workers also compute.
fn rank_of(request_id: &str, ranks: NonZeroU32) -> u32 {
    let digest = Blake2s256::digest(request_id);
    let head = u64::from_be_bytes(*digest.first_chunk().expect("the digest has 32 bytes"));
    (head % u64::from(ranks.get())) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_those_that_vllm_computes() {
        let eight = NonZeroU32::new(8).unwrap();
        assert_eq!([rank_of("abc", eight), rank_of("cmpl-foo-0", eight)], [2, 5]);
    }
}
