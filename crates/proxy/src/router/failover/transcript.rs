//! What a client has been sent of a stream.

use std::borrow::Cow;

use bytes::Bytes;
use kvloom_api::outline::Raw;
use kvloom_api::{ApiError, ApiType, JsonObject, ReportedUsage};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The members by which the events of one reply belong together.
const IDENTITY: [&str; 3] = ["id", "request_id", "created"];
/// A longer reply is not kept, and so cannot be continued.
const MAX_KEPT_BYTES: usize = 4 << 20;

/// The ids of a Responses stream's later items are not kept.
const MAX_ITEM_IDS: usize = 1024;

/// The members of any API's event that matter here.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Event<'a> {
    #[serde(rename = "type")]
    kind: Option<&'a str>,
    choices: Vec<&'a RawValue>,
    delta: Raw<'a>,
    item: Raw<'a>,
    /// What an event of SGLang's `/generate` has, in place of choices.
    output_ids: Raw<'a>,
    meta_info: Raw<'a>,
    usage: Raw<'a>,
    error: Raw<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Choice<'a> {
    index: u64,
    #[serde(borrow)]
    text: Option<Text<'a>>,
    delta: Option<Delta<'a>>,
    token_ids: Option<Vec<u32>>,
    finish_reason: Raw<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Delta<'a> {
    content: Option<Text<'a>>,
    #[serde(alias = "function_call")]
    tool_calls: Raw<'a>,
    reasoning: Option<Text<'a>>,
    reasoning_content: Option<Text<'a>>,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// The one choice of a reply that is plain text or tokens.
#[derive(Debug, Default)]
pub(super) struct Written {
    pub text: String,
    /// Empty unless the worker tells them.
    pub token_ids: Vec<u32>,
    /// Without ids, an event that has text counts as one.
    pub tokens: u64,
}

#[derive(Debug)]
pub(super) struct Transcript {
    pub api: ApiType,
    /// `None` once the reply has more to it, or has finished.
    pub written: Option<Written>,
    events: u64,
    /// Events that only keep the stream alive, of which two workers send different numbers.
    pings: u64,
    /// A hash of all that the events say, less what would differ between two workers.
    digest: u64,
    identity: JsonObject,
    /// The ids of a Responses stream's items and calls, in order. Other engines draw them at random.
    item_ids: Vec<String>,
    /// Each id that the present worker gave to an item, with the one that the client knows it by.
    renamed: Vec<(String, String)>,
    has_output: bool,
    /// A choice has finished, usage has come, or an event could not be read. Some servers then just close the stream.
    may_end: bool,
    has_ended: bool,
}

impl Transcript {
    pub(super) fn new(api: ApiType) -> Self {
        let written = match api {
            ApiType::Chat | ApiType::Completions | ApiType::Generate => Some(Written::default()),
            ApiType::Responses | ApiType::Messages => None,
        };
        let identity = JsonObject::default();
        Self {
            api,
            written,
            events: 0,
            pings: 0,
            digest: 0,
            identity,
            item_ids: Vec::new(),
            renamed: Vec::new(),
            has_output: false,
            may_end: false,
            has_ended: false,
        }
    }

    pub(super) fn events(&self) -> u64 {
        self.events
    }

    pub(super) fn equals(&self, other: &Self) -> bool {
        (self.events, self.digest) == (other.events, other.digest)
    }

    /// Goes on with the worker whose stream so far is `replayed`, which equals this one.
    pub(super) fn follow(&mut self, replayed: Self) {
        let pairs = replayed.item_ids.into_iter().zip(self.item_ids.iter().cloned());
        self.renamed = pairs.filter(|(new, known)| new != known).collect();
    }

    /// Whether the stream has only been opened.
    pub(super) fn is_blank(&self) -> bool {
        !self.has_output
    }

    pub(super) fn may_end(&self) -> bool {
        self.may_end || self.has_ended
    }

    pub(super) fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Adds an event's data. If that tells of the worker's own failure, it is left out, and its message is the error.
    pub(super) fn note(&mut self, data: Option<&[u8]>) -> Result<(), String> {
        let Some(data) = data else { return Ok(()) };
        let event = serde_json::from_slice::<Event>(data).ok();
        if let Some(error) = event.as_ref().and_then(|event| serde_json::from_str::<Value>(event.error?.get()).ok()) {
            if error["code"].as_u64().is_some_and(|code| code >= 500) || error["type"] == "InternalServerError" {
                return Err(error["message"].as_str().unwrap_or("it sent an error").to_owned());
            }
            self.has_ended = true;
        }
        if event.as_ref().is_some_and(|event| matches!(event.kind, Some("ping" | "keepalive" | "response.in_progress")))
        {
            self.pings += 1;
            return Ok(());
        }
        if self.events == 0 {
            self.keep_identity(data);
        }
        self.events += 1;
        match event {
            Some(event) => self.add(&event),
            None => {
                self.digest = xxh3_64_with_seed(data, self.digest);
                (self.written, self.has_output, self.may_end) = (None, true, true);
                self.has_ended |= data == b"[DONE]";
            }
        }
        Ok(())
    }

    fn keep_identity(&mut self, data: &[u8]) {
        let first = JsonObject::parse(data.to_vec().into()).unwrap_or_default();
        for name in IDENTITY {
            first.get::<Value>(name).inspect(|value| self.identity.set(name, value));
        }
    }

    fn add(&mut self, event: &Event) {
        let said = event.choices.iter().copied().chain(event.delta).chain(event.output_ids).map(RawValue::get);
        for part in said.chain(event.kind) {
            self.digest = xxh3_64_with_seed(part.as_bytes(), self.digest);
        }
        if event.kind == Some("response.output_item.added") && self.item_ids.len() < MAX_ITEM_IDS {
            let item: Value = event.item.and_then(|item| serde_json::from_str(item.get()).ok()).unwrap_or_default();
            self.item_ids.extend(["id", "call_id"].iter().filter_map(|&name| Some(item[name].as_str()?.to_owned())));
        }
        self.has_output |= event.delta.or(event.meta_info).is_some();
        self.may_end |= event.usage.is_some() && event.choices.is_empty();
        self.has_ended |= matches!(
            event.kind,
            Some("message_stop" | "error" | "response.completed" | "response.incomplete" | "response.failed")
        );
        for choice in &event.choices {
            match serde_json::from_str(choice.get()) {
                Ok(choice) => self.add_choice(choice),
                Err(_) => (self.written, self.has_output) = (None, true),
            }
        }
    }

    fn add_choice(&mut self, choice: Choice) {
        let delta = choice.delta.unwrap_or_default();
        let has = |text: &Option<Text>| text.as_ref().is_some_and(|text| !text.0.is_empty());
        let calls = delta.tool_calls.is_some_and(|calls| calls.get() != "[]");
        let finished = choice.finish_reason.is_some();
        let is_plain =
            !(finished || calls || choice.index > 0 || has(&delta.reasoning) || has(&delta.reasoning_content));
        let text = choice.text.or(delta.content).map_or(Cow::Borrowed(""), |text| text.0);
        let ids = choice.token_ids.unwrap_or_default();
        let tokens = ids.len().max(usize::from(!text.is_empty()));
        self.may_end |= finished;
        self.has_output |= !is_plain || tokens > 0;
        self.written.take_if(|written| !is_plain || written.text.len() + 4 * written.token_ids.len() > MAX_KEPT_BYTES);
        if let Some(written) = &mut self.written {
            written.text += &text;
            written.token_ids.extend(ids);
            written.tokens += tokens as u64;
        }
    }

    /// Makes a later worker's event part of this reply. That worker took `carried` tokens of the reply for prompt.
    pub(super) fn adopt(&self, event: &mut JsonObject, carried: u64) {
        for name in IDENTITY {
            self.identity.get::<Value>(name).filter(|_| event.contains(name)).inspect(|value| event.set(name, value));
        }
        if !self.renamed.is_empty() {
            self.rename_items(event);
        }
        if carried == 0 {
            return;
        }
        let forget_prompt = |holder: &mut JsonObject| {
            holder.get::<Vec<u32>>("prompt_token_ids").inspect(|_| holder.set("prompt_token_ids", ()));
        };
        forget_prompt(event);
        if let Some(mut choices) = event.get::<Vec<JsonObject>>("choices") {
            for choice in &mut choices {
                forget_prompt(choice);
                // Clients join the deltas' strings, the role's too.
                choice.edit_existing("delta", |delta| delta.remove("role"));
            }
            event.set("choices", choices);
        }
        event.edit_existing("usage", |usage| {
            if let (Some(prompt), Some(output)) =
                (usage.get::<u64>("prompt_tokens"), usage.get::<u64>("completion_tokens"))
            {
                usage.set("prompt_tokens", prompt.saturating_sub(carried));
                usage.set("completion_tokens", output.saturating_add(carried));
            }
        });
        ReportedUsage::read(&event.to_bytes()).inspect(|usage| self.api.set_reuse(event, usage.reuse()));
    }

    fn rename_items(&self, event: &mut JsonObject) {
        let rename = |holder: &mut JsonObject| {
            for name in ["id", "item_id", "call_id"] {
                let id = holder.get::<String>(name);
                if let Some((_, known)) = self.renamed.iter().find(|(new, _)| Some(new) == id.as_ref()) {
                    holder.set(name, known);
                }
            }
        };
        rename(event);
        event.edit_existing("item", rename);
        event.edit_existing("response", |response| {
            if let Some(mut items) = response.get::<Vec<JsonObject>>("output") {
                items.iter_mut().for_each(rename);
                response.set("output", items);
            }
        });
    }

    /// The events by which this API's clients learn that a stream has failed.
    pub(super) fn error_events(&self, error: &ApiError) -> Bytes {
        let message = error.to_string();
        let named = |data: Value| format!("event: error\ndata: {data}\n\n");
        Bytes::from(match self.api {
            ApiType::Chat | ApiType::Completions | ApiType::Generate => {
                format!("data: {}\n\ndata: [DONE]\n\n", error.json())
            }
            ApiType::Messages => named(json!({"type": "error", "error": {"type": "api_error", "message": message}})),
            // The official client raises only if the event has an `error`.
            ApiType::Responses => named(json!({
                "type": "error",
                "code": "server_error",
                "message": message,
                "param": null,
                "sequence_number": self.events + self.pings,
                "error": {"type": "server_error", "message": message},
            })),
        })
    }
}
