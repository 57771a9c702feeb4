//! Choices as token ids, whole or in chunks.

use serde::Serialize;
use serde_json::{Map, Value};

use crate::json::{Object, to_json};
use crate::reply::Extras;
use crate::reply::logprobs::{ChatLogprobs, IdLogprobs, PromptLogprobs};
use crate::{ApiError, Finish, Generated, Header, Options, Output, Reply, StreamEvent, Usage};

pub(crate) const ID_PREFIX: &str = "generate-tokens-";

pub(super) struct GenerateReply {
    extras: Extras,
    logprobs: Option<usize>,
    output_mode: &'static str,
}

#[derive(Serialize)]
struct Envelope<'a, R> {
    request_id: String,
    output_mode: &'static str,
    choices: Vec<Choice<'a>>,
    usage: Option<Usage>,
    prompt_token_ids: Option<&'a [u32]>,
    #[serde(flatten)]
    rest: R,
}

#[derive(Serialize)]
struct WholeFields<'a> {
    model: &'a str,
    created: u64,
    prompt_logprobs: Option<PromptLogprobs<'a>>,
    kv_transfer_params: &'a Option<Map<String, Value>>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    token_ids: &'a [u32],
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
    stop_reason: Option<Value>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Logprobs<'a> {
    Ids(IdLogprobs),
    Text(ChatLogprobs<'a>),
}

impl GenerateReply {
    pub(super) fn new(body: &Object, options: &Options) -> Result<GenerateReply, ApiError> {
        Ok(GenerateReply {
            extras: Extras::read(body, options.prompt_logprobs)?,
            logprobs: options.logprobs,
            output_mode: body.read("output_mode", |mode| mode.one_of(&["tokens", "text"]))?.unwrap_or("tokens"),
        })
    }

    fn choice<'a>(&self, output: &'a Output) -> Choice<'a> {
        let text = (self.output_mode == "text").then_some(output.text.as_str());
        let logprobs = |count| match text {
            Some(_) => Logprobs::Text(ChatLogprobs::new(&output.logprobs, self.extras.token_style)),
            None => Logprobs::Ids(IdLogprobs::new(&output.logprobs, count)),
        };
        Choice {
            index: output.index,
            token_ids: &output.token_ids,
            text,
            logprobs: self.logprobs.map(logprobs),
            finish_reason: output.finish.as_ref().map(Finish::reason),
            stop_reason: output.finish.as_ref().map(Finish::stop_reason),
        }
    }

    /// `rest` holds further top-level fields.
    fn write(&self, header: &Header, outputs: &[Output], usage: Option<Usage>, rest: impl Serialize) -> String {
        to_json(&Envelope {
            request_id: header.id(ID_PREFIX),
            output_mode: self.output_mode,
            choices: outputs.iter().map(|output| self.choice(output)).collect(),
            usage,
            prompt_token_ids: outputs.first().and_then(|output| self.extras.token_ids.of_prompt(output)),
            rest,
        })
    }
}

impl Reply for GenerateReply {
    fn whole(&self, header: &Header, generated: &Generated) -> String {
        let rest = WholeFields {
            model: &header.model,
            created: header.created,
            prompt_logprobs: self.extras.prompt_logprobs(&generated.choices[0]),
            kv_transfer_params: &generated.kv_transfer_params,
        };
        self.write(header, &generated.choices, Some(generated.usage), rest)
    }

    fn chunks(&mut self, header: &Header, output: Output) -> Vec<StreamEvent> {
        let usage = self.extras.chunk_usage(output.usage);
        vec![StreamEvent::plain(self.write(header, &[output], usage, ()))]
    }

    fn close(&mut self, header: &Header, outcome: Result<Usage, ApiError>) -> Vec<StreamEvent> {
        self.extras.close(outcome, |usage| self.write(header, &[], Some(usage), ()))
    }
}
