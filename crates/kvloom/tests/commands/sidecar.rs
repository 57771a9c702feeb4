//! `kvloom sidecar`'s flags, YAML and environment. No model runs here.

use std::process::Command;

use axum::Json;
use axum::routing::{get, post};
use kvloom_net::{Timeouts, serve};
use reqwest::Client;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::support::{CHAT, Server, failure, kvloom};

fn sidecar(flags: &[&str]) -> Command {
    let mut command = kvloom(&[&["sidecar", "--host", "127.0.0.1", "--port=0"], flags].concat());
    command.env_clear();
    command
}

/// A worker that answers with the body that it got. Returns its port.
async fn echo() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let app = axum::Router::new().route(CHAT, post(async |body: Json<Value>| body)).route("/health", get(async || ()));
    tokio::spawn(serve(listener, app, Timeouts::default(), std::future::pending()));
    port
}

async fn decode_leg(command: &mut Command, worker: u16) -> Value {
    let server = Server::spawn(command);
    let client = Client::builder().no_proxy().danger_accept_invalid_certs(true).build().unwrap();
    let request = client.post(format!("{}{CHAT}", server.url)).json(&json!({}));
    request.header("x-prefiller-host-port", format!("127.0.0.1:{worker}")).send().await.unwrap().json().await.unwrap()
}

#[tokio::test]
async fn a_flag_beats_yaml_which_beats_the_environment() {
    let (worker, file) = (echo().await, tempfile::NamedTempFile::new().unwrap());
    let yaml =
        format!("\u{feff}# pod\r\nvllm-port: {worker}\r\n\r\nkv-connector: offloading\r\np2p-connector-port: 2\r\n");
    std::fs::write(&file, yaml).unwrap();
    let (inline, file) =
        (format!("{{model-server-port: {worker}, kv-connector: offloading}}"), file.path().to_str().unwrap());
    let cases: [(&[&str], u16); 3] = [
        (&["--configuration", &inline], 1),
        (&["--configuration-file", file], 2),
        (&["--configuration-file", file, "--p2p-connector-port=3"], 3),
    ];
    for (flags, port) in cases {
        let leg = decode_leg(sidecar(flags).env("P2P_CONNECTOR_PORT", "1"), worker).await;
        assert_eq!(leg["kv_transfer_params"]["remote_prefiller"]["remote_port"], port, "{flags:?}");
    }
}

#[tokio::test]
async fn a_manifests_arguments_work_as_they_are() {
    let worker = echo().await;
    let port = format!("--vllm-port={worker}");
    let flags = [&port, "--connector=sglang", "--zap-log-level=debug", "-v=5", "--enable-tls=", "--tracing=false"];
    let leg = decode_leg(sidecar(&flags).env("SGLANG_BOOTSTRAP_PORT", "9"), worker).await;
    assert_eq!(leg["bootstrap_port"], 9);
    assert!(Server::spawn(&mut sidecar(&[])).url.starts_with("https://127.0.0.1:"));
    assert!(Server::spawn(&mut sidecar(&["--secure-proxy=false"])).url.starts_with("http://127.0.0.1:"));

    let flags = [&port, "--moriio-write-mode", "--moriio-parallel-dispatch", "--moriio-prefill-notify-port", "7"];
    let leg = decode_leg(sidecar(&flags).env("POD_IP", "127.0.0.1"), worker).await;
    assert_eq!(leg["kv_transfer_params"]["remote_notify_port"], 7);
}

#[test]
fn a_bad_setting_is_named() {
    let cases: [(&[&str], &str); 11] = [
        (&["--configuration", "prot: 1"], "unknown field `prot`"),
        (&["--configuration", "moriio-write-mode: true"], "moriio-write-mode"),
        (&["--configuration", "kv-connector: nixl"], "expected one of nixlv2"),
        (&["--configuration-file", "absent.yaml"], "absent.yaml"),
        (&["--cert-path", "absent"], "tls.crt"),
        (&["--data-parallel-size=0"], "--data-parallel-size"),
        (&["--model-server-port=0"], "--model-server-port"),
        (&["--enable-p2p-pull", "--kv-connector=mooncake"], "requires --kv-connector=nixlv2"),
        (&["--moriio-write-mode"], "POD_IP"),
        (&["--moriio-parallel-dispatch"], "requires --moriio-write-mode"),
        (&["--moriio-decode-hosts=10.0.0.1,10.0.0.2", "--moriio-dp-size=8"], "--moriio-dp-size-local"),
    ];
    for (flags, named) in cases {
        let message = failure(sidecar(flags).output().unwrap());
        assert!(message.contains(named), "{flags:?}: {message}");
    }
}

// The workers must answer while this thread waits for a router to start.
#[tokio::test(flavor = "multi_thread")]
async fn the_router_takes_the_sidecars_names_for_the_connectors_ports() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let engines = axum::Router::new().fallback(async || Json(json!({"0": {"engine_id": "a"}})));
    tokio::spawn(serve(listener, engines, Timeouts::default(), std::future::pending()));
    let [decode, prefill] = [echo().await, echo().await].map(|port| format!("http://127.0.0.1:{port}"));
    let (address, number) = (json!(format!("http://127.0.0.1:{port}")), json!(port));
    for (connector, name, field, expected) in [
        ("sglang", "sglang-bootstrap-port", "/bootstrap_port", &number),
        ("mooncake", "mooncake-bootstrap-port", "/kv_transfer_params/remote_bootstrap_addr", &address),
        ("offloading", "p2p-connector-port", "/kv_transfer_params/remote_prefiller/remote_port", &number),
    ] {
        let (flag, variable) = (format!("--{name}={port}"), name.replace('-', "_").to_uppercase());
        for (flag, value) in [(Some(&flag), "tcp://a-service".to_owned()), (None, port.to_string())] {
            let mut command = kvloom(&["route", &decode, "--prefill", &prefill, "--min-split-tokens=0", "--port=0"]);
            let router = Server::spawn(command.args(["--kv-connector", connector]).args(flag).env(&variable, value));
            let body = json!({"messages": [{"role": "user", "content": "hello"}], "bootstrap_port": 1});
            assert_eq!(router.reply(CHAT, &body).await.pointer(field), Some(expected), "{connector}");
        }
    }
}
