//! `/v1/responses`, without the state that OpenAI keeps between requests.

mod input;
mod items;
mod reply;

pub(crate) use reply::ID_PREFIX;
use reply::ResponsesReply;

use crate::json::{Field, Object};
use crate::request::unsupported;
use crate::{ApiError, MaxTokens, Options, Prompt, Reply, Request, limits};

const UNSUPPORTED: [(&str, &str); 5] = [
    ("previous_response_id", "a stored response"),
    ("previous_input_messages", "a stored response"),
    ("conversation", "a stored conversation"),
    ("prompt", "a stored prompt"),
    ("background", "a background response"),
];

pub(crate) fn parse(body: &Object) -> Result<(Request, Box<dyn Reply>), ApiError> {
    refuse(body)?;
    let prompt = Prompt::Chat(input::conversation(body)?);
    let max_tokens = MaxTokens::read(body, "max_output_tokens", 1)?;
    let options = Options::read(body, max_tokens, logprobs(body)?)?.for_one_choice();
    let reply = ResponsesReply::new(body, &options)?;
    Ok((Request::read(body, "input", vec![prompt], options)?, Box::new(reply)))
}

fn refuse(body: &Object) -> Result<(), ApiError> {
    unsupported::refuse_switches(body, &UNSUPPORTED)?;
    unsupported::refuse_unless(body.get("truncation"), &["disabled"], "prompt truncation")
}

fn logprobs(body: &Object) -> Result<Option<usize>, ApiError> {
    let count = body.count("top_logprobs", 0..=limits::TOP_LOGPROBS)?.unwrap_or(0);
    let included = body.read("include", Field::free_form)?.unwrap_or_default();
    let asked = included.as_array().is_some_and(|names| names.contains(&"message.output_text.logprobs".into()));
    Ok(asked.then_some(count))
}
