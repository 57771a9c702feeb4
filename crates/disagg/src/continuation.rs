//! Asking for the rest of a reply with the reply so far in the prompt, as chunked decode and failover do.

use kvloom_api::JsonObject;
use serde_json::json;

use crate::call::asks_for;

/// The settings that depend on where the reply began, between spaces. A grammar, for one, would start over inside its
/// own output.
const POSITIONAL: &str = "structured_outputs guided_json guided_regex guided_choice guided_grammar structural_tag \
    json_schema regex ebnf grammar presence_penalty frequency_penalty echo suffix use_beam_search truncate_prompt_tokens \
    continue_final_message";

/// Whether a reply under these settings can go on from any point in its text.
pub fn can_start_anywhere(settings: &JsonObject) -> bool {
    let format = settings.object("response_format").and_then(|format| format.get::<String>("type"));
    let is_free = |choice: String| choice == "auto" || choice == "none";
    !POSITIONAL.split(' ').any(|name| asks_for(settings, name))
        && format.is_none_or(|format| format == "text")
        && (!asks_for(settings, "n") || settings.get("n") == Some(1.0))
        && settings.get("add_generation_prompt") != Some(false)
        && (!asks_for(settings, "tool_choice") || settings.get("tool_choice").is_some_and(is_free))
}

/// A chat request that goes on from `text`. `None` if its messages cannot be read.
pub fn continued_chat(mut body: JsonObject, text: &str) -> Option<JsonObject> {
    let mut messages: Vec<JsonObject> = body.get("messages")?;
    messages.push(JsonObject::of(json!({"role": "assistant", "content": text})));
    body.set("messages", messages);
    body.set("continue_final_message", true);
    body.set("add_generation_prompt", false);
    Some(body)
}
