//! The seam between neutral output and an API's reply, and the parts that several APIs share.

pub(crate) mod logprobs;
pub(crate) mod output;
pub mod sse;
pub(crate) mod usage;

use serde::Serialize;
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::json::{Object, to_json};
use crate::reply::logprobs::{PromptLogprobs, TokenStyle};
use crate::{ApiError, Generated, Output, Usage};

/// Writes one request's reply.
pub trait Reply: Send {
    /// The body of a reply that is not streamed.
    fn whole(&self, header: &Header, generated: &Generated) -> String;

    /// The events for the next stretch of one choice.
    fn chunks(&mut self, header: &Header, output: Output) -> Vec<StreamEvent>;

    /// The events that tell a waiting client that the stream is alive. With none, a comment does that.
    fn ping(&mut self, _: &Header) -> Vec<StreamEvent> {
        Vec::new()
    }

    /// The events that end a stream, after its last choice or its failure.
    fn close(&mut self, header: &Header, outcome: Result<Usage, ApiError>) -> Vec<StreamEvent>;
}

/// A server-sent event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StreamEvent {
    pub name: Option<&'static str>,
    /// One line.
    pub data: String,
}

impl StreamEvent {
    pub(crate) fn plain(data: String) -> StreamEvent {
        StreamEvent { name: None, data }
    }

    /// A named event, whose data repeats the name as its `type`.
    pub(crate) fn typed(name: &'static str, fields: Value) -> StreamEvent {
        StreamEvent { name: Some(name), data: joined(json!({"type": name}), fields).to_string() }
    }
}

/// What every part of one reply repeats.
#[derive(Clone, Debug)]
pub struct Header {
    /// Without the API's prefix.
    pub request_id: String,
    /// Unix time in seconds.
    pub created: u64,
    pub model: String,
}

impl Header {
    pub(crate) fn id(&self, prefix: &str) -> String {
        format!("{prefix}{}", self.request_id)
    }

    /// Nine letters and digits, as Mistral's templates demand. A replay of the request gives the same.
    pub fn call_id(&self, choice: usize, call: usize) -> String {
        let hash = xxh3_64_with_seed(self.request_id.as_bytes(), (choice << 16 | call) as u64);
        format!("{:09x}", hash >> 28)
    }
}

/// Whether the client asked for token ids.
#[derive(Clone, Copy)]
pub(crate) struct TokenIds {
    pub(crate) asked: bool,
}

impl TokenIds {
    pub(crate) fn read(body: &Object) -> Result<TokenIds, ApiError> {
        Ok(TokenIds { asked: body.flag("return_token_ids", false)? })
    }

    pub(crate) fn of_output(self, output: &Output) -> Option<&[u32]> {
        self.asked.then_some(&output.token_ids)
    }

    pub(crate) fn of_prompt(self, output: &Output) -> Option<&[u32]> {
        output.prompt.as_ref().filter(|_| self.asked).map(|prompt| &*prompt.token_ids)
    }

    /// For an API that has no fields of its own for them.
    pub(crate) fn add(self, object: Value, output: &Output) -> Value {
        let Some(ids) = self.of_output(output) else { return object };
        joined(object, json!({"prompt_token_ids": self.of_prompt(output), "token_ids": ids}))
    }
}

/// The optional parts of a reply with `choices` that the client asked for.
pub(crate) struct Extras {
    pub(crate) token_ids: TokenIds,
    pub(crate) token_style: TokenStyle,
    prompt_logprobs: Option<usize>,
    final_usage: bool,
    continuous_usage: bool,
}

impl Extras {
    pub(crate) fn read(body: &Object, prompt_logprobs: Option<usize>) -> Result<Extras, ApiError> {
        let stream = body.flag("stream", false)?;
        if stream && prompt_logprobs.is_some_and(|count| count > 0) {
            return Err(ApiError::bad_value("prompt_logprobs", "`prompt_logprobs` cannot be used with `stream`."));
        }
        let (mut final_usage, mut continuous_usage) = (false, false);
        if let Some(field) = body.get("stream_options") {
            let options = field.object()?;
            if options.names().len() > 0 && !stream {
                return Err(field.invalid("needs `stream` to be true"));
            }
            final_usage = options.flag("include_usage", false)?;
            continuous_usage = options.flag("continuous_usage_stats", false)? && final_usage;
        }
        let as_ids = body.flag("return_tokens_as_token_ids", false)?;
        Ok(Extras {
            token_ids: TokenIds::read(body)?,
            token_style: if as_ids { TokenStyle::Id } else { TokenStyle::Text },
            prompt_logprobs,
            final_usage,
            continuous_usage,
        })
    }

    pub(crate) fn prompt_logprobs<'a>(&self, output: &'a Output) -> Option<PromptLogprobs<'a>> {
        Some(PromptLogprobs::new(output.prompt.as_ref()?, self.prompt_logprobs?))
    }

    pub(crate) fn chunk_usage(&self, usage: Usage) -> Option<Usage> {
        self.continuous_usage.then_some(usage)
    }

    pub(crate) fn close(
        &self,
        outcome: Result<Usage, ApiError>,
        usage_chunk: impl FnOnce(Usage) -> String,
    ) -> Vec<StreamEvent> {
        let last = match outcome {
            Ok(usage) => self.final_usage.then(|| usage_chunk(usage)),
            Err(error) => Some(error.json()),
        };
        last.into_iter().chain(["[DONE]".into()]).map(StreamEvent::plain).collect()
    }
}

/// The constants of one kind of reply or chunk.
#[derive(Clone, Copy)]
pub(crate) struct Kind {
    pub(crate) id_prefix: &'static str,
    pub(crate) object: &'static str,
}

impl Kind {
    /// `rest` holds further top-level fields.
    pub(crate) fn write<C: Serialize>(
        self,
        header: &Header,
        choices: &[C],
        usage: Option<Usage>,
        rest: impl Serialize,
    ) -> String {
        #[derive(Serialize)]
        struct Envelope<'a, C, R> {
            id: String,
            object: &'static str,
            created: u64,
            model: &'a str,
            choices: &'a [C],
            #[serde(skip_serializing_if = "Option::is_none")]
            usage: Option<Usage>,
            #[serde(flatten)]
            rest: R,
        }
        let id = header.id(self.id_prefix);
        let (object, created, model) = (self.object, header.created, header.model.as_str());
        to_json(&Envelope { id, object, created, model, choices, usage, rest })
    }
}

/// The members of two objects. The second's replace the first's.
pub(crate) fn joined(mut object: Value, fields: Value) -> Value {
    if let (Value::Object(object), Value::Object(fields)) = (&mut object, fields) {
        object.extend(fields);
    }
    object
}
