//! Builds a grammar in Lark's notation. Its methods return expressions, which other rules can use.

use std::fmt::Write;

use kvloom_api::{Function, Grammar};
use serde_json::Value;

use super::schema::{Kind, Schema};
use crate::grammar::{CALLS_HEADING, pattern_to_lark, with_layout};
use crate::{PromptError, Tokenizer};

/// A small schema can make a large grammar, since each value that has a `$ref` takes a copy of the whole.
const MAX_BYTES: usize = 8 << 20;
const NOTHING: &str = r#""""#;

pub(super) struct Rules<'t> {
    tokenizer: &'t Tokenizer,
    text: String,
    names: usize,
}

/// Exactly `text`, in any ordinary tokens.
pub(super) fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// A run of `character`s with the length and the pattern that `schema` asks for.
fn characters(schema: Schema, character: &str) -> String {
    let (least, most) = schema.bounds("Length");
    let text = format!("/{character}{{{least},{}}}/", most.map_or_else(String::new, |most| most.to_string()));
    schema.pattern().map_or(text.clone(), |pattern| format!("({text} & /{}/)", pattern_to_lark(pattern)))
}

impl<'t> Rules<'t> {
    pub(super) fn new(tokenizer: &'t Tokenizer) -> Rules<'t> {
        Rules { tokenizer, text: String::new(), names: 0 }
    }

    pub(super) fn finish(self, start: &str) -> Result<Grammar, PromptError> {
        if self.is_full() {
            return Err(PromptError::Grammar(format!("the tools make a grammar of more than {} MiB", MAX_BYTES >> 20)));
        }
        Ok(Grammar::Rules(format!("{CALLS_HEADING}start: {start}\n{}", self.text)))
    }

    pub(super) fn is_full(&self) -> bool {
        self.text.len() > MAX_BYTES
    }

    pub(super) fn new_name(&mut self) -> String {
        self.names += 1;
        format!("r{}", self.names)
    }

    pub(super) fn define_as(&mut self, name: &str, expression: &str) {
        if !self.is_full() {
            _ = writeln!(self.text, "{name}: {expression}");
        }
    }

    pub(super) fn define(&mut self, expression: &str) -> String {
        let name = self.new_name();
        self.define_as(&name, expression);
        name
    }

    /// Exactly `text`, with each special token in it as that token.
    pub(super) fn markup(&self, text: &str) -> String {
        let (mut parts, mut rest) = (Vec::new(), text);
        for id in self.tokenizer.special_ids_in(text) {
            if let Some((before, after)) = rest.split_once(&self.tokenizer.spelling(id)) {
                parts.extend((!before.is_empty()).then(|| quoted(before)));
                parts.push(format!("<[{id}]>"));
                rest = after;
            }
        }
        parts.extend((!rest.is_empty() || parts.is_empty()).then(|| quoted(rest)));
        parts.join(" ")
    }

    pub(super) fn json_arguments(&mut self, function: &Function) -> String {
        let mut schema = function.parameters.clone();
        schema["type"] = "object".into();
        self.json(schema)
    }

    pub(super) fn json_of_kind(&mut self, schema: Schema, kind: Kind) -> String {
        if self.is_full() { NOTHING.into() } else { self.json(schema.detached(kind)) }
    }

    /// A value of `kind` as JSON, except that `write` spells the constants.
    pub(super) fn value(&mut self, schema: Schema, kind: Kind, write: impl Fn(&Value) -> String) -> String {
        let constant = |value: &Value| quoted(&write(value));
        match kind {
            Kind::Constant(value) => constant(value),
            Kind::Boolean => format!("({} | {})", constant(&true.into()), constant(&false.into())),
            Kind::Null => constant(&Value::Null),
            _ => self.json_of_kind(schema, kind),
        }
    }

    pub(super) fn json(&mut self, schema: Value) -> String {
        // Tools' schemas are written as hints, so a keyword that cannot be enforced is no error.
        self.define(&format!("%json {}", with_layout(schema, true)))
    }

    /// A string that fits `schema` between two `quote`s. `character` is the regular expression of one character.
    pub(super) fn quoted_string(&mut self, schema: Schema, quote: &str, character: &str) -> String {
        let terminal = self.new_name().to_uppercase();
        self.define_as(&terminal, &format!("{0} {1} {0}", quoted(quote), characters(schema, character)));
        terminal
    }

    /// A string that fits `schema`, with no escapes, and then `end`.
    pub(super) fn raw_string(&mut self, schema: Schema, end: &str) -> String {
        let text = characters(schema, "(?s:.)");
        let (name, end_markup) = (self.new_name(), self.markup(end));
        if end_markup == quoted(end) {
            self.define_as(&format!("{name}[lazy]"), &format!("{text} {end_markup}"));
        } else {
            // No pattern matches a special token, so the text cannot run past it.
            let terminal = name.to_uppercase();
            self.define_as(&terminal, &text);
            self.define_as(&name, &format!("{terminal} {end_markup}"));
        }
        name
    }

    /// `items` in their order with `separator` between them. One that is not required may be left out.
    pub(super) fn in_order(&mut self, items: &[(String, bool)], separator: &str) -> String {
        // The items from some place on: when one has come before them, and when none has.
        let (mut later, mut first, separator) = (NOTHING.to_owned(), NOTHING.to_owned(), quoted(separator));
        for (item, is_required) in items.iter().rev() {
            let with = self.define(&format!("{item} {later}"));
            (later, first) = match is_required {
                true => (self.define(&format!("{separator} {with}")), with),
                false => {
                    (self.define(&format!("{separator} {with} | {later}")), self.define(&format!("{with} | {first}")))
                }
            };
        }
        first
    }
}
