//! `/v1/chat/completions`.

mod calls;
mod messages;

pub(crate) use messages::conversation;
use serde::Serialize;
use serde_json::{Map, Value, json};

use self::calls::Calls;
use crate::json::Object;
use crate::reply::logprobs::{ChatLogprobs, PromptLogprobs};
use crate::reply::{Extras, Kind, joined};
use crate::{ApiError, Conversation, Finish, Generated, Header, MaxTokens, Options, Output, Prompt, Reply, Request};
use crate::{StreamEvent, Usage, limits};

pub(crate) const ID_PREFIX: &str = "chatcmpl-";

const WHOLE: Kind = Kind { id_prefix: ID_PREFIX, object: "chat.completion" };
const CHUNK: Kind = Kind { object: "chat.completion.chunk", ..WHOLE };

pub(crate) fn parse(body: &Object) -> Result<(Request, Box<dyn Reply>), ApiError> {
    let (conversation, catalog) = conversation(body)?;
    let max_tokens = match MaxTokens::read(body, "max_completion_tokens", 1)? {
        None => MaxTokens::read(body, "max_tokens", 1)?,
        newer => newer,
    };
    let options = Options::read(body, max_tokens, logprobs(body)?)?;
    let role = reply_role(&conversation);
    let tools = catalog.choose(body)?;
    let reply = ChatReply {
        calls: Calls::new(catalog.into_spellings()),
        extras: Extras::read(body, options.prompt_logprobs)?,
        logprobs: options.logprobs.is_some(),
        echo: if body.flag("echo", false)? { echoed(&conversation, role) } else { "" }.to_owned(),
        role: role.to_owned(),
    };
    let request = Request::read(body, "messages", vec![Prompt::Chat(conversation)], options)?;
    Ok((Request { tools, ..request }, Box::new(reply)))
}

fn logprobs(body: &Object) -> Result<Option<usize>, ApiError> {
    let count = body.count("top_logprobs", 0..=limits::TOP_LOGPROBS)?.unwrap_or(0);
    match body.flag("logprobs", false)? {
        true => Ok(Some(count)),
        false if count == 0 => Ok(None),
        false => Err(ApiError::bad_value("top_logprobs", "`top_logprobs` needs `logprobs` to be true.")),
    }
}

fn last_message<'a>(conversation: &'a Conversation, key: &str) -> &'a str {
    conversation.messages.last().and_then(|message| message.get(key)?.as_str()).unwrap_or_default()
}

fn reply_role(conversation: &Conversation) -> &str {
    if conversation.add_generation_prompt { "assistant" } else { last_message(conversation, "role") }
}

/// Chat's `echo` repeats only a last message that the reply carries on.
fn echoed<'a>(conversation: &'a Conversation, role: &str) -> &'a str {
    if last_message(conversation, "role") == role { last_message(conversation, "content") } else { "" }
}

struct ChatReply {
    calls: Calls,
    extras: Extras,
    logprobs: bool,
    role: String,
    echo: String,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    content: Content,
    logprobs: Option<ChatLogprobs<'a>>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<Value>,
    token_ids: Option<&'a [u32]>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content {
    Message(Value),
    Delta(Value),
}

#[derive(Serialize)]
struct WholeFields<'a> {
    prompt_logprobs: Option<PromptLogprobs<'a>>,
    prompt_token_ids: Option<&'a [u32]>,
    kv_transfer_params: &'a Option<Map<String, Value>>,
}

impl ChatReply {
    fn choice<'a>(&self, output: &'a Output, content: Content) -> Choice<'a> {
        Choice {
            index: output.index,
            content,
            logprobs: self.logprobs.then(|| ChatLogprobs::new(&output.logprobs, self.extras.token_style)),
            finish_reason: output.finish.as_ref().map(Finish::reason),
            stop_reason: output.finish.as_ref().map(Finish::stop_reason),
            token_ids: self.extras.token_ids.of_output(output),
        }
    }

    /// The chunk that announces a choice's role, before any of its tokens.
    fn opening(&self, header: &Header, output: &Output) -> String {
        let delta = json!({"role": self.role, "content": self.echo});
        let choice = json!({"index": output.index, "delta": delta, "logprobs": null, "finish_reason": null});
        let usage = self.extras.chunk_usage(Usage { completion_tokens: 0, ..output.usage });
        CHUNK.write(header, &[choice], usage, json!({"prompt_token_ids": self.extras.token_ids.of_prompt(output)}))
    }
}

/// The reasoning, under vLLM's name and its older one, and the calls.
fn beside_text(output: &Output, calls: Vec<Value>) -> Value {
    let mut fields = json!({});
    if !output.reasoning.is_empty() {
        fields = json!({"reasoning": output.reasoning, "reasoning_content": output.reasoning});
    }
    if !calls.is_empty() {
        fields["tool_calls"] = calls.into();
    }
    fields
}

impl Reply for ChatReply {
    fn whole(&self, header: &Header, generated: &Generated) -> String {
        let message = |output: &Output| {
            let content = Some(self.echo.clone() + &output.text).filter(|_| output.has_message());
            Content::Message(joined(
                json!({"role": self.role, "content": content, "refusal": null}),
                beside_text(output, self.calls.whole(header, output)),
            ))
        };
        let choices: Vec<_> = generated.choices.iter().map(|output| self.choice(output, message(output))).collect();
        let rest = WholeFields {
            prompt_logprobs: self.extras.prompt_logprobs(&generated.choices[0]),
            prompt_token_ids: self.extras.token_ids.of_prompt(&generated.choices[0]),
            kv_transfer_params: &generated.kv_transfer_params,
        };
        WHOLE.write(header, &choices, Some(generated.usage), rest)
    }

    fn chunks(&mut self, header: &Header, output: Output) -> Vec<StreamEvent> {
        let opening = output.prompt.is_some().then(|| self.opening(header, &output));
        let calls = self.calls.deltas(header, &output);
        let is_textless = output.text.is_empty() && (output.finish.is_some() || !calls.is_empty());
        let delta = if is_textless { json!({}) } else { json!({"content": output.text}) };
        let choice = self.choice(&output, Content::Delta(joined(delta, beside_text(&output, calls))));
        let chunk = CHUNK.write(header, &[choice], self.extras.chunk_usage(output.usage), ());
        opening.into_iter().chain([chunk]).map(StreamEvent::plain).collect()
    }

    fn close(&mut self, header: &Header, outcome: Result<Usage, ApiError>) -> Vec<StreamEvent> {
        self.extras.close(outcome, |usage| CHUNK.write::<()>(header, &[], Some(usage), ()))
    }
}
