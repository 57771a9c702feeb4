//! A scripted API server, for the faults that a real one does not show on demand. `tests/cluster` uses a real one.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Json;
use axum::body::to_bytes;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use http::StatusCode;
use kvloom_fleet::Cluster;
use kvloom_fleet::discovery::{PoolQuery, Selection, watch_cluster};
use kvloom_net::{Timeouts, serve};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::eventually;

/// The URIs that a server has been asked for.
#[derive(Clone, Default)]
struct Asked(Arc<Mutex<Vec<String>>>);

impl Asked {
    fn count(&self, part: &str) -> usize {
        self.0.lock().unwrap().iter().filter(|uri| uri.contains(part)).count()
    }
}

/// `answer` is given each request's URI and body.
async fn cluster(answer: impl Fn(&str, Value) -> Response + Clone + Send + Sync + 'static) -> (Cluster, Asked) {
    let (listener, asked) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Asked::default());
    let config = json!({
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
    });
    let (log, file) = (asked.clone(), tempfile::NamedTempFile::new().unwrap());
    let handler = async move |request: Request| {
        let uri = request.uri().to_string();
        log.0.lock().unwrap().push(uri.clone());
        let body = to_bytes(request.into_body(), usize::MAX).await.unwrap();
        answer(&uri, serde_json::from_slice(&body).unwrap_or_default())
    };
    tokio::spawn(serve(listener, axum::Router::new().fallback(handler), Timeouts::default(), std::future::pending()));
    std::fs::write(&file, config.to_string()).unwrap();
    (Cluster::find(Some(file.path())).unwrap(), asked)
}

fn status(code: u16) -> Value {
    json!({"kind": "Status", "status": "Failure", "message": "no", "reason": "No", "code": code})
}

#[tokio::test]
async fn a_failing_watch_backs_off_and_lists_again_only_if_its_version_is_gone() {
    let refusal = |code| (code, status(code).to_string());
    let event = |code| (200, format!("{}\n", json!({"type": "ERROR", "object": status(code)})));
    let faults = [refusal(429), refusal(403), event(500), (200, String::new()), event(410)];
    let check = async |(code, text): (u16, String)| {
        let (is_gone, fault) = (text.contains("410"), (StatusCode::from_u16(code).unwrap(), text.clone()));
        let (cluster, asked) = cluster(move |uri, _| {
            let ready = json!({"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]});
            let pod = json!({"metadata": {"name": "a"}, "spec": {}, "status": ready});
            let list = Json(json!({"metadata": {"resourceVersion": "7"}, "items": [pod]}));
            if uri.contains("watch=true") { fault.clone().into_response() } else { list.into_response() }
        })
        .await;
        let selection = Selection::Pods { selector: "app=a".into(), ports: vec![1] };
        let began = std::time::Instant::now();
        let pool = watch_cluster(
            &cluster,
            PoolQuery { namespace: "n".into(), selection, with_policies: false, rollout_scope: None },
        );
        eventually("the watch has been tried four times", || asked.count("resourceVersion=7") >= 4).await;
        assert!(began.elapsed() >= Duration::from_millis(500 + 1000 + 2000), "{text}");
        assert_eq!(asked.count("/pods") - asked.count("watch=true"), if is_gone { 4 } else { 1 }, "{text}");
        assert_eq!(pool.borrow().as_ref().unwrap().endpoints.len(), 1);
    };
    join_all(faults.map(check)).await;
}

#[tokio::test]
async fn a_review_is_remembered_for_its_own_token_and_path_and_an_error_is_not() {
    let (cluster, asked) = cluster(|_, mut review| {
        let spec = review["spec"].clone();
        review["status"] = match spec["token"].as_str() {
            Some("unlucky") => return (StatusCode::INTERNAL_SERVER_ERROR, Json(status(500))).into_response(),
            Some(token) => json!({"authenticated": token != "forged", "user": {"username": token}}),
            None => json!({"allowed": spec["user"] == "reader" && spec["nonResourceAttributes"]["path"] == "/metrics"}),
        };
        Json(review).into_response()
    })
    .await;
    let verdicts =
        [("reader", "/metrics", 200), ("reader", "/", 403), ("other", "/metrics", 403), ("forged", "/", 401)];
    for (token, path, verdict) in verdicts {
        for _ in 0..3 {
            assert_eq!(cluster.review(token, path).await.unwrap(), verdict);
        }
    }
    assert_eq!([asked.count("tokenreviews"), asked.count("subjectaccessreviews")], [4, 3]);
    for _ in 0..2 {
        assert!(cluster.review("unlucky", "/metrics").await.is_err());
    }
    assert_eq!(asked.count("tokenreviews"), 6);
}
