//! `/v1/responses`.

mod input;
mod items;
mod output;
mod reply;
pub(crate) mod store;
mod thread;

use self::input::Input;
pub(crate) use self::reply::ID_PREFIX;
use self::reply::ResponsesReply;
use self::thread::Thread;
use crate::json::{Field, Object};
use crate::request::unsupported;
use crate::{ApiError, MaxTokens, Options, Prompt, Reply, Request, TenantResponses, limits};

const UNSUPPORTED: [(&str, &str); 4] = [
    ("previous_input_messages", "a history in Harmony's format"),
    ("conversation", "a stored conversation"),
    ("prompt", "a stored prompt"),
    ("background", "a background response"),
];

pub(crate) fn parse(body: &Object, responses: Option<&TenantResponses>) -> Result<(Request, Box<dyn Reply>), ApiError> {
    unsupported::refuse_switches(body, &UNSUPPORTED)?;
    let thread = Thread::read(body, responses)?;
    let Input { conversation, catalog, structure } = Input::read(body, &thread.items())?;
    let mut options = Options::read(body, max_tokens(body)?, logprobs(body)?)?.for_one_choice();
    options.structure = structure.unwrap_or(options.structure);
    let request = Request::read(body, "input", vec![Prompt::Chat(conversation)], options)?;
    let request = Request { tools: catalog.choose(body)?, recalled_bytes: thread.recalled_bytes, ..request };
    let pending = if body.flag("store", true)? { thread.pending() } else { None };
    let reply = ResponsesReply::new(body, &request.options, catalog.into_spellings(), pending)?;
    Ok((request, Box::new(reply)))
}

/// A request to warm the cache generates nothing.
fn max_tokens(body: &Object) -> Result<Option<MaxTokens>, ApiError> {
    match body.read("prompt_cache_options", Field::object)?.unwrap_or_default().flag("prewarm", false)? {
        true => Ok(Some(MaxTokens { count: 0, param: "prompt_cache_options" })),
        false => MaxTokens::read(body, "max_output_tokens", 1),
    }
}

fn logprobs(body: &Object) -> Result<Option<usize>, ApiError> {
    let count = body.count("top_logprobs", 0..=limits::TOP_LOGPROBS)?.unwrap_or(0);
    let included = body.read("include", Field::free_form)?.unwrap_or_default();
    let asked = included.as_array().is_some_and(|names| names.contains(&"message.output_text.logprobs".into()));
    Ok(asked.then_some(count))
}
