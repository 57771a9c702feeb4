//! Grammars over a model's tokens. The one module that knows llguidance.

use std::sync::Arc;

use kvloom_api::Grammar;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::error::one_line;
use crate::{PromptError, Tokenizer, gbnf};

/// The most characters of the library's message that reach a client. It may quote the grammar.
const MESSAGE_CHARS: usize = 300;

pub(crate) struct Compiler(ParserFactory);

impl Compiler {
    /// Indexes the whole vocabulary, which takes a moment.
    pub(crate) fn new(tokenizer: &Tokenizer, eos_ids: &[u32]) -> Result<Compiler, String> {
        let word = |id| {
            let marker = tokenizer.is_special(id).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            marker.into_iter().chain(tokenizer.token_bytes(id).iter().copied()).collect()
        };
        let words: Vec<Vec<u8>> = (0..tokenizer.token_count()).map(word).collect();
        let ends: Vec<_> = eos_ids.iter().copied().filter(|&id| id < tokenizer.token_count()).collect();
        let info = TokRxInfo::new(tokenizer.token_count(), *ends.first().ok_or("the model has no end token")?);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&info, &words).with_eos_tokens(&ends)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(brief)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Compiler(factory))
    }

    pub(crate) fn compile(&self, grammar: &Grammar) -> Result<Guide, PromptError> {
        let grammar = match grammar {
            Grammar::Json(schema) => TopLevelGrammar::from_json_schema(with_layout(schema.clone(), false)),
            Grammar::Regex(regex) => TopLevelGrammar::from_regex(regex),
            Grammar::Choice(choices) => {
                let choices: Vec<_> = choices.iter().map(|choice| json!(choice).to_string()).collect();
                TopLevelGrammar::from_lark(format!("start: CHOICE\nCHOICE: {}\n", choices.join(" | ")))
            }
            Grammar::Rules(rules) => TopLevelGrammar::from_lark(gbnf::to_lark(rules).unwrap_or_else(|| rules.clone())),
        };
        let mut matcher = Matcher::new(self.0.create_parser(grammar));
        // A grammar that nothing fits fails only here.
        matcher.compute_mask_or_eos().map_err(|error| PromptError::Grammar(brief(error)))?;
        Ok(Guide(matcher))
    }
}

/// Fixes the white space of the JSON, since a model that may write any amount sometimes never stops.
pub(crate) fn with_layout(mut schema: Value, lenient: bool) -> Value {
    let layout = json!({
        "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ",
        "lenient": lenient, "coerce_one_of": lenient,
    });
    if let Value::Object(schema) = &mut schema {
        schema.entry("x-guidance").or_insert(layout);
    }
    schema
}

fn brief(error: impl std::fmt::Display) -> String {
    one_line(error).chars().take(MESSAGE_CHARS).collect()
}

/// Where one reply stands in its grammar.
pub struct Guide(Matcher);

impl Guide {
    /// For another reply. The two share no lock.
    pub fn fork(&self) -> Guide {
        Guide(self.0.deep_clone())
    }

    /// Whether only an end token can follow.
    pub fn is_complete(&self) -> bool {
        self.0.is_stopped()
    }

    /// Rules out the tokens that cannot come next. Fails if the grammar takes too much work at this point.
    pub fn restrict(&mut self, logits: &mut [f32]) -> Result<(), String> {
        let mask = self.0.compute_mask_or_eos().map_err(brief)?;
        let words = mask.as_slice().iter().copied().chain(std::iter::repeat(0));
        for (logits, word) in logits.chunks_mut(u32::BITS as usize).zip(words) {
            match word {
                u32::MAX => {}
                0 => logits.fill(f32::NEG_INFINITY),
                _ => {
                    (0..).zip(logits).filter(|(bit, _)| word >> bit & 1 == 0).for_each(|(_, x)| *x = f32::NEG_INFINITY)
                }
            }
        }
        Ok(())
    }

    /// A failure shows in the next [`Self::restrict`].
    pub fn accept(&mut self, token: u32) {
        _ = self.0.consume_token(token);
    }
}
