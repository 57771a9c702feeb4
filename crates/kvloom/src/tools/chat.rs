//! `kvloom chat`: a terminal client for any OpenAI-compatible server.

use std::io::{IsTerminal, Write, stderr, stdin, stdout};
use std::time::Instant;

use anyhow::Context;
use kvloom_api::ApiType;
use kvloom_bench::Client;
use kvloom_net::BaseUrl;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::tools::client::{ClientFlags, DEFAULT_URL};

#[derive(clap::Args)]
pub(crate) struct Command {
    /// The server's address
    #[arg(long, default_value = DEFAULT_URL)]
    url: BaseUrl,
    #[command(flatten)]
    client: ClientFlags,
    /// Instructions that open the conversation
    #[arg(long, value_name = "TEXT")]
    system_prompt: Option<String>,
    /// Send this one message, print the reply and exit
    #[arg(long, short, value_name = "MESSAGE")]
    quick: Option<String>,
    /// The sampling temperature; 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.3)]
    temperature: f64,
    /// The most tokens in a reply [default: the server's]
    #[arg(long, value_name = "TOKENS")]
    max_tokens: Option<u32>,
}

impl Command {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let (client, model) = self.client.connect(&self.url).await?;
        let messages = self.system_prompt.iter().map(|text| json!({"role": "system", "content": text})).collect();
        let mut chat = Chat { command: &self, client, model, messages };
        match &self.quick {
            Some(message) => chat.turn(message).await,
            None => chat.converse().await,
        }
    }
}

struct Chat<'a> {
    command: &'a Command,
    client: Client,
    model: String,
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

    /// Prints the reply as it arrives, and any reasoning to standard error. A failed turn is left out of the history.
    async fn turn(&mut self, message: &str) -> anyhow::Result<()> {
        let mut messages = self.messages.clone();
        messages.push(json!({"role": "user", "content": message}));
        let Command { temperature, max_tokens, .. } = self.command;
        let body = json!({
            "model": self.model, "messages": messages, "temperature": temperature, "max_tokens": max_tokens,
            "stream": true, "stream_options": {"include_usage": true},
        });
        let began = Instant::now();
        let mut chunks = self.client.stream(ApiType::Chat.path(), &body).await?;
        let (mut reply, mut usage) = (String::new(), Value::Null);
        let (mut first_token, mut is_cut_off) = (None, false);
        while let Some(mut chunk) = chunks.next().await? {
            first_token = first_token.or(chunk.has_output.then(|| began.elapsed()));
            let choice = &chunk.json["choices"][0];
            let part = |name: &str| choice["delta"][name].as_str();
            let text = part("content").unwrap_or_default();
            print(stderr(), part("reasoning").or(part("reasoning_content")).unwrap_or_default())?;
            print(stdout(), text)?;
            reply += text;
            is_cut_off |= choice["finish_reason"] == "length";
            usage = chunk.json["usage"].take();
        }
        print(stdout(), "\n")?;
        if is_cut_off {
            eprintln!("[cut off at the limit on tokens]");
        }
        if stdout().is_terminal() && usage.is_object() {
            let cached = usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0);
            let (prompt, output, seconds) = (&usage["prompt_tokens"], &usage["completion_tokens"], began.elapsed());
            let times = format!("first token in {:.1?}, all {output} in {seconds:.1?}", first_token.unwrap_or(seconds));
            eprintln!("[{cached} of {prompt} prompt tokens cached; {times}]");
        }
        messages.push(json!({"role": "assistant", "content": reply}));
        self.messages = messages;
        Ok(())
    }
}

/// Leaves out control characters, with which a reply could drive the terminal.
fn print(mut output: impl Write, text: &str) -> std::io::Result<()> {
    let text = text.replace(|letter: char| letter.is_control() && !matches!(letter, '\n' | '\t'), "");
    output.write_all(text.as_bytes())?;
    output.flush()
}
