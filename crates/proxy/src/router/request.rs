//! A client's request, read and made ready for workers.

use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Request};
use kvloom_api::kv_routes::PREFIX_HEADER;
use kvloom_api::{ApiError, ApiType, REQUEST_ID, RequestNotes, SEED_HEADER, TENANT_HEADER, Warm};
use kvloom_fleet::discovery::Restorer;
use kvloom_fleet::{Incoming, Prepared};
use kvloom_net::headers;
use kvloom_net::keys::Tenant;
use kvloom_route::{Role, RoutingRequest};
use uuid::Uuid;

use crate::Gateway;

const MAX_REQUEST_ID_BYTES: usize = 128;
/// Starts the paths that read and delete stored responses, whose salt is in the query.
const STORED_RESPONSES: &str = "/v1/responses/";
/// A longer body has a buffer of its own.
const SHARED_BUFFER_BYTES: usize = 8192;

#[derive(Clone, Debug)]
pub(crate) struct ClientRequest {
    /// `None` on a route that generates nothing, such as `/tokenize`.
    pub api: Option<ApiType>,
    pub request: Request<Bytes>,
    pub routing: Arc<RoutingRequest>,
    /// The names of the workers that have encoded its media, ready for a response.
    pub encoders: Option<HeaderValue>,
    pub notes: RequestNotes,
}

impl ClientRequest {
    /// If the request's model is rewritten, it comes with what puts the client's name back in the reply.
    pub(crate) async fn read(
        gateway: &Gateway,
        api: Option<ApiType>,
        request: Request<Body>,
    ) -> Result<(Self, Option<Restorer>), ApiError> {
        let (fleet, (mut head, body)) = (&gateway.fleet, request.into_parts());
        let sender = fleet.sender(&head.headers);
        let body = gateway.intake.read(&mut head, body, sender).await?;
        let (tenant, notes) = (head.extensions.remove::<Arc<Tenant>>(), RequestNotes::of(&head.extensions));
        let incoming = Incoming {
            is_json: api.is_some() || !body.is_empty() && !is_form(&head.headers),
            warms_spans: head.uri.path() == Warm::PATH,
            key_holder: head.extensions.get().copied(),
            tenant: tenant.as_deref(),
            ..Incoming::new(api, &head.headers, body.clone())
        };
        let Prepared { request: mut routing, edited_body, restorer, model, .. } = fleet.read_request(incoming).await?;
        routing.model = routing.model.or_else(|| gateway.config.default_model(head.uri.path()).cloned());
        notes.write(|notes| notes.model = model.or_else(|| routing.model.clone()));
        if edited_body.is_some() {
            head.headers.remove(CONTENT_LENGTH);
        }
        if routing.streamed {
            head.headers.insert(SEED_HEADER, fastrand::u64(..).into());
        }
        // Only the router names a source or labels a prompt. The worker may be behind a sidecar, which obeys the first.
        headers::SOURCE.remove(&mut head.headers);
        head.headers.remove(PREFIX_HEADER);
        if let Some(label) = fleet.label(&routing.prompt) {
            head.headers.insert(PREFIX_HEADER, label.try_into().expect("a label is hex digits and dots"));
        }
        let mut request = headers::for_worker(Request::from_parts(head, edited_body.unwrap_or(body)));
        if let Some(tenant) = tenant {
            // Workers never see a client's key, so this is what keeps tenants' stored responses apart.
            request.headers_mut().insert(TENANT_HEADER, tenant.fingerprint().clone());
            if request.uri().path().starts_with(STORED_RESPONSES)
                && let Some(salted) = tenant.salted_uri(request.uri())
            {
                *request.uri_mut() = salted;
            }
        }
        fleet.config.authorize(request.headers_mut());
        let mut client = Self { api, request, routing: Arc::new(routing), encoders: None, notes };
        if fleet.has(Role::Prefill) && !client.for_connector().is_some_and(|whole| gateway.protocol.can_split(&whole)) {
            Arc::make_mut(&mut client.routing).never_split = true;
        }
        Ok((client, restorer))
    }

    /// The request as the connectors take it. `None` on a route that generates nothing.
    pub(crate) fn for_connector(&self) -> Option<kvloom_disagg::Call> {
        kvloom_disagg::Call::new(self.api?, self.request.clone()).ok()
    }

    /// A copy to keep for as long as a stream lasts. As it was read, it holds on to the connection's whole buffer.
    pub(crate) fn compacted(mut self) -> Self {
        let request = &mut self.request;
        if request.body().len() < SHARED_BUFFER_BYTES {
            *request.body_mut() = Bytes::copy_from_slice(request.body());
        }
        *request.uri_mut() = request.uri().to_string().parse().expect("it was a URI");
        for value in request.headers_mut().values_mut() {
            *value = HeaderValue::from_bytes(value.as_bytes()).expect("it was a header's value");
        }
        self
    }
}

fn is_form(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"multipart/"))
}

/// Keeps the client's id if it is fit for a log line, and otherwise gives the request one.
pub(crate) fn assign_id(headers: &mut HeaderMap, api: Option<ApiType>) -> HeaderValue {
    let fit = |id: &&HeaderValue| {
        (1..=MAX_REQUEST_ID_BYTES).contains(&id.len()) && id.as_bytes().iter().all(u8::is_ascii_graphic)
    };
    // A response is stored under its id, so that must not be guessed from others.
    let number = || if api == Some(ApiType::Responses) { Uuid::new_v4().as_u128() } else { fastrand::u128(..) };
    let fresh = || {
        HeaderValue::from_str(Uuid::from_u128(number()).simple().encode_lower(&mut [0; 32]))
            .expect("hex digits are a header value")
    };
    let id = headers.get(REQUEST_ID).filter(fit).cloned().unwrap_or_else(fresh);
    headers.insert(REQUEST_ID, id.clone());
    id
}
