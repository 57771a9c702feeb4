//! OpenAI's custom tools, whose calls are free text. The model sees a function with one string argument.

use serde_json::{Map, Value, json};

use crate::ApiError;
use crate::json::{Field, Object};

pub(super) const ARGUMENT: &str = "input";

/// The schema of the function. The tool's grammar is told to the model, and not enforced.
pub(super) fn parameters(tool: &Object) -> Result<Value, ApiError> {
    let format = tool.read("format", Field::object)?.unwrap_or_default();
    let grammar = format.read("grammar", Field::object)?.unwrap_or(format);
    let mut input = json!({"type": "string"});
    if let Some(definition) = grammar.read("definition", Field::string)? {
        let syntax = grammar.require("syntax")?.string()?;
        input["description"] = format!("Text that fits this {syntax} grammar:\n{definition}").into();
    }
    Ok(json!({"type": "object", "properties": {ARGUMENT: input}, "required": [ARGUMENT]}))
}

/// Takes a call's text out of its arguments as they come.
#[derive(Default)]
pub(crate) struct CustomInput {
    arguments: String,
    /// The bytes of `arguments` that have been read.
    read: usize,
    state: State,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Before,
    Inside,
    After,
    /// The arguments do not start as the schema has them, so the text is known only at their end.
    Irregular,
}

impl CustomInput {
    pub(crate) fn of(arguments: &str) -> String {
        let mut input = CustomInput::default();
        input.push(arguments) + &input.finish()
    }

    /// The text that `piece` settles.
    pub(crate) fn push(&mut self, piece: &str) -> String {
        self.arguments += piece;
        if self.state == State::Before {
            self.open();
        }
        let mut text = String::new();
        while self.state == State::Inside {
            let rest = &self.arguments[self.read..];
            let plain = rest.find(['"', '\\']).unwrap_or(rest.len());
            text += &rest[..plain];
            self.read += plain;
            if rest[plain..].starts_with('"') {
                self.state = State::After;
            } else if let Some(escape) = escape(&rest[plain..]) {
                text += &serde_json::from_str(&format!("\"{escape}\"")).unwrap_or_else(|_| escape.to_owned());
                self.read += escape.len();
            } else {
                break;
            }
        }
        text
    }

    /// The rest of the text, once the call has ended. A lone string under another name counts as the text, and any
    /// other object is the text itself.
    pub(crate) fn finish(&self) -> String {
        let members = serde_json::from_str::<Map<String, Value>>(&self.arguments);
        let (State::Irregular, Ok(members)) = (self.state, members) else { return String::new() };
        match members.get(ARGUMENT).or(members.values().next().filter(|_| members.len() == 1)) {
            Some(Value::String(text)) => text.clone(),
            _ if members.is_empty() => String::new(),
            _ => self.arguments.clone(),
        }
    }

    fn open(&mut self) {
        let mut rest = self.arguments.as_str();
        for token in ["{", &format!("\"{ARGUMENT}\""), ":", "\""] {
            rest = rest.trim_start();
            match rest.strip_prefix(token) {
                Some(after) => rest = after,
                None if token.starts_with(rest) => return,
                None => return self.state = State::Irregular,
            }
        }
        (self.read, self.state) = (self.arguments.len() - rest.len(), State::Inside);
    }
}

/// The escape that `text` starts with, if all of it has come. A surrogate pair is one escape.
fn escape(text: &str) -> Option<&str> {
    let is_unit = |unit: &[u8]| unit.starts_with(br"\u") && unit[2..].iter().all(u8::is_ascii_hexdigit);
    let (bytes, letter) = (text.as_bytes(), text.chars().nth(1)?);
    let length = match bytes {
        _ if letter != 'u' || !is_unit(bytes.get(..6)?) => 1 + letter.len_utf8(),
        [_, _, b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..]
            if *bytes.get(6)? == b'\\' && is_unit(bytes.get(6..12)?) =>
        {
            12
        }
        _ => 6,
    };
    Some(&text[..length])
}
