use std::sync::Arc;
use std::time::Duration;

use axum::routing::get;
use kvloom_net::Timeouts;
use tokio::sync::Barrier;

use crate::support::*;

const BRIEF: Duration = Duration::from_millis(50);

#[tokio::test]
async fn a_client_that_never_ends_its_headers_is_dropped() {
    let server = Server::start(Worker::new().app(), Timeouts { header_read: BRIEF, ..Timeouts::default() }).await;
    let reply = read_until_closed(server.open("GET /health HTTP/1.1\r\nhost: ").await).await;
    assert!(!reply.contains("200 OK"), "{reply}");
}

#[tokio::test]
async fn stopping_waits_for_a_request_in_flight() {
    let steps = Arc::new(Barrier::new(2));
    let handler_steps = steps.clone();
    let handler = || async move {
        handler_steps.wait().await;
        handler_steps.wait().await;
        "finished"
    };
    let server = Server::start(axum::Router::new().route("/", get(handler)), Timeouts::default()).await;
    let connection = server.open("GET / HTTP/1.1\r\n\r\n").await;
    steps.wait().await;

    let mut stopped = server.stop();
    assert!(tokio::time::timeout(BRIEF, &mut stopped).await.is_err());
    steps.wait().await;
    assert!(read_until_closed(connection).await.ends_with("finished"));
    stopped.await.unwrap();
}

#[tokio::test]
async fn stopping_does_not_wait_for_ever() {
    let worker = Worker::new();
    let server = Server::start(worker.app(), Timeouts { shutdown: BRIEF, ..Timeouts::default() }).await;
    let _connection = server.open("GET /?stall HTTP/1.1\r\n\r\n").await;
    eventually("the request is in flight", || worker.stalled() == 1).await;
    assert!(tokio::time::timeout(PATIENCE, server.stop()).await.is_ok());
}

#[tokio::test]
async fn a_client_that_does_not_finish_its_body_or_read_its_reply_is_dropped() {
    let (fleet, timeouts) = (Fleet::new(1).await, Timeouts { client: BRIEF, ..Timeouts::default() });
    let router = Server::start(fleet.app.clone(), timeouts).await;
    let reply =
        read_until_closed(router.open("POST /v1/completions HTTP/1.1\r\ncontent-length: 9\r\n\r\n{").await).await;
    assert!(reply.starts_with("HTTP/1.1 408") && reply.contains("within 50ms"), "{reply}");

    fleet.workers[0].scripts.lock().unwrap().push_back(vec![format!("data: {}\n\n", "a".repeat(1 << 20)); 64]);
    let _unread = router.open("POST /v1/completions HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}").await;
    eventually("it is placed", || fleet.metric("requests_total", 0) == 1).await;
    eventually("it is dropped", || fleet.metric("requests_in_flight", 0) == 0).await;
}
