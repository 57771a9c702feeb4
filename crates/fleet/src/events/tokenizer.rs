//! A request's token ids, from the request itself or from one worker, which alone knows its template and settings.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, Uri};
use kvloom_api::{ApiType, Tokenize};
use kvloom_net::Upstream;
use kvloom_route::{Scope, TokenPrompt, Tokens};
use lru::LruCache;
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::time::{Instant, timeout};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::restate;
use crate::models;

/// The longest that a request waits for its tokens.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long the requests of an API go without, once a worker has been too slow or unable to answer.
const REST: Duration = Duration::from_secs(2);
/// Room for two million ids.
const MAX_REPLY_BYTES: usize = 16 << 20;
/// What the remembered prompts may add up to, and what each counts for beside its ids.
const MEMORY_TOKENS: Tokens = 1 << 21;
const ENTRY_TOKENS: Tokens = 64;

/// A prompt of ids, a rendered request, or a reply of `/tokenize`.
#[derive(Deserialize)]
struct Ids {
    #[serde(alias = "prompt", alias = "input_ids", alias = "tokens")]
    token_ids: Vec<u32>,
    /// Images and spans, which ids do not describe.
    features: Option<IgnoredAny>,
    span_starts: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
struct Names {
    model: Option<String>,
    cache_salt: Option<String>,
    lora_path: Option<String>,
    extra_key: Option<String>,
}

enum Failure {
    NoSuchRoute,
    /// The worker finds fault with this request.
    Refused,
    Unavailable,
}

#[derive(Clone, Copy, Debug, Default)]
struct Experience {
    /// vLLM renders only with `--enable-scale-out`.
    cannot_render: bool,
    resting_until: Option<Instant>,
}

#[derive(Debug)]
struct State {
    /// Recent prompts by the hash of the body, since samples of one prompt and clients' retries repeat it.
    remembered: LruCache<u128, Arc<TokenPrompt>>,
    tokens: Tokens,
    apis: HashMap<ApiType, Experience>,
}

#[derive(Debug)]
pub struct Tokenizer(Mutex<State>);

impl Default for Tokenizer {
    fn default() -> Self {
        Self(Mutex::new(State { remembered: LruCache::unbounded(), tokens: 0, apis: HashMap::new() }))
    }
}

impl Tokenizer {
    /// `worker` must serve the request's model, and `models` is its `/v1/models`. Of `headers`, only the key is used.
    /// With `None`, the request is left to the approximate index.
    pub async fn tokens(
        &self,
        worker: &Upstream,
        models: &[Value],
        api: ApiType,
        headers: &HeaderMap,
        body: &Bytes,
    ) -> Option<Arc<TokenPrompt>> {
        let key = xxh3_128_with_seed(body, api as u64);
        if let Some(known) = self.0.lock().remembered.get(&key) {
            return Some(known.clone());
        }
        let Names { model, cache_salt, lora_path, extra_key } = serde_json::from_slice(body).unwrap_or_default();
        let is_sglang = models::is_sglang(models);
        // SGLang keeps such a request's blocks apart, and its events do not say so.
        if is_sglang && extra_key.is_some() {
            return None;
        }
        let ids = match api {
            ApiType::Completions | ApiType::Generate if let Ok(ids) = serde_json::from_slice(body) => ids,
            _ if is_sglang => {
                self.ask(Question { worker, headers, body: &restate::for_sglang(api, body)? }, api, true).await?
            }
            ApiType::Generate => return None,
            ApiType::Completions | ApiType::Chat | ApiType::Responses | ApiType::Messages => {
                self.ask(Question { worker, headers, body }, api, false).await?
            }
        };
        let Ids { token_ids, features: None, span_starts: None } = ids else { return None };
        // llama.cpp finds no tokens in a body that is not of its own shape.
        if token_ids.is_empty() {
            return None;
        }
        let adapter = models::adapter(models, model.as_deref(), lora_path.as_deref());
        let prompt = Arc::new(TokenPrompt::new(Scope::new(adapter, cache_salt.as_deref()), token_ids));
        self.0.lock().remember(key, prompt.clone());
        Some(prompt)
    }

    /// `is_restated` says that the question's body was written for `/tokenize`.
    async fn ask(&self, question: Question<'_>, api: ApiType, is_restated: bool) -> Option<Ids> {
        let experience = self.0.lock().apis.get(&api).copied().unwrap_or_default();
        if experience.resting_until.is_some_and(|until| Instant::now() < until) {
            return None;
        }
        let answer = async {
            if is_restated {
                return question.send(Tokenize::PATH).await;
            }
            let rendered = match api.render_path().filter(|_| !experience.cannot_render) {
                Some(path) => question.send(path).await,
                None => Err(Failure::NoSuchRoute),
            };
            match rendered {
                // It takes the bodies of these two, though SGLang's does not if they ask for a stream.
                Err(Failure::NoSuchRoute) if matches!(api, ApiType::Chat | ApiType::Completions) => {
                    let body = &restate::unstreamed(question.body).ok_or(Failure::Refused)?;
                    let ids = Question { body, ..question }.send(Tokenize::PATH).await?;
                    self.0.lock().apis.entry(api).or_default().cannot_render = true;
                    Ok(ids)
                }
                rendered => rendered,
            }
        };
        match timeout(PATIENCE, answer).await.unwrap_or(Err(Failure::Unavailable)) {
            Ok(ids) => return Some(ids),
            Err(Failure::Refused) => {}
            Err(Failure::NoSuchRoute | Failure::Unavailable) => {
                let rest = Experience { cannot_render: false, resting_until: Some(Instant::now() + REST) };
                if self.0.lock().apis.insert(api, rest).is_none_or(|earlier| earlier.resting_until.is_none()) {
                    let (worker, path) = (question.worker.name(), api.path());
                    tracing::warn!("{worker} gave no tokens for {path}; the approximate index stands in when so");
                }
            }
        }
        None
    }
}

impl State {
    fn remember(&mut self, key: u128, prompt: Arc<TokenPrompt>) {
        let weight = |prompt: &TokenPrompt| prompt.tokens() + ENTRY_TOKENS;
        self.tokens += weight(&prompt);
        self.tokens -= self.remembered.put(key, prompt).map_or(0, |replaced| weight(&replaced));
        while self.tokens > MEMORY_TOKENS
            && let Some((_, oldest)) = self.remembered.pop_lru()
        {
            self.tokens -= weight(&oldest);
        }
    }
}

#[derive(Clone, Copy)]
struct Question<'a> {
    worker: &'a Upstream,
    headers: &'a HeaderMap,
    body: &'a Bytes,
}

impl Question<'_> {
    async fn send(&self, path: &'static str) -> Result<Ids, Failure> {
        let mut request = Request::new(self.body.clone());
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, Uri::from_static(path));
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        request.headers_mut().extend(self.headers.get(AUTHORIZATION).map(|key| (AUTHORIZATION, key.clone())));
        let (head, body) = self.worker.send(request).await.map_err(|_| Failure::Unavailable)?.into_parts();
        let reply = axum::body::to_bytes(body, MAX_REPLY_BYTES).await.map_err(|_| Failure::Refused)?;
        match head.status {
            // vLLM forbids the routes that it has not been told to serve.
            StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED | StatusCode::FORBIDDEN => Err(Failure::NoSuchRoute),
            status if status.is_server_error() => Err(Failure::Unavailable),
            // Completions are rendered as a list. A batch has no one prefix.
            _ if reply.starts_with(b"[") => {
                serde_json::from_slice(&reply).map(|[ids]: [Ids; 1]| ids).or(Err(Failure::Refused))
            }
            _ => serde_json::from_slice(&reply).or(Err(Failure::Refused)),
        }
    }
}
