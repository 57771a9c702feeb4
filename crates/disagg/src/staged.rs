//! The KV connectors for a driver that runs the legs as separate steps and never learns which worker takes them, as a
//! coordinator behind a gateway does.

use axum_core::response::Response;
use kvloom_api::JsonObject;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::connectors::sglang::{self, Room};
use crate::connectors::{Role, nixl};
use crate::handover::Handover;
use crate::{Address, Call, Connector, Failure, Link, PrefillFailure, Prefiller, Retries, reply};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum StagedConnector {
    #[serde(rename = "kv-nixl")]
    Nixl,
    #[default]
    #[serde(rename = "kv-shared-storage")]
    SharedStorage,
    #[serde(rename = "kv-sglang")]
    Sglang,
}

#[derive(Clone, Copy, Debug)]
pub struct Staged<'a> {
    pub connector: StagedConnector,
    /// With it, SGLang's legs go at once, as they must for SGLang itself.
    pub sglang_bootstrap_host: Option<&'a str>,
    pub sglang_bootstrap_port: u16,
}

/// The outcome of the prefill step. Dropping it gives back what the prefill worker holds.
pub struct Prefilled(Outcome);

enum Outcome {
    Done(Box<Handover>, Room),
    /// The prefill leg is to go with the decode leg.
    Deferred(Prefiller, Address),
}

impl Staged<'_> {
    /// Whether a split of this request would be faithful.
    pub fn can_split(self, call: &Call) -> bool {
        match self.connector {
            StagedConnector::Nixl => Connector::NixlV2.can_split(call),
            StagedConnector::SharedStorage => Connector::SharedStorage.can_split(call),
            StagedConnector::Sglang => Connector::Sglang.can_split(call),
        }
    }

    /// `call` may be in another API than the decode leg.
    pub async fn prefill(self, call: Call, prefiller: Prefiller) -> Result<Prefilled, PrefillFailure> {
        let (leg, room) = (call.capped(), Room::new(self.sglang_bootstrap_port));
        let leg = match (self.connector, self.sglang_bootstrap_host) {
            (StagedConnector::Nixl, _) => leg.with_transfer(nixl::to_prefill(None)),
            (StagedConnector::SharedStorage, _) => leg.with_transfer(Role::PREFILL),
            (StagedConnector::Sglang, None) => {
                let mut params = JsonObject::of(Role::PREFILL);
                params.set("bootstrap_port", self.sglang_bootstrap_port);
                params.set("bootstrap_room", Uuid::new_v4().to_string());
                room.enter(leg).with_transfer(params)
            }
            (StagedConnector::Sglang, Some(host)) => {
                return Ok(Prefilled(Outcome::Deferred(prefiller, Address { host: host.into(), port: None })));
            }
        };
        Ok(Prefilled(Outcome::Done(Handover::of(prefiller, leg, Retries::default()).await?.into(), room)))
    }

    /// The reply is the decode worker's, whatever its status.
    pub async fn decode(self, prefilled: Prefilled, call: Call, decoder: &dyn Link) -> Result<Response, Failure> {
        let (mut handover, room) = match prefilled.0 {
            Outcome::Done(handover, room) => (*handover, room),
            Outcome::Deferred(prefiller, host) => {
                return sglang::legs(call, &host, self.sglang_bootstrap_port).at_once(prefiller, decoder).await;
            }
        };
        let params = handover.params.get_or_insert_default();
        params.extend(&JsonObject::of(Role::DECODE));
        let leg = match self.connector {
            StagedConnector::Nixl => handover.pulling(call),
            StagedConnector::SharedStorage => call.with_transfer(Role::DECODE),
            StagedConnector::Sglang => {
                let mut leg = room.enter(call);
                leg.body.copy(sglang::HOST, params);
                leg.with_transfer(&*params)
            }
        };
        handover.finish(leg.api, reply::decode(decoder, &leg).await?).await
    }
}
