//! The response object, which holds one message of one text part, and the events that build it up.

use serde_json::{Value, json};

use super::ID_PREFIX;
use crate::json::{Field, Object};
use crate::logprobs::{ChatLogprobs, TokenStyle};
use crate::reply::{TokenIds, joined};
use crate::{ApiError, Finish, Generated, Header, Options, Output, Reply, Scored, StreamEvent, Usage};

pub(super) struct ResponsesReply {
    /// The request's settings, which every response object repeats.
    settings: Value,
    logprobs: bool,
    token_ids: TokenIds,
    /// All that has been streamed: the last events repeat it.
    streamed: Output,
    events_sent: usize,
}

impl ResponsesReply {
    pub(super) fn new(body: &Object, options: &Options) -> Result<ResponsesReply, ApiError> {
        // Read again as written: the sampler's `f32` would print 0.7 as 0.699999988.
        let number = |name, default: f64| body.read(name, |n| n.parse("a number")).map(|n| n.unwrap_or(default));
        let settings = json!({
            "instructions": body.read("instructions", Field::string)?,
            "metadata": body.read("metadata", Field::free_form_object)?,
            "user": body.read("user", Field::string)?,
            "max_output_tokens": options.max_tokens.map(|max| max.count),
            "temperature": number("temperature", 1.0)?,
            "top_p": number("top_p", 1.0)?,
            "presence_penalty": number("presence_penalty", 0.0)?,
            "frequency_penalty": number("frequency_penalty", 0.0)?,
            "top_logprobs": options.logprobs,
            "parallel_tool_calls": body.flag("parallel_tool_calls", true)?,
            "tool_choice": "none",
            "tools": [],
            "background": false,
            "previous_response_id": null,
            "service_tier": "auto",
            "truncation": "disabled",
        });
        Ok(ResponsesReply {
            settings,
            logprobs: options.logprobs.is_some(),
            token_ids: TokenIds::read(body)?,
            streamed: Output::default(),
            events_sent: 0,
        })
    }

    /// A response with no output yet.
    fn response(&self, header: &Header, status: &str) -> Value {
        let response = json!({
            "id": header.id(ID_PREFIX),
            "object": "response",
            "created_at": header.created,
            "model": header.model,
            "status": status,
            "error": null,
            "incomplete_details": null,
            "output": [],
            "usage": null,
        });
        joined(response, self.settings.clone())
    }

    fn finished(&self, header: &Header, output: &Output, usage: Usage) -> Value {
        let ending = json!({
            "incomplete_details": incomplete_reason(output).map(|reason| json!({"reason": reason})),
            "output": Vec::from_iter((!output.was_declined()).then(|| self.finished_item(header, output))),
            "usage": wire_usage(usage),
        });
        self.token_ids.add(joined(self.response(header, status(output)), ending), output)
    }

    fn finished_item(&self, header: &Header, output: &Output) -> Value {
        item(header, status(output), &[self.finished_part(output)])
    }

    fn finished_part(&self, output: &Output) -> Value {
        part(&output.text, if self.logprobs { logprobs(&output.logprobs) } else { Value::Null })
    }

    fn event(&mut self, name: &'static str, fields: Value) -> StreamEvent {
        let sequence_number = self.events_sent;
        self.events_sent += 1;
        StreamEvent::typed(name, joined(json!({"sequence_number": sequence_number}), fields))
    }

    fn item_event(&mut self, name: &'static str, item: Value) -> StreamEvent {
        self.event(name, json!({"output_index": 0, "item": item}))
    }

    fn part_event(&mut self, name: &'static str, header: &Header, fields: Value) -> StreamEvent {
        self.event(name, joined(json!({"item_id": item_id(header), "output_index": 0, "content_index": 0}), fields))
    }

    /// The event that starts every stream, unless it has been sent.
    fn created(&mut self, header: &Header) -> Option<StreamEvent> {
        (self.events_sent == 0)
            .then(|| self.event("response.created", json!({"response": self.response(header, "in_progress")})))
    }

    fn open_item(&mut self, header: &Header) -> [StreamEvent; 3] {
        [
            self.event("response.in_progress", json!({"response": self.response(header, "in_progress")})),
            self.item_event("response.output_item.added", item(header, "in_progress", &[])),
            self.part_event("response.content_part.added", header, json!({"part": part("", json!([]))})),
        ]
    }

    fn close_item(&mut self, header: &Header, output: &Output) -> [StreamEvent; 3] {
        let text = json!({"text": output.text, "logprobs": logprobs(&output.logprobs)});
        [
            self.part_event("response.output_text.done", header, text),
            self.part_event("response.content_part.done", header, json!({"part": self.finished_part(output)})),
            self.item_event("response.output_item.done", self.finished_item(header, output)),
        ]
    }
}

impl Reply for ResponsesReply {
    fn whole(&self, header: &Header, generated: &Generated) -> String {
        let response = self.finished(header, &generated.choices[0], generated.usage);
        joined(response, json!({"kv_transfer_params": generated.kv_transfer_params})).to_string()
    }

    fn chunks(&mut self, header: &Header, output: Output) -> Vec<StreamEvent> {
        let mut events = Vec::from_iter(self.created(header));
        if !events.is_empty() && !output.was_declined() {
            events.extend(self.open_item(header));
        }
        if !output.text.is_empty() || !output.logprobs.is_empty() {
            let delta = json!({"delta": output.text, "logprobs": logprobs(&output.logprobs)});
            events.push(self.part_event("response.output_text.delta", header, delta));
        }
        self.streamed.append(output);
        events
    }

    fn close(&mut self, header: &Header, outcome: Result<Usage, ApiError>) -> Vec<StreamEvent> {
        let output = std::mem::take(&mut self.streamed);
        let mut events = Vec::from_iter(self.created(header));
        let (name, response) = match outcome {
            Ok(usage) => {
                if !output.was_declined() {
                    events.extend(self.close_item(header, &output));
                }
                // As in vLLM, even if incomplete: the official client gives a final response only after this event.
                ("response.completed", self.finished(header, &output, usage))
            }
            Err(error) => {
                let error = json!({"error": {"code": "server_error", "message": error.to_string()}});
                ("response.failed", joined(self.response(header, "failed"), error))
            }
        };
        events.push(self.event(name, json!({"response": response})));
        events
    }
}

fn incomplete_reason(output: &Output) -> Option<&'static str> {
    match output.finish.as_ref()? {
        Finish::Length => Some("max_output_tokens"),
        Finish::CacheThreshold => Some("cache_threshold"),
        Finish::End | Finish::StopToken(_) | Finish::StopString(_) => None,
    }
}

fn status(output: &Output) -> &'static str {
    if incomplete_reason(output).is_some() { "incomplete" } else { "completed" }
}

fn item_id(header: &Header) -> String {
    header.id("msg_")
}

fn item(header: &Header, status: &str, content: &[Value]) -> Value {
    json!({"id": item_id(header), "type": "message", "role": "assistant", "status": status, "content": content})
}

fn part(text: &str, logprobs: Value) -> Value {
    json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs})
}

fn logprobs(positions: &[Scored]) -> Value {
    json!(ChatLogprobs::new(positions, TokenStyle::Text).content)
}

fn wire_usage(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": usage.prompt_details(),
    })
}
