mod agents;
mod chat;
mod completions;
mod errors;
mod generate;
mod hang_ups;
mod messages;
mod responses;
mod sampling;
mod service;
mod spans;
mod structure;
mod tokens;
mod vllm_wire;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::Request;
use axum::response::Response;
use kvloom_api::ApiType;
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
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const GENERATE: &str = "/inference/v1/generate";

const QUESTION: &str = "What is the capital of France?";
const ANSWER: &str = "The capital of France is Paris.";
/// "The capital of France is"
const PROMPT_IDS: [u32; 5] = [504, 3575, 282, 4649, 314];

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
    /// It sends no pings, which would make its events depend on the machine's speed.
    fn new() -> Server {
        let options = WorkerOptions { ping_interval: Duration::from_secs(3600), ..WorkerOptions::new(MODEL) };
        Server::with(options, &Metrics::default(), 0)
    }

    fn with(options: WorkerOptions, metrics: &Metrics, index: usize) -> Server {
        Server::start(options, metrics, index, EngineConfig::default())
    }

    /// Its engine computes this many tokens in a step.
    fn stepping(options: WorkerOptions, tokens: usize) -> Server {
        let config = EngineConfig { max_num_batched_tokens: tokens, max_num_seqs: 1, ..EngineConfig::default() };
        Server::start(options, &Metrics::default(), 0, config)
    }

    fn start(options: WorkerOptions, metrics: &Metrics, index: usize, config: EngineConfig) -> Server {
        let config = EngineConfig { threads: 1, max_model_len: Some(CONTEXT), ..config };
        let engine = Engine::start(LOADED.0.clone(), &config).unwrap();
        Server {
            router: Worker::new(std::slice::from_ref(&engine), LOADED.1.clone(), options, metrics, index).router(),
            engine,
        }
    }

    async fn send(&self, request: Request<Body>) -> Response {
        self.router.clone().oneshot(request).await.unwrap()
    }

    async fn get(&self, path: &str) -> Response {
        self.send(Request::get(path).body(Body::empty()).unwrap()).await
    }

    /// Sends a short greedy request about the capital of France, with `fields` laid over it.
    async fn post(&self, path: &str, fields: Value) -> Response {
        let body = match ApiType::detect(path) {
            ApiType::Chat | ApiType::Messages => json!({"messages": [{"role": "user", "content": QUESTION}]}),
            ApiType::Completions => json!({"prompt": "The capital of France is"}),
            ApiType::Responses => json!({"input": QUESTION, "max_output_tokens": 4}),
            ApiType::Generate => json!({"token_ids": PROMPT_IDS, "sampling_params": greedy(json!({}))}),
        };
        self.send(Request::post(path).body(merge(greedy(body), fields).to_string().into()).unwrap()).await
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

    /// The data of a stream of named events, each of which has its name as its `type`.
    async fn events(&self, path: &str, fields: Value) -> Vec<Value> {
        let text = text_of(self.post(path, merge(fields, json!({"stream": true}))).await).await;
        let read = |event: &str| {
            let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
            let data: Value = serde_json::from_str(data).unwrap();
            assert_eq!(data["type"], name);
            data
        };
        text.split_terminator("\n\n").map(read).collect()
    }

    /// The value of the one series whose line starts with `prefix`.
    async fn metric(&self, prefix: &str) -> f64 {
        let page = text_of(self.get("/metrics").await).await;
        let lines: Vec<_> = page.lines().filter(|line| line.starts_with(prefix)).collect();
        assert_eq!(lines.len(), 1, "{prefix} in {page}");
        lines[0].rsplit(' ').next().unwrap().parse().unwrap()
    }
}

fn greedy(fields: Value) -> Value {
    merge(json!({"temperature": 0, "max_tokens": 4}), fields)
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

/// The types of `events`, with a run of one type counted once.
fn types(events: &[Value]) -> Vec<&str> {
    let mut types: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    types.dedup();
    types
}

async fn until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.expect("the condition comes true");
}
