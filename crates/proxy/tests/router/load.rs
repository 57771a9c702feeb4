use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use http_body_util::BodyExt;
use kvloom_proxy::GatewayConfig;

use crate::support::*;

const BODY: &str = r#"{"prompt":[1,2,3,4,5],"stream":true}"#;

fn load(fleet: &Fleet) -> [u64; 2] {
    ["requests_in_flight", "queued_prefill_tokens"].map(|name| fleet.metric(name, 0))
}

#[tokio::test]
async fn hanging_up_before_the_reply_cancels_the_request() {
    for transport in TRANSPORTS {
        let fleet = Fleet::with(transport, 1, GatewayConfig::default()).await;
        let request = format!("POST {COMPLETIONS}?stall HTTP/1.1\r\ncontent-length: {}\r\n\r\n{BODY}", BODY.len());
        let connection = fleet.router.open(&request).await;
        eventually("the worker has the request", || fleet.workers[0].stalled() == 1).await;
        assert_eq!(load(&fleet), [1, 5]);

        drop(connection);
        eventually("the worker has dropped it", || fleet.workers[0].stalled() == 0).await;
        assert_eq!(load(&fleet), [0, 0]);
    }
}

#[tokio::test]
async fn hanging_up_mid_stream_cancels_the_request() {
    for transport in TRANSPORTS {
        let fleet = Fleet::with(transport, 1, GatewayConfig::default()).await;
        let mut response = fleet.router.post("/v1/completions?stall-stream", BODY).await;
        assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), CHUNKS[0]);
        assert_eq!(load(&fleet), [1, 0]);

        drop(response);
        eventually("the worker has dropped it", || fleet.workers[0].stalled() == 0).await;
        assert_eq!(load(&fleet), [0, 0]);
    }
}

#[tokio::test]
async fn open_streams_count_across_health_checks() {
    let fleet = Fleet::with(Transport::Network, 2, quick_checks()).await;
    fleet.workers[1].health_status.store(503, Relaxed);
    eventually("the second worker is down", || fleet.metric("worker_up", 1) == 0).await;
    let _streams = join_all((0..10).map(|_| fleet.router.post("/v1/completions?stall-stream", BODY))).await;

    fleet.workers[1].health_status.store(200, Relaxed);
    eventually("the second worker is up", || fleet.metric("worker_up", 1) == 1).await;
    fleet.workers[0].health_checks.store(0, Relaxed);
    eventually("many checks have passed", || fleet.workers[0].health_checks.load(Relaxed) > 5).await;
    assert_eq!(load(&fleet)[0], 10);
    assert_eq!([fleet.worker_for(COMPLETIONS, BODY).await, fleet.worker_for(CHAT, "{}").await], [1, 1]);
}
