//! Makes minijinja behave as the Jinja2 environment of transformers.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Error, Value};
use serde_json::{Map, Value as Json};

use super::python::{self, failure};
use super::tojson;

/// The name of the environment's one template, which error messages quote.
const NAME: &str = "template";

pub(super) fn compile(source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    minijinja_contrib::add_to_environment(&mut environment);
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(python::call_method);
    environment.set_formatter(|output, _, value| Ok(output.write_str(&python::to_str(value))?));
    environment.add_filter("string", |value: &Value| python::to_str(value).into_owned());
    environment.add_filter("tojson", tojson::filter);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
            || value.len().is_some()
    });
    environment.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
    });
    // Jinja2 reads every kind of line end as `\n`, even inside a string.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    environment.add_template_owned(NAME, without_generation_tags(&source))?;
    Ok(environment)
}

/// `{% generation %}` marks the assistant's text for training. In rendering it is only a scope, as `{% with %}` is.
fn without_generation_tags(source: &str) -> String {
    let rename = |tag: &str| {
        let word = tag.split_once("%}").map(|(inside, _)| inside.trim_matches(['-', '+']).trim());
        if matches!(word, Some("generation" | "endgeneration")) {
            tag.replacen("generation", "with", 1)
        } else {
            tag.into()
        }
    };
    source.split("{%").map(rename).collect::<Vec<_>>().join("{%")
}

/// A compiled template, with the variables that every rendering has.
pub(super) struct Program {
    pub(super) environment: Environment<'static>,
    pub(super) source: String,
    /// `bos_token` and its like.
    pub(super) special_tokens: Map<String, Json>,
}

impl Program {
    pub(super) fn run(
        &self,
        messages: Json,
        variables: Map<String, Json>,
        add_generation_prompt: bool,
    ) -> Result<String, Error> {
        let mut context = self.special_tokens.clone();
        context.extend([("tools".into(), Json::Null), ("documents".into(), Json::Null)]);
        context.extend(variables);
        context.insert("messages".into(), messages);
        context.insert("add_generation_prompt".into(), add_generation_prompt.into());
        self.environment.get_template(NAME)?.render(Serde(&context))
    }
}
