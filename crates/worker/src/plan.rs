//! Fits a request to the served model: its name, its tokens and its context.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use kvloom_api::{ApiError, Conversation, MarkedText, Options, Prompt, PromptInfo, Request, Speaker, limits};
use kvloom_engine::Constraint;
use kvloom_prompt::{PromptError, Reasoning, Sorter};

use crate::encoded::Encoded;
use crate::images::{self, PlannedImage};
use crate::structure::{Fault, Grammars};
use crate::{State, ahead};

/// A prompt's last tokens, among which a template may open reasoning.
const GENERATION_PROMPT_TOKENS: usize = 16;

/// A request that is ready for the engine.
pub(crate) struct Plan {
    pub(crate) prompts: Vec<PlannedPrompt>,
    /// Its prompts have moved to `prompts`.
    pub(crate) request: Request,
    pub(crate) grammar_fault: Fault,
}

pub(crate) struct PlannedPrompt {
    /// Its logprobs are still to come.
    pub(crate) info: PromptInfo,
    pub(crate) spans: Vec<Range<usize>>,
    pub(crate) images: Vec<PlannedImage>,
    /// The client's limit, cut to the context that the prompt leaves, as vLLM cuts it.
    pub(crate) max_tokens: usize,
    /// Each choice starts with a copy.
    pub(crate) sorter: Sorter,
    pub(crate) constraint: Option<Arc<dyn Constraint>>,
    /// The conversation, if its next turn can be worked out from it and the reply.
    pub(crate) history: Option<Conversation>,
}

/// One sequence of a request.
pub(crate) struct Slot<'a> {
    /// The choice's index in the reply.
    pub(crate) index: usize,
    pub(crate) prompt_index: usize,
    pub(crate) prompt: &'a PlannedPrompt,
    /// Its number among those of its prompt.
    pub(crate) choice: usize,
}

impl Plan {
    pub(crate) fn slots(&self) -> impl Iterator<Item = Slot<'_>> {
        let n = self.request.options.n;
        let slot =
            move |index| Slot { index, prompt_index: index / n, prompt: &self.prompts[index / n], choice: index % n };
        (0..self.prompts.len() * n).map(slot)
    }

    /// Tokenizes, so it takes time in proportion to the prompts.
    pub(crate) fn new(state: &State, mut request: Request) -> Result<Plan, ApiError> {
        check_model(state, request.model.as_ref())?;
        request.options.sampling.fall_back_on(state.prompts.sampling_defaults());
        let grammars = Grammars::compile(&state.prompts, &mut request)?;
        let prompts = std::mem::take(&mut request.prompts).into_iter();
        let prompts =
            prompts.map(|prompt| plan_prompt(state, &mut request, &grammars, prompt)).collect::<Result<Vec<_>, _>>()?;
        check_prompt_logprobs(&prompts, &request.options)?;
        Ok(Plan { prompts, request, grammar_fault: grammars.fault })
    }
}

pub(crate) fn check_model(state: &State, model: Option<&String>) -> Result<(), ApiError> {
    check_name(&state.options.model_names, model)
}

pub(crate) fn check_name(served: &[String], model: Option<&String>) -> Result<(), ApiError> {
    model.filter(|model| !served.contains(model)).map_or(Ok(()), |model| Err(ApiError::unknown_model(model, served)))
}

/// `admit` sees the text before it is tokenized.
pub(crate) fn encode(
    state: &State,
    prompt: Prompt,
    param: &str,
    add_special_tokens: bool,
    admit: impl FnOnce(&str) -> Result<(), ApiError>,
) -> Result<Encoded, ApiError> {
    let refused = |error: PromptError| ApiError::bad_value(param, error.to_string());
    let auto = state.options.auto_spans.as_ref();
    let marked = match prompt {
        Prompt::Tokens(ids) => return Ok(Encoded { ids, spans: Vec::new(), text: None }),
        Prompt::Text(text) => {
            MarkedText { spans: auto.map_or_else(Vec::new, |auto| auto.find(&text, Speaker::User)), text }
        }
        Prompt::Chat(mut conversation) => {
            auto.inspect(|auto| auto.mark(&mut conversation));
            state.prompts.render(conversation).map_err(refused)?
        }
    };
    admit(&marked.text)?;
    if marked.spans.len() > limits::SPANS {
        let message = format!("The prompt has {} spans, above the limit of {}.", marked.spans.len(), limits::SPANS);
        return Err(ApiError::bad_value(param, message));
    }
    let (ids, spans) = state.prompts.tokenizer().encode_marked(&marked, add_special_tokens).map_err(refused)?;
    Ok(Encoded { ids, spans, text: Some(marked.text) })
}

fn plan_prompt(
    state: &State,
    request: &mut Request,
    grammars: &Grammars,
    prompt: Prompt,
) -> Result<PlannedPrompt, ApiError> {
    let tokenizer = state.prompts.tokenizer();
    let conversation = if let Prompt::Chat(conversation) = &prompt { Some(conversation) } else { None };
    let is_chat = conversation.is_some();
    let budget = request.options.thinking_budget.or_else(|| state.prompts.effort_budget(conversation?));
    let history = conversation.filter(|conversation| ahead::may_go_on(request, conversation)).cloned();
    let admit = |text: &str| check_length(state, text);
    let mut encoded = encode(state, prompt, request.prompt_param, request.add_special_tokens, admit)?;
    if encoded.text.is_none() {
        encoded.spans = request.token_spans.clone();
    }
    let salt = request.options.cache_salt.as_deref();
    let images = images::place(state, &mut request.media, salt, request.prompt_param, &mut encoded)?;
    let Encoded { ids, spans, text } = encoded;
    let max_tokens = output_budget(ids.len(), &request.options, state.engine.info().max_model_len)?;
    let has_grammar = request.options.structure.is_some();
    let reasoning = match &text {
        Some(_) if !is_chat => Reasoning::Never,
        Some(text) if has_grammar => state.prompts.reasoning_before_grammar(text, true),
        Some(text) => state.prompts.reasoning(text),
        // Tokens may be a rendered conversation.
        None => {
            let ending = tokenizer.decode(&ids[ids.len().saturating_sub(GENERATION_PROMPT_TOKENS)..], false);
            state.prompts.reasoning_before_grammar(&ending, false)
        }
    };
    // A reply that must have a form keeps room for it.
    let constraint = grammars.constraint(&state.prompts, reasoning, budget.or(has_grammar.then_some(max_tokens / 2)));
    let sorter = state.prompts.sorter(request.tools.as_ref(), if is_chat { reasoning } else { Reasoning::Never });
    let text = if request.echo { text.unwrap_or_else(|| tokenizer.decode(&ids, false)) } else { String::new() };
    let first_token = ids.first().map(|&id| tokenizer.token_bytes(id).clone()).unwrap_or_default();
    let info = PromptInfo { token_ids: ids.into(), text: text.into(), first_token, logprobs: Vec::new() };
    Ok(PlannedPrompt { history, info, spans, images, max_tokens, sorter, constraint })
}

pub(crate) fn check_length(state: &State, text: &str) -> Result<(), ApiError> {
    let (tokenizer, context) = (state.prompts.tokenizer(), state.engine.info().max_model_len);
    let fewest = tokenizer.fewest_tokens(text);
    if fewest > context {
        let fault = format!("the prompt's {} bytes make at least {fewest} input tokens", text.len());
        return Err(too_long("input_text", context, fault));
    }
    Ok(())
}

fn output_budget(prompt_tokens: usize, options: &Options, context: usize) -> Result<usize, ApiError> {
    let room = context.saturating_sub(prompt_tokens);
    if room == 0 {
        return Err(prompt_too_long(prompt_tokens, context));
    }
    if options.min_tokens > room {
        let fault = format!("the prompt has {prompt_tokens} tokens and `min_tokens` is {}", options.min_tokens);
        return Err(too_long("min_tokens", context, fault));
    }
    Ok(options.max_tokens.map_or(room, |max| max.count.min(room)))
}

fn check_prompt_logprobs(prompts: &[PlannedPrompt], options: &Options) -> Result<(), ApiError> {
    let Some(alternatives) = options.prompt_logprobs else { return Ok(()) };
    let tokens: usize = prompts.iter().map(|prompt| prompt.info.token_ids.len()).sum();
    let (entries, limit) = (tokens * options.n * (alternatives + 1), limits::PROMPT_LOGPROB_ENTRIES);
    if entries > limit {
        let message = format!("The reply would hold {entries} prompt logprobs, above the limit of {limit}.");
        return Err(ApiError::bad_value("prompt_logprobs", message));
    }
    Ok(())
}

/// Claude Code compacts its history when it reads "prompt is too long: N tokens > M".
pub(crate) fn prompt_too_long(prompt_tokens: usize, context: usize) -> ApiError {
    let most = context - 1;
    let fault = format!("the prompt is too long: {prompt_tokens} tokens > {most}, which leaves no room for output");
    too_long("input_tokens", context, fault)
}

/// Clients recognise this error by the words "maximum context length".
fn too_long(param: &str, context: usize, fault: impl Display) -> ApiError {
    ApiError::bad_value(param, format!("This model's maximum context length is {context} tokens, but {fault}."))
}
