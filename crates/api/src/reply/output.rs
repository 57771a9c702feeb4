//! What a generation produced, in no API's shape.

use std::sync::Arc;

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

/// All that a reply that is not streamed holds.
#[derive(Debug)]
pub struct Generated {
    /// Never empty. Each is whole, and they are in index order.
    pub choices: Vec<Output>,
    pub usage: Usage,
    /// What a KV connector passes on to the next stage of a split request.
    pub kv_transfer_params: Option<Map<String, Value>>,
}

/// A stretch of one choice: a single token while streaming, or all of it.
#[derive(Debug, Default)]
pub struct Output {
    pub index: usize,
    /// Present in the stretch that starts the choice.
    pub prompt: Option<PromptInfo>,
    /// All of it comes before any text.
    pub reasoning: String,
    pub text: String,
    /// They follow the stretch's text. A whole choice has one for each call.
    pub calls: Vec<CallDelta>,
    pub token_ids: Vec<u32>,
    /// One for each of `token_ids`, if logprobs were asked for.
    pub logprobs: Vec<Scored>,
    /// Present in the stretch that ends the choice.
    pub finish: Option<Finish>,
    /// This choice's usage up to the end of the stretch.
    pub usage: Usage,
}

impl Output {
    /// Extends this stretch with the one that follows it.
    pub fn append(&mut self, next: Output) {
        self.index = next.index;
        self.prompt = self.prompt.take().or(next.prompt);
        self.reasoning.push_str(&next.reasoning);
        self.text.push_str(&next.text);
        for delta in next.calls {
            match self.calls.last_mut().filter(|call| call.index == delta.index) {
                Some(call) => call.arguments += &delta.arguments,
                None => self.calls.push(delta),
            }
        }
        self.token_ids.extend(next.token_ids);
        self.logprobs.extend(next.logprobs);
        self.finish = next.finish;
        self.usage = next.usage;
    }

    /// Whether a whole choice has text, which may be empty only if it has nothing else.
    pub(crate) fn has_message(&self) -> bool {
        !self.text.is_empty() || self.calls.is_empty() && self.reasoning.is_empty()
    }

    /// As [`Self::has_message`], where the text is a block or an item, which a reply without tokens lacks.
    pub(crate) fn has_text_item(&self) -> bool {
        !self.text.is_empty() || self.has_message() && self.usage.completion_tokens > 0
    }

    /// Whether the choice ended before it could have any output.
    pub(crate) fn was_declined(&self) -> bool {
        self.finish == Some(Finish::CacheThreshold)
    }
}

/// The next piece of a tool call. The call ends when text, another call or the finish comes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallDelta {
    /// The call's place among those of its choice.
    pub index: usize,
    /// Present in the call's first piece.
    pub name: Option<String>,
    /// Joined, they are a JSON object, unless the call was cut off or the model botched it.
    pub arguments: String,
}

#[derive(Clone, Debug, Default)]
pub struct PromptInfo {
    pub token_ids: Arc<[u32]>,
    /// Empty unless [`crate::Request::echo`] is set.
    pub text: Arc<str>,
    /// The bytes of the first token, which nothing predicts and so has no logprob.
    pub first_token: Arc<[u8]>,
    /// One for each token after the first, if prompt logprobs were asked for.
    pub logprobs: Vec<Scored>,
}

/// The token at one position, and the likeliest tokens there, best first.
#[derive(Clone, Debug)]
pub struct Scored {
    pub token: Candidate,
    pub top: Vec<Candidate>,
}

#[derive(Clone, Debug)]
pub struct Candidate {
    pub id: u32,
    /// Not always whole characters.
    pub bytes: Arc<[u8]>,
    pub logprob: f32,
    /// The likeliest token has rank 1.
    pub rank: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    Length,
    /// The model's own end token.
    End,
    /// That token, after calls.
    ToolCalls,
    StopToken(u32),
    StopString(String),
    /// Too little of the prompt was cached for [`crate::Request::cache_hit_threshold`]. The choice has no tokens.
    CacheThreshold,
}

impl Finish {
    pub(crate) fn reason(&self) -> &'static str {
        match self {
            Finish::Length => "length",
            Finish::End | Finish::StopToken(_) | Finish::StopString(_) => "stop",
            Finish::ToolCalls => "tool_calls",
            Finish::CacheThreshold => "cache_threshold",
        }
    }

    pub(crate) fn stop_reason(&self) -> Value {
        match self {
            Finish::Length | Finish::End | Finish::ToolCalls | Finish::CacheThreshold => Value::Null,
            Finish::StopToken(id) => json!(id),
            Finish::StopString(text) => json!(text),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// Span tokens that were repaired. They are not among the cached ones.
    pub recomputed_tokens: usize,
    pub completion_tokens: usize,
}

impl Usage {
    /// The `prompt_tokens_details` that the usage of every API has.
    pub(crate) fn prompt_details(self) -> Value {
        json!({"cached_tokens": self.cached_tokens, "recomputed_tokens": self.recomputed_tokens})
    }
}

impl Serialize for Usage {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "completion_tokens": self.completion_tokens,
            "prompt_tokens_details": self.prompt_details(),
        })
        .serialize(serializer)
    }
}
