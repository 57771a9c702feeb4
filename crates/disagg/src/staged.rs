//! The KV connectors for a driver that runs the legs as separate steps and never learns which worker takes them, as a
//! coordinator behind a gateway does.

use std::sync::Arc;

use axum_core::response::Response;
use kvloom_api::JsonObject;
use uuid::Uuid;

use crate::connectors::sglang::{self, Room};
use crate::connectors::{RemoteStage, nixl};
use crate::handover::Handover;
use crate::{Address, Call, Connector, Failure, LegFailure, Link, Retries, reply};

/// A connector for a driver that runs prefill and decode as separate steps.
#[derive(Clone, Copy, Debug)]
pub struct Staged<'a> {
    pub connector: Connector,
    /// The prefill worker's host. If it is given, SGLang's two legs are sent concurrently, as SGLang itself requires.
    pub sglang_bootstrap_host: Option<&'a str>,
    pub sglang_bootstrap_port: u16,
}

/// The outcome of the prefill step. Dropping it gives back what the prefill worker holds.
pub struct Prefilled(Outcome);

enum Outcome {
    Done(Box<Handover>, Room),
    /// The prefill leg is to go with the decode leg.
    Deferred(Arc<dyn Link>, Address),
}

impl Staged<'_> {
    /// Whether a connector's handshake can do without the prefill worker's address.
    pub fn supports(connector: Connector) -> bool {
        match connector {
            Connector::NixlV2 | Connector::SharedStorage | Connector::Sglang => true,
            Connector::Mooncake | Connector::Offloading => false,
        }
    }

    /// Whether the request gets the same answer split as whole. Only such a request may go to the other methods.
    pub fn can_split(self, call: &Call) -> bool {
        Staged::supports(self.connector) && self.connector.can_split(call)
    }

    /// Runs the prefill leg. `call` may be in another API than the decode leg will be.
    pub async fn prefill(self, call: Call, prefiller: Arc<dyn Link>) -> Result<Prefilled, LegFailure> {
        let (leg, room) = (call.capped(), Room::new(self.sglang_bootstrap_port));
        let leg = match (self.connector, self.sglang_bootstrap_host) {
            (Connector::NixlV2, _) => leg.with_transfer(nixl::to_prefill(None)),
            (Connector::SharedStorage, _) => leg.with_transfer(RemoteStage::PREFILL),
            (Connector::Sglang, None) => {
                let mut params = JsonObject::of(RemoteStage::PREFILL);
                params.set("bootstrap_port", self.sglang_bootstrap_port);
                params.set("bootstrap_room", Uuid::new_v4().to_string());
                room.enter(leg).with_transfer(params)
            }
            (Connector::Sglang, Some(host)) => {
                return Ok(Prefilled(Outcome::Deferred(prefiller, Address { host: host.into(), port: None })));
            }
            (Connector::Mooncake | Connector::Offloading, _) => unreachable!("these cannot split"),
        };
        Ok(Prefilled(Outcome::Done(Handover::of(prefiller, leg, Retries::default()).await?.into(), room)))
    }

    /// Runs the decode leg. The reply is the decode worker's, whatever its status.
    pub async fn decode(self, prefilled: Prefilled, call: Call, decoder: &dyn Link) -> Result<Response, Failure> {
        let (mut handover, room) = match prefilled.0 {
            Outcome::Done(handover, room) => (*handover, room),
            Outcome::Deferred(prefiller, host) => {
                return sglang::legs(call, &host, None, self.sglang_bootstrap_port)
                    .concurrently(prefiller, decoder)
                    .await;
            }
        };
        let params = handover.params.get_or_insert_default();
        params.extend(&JsonObject::of(RemoteStage::DECODE));
        let leg = match self.connector {
            Connector::NixlV2 => handover.pulling(call),
            Connector::SharedStorage => call.with_transfer(RemoteStage::DECODE),
            Connector::Sglang => {
                let mut leg = room.enter(call);
                leg.body.copy(sglang::HOST, params);
                leg.with_transfer(&*params)
            }
            Connector::Mooncake | Connector::Offloading => unreachable!("these cannot split"),
        };
        handover.finish(leg.api, reply::decode(decoder, &leg).await?).await
    }
}
