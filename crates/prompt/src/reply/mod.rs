//! Sorting a reply's text, as it comes, into reasoning, text and tool calls. Nothing but markers and the white space
//! beside them is lost: what looks like a call and names no offered tool stays text.

mod calls;
mod effort;
mod harmony;
mod held;
mod steering;
mod tagged;
mod thinking;

use std::sync::Arc;

use kvloom_api::{Output, Tools};

use self::calls::Calls;
use self::harmony::Harmony;
use self::held::Held;
pub use self::steering::{CallSpelling, Forms, Steering};
use self::tagged::Tagged;
pub use self::thinking::Reasoning;
use self::thinking::Thinking;
use crate::Tokenizer;
use crate::calls::Dialect;
use crate::template::ChatTemplate;

/// How a model lays out its replies, as its chat template shows.
pub(crate) struct ReplyFormat {
    pub(crate) dialect: &'static Dialect,
    thinking: Option<&'static Thinking>,
    /// Whether the template reads `reasoning_effort`.
    takes_effort: bool,
}

impl ReplyFormat {
    pub(crate) fn of(template: Option<&ChatTemplate>) -> ReplyFormat {
        let source = template.map_or("", ChatTemplate::source);
        let render = |arguments: &_| template.and_then(|template| template.sample_call(arguments)).unwrap_or_default();
        let (dialect, thinking) = (Dialect::of(source, render), Thinking::of(source));
        ReplyFormat { dialect, thinking, takes_effort: source.contains(effort::VARIABLE) }
    }

    pub(crate) fn reasoning(&self, prompt: &str) -> Reasoning {
        match self.thinking {
            _ if self.dialect.is_harmony() && prompt.ends_with(harmony::START) => Reasoning::Perhaps,
            Some(thinking) if prompt.trim_end().ends_with(thinking.open) => Reasoning::Begun,
            Some(_) => Reasoning::Perhaps,
            None => Reasoning::Never,
        }
    }

    /// As [`Self::reasoning`], for a reply under a grammar, which may not open reasoning that the template has closed.
    /// A prompt that is not known to be a conversation's must show that reasoning comes next.
    pub(crate) fn reasoning_before_grammar(&self, prompt: &str, is_chat: bool) -> Reasoning {
        match (self.reasoning(prompt), self.thinking) {
            (Reasoning::Perhaps, Some(thinking)) if !is_chat || prompt.trim_end().ends_with(thinking.close) => {
                Reasoning::Never
            }
            (reasoning, _) => reasoning,
        }
    }

    pub(crate) fn sorter(&self, tokenizer: &Tokenizer, tools: Option<&Tools>, reasoning: Reasoning) -> Sorter {
        let calls = tools.map(|tools| Calls::new(self.dialect, tools));
        let thinking = self.thinking.filter(|_| reasoning != Reasoning::Never);
        let (markers, reader): (Vec<_>, _) = if self.dialect.is_harmony() && reasoning != Reasoning::Never {
            (harmony::MARKERS.into(), Reader::Harmony(Harmony::new(calls)))
        } else {
            let of_calls = tools.iter().flat_map(|_| self.dialect.markers());
            let markers = of_calls.chain(thinking.iter().flat_map(|thinking| [thinking.open, thinking.close]));
            (markers.collect(), Reader::Tagged(Tagged::new(self.dialect, calls, thinking, reasoning)))
        };
        let marker_ids = markers.into_iter().flat_map(|marker| tokenizer.special_ids_in(marker)).collect();
        Sorter { reader, held: Held::new(reasoning == Reasoning::Begun), marker_ids }
    }
}

#[derive(Clone)]
pub struct Sorter {
    reader: Reader,
    held: Held,
    marker_ids: Arc<[u32]>,
}

#[derive(Clone)]
enum Reader {
    Tagged(Tagged),
    Harmony(Harmony),
}

impl Sorter {
    /// The special tokens that it must be given as text, even if others are skipped.
    pub fn marker_ids(&self) -> Arc<[u32]> {
        self.marker_ids.clone()
    }

    /// Adds to `output` whatever `piece` settles. The last piece settles everything.
    pub fn push(&mut self, piece: &str, last: bool, output: &mut Output) {
        self.held.push(piece, last);
        while match &mut self.reader {
            Reader::Tagged(reader) => reader.advance(&mut self.held, output),
            Reader::Harmony(reader) => reader.advance(&mut self.held, output),
        } {}
    }
}
