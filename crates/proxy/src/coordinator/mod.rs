//! The coordinator: a proxy in front of a gateway, which runs each request through the steps of a pipeline. Every leg
//! goes to the gateway, with a header that names its stage, and the gateway's endpoint picker chooses the worker.

pub mod config;
mod error;
mod media;
mod metrics;
mod peer;
mod render;
mod run;
mod steps;

use std::sync::Arc;
use std::time::Instant;

use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::response::Response;
use axum::routing::{get, post};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Request};
use kvloom_api::{ApiType, REQUEST_ID, RequestNotes, STAGE_HEADERS, limits};
use kvloom_disagg::{Call, asks_for};
use kvloom_media::FetchError;
use kvloom_net::intake::{Intake, Sender};
use kvloom_net::{TlsRootsError, cors, headers};
use kvloom_route::profiles::RolloutScreener;
use tokio::time::timeout;
use uuid::Uuid;

use self::config::{Config, Pipeline, Step, mebibytes};
use self::error::{ErrorCode, ErrorReply};
use self::media::MediaInliner;
use self::metrics::{Metrics, Tracked};
use self::peer::{Gateway, is_leg};
use self::render::Renderer;
use self::run::{LegSettings, PipelineRun, ReadyStep};

const MAX_REQUEST_ID_BYTES: usize = 128;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Roots(#[from] TlsRootsError),
    #[error("cannot prepare to fetch media")]
    Fetcher(#[from] FetchError),
}

pub struct Coordinator {
    config: Config,
    intake: Intake,
    stages: Vec<ReadyStep>,
    gateway: Gateway,
    metrics: Arc<Metrics>,
}

impl Coordinator {
    pub fn new(config: Config) -> Result<Self, StartError> {
        let intake = Intake::new(config.server.max_body_bytes(), mebibytes(config.server.max_total_body_size));
        let metrics = Arc::new(Metrics::new());
        let stage = |step: &Step| {
            let settings = |params| LegSettings::new(&config.pipeline, params);
            Ok(match step {
                Step::ReplaceMediaUrls(params) => {
                    let calls = metrics.calls(steps::REPLACE_MEDIA_URLS);
                    ReadyStep::Inline(MediaInliner::new(params, config.server.max_body_bytes(), intake.clone(), calls)?)
                }
                Step::Render(params) => ReadyStep::Render(Renderer::new(params, &metrics)?),
                Step::ConditionalDecode(_) => ReadyStep::TryDecode,
                Step::Encode(params) => ReadyStep::Encode(settings(params)),
                Step::Prefill(params) => ReadyStep::Prefill(settings(params)),
                Step::Decode(params) => ReadyStep::Decode(settings(params)),
            })
        };
        let stages = config.pipeline.steps.iter().map(stage).collect::<Result<_, StartError>>()?;
        Ok(Self { intake, stages, gateway: Gateway::new(&config.gateway, &metrics)?, metrics, config })
    }

    /// The app of the metrics port.
    pub fn metrics_app(&self) -> axum::Router {
        let metrics = self.metrics.clone();
        axum::Router::new().route("/metrics", get(async move || metrics.page()))
    }

    pub fn into_app(self) -> axum::Router {
        let mut app = axum::Router::new().route("/healthz", get(async || "ok")).route("/readyz", get(async || "ok"));
        for api in ApiType::ALL {
            app = app.route(api.path(), post(move |State(coordinator), request| answer(coordinator, api, request)));
        }
        app.with_state(Arc::new(self))
    }

    /// Also returns the body, which stays counted against the budget while steps make edited copies of it.
    async fn read(&self, api: ApiType, request: Request<Body>) -> Result<(Call, Bytes), ErrorReply> {
        let (limit, (mut head, body)) = (self.config.server.read_timeout.duration(), request.into_parts());
        let body = timeout(limit, self.intake.read(&mut head, body, Sender::Client)).await;
        let body = body.map_err(|_| ErrorReply::BadRequest("the body did not arrive within read_timeout".into()))??;
        head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let call = Call::new(api, Request::from_parts(head, body.clone())).map_err(|_| ErrorReply::InvalidJson)?;
        Ok((call, body))
    }

    async fn run(&self, call: Call, tracked: &Tracked<'_>) -> Result<Response, ErrorReply> {
        let limit = self.config.server.write_timeout.positive().filter(|_| !asks_for(&call.body, "stream"));
        let answer = PipelineRun::new(&self.gateway, &self.config.pipeline, tracked, call).through(&self.stages);
        let Some(limit) = limit else { return answer.await };
        let answered = timeout(limit, async { read_whole(answer.await?).await }).await;
        answered.map_err(|_| ErrorReply::PeerLost("there was no answer within write_timeout".into()))?
    }
}

/// Reads all of a reply before the client is sent any, so that a failure can still be given a status.
async fn read_whole(reply: Response) -> Result<Response, ErrorReply> {
    let (head, body) = reply.into_parts();
    let body = to_bytes(body, limits::REPLY_BYTES).await.map_err(|error| ErrorReply::DecodeLost(error.to_string()))?;
    Ok(Response::from_parts(head, body.into()))
}

/// Answers one request. The server drops this future when the client hangs up, which cancels every leg.
async fn answer(coordinator: Arc<Coordinator>, api: ApiType, request: Request<Body>) -> Response {
    let (arrived, has_looped) = (Instant::now(), is_leg(request.headers()));
    let notes = RequestNotes::of(request.extensions());
    let mut request = headers::for_worker(request);
    let id = prepare_headers(request.headers_mut(), &coordinator.config.pipeline);
    let read = coordinator.read(api, request).await;
    let model = read.as_ref().ok().and_then(|(call, _)| call.body.get::<String>("model"));
    notes.write(|notes| notes.model.clone_from(&model));
    let bytes = read.as_ref().ok().map(|(_, body)| body.len());
    let (tracked, timer) = coordinator.metrics.track(arrived, model.as_deref(), bytes);
    let answered = match read {
        Ok(_) if has_looped => Err(ErrorReply::Loop),
        Ok((call, _body)) => coordinator.run(call, &tracked).await,
        Err(fault) => Err(fault),
    };
    ErrorCode::of(answered.as_ref()).inspect(|&code| tracked.failed(code));
    let mut response = answered.map_or_else(|fault| fault.into_response(&id), headers::for_client);
    cors::strip(response.headers_mut());
    if let Ok(id) = HeaderValue::try_from(id) {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    timer.until_end_of(response)
}

/// Leaves the first value of each header that is a client's to set, and a request id that is fit for any log line, which it returns.
fn prepare_headers(headers: &mut HeaderMap, pipeline: &Pipeline) -> String {
    *headers = headers.keys().map(|name| (name.clone(), headers[name].clone())).collect();
    STAGE_HEADERS.into_iter().for_each(|name| _ = headers.remove(name));
    pipeline.forward_response_headers.iter().for_each(|name| _ = headers.remove(&name.0));
    headers::SOURCE.remove(headers);
    let decision = Uuid::new_v4().to_string().try_into().expect("a UUID is printable");
    headers.insert(RolloutScreener::DECISION_HEADER, decision);
    let fit = |id: &&str| {
        (1..=MAX_REQUEST_ID_BYTES).contains(&id.len()) && id.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    let given = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(fit);
    let id = given.map_or_else(|| Uuid::new_v4().to_string(), Into::into);
    headers.insert(REQUEST_ID, id.as_str().try_into().expect("the id is printable"));
    id
}
