//! The response object, and the order of the events that build it up.

use serde_json::{Value, json};

use super::items::{Event, Item, Kind};
use crate::json::{Field, Object};
use crate::reply::{TokenIds, joined};
use crate::{ApiError, Finish, Generated, Header, Options, Output, Reply, StreamEvent, Usage};

pub(crate) const ID_PREFIX: &str = "resp_";

pub(super) struct ResponsesReply {
    /// The request's settings, which every response object repeats.
    settings: Value,
    logprobs: bool,
    token_ids: TokenIds,
    /// All that has been streamed: the last events repeat it.
    streamed: Output,
    /// The items that have been opened. The last still is.
    opened: Vec<Kind>,
    logprobs_sent: usize,
    events_sent: usize,
}

impl ResponsesReply {
    pub(super) fn new(body: &Object, options: &Options) -> Result<ResponsesReply, ApiError> {
        // Read again as written: the sampler's `f32` would print 0.7 as 0.699999988.
        let number = |name, default: f64| body.read(name, |n| n.parse("a number")).map(|n| n.unwrap_or(default));
        let tools = body.read("tools", Field::free_form)?.unwrap_or_else(|| json!([]));
        let default_choice = json!(if tools == json!([]) { "none" } else { "auto" });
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
            "tool_choice": body.read("tool_choice", Field::free_form)?.unwrap_or(default_choice),
            "tools": tools,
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
            opened: Vec::new(),
            logprobs_sent: 0,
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
        let items = Kind::all(output).enumerate().map(|(index, kind)| self.item(header, output, index, kind));
        let ending = json!({
            "incomplete_details": incomplete_reason(output).map(|reason| json!({"reason": reason})),
            "output": items.map(|item| item.whole(status(output))).collect::<Vec<_>>(),
            "usage": wire_usage(usage),
        });
        self.token_ids.add(joined(self.response(header, status(output)), ending), output)
    }

    fn item<'a>(&self, header: &'a Header, output: &'a Output, index: usize, kind: Kind) -> Item<'a> {
        Item { kind, index, header, output, with_logprobs: self.logprobs }
    }

    fn open_item<'a>(&'a self, header: &'a Header) -> Option<Item<'a>> {
        Some(self.item(header, &self.streamed, self.opened.len().checked_sub(1)?, *self.opened.last()?))
    }

    /// Closes the open item and opens one of `kind`, unless they are the same.
    fn turn_to(&mut self, header: &Header, kind: Kind, events: &mut Vec<Event>) {
        if self.opened.last() != Some(&kind) {
            events.extend(self.open_item(header).into_iter().flat_map(|item| item.close("completed")));
            self.opened.push(kind);
            events.extend(self.open_item(header).into_iter().flat_map(|item| item.open()));
        }
    }

    /// The events that start every stream, unless they have been sent.
    fn created(&self, header: &Header, starts: bool) -> Vec<Event> {
        let names = ["response.created"].into_iter().chain(starts.then_some("response.in_progress"));
        let event = |name| (name, json!({"response": self.response(header, "in_progress")}));
        names.filter(|_| self.events_sent == 0).map(event).collect()
    }

    fn numbered(&mut self, events: Vec<Event>) -> Vec<StreamEvent> {
        let first = self.events_sent;
        self.events_sent += events.len();
        let event =
            |((name, fields), number)| StreamEvent::typed(name, joined(json!({"sequence_number": number}), fields));
        events.into_iter().zip(first..).map(event).collect()
    }
}

impl Reply for ResponsesReply {
    fn whole(&self, header: &Header, generated: &Generated) -> String {
        let response = self.finished(header, &generated.choices[0], generated.usage);
        joined(response, json!({"kv_transfer_params": generated.kv_transfer_params})).to_string()
    }

    fn chunks(&mut self, header: &Header, output: Output) -> Vec<StreamEvent> {
        let mut events = self.created(header, !output.was_declined());
        let (reasoning, text) = (output.reasoning.clone(), output.text.clone());
        self.streamed.append(output);
        if !reasoning.is_empty() {
            self.turn_to(header, Kind::Reasoning, &mut events);
            events.extend(self.open_item(header).map(|item| item.delta(&reasoning, &[])));
        }
        let ends_blank = self.streamed.finish.is_some() && Kind::all(&self.streamed).next() == Some(Kind::Message);
        if !text.is_empty() || ends_blank {
            self.turn_to(header, Kind::Message, &mut events);
        }
        let scores = &self.streamed.logprobs[self.logprobs_sent..];
        if self.opened.last() == Some(&Kind::Message) && !(text.is_empty() && scores.is_empty()) {
            events.extend(self.open_item(header).map(|item| item.delta(&text, scores)));
            self.logprobs_sent = self.streamed.logprobs.len();
        }
        (0..self.streamed.calls.len()).for_each(|call| self.turn_to(header, Kind::Call(call), &mut events));
        self.numbered(events)
    }

    fn close(&mut self, header: &Header, outcome: Result<Usage, ApiError>) -> Vec<StreamEvent> {
        let mut events = self.created(header, false);
        let (name, response) = match outcome {
            Ok(usage) => {
                events.extend(self.open_item(header).into_iter().flat_map(|item| item.close(status(&self.streamed))));
                // As in vLLM, even if incomplete: the official client gives a final response only after this event.
                ("response.completed", self.finished(header, &self.streamed, usage))
            }
            Err(error) => {
                let error = json!({"error": {"code": "server_error", "message": error.to_string()}});
                ("response.failed", joined(self.response(header, "failed"), error))
            }
        };
        events.push((name, json!({"response": response})));
        self.numbered(events)
    }
}

fn incomplete_reason(output: &Output) -> Option<&'static str> {
    match output.finish.as_ref()? {
        Finish::Length => Some("max_output_tokens"),
        Finish::CacheThreshold => Some("cache_threshold"),
        Finish::End | Finish::ToolCalls | Finish::StopToken(_) | Finish::StopString(_) => None,
    }
}

fn status(output: &Output) -> &'static str {
    if incomplete_reason(output).is_some() { "incomplete" } else { "completed" }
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
