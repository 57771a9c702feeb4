//! Sorting a reply's text, as it comes, into reasoning, text and tool calls. Nothing but markers and the white space
//! beside them is lost: what looks like a call and is none stays text.

mod harmony;
mod held;
mod tagged;
mod thinking;

use std::sync::Arc;

use kvloom_api::{Output, ToolCall, Tools};

use self::harmony::Harmony;
use self::held::Held;
use self::tagged::Tagged;
pub use self::thinking::Reasoning;
use self::thinking::Thinking;
use crate::Tokenizer;
use crate::calls::Dialect;

/// How a model lays out its replies, as its chat template shows.
pub(crate) struct ReplyFormat {
    pub(crate) dialect: &'static Dialect,
    thinking: Option<&'static Thinking>,
}

impl ReplyFormat {
    pub(crate) fn of(template: &str) -> ReplyFormat {
        ReplyFormat { dialect: Dialect::of(template), thinking: Thinking::of(template) }
    }

    pub(crate) fn reasoning(&self, prompt: &str) -> Reasoning {
        match self.thinking {
            _ if self.dialect.is_harmony() && prompt.ends_with(harmony::START) => Reasoning::Perhaps,
            Some(thinking) if prompt.trim_end().ends_with(thinking.open) => Reasoning::Begun,
            Some(_) => Reasoning::Perhaps,
            None => Reasoning::Never,
        }
    }

    /// What to add to `prompt` so that the reply's first token is that of its answer, or of its call.
    pub(crate) fn skip_reasoning(&self, prompt: &str, is_call: bool) -> &'static str {
        match (self.reasoning(prompt), self.thinking) {
            (Reasoning::Perhaps, _) if self.dialect.is_harmony() && !is_call => harmony::ANSWER_HEADER,
            (Reasoning::Begun, Some(thinking)) => thinking.skip,
            _ => "",
        }
    }

    pub(crate) fn sorter(&self, tokenizer: &Tokenizer, tools: Option<&Tools>, reasoning: Reasoning) -> Sorter {
        let (tools, thinking) = (tools.cloned().map(Arc::new), self.thinking.filter(|_| reasoning != Reasoning::Never));
        let most_calls = if tools.as_ref().is_some_and(|tools| tools.parallel) { usize::MAX } else { 1 };
        let (markers, reader): (Vec<_>, _) = if self.dialect.is_harmony() && reasoning != Reasoning::Never {
            (harmony::MARKERS.into(), Reader::Harmony(Harmony::new(tools)))
        } else {
            let of_calls = tools.iter().flat_map(|_| self.dialect.markers());
            let markers = of_calls.chain(thinking.iter().flat_map(|thinking| [thinking.open, thinking.close]));
            (markers.collect(), Reader::Tagged(Tagged::new(self.dialect, tools, thinking, reasoning)))
        };
        let marker_ids = markers.into_iter().flat_map(|marker| tokenizer.special_ids_in(marker)).collect();
        Sorter { reader, held: Held::new(reasoning == Reasoning::Begun), marker_ids, calls: Vec::new(), most_calls }
    }
}

#[derive(Clone)]
pub struct Sorter {
    reader: Reader,
    held: Held,
    marker_ids: Arc<[u32]>,
    calls: Vec<ToolCall>,
    most_calls: usize,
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

    /// Adds to `output` whatever `piece` settles. The last piece settles everything, and brings the calls.
    pub fn push(&mut self, piece: &str, last: bool, output: &mut Output) {
        self.held.push(piece, last);
        while match &mut self.reader {
            Reader::Tagged(reader) => reader.advance(&mut self.held, output, &mut self.calls),
            Reader::Harmony(reader) => reader.advance(&mut self.held, output, &mut self.calls),
        } {}
        if last {
            self.calls.truncate(self.most_calls);
            output.calls = self.calls.drain(..).enumerate().map(|(index, call)| call.delta(index)).collect();
        }
    }
}
