//! A request with its API's spelling removed.

pub(crate) mod billing;
pub(crate) mod content;
pub(crate) mod conversation;
pub(crate) mod grammar;
pub(crate) mod history;
pub(crate) mod media;
pub(crate) mod message;
pub(crate) mod options;
pub(crate) mod prompt;
pub(crate) mod reasoning;
pub(crate) mod spans;
pub(crate) mod tools;
pub(crate) mod unsupported;

use std::ops::Range;

use serde_json::{Map, Value};

use crate::json::{Field, Object};
use crate::request::spans::Offsets;
use crate::{ApiError, KvReuse, Media, Options, Prompt, Tools, limits};

pub const REQUEST_ID: http::HeaderName = http::HeaderName::from_static("x-request-id");

#[derive(Debug)]
pub struct Request {
    /// The client's name for the request, which its reply carries.
    pub id: Option<String>,
    /// `None` asks for whichever model is served.
    pub model: Option<String>,
    /// Never empty. Choice `c` of prompt `p` has the index `p * n + c`.
    pub prompts: Vec<Prompt>,
    /// The spans of a request whose one prompt is token ids.
    pub token_spans: Vec<Range<usize>>,
    pub kv_reuse: KvReuse,
    pub media: Media,
    /// The field that held the prompts, for error messages.
    pub prompt_param: &'static str,
    /// Whether the tokenizer adds its own markers, such as a start token, to text.
    pub add_special_tokens: bool,
    /// Whether the reply needs [`crate::PromptInfo::text`].
    pub echo: bool,
    pub stream: bool,
    pub options: Options,
    /// Present if the reply may call any.
    pub tools: Option<Tools>,
    /// How much of the prompt came from stored responses, on top of the body.
    pub recalled_bytes: usize,
    /// What a KV connector tells the engine about a split request. The keys are the connector's.
    pub kv_transfer_params: Option<Map<String, Value>>,
    /// The share of the prompt, from 0 to 1, that must be cached; below it, end with [`crate::Finish::CacheThreshold`].
    pub cache_hit_threshold: Option<f64>,
}

impl Request {
    /// Reads the fields that all APIs spell alike.
    pub(crate) fn read(
        body: &Object,
        prompt_param: &'static str,
        mut prompts: Vec<Prompt>,
        options: Options,
    ) -> Result<Request, ApiError> {
        if prompts.len() * options.n > limits::CHOICES {
            let (count, n, limit) = (prompts.len(), options.n, limits::CHOICES);
            let message = format!("{count} prompts with `n` = {n} ask for more than the limit of {limit} choices.");
            return Err(ApiError::bad_value("n", message));
        }
        let mut request = Request {
            tools: None,
            recalled_bytes: 0,
            token_spans: Vec::new(),
            kv_reuse: KvReuse::default(),
            media: if let [prompt] = &mut prompts[..] { Media::read(body, prompt)? } else { Media::default() },
            id: body.read("request_id", |id| id.short_text(limits::REQUEST_ID_BYTES))?,
            model: model(body)?,
            add_special_tokens: prompts[0].adds_special_tokens(body)?,
            prompts,
            prompt_param,
            echo: false,
            stream: body.flag("stream", false)?,
            options,
            kv_transfer_params: kv_transfer_params(body)?,
            cache_hit_threshold: body.read("cache_hit_threshold", Field::share)?,
        };
        request.read_spans(&body.read("vllm_xargs", Field::object)?.unwrap_or_default())?;
        request.read_spans(body)?;
        Ok(request)
    }

    /// Takes what `holder` says of spans, in place of anything read before.
    pub(crate) fn read_spans(&mut self, holder: &Object) -> Result<(), ApiError> {
        let spans = Offsets::read(holder, &self.prompts)?;
        if !spans.is_empty() {
            self.token_spans = spans;
        }
        self.kv_reuse = holder.read("kv_reuse", KvReuse::read)?.unwrap_or(self.kv_reuse);
        Ok(())
    }
}

pub(crate) fn model(body: &Object) -> Result<Option<String>, ApiError> {
    Ok(body.read("model", Field::string)?.filter(|model| !model.is_empty()))
}

pub(crate) fn kv_transfer_params(holder: &Object) -> Result<Option<Map<String, Value>>, ApiError> {
    holder.read("kv_transfer_params", Field::free_form_object)
}
