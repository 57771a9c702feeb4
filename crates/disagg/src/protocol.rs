//! The one entry to every connector.

use std::sync::Arc;

use axum_core::response::Response;
use kvloom_api::{ApiType, REQUEST_ID, limits};
use uuid::Uuid;

use crate::connectors::mooncake::Mooncake;
use crate::connectors::moriio::Moriio;
use crate::connectors::{nixl, offloading, sglang, shared_storage};
use crate::{
    Address, Call, Config, Connector, Failure, LegFailure, Link, MoriioHosts, OnConflict, P2pPorts, Source, chunked,
};

/// A configured connector, with what it remembers between requests.
#[derive(Debug)]
pub struct Protocol {
    config: Config,
    mooncake: Mooncake,
    moriio: Option<Moriio>,
}

impl Protocol {
    pub fn new(config: Config) -> Self {
        let mooncake = Mooncake::new(config.mooncake_bootstrap_port);
        Self { mooncake, moriio: config.moriio.clone().map(Moriio::new), config }
    }

    /// Replaces the MoRIIO hosts of the configuration, whose names the driver resolves.
    pub fn set_moriio_hosts(&self, hosts: MoriioHosts) {
        if let Some(moriio) = &self.moriio {
            moriio.set_hosts(hosts);
        }
    }

    /// Whether the workers have vLLM's peer-to-peer tier.
    pub fn has_p2p_tier(&self) -> bool {
        self.config.p2p_pull || self.config.connector == Connector::Offloading
    }

    /// The peer-to-peer tier of a worker's rank, if workers have one. `may_split` is whether the fleet may have prefill
    /// workers.
    pub fn p2p_source(&self, worker: &Address, rank: Option<usize>, may_split: bool) -> Option<Source> {
        let Config { p2p_ports, unsplit_p2p_port, .. } = &self.config;
        let first = unsplit_p2p_port.filter(|_| !may_split).unwrap_or(p2p_ports.first);
        self.has_p2p_tier().then(|| Source::tier(P2pPorts { first, ..p2p_ports.clone() }.peer(worker, rank)))
    }

    /// Whether [`Self::decode`] does no more than forward a request of this API that has no source.
    pub fn only_forwards(&self, api: ApiType) -> bool {
        let chunks = self.config.decode_chunk.is_some() && api == ApiType::Chat;
        !chunks && !self.config.connector.needs_prefill()
    }

    /// Whether the request gets the same answer split as whole. If not, [`Self::split`] uses the decode worker alone.
    pub fn can_split(&self, call: &Call) -> bool {
        self.config.connector.can_split(call)
    }

    /// Has `encoders`, which must not be empty, encode the request's items in turn. `splits` is whether the request that
    /// this returns will go to [`Self::split`].
    pub async fn encode(&self, call: Call, encoders: &[Arc<dyn Link>], splits: bool) -> Result<Call, LegFailure> {
        let Some(connector) = self.config.ec_connector else { return Ok(call) };
        let id = Uuid::new_v4().to_string();
        let legs = call.encoder_legs(&id).into_iter().zip(encoders.iter().cycle());
        let sends = legs.map(|(leg, encoder)| encoder.send(leg.call.request())).collect();
        let encoded = connector.encode(sends, limits::IMAGES, OnConflict::KeepLast).await?;
        // The encoders have been paid for, so the decode worker is not to give up on the request.
        let mut call = call.with_encoded(&encoded).with_field(shared_storage::THRESHOLD, 0);
        if splits && self.config.connector == Connector::SharedStorage {
            // To that connector the field means "try the decode worker first", and at 0 the try would never fail.
            call.body.remove(shared_storage::THRESHOLD);
        }
        call.headers.append(REQUEST_ID, id.try_into().expect("a UUID is printable"));
        Ok(call)
    }

    /// Has `prefiller` compute the prompt and `decoder` the answer. The reply is the decode worker's, whatever its
    /// status.
    pub async fn split(
        &self,
        call: Call,
        prefiller: Arc<dyn Link>,
        decoder: Arc<dyn Link>,
    ) -> Result<Response, Failure> {
        let config = &self.config;
        if !self.can_split(&call) {
            return chunked::decode(call, decoder, config.decode_chunk).await;
        }
        let (address, source) = (prefiller.address(), call.source.clone());
        match config.connector {
            Connector::NixlV2 => nixl::split(config, self.moriio.as_ref(), call, source, prefiller, decoder).await,
            Connector::SharedStorage => shared_storage::split(call, prefiller, &*decoder).await,
            Connector::Mooncake => self.mooncake.split(call, prefiller, &*decoder).await,
            Connector::Offloading => {
                let tier = config.p2p_ports.peer(&address, prefiller.rank());
                offloading::legs(call, tier, source).sequentially(prefiller, &*decoder).await
            }
            Connector::Sglang => {
                let legs = sglang::legs(call, &address, prefiller.rank(), config.sglang_bootstrap_port);
                legs.concurrently(prefiller, &*decoder).await
            }
        }
    }

    /// Has one worker serve the request.
    pub async fn decode(&self, mut call: Call, decoder: Arc<dyn Link>) -> Result<Response, Failure> {
        if let Some(source) = call.source.take() {
            call = offloading::pulling(call, source);
        }
        let (api, reply) = (call.api, chunked::decode(call, decoder, self.config.decode_chunk).await?);
        if self.config.connector.needs_prefill() { sglang::unsplit_reply(api, reply).await } else { Ok(reply) }
    }
}
