//! `/v1/completions`.

use serde::Serialize;
use serde_json::{Value, json};

use crate::json::{Field, Object};
use crate::reply::logprobs::{CompletionLogprobs, PromptLogprobs};
use crate::reply::{Extras, Kind};
use crate::{ApiError, Finish, Generated, Header, MaxTokens, Options, Output, Prompt, Reply, Request};
use crate::{StreamEvent, Usage, limits};

pub(crate) const ID_PREFIX: &str = "cmpl-";

const KIND: Kind = Kind { id_prefix: ID_PREFIX, object: "text_completion" };
const DEFAULT_MAX_TOKENS: usize = 16;

pub(crate) fn parse(body: &Object) -> Result<(Request, Box<dyn Reply>), ApiError> {
    let prompts = body.read("prompt", prompts)?;
    let prompts = prompts.ok_or_else(|| ApiError::bad_value("prompt", "`prompt` is required."))?;
    let echo = body.flag("echo", false)?;
    // With `echo`, generating nothing is still useful: it scores the prompt.
    let max_tokens = MaxTokens::read(body, "max_tokens", usize::from(!echo))?;
    let max_tokens = max_tokens.unwrap_or(MaxTokens { count: DEFAULT_MAX_TOKENS, param: "max_tokens" });
    let logprobs = body.count("logprobs", 0..=limits::TOP_LOGPROBS)?;
    let mut options = Options::read(body, Some(max_tokens), logprobs)?;
    let extras = Extras::read(body, options.prompt_logprobs)?;
    if echo {
        options.prompt_logprobs = options.prompt_logprobs.max(logprobs);
    }
    let mut request = Request::read(body, "prompt", prompts, options)?;
    // As in vLLM, a client that asks for token ids gets the prompt as ids alone.
    request.echo = echo && !extras.token_ids.asked;
    let offsets = vec![0; request.prompts.len() * request.options.n];
    Ok((request, Box::new(CompletionsReply { extras, echo, logprobs, offsets })))
}

fn prompts(field: &Field) -> Result<Vec<Prompt>, ApiError> {
    prompts_by(field, limits::CHOICES, prompt)
}

/// One prompt, or a list of up to `limit`, each read by `prompt`.
pub(crate) fn prompts_by(
    field: &Field,
    limit: usize,
    prompt: impl Fn(&Field) -> Result<Prompt, ApiError>,
) -> Result<Vec<Prompt>, ApiError> {
    let items = field.text().strip_prefix('[').map(str::trim_start);
    if items.is_some_and(|items| items.starts_with(['"', '['])) {
        field.list(limit)?.iter().map(prompt).collect()
    } else {
        Ok(vec![prompt(field)?])
    }
}

pub(crate) fn prompt(field: &Field) -> Result<Prompt, ApiError> {
    let prompt = if field.is_string() {
        Some(field.string()?).filter(|text| !text.is_empty()).map(Prompt::Text)
    } else if field.text().starts_with('[') {
        Some(field.token_ids()?).filter(|ids| !ids.is_empty()).map(Prompt::Tokens)
    } else {
        return Err(field.wrong_type("a string, a list of token ids, or a list of either"));
    };
    prompt.ok_or_else(|| field.invalid("must not be empty"))
}

struct CompletionsReply {
    extras: Extras,
    echo: bool,
    logprobs: Option<usize>,
    /// For each streamed choice, the `text_offset` of its next token.
    offsets: Vec<usize>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    text: String,
    logprobs: Option<CompletionLogprobs<'a>>,
    finish_reason: Option<&'static str>,
    stop_reason: Option<Value>,
    token_ids: Option<&'a [u32]>,
    prompt_logprobs: Option<PromptLogprobs<'a>>,
    prompt_token_ids: Option<&'a [u32]>,
}

impl CompletionsReply {
    fn choice<'a>(&self, output: &'a Output, offset: &mut usize) -> Choice<'a> {
        let echoed = output.prompt.as_ref().filter(|_| self.echo && !output.was_declined());
        let style = self.extras.token_style;
        Choice {
            index: output.index,
            text: [echoed.map_or("", |prompt| &prompt.text), &output.text].concat(),
            logprobs: self.logprobs.map(|n| CompletionLogprobs::new(echoed, &output.logprobs, n, style, offset)),
            finish_reason: output.finish.as_ref().map(Finish::reason),
            stop_reason: output.finish.as_ref().map(Finish::stop_reason),
            token_ids: self.extras.token_ids.of_output(output),
            prompt_logprobs: self.extras.prompt_logprobs(output),
            prompt_token_ids: self.extras.token_ids.of_prompt(output),
        }
    }
}

impl Reply for CompletionsReply {
    fn whole(&self, header: &Header, generated: &Generated) -> String {
        let choices: Vec<_> = generated.choices.iter().map(|output| self.choice(output, &mut 0)).collect();
        let rest = json!({"kv_transfer_params": generated.kv_transfer_params});
        KIND.write(header, &choices, Some(generated.usage), rest)
    }

    fn chunks(&mut self, header: &Header, output: Output) -> Vec<StreamEvent> {
        let mut offset = self.offsets[output.index];
        let choice = self.choice(&output, &mut offset);
        self.offsets[output.index] = offset;
        vec![StreamEvent::plain(KIND.write(header, &[choice], self.extras.chunk_usage(output.usage), ()))]
    }

    fn close(&mut self, header: &Header, outcome: Result<Usage, ApiError>) -> Vec<StreamEvent> {
        self.extras.close(outcome, |usage| KIND.write::<()>(header, &[], Some(usage), ()))
    }
}
