mod chat;
mod completions;
mod errors;
mod hang_ups;
mod sampling;
mod service;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::Request;
use axum::response::Response;
use kvloom_engine::{Engine, EngineConfig};
use kvloom_kernels::Isa;
use kvloom_model::{CpuModel, ModelConfig};
use kvloom_prompt::{ModelFiles, PromptFormat};
use kvloom_worker::{Metrics, Worker, WorkerOptions};
use serde_json::{Value, json};
use tower::ServiceExt;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const CONTEXT: usize = 512;
const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

static LOADED: LazyLock<(Arc<CpuModel>, Arc<PromptFormat>)> = LazyLock::new(|| {
    let files = ModelFiles::fetch(MODEL).unwrap();
    let model = CpuModel::load(ModelConfig::read(&files.config).unwrap(), &files.weights, Isa::best(), 1).unwrap();
    (Arc::new(model), Arc::new(PromptFormat::load(&files).unwrap()))
});

/// For tests that count nothing, and so can share an engine.
static SHARED: LazyLock<Server> = LazyLock::new(Server::new);

struct Server {
    router: Router,
    engine: Engine,
}

impl Server {
    fn new() -> Server {
        Server::with(WorkerOptions::new(MODEL), &Metrics::default(), 0)
    }

    fn with(options: WorkerOptions, metrics: &Metrics, index: usize) -> Server {
        let config = EngineConfig { threads: 1, max_model_len: Some(CONTEXT), ..EngineConfig::default() };
        let engine = Engine::start(LOADED.0.clone(), &config).unwrap();
        Server { router: Worker::new(engine.clone(), LOADED.1.clone(), options, metrics, index).router(), engine }
    }

    async fn send(&self, request: Request<Body>) -> Response {
        self.router.clone().oneshot(request).await.unwrap()
    }

    async fn get(&self, path: &str) -> Response {
        self.send(Request::get(path).body(Body::empty()).unwrap()).await
    }

    /// Sends a short greedy request about the capital of France, with `fields` laid over it.
    async fn post(&self, path: &str, fields: Value) -> Response {
        let mut body = match path {
            CHAT => json!({"messages": [{"role": "user", "content": "What is the capital of France?"}]}),
            _ => json!({"prompt": "The capital of France is"}),
        };
        body = merge(merge(body, json!({"temperature": 0, "max_tokens": 4})), fields);
        self.send(Request::post(path).body(body.to_string().into()).unwrap()).await
    }

    async fn reply(&self, path: &str, fields: Value) -> Value {
        let response = self.post(path, fields).await;
        let (status, reply) = (response.status(), json_of(response).await);
        assert_eq!(status, 200, "{reply}");
        reply
    }

    async fn choice(&self, path: &str, fields: Value) -> Value {
        self.reply(path, fields).await["choices"][0].take()
    }

    /// The events of a stream, before its `[DONE]`.
    async fn chunks(&self, path: &str, fields: Value) -> Vec<Value> {
        let response = self.post(path, merge(fields, json!({"stream": true}))).await;
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        let text = text_of(response).await;
        let events = text.strip_suffix("data: [DONE]\n\n").expect("the stream is closed").split_terminator("\n\n");
        events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }

    /// The value of the one series whose line starts with `prefix`.
    async fn metric(&self, prefix: &str) -> f64 {
        let page = text_of(self.get("/metrics").await).await;
        let lines: Vec<_> = page.lines().filter(|line| line.starts_with(prefix)).collect();
        assert_eq!(lines.len(), 1, "{prefix} in {page}");
        lines[0].rsplit(' ').next().unwrap().parse().unwrap()
    }
}

fn merge(mut base: Value, fields: Value) -> Value {
    base.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    base
}

async fn text_of(response: Response) -> String {
    String::from_utf8(to_bytes(response.into_body(), usize::MAX).await.unwrap().into()).unwrap()
}

async fn json_of(response: Response) -> Value {
    assert_eq!(response.headers()["content-type"], "application/json");
    serde_json::from_str(&text_of(response).await).unwrap()
}

/// Joins the strings at `pointer` within the chunks of one choice.
fn joined(chunks: &[Value], index: usize, pointer: &str) -> String {
    let choices = chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|choice| choice["index"] == index);
    choices.filter_map(|choice| choice.pointer(pointer)?.as_str()).collect()
}

async fn until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.expect("the condition comes true");
}
