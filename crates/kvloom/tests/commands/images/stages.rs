//! Encode, prefill and decode on real engines in separate processes, behind each proxy.

use std::collections::HashMap;

use axum::extract::Request;
use axum::response::Response;
use kvloom_api::ApiType::{self, Chat, Generate};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;

use super::engine::gallery;
use super::{CONVERSATIONS, ENCODED, answer, data_url, png, refusal, request, showing, start, with};
use crate::support::{CHAT, Server, cached_tokens, kvloom};
use crate::transfer::holds_nothing;

const RENDER: &str = "/v1/chat/completions/render";

struct Stages {
    encode: Server,
    prefill: Server,
    decode: Server,
    /// The reference, and the coordinator's render service.
    alone: Server,
    /// Images shown so far. Each request has two new ones.
    shown: u64,
    folder: TempDir,
}

impl Stages {
    fn start(shared_storage: bool) -> Self {
        let folder = TempDir::new().unwrap();
        let flags = ["--kv-cache-dir", folder.path().to_str().unwrap()];
        let [encode, prefill, decode] = [(); 3].map(|()| start("engine", if shared_storage { &flags } else { &[] }));
        Self { encode, prefill, decode, alone: start("engine", &[]), shown: 0, folder }
    }

    /// Checks that the reply through `proxy` is one worker's, and that only the encoder has ever encoded.
    async fn check(&mut self, proxy: &Server, api: ApiType) {
        let (first, second) = (self.shown, self.shown + 1);
        let mut body = showing(if api == Generate { Chat } else { api }, "Look", &[first, second, first]);
        if api == Generate {
            body = self.alone.reply(RENDER, &body).await;
        }
        let address = |server: &Server| server.url.trim_start_matches("http://").to_owned();
        let request = proxy.client.post(format!("{}{}", proxy.url, api.path())).json(&body);
        let request = request.header("x-encoder-hosts-ports", address(&self.encode));
        let response = request.header("x-prefiller-host-port", address(&self.prefill)).send().await.unwrap();
        let text = response.text().await.unwrap();
        let reply: Value = serde_json::from_str(&text).unwrap_or_else(|_| panic!("{text}"));
        assert_eq!((answer(&reply), cached_tokens(&reply)), (answer(&self.alone.reply(api.path(), &body).await), 0));

        self.shown += 2;
        let [encode, prefill, decode] = [&self.encode, &self.prefill, &self.decode];
        let encoded = [encode.metric(ENCODED).await, prefill.metric(ENCODED).await, decode.metric(ENCODED).await];
        assert_eq!(encoded, [self.shown as f64, 0.0, 0.0], "{api:?}");
        let computed = "kvloom_prefill_tokens_computed_total";
        assert!(encode.metric(computed).await == 0.0 && decode.metric(computed).await <= 8.0 * self.shown as f64);
        holds_nothing(prefill).await;
    }

    /// Stands in for Envoy and its endpoint picker: it sends each leg to the one worker of its stage.
    async fn gateway(&self) -> String {
        let stages = [("encode", &self.encode), ("prefill", &self.prefill), ("decode", &self.decode)];
        let (urls, client) =
            (HashMap::from(stages.map(|(stage, server)| (stage, server.url.clone()))), self.alone.client.clone());
        let forward = async move |request: Request| {
            let (head, body) = request.into_parts();
            let url = format!("{}{}", urls[head.headers["epp-profile"].to_str().unwrap()], head.uri);
            let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
            let reply = client.request(head.method, url).headers(head.headers).body(body).send().await.unwrap();
            axum::http::Response::from(reply).map(axum::body::Body::new) as Response
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(async { axum::serve(listener, axum::Router::new().fallback(forward)).await });
        url
    }

    async fn coordinator(&self, pipeline: Value) -> Server {
        let steps = json!([
            {"type": "replace-media-urls", "params": {"allow_loopback": true, "download_timeout": 0}},
            {"type": "render", "params": {"address": self.alone.url, "timeout": 0}},
            {"type": "encode"}, {"type": "prefill"}, {"type": "decode"},
        ]);
        let (path, pipeline) = (self.folder.path().join("coordinator.yaml"), with(pipeline, json!({"steps": steps})));
        std::fs::write(
            &path,
            json!({"server": {"write_timeout": 0}, "gateway": {"timeout": 0}, "pipeline": pipeline}).to_string(),
        )
        .unwrap();
        let mut command = kvloom(&["coordinator", "--config", path.to_str().unwrap()]);
        let env = [
            ("COORDINATOR_SERVER_LISTEN_ADDR", "127.0.0.1:0".into()),
            ("COORDINATOR_GATEWAY_ADDRESS", self.gateway().await),
        ];
        Server::spawn(command.envs(env))
    }
}

async fn check_every_proxy(shared_storage: bool, ec: &str, kv: &str, staged_kv: &str) {
    let mut stages = Stages::start(shared_storage);
    let connectors = ["--ec-connector", ec, "--kv-connector", kv];
    let (decode, port) = (stages.decode.url.as_str(), stages.decode.url.rsplit(':').next().unwrap());
    let route =
        ["route", decode, "--prefill", &stages.prefill.url, "--encode", &stages.encode.url, "--min-split-tokens", "0"];
    let sidecar = ["sidecar", "--host", "127.0.0.1", "--secure-proxy=false", "--model-server-port", port];
    for proxy in [&route[..], &sidecar].map(|command| Server::start(&[command, &connectors].concat())) {
        for api in CONVERSATIONS.into_iter().chain([Generate]) {
            stages.check(&proxy, api).await;
        }
        let cut = request(Chat, "Look", &[data_url(&png(0)[..100])]);
        assert!(refusal(&proxy, CHAT, &cut).await.contains("truncated"));
    }
    let fetched = request(Chat, "Fetched", &[format!("{}/0", gallery().await)]);
    let inline = answer(&stages.alone.reply(CHAT, &showing(Chat, "Fetched", &[0])).await);
    let mut proxies = Vec::new();
    for format in [true, false] {
        let proxy = stages
            .coordinator(json!({"ec_connector": ec, "kv_connector": staged_kv, "use_openai_format": format}))
            .await;
        for api in CONVERSATIONS {
            stages.check(&proxy, api).await;
        }
        proxies.push(proxy);
    }
    for proxy in proxies {
        assert_eq!(answer(&proxy.reply(CHAT, &fetched).await), inline);
    }
    let [used, unused] = if shared_storage { ["loaded", "pulled"] } else { ["pulled", "loaded"] };
    let moved = async |way| stages.prefill.metric(&format!("kvloom_images_{way}_total")).await;
    assert!(moved(used).await >= stages.shown as f64 && moved(unused).await == 0.0);
}

#[tokio::test]
async fn pulled_embeddings_give_one_workers_bits_through_every_proxy() {
    check_every_proxy(false, "ec-nixl", "nixlv2", "kv-nixl").await;
}

#[tokio::test]
async fn stored_embeddings_give_one_workers_bits_through_every_proxy() {
    check_every_proxy(true, "ec-shared-storage", "shared-storage", "kv-shared-storage").await;
}

#[tokio::test]
async fn serve_runs_all_three_stages_in_one_process() {
    let split = start("serve", &["--encode", "2", "--prefill", "1", "--min-split-tokens", "0"]);
    let chat = showing(Chat, "Look", &[1, 2]);
    let response = split.post(CHAT, &chat).await;
    let names = ["encode", "prefill", "worker"].map(|name| response.headers()[format!("x-kvloom-{name}")].clone());
    assert_eq!(names, ["worker-2, worker-3", "worker-1", "worker-0"]);
    assert_eq!(answer(&response.json().await.unwrap()), answer(&start("engine", &[]).reply(CHAT, &chat).await));
    assert_eq!(split.metric(ENCODED).await, 2.0);
}

#[tokio::test]
async fn embeddings_that_cannot_be_had_are_encoded_again() {
    let Stages { encode, prefill, decode, alone, folder, .. } = Stages::start(true);
    let chat = showing(Chat, "Look", &[1]);
    let leg = encode.client.post(format!("{}{CHAT}", encode.url)).header("epp-profile", "encode").json(&chat);
    let offers = leg.send().await.unwrap().json::<Value>().await.unwrap()["ec_transfer_params"].take();
    let (hash, offer) = offers.as_object().unwrap().iter().next().unwrap();
    assert_eq!(offer["size_bytes"], 3072);

    // The file is damaged, and the offer leads to a worker that never had the image.
    let stored = std::fs::read_dir(folder.path()).unwrap().flatten().find(|entry| entry.path().is_dir()).unwrap();
    let stored = stored.path().join(format!("{hash}.kv"));
    let mut bytes = std::fs::read(&stored).unwrap();
    bytes[100] ^= 1;
    std::fs::write(&stored, bytes).unwrap();
    let other = alone.reply(CHAT, &with(showing(Chat, "Look", &[2]), json!({"max_tokens": 1}))).await;
    let elsewhere = other["ec_transfer_params"].as_object().unwrap().values().next().unwrap();
    let reply = prefill.reply(CHAT, &with(chat.clone(), json!({"ec_transfer_params": {hash: elsewhere}}))).await;
    assert_eq!(answer(&reply), answer(&alone.reply(CHAT, &chat).await));
    assert_eq!((prefill.metric("kvloom_image_pulls_failed_total").await, prefill.metric(ENCODED).await), (1.0, 1.0));

    decode.reply(CHAT, &showing(Chat, "The file has been mended", &[1])).await;
    assert_eq!(decode.metric(ENCODED).await, 0.0);
}

#[tokio::test]
async fn a_peer_gives_the_kv_of_the_same_images_only() {
    let [source, puller, alone] = [(); 3].map(|()| start("engine", &[]));
    source.reply(CHAT, &showing(Chat, "Look", &[0, 1])).await;
    let ticket = source.reply("/kvloom/kv/tickets", &json!({})).await;
    let (params, mut unpulled) = (json!({"kv_transfer_params": {"remote_kv_source": ticket}}), Vec::new());
    for seeds in [[2, 1], [0, 1]] {
        let body = showing(Chat, "Look", &seeds);
        let pulled = puller.reply(CHAT, &with(body.clone(), params.clone())).await;
        assert_eq!(answer(&pulled), answer(&alone.reply(CHAT, &body).await));
        unpulled.push(pulled["usage"]["prompt_tokens"].as_u64().unwrap() - cached_tokens(&pulled));
    }
    assert!(unpulled[0] > 96 && unpulled[1] <= 16, "{unpulled:?}");
}
