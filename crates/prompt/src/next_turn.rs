//! How the next prompt of a conversation will start, once the client has sent a reply back.

use kvloom_api::{Conversation, Output};
use serde_json::{Map, Value, json};

use crate::PromptFormat;

/// Stands for the client's next message.
const UNKNOWN: &str = "KVLOOM_NEXT_MESSAGE";
const REASONING_FIELDS: [&str; 2] = ["reasoning", "reasoning_content"];

impl PromptFormat {
    /// The text of the next prompt up to the client's new message: a tool's result after calls, or else the user's.
    ///
    /// Clients differ in whether they send reasoning back. Until the conversation shows which kind this one is, there
    /// is a text for each, if the template renders the two differently. `call_id` gives the id of the call at an index.
    pub fn next_prompts(
        &self,
        conversation: &Conversation,
        reply: &Output,
        call_id: impl Fn(usize) -> String,
    ) -> Vec<String> {
        let earlier = || conversation.messages.iter().filter(|message| message["role"] == "assistant");
        let returns_reasoning = match (reply.reasoning.is_empty(), earlier().next()) {
            (true, _) => &[false][..],
            (false, None) => &[false, true],
            (false, Some(_)) if earlier().any(|message| message.contains_key(REASONING_FIELDS[0])) => &[true],
            (false, Some(_)) => &[false],
        };
        let render = |&with_reasoning: &bool| {
            let mut text = self.render(continued(conversation, reply, with_reasoning, &call_id)?).ok()?.text;
            text.truncate(text.rfind(UNKNOWN)?);
            Some(text)
        };
        let mut texts: Vec<_> = returns_reasoning.iter().filter_map(render).collect();
        texts.dedup();
        texts
    }
}

/// `None` if a call's arguments are not JSON, since there is no telling what a client makes of that.
fn continued(
    conversation: &Conversation,
    reply: &Output,
    with_reasoning: bool,
    call_id: impl Fn(usize) -> String,
) -> Option<Conversation> {
    let message =
        |role: &str, content: &str| Map::from_iter([("role".into(), role.into()), ("content".into(), content.into())]);
    let mut messages = conversation.messages.clone();
    let begun = messages.pop_if(|_| conversation.continue_final_message);
    let begun = begun.as_ref().and_then(|message| message["content"].as_str()).unwrap_or_default();
    let (mut answer, mut next) = (message("assistant", &[begun, &reply.text].concat()), message("user", UNKNOWN));
    if with_reasoning {
        answer.extend(REASONING_FIELDS.map(|field| (field.into(), reply.reasoning.clone().into())));
    }
    if !reply.calls.is_empty() {
        let calls = reply.calls.iter().map(|call| {
            let function =
                json!({"name": call.name, "arguments": serde_json::from_str::<Value>(&call.arguments).ok()?});
            Some(json!({"id": call_id(call.index), "type": "function", "function": function}))
        });
        answer.insert("tool_calls".into(), calls.collect::<Option<Value>>()?);
        next = message("tool", UNKNOWN);
        next.insert("tool_call_id".into(), call_id(0).into());
    }
    messages.extend([answer, next]);
    let variables = conversation.variables.clone();
    Some(Conversation { messages, variables, add_generation_prompt: true, ..Conversation::default() })
}
