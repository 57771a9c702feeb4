//! A model's Jinja chat template, run as Hugging Face transformers runs it.

mod history;
mod jinja;
mod marks;
mod merge;
mod python;
mod support;
mod tojson;

use kvloom_api::{Conversation, MarkedText};
use minijinja::Error;
use serde_json::{Map, Value};

use self::jinja::Program;
use self::marks::Mark;
use self::support::Support;
pub(crate) use self::tojson::to_json;
use crate::PromptError;
use crate::calls::Dialect;

/// The names that transformers gives to a model's templates.
pub(crate) const DEFAULT: &str = "default";
pub(crate) const TOOL_USE: &str = "tool_use";

/// Marks where the last message ends in the rendered text. Its final space shows whether the template trims.
const END_MARK: &str = "KVLOOM_END_OF_FINAL_MESSAGE ";

pub(crate) struct ChatTemplate {
    program: Program,
    support: Support,
}

impl ChatTemplate {
    pub(crate) fn new(source: &str, special_tokens: Map<String, Value>) -> Result<ChatTemplate, Error> {
        let program = Program { environment: jinja::compile(source)?, source: source.into(), special_tokens };
        Ok(ChatTemplate { support: Support::of(&program), program })
    }

    pub(crate) fn source(&self) -> &str {
        &self.program.source
    }

    /// A conversation in which the assistant calls `f` with `arguments`, as the template alone renders it.
    pub(crate) fn sample_call(&self, arguments: &Value) -> Option<String> {
        support::Samples { program: &self.program, needs_parts: self.support.needs_parts }
            .tool_loop(arguments, "y", None)
    }

    pub(crate) fn render(&self, conversation: Conversation, dialect: &Dialect) -> Result<MarkedText, PromptError> {
        let Conversation {
            mut messages,
            spans,
            images,
            mut variables,
            add_generation_prompt,
            continue_final_message,
            ..
        } = conversation;
        let mark = Mark::new();
        mark.insert(&mut messages, &spans);
        if continue_final_message
            && let Some(Value::String(content)) = messages.last_mut().and_then(|last| last.get_mut("content"))
        {
            content.push_str(END_MARK);
        }
        if self.support.needs_parts || !images.is_empty() {
            history::into_parts(&mut messages, images.iter().map(|image| mark.follow(image, &spans)));
        }
        let tools = variables.get_mut("tools").and_then(Value::as_array_mut).map_or(&mut [][..], Vec::as_mut_slice);
        history::adapt(&mut messages, tools, &self.support, dialect);
        let text = self.program.run(messages.into(), variables, add_generation_prompt);
        let text = text.map_err(|error| PromptError::Template(error.to_string()))?;
        mark.remove(&if continue_final_message { cut_at_mark(text)? } else { text })
    }
}

fn cut_at_mark(mut text: String) -> Result<String, PromptError> {
    let mark = text.rfind(END_MARK.trim_end()).ok_or(PromptError::CannotContinue)?;
    let end = if text[mark..].starts_with(END_MARK) { mark } else { text[..mark].trim_end().len() };
    text.truncate(end);
    Ok(text)
}
