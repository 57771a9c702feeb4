//! The response object, and the order of the events that build it up.

use serde_json::{Value, json};

use super::items::Event;
use super::output::Items;
use super::thread::Pending;
use crate::json::{Field, Object};
use crate::reply::{TokenIds, joined};
use crate::request::tools::Spellings;
use crate::{ApiError, Finish, Generated, Header, Options, Output, Reply, StreamEvent, Usage};

pub(crate) const ID_PREFIX: &str = "resp_";

pub(super) struct ResponsesReply {
    /// The request's settings, which every response object repeats.
    settings: Value,
    spellings: Spellings,
    token_ids: TokenIds,
    /// Present if the response is to be stored.
    pending: Option<Pending>,
    /// All that has been streamed: the last event repeats it.
    streamed: Output,
    items: Items,
    events_sent: usize,
}

impl ResponsesReply {
    pub(super) fn new(
        body: &Object,
        options: &Options,
        spellings: Spellings,
        pending: Option<Pending>,
    ) -> Result<ResponsesReply, ApiError> {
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
            "store": pending.is_some(),
        "previous_response_id": body.read("previous_response_id", Field::string)?,
            "service_tier": "auto",
            "truncation": body.read("truncation", |mode| mode.one_of(&["disabled", "auto"]))?.unwrap_or("disabled"),
        });
        Ok(ResponsesReply {
            settings,
            spellings,
            token_ids: TokenIds::read(body)?,
            pending,
            streamed: Output::default(),
            items: Items::new(options.logprobs.is_some()),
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

    /// Stores it too, so that a client that has seen it can build on it at once.
    fn finished(&self, header: &Header, items: &Items, output: &Output, usage: Usage) -> Value {
        let ending = json!({
            "incomplete_details": incomplete_reason(output).map(|reason| json!({"reason": reason})),
            "output": items.whole(),
            "usage": wire_usage(usage),
        });
        let response = self.token_ids.add(joined(self.response(header, status(output)), ending), output);
        self.pending.iter().filter(|_| !output.was_declined()).for_each(|pending| pending.store(&response));
        response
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
        let (output, mut items) = (&generated.choices[0], Items::new(self.items.with_logprobs));
        items.push(header, &self.spellings, output);
        let response = self.finished(header, &items, output, generated.usage);
        joined(response, json!({"kv_transfer_params": generated.kv_transfer_params})).to_string()
    }

    fn chunks(&mut self, header: &Header, output: Output) -> Vec<StreamEvent> {
        let mut events = self.created(header, !output.was_declined());
        events.extend(self.items.push(header, &self.spellings, &output));
        self.streamed.append(output);
        self.numbered(events)
    }

    /// Some clients time a stream by its events, and would not see a comment. Once there are items, they would take
    /// `response.in_progress` to say that there are none.
    fn ping(&mut self, header: &Header) -> Vec<StreamEvent> {
        let events = match self.events_sent {
            0 => self.created(header, true),
            _ if self.items.is_empty() => {
                vec![("response.in_progress", json!({"response": self.response(header, "in_progress")}))]
            }
            _ => vec![("keepalive", json!({}))],
        };
        self.numbered(events)
    }

    fn close(&mut self, header: &Header, outcome: Result<Usage, ApiError>) -> Vec<StreamEvent> {
        let mut events = self.created(header, false);
        let (name, response) = match outcome {
            // As in vLLM, even if incomplete: the official client gives a final response only after this event.
            Ok(usage) => ("response.completed", self.finished(header, &self.items, &self.streamed, usage)),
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
