//! How the next prompt of a conversation will start, once the client has sent a reply back.

use kvloom_api::{Conversation, MarkedText, Output};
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
    ) -> Vec<MarkedText> {
        let earlier = || conversation.messages.iter().filter(|message| message["role"] == "assistant");
        let returns_reasoning = match (reply.reasoning.is_empty(), earlier().next()) {
            (true, _) => &[false][..],
            (false, None) => &[false, true],
            (false, Some(_)) if earlier().any(|message| message.contains_key(REASONING_FIELDS[0])) => &[true],
            (false, Some(_)) => &[false],
        };
        let render = |&with_reasoning: &bool| {
            let mut marked = self.render(continued(conversation, reply, with_reasoning, &call_id)?).ok()?;
            marked.text.truncate(marked.text.rfind(UNKNOWN)?);
            marked.spans.retain(|span| span.end <= marked.text.len());
            Some(marked)
        };
        let mut texts: Vec<_> = returns_reasoning.iter().filter_map(render).collect();
        texts.dedup();
        texts
    }

    /// The tokens between a user's message and the reply to it, as far as they are the same whether that reply is yet
    /// to come or is history. None if the template has no such tokens.
    pub(crate) fn find_reply_opener(&self) -> Option<Vec<u32>> {
        let asked = Conversation {
            messages: vec![message("user", "KVLOOM_QUESTION")],
            add_generation_prompt: true,
            ..Conversation::default()
        };
        let answered = continued(&asked, &Output { text: "x".into(), ..Output::default() }, false, |_| String::new())?;
        let [asked, answered] = [asked, answered].map(|conversation| {
            let text = self.render(conversation).ok()?.text;
            self.tokenizer().encode(text.split_once("KVLOOM_QUESTION")?.1, false).ok()
        });
        let common = asked?.into_iter().zip(answered?).take_while(|(asked, answered)| asked == answered);
        // What comes before the first special token depends on the message, or on its role.
        let common: Vec<_> = common.map(|(id, _)| id).collect();
        let first = common.iter().position(|&id| self.tokenizer().is_special(id)).unwrap_or(0);
        Some(common[first..].to_vec()).filter(|opener| !opener.is_empty())
    }

    /// The token with which the chat template starts a prompt.
    pub fn first_token(&self) -> Option<u32> {
        let asked = Conversation { messages: vec![message("user", "x")], ..Conversation::default() };
        self.tokenizer().encode(&self.render(asked).ok()?.text, false).ok()?.first().copied()
    }
}

fn message(role: &str, content: &str) -> Map<String, Value> {
    Map::from_iter([("role".into(), role.into()), ("content".into(), content.into())])
}

/// `None` if a call's arguments are not JSON, since there is no telling what a client makes of that.
fn continued(
    conversation: &Conversation,
    reply: &Output,
    with_reasoning: bool,
    call_id: impl Fn(usize) -> String,
) -> Option<Conversation> {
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
    let (variables, spans) = (conversation.variables.clone(), conversation.spans.clone());
    Some(Conversation { messages, variables, spans, add_generation_prompt: true, ..Conversation::default() })
}
