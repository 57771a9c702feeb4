//! Runs a request's encode legs.

use std::collections::BTreeSet;
use std::sync::Arc;

use http::header::CONTENT_LENGTH;
use kvloom_api::{REQUEST_ID, edited_body, limits};
use kvloom_disagg::{EncoderLeg, LegFailure, OnConflict, SendError};
use kvloom_fleet::body::{FirstToken, watch};
use kvloom_fleet::{Leg, Route};
use kvloom_net::legs::Stage;
use kvloom_route::{EndpointId, Rejection, Role};
use parking_lot::Mutex;

use super::request::ClientRequest;
use crate::Gateway;

impl Gateway {
    /// Tells `client` where its embeddings are. An unreachable encoder has seen nothing, so others are tried.
    /// After any other failure the next worker encodes the images itself, or says what is wrong with them.
    pub(super) async fn encode(&self, client: &mut ClientRequest, route: &mut Route) -> Result<(), Rejection> {
        while client.encoders.is_none() && !route.encode.is_empty() {
            let unreachable = Mutex::default();
            self.run_encoders(client, std::mem::take(&mut route.encode), &unreachable).await;
            match unreachable.into_inner() {
                unreachable if unreachable.is_empty() => break,
                unreachable => route.retry(Role::Encode, &unreachable).await?,
            }
        }
        // The stage runs once, even if the request goes on to another decode worker.
        route.encode.clear();
        Arc::make_mut(&mut client.routing).media.clear();
        Ok(())
    }

    /// Gives the request's items to the workers of `legs` in turn.
    async fn run_encoders(
        &self,
        client: &mut ClientRequest,
        legs: Vec<Leg>,
        unreachable: &Mutex<Vec<EndpointId>>,
    ) -> Option<()> {
        let (connector, whole) = (self.config.disagg.ec_connector?, client.for_connector()?);
        let items = Some(whole.encoder_legs(whole.headers.get(REQUEST_ID)?.to_str().ok()?))
            .filter(|items| !items.is_empty())?;
        let members: Vec<_> = legs.iter().take(items.len()).map(|leg| leg.member.clone()).collect();
        let mut legs = legs.into_iter();
        let sends = items.into_iter().zip(members.iter().cycle()).map(|(EncoderLeg { call, .. }, member)| {
            let leg = legs.next();
            async move {
                let sent = member.upstream.send_leg(Stage::Encode, call.request()).await;
                if let Err(SendError::Unreachable(_)) = sent {
                    unreachable.lock().push(member.id);
                }
                match leg {
                    Some(leg) => watch(sent, leg, FirstToken::WithReply).await,
                    None => sent,
                }
            }
        });
        let encoded =
            connector.encode(sends.collect(), limits::IMAGES, OnConflict::KeepLast).await.inspect_err(|failure| {
                if !matches!(failure, LegFailure::Refused(reply) if reply.status().is_client_error()) {
                    tracing::warn!("an encoder {failure}");
                }
            });
        *client.request.body_mut() =
            edited_body(client.request.body(), whole.with_encoded(&encoded.ok()?).body.to_bytes());
        client.request.headers_mut().remove(CONTENT_LENGTH);
        let names = BTreeSet::from_iter(members.iter().map(|member| member.name()));
        client.encoders = Vec::from_iter(names).join(", ").try_into().ok();
        Some(())
    }
}
