//! The sidecar's headers, ranks and TLS.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use http::Request;
use kvloom_api::ApiType::Chat;
use kvloom_disagg::Config;
use kvloom_net::{ServerTls, Trust};
use kvloom_proxy::SidecarConfig;
use rustls::pki_types::CertificateDer;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};

use crate::rig::*;
use crate::worker::{Worker, free_port, soon};

fn get(proxy: SocketAddr, path: &str) -> Reply {
    Reply::to(Request::get(format!("http://{proxy}{path}")).body(Body::empty()).unwrap())
}

#[tokio::test]
async fn health_is_local_and_all_else_is_the_decode_workers() {
    let (_held, closed) = closed_port();
    assert_eq!(get(sidecar(sidecar_config(Config::default(), closed)).await[0], "/health").text().await.0, 200);

    let mut rig = Rig::new(Face::Sidecar, Config::default()).await;
    assert_eq!(get(rig.proxy, "/metrics").text().await, (200, "worker_metrics 1\n".into()));
    let (prefiller, encoders) = (rig.prefill.address.to_string(), "x-encoder-hosts-ports");
    for (path, prefiller) in
        [("/v1/chat/completions/render", prefiller.as_str()), (Chat.path(), ""), (Chat.path(), " , ")]
    {
        let reply = post(rig.proxy, path, &[(PREFILLER, prefiller), (encoders, "encoder:1")], "never parsed");
        let leg = rig.decode.next().await;
        assert_eq!((leg.head.uri.path(), &leg.body[..]), (path, &b"never parsed"[..]));
        assert!(leg.header(PREFILLER).is_empty() && leg.header(encoders).is_empty());
        leg.refuse(418);
        assert_eq!(reply.text().await, (418, "the worker's own words".into()));
    }
    assert!(rig.prefill.is_uncalled());
}

#[tokio::test]
async fn the_first_prefiller_listed_is_used_or_any_with_sampling() {
    let (mut one, mut other, decode) = (Worker::start().await, Worker::start().await, Worker::start().await);
    let (first, second) = (format!(" http://{} ", one.address), other.address.to_string());
    let list = format!("{first}, {second}");
    for sample_prefillers in [false, true] {
        let config = SidecarConfig { sample_prefillers, ..sidecar_config(Config::default(), decode.address) };
        let proxy = sidecar(config).await[0];
        for headers in [&[(PREFILLER, list.as_str())][..], &[(PREFILLER, &first), (PREFILLER, &second)]] {
            let mut used = [false; 2];
            for _ in 0..40 {
                let _reply = post(proxy, Chat.path(), headers, "{}");
                used[tokio::select! { _ = one.next() => 0, _ = other.next() => 1 }] = true;
            }
            assert_eq!(used, [true, sample_prefillers]);
        }
    }
}

async fn two_ranks() -> [Worker; 2] {
    loop {
        let first = free_port().await;
        let next = first.local_addr().unwrap().port().saturating_add(1);
        if let Ok(second) = TcpListener::bind(("127.0.0.1", next)).await {
            return [first, second].map(|listener| Worker::on(listener, None));
        }
    }
}

#[tokio::test]
async fn each_rank_has_its_port_and_the_first_port_also_heeds_a_header() {
    const RANK: &str = "x-data-parallel-host-port";
    let (mut ranks, mut prefill) = (two_ranks().await, Worker::start().await);
    let ports = sidecar(SidecarConfig { ranks: 2, ..sidecar_config(Config::default(), ranks[0].address) }).await;
    let prefiller = prefill.address.to_string();
    for (port, named, rank) in [(0, "", 0), (1, "", 1), (0, "10.0.0.1:8001", 1), (1, "10.0.0.1:8000", 1)] {
        for prefiller in ["", &prefiller] {
            let reply = post(ports[port], Chat.path(), &[(RANK, named), (PREFILLER, prefiller)], "{}");
            if !prefiller.is_empty() {
                prefill.next().await.answer(offer());
            }
            ranks[rank].next().await.answer(json!({}));
            reply.json().await;
        }
    }
    assert_eq!(post(ports[0], Chat.path(), &[(RANK, "10.0.0.1:8002")], "{}").error().await.0, 400);
}

#[tokio::test]
async fn workers_are_called_over_tls_and_checked_unless_that_is_turned_off() {
    let secure = async || Worker::on(free_port().await, Some(ServerTls::self_signed().unwrap()));
    let (prefill, decode) = (secure().await, secure().await);
    let config = sidecar_config(Config::default(), decode.address);
    let trusting = |trust| SidecarConfig { prefiller_tls: Some(trust), decoder_tls: Some(trust), ..config.clone() };
    let mut rig = Rig { face: Face::Sidecar, proxy: sidecar(trusting(Trust::Anybody)).await[0], prefill, decode };
    let reply = rig.send(Chat, "{}");
    rig.prefilled(offer()).await.answer(json!({"from": "decode"}));
    assert_eq!(reply.json().await, json!({"from": "decode"}));

    rig.proxy = sidecar(trusting(Trust::SystemRoots)).await[0];
    let (status, text) = rig.send(Chat, "{}").text().await;
    assert!(status == 502 && text.contains("certificate"), "{text}");
}

fn issue(folder: &Path) -> CertificateDer<'static> {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    std::fs::write(folder.join("tls.key"), made.signing_key.serialize_pem()).unwrap();
    std::fs::write(folder.join("tls.crt"), format!("\u{feff}{}", made.cert.pem().replace('\n', "\r\n"))).unwrap();
    made.cert.into()
}

async fn presents(server: SocketAddr, certificate: &CertificateDer<'static>) -> bool {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(certificate.clone()).unwrap();
    let config = rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let config = config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let connector = tokio_rustls::TlsConnector::from(Arc::new(config.with_no_client_auth()));
    connector.connect("localhost".try_into().unwrap(), TcpStream::connect(server).await.unwrap()).await.is_ok()
}

#[tokio::test]
async fn a_folders_certificate_is_replaced_while_the_server_runs() {
    let folder = tempfile::tempdir().unwrap();
    assert!(ServerTls::from_folder(folder.path()).err().unwrap().to_string().contains("tls.crt"));
    let old = issue(folder.path());
    let server = Worker::on(free_port().await, Some(ServerTls::from_folder(folder.path()).unwrap())).address;
    assert!(presents(server, &old).await);

    let new = issue(folder.path());
    soon(async {
        while !presents(server, &new).await {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    })
    .await;
    assert!(!presents(server, &old).await);
}
