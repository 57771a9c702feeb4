//! A proxy, a prefill worker and a decode worker, each on a loopback port of its own.

use std::net::SocketAddr;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::response::Response;
use http::Request;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use kvloom_api::ApiType;
use kvloom_disagg::{Config, Connector};
use kvloom_fleet::WorkerSpec;
use kvloom_net::Upstream;
use kvloom_proxy::coordinator::{self, Coordinator};
use kvloom_proxy::{DnsConfig, Gateway, GatewayConfig, Sidecar, SidecarConfig};
use kvloom_route::Role;
use serde_json::{Value, json};
use tokio::net::TcpSocket;
use tokio::task::JoinHandle;

use crate::worker::{Leg, Worker, free_port, host, soon};

pub(crate) const PREFILLER: &str = "x-prefiller-host-port";
pub(crate) const SOURCE: &str = "x-kv-cache-source-host-port";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Face {
    Sidecar,
    Router,
}

pub(crate) const FACES: [Face; 2] = [Face::Sidecar, Face::Router];

pub(crate) fn using(connector: Connector) -> Config {
    Config { connector, ..Config::default() }
}

pub(crate) fn sidecar_config(protocol: Config, decode: SocketAddr) -> SidecarConfig {
    SidecarConfig {
        protocol,
        port: 8000,
        model_server_port: decode.port(),
        ranks: 1,
        pod_ip: "10.0.0.1".into(),
        sample_prefillers: false,
        prefiller_tls: None,
        decoder_tls: None,
        encoder_tls: None,
        max_idle_per_host: 8,
        max_body_size: 16 << 20,
        max_total_body_size: 64 << 20,
        reply_timeouts: Default::default(),
        behind_coordinator: false,
        allow_handover: false,
        pool: None,
        dns: DnsConfig { ttl: Duration::from_secs(30), timeout: Duration::from_secs(60) },
    }
}

/// The address of each rank.
pub(crate) async fn sidecar(config: SidecarConfig) -> Vec<SocketAddr> {
    let mut ranks = Vec::new();
    for app in Sidecar::start(config).await.unwrap().ranks {
        ranks.push(host(free_port().await, None, app));
    }
    ranks
}

/// It splits every request.
pub(crate) async fn router(disagg: Config, workers: &[(Role, &Worker)]) -> SocketAddr {
    router_of_ranks(disagg, 1, workers).await
}

/// As [`router`], for workers that each have `ranks` data-parallel ranks.
pub(crate) async fn router_of_ranks(disagg: Config, ranks: usize, workers: &[(Role, &Worker)]) -> SocketAddr {
    let mut config = GatewayConfig { disagg, max_body_size: 16 << 20, ..GatewayConfig::default() };
    config.fleet.data_parallel_size = ranks;
    config.fleet.scheduler.policy.min_split_tokens = 0;
    let specs = workers.iter().map(|&(role, worker)| {
        let upstream = Upstream::network(&[format!("http://{}", worker.address).parse().unwrap()]).unwrap().remove(0);
        WorkerSpec { upstream, role, cache: None }
    });
    host(free_port().await, None, Gateway::start(config, specs.collect()).await.unwrap().into_app(Default::default()))
}

/// `server` and `gateway` are the settings of those sections, and `steps` the types of the steps.
pub(crate) async fn coordinator(worker: &Worker, server: Value, gateway: Value, steps: &[&str]) -> SocketAddr {
    let gateway = merged(gateway, json!({"address": format!("http://{}", worker.address)}));
    let steps: Vec<_> = steps.iter().map(|step| json!({"type": step})).collect();
    let file = json!({"server": server, "gateway": gateway, "pipeline": {"steps": steps}});
    let (config, _) = coordinator::config::Config::parse(&file.to_string(), |_| None).unwrap();
    host(free_port().await, None, Coordinator::new(config).unwrap().into_app())
}

/// A router before one decode worker.
pub(crate) async fn plain_router(config: GatewayConfig, worker: &Worker) -> SocketAddr {
    let upstream = Upstream::network(&[format!("http://{}", worker.address).parse().unwrap()]).unwrap().remove(0);
    let gateway = Gateway::start(config, vec![WorkerSpec { upstream, role: Role::Decode, cache: None }]).await;
    host(free_port().await, None, gateway.unwrap().into_app(Default::default()))
}

/// A port that refuses connections for as long as the socket lives.
pub(crate) fn closed_port() -> (TcpSocket, SocketAddr) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

pub(crate) struct Rig {
    pub face: Face,
    pub proxy: SocketAddr,
    pub prefill: Worker,
    pub decode: Worker,
}

impl Rig {
    pub(crate) async fn new(face: Face, mut config: Config) -> Self {
        println!("{face:?}, {}", config.connector);
        let (prefill, decode) = (Worker::start().await, Worker::start().await);
        config.mooncake_bootstrap_port = prefill.address.port();
        let proxy = match face {
            Face::Sidecar => sidecar(sidecar_config(config, decode.address)).await[0],
            Face::Router => router(config, &[(Role::Prefill, &prefill), (Role::Decode, &decode)]).await,
        };
        Self { face, proxy, prefill, decode }
    }

    /// Each connector behind each face.
    pub(crate) async fn all() -> Vec<(Connector, Self)> {
        let mut rigs = Vec::new();
        for (connector, face) in <Connector as strum::VariantArray>::VARIANTS
            .iter()
            .copied()
            .flat_map(|connector| FACES.map(|face| (connector, face)))
        {
            rigs.push((connector, Self::new(face, using(connector)).await));
        }
        rigs
    }

    /// A request that is to be split.
    pub(crate) fn send(&self, api: ApiType, body: impl ToString) -> Reply {
        self.send_with(api.path(), &[], body)
    }

    pub(crate) fn send_with(&self, target: &str, headers: &[(&str, &str)], body: impl ToString) -> Reply {
        let address = self.prefill.address.to_string();
        let split = (self.face == Face::Sidecar).then_some((PREFILLER, address.as_str()));
        post(self.proxy, target, &[headers, split.as_slice()].concat(), body)
    }

    /// Answers the prefill leg, and returns the decode leg.
    pub(crate) async fn prefilled(&mut self, answer: Value) -> Leg {
        self.prefill.next().await.answer(answer);
        self.decode.next().await
    }
}

pub(crate) fn post(proxy: SocketAddr, target: &str, headers: &[(&str, &str)], body: impl ToString) -> Reply {
    let request = Request::post(format!("http://{proxy}{target}"));
    let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    Reply::to(request.body(body.to_string().into()).unwrap())
}

/// A request on its way. Dropping it hangs up.
pub(crate) struct Reply(JoinHandle<Response>);

impl Reply {
    pub(crate) fn to(request: Request<Body>) -> Self {
        let reply = Client::builder(TokioExecutor::new()).build_http().request(request);
        Self(tokio::spawn(async { reply.await.unwrap().map(Body::new) }))
    }

    pub(crate) async fn head(mut self) -> Response {
        soon(&mut self.0).await.unwrap()
    }

    pub(crate) async fn text(self) -> (u16, String) {
        let response = self.head().await;
        (response.status().as_u16(), rest(response).await.unwrap())
    }

    pub(crate) async fn json(self) -> Value {
        let (status, text) = self.text().await;
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The status, and the `type` in the sidecar's envelope.
    pub(crate) async fn error(self) -> (u16, String) {
        let (status, text) = self.text().await;
        let error: Value = serde_json::from_str(&text).unwrap();
        let (message, kind) = (error["message"].as_str().unwrap(), error["type"].as_str().unwrap());
        assert_eq!(error, json!({"object": "error", "message": message, "type": kind, "param": "", "code": status}));
        (status, kind.to_owned())
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(crate) async fn rest(response: Response) -> Result<String, axum::Error> {
    Ok(String::from_utf8(soon(to_bytes(response.into_body(), usize::MAX)).await?.into()).unwrap())
}

/// The least that `api` needs, and `fields`.
pub(crate) fn body(api: ApiType, fields: Value) -> Value {
    let prompt = match api {
        ApiType::Chat | ApiType::Messages => json!({"messages": [{"role": "user", "content": "Hi"}]}),
        ApiType::Completions => json!({"prompt": "Hi"}),
        ApiType::Responses => json!({"input": "Hi"}),
        ApiType::Generate => json!({"token_ids": [5, 6, 7]}),
    };
    merged(prompt, fields)
}

pub(crate) fn chat(fields: Value) -> Value {
    body(ApiType::Chat, fields)
}

pub(crate) fn merged(mut object: Value, fields: Value) -> Value {
    object.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    object
}

/// What a vLLM prefill worker says of its blocks.
pub(crate) fn blocks() -> Value {
    json!({"do_remote_prefill": true, "do_remote_decode": false, "remote_block_ids": [[4, 5, 9]], "remote_port": 5600})
}

pub(crate) fn offer() -> Value {
    json!({"kv_transfer_params": blocks()})
}
