use std::sync::atomic::Ordering::Relaxed;

use axum::body::Body;
use http::Request;
use kvloom_proxy::GatewayConfig;

use crate::support::*;

const RESPONSES: &str = "/v1/responses";

fn follow_up(id: &str, turn: usize) -> String {
    format!(r#"{{"previous_response_id":"{id}","input":"turn {turn}"}}"#)
}

#[tokio::test]
async fn a_follow_up_goes_straight_to_the_worker_that_stores_the_response() {
    let replies = [
        vec![r#"{"id": "resp_1", "output": [{"id": "msg_1"}]}"#, "\n\ndata: [DONE]\n\n"],
        vec![r#"data: {"type":"response.created","response":{"id":"res"#, "p_1\"}}\n\n", "data: [DONE]\n\n"],
    ];
    for reply in replies {
        let fleet = Fleet::new(3).await;
        for worker in &fleet.workers {
            worker.scripts.lock().unwrap().push_back(reply.iter().map(|&chunk| chunk.to_owned()).collect());
        }
        let holder = fleet.worker_for(RESPONSES, r#"{"input":"hi"}"#).await;
        for turn in 0..4 {
            assert_eq!(fleet.worker_for(RESPONSES, &follow_up("resp_1", turn)).await, holder);
        }
        assert_eq!(fleet.workers.iter().map(|worker| worker.received.lock().unwrap().len()).sum::<usize>(), 5);
    }
}

#[tokio::test]
async fn a_response_that_the_router_never_saw_is_looked_for() {
    let fleet = Fleet::new(4).await;
    fleet.workers[..3].iter().for_each(|worker| worker.lacks_model.store(true, Relaxed));
    assert_eq!(fleet.worker_for(RESPONSES, &follow_up("resp_old", 0)).await, 3);
    assert_eq!(fleet.worker_for(RESPONSES, r#"{"input":[{"type":"item_reference","id":"msg_old_0"}]}"#).await, 3);
    fleet.workers[3].lacks_model.store(true, Relaxed);
    assert_eq!(fleet.router.post(RESPONSES, follow_up("resp_none", 0)).await.status(), 404);
}

#[tokio::test]
async fn each_key_is_a_tenant_whatever_its_client_says() {
    let api_keys = ["one", "two"].into_iter().map(|key| key.parse().unwrap()).collect();
    let fleet = Fleet::with(Transport::Network, 1, GatewayConfig { api_keys, ..GatewayConfig::default() }).await;
    let requests =
        [("POST", RESPONSES, "one"), ("DELETE", "/v1/responses/a", "one"), ("GET", "/v1/responses/a", "two")];
    for (method, path, key) in requests {
        let request =
            Request::builder().method(method).uri(path).header("x-api-key", key).header("x-kvloom-tenant", "forged");
        assert_eq!(fleet.router.send(request.body(Body::from("{}")).unwrap()).await.status(), 200);
    }
    let received = fleet.workers[0].received.lock().unwrap();
    let tenants: Vec<_> = received.iter().map(|request| &request.headers()["x-kvloom-tenant"]).collect();
    assert!(tenants[0] == tenants[1] && tenants[0] != tenants[2], "{tenants:?}");
}

#[tokio::test]
async fn a_model_is_found_by_its_name() {
    let fleet = Fleet::with(Transport::Network, 2, quick_checks()).await;
    *fleet.workers[1].models.lock().unwrap() = r#"{"data":[{"id":"org/model","max_model_len":7}]}"#.into();
    fleet.refresh().await;
    for path in ["/v1/models/org/model", "/v1/models/org%2Fmodel"] {
        assert_eq!(json_of(fleet.router.get(path).await).await["max_model_len"], 7);
    }
    assert_eq!(fleet.router.get("/v1/models/other").await.status(), 404);
}
