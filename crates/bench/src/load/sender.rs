//! One streamed request, and when each of its tokens came.

use std::time::Duration;

use anyhow::{Context, ensure};
use kvloom_api::{ApiType, WORKER_HEADER};
use kvloom_route::Tokens;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::text;
use crate::workload::Passage;
use crate::{Chunk, Chunks, Client};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// With `spans`, documents are marked as those.
    Chat {
        spans: bool,
    },
    Completions,
}

#[derive(Clone)]
pub struct Sender {
    pub client: Client,
    pub model: String,
    pub api: Api,
    /// Asks for replies of full length, by vLLM's `ignore_eos`.
    pub ignore_eos: bool,
    /// For a whole reply.
    pub timeout: Duration,
}

#[derive(Default)]
pub(crate) struct Answer {
    /// Of each event that has tokens. A whole reply has at least one.
    pub times: Vec<Instant>,
    /// Where the server gives no usage, these are the workload's count and the number of events.
    pub prompt: Tokens,
    pub output: Tokens,
    pub cached: Option<Tokens>,
    pub worker: Option<String>,
}

impl Sender {
    /// The salt decides the text.
    pub(crate) async fn ask(
        &self,
        prompt: &[Passage],
        salt: u64,
        conversation: u64,
        output: u32,
    ) -> anyhow::Result<Answer> {
        let mut answer = Answer::default();
        self.ask_into(&mut answer, prompt, salt, conversation, output).await?;
        Ok(answer)
    }

    /// Fills `answer` as the reply comes, so that a caller who gives up knows how far it got.
    pub(super) async fn ask_into(
        &self,
        answer: &mut Answer,
        prompt: &[Passage],
        salt: u64,
        conversation: u64,
        output: u32,
    ) -> anyhow::Result<()> {
        let (api, field, value) = match self.api {
            Api::Chat { spans } => (ApiType::Chat, "messages", Value::from(text::messages(prompt, salt, spans))),
            Api::Completions => (ApiType::Completions, "prompt", text::plain(prompt, salt).into()),
        };
        let mut body = json!({
            "model": self.model, field: value, "max_tokens": output, "temperature": 0,
            "stream": true, "stream_options": {"include_usage": true},
        });
        if self.ignore_eos {
            body["ignore_eos"] = true.into();
        }
        answer.prompt = prompt.iter().map(|one| Tokens::from(one.tokens)).sum();
        let exchange =
            async move { answer.read(self.client.post_turn(api.path(), conversation ^ salt, &body).await?).await };
        timeout(self.timeout, exchange).await.ok().with_context(|| format!("no whole reply in {:?}", self.timeout))?
    }
}

impl Answer {
    async fn read(&mut self, response: reqwest::Response) -> anyhow::Result<()> {
        let worker = response.headers().get(WORKER_HEADER);
        self.worker = worker.map(|name| String::from_utf8_lossy(name.as_bytes()).into_owned());
        let (mut chunks, mut usage) = (Chunks::of(response), Value::Null);
        while let Some(Chunk { json: mut chunk, has_output }) = chunks.next().await? {
            self.times.extend(has_output.then(Instant::now));
            if chunk["usage"].is_object() {
                usage = chunk["usage"].take();
            }
        }
        ensure!(!self.times.is_empty(), "the reply has no tokens");
        self.prompt = usage["prompt_tokens"].as_u64().unwrap_or(self.prompt);
        self.output = usage["completion_tokens"].as_u64().unwrap_or(self.times.len() as u64);
        self.cached = usage["prompt_tokens_details"]["cached_tokens"].as_u64();
        Ok(())
    }
}
