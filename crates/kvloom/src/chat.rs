//! `kvloom chat`: a terminal client for any OpenAI-compatible server.

use std::io::{IsTerminal, Write, stdin, stdout};
use std::time::Instant;

use anyhow::{Context, bail};
use futures_util::TryStreamExt;
use kvloom_api::ApiType;
use kvloom_gateway::BaseUrl;
use reqwest::{Client, RequestBuilder, Response};
use serde_json::{Value, json};
use sse_stream::SseStream;
use tokio::io::{AsyncBufReadExt, BufReader};

#[derive(clap::Args)]
pub(crate) struct Command {
    /// The server
    #[arg(long, default_value = "http://127.0.0.1:8000")]
    url: BaseUrl,
    /// The model to ask [default: the first that the server lists]
    #[arg(long, visible_alias = "model-name")]
    model: Option<String>,
    #[arg(long, value_name = "KEY", env = "OPENAI_API_KEY", hide_env_values = true)]
    /// Sent as a bearer token
    api_key: Option<String>,
    /// Instructions that open the conversation
    #[arg(long, value_name = "TEXT")]
    system_prompt: Option<String>,
    /// Send this one message, print the reply and exit
    #[arg(long, short, value_name = "MESSAGE")]
    quick: Option<String>,
    /// 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.3)]
    temperature: f64,
    /// The most tokens in a reply [default: the server's]
    #[arg(long, value_name = "TOKENS")]
    max_tokens: Option<u32>,
}

impl Command {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let client = Client::builder().build()?;
        let model = match &self.model {
            Some(model) => model.as_str().into(),
            None => {
                let list = self.send(client.get(format!("{}/v1/models", self.url))).await?.json::<Value>().await?;
                list.pointer("/data/0/id").context("the server lists no model")?.clone()
            }
        };
        let messages = self.system_prompt.iter().map(|text| json!({"role": "system", "content": text})).collect();
        let mut chat = Chat { command: &self, client, model, messages };
        match &self.quick {
            Some(message) => chat.turn(message).await,
            None => chat.converse().await,
        }
    }

    async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let request = self.api_key.iter().fold(request, RequestBuilder::bearer_auth);
        let response = request.send().await.map_err(|error| {
            let cause = anyhow::Error::from(error).root_cause().to_string();
            anyhow::anyhow!("cannot reach {} ({cause}); `kvloom serve` starts a server", self.url)
        })?;
        let status = response.status();
        if !status.is_success() {
            let body = response.json::<Value>().await.unwrap_or_default();
            bail!("the server answered {status}: {}", body["error"]["message"].as_str().unwrap_or("no reason given"));
        }
        Ok(response)
    }
}

struct Chat<'a> {
    command: &'a Command,
    client: Client,
    model: Value,
    messages: Vec<Value>,
}

impl Chat<'_> {
    /// Takes a message from each line of input, until it ends.
    async fn converse(&mut self) -> anyhow::Result<()> {
        let interactive = stdin().is_terminal();
        let mut lines = BufReader::new(tokio::io::stdin()).lines();
        loop {
            if interactive {
                eprint!("> ");
            }
            let Some(line) = lines.next_line().await.context("cannot read the input")? else { return Ok(()) };
            let message = line.trim_start_matches('\u{feff}').trim();
            if !message.is_empty() {
                match self.turn(message).await {
                    Err(error) if interactive => eprintln!("error: {error:#}"),
                    outcome => outcome?,
                }
            }
        }
    }

    /// Prints the reply as it arrives. A turn that fails leaves the conversation as it was.
    async fn turn(&mut self, message: &str) -> anyhow::Result<()> {
        let mut messages = self.messages.clone();
        messages.push(json!({"role": "user", "content": message}));
        let Command { url, temperature, max_tokens, .. } = self.command;
        let body = json!({
            "model": self.model, "messages": messages, "temperature": temperature, "max_tokens": max_tokens,
            "stream": true, "stream_options": {"include_usage": true},
        });
        let began = Instant::now();
        let response =
            self.command.send(self.client.post(format!("{url}{}", ApiType::Chat.path())).json(&body)).await?;
        let mut events = SseStream::from_bytes_stream(response.bytes_stream());
        let (mut reply, mut usage) = (String::new(), Value::Null);
        loop {
            let event = events.try_next().await.ok().flatten().context("the reply was cut off")?;
            let Some(data) = event.data else { continue };
            if data == "[DONE]" {
                break;
            }
            let mut chunk: Value = serde_json::from_str(&data).context("the reply is not JSON")?;
            if let Some(reason) = chunk["error"]["message"].as_str() {
                bail!("the reply failed: {reason}");
            }
            let text = chunk["choices"][0]["delta"]["content"].as_str().unwrap_or_default();
            print(text)?;
            reply += text;
            usage = chunk["usage"].take();
        }
        print("\n")?;
        if stdout().is_terminal() && usage.is_object() {
            let cached = usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0);
            let (prompt, output, seconds) = (&usage["prompt_tokens"], &usage["completion_tokens"], began.elapsed());
            eprintln!("[{cached} of {prompt} prompt tokens cached; {output} tokens in {seconds:.1?}]");
        }
        messages.push(json!({"role": "assistant", "content": reply}));
        self.messages = messages;
        Ok(())
    }
}

/// Leaves out control characters, with which a reply could drive the terminal.
fn print(text: &str) -> std::io::Result<()> {
    let text = text.replace(|letter: char| letter.is_control() && !matches!(letter, '\n' | '\t'), "");
    stdout().write_all(text.as_bytes())?;
    stdout().flush()
}
