//! Drives the encode stage with encoders of the router's choosing. Each item is placed as a prompt of its own, so it
//! returns to the encoder that holds it, and new ones spread.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use axum::response::Response;
use http::header::CONTENT_LENGTH;
use http::{HeaderName, HeaderValue};
use kvloom_api::{REQUEST_ID, edited_body, limits};
use kvloom_disagg::{EncoderLeg, LegFailure, OnConflict, SendError};
use kvloom_fleet::body::{FirstToken, watch};
use kvloom_route::{Demand, PromptBuilder, PromptKind, Role};

use super::call::Call;
use crate::Gateway;

/// Lists the workers that encoded the request's images, if the one that computed the prompt did not.
pub const ENCODE_HEADER: HeaderName = HeaderName::from_static("x-kvloom-encode");

impl Gateway {
    /// Tells `call` where its embeddings are, and returns the encoders' names. After a failure it leaves `call` as it
    /// was: the next worker encodes the images itself, or says what is wrong with them.
    pub(super) async fn encode(&self, call: &mut Call) -> Option<HeaderValue> {
        let connector = self.config.disagg.ec_connector.filter(|_| self.fleet.has(Role::Encode))?;
        let whole = kvloom_disagg::Call::new(call.api?, call.request.clone()).ok()?;
        let legs =
            Some(whole.encoder_legs(whole.headers.get(REQUEST_ID)?.to_str().ok()?)).filter(|legs| !legs.is_empty())?;
        let names = Mutex::new(BTreeSet::new());
        let sends = legs.into_iter().map(|leg| self.send_item(&call.demand, leg, &names)).collect();
        let encoded = connector.encode(sends, limits::IMAGES, OnConflict::KeepLast).await.inspect_err(|failure| {
            if !matches!(failure, LegFailure::Refused(reply) if reply.status().is_client_error()) {
                tracing::warn!("an encoder {failure}");
            }
        });
        *call.request.body_mut() = edited_body(call.request.body(), whole.with_encoded(&encoded.ok()?).body.to_bytes());
        call.request.headers_mut().remove(CONTENT_LENGTH);
        Vec::from_iter(names.into_inner().ok()?).join(", ").try_into().ok()
    }

    /// An encoder that cannot be reached has seen nothing, so the next is tried.
    async fn send_item(
        &self,
        whole: &Demand,
        leg: EncoderLeg,
        names: &Mutex<BTreeSet<String>>,
    ) -> Result<Response, SendError> {
        let (request, mut avoid) = (leg.call.request(), Vec::new());
        let demand = Arc::new(item_demand(whole, &leg, request.body().len()));
        loop {
            let ticket = self.fleet.place(&demand, Role::Encode, &avoid).await;
            let ticket = ticket.map_err(|_| SendError::Unreachable("none is up and has room".into()))?;
            let member = ticket.member.clone();
            match watch(member.upstream.send(request.clone()).await, ticket, FirstToken::WithReply).await {
                Err(SendError::Unreachable(_)) => avoid.push(member.id),
                sent => {
                    names.lock().unwrap_or_else(PoisonError::into_inner).insert(member.name().into());
                    return sent;
                }
            }
        }
    }
}

fn item_demand(whole: &Demand, EncoderLeg { call, identity }: &EncoderLeg, bytes: usize) -> Demand {
    let salt: String = call.body.get("cache_salt").unwrap_or_default();
    let mut prompt = PromptBuilder::new(PromptKind::Completion, whole.model.as_deref().unwrap_or_default(), &salt);
    match identity {
        Some(identity) => prompt.attachment(identity.as_bytes()),
        None => prompt.attachment(&call.body.to_bytes()),
    }
    let Demand { priority, tenant, .. } = *whole;
    Demand {
        prompt: prompt.finish(),
        model: whole.model.clone(),
        priority,
        tenant,
        bytes: bytes as u64,
        ..Demand::default()
    }
}
