//! A client's request, read and made ready for workers.

use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request};
use kvloom_api::outline::Outline;
use kvloom_api::{ApiError, ApiType, REQUEST_ID, SEED_HEADER, Warm};
use kvloom_fleet::prompt::Fields;
use kvloom_net::headers;
use kvloom_net::intake::Sender;
use kvloom_net::keys::KeyHolder;
use kvloom_route::Demand;
use xxhash_rust::xxh3::xxh3_64;

use super::auth::authorize_for_worker;
use super::pool::Objective;
use super::ranks::read_wishes;
use crate::Gateway;

const MAX_REQUEST_ID_BYTES: usize = 128;
/// A longer body has a buffer of its own.
const SHARED_BUFFER_BYTES: usize = 8192;

/// In the extensions of a request whose body has already been through the intake.
#[derive(Clone)]
pub(super) struct ReadBody(pub Bytes);

#[derive(Clone, Debug)]
pub(crate) struct Call {
    /// `None` on a route that generates nothing, such as `/tokenize`.
    pub api: Option<ApiType>,
    pub request: Request<Bytes>,
    pub demand: Arc<Demand>,
}

impl Call {
    pub(crate) async fn read(
        gateway: &Gateway,
        api: Option<ApiType>,
        request: Request<Body>,
    ) -> Result<Self, ApiError> {
        let (mut head, body) = request.into_parts();
        let body = match head.extensions.remove() {
            Some(ReadBody(body)) => body,
            None => gateway.intake.read(&mut head, body, Sender::Client).await?,
        };
        let config = &gateway.config;
        let mut demand = Demand::default();
        if api.is_some() || !body.is_empty() && !is_form(&head.headers) {
            let outline = Outline::of(&body);
            let fields = Fields::read(&outline)?;
            demand = match &fields {
                Some(fields) if head.uri.path() == Warm::PATH => fields.warming_demand(),
                Some(fields) => fields.demand(api, config.auto_spans.as_ref()),
                None => demand,
            };
        }
        read_wishes(config, &head.headers, &body, &mut demand)?;
        if head.extensions.get::<KeyHolder>().is_some() {
            // A tenant may yield to the others, but not put itself before them.
            demand.priority = demand.priority.max(0);
        }
        demand.priority = head.extensions.get().map_or(demand.priority, |&Objective(priority)| -i64::from(priority));
        if demand.streamed {
            head.headers.insert(SEED_HEADER, fastrand::u64(..).into());
        }
        let demand = Arc::new(Demand { tenant: tenant(&head), bytes: body.len() as u64, ..demand });
        let mut request = headers::for_worker(Request::from_parts(head, body));
        authorize_for_worker(config, request.headers_mut());
        Ok(Self { api, request, demand })
    }

    /// For keeping as long as a stream lasts. As it was read, it holds on to the connection's whole buffer.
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
pub(crate) fn assign_id(headers: &mut HeaderMap) -> HeaderValue {
    let fit = |id: &&HeaderValue| {
        (1..=MAX_REQUEST_ID_BYTES).contains(&id.len()) && id.as_bytes().iter().all(u8::is_ascii_graphic)
    };
    let fresh = || format!("{:032x}", fastrand::u128(..)).try_into().expect("hex digits are a header value");
    let id = headers.get(REQUEST_ID).filter(fit).cloned().unwrap_or_else(fresh);
    headers.insert(REQUEST_ID, id.clone());
    id
}

fn tenant(head: &Parts) -> u64 {
    let named = || headers::control(&head.headers, headers::FAIRNESS_ID).map_or(0, |name| xxh3_64(name.as_bytes()));
    head.extensions.get().map_or_else(named, |&KeyHolder(number)| number)
}
