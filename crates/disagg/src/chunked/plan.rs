//! What each chunk of a chunked decode asks for, and how the chunks add up. No I/O.

use std::num::NonZeroU64;

use kvloom_api::{ApiType, JsonObject};
use serde_json::{Value, json};

use crate::call::TRANSFER_PARAMS;
use crate::{Call, asks_for, can_start_anywhere, continued_chat};

/// The fields that limit a reply's length, in the order in which workers heed them.
const LIMITS: [&str; 2] = ["max_completion_tokens", "max_tokens"];

/// The fields that each chunk's request would start afresh, or report for that chunk alone, between spaces.
const PER_REQUEST: &str = "tools functions logprobs return_token_ids stop bad_words min_tokens ignore_eos reasoning_effort thinking_token_budget";

/// Whether chunks would add up to the answer that the request gets whole.
fn is_faithful(body: &JsonObject) -> bool {
    can_start_anywhere(body)
        && !PER_REQUEST.split(' ').any(|name| asks_for(body, name))
        && body.get::<f64>("prompt_logprobs").is_none()
        && (body.get::<f64>("seed").is_none() || body.get("temperature") == Some(0.0))
}

/// One reply of the worker.
pub(super) struct Chunk {
    reply: JsonObject,
    choice: JsonObject,
    message: JsonObject,
    text: String,
}

impl Chunk {
    pub(super) fn read(reply: JsonObject) -> Option<Self> {
        let choice = reply.get::<Vec<JsonObject>>("choices")?.into_iter().next()?;
        let message = choice.object("message")?;
        Some(Self { text: message.get("content").unwrap_or_default(), reply, choice, message })
    }

    /// Reasoning that was cut short cannot be handed back as the start of a message.
    pub(super) fn can_be_continued(&self) -> bool {
        let has = |name| self.message.get::<String>(name).is_some_and(|text| !text.is_empty());
        !(self.was_cut() && (has("reasoning") || has("reasoning_content")))
    }

    fn was_cut(&self) -> bool {
        self.choice.get::<String>("finish_reason").is_none_or(|reason| reason == "length")
    }
}

pub(super) struct ChunkedDecode {
    call: Call,
    chunk_size: u64,
    budget: Option<u64>,
    /// The first chunk's reply, which has the answer's id and the prompt's usage.
    first_reply: Option<JsonObject>,
    text: String,
    tokens: u64,
    is_last: bool,
}

impl ChunkedDecode {
    /// `None` if the request is better sent whole.
    pub(super) fn new(call: &Call, chunk_size: NonZeroU64) -> Option<Self> {
        let budget = match LIMITS.iter().find(|name| call.body.get::<()>(name).is_none() && call.body.contains(name)) {
            // A limit that is not a count is for the worker to judge.
            Some(name) => Some(call.body.get(name).filter(|&budget| budget > chunk_size.get())?),
            None => None,
        };
        call.body
            .get::<Vec<JsonObject>>("messages")
            .filter(|_| call.api == ApiType::Chat && is_faithful(&call.body))?;
        Some(Self {
            call: call.clone(),
            chunk_size: chunk_size.get(),
            budget,
            first_reply: None,
            text: String::new(),
            tokens: 0,
            is_last: false,
        })
    }

    pub(super) fn next_call(&self) -> Call {
        let limit = self.budget.map_or(self.chunk_size, |budget| self.chunk_size.min(budget - self.tokens));
        LIMITS.iter().fold(self.continuation(), |call, name| call.with_field(name, limit))
    }

    /// Asks for all the rest, if the client set no limit.
    pub(super) fn last_call(&mut self) -> Option<Call> {
        self.is_last = self.budget.is_none();
        self.is_last.then(|| self.continuation())
    }

    /// Counts `chunk` in. Unless it is the last, it loses its finish reason.
    pub(super) fn add(&mut self, chunk: &mut Chunk) {
        let tokens = chunk.reply.object("usage").and_then(|usage| usage.get("completion_tokens"));
        self.tokens = self.tokens.saturating_add(tokens.unwrap_or(self.chunk_size));
        let is_spent = self.budget.is_some_and(|budget| self.tokens >= budget);
        // The chunk may end inside a character, which the next one then writes whole.
        let whole_characters = chunk.text.trim_end_matches(char::REPLACEMENT_CHARACTER).len();
        self.is_last |= is_spent || !chunk.was_cut() || whole_characters == 0 || tokens == Some(0);
        if !self.is_last {
            chunk.text.truncate(whole_characters);
            chunk.message.set("content", &chunk.text);
            chunk.choice.set("finish_reason", ());
        }
        self.text.push_str(&chunk.text);
        self.first_reply.get_or_insert_with(|| chunk.reply.clone());
    }

    pub(super) fn is_done(&self) -> bool {
        self.is_last
    }

    pub(super) fn whole_reply(&self, last: Chunk) -> JsonObject {
        let Chunk { mut reply, mut choice, .. } = last;
        choice.edit("message", |message| message.set("content", &self.text));
        reply.set("choices", [choice]);
        reply.set("usage", self.usage());
        reply
    }

    pub(super) fn event(&self, chunk: &Chunk) -> JsonObject {
        let mut choice = chunk.choice.clone();
        choice.remove("message");
        choice.set("delta", &chunk.message);
        choice.edit("delta", |delta| delta.set("role", "assistant"));
        self.event_with(&[choice])
    }

    pub(super) fn usage_event(&self) -> Option<JsonObject> {
        let wanted = self.call.body.object("stream_options").and_then(|options| options.get("include_usage"));
        let mut event = self.event_with(&[]);
        event.set("usage", self.usage());
        (wanted != Some(false)).then_some(event)
    }

    fn continuation(&self) -> Call {
        let mut call = self.call.clone().with_field("stream", false);
        call.body.remove("stream_options");
        if self.first_reply.is_none() {
            return call;
        }
        call.body.remove(TRANSFER_PARAMS);
        Call { body: continued_chat(call.body, &self.text).expect("`new` has read the messages"), ..call }
    }

    fn event_with(&self, choices: &[JsonObject]) -> JsonObject {
        let mut event = JsonObject::of(json!({"object": "chat.completion.chunk"}));
        for name in ["id", "created", "model", "system_fingerprint"] {
            if let Some(value) = self.first_reply.as_ref().and_then(|reply| reply.get::<Value>(name)) {
                event.set(name, value);
            }
        }
        event.set("choices", choices);
        event
    }

    fn usage(&self) -> JsonObject {
        let mut usage = self.first_reply.as_ref().and_then(|reply| reply.object("usage")).unwrap_or_default();
        let prompt_tokens: u64 = usage.get("prompt_tokens").unwrap_or(0);
        usage.set("completion_tokens", self.tokens);
        usage.set("total_tokens", prompt_tokens.saturating_add(self.tokens));
        usage
    }
}
