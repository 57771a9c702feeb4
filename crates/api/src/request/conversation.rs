//! A conversation in the form that chat templates expect, whichever API carried it.

use serde_json::{Map, Value};

use crate::json::{Field, Object};
use crate::request::message::Message;
use crate::{ApiError, Passage, limits};

/// What a chat template renders.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// Each has a string `role` and a string `content`.
    pub messages: Vec<Map<String, Value>>,
    /// What the client marked as spans, in order.
    pub spans: Vec<Passage>,
    /// What it sent as documents without marking them, in order.
    pub documents: Vec<Passage>,
    /// Where its images stand, in order. Each passage is empty.
    pub images: Vec<Passage>,
    /// Their URLs, until the request's [`crate::Media`] takes them.
    pub image_urls: Vec<String>,
    /// Further template variables, `tools` among them.
    pub variables: Map<String, Value>,
    /// Open a turn for the assistant after the last message.
    pub add_generation_prompt: bool,
    /// End the prompt inside the last message, so that the model continues it.
    pub continue_final_message: bool,
}

impl Conversation {
    /// In chat's form.
    pub fn tools(&self) -> &[Value] {
        self.variables.get("tools").and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    /// Adds vLLM's template controls to `messages`. `unfinished` is whether the API would continue the last one.
    pub(crate) fn read(body: &Object, messages: Vec<Message>, unfinished: bool) -> Result<Conversation, ApiError> {
        let continue_final_message = body.flag("continue_final_message", unfinished)?;
        let add_generation_prompt = body.flag("add_generation_prompt", !continue_final_message)?;
        if continue_final_message && add_generation_prompt {
            let message = "`continue_final_message` and `add_generation_prompt` cannot both be true.";
            return Err(ApiError::bad_value("continue_final_message", message));
        }
        let mut conversation = Conversation {
            variables: variables(body)?,
            add_generation_prompt,
            continue_final_message,
            ..Self::default()
        };
        for (message, Message { fields, spans, documents, images }) in messages.into_iter().enumerate() {
            conversation.messages.push(fields);
            conversation.spans.extend(spans.into_iter().map(|bytes| Passage { message, bytes }));
            conversation.documents.extend(documents.into_iter().map(|bytes| Passage { message, bytes }));
            for (at, url) in images {
                conversation.images.push(Passage { message, bytes: at..at });
                conversation.image_urls.push(url);
            }
        }
        Ok(conversation)
    }
}

fn variables(body: &Object) -> Result<Map<String, Value>, ApiError> {
    let mut variables = body.read("chat_template_kwargs", Field::free_form_object)?.unwrap_or_default();
    if let Some(field) = body.get("documents") {
        let list @ Value::Array(_) = field.free_form()? else { return Err(field.wrong_type("a list")) };
        variables.insert("documents".into(), list);
    }
    Ok(variables)
}

/// The entries of a list of messages, which must not be empty.
pub(crate) fn turns<'a>(list: &Field<'a>) -> Result<Vec<Field<'a>>, ApiError> {
    let turns = list.list(limits::MESSAGES)?;
    if turns.is_empty() { Err(list.invalid("must not be empty")) } else { Ok(turns) }
}
