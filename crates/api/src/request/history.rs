//! Gathers a conversation from the blocks or items of an API, which come one at a time.

use serde_json::{Map, Value};

use crate::json::{Field, Object};
use crate::request::content::{Part, left_out, result_parts};
use crate::request::message::Message;
use crate::request::reasoning;
use crate::request::tools::Catalog;
use crate::{ApiError, Conversation};

pub(crate) struct History {
    pub(crate) catalog: Catalog,
    messages: Vec<Message>,
    /// The assistant's message that the next pieces may still join.
    open: Option<AssistantTurn>,
    /// What the request has said so far of reasoning, as template variables.
    variables: Map<String, Value>,
}

#[derive(Default)]
struct AssistantTurn {
    reasoning: Option<String>,
    parts: Vec<Part>,
    calls: Vec<Value>,
}

impl History {
    pub(crate) fn new(body: &Object) -> Result<History, ApiError> {
        let mut history =
            History { catalog: Catalog::read(body)?, messages: Vec::new(), open: None, variables: Map::new() };
        history.configure(body)?;
        Ok(history)
    }

    /// Takes what `holder` says of reasoning, in place of anything said before.
    pub(crate) fn configure(&mut self, holder: &Object) -> Result<(), ApiError> {
        reasoning::set_variables(holder, &mut self.variables)
    }

    pub(crate) fn push(&mut self, message: Option<Message>) {
        self.end_turn();
        self.messages.extend(message);
    }

    /// A system message, unless `text` is empty.
    pub(crate) fn tell(&mut self, text: String) {
        if !text.is_empty() {
            self.push(Message::unbilled("system", vec![Part::plain(text)]));
        }
    }

    pub(crate) fn reasoning(&mut self, text: &str) {
        *self.turn().reasoning.get_or_insert_default() += text;
    }

    pub(crate) fn assistant_parts(&mut self, parts: impl IntoIterator<Item = Part>) {
        self.turn().parts.extend(parts);
    }

    pub(crate) fn call(&mut self, call: Value) {
        self.turn().calls.push(call);
    }

    /// The result of a tool that the client ran.
    pub(crate) fn result(&mut self, call_id: String, content: Option<Field>) -> Result<(), ApiError> {
        let parts = content.map(|content| result_parts(&content, &mut self.catalog)).transpose()?;
        self.push(Some(Message::tool_result(call_id, parts.unwrap_or_default())));
        Ok(())
    }

    pub(crate) fn text_result(&mut self, call_id: String, text: String) {
        self.push(Some(Message::tool_result(call_id, vec![Part::plain(text)])));
    }

    /// The result of a tool that another server ran, in a shape of that tool's own: its JSON, less what is opaque.
    pub(crate) fn hosted_result(&mut self, call_id: String, content: &Field) {
        let text = match content.free_form() {
            Ok(Value::String(text)) => text,
            Ok(mut result) => {
                drop_opaque(&mut result);
                result.to_string()
            }
            Err(_) => left_out("A large result"),
        };
        self.text_result(call_id, text);
    }

    /// Ends the assistant's message if it has text and awaits no result, so that what follows is another.
    pub(crate) fn end_spoken_turn(&mut self) {
        if self.open.as_ref().is_some_and(|turn| !turn.parts.is_empty() && turn.calls.is_empty()) {
            self.end_turn();
        }
    }

    pub(crate) fn end_turn(&mut self) {
        let message = |turn: AssistantTurn| Message::new("assistant", turn.parts).with(turn.reasoning, turn.calls);
        self.messages.extend(self.open.take().map(message));
    }

    /// Puts a summary in place of all messages but the opening system messages.
    pub(crate) fn summarize(&mut self, summary: String) {
        let kept = self.messages.iter().take_while(|message| message.fields["role"] == "system").count();
        self.messages.truncate(kept);
        self.open = None;
        self.push(Some(Message::new("user", vec![Part::plain(summary)])));
    }

    /// Whether the last message is the assistant's, and makes no call.
    pub(crate) fn ends_in_assistant_text(&mut self) -> bool {
        self.end_turn();
        let last = self.messages.last().map(|last| &last.fields);
        last.is_some_and(|last| last["role"] == "assistant" && !last.contains_key("tool_calls"))
    }

    /// `list` is the field that held the messages, and `unfinished` is whether the API would continue the last one.
    pub(crate) fn finish(
        mut self,
        body: &Object,
        list: &str,
        unfinished: bool,
    ) -> Result<(Conversation, Catalog), ApiError> {
        self.end_turn();
        if self.messages.is_empty() {
            return Err(ApiError::bad_value(list, format!("`{list}` holds no message that a model can read.")));
        }
        let mut conversation = Conversation::read(body, self.messages, unfinished)?;
        if !self.catalog.listed().is_empty() {
            conversation.variables.insert("tools".into(), self.catalog.listed().into());
        }
        for (name, value) in self.variables {
            conversation.variables.entry(name).or_insert(value);
        }
        Ok((conversation, self.catalog))
    }

    fn turn(&mut self) -> &mut AssistantTurn {
        self.open.get_or_insert_default()
    }
}

/// Removes encrypted members and the data of files.
fn drop_opaque(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_opaque),
        Value::Object(members) => {
            let is_file = members.get("type").is_some_and(|kind| kind == "base64");
            members.retain(|name, _| !(name.starts_with("encrypted_") || is_file && name == "data"));
            members.values_mut().for_each(drop_opaque);
        }
        _ => {}
    }
}
