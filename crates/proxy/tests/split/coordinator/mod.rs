//! The coordinator, with one recording worker as its gateway and another as its render service.

mod config;
mod legs;
mod media;
mod pipeline;

use std::net::SocketAddr;

use kvloom_api::ApiType;
use kvloom_proxy::coordinator::Coordinator;
use kvloom_proxy::coordinator::config::Config;
use serde_json::{Value, json};

use crate::rig::{Reply, merged, post};
use crate::worker::{Leg, Worker, free_port, host};

struct Rig {
    proxy: SocketAddr,
    metrics: SocketAddr,
    gateway: Worker,
    render: Worker,
}

impl Rig {
    /// `steps` has each one's type, or its type and its parameters.
    async fn new(pipeline: Value, steps: Value) -> Self {
        let (gateway, render) = (Worker::start().await, Worker::start().await);
        let step = |step: &Value| {
            let (kind, params) = if step.is_string() { (step, json!({})) } else { (&step[0], step[1].clone()) };
            let address = json!({"address": format!("http://{}", render.address), "timeout": 0});
            json!({"type": kind, "params": if kind == "render" { merged(params, address) } else { params }})
        };
        let steps: Vec<_> = steps.as_array().unwrap().iter().map(step).collect();
        let file = json!({
            "server": {"max_request_body_size": 2, "max_total_body_size": 4, "write_timeout": 0, "read_timeout": 0},
            "gateway": {"address": format!("http://{}", gateway.address), "timeout": 0},
            "pipeline": merged(pipeline, json!({"steps": steps})),
        });
        let (config, ignored) = Config::parse(&file.to_string(), |_| None).unwrap();
        assert_eq!(ignored, [""; 0]);
        let coordinator = Coordinator::new(config).unwrap();
        let metrics = host(free_port().await, None, coordinator.metrics_app());
        Self { proxy: host(free_port().await, None, coordinator.into_app()), metrics, gateway, render }
    }

    fn send(&self, api: ApiType, body: impl ToString) -> Reply {
        post(self.proxy, api.path(), &[("x-request-id", "id-1")], body)
    }

    /// The next leg, which must be of this stage and API.
    async fn leg(&mut self, stage: &str, api: ApiType) -> Leg {
        let leg = self.gateway.next().await;
        assert_eq!((leg.header("epp-profile"), leg.head.uri.path()), (vec![stage.into()], api.path()));
        assert_eq!(leg.header("x-llm-d-epp-profile"), [stage]);
        leg
    }

    /// Sends what must be refused at once, and returns the cause.
    async fn refusal(&self, api: ApiType, body: Value) -> String {
        let reply = self.send(api, body).head().await;
        let cause = reply.headers()["x-kvloom-cause"].to_str().unwrap().to_owned();
        let (status, text) = (reply.status(), crate::rig::rest(reply).await.unwrap());
        assert_eq!((status.as_u16(), text.as_str()), (400, "bad request (request_id: id-1)\n"));
        assert!(self.gateway.is_uncalled());
        cause
    }
}
