//! What every route that takes a body does with HTTP.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::Request;
use axum::http::HeaderValue;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use kvloom_api::{ApiError, Header, Media, REQUEST_ID, read_body};

use crate::lanes::Work;
use crate::{State, images, structure, unix_time};

/// A request's `X-Request-Id`.
#[derive(Clone)]
pub(crate) struct GivenId(Option<HeaderValue>);

impl GivenId {
    pub(crate) fn of(request: &Request) -> GivenId {
        GivenId(request.headers().get(REQUEST_ID).filter(|id| !id.is_empty()).cloned())
    }

    /// Names a reply by this id, or else by the one in the request's body, or else at random.
    pub(crate) fn header(&self, state: &State, request: &kvloom_api::Request) -> Header {
        let request_id = self.or_random(request.id.clone());
        Header { request_id, created: unix_time(), model: state.options.model_name().into() }
    }

    pub(crate) fn or_random(&self, in_body: Option<String>) -> String {
        let given = self.0.as_ref().map(|id| String::from_utf8_lossy(id.as_bytes()).into_owned());
        given.or(in_body).unwrap_or_else(random_id)
    }

    pub(crate) fn echo(self, mut response: Response) -> Response {
        response.headers_mut().extend(self.0.map(|id| (REQUEST_ID, id)));
        response
    }
}

/// 128 bits from the system's random source, so that earlier ids do not give it away.
pub(crate) fn random_id() -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has random numbers");
    hex::encode(bytes)
}

pub(crate) async fn body(state: &State, request: Request) -> Result<Bytes, ApiError> {
    let (mut head, body) = request.into_parts();
    read_body(&mut head, body, state.options.max_body_bytes, &state.options.body_budget).await
}

/// Runs `work`, whose time and memory grow with the body, as parsing and tokenizing do.
pub(crate) async fn digest<T: Send + 'static>(
    state: Arc<State>,
    body: Bytes,
    work: impl FnOnce(&State, &[u8]) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    bounded(state, Work { body_bytes: body.len(), is_slow: false }, move |state| work(state, &body)).await
}

/// What is parsed from a body that may name images.
pub(crate) trait HasMedia: Send + 'static {
    /// With the field that holds them.
    fn media(&mut self) -> (&mut Media, &'static str);

    fn leave_out_tool_images(&mut self);

    /// What it takes from stored responses, which is work like the body's own.
    fn recalled_bytes(&self) -> usize {
        0
    }

    /// Whether planning it is slow, however short its body.
    fn has_grammar(&self) -> bool {
        false
    }
}

impl<T: Send + 'static> HasMedia for (kvloom_api::Request, T) {
    fn media(&mut self) -> (&mut Media, &'static str) {
        (&mut self.0.media, self.0.prompt_param)
    }

    fn leave_out_tool_images(&mut self) {
        self.0.media.leave_out_tool_images(&mut self.0.prompts[0]);
    }

    fn recalled_bytes(&self) -> usize {
        self.0.recalled_bytes
    }

    fn has_grammar(&self) -> bool {
        structure::needs_compiling(&self.0)
    }
}

impl HasMedia for kvloom_api::Tokenize {
    fn media(&mut self) -> (&mut Media, &'static str) {
        (&mut self.media, "messages")
    }

    fn leave_out_tool_images(&mut self) {
        self.media.leave_out_tool_images(&mut self.prompt);
    }
}

/// As [`digest`] in two steps, between which the request's images are downloaded.
pub(crate) async fn digest_with_media<P: HasMedia, T: Send + 'static>(
    state: Arc<State>,
    body: Bytes,
    parse: impl FnOnce(&[u8]) -> Result<P, ApiError> + Send + 'static,
    work: impl FnOnce(&State, P) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    // The clone keeps the body counted against the budget while what was parsed from it waits its turn.
    let mut parsed = digest(state.clone(), body.clone(), |_, body| parse(body)).await?;
    let body_bytes = body.len() + parsed.recalled_bytes();
    if state.options.vision.is_none() {
        parsed.leave_out_tool_images();
    }
    let (media, param) = parsed.media();
    images::download(&state, media, param).await?;
    let is_slow = !media.images.is_empty() || parsed.has_grammar();
    bounded(state, Work { body_bytes, is_slow }, |state| work(state, parsed)).await
}

async fn bounded<T: Send + 'static>(
    state: Arc<State>,
    size: Work,
    work: impl FnOnce(&State) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    in_lane(size, move || work(&state)).await
}

/// Runs `work` when work of its `size` has its turn.
pub(crate) async fn in_lane<T: Send + 'static>(
    size: Work,
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let permit = size.wait_for_turn().await;
    run(permit.is_some(), move || {
        let _permit = permit;
        work()
    })
    .await?
}

/// Keeps `large` work off the async threads, where it would stall other requests' streams.
pub(crate) async fn run<T: Send + 'static>(
    large: bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    if large {
        tokio::task::spawn_blocking(work).await.map_err(|error| ApiError::internal(error.to_string()))
    } else {
        Ok(work())
    }
}

pub(crate) fn json_response(json: impl Into<Bytes>) -> Response {
    ([(CONTENT_TYPE, "application/json")], json.into()).into_response()
}
