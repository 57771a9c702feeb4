//! A client of any OpenAI-compatible server.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use kvloom_api::has_output;
use reqwest::{RequestBuilder, Response, StatusCode};
use serde_json::Value;
use sse_stream::{Sse, SseStream};

const PAGE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: String,
    api_key: Option<String>,
}

impl Client {
    /// `url` has no final slash and no `/v1`.
    pub fn new(url: String, api_key: Option<String>) -> anyhow::Result<Self> {
        Ok(Self { http: reqwest::Client::builder().build()?, url, api_key })
    }

    pub async fn first_model(&self) -> anyhow::Result<String> {
        let list: Value = serde_json::from_str(&self.page("/v1/models").await?).unwrap_or_default();
        Ok(list["data"][0]["id"].as_str().context("the server lists no model")?.to_owned())
    }

    pub(crate) async fn page(&self, path: &str) -> anyhow::Result<String> {
        Ok(self.send(self.http.get(format!("{}{path}", self.url)).timeout(PAGE_TIMEOUT)).await?.text().await?)
    }

    /// Any status but a success is an error that quotes the server.
    pub async fn post(&self, path: &str, body: &Value) -> anyhow::Result<Response> {
        self.send(self.http.post(format!("{}{path}", self.url)).json(body)).await
    }

    pub(crate) async fn post_turn(&self, path: &str, conversation: u64, body: &Value) -> anyhow::Result<Response> {
        let request = self.http.post(format!("{}{path}", self.url)).header("x-conversation-id", conversation);
        self.send(request.json(body)).await
    }

    /// For a body that asks for a stream.
    pub async fn stream(&self, path: &str, body: &Value) -> anyhow::Result<Chunks> {
        Ok(Chunks::of(self.post(path, body).await?))
    }

    async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let request = self.api_key.iter().fold(request, RequestBuilder::bearer_auth);
        let response = request.send().await.map_err(|error| {
            anyhow!("cannot reach {} ({}); `kvloom serve` starts a server", self.url, anyhow!(error).root_cause())
        })?;
        let status = response.status();
        if !status.is_success() {
            let body = response.json::<Value>().await.unwrap_or_default();
            bail!(Refusal {
                status,
                reason: body["error"]["message"].as_str().unwrap_or("no reason given").to_owned()
            });
        }
        Ok(response)
    }
}

/// A reply whose status is no success.
#[derive(Debug, thiserror::Error)]
#[error("the server answered {status}: {reason}")]
pub(crate) struct Refusal {
    status: StatusCode,
    reason: String,
}

impl Refusal {
    /// Whether the same request may be served later.
    pub(crate) fn is_busy(&self) -> bool {
        matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
    }
}

/// One event of a streamed reply.
pub struct Chunk {
    pub json: Value,
    /// Whether it shows a token or the end of a choice, and not only the role, the usage or a ping.
    pub has_output: bool,
}

/// The events of a streamed reply.
pub struct Chunks(BoxStream<'static, Result<Sse, sse_stream::Error>>);

impl Chunks {
    pub(crate) fn of(response: Response) -> Self {
        Self(SseStream::from_bytes_stream(response.bytes_stream()).boxed())
    }

    /// `None` at `[DONE]`. An end without it, or an error event, is an error.
    pub async fn next(&mut self) -> anyhow::Result<Option<Chunk>> {
        loop {
            let event = self.0.try_next().await.ok().flatten().context("the reply was cut off")?;
            let Some(data) = event.data.filter(|data| !data.is_empty()) else { continue };
            if data == "[DONE]" {
                return Ok(None);
            }
            let json: Value = serde_json::from_str(&data).context("the reply is not JSON")?;
            if let Some(reason) = json["error"]["message"].as_str() {
                bail!("the reply failed: {reason}");
            }
            return Ok(Some(Chunk { json, has_output: has_output(data.as_bytes()) }));
        }
    }
}
