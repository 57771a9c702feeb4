//! Grammars over a model's tokens. The one module that knows llguidance.

mod canonical;
mod gbnf;
mod guide;
mod mask;
mod memory;
mod message;
mod schemas;
mod width;

use std::sync::Arc;
use std::thread;

use kvloom_api::Grammar;
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use serde_json::json;

use self::canonical::Canonical;
pub use self::guide::Guide;
pub(crate) use self::mask::Mask;
use self::memory::Pool;
use self::message::{brief, cause};
pub(crate) use self::schemas::{for_each_schema, require_tags, with_layout};
pub(crate) use self::width::check_properties;
use crate::{PromptError, Tokenizer};

/// The library recurses once for each property of an object, and for each link in a chain of definitions.
const COMPILER_STACK_BYTES: usize = 256 << 20;
/// Earley items at one place in the text. Each property that may come next makes about four.
const ITEMS_IN_ROW: usize = 10_000;

/// The first line of a grammar of tool calls. It is in the text so that it survives being sent on as a generate request.
pub(crate) const CALLS_HEADING: &str = "// Tool calls, in the tokenizer's own tokens\n";

pub(crate) struct Compiler {
    tokenizer: Arc<Tokenizer>,
    factory: ParserFactory,
    pool: Arc<Pool>,
}

impl Compiler {
    /// Indexes the whole vocabulary, which takes a moment.
    pub(crate) fn new(tokenizer: &Arc<Tokenizer>, eos_ids: &[u32]) -> Result<Compiler, String> {
        let word = |id| {
            let marker = tokenizer.is_special(id).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            marker.into_iter().chain(tokenizer.token_bytes(id).iter().copied()).collect()
        };
        let words: Vec<Vec<u8>> = (0..tokenizer.token_count()).map(word).collect();
        let ends: Vec<_> = eos_ids.iter().copied().filter(|&id| id < tokenizer.token_count()).collect();
        let info = TokRxInfo::new(tokenizer.token_count(), *ends.first().ok_or("the model has no end token")?);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&info, &words).with_eos_tokens(&ends)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(brief)?;
        let limits = factory.quiet().limits_mut();
        (limits.verbose_errors, limits.max_items_in_row) = (false, ITEMS_IN_ROW);
        Ok(Compiler { tokenizer: tokenizer.clone(), factory, pool: Arc::default() })
    }

    pub(crate) fn compile(&self, grammar: &Grammar) -> Result<Guide, PromptError> {
        width::check(grammar).map_err(PromptError::Grammar)?;
        let is_calls = matches!(grammar, Grammar::Rules(rules) if rules.starts_with(CALLS_HEADING));
        let is_clients_text = matches!(grammar, Grammar::Rules(_)) && !is_calls;
        let grammar = match grammar {
            Grammar::Json(schema) => TopLevelGrammar::from_json_schema(with_layout(schema.clone(), false)),
            Grammar::Regex(regex) => TopLevelGrammar::from_regex(regex),
            Grammar::Choice(choices) => {
                let choices: Vec<_> = choices.iter().map(|choice| json!(choice).to_string()).collect();
                TopLevelGrammar::from_lark(format!("start: CHOICE\nCHOICE: {}\n", choices.join(" | ")))
            }
            Grammar::Rules(rules) => TopLevelGrammar::from_lark(gbnf::to_lark(rules).unwrap_or_else(|| rules.clone())),
        };
        let create = || self.factory.create_parser(grammar).map_err(if is_clients_text { brief } else { cause });
        let parser = thread::scope(|scope| {
            let compiling = thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, create);
            compiling
                .map_err(|_| PromptError::GrammarsFull)?
                .join()
                .unwrap_or_else(|_| Err("it is not valid".into()))
                .map_err(PromptError::Grammar)
        })?;
        Guide::new(parser, &self.pool, is_calls.then(|| Canonical::new(self.tokenizer.clone())))
    }
}

/// A JSON schema's `pattern` as the inside of a Lark regular expression, which matches a whole text.
pub(crate) fn pattern_to_lark(pattern: &str) -> String {
    const ANY: &str = "(?s:.*)";
    let (before, pattern) = pattern.strip_prefix('^').map_or((ANY, pattern), |rest| ("", rest));
    let (after, pattern) =
        pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\')).map_or((ANY, pattern), |rest| ("", rest));
    format!("{before}(?:{}){after}", llguidance::regex_to_lark(pattern, "dw"))
}
