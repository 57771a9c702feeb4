//! `/v1/responses`, without the state that OpenAI keeps between requests.

mod reply;

use reply::ResponsesReply;

use crate::conversation::turns;
use crate::json::{Field, Object};
use crate::message::{Message, parts};
use crate::{ApiError, Conversation, MaxTokens, Options, Prompt, Reply, Request, limits, unsupported};

pub(crate) const ID_PREFIX: &str = "resp_";

const UNSUPPORTED: [(&str, &str); 6] = [
    ("previous_response_id", "a stored response"),
    ("previous_input_messages", "a stored response"),
    ("conversation", "a stored conversation"),
    ("prompt", "a stored prompt"),
    ("background", "a background response"),
    ("tools", "tool use"),
];

pub(crate) fn parse(body: &Object) -> Result<(Request, Box<dyn Reply>), ApiError> {
    refuse(body)?;
    let prompt = Prompt::Chat(conversation(body)?);
    let max_tokens = MaxTokens::read(body, "max_output_tokens", 1)?;
    let options = Options::read(body, max_tokens, logprobs(body)?)?.for_one_choice();
    let reply = ResponsesReply::new(body, &options)?;
    Ok((Request::read(body, "input", vec![prompt], options)?, Box::new(reply)))
}

fn refuse(body: &Object) -> Result<(), ApiError> {
    unsupported::refuse_switches(body, &UNSUPPORTED)?;
    unsupported::refuse_forced_call(body.get("tool_choice"))?;
    unsupported::refuse_unless(body.get("truncation"), &["disabled"], "prompt truncation")?;
    unsupported::refuse_structured_output(body.read("text", Field::object)?.and_then(|text| text.get("format")))
}

fn conversation(body: &Object) -> Result<Conversation, ApiError> {
    let input = body.require("input")?;
    let items = if input.is_string() {
        vec![Item { message: Message::plain("user", input.string()?), unfinished: false }]
    } else {
        turns(&input, item)?
    };
    let unfinished = items.last().is_some_and(|item| item.unfinished);
    let instructions = body.read("instructions", Field::string)?.filter(|text| !text.is_empty());
    let system = instructions.map(|text| Message::plain("system", text));
    Conversation::read(body, system.into_iter().chain(items.into_iter().map(|item| item.message)).collect(), unfinished)
}

struct Item {
    message: Message,
    /// An output that was cut short and is sent back.
    unfinished: bool,
}

fn item(item: &Object) -> Result<Item, ApiError> {
    if let Some(kind) = item.get("type")
        && kind.string()? != "message"
    {
        return Err(unsupported::kind(&kind));
    }
    let role = item.require("role")?.one_of(&["user", "assistant", "system", "developer"])?;
    let status = item.read("status", Field::string)?;
    Ok(Item {
        message: Message::new(role, parts(&item.require("content")?)?),
        unfinished: role == "assistant" && matches!(status.as_deref(), Some("in_progress" | "incomplete")),
    })
}

fn logprobs(body: &Object) -> Result<Option<usize>, ApiError> {
    let count = body.count("top_logprobs", 0..=limits::TOP_LOGPROBS)?.unwrap_or(0);
    let included = body.read("include", Field::free_form)?.unwrap_or_default();
    let asked = included.as_array().is_some_and(|names| names.contains(&"message.output_text.logprobs".into()));
    Ok(asked.then_some(count))
}
