//! `POST /reset_prefix_cache`: empties the workers' caches, and the router's index of them.

use std::time::Duration;

use axum::Json;
use axum::body::to_bytes;
use axum::extract::State;
use bytes::Bytes;
use futures_util::future::join_all;
use http::{Method, Request, StatusCode, Uri};
use kvloom_fleet::Member;
use serde_json::{Value, json};

use crate::Gateway;

/// SGLang's name for the route.
const SGLANG_PATH: &str = "/flush_cache";
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REPLY_BYTES: usize = 16 << 10;

/// Asks each worker once, whatever its ranks. The status is 502 unless all of them have emptied their caches.
pub(super) async fn reset(State(gateway): State<Gateway>, uri: Uri) -> (StatusCode, Json<Value>) {
    let members: Vec<_> = gateway.fleet.members().into_iter().map(|(member, _)| member).collect();
    let workers = members.iter().filter(|member| member.upstream.rank().is_none_or(|rank| rank == 0));
    let resets = workers.map(async |worker| {
        let outcome = tokio::time::timeout(TIMEOUT, gateway.reset_worker(worker, &uri)).await;
        let (name, outcome) = (worker.upstream.worker(), outcome.unwrap_or_else(|_| Err("it timed out".to_owned())));
        for rank in members.iter().filter(|rank| outcome.is_ok() && rank.upstream.worker() == name) {
            gateway.fleet.update(|scheduler, _| scheduler.clear_cache(rank.id));
        }
        json!({"url": name, "success": outcome.is_ok(), "error": outcome.err()})
    });
    let workers = join_all(resets).await;
    let success = workers.iter().all(|worker| worker["success"] == true);
    let status = if success { StatusCode::OK } else { StatusCode::BAD_GATEWAY };
    (status, Json(json!({"success": success, "workers": workers})))
}

impl Gateway {
    async fn reset_worker(&self, worker: &Member, uri: &Uri) -> Result<(), String> {
        for uri in [uri.clone(), Uri::from_static(SGLANG_PATH)] {
            let mut request = Request::new(Bytes::new());
            (*request.method_mut(), *request.uri_mut()) = (Method::POST, uri);
            self.fleet.config.authorize(request.headers_mut());
            let (head, body) = worker.upstream.send(request).await.map_err(|error| error.to_string())?.into_parts();
            let body = to_bytes(body, MAX_REPLY_BYTES).await.unwrap_or_default();
            let is_busy = serde_json::from_slice::<Value>(&body).is_ok_and(|reply| reply["success"] == false);
            match head.status {
                StatusCode::NOT_FOUND => {}
                status if !status.is_success() => return Err(format!("it answered {status}")),
                _ if is_busy => return Err("running requests or transfers still hold part of its cache".to_owned()),
                _ => return Ok(()),
            }
        }
        Err("it has no such route; vLLM needs VLLM_SERVER_DEV_MODE=1 for it".to_owned())
    }
}
