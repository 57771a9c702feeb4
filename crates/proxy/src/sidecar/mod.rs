//! The sidecar: a proxy beside one decode worker, which splits each request as its headers say.

mod error;
mod metrics;
mod resolver;
mod source;
pub(crate) mod targets;

use std::sync::{Arc, OnceLock};

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use axum::routing::get;
use bytes::Bytes;
use http::{Method, Request};
use kvloom_api::{ApiType, JsonObject, RequestNotes, STAGE_HEADERS, kv_routes, metrics_response};
use kvloom_disagg::{Address, Call, Failure, Link, Protocol};
use kvloom_fleet::discovery::PoolWatch;
use kvloom_net::headers::{ENCODERS, PREFILLERS, RANK};
use kvloom_net::intake::{Intake, Sender};
use kvloom_net::legs::Stage;
use kvloom_net::{BaseUrlError, Dialer, ReplyTimeouts, TlsRootsError, Trust, Upstream, headers};
use kvloom_route::Role;
use prometheus_client::registry::Registry;

use self::error::ErrorReply;
use self::metrics::Metrics;
pub use self::resolver::{DnsConfig, ResolveError};
use self::targets::Targets;

#[derive(Clone, Debug)]
pub struct SidecarConfig {
    pub protocol: kvloom_disagg::Config,
    /// Rank 0's port. Each further rank has the next, here and on the model server.
    pub port: u16,
    pub model_server_port: u16,
    /// The decode worker's data-parallel size. Invariant: at least 1, and the last rank's ports exist.
    pub ranks: u16,
    /// The address by which headers name this sidecar.
    pub pod_ip: String,
    /// Takes any of the prefill workers that a request lists, rather than the first.
    pub sample_prefillers: bool,
    /// Whom to trust when calling prefill workers over TLS. `None` means plain HTTP.
    pub prefiller_tls: Option<Trust>,
    /// Whom to trust when calling the decode worker over TLS. `None` means plain HTTP.
    pub decoder_tls: Option<Trust>,
    /// Whom to trust when calling encoders over TLS. `None` means plain HTTP.
    pub encoder_tls: Option<Trust>,
    pub max_idle_per_host: usize,
    /// The largest request body, in bytes. A larger one gets 413.
    pub max_body_size: usize,
    /// The most bytes that all request bodies in flight may take together. Further requests get 503.
    pub max_total_body_size: usize,
    pub reply_timeouts: ReplyTimeouts,
    /// Whether a request that names its stage is a coordinator's leg, and so keeps its transfer parameters.
    pub behind_coordinator: bool,
    /// Whether the calls that hand over a kvloom engine's cache are passed on.
    pub allow_handover: bool,
    pub dns: DnsConfig,
    /// The allowlist: if it is given, only this pool's pods are called.
    pub pool: Option<PoolWatch>,
}

#[derive(Debug, thiserror::Error)]
pub enum SidecarError {
    #[error(transparent)]
    Roots(#[from] TlsRootsError),
    #[error(transparent)]
    Resolve(#[from] ResolveError),
}

#[derive(Debug)]
pub struct Sidecar {
    config: SidecarConfig,
    intake: Intake,
    protocol: Arc<Protocol>,
    encoders: StageDialer,
    prefillers: StageDialer,
    /// The local decode worker, with an entry for each rank.
    decoders: Vec<Arc<Upstream>>,
    /// Whether the decode worker is a kvloom engine that can pull from peers, once it has said.
    can_pull: OnceLock<bool>,
    metrics: Metrics,
}

/// How to connect to the workers of one stage.
#[derive(Debug)]
struct StageDialer {
    scheme: &'static str,
    dialer: Dialer,
    timeouts: ReplyTimeouts,
}

impl StageDialer {
    fn new(tls: Option<Trust>, config: &SidecarConfig) -> Result<Self, TlsRootsError> {
        let dialer = Dialer::new(tls.unwrap_or(Trust::Nobody), config.max_idle_per_host)?;
        Ok(Self { scheme: if tls.is_some() { "https" } else { "http" }, dialer, timeouts: config.reply_timeouts })
    }

    fn worker(&self, address: &Address, stage: Stage) -> Result<Arc<dyn Link>, BaseUrlError> {
        Ok(self.upstream(address)?.for_stage(stage))
    }

    fn upstream(&self, address: &Address) -> Result<Arc<Upstream>, BaseUrlError> {
        Ok(Arc::new(self.dialer.upstream(format!("{}://{address}", self.scheme).parse()?).with_timeouts(self.timeouts)))
    }
}

/// What a sidecar serves.
pub struct SidecarApps {
    /// An app for each rank, to be served on that rank's port.
    pub ranks: Vec<axum::Router>,
    /// The sidecar's own metrics. They need another port, since `/metrics` on a rank's port is the model server's.
    pub metrics: axum::Router,
}

impl Sidecar {
    pub async fn start(config: SidecarConfig) -> Result<SidecarApps, SidecarError> {
        let protocol = Arc::new(Protocol::new(config.protocol.clone()));
        let mut registry = Registry::default();
        let counters = resolver::Counters::register(&mut registry);
        if let Some(moriio) = &config.protocol.moriio {
            resolver::start(moriio.hosts.clone(), config.dns, counters, &protocol).await?;
        }
        let decoders = StageDialer::new(config.decoder_tls, &config)?;
        let decoder = |rank| {
            let address = Address { host: "localhost".into(), port: Some(config.model_server_port + rank) };
            decoders.upstream(&address).expect("a port of localhost makes a URL")
        };
        let decoders = (0..config.ranks).map(decoder).collect();
        let prefillers = StageDialer::new(config.prefiller_tls, &config)?;
        let encoders = StageDialer::new(config.encoder_tls, &config)?;
        let intake = Intake::new(config.max_body_size, config.max_total_body_size);
        let (can_pull, metrics) = (OnceLock::new(), Metrics::register(&mut registry));
        let sidecar = Arc::new(Self { config, intake, protocol, encoders, prefillers, decoders, can_pull, metrics });
        let app = |rank| {
            let health = get(async || ()).fallback(proxy);
            axum::Router::new().route("/health", health).fallback(proxy).with_state((sidecar.clone(), rank))
        };
        let registry = Arc::new(registry);
        let metrics = axum::Router::new().route("/metrics", get(async move || metrics_response(&registry)));
        Ok(SidecarApps { ranks: (0..sidecar.config.ranks).map(app).collect(), metrics })
    }

    async fn answer(&self, rank: u16, mut request: Request<Bytes>) -> Result<Response, ErrorReply> {
        let targets = Targets::take(request.headers_mut());
        let path = request.uri().path();
        // Other sidecars come for tickets, which admit only to the KV of prompts that the holder knows.
        if kv_routes::has_path(path) && path != kv_routes::TICKETS && !self.config.allow_handover {
            return Err(ErrorReply::no_handover());
        }
        let api = ApiType::from_path(path).filter(|_| request.method() == Method::POST);
        let Some(api) = api else {
            return Ok(self.decoders[usize::from(rank)].send(request).await.map_err(Failure::Decode)?);
        };
        self.metrics.received(api);

        let rank = self.decoding_rank(rank, &targets)?;
        let decoder = self.decoders[usize::from(rank)].clone().for_stage(Stage::Decode);
        let prefiller = targets.prefiller(self.config.sample_prefillers)?;
        if prefiller.as_ref().is_some_and(|address| !self.may_call(address)) {
            return Err(ErrorReply::OutsidePool);
        }
        let puller = prefiller.clone().unwrap_or_else(|| self.own_address(rank));
        let prefiller = prefiller.map(|address| self.prefillers.worker(&address, Stage::Prefill));
        let prefiller = prefiller.transpose().map_err(|_| ErrorReply::malformed_header(PREFILLERS))?;
        let encoders = self.encoders(&targets)?;
        let source = match targets.source().filter(|holder| *holder != puller && self.may_call(holder)) {
            Some(holder) => Box::pin(self.source(&holder, rank, request.headers())).await,
            None => None,
        };
        if source.is_none() && prefiller.is_none() && encoders.is_empty() && self.protocol.only_forwards(api) {
            return Ok(decoder.send(request).await.map_err(Failure::Decode)?);
        }
        let call = Call { source, ..Call::new(api, request)? };
        if prefiller.is_none() && encoders.is_empty() {
            return Ok(self.protocol.decode(call, decoder).await?);
        }
        self.split(call, &encoders, prefiller, decoder).await
    }

    async fn split(
        &self,
        mut call: Call,
        encoders: &[Arc<dyn Link>],
        prefiller: Option<Arc<dyn Link>>,
        decoder: Arc<dyn Link>,
    ) -> Result<Response, ErrorReply> {
        let metrics = &self.metrics;
        metrics.split(!encoders.is_empty(), prefiller.is_some());
        if !encoders.is_empty() {
            let (source, _timer) = (call.source.take(), metrics.timer(Role::Encode));
            let encoded = self.protocol.encode(call, encoders, prefiller.is_some()).await;
            call =
                Call { source, ..encoded.inspect_err(|_| metrics.failed(Role::Encode)).map_err(ErrorReply::encoder)? };
        }
        let decoder = metrics.timed(Role::Decode, decoder);
        let outcome = match prefiller {
            Some(prefiller) => self.protocol.split(call, metrics.timed(Role::Prefill, prefiller), decoder).await,
            None => self.protocol.decode(call, decoder).await,
        };
        metrics.ended(&outcome);
        Ok(outcome?)
    }

    /// The encoders that a request names and the allowlist has. There are none without an EC connector.
    fn encoders(&self, targets: &Targets) -> Result<Vec<Arc<dyn Link>>, ErrorReply> {
        let listed = if self.config.protocol.ec_connector.is_some() { targets.encoders()? } else { Vec::new() };
        let link =
            |address| self.encoders.worker(address, Stage::Encode).map_err(|_| ErrorReply::malformed_header(ENCODERS));
        listed.iter().filter(|address| self.may_call(address)).map(link).collect()
    }

    /// The rank that is to decode. Only a request to rank 0's port may name another.
    fn decoding_rank(&self, asked_on: u16, targets: &Targets) -> Result<u16, ErrorReply> {
        let Some(named) = targets.rank_address().filter(|_| asked_on == 0) else { return Ok(asked_on) };
        let mut ranks = 0..self.config.ranks;
        ranks.find(|&rank| *named == self.own_address(rank).to_string()).ok_or_else(|| ErrorReply::unknown_rank(RANK))
    }

    /// Whether the allowlist, if there is one, has this host. Until the pool is known, it has none.
    fn may_call(&self, address: &Address) -> bool {
        let has_host = |pool: &PoolWatch| pool.borrow().as_ref().is_some_and(|pool| pool.hosts.contains(&address.host));
        self.config.pool.as_ref().is_none_or(has_host)
    }

    fn own_address(&self, rank: u16) -> Address {
        Address { host: self.config.pod_ip.clone(), port: Some(self.config.port + rank) }
    }
}

/// Answers one request. The server drops this future when the client hangs up, which cancels every leg.
async fn proxy(State((sidecar, rank)): State<(Arc<Sidecar>, u16)>, request: Request<Body>) -> Response {
    let answer = async {
        let (mut head, body) = request.into_parts();
        let is_leg =
            sidecar.config.behind_coordinator && STAGE_HEADERS.iter().any(|&name| head.headers.contains_key(name));
        let body =
            sidecar.intake.read(&mut head, body, if is_leg { Sender::Coordinator } else { Sender::Client }).await?;
        let model = || JsonObject::parse(body.clone()).ok()?.get("model");
        RequestNotes::of(&head.extensions).write(|notes| notes.model = model());
        sidecar.answer(rank, headers::for_worker(Request::from_parts(head, body))).await
    };
    match answer.await {
        Ok(response) => headers::for_client(response),
        Err(refusal) => refusal.into_response(),
    }
}
