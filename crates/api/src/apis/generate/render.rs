//! Writes a request of another API as the generate requests that give the same tokens.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::json::{Field, Object, to_json};
use crate::request::spans::Offsets;
use crate::{ApiError, ApiType, Features, Grammar, Header, KvReuse, Options, Request};

/// Writes the answer to one request at [`ApiType::render_path`].
pub struct Render {
    api: ApiType,
    stream_options: Option<Map<String, Value>>,
}

/// One prompt of a request, fitted to the model.
pub struct Tokenized<'a> {
    pub token_ids: &'a [u32],
    pub spans: &'a [Range<usize>],
    pub features: Features,
    pub max_tokens: usize,
}

#[derive(Serialize)]
struct Rendered<'a> {
    request_id: String,
    model: &'a str,
    token_ids: &'a [u32],
    features: Option<&'a Features>,
    sampling_params: SamplingParams<'a>,
    output_mode: &'static str,
    stream: bool,
    stream_options: Option<&'a Map<String, Value>>,
    cache_salt: Option<&'a str>,
    priority: i64,
    kv_transfer_params: &'a Option<Map<String, Value>>,
    #[serde(flatten)]
    offsets: Option<Offsets>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kv_reuse: Option<KvReuse>,
}

#[derive(Serialize)]
struct SamplingParams<'a> {
    n: usize,
    max_tokens: usize,
    min_tokens: usize,
    temperature: f32,
    top_p: f32,
    top_k: usize,
    min_p: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    repetition_penalty: f32,
    logit_bias: Option<BTreeMap<u32, f32>>,
    seed: Option<u64>,
    stop: &'a [String],
    stop_token_ids: &'a [u32],
    ignore_eos: bool,
    include_stop_str_in_output: bool,
    skip_special_tokens: bool,
    logprobs: Option<usize>,
    prompt_logprobs: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    structured_outputs: Option<&'a Grammar>,
}

impl Render {
    /// Checks the body as [`ApiType::parse`] does.
    pub fn parse(api: ApiType, body: &[u8]) -> Result<(Request, Render), ApiError> {
        let body = Object::from_body(body)?;
        let (request, _) = api.read(&body, None)?;
        let stream_options = body.read("stream_options", Field::free_form_object)?;
        Ok((request, Render { api, stream_options }))
    }

    pub fn write<'a>(&'a self, header: &'a Header, request: &'a Request, prompts: &'a [Tokenized<'a>]) -> String {
        let render = |&Tokenized { token_ids, spans, ref features, max_tokens }: &'a Tokenized<'a>| Rendered {
            request_id: header.id(self.api.id_prefix()),
            model: &header.model,
            token_ids,
            features: Some(features).filter(|features| !features.0.is_empty()),
            sampling_params: SamplingParams::new(&request.options, max_tokens),
            output_mode: "tokens",
            stream: request.stream,
            stream_options: self.stream_options.as_ref().filter(|_| request.stream),
            cache_salt: request.options.cache_salt.as_deref(),
            priority: request.options.priority,
            kv_transfer_params: &request.kv_transfer_params,
            offsets: (!spans.is_empty()).then(|| Offsets::of(spans)),
            kv_reuse: (!spans.is_empty()).then_some(request.kv_reuse),
        };
        let rendered: Vec<_> = prompts.iter().map(render).collect();
        match self.api {
            ApiType::Completions => to_json(&rendered),
            ApiType::Chat | ApiType::Responses | ApiType::Messages | ApiType::Generate => to_json(&rendered[0]),
        }
    }
}

impl SamplingParams<'_> {
    fn new(options: &Options, max_tokens: usize) -> SamplingParams<'_> {
        let Options { sampling, stop, .. } = options;
        SamplingParams {
            n: options.n,
            // Generate cannot only score a prompt.
            max_tokens: max_tokens.max(1),
            min_tokens: options.min_tokens,
            temperature: sampling.temperature,
            top_p: sampling.top_p,
            top_k: sampling.top_k,
            min_p: sampling.min_p,
            presence_penalty: sampling.presence_penalty,
            frequency_penalty: sampling.frequency_penalty,
            repetition_penalty: sampling.repetition_penalty,
            logit_bias: (!sampling.logit_bias.is_empty()).then(|| sampling.logit_bias.iter().copied().collect()),
            seed: sampling.seed,
            stop: &stop.strings,
            stop_token_ids: &stop.token_ids,
            ignore_eos: stop.ignore_eos,
            include_stop_str_in_output: stop.include_in_output,
            skip_special_tokens: options.skip_special_tokens,
            logprobs: options.logprobs,
            prompt_logprobs: options.prompt_logprobs,
            structured_outputs: options.structure.as_ref().map(|structure| &structure.grammar),
        }
    }
}
