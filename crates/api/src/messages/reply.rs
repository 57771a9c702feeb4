//! The message object, which holds one text block, the events that build it up, and Anthropic's error envelope.

use axum_core::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::ID_PREFIX;
use crate::json::Object;
use crate::reply::{TokenIds, joined};
use crate::{ApiError, Finish, Generated, Header, Output, Reply, StreamEvent, Usage};

pub(super) struct MessagesReply {
    token_ids: TokenIds,
    /// All that has been streamed; `None` before the first event.
    streamed: Option<Output>,
}

impl MessagesReply {
    pub(super) fn new(body: &Object) -> Result<MessagesReply, ApiError> {
        Ok(MessagesReply { token_ids: TokenIds::read(body)?, streamed: None })
    }
}

impl Reply for MessagesReply {
    fn whole(&self, header: &Header, generated: &Generated) -> String {
        let output = &generated.choices[0];
        let content = Vec::from_iter((!output.was_declined()).then(|| block(&output.text)));
        let message = message(header, &content, output.finish.as_ref(), generated.usage);
        let message = joined(message, json!({"kv_transfer_params": generated.kv_transfer_params}));
        self.token_ids.add(message, output).to_string()
    }

    fn chunks(&mut self, header: &Header, output: Output) -> Vec<StreamEvent> {
        let mut events = Vec::new();
        if self.streamed.is_none() {
            let message = message(header, &[], None, Usage { completion_tokens: 0, ..output.usage });
            events.push(StreamEvent::typed("message_start", json!({"message": message})));
            if !output.was_declined() {
                events.push(StreamEvent::typed("content_block_start", json!({"index": 0, "content_block": block("")})));
            }
        }
        if !output.text.is_empty() {
            let delta = json!({"type": "text_delta", "text": output.text});
            events.push(StreamEvent::typed("content_block_delta", json!({"index": 0, "delta": delta})));
        }
        self.streamed.get_or_insert_default().append(output);
        events
    }

    fn close(&mut self, _: &Header, outcome: Result<Usage, ApiError>) -> Vec<StreamEvent> {
        let usage = match outcome {
            Ok(usage) => usage,
            Err(error) => return vec![StreamEvent::typed("error", envelope(&error))],
        };
        let output = self.streamed.take().unwrap_or_default();
        let block_stop =
            (!output.was_declined()).then(|| StreamEvent::typed("content_block_stop", json!({"index": 0})));
        let ending = json!({"delta": ending(output.finish.as_ref()), "usage": wire_usage(usage)});
        let ending = StreamEvent::typed("message_delta", self.token_ids.add(ending, &output));
        block_stop.into_iter().chain([ending, StreamEvent::typed("message_stop", json!({}))]).collect()
    }
}

/// As in vLLM, a body that cannot be read as a request at all is answered in OpenAI's envelope.
pub(crate) fn error_response(error: ApiError) -> Response {
    if error.is_http_level() { error.into_response() } else { error.respond_with(envelope(&error).to_string()) }
}

fn envelope(error: &ApiError) -> Value {
    json!({"type": "error", "error": {"type": error.kind(), "message": error.to_string()}})
}

fn message(header: &Header, content: &[Value], finish: Option<&Finish>, usage: Usage) -> Value {
    let message = json!({
        "id": header.id(ID_PREFIX),
        "type": "message",
        "role": "assistant",
        "model": header.model,
        "content": content,
        "usage": wire_usage(usage),
    });
    joined(message, ending(finish))
}

fn block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn ending(finish: Option<&Finish>) -> Value {
    let (reason, sequence) = match finish {
        None => (None, None),
        Some(Finish::Length) => (Some("max_tokens"), None),
        Some(Finish::End | Finish::StopToken(_)) => (Some("end_turn"), None),
        Some(Finish::StopString(text)) => (Some("stop_sequence"), Some(text)),
        Some(Finish::CacheThreshold) => (Some("cache_threshold"), None),
    };
    json!({"stop_reason": reason, "stop_sequence": sequence})
}

/// Here the prompt's length is the sum of the three input counts.
fn wire_usage(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "prompt_tokens_details": usage.prompt_details(),
    })
}
