use std::convert::Infallible;

use axum::body::Body;
use futures_util::stream;
use http::Request;
use kvloom_api::WORKER_HEADER;
use kvloom_net::BaseUrl;
use kvloom_proxy::GatewayConfig;
use serde::de::IgnoredAny;

use crate::support::*;

const AWKWARD: &str = r#"{ "z":1.50, "n":1e2,"return_token_ids":true, "prompt":[5,[6],"\u00e9"],
  "tools":[{"properties":{"zone":{},"amount":{}}}], "messages":[{"content":[{"text":"a\/b"}],"role":"user"}] }"#;

#[tokio::test]
async fn any_object_reaches_the_worker_byte_for_byte_and_nothing_else_does() {
    let mut bodies =
        ["", "null", "[]", AWKWARD, &format!(r#"{{"prompt":{}"#, "[".repeat(100_000))].map(Vec::from).to_vec();
    bodies.push(format!(r#"{{"prompt":{}1{}}}"#, "[".repeat(100_000), "]".repeat(100_000)).into());
    let mut rng = fastrand::Rng::with_seed(1);
    bodies.extend((0..50).map(|_| {
        let mut body = Vec::from(AWKWARD);
        body[rng.usize(..AWKWARD.len())] = rng.u8(..128);
        body
    }));
    for transport in TRANSPORTS {
        let fleet = Fleet::with(transport, 1, GatewayConfig::default()).await;
        for body in &bodies {
            let is_object = body.starts_with(b"{") && serde_json::from_slice::<IgnoredAny>(body).is_ok();
            for path in [CHAT, COMPLETIONS] {
                let status = fleet.router.post(path, body.clone()).await.status().as_u16();
                let received = fleet.workers[0].received.lock().unwrap().pop().map(|request| request.body().to_vec());
                assert_eq!((status, received.as_ref()), if is_object { (200, Some(body)) } else { (400, None) });
            }
        }
    }
}

#[tokio::test]
async fn a_clients_transfer_parameters_are_removed() {
    let fleet = Fleet::new(1).await;
    for (given, expected) in [
        (r#"{"z":1.50,"kv_transfer_params":{"do_remote_decode":true},"a":1}"#, r#"{"z":1.50,"a":1}"#),
        (r#"{"messages":7,"kv_transfer_params":{}}"#, r#"{"messages":7}"#),
        (r#"{"kv_transfer_params":{},"a":1,"kv_\u0074ransfer_params":{}}"#, r#"{"a":1}"#),
    ] {
        fleet.worker_for(CHAT, given).await;
        assert_eq!(fleet.workers[0].received.lock().unwrap().pop().unwrap().body(), expected);
    }
}

#[tokio::test]
async fn a_streamed_reply_arrives_unchanged() {
    for transport in TRANSPORTS {
        let fleet = Fleet::with(transport, 1, GatewayConfig::default()).await;
        assert_eq!(body_of(fleet.router.post("/v1/completions?stream", "{}").await).await, CHUNKS.concat());
    }
}

#[tokio::test]
async fn only_end_to_end_headers_cross() {
    const TRACE: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let fleet = Fleet::new(1).await;
    let request = Request::post(CHAT).header("authorization", "Bearer key").header("te", "trailers");
    let request = request.header("x-request-id", "mine").header("traceparent", TRACE);
    let request = request.header("connection", "keep-alive, X-Private").header("x-private", "1");
    let response = fleet.router.send(request.body("{}".into()).unwrap()).await;

    let worker_address = fleet.servers[0].address.to_string();
    assert_eq!(response.headers()[WORKER_HEADER], format!("http://{worker_address}"));
    assert_eq!(response.headers()["x-custom"], "kept");
    assert!(!response.headers().contains_key("keep-alive"));

    let received = fleet.workers[0].received.lock().unwrap();
    let mut headers: Vec<_> = received[0].headers().iter().map(|(k, v)| (k.as_str(), v.to_str().unwrap())).collect();
    headers.sort_unstable();
    assert_eq!(
        headers,
        [
            ("authorization", "Bearer key"),
            ("content-length", "2"),
            ("host", &worker_address),
            ("traceparent", TRACE),
            ("x-request-id", "mine")
        ]
    );
}

#[tokio::test]
async fn only_listed_routes_pass_and_queries_take_no_turn() {
    let fleet = Fleet::new(2).await;
    for path in ["/kvloom/leases", "/update_weights_from_disk", "/tokenize/../kvloom/leases"] {
        assert_eq!(fleet.router.post(path, "{}").await.status(), 404);
    }
    assert_eq!(fleet.router.get("/version?a=%20b").await.status(), 200);
    assert_eq!(fleet.workers[0].received.lock().unwrap()[0].uri(), "/version?a=%20b");
    assert_eq!([fleet.worker_for("/tokenize", "{}").await, fleet.worker_for("/tokenize", "{}").await], [0, 1]);
}

#[tokio::test]
async fn only_a_body_above_the_cap_is_refused() {
    const CAP: usize = 9 << 20;
    let fleet = Fleet::with(Transport::Network, 1, GatewayConfig { max_body_size: CAP, ..Default::default() }).await;
    for (size, status) in [(CAP, 200), (CAP + 1, 413)] {
        let object = [vec![b' '; size - 2], b"{}".into()];
        for body in [object.concat().into(), Body::from_stream(stream::iter(object.map(Ok::<_, Infallible>)))] {
            assert_eq!(fleet.router.post(CHAT, body).await.status(), status);
        }
    }
    let received = fleet.workers[0].received.lock().unwrap();
    assert_eq!(received.iter().map(|request| request.body().len()).collect::<Vec<_>>(), [CAP, CAP]);
}

#[test]
fn worker_urls_are_normalised_or_refused() {
    for (given, expected) in [
        ("http://a:1", Some("http://a:1")),
        ("https://a/v1/", Some("https://a")),
        ("http://[::1]:1/llm/v1", Some("http://[::1]:1/llm")),
        ("a:1", None),
        ("ftp://a", None),
        ("http://:1", None),
        ("http://a:99999", None),
        ("http://user:secret@a", None),
        ("http://a/?key=1", None),
        ("http://a/\"", None),
    ] {
        assert_eq!(given.parse::<BaseUrl>().ok().map(|url| url.to_string()).as_deref(), expected, "{given}");
    }
}

#[tokio::test]
async fn the_routers_own_errors_under_messages_have_anthropics_types() {
    let fleet = Fleet::new(1).await;
    let cases = [("/v1/messages/count_tokens", "invalid_request_error"), ("/v1/messages/batches", "not_found_error")];
    for (path, kind) in cases {
        let error = json_of(fleet.router.post(path, "[").await).await;
        assert_eq!([&error["type"], &error["error"]["type"]], ["error", kind], "{path}");
    }
}
