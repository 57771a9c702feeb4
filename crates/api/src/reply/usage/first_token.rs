//! Tells the events that show generated tokens from those that a server may send before it has computed anything.

use serde::Deserialize;

use crate::json::outline::Raw;

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Event<'a> {
    #[serde(rename = "type")]
    kind: Option<&'a str>,
    choices: Vec<Choice<'a>>,
    usage: Raw<'a>,
    /// Every event of SGLang's `/generate` has it, and none comes before the first token.
    meta_info: Raw<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Choice<'a> {
    text: Raw<'a>,
    token_ids: Raw<'a>,
    finish_reason: Raw<'a>,
    delta: Option<Delta<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Delta<'a> {
    role: Raw<'a>,
    content: Raw<'a>,
    reasoning: Raw<'a>,
    reasoning_content: Raw<'a>,
    refusal: Raw<'a>,
    tool_calls: Raw<'a>,
    function_call: Raw<'a>,
}

/// Whether the data of a stream event, of any API, shows that the model has produced a token or finished.
///
/// These do not: a chunk that only names the role, `message_start`, `response.created`, the opening of a content
/// block or an output item, a ping, a usage chunk and an error.
pub fn has_output(data: &[u8]) -> bool {
    serde_json::from_slice(data).is_ok_and(Event::has_output)
}

/// Whether the data of a stream event shows that the prompt has been computed: it has output, or is a closing usage chunk.
pub(super) fn ends_prefill(data: &[u8]) -> bool {
    let is_usage_chunk = |event: &Event| event.usage.is_some() && event.kind.is_none() && event.choices.is_empty();
    serde_json::from_slice(data).is_ok_and(|event| is_usage_chunk(&event) || event.has_output())
}

impl Event<'_> {
    fn has_output(self) -> bool {
        let is_output =
            |kind: &str| kind.ends_with("delta") || matches!(kind, "response.completed" | "response.incomplete");
        self.kind.is_some_and(is_output) || self.meta_info.is_some() || self.choices.into_iter().any(Choice::has_output)
    }
}

impl Choice<'_> {
    fn has_output(self) -> bool {
        let Delta { role, content, reasoning, reasoning_content, refusal, tool_calls, function_call } =
            self.delta.unwrap_or_default();
        // Empty text stands for a token that is held back, such as half a character, unless it comes with the role.
        let has_text = role.is_none() && self.text.or(content).is_some();
        let parts = [
            content,
            reasoning,
            reasoning_content,
            refusal,
            tool_calls,
            function_call,
            self.token_ids,
            self.finish_reason,
        ];
        has_text || parts.into_iter().flatten().any(|part| !matches!(part.get(), r#""""# | "[]"))
    }
}
