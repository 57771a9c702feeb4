//! What the router, the sidecar and the coordinator all do with a client's body.

use std::io::Write;
use std::net::SocketAddr;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use http::Request;
use kvloom_api::ApiType::{self, Chat};
use kvloom_disagg::Config;
use kvloom_proxy::{GatewayConfig, SidecarConfig};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::rig::*;
use crate::worker::{Worker, soon};

const MIB: usize = 1 << 20;
const BOM: &[u8] = b"\xef\xbb\xbf";
const OVERRIDE: &str = "x-override-bootstrap-host";
const PLANTED: &str = r#"{"z":1.50,"kv_transfer_params":{"remote_port":1},"ec_transfer_params":{}}"#;

/// A worker, and before it a router, a sidecar and a coordinator. Each takes bodies of 2 MiB, and 4 MiB in all.
async fn proxies() -> (Worker, [SocketAddr; 3]) {
    let (worker, max_body_size, max_total_body_size) = (Worker::start().await, 2 * MIB, 4 * MIB);
    let usual = sidecar_config(Config::default(), worker.address);
    let server = json!({"max_request_body_size": 2, "max_total_body_size": 4});
    let proxies = [
        plain_router(GatewayConfig { max_body_size, max_total_body_size, ..Default::default() }, &worker).await,
        sidecar(SidecarConfig { max_body_size, max_total_body_size, ..usual }).await[0],
        coordinator(&worker, server, json!({}), &["decode"]).await,
    ];
    (worker, proxies)
}

fn send(proxy: SocketAddr, headers: &[(&str, &str)], body: impl Into<Vec<u8>>) -> Reply {
    let request = Request::post(format!("http://{proxy}{}", Chat.path()));
    let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    Reply::to(request.body(body.into().into()).unwrap())
}

/// The status, and all that the reply says of the cause.
async fn refusal(reply: Reply) -> (u16, String) {
    let reply = reply.head().await;
    let (status, header) = (reply.status().as_u16(), format!("{:?}", reply.headers().get("x-kvloom-cause")));
    (status, header + &rest(reply).await.unwrap())
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

fn padded(length: usize) -> String {
    " ".repeat(length - 2) + "{}"
}

#[tokio::test]
async fn transfer_parameters_are_removed_wherever_a_worker_reads_them() {
    let (mut worker, proxies) = proxies().await;
    let schema = r#"{"tools":[{"properties":{"kv_transfer_params":{}}}], "prompt":"\u0061 ec_transfer_params"}"#;
    for (given, expected) in [
        (PLANTED, r#"{"z":1.50}"#),
        (r#"{"kv\u005Ftransfer_params":1,"a":1,"ec_tr\u0061nsfer_params":1}"#, r#"{"a":1}"#),
        (
            r#"{"vllm_xargs":{"kv_transfer_params":1,"b":2},"vllm_xargs":null}"#,
            r#"{"vllm_xargs":{"b":2},"vllm_xargs":null}"#,
        ),
        (r#"{"sampling_params":{"extra_args":{"ec_transfer_params":1}}}"#, r#"{"sampling_params":{"extra_args":{}}}"#),
        (r#"{"sampling_params":{"vllm_xargs":{"kv_transfer_params":1}}}"#, r#"{"sampling_params":{"vllm_xargs":{}}}"#),
        (r#"{"bootstrap_host":"a","a":1,"bootstrap_port":1,"bootstrap_room":2}"#, r#"{"a":1}"#),
        (r#"{"bootstrap_r\u006fom":2,"bootstrap_other":1}"#, r#"{"bootstrap_other":1}"#),
        (r#"{"disagg_prefill_dp_rank":1,"a":1}"#, r#"{"a":1}"#),
        (r#"{"kv_hints":{"actions":[]},"a":1}"#, r#"{"a":1}"#),
        (schema, schema),
    ] {
        for (proxy, api) in proxies.into_iter().flat_map(|proxy| ApiType::ALL.map(|api| (proxy, api))) {
            let _reply = post(proxy, api.path(), &[("epp-profile", "decode"), (OVERRIDE, "a")], given);
            let leg = worker.next().await;
            assert!(leg.header(OVERRIDE).is_empty());
            assert_eq!(leg.body, expected);
            leg.answer(json!({}));
        }
    }
    for (proxy, path) in [(0, "/v1/embeddings"), (0, "/v1/responses/1/cancel"), (1, "/invocations")] {
        let _reply = post(proxies[proxy], path, &[("content-type", "multipart/form-data")], PLANTED);
        assert_eq!(worker.next().await.body, r#"{"z":1.50}"#);
    }
}

#[tokio::test]
async fn a_body_that_may_hide_them_and_cannot_be_read_is_refused() {
    let (worker, proxies) = proxies().await;
    let crowded = format!(r#"{{"vllm_xargs":{{{}"kv_transfer_params":1}}}}"#, r#""a":1,"#.repeat(70_000));
    for proxy in proxies {
        for body in [r#"{"a":NaN,"kv_transfer_params":{}}"#, &crowded] {
            assert_eq!(refusal(send(proxy, &[], body)).await.0, 400);
        }
    }
    assert!(worker.is_uncalled());
}

#[tokio::test]
async fn a_sidecar_behind_a_coordinator_keeps_them_on_its_legs_alone() {
    let mut worker = Worker::start().await;
    let config = SidecarConfig { behind_coordinator: true, ..sidecar_config(Config::default(), worker.address) };
    let proxy = sidecar(config).await[0];
    for (headers, expected) in [(&[("epp-profile", "decode")][..], PLANTED), (&[], r#"{"z":1.50}"#)] {
        let _reply = send(proxy, headers, PLANTED);
        assert_eq!(worker.next().await.body, expected);
    }
}

#[tokio::test]
async fn a_byte_order_mark_and_compression_are_undone() {
    let (mut worker, proxies) = proxies().await;
    let marked = [BOM, PLANTED.as_bytes()].concat();
    let mut deflated = ZlibEncoder::new(Vec::new(), Compression::fast());
    deflated.write_all(&marked).unwrap();
    for (coding, body) in [("GZIP", gzip(&marked)), ("deflate", deflated.finish().unwrap()), ("", marked)] {
        for proxy in proxies {
            let headers = [("content-encoding", coding), ("content-type", "application/json; charset=iso-8859-1")];
            let _reply = send(proxy, &headers[usize::from(coding.is_empty())..], &*body);
            let leg = worker.next().await;
            assert_eq!((&leg.body[..], leg.header("content-encoding")), (&br#"{"z":1.50}"#[..], vec![]));
            leg.answer(json!({}));
        }
    }
}

#[tokio::test]
async fn what_cannot_be_undone_is_named() {
    let (worker, proxies) = proxies().await;
    let wide = |text: String, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    for (header, body, statuses, cause) in [
        (("content-encoding", "br"), b"x".to_vec(), &[415, 400][..], "`br`"),
        (("content-encoding", "gzip"), PLANTED.into(), &[400], "not valid gzip"),
        (("content-encoding", "gzip"), gzip(padded(2 * MIB + 1).as_bytes()), &[413], "large"),
        (("content-type", "application/json"), wide(format!("\u{feff}{PLANTED}"), u16::to_le_bytes), &[400], "UTF-16"),
        (("content-type", "application/json"), wide(PLANTED.into(), u16::to_be_bytes), &[400], "UTF-16"),
        (("content-type", "application/json; charset=latin1"), b"{\"a\":\"\xe9\"}".to_vec(), &[400], "latin1"),
    ] {
        for proxy in proxies {
            let (status, text) = refusal(send(proxy, &[header], &*body)).await;
            assert!(statuses.contains(&status) && text.contains(cause), "{status} {text}");
        }
    }
    assert!(worker.is_uncalled());
}

#[tokio::test]
async fn bodies_that_await_a_worker_are_bounded_in_total_and_small_ones_still_pass() {
    let (mut worker, proxies) = proxies().await;
    // Edited on its way, which must not take it out of the account.
    let large = " ".repeat(2 * MIB - PLANTED.len()) + PLANTED;
    // A sidecar lets go of an unsplit body as soon as its worker has taken it.
    for proxy in [proxies[0], proxies[2]] {
        let mut held = Vec::new();
        for body in [&large, &large, "{}"] {
            held.push((send(proxy, &[], body), worker.next().await));
        }
        let (status, text) = refusal(send(proxy, &[], padded(MIB))).await;
        assert!(status == 503 && text.contains("4194304 bytes"), "{status} {text}");
        for (reply, leg) in held {
            leg.answer(json!({}));
            reply.json().await;
        }
        let _reply = send(proxy, &[], padded(MIB));
        worker.next().await.answer(json!({}));
    }
}

#[tokio::test]
async fn unfinished_uploads_count_until_they_are_dropped() {
    let (mut worker, proxies) = proxies().await;
    tokio::spawn(async move {
        loop {
            worker.next().await.answer(json!({}));
        }
    });
    let head = format!("POST {} HTTP/1.1\r\ncontent-length: {}\r\n\r\n", Chat.path(), 3 * MIB / 2);
    for proxy in proxies {
        let until =
            async |status| soon(async { while send(proxy, &[], padded(MIB / 2)).text().await.0 != status {} }).await;
        let mut uploads = Vec::new();
        for _ in 0..3 {
            uploads.push(TcpStream::connect(proxy).await.unwrap());
            uploads.last_mut().unwrap().write_all((head.clone() + &" ".repeat(5 * MIB / 4)).as_bytes()).await.unwrap();
            // An upload that races a probe may be the one refused, so the proxy is given time to read it.
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
        until(503).await;
        drop(uploads);
        until(200).await;
    }
}
