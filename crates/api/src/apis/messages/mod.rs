//! `/v1/messages`, Anthropic's API.

pub mod count_tokens;
mod errors;
mod reply;
mod turns;

pub(crate) use errors::envelope;
pub(crate) use reply::ID_PREFIX;
use reply::MessagesReply;

use crate::json::Object;
use crate::request::options::stop_strings;
use crate::request::unsupported;
use crate::{ApiError, MaxTokens, Options, Prompt, Reply, Request};

pub(crate) fn parse(body: &Object) -> Result<(Request, Box<dyn Reply>), ApiError> {
    refuse(body)?;
    let (conversation, catalog) = turns::conversation(body)?;
    body.require("max_tokens")?;
    // With no tokens to generate, a request warms the cache.
    let mut options = Options::read(body, MaxTokens::read(body, "max_tokens", 0)?, None)?.for_one_choice();
    if let Some(strings) = body.read("stop_sequences", stop_strings)? {
        options.stop.strings = strings;
    }
    let request = Request::read(body, "messages", vec![Prompt::Chat(conversation)], options)?;
    Ok((Request { tools: catalog.choose(body)?, ..request }, Box::new(MessagesReply::new(body)?)))
}

fn refuse(body: &Object) -> Result<(), ApiError> {
    body.read("thinking", |thinking| thinking.object()?.require("type"))?;
    // A client that is told of no error takes a new thread to be stored, and sends only its next turn.
    unsupported::refuse_switches(body, &[("compaction", "a compaction block"), ("thread", "a stored thread")])
}
