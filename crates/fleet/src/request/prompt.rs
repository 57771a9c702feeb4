//! Reads from a request body what routing needs, and no more. Validation belongs to the worker.
//!
//! The fields are read from the body's outline, and its texts are hashed where they lie, still escaped.

use std::fmt;
use std::sync::LazyLock;

use kvloom_api::outline::{Outline, Raw};
use kvloom_api::{ApiError, ApiType, AutoSpans, Speaker, limits, without_billing_line_escaped};
use kvloom_route::{Author, Prompt, PromptBuilder, PromptKind, ResponseId, RoutingRequest};
use memchr::memmem::Finder;
use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::spans::{Settings, document_text};
use crate::models;

/// Levels of lists that are read: an item, its parts, and the parts of a tool's result.
const MAX_DEPTH: u32 = 3;
/// The only escapes that one JSON writer uses where another does not.
static OPTIONAL_ESCAPES: LazyLock<[Finder; 2]> = LazyLock::new(|| [r"\u", r"\/"].map(Finder::new));

/// A request of the expected shape.
pub(crate) struct Fields<'a> {
    outline: &'a Outline<'a>,
    top: Top<'a>,
}

/// The top-level fields of all five APIs.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Top<'a> {
    model: Raw<'a>,
    cache_salt: Raw<'a>,
    /// SGLang's other salt.
    extra_key: Raw<'a>,
    /// SGLang's other way to name an adapter.
    lora_path: Raw<'a>,
    stream: Raw<'a>,
    priority: Raw<'a>,
    tools: Raw<'a>,
    #[serde(alias = "instructions")]
    system: Raw<'a>,
    messages: List<Item<'a>>,
    input: Raw<'a>,
    prompt: Raw<'a>,
    #[serde(alias = "input_ids")]
    token_ids: Raw<'a>,
    /// The prompt of SGLang's `/generate`, unless that is given as ids.
    text: Raw<'a>,
    items: Raw<'a>,
    previous_response_id: Raw<'a>,
    store: Raw<'a>,
    max_tokens: Raw<'a>,
    #[serde(alias = "max_output_tokens")]
    max_completion_tokens: Raw<'a>,
    sampling_params: Raw<'a>,
    kv_reuse: Raw<'a>,
    span_starts: Raw<'a>,
    cross_span_starts: Raw<'a>,
    /// The documents of a request that warms them.
    spans: Raw<'a>,
}

/// A message, a content part, or an item of the Responses API. Fields that are not named here, such as
/// `cache_control`, leave the prompt as it is.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Item<'a> {
    role: Raw<'a>,
    call_id: Raw<'a>,
    #[serde(alias = "text", alias = "output")]
    content: Raw<'a>,
    #[serde(alias = "arguments", alias = "input")]
    tool_calls: Raw<'a>,
    #[serde(alias = "audio_url", alias = "video_url", alias = "input_audio", alias = "file_data")]
    image_url: Raw<'a>,
    source: Raw<'a>,
    title: Raw<'a>,
    context: Raw<'a>,
    span: Raw<'a>,
}

impl Item<'_> {
    /// `None` for a content part. A call of the Responses API has no role, and is the assistant's.
    fn author(&self) -> Option<Author> {
        match self.role.map(RawValue::get) {
            Some(r#""system""# | r#""developer""#) => Some(Author::System),
            Some(r#""assistant""#) => Some(Author::Assistant),
            Some(_) => Some(Author::User),
            None => self.call_id.map(|_| if self.tool_calls.is_some() { Author::Assistant } else { Author::User }),
        }
    }
}

/// A list is cut at a limit, or a body of empty messages would take many times its size.
struct List<T>(Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            if self.0.len() < limits::MESSAGES {
                self.0.push(item);
            }
        }
        Ok(self)
    }
}

impl<'a> Fields<'a> {
    /// An object of an unexpected shape gives `None`: it is placed by load alone, and the worker judges it.
    pub(crate) fn read(outline: &'a Outline<'a>) -> Result<Option<Self>, ApiError> {
        let is_object = outline.whole().trim_ascii_start().starts_with(b"{");
        if is_object && let Ok(top) = serde_json::from_slice(outline.skeleton()) {
            return Ok(Some(Self { outline, top }));
        }
        match serde_json::from_slice::<IgnoredAny>(outline.whole()) {
            Ok(_) if is_object => Ok(None),
            Ok(_) => Err(ApiError::schema("body", "`body` must be a JSON object.")),
            Err(error) => Err(ApiError::schema("body", format!("The body is not valid JSON: {error}."))),
        }
    }

    /// An API that would read the same prompt from these fields as the one that they were written for.
    pub(crate) fn api(&self) -> Option<ApiType> {
        ApiType::ALL.into_iter().find(|api| match api {
            ApiType::Chat | ApiType::Messages => !self.top.messages.0.is_empty(),
            ApiType::Completions => self.top.prompt.is_some() && self.top.input.is_none(),
            ApiType::Responses => self.top.input.is_some(),
            ApiType::Generate => self.has("input_ids"),
        })
    }

    /// With no `api`, the request generates nothing and has no prompt to match. `auto` is the workers' setting.
    pub(crate) fn request(&self, api: Option<ApiType>, auto: Option<&AutoSpans>) -> RoutingRequest {
        let prompt = |api| {
            let settings = Settings::read(
                self.outline,
                self.top.kv_reuse,
                self.top.span_starts,
                self.top.cross_span_starts,
                self.top.sampling_params,
            );
            let marked = self.prompt(api, &settings, None);
            match auto {
                Some(_) if !marked.has_spans() && !settings.exact => self.prompt(api, &settings, auto),
                _ => marked,
            }
        };
        let is_response = api == Some(ApiType::Responses);
        let previous =
            self.outline.parse::<String>(self.top.previous_response_id).filter(|id| is_response && !id.is_empty());
        RoutingRequest {
            prompt: api.map(prompt).unwrap_or_default(),
            previous_response: previous.map(|id| ResponseId::new(id.as_bytes())),
            stores_response: is_response && self.outline.parse(self.top.store) != Some(false),
            model: self.model(),
            streamed: self.outline.parse(self.top.stream).unwrap_or(false),
            priority: self.outline.parse(self.top.priority).map_or(0, i64::saturating_neg),
            max_output: self.outline.parse(self.top.max_completion_tokens.or(self.top.max_tokens)),
            ..RoutingRequest::default()
        }
    }

    /// Reads a request that has a worker compute documents ahead of their use.
    pub(crate) fn warming_request(&self) -> RoutingRequest {
        let mut builder = self.builder(PromptKind::Completion);
        let List::<&RawValue>(documents) =
            self.top.spans.and_then(|spans| serde_json::from_str(spans.get()).ok()).unwrap_or_default();
        for document in documents {
            match self.outline.parse::<String>(Some(document)) {
                Some(text) => builder.span(text.as_bytes()),
                None => builder.span(&id_bytes(token_ids(document.get()))),
            }
        }
        RoutingRequest { prompt: builder.finish(), model: self.model(), ..RoutingRequest::default() }
    }

    /// Whether it has the field that holds its route's prompt.
    pub(crate) fn has(&self, field: &str) -> bool {
        match field {
            "messages" => !self.top.messages.0.is_empty(),
            "prompt" => self.top.prompt.is_some(),
            "input" => self.top.input.is_some(),
            "items" => self.top.items.is_some(),
            "input_ids" => self.top.token_ids.or(self.top.text).is_some(),
            _ => self.top.token_ids.is_some(),
        }
    }

    fn model(&self) -> Option<String> {
        self.outline.parse(self.top.model).filter(|model: &String| !model.is_empty())
    }

    /// The name by which SGLang's workers list the adapter in `lora_path`.
    pub(crate) fn adapter_name(&self) -> Option<String> {
        let adapter = self.outline.parse(self.top.lora_path).filter(|adapter: &String| !adapter.is_empty())?;
        Some(self.model().map(|base| models::qualify(&base, &adapter)).unwrap_or(adapter))
    }

    fn builder(&self, kind: PromptKind) -> PromptBuilder {
        let salts = [self.top.cache_salt, self.top.extra_key].map(|salt| self.outline.parse::<String>(salt));
        let salt = match salts {
            [salt, Some(key)] => format!("{}\0{key}", salt.unwrap_or_default()),
            [salt, None] => salt.unwrap_or_default(),
        };
        PromptBuilder::new(kind, &self.adapter_name().or_else(|| self.model()).unwrap_or_default(), &salt)
    }

    /// The keys do not depend on the order of a request's or a message's fields, or on how a text is escaped.
    fn prompt(&self, api: ApiType, settings: &Settings, auto: Option<&AutoSpans>) -> Prompt {
        let kind = match api {
            ApiType::Chat | ApiType::Messages | ApiType::Responses => PromptKind::Conversation,
            ApiType::Completions | ApiType::Generate => PromptKind::Completion,
        };
        let mut reader =
            Reader { outline: self.outline, keys: self.builder(kind), settings, auto, author: Author::User };
        match api {
            ApiType::Chat | ApiType::Messages => {
                reader.preamble(&self.top);
                self.top.messages.0.iter().for_each(|message| reader.item(message, 1));
            }
            ApiType::Responses => {
                reader.preamble(&self.top);
                // A bare text is short for one message from the user, which is how the next turn will repeat it.
                if self.top.input.is_some_and(|input| input.get().starts_with('"')) {
                    reader.keys.text("user");
                }
                reader.content(self.top.input, 0);
                reader.keys.end_message();
            }
            ApiType::Completions => reader.prompts(self.top.prompt),
            ApiType::Generate => reader.prompts(self.top.token_ids.or(self.top.text)),
        }
        reader.keys.finish()
    }
}

fn token_ids(json: &str) -> impl Iterator<Item = u32> {
    json.split(|letter: char| !letter.is_ascii_digit()).filter_map(|number| number.parse().ok())
}

fn id_bytes(ids: impl Iterator<Item = u32>) -> Vec<u8> {
    ids.flat_map(u32::to_le_bytes).collect()
}

struct Reader<'a> {
    outline: &'a Outline<'a>,
    keys: PromptBuilder,
    settings: &'a Settings,
    auto: Option<&'a AutoSpans>,
    /// Who wrote the message that is being read.
    author: Author,
}

impl Reader<'_> {
    fn preamble(&mut self, fields: &Top) {
        self.json(fields.tools);
        self.keys.end_message();
        if fields.system.is_some() {
            self.author = Author::System;
            self.keys.text("system");
            self.content(fields.system, 1);
            self.keys.end_message();
            self.author = Author::User;
        }
    }

    fn item(&mut self, item: &Item, depth: u32) {
        if let Some(text) = self.span_text(item) {
            return self.keys.span(text.as_bytes());
        }
        if let Some(author) = item.author() {
            self.author = author;
            self.keys.begin_message(author);
        }
        self.content(item.role, MAX_DEPTH);
        self.content(item.content, depth);
        self.json(item.tool_calls);
        if let Some(media) = item.image_url.or(item.source) {
            self.keys.attachment(self.outline.restore(media).as_bytes());
        }
        if item.role.is_some() {
            self.keys.end_message();
        }
    }

    fn span_text(&self, part: &Item) -> Option<String> {
        let is_marked = part.span.is_some_and(|span| span.get() == "true") && !self.settings.exact;
        match part.source {
            Some(source) if is_marked || self.auto.is_some() => {
                document_text(self.outline, part.title, part.context, source)
            }
            None if is_marked => self.outline.parse(part.content),
            _ => None,
        }
    }

    /// A text, or a list of items.
    fn content(&mut self, content: Raw, depth: u32) {
        let Some(content) = content else { return };
        if content.get().starts_with('"') {
            let json = self.outline.restore(content);
            let text = &json[1..json.len() - 1];
            // Workers leave a system text's billing line out of the prompt.
            let kept = if self.author == Author::System { without_billing_line_escaped(text) } else { text };
            if kept.len() == text.len() { self.string(json) } else { self.string(&format!("\"{kept}\"")) }
        } else if depth < MAX_DEPTH
            && let Ok(List::<Item>(items)) = serde_json::from_str(content.get())
        {
            items.iter().for_each(|item| self.item(item, depth + 1));
        }
    }

    /// A text, token ids, or a batch of either. A batch is joined, so it matches by its first and weighs as all.
    fn prompts(&mut self, prompts: Raw) {
        let Some(json) = prompts.map(RawValue::get) else { return };
        if json.starts_with('"') {
            self.content(prompts, MAX_DEPTH);
        } else if json.contains('"') {
            let List(batch) = serde_json::from_str(json).unwrap_or_default();
            batch.into_iter().for_each(|text| self.content(Some(text), MAX_DEPTH));
        } else {
            self.tokens(json);
        }
    }

    fn tokens(&mut self, json: &str) {
        let (mut ids, mut position) = (token_ids(json), 0);
        for span in self.settings.token_spans(|| token_ids(json).count()) {
            ids.by_ref().take(span.start.saturating_sub(position)).for_each(|id| self.keys.token(id));
            self.keys.span(&id_bytes(ids.by_ref().take(span.len())));
            position = span.end;
        }
        ids.for_each(|id| self.keys.token(id));
    }

    /// `json` is a string, with its quotes.
    fn string(&mut self, json: &str) {
        let Some(auto) = self.auto else { return self.plain_string(json) };
        let (text, mut position) = (serde_json::from_str::<String>(json).unwrap_or_default(), 0);
        let spell = |text: &str| serde_json::Value::from(text).to_string();
        let speaker = match self.author {
            Author::System => Speaker::System,
            Author::User => Speaker::User,
            Author::Assistant => Speaker::Assistant,
        };
        for span in auto.find(&text, speaker) {
            self.plain_string(&spell(&text[position..span.start]));
            position = span.end;
            self.keys.span(text[span].as_bytes());
        }
        self.plain_string(&spell(&text[position..]));
    }

    fn plain_string(&mut self, json: &str) {
        let unusual = self.outline.may_have_optional_escapes
            && OPTIONAL_ESCAPES.iter().any(|escape| escape.find(json.as_bytes()).is_some());
        let respell = || serde_json::to_string(&serde_json::from_str::<String>(json).ok()?).ok();
        let usual = unusual.then(respell).flatten();
        let json = usual.as_deref().unwrap_or(json);
        self.keys.text(&json[1..json.len() - 1]);
    }

    /// Templates print such values with their keys in the client's order, so they count as they are written.
    fn json(&mut self, json: Raw) {
        if let Some(json) = json {
            self.keys.text(self.outline.restore(json));
        }
    }
}
