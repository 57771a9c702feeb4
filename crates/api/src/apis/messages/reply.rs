//! The message object, and the events that build it up block by block.

use serde_json::{Map, Value, json};

use super::envelope;
use crate::json::Object;
use crate::reply::{TokenIds, joined};
use crate::{ApiError, CallDelta, Finish, Generated, Header, Output, Reply, StreamEvent, Usage};

pub(crate) const ID_PREFIX: &str = "msg_";

pub(super) struct MessagesReply {
    token_ids: TokenIds,
    /// All that has been streamed; `None` before the first event.
    streamed: Option<Output>,
    /// How many blocks have been started. The last is still open.
    blocks: usize,
    /// The type of that block.
    open: Value,
}

impl MessagesReply {
    pub(super) fn new(body: &Object) -> Result<MessagesReply, ApiError> {
        Ok(MessagesReply { token_ids: TokenIds::read(body)?, streamed: None, blocks: 0, open: Value::Null })
    }

    fn start(&mut self, block: Value) -> impl Iterator<Item = StreamEvent> + use<> {
        self.open = block["type"].clone();
        let start = StreamEvent::typed("content_block_start", json!({"index": self.blocks, "content_block": block}));
        let stop = self.stop();
        self.blocks += 1;
        stop.into_iter().chain([start])
    }

    fn delta(&self, delta: Value) -> StreamEvent {
        StreamEvent::typed("content_block_delta", json!({"index": self.blocks - 1, "delta": delta}))
    }

    fn stop(&self) -> Option<StreamEvent> {
        Some(StreamEvent::typed("content_block_stop", json!({"index": self.blocks.checked_sub(1)?})))
    }
}

impl Reply for MessagesReply {
    fn whole(&self, header: &Header, generated: &Generated) -> String {
        let output = &generated.choices[0];
        let mut content = Vec::from_iter((!output.reasoning.is_empty()).then(|| thinking(&output.reasoning)));
        content.extend(output.has_text_item().then(|| block(&output.text)));
        content.extend(output.calls.iter().map(|call| {
            // A call that was cut off has no object to give.
            let input: Map<_, _> = serde_json::from_str(&call.arguments).unwrap_or_default();
            joined(tool_use(header, call), json!({"input": input}))
        }));
        let message = message(header, &content, output.finish.as_ref(), generated.usage);
        let message = joined(message, json!({"kv_transfer_params": generated.kv_transfer_params}));
        self.token_ids.add(message, output).to_string()
    }

    fn chunks(&mut self, header: &Header, output: Output) -> Vec<StreamEvent> {
        let mut events = Vec::new();
        let mut streamed = self.streamed.take().unwrap_or_else(|| {
            let message = message(header, &[], None, Usage { completion_tokens: 0, ..output.usage });
            events.push(StreamEvent::typed("message_start", json!({"message": message})));
            Output::default()
        });
        if !output.reasoning.is_empty() {
            if self.open != "thinking" {
                events.extend(self.start(thinking("")));
            }
            events.push(self.delta(json!({"type": "thinking_delta", "thinking": output.reasoning})));
        }
        if !output.text.is_empty() {
            if self.open != "text" {
                events.extend(self.start(block("")));
            }
            events.push(self.delta(json!({"type": "text_delta", "text": output.text})));
        }
        for call in &output.calls {
            if call.name.is_some() {
                events.extend(self.start(tool_use(header, call)));
            }
            if !call.arguments.is_empty() {
                events.push(self.delta(json!({"type": "input_json_delta", "partial_json": call.arguments})));
            }
        }
        if self.blocks == 0 && output.finish.is_some() && output.has_text_item() {
            events.extend(self.start(block("")));
        }
        streamed.append(output);
        self.streamed = Some(streamed);
        events
    }

    /// Clients take a ping at any time, so `message_start` waits until it can count the cached tokens.
    fn ping(&mut self, _: &Header) -> Vec<StreamEvent> {
        vec![StreamEvent::typed("ping", json!({}))]
    }

    fn close(&mut self, _: &Header, outcome: Result<Usage, ApiError>) -> Vec<StreamEvent> {
        let usage = match outcome {
            Ok(usage) => usage,
            Err(error) => return vec![StreamEvent::typed("error", envelope(&error))],
        };
        let output = self.streamed.take().unwrap_or_default();
        let ending = json!({"delta": ending(output.finish.as_ref()), "usage": wire_usage(usage)});
        let ending = StreamEvent::typed("message_delta", self.token_ids.add(ending, &output));
        self.stop().into_iter().chain([ending, StreamEvent::typed("message_stop", json!({}))]).collect()
    }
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

/// Clients send the signature back unread.
fn thinking(text: &str) -> Value {
    json!({"type": "thinking", "thinking": text, "signature": ""})
}

fn tool_use(header: &Header, call: &CallDelta) -> Value {
    json!({"type": "tool_use", "id": header.call_id(0, call.index), "name": call.name, "input": {}})
}

fn ending(finish: Option<&Finish>) -> Value {
    let (reason, sequence) = match finish {
        None => (None, None),
        Some(Finish::Length) => (Some("max_tokens"), None),
        Some(Finish::End | Finish::StopToken(_)) => (Some("end_turn"), None),
        Some(Finish::ToolCalls) => (Some("tool_use"), None),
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
