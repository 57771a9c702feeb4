//! A model's Jinja chat template, run as Hugging Face transformers runs it.

use kvloom_api::{Conversation, MarkedText};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};

use crate::PromptError;
use crate::dialect::{Dialect, teach};
use crate::marks::Mark;
use crate::tojson::tojson;

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// Marks where the last message ends in the rendered text. Its final space shows whether the template trims.
const END_MARK: &str = "KVLOOM_END_OF_FINAL_MESSAGE ";

pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
    /// `bos_token` and its like.
    special_tokens: Map<String, Value>,
    /// Whether it takes a message's content as a list of parts, as those of vision models do.
    takes_parts: bool,
    pub(crate) dialect: Dialect,
}

impl ChatTemplate {
    /// `source` is one template, or a list of `{"name", "template"}`.
    pub(crate) fn new(
        source: &Value,
        special_tokens: Map<String, Value>,
        takes_parts: bool,
    ) -> Result<ChatTemplate, Error> {
        let mut environment = environment()?;
        for name in [DEFAULT, TOOL_USE] {
            let listed = source.as_array().and_then(|list| list.iter().find(|entry| entry["name"] == name));
            let text = listed.map(|entry| &entry["template"]).or((name == DEFAULT).then_some(source));
            if let Some(text) = text.and_then(Value::as_str) {
                environment.add_template_owned(name, text.to_owned())?;
            }
        }
        let for_tools = environment.get_template(TOOL_USE).or_else(|_| environment.get_template(DEFAULT));
        let dialect = for_tools.map_or(Dialect::Tagged, |template| Dialect::of(template.source()));
        Ok(ChatTemplate { environment, special_tokens, takes_parts, dialect })
    }

    pub(crate) fn mentions(&self, text: &str) -> bool {
        self.environment.get_template(DEFAULT).is_ok_and(|template| template.source().contains(text))
    }

    pub(crate) fn render(&self, conversation: Conversation) -> Result<MarkedText, PromptError> {
        let Conversation {
            mut messages, spans, images, variables, add_generation_prompt, continue_final_message, ..
        } = conversation;
        let mark = Mark::new();
        mark.insert(&mut messages, &spans);
        let for_tools = variables.get("tools").and_then(|_| self.environment.get_template(TOOL_USE).ok());
        let template = for_tools.or_else(|| self.environment.get_template(DEFAULT).ok());
        let template = template.ok_or(PromptError::NoTemplate)?;
        if !template.source().contains("developer") {
            rename_developer(&mut messages);
        }
        if continue_final_message
            && let Some(Value::String(content)) = messages.last_mut().and_then(|last| last.get_mut("content"))
        {
            content.push_str(END_MARK);
        }
        if self.takes_parts {
            into_parts(&mut messages, images.iter().map(|image| mark.follow(image, &spans)));
        }
        if !template.source().contains("tools") {
            let tools = variables.get("tools").and_then(Value::as_array);
            teach(&mut messages, tools.map_or(&[], Vec::as_slice), self.takes_parts);
        }
        let mut context = self.special_tokens.clone();
        context.extend([("tools".into(), Value::Null), ("documents".into(), Value::Null)]);
        context.extend(variables);
        context.insert("messages".into(), messages.into());
        context.insert("add_generation_prompt".into(), json!(add_generation_prompt));
        let text = template.render(Serde(&context)).map_err(|error| PromptError::Template(error.to_string()))?;
        mark.remove(&if continue_final_message { cut_at_mark(text)? } else { text })
    }
}

fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    environment.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
    });
    Ok(environment)
}

pub(crate) fn failure(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// `developer` is OpenAI's newer name for `system`, which most templates have never seen.
fn rename_developer(messages: &mut [Map<String, Value>]) {
    for role in messages.iter_mut().filter_map(|message| message.get_mut("role")).filter(|role| **role == "developer") {
        *role = json!("system");
    }
}

/// `images` has the message of each, and the byte of its content that it stands before, in order.
fn into_parts(messages: &mut [Map<String, Value>], images: impl Iterator<Item = (usize, usize)>) {
    let mut images = images.peekable();
    for (index, message) in messages.iter_mut().enumerate() {
        let (content, mut parts, mut done) = (message["content"].as_str().unwrap_or_default(), Vec::new(), 0);
        let text = |text: &str| json!({"type": "text", "text": text});
        while let Some((_, at)) = images.next_if(|&(message, _)| message == index) {
            parts.extend((done < at).then(|| text(&content[done..at])));
            parts.push(json!({"type": "image"}));
            done = at;
        }
        if done < content.len() || parts.is_empty() {
            parts.push(text(&content[done..]));
        }
        message["content"] = parts.into();
    }
}

fn cut_at_mark(mut text: String) -> Result<String, PromptError> {
    let mark = text.rfind(END_MARK.trim_end()).ok_or(PromptError::CannotContinue)?;
    let end = if text[mark..].starts_with(END_MARK) { mark } else { text[..mark].trim_end().len() };
    text.truncate(end);
    Ok(text)
}
