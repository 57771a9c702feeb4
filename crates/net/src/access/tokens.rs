//! Counting the tokens of a successful reply.

use bytes::Bytes;
use kvloom_api::{PromptEstimate, ReplyObserver, RunningUsage};
use serde::Serialize;

/// A count that is not known is `None`.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct TokenCounts {
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    pub completion_tokens: Option<u64>,
    /// Whether the counts are the router's estimates, because the worker reported none.
    pub estimated: bool,
}

pub(super) struct TokenCounter {
    observer: ReplyObserver,
    running: Option<RunningUsage>,
    /// The line ends of a stream so far. An event has two.
    line_ends: Option<u64>,
}

impl TokenCounter {
    pub(super) fn new(is_stream: bool, running: Option<RunningUsage>) -> Self {
        Self { observer: ReplyObserver::new(is_stream), running, line_ends: is_stream.then_some(0) }
    }

    /// Returns whether the chunk holds a stream's first token.
    pub(super) fn observe(&mut self, chunk: &Bytes) -> bool {
        self.line_ends.iter_mut().for_each(|ends| *ends += memchr::memchr_iter(b'\n', chunk).count() as u64);
        self.observer.observe(chunk) && self.line_ends.is_some()
    }

    /// The usage that the reply reported; or else that of an engine in this process; or else, for a stream, `estimate`
    /// and a token for each event.
    pub(super) fn finish(&mut self, estimate: Option<PromptEstimate>) -> TokenCounts {
        let reported = self.observer.finish();
        let counts = |prompt_tokens, cached_tokens, completion_tokens| TokenCounts {
            prompt_tokens,
            cached_tokens,
            completion_tokens,
            estimated: false,
        };
        let running = self.running.as_ref().map(RunningUsage::get).filter(|usage| usage.prompt_tokens > 0);
        match (reported, running) {
            // A stream of the messages API reports its prompt first, and its output only if it runs to the end.
            (Some(usage), _) if usage.prompt_tokens.is_some() => {
                let generated = running.map(|usage| usage.completion_tokens as u64);
                counts(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens.max(generated))
            }
            (_, Some(usage)) => {
                let [prompt, cached, completion] =
                    [usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens].map(|n| Some(n as u64));
                counts(prompt, cached, completion)
            }
            (Some(_), None) if let Some((prompt, line_ends)) = estimate.zip(self.line_ends) => TokenCounts {
                estimated: true,
                ..counts(Some(prompt.tokens), Some(prompt.cached_tokens), Some(line_ends / 2))
            },
            _ => TokenCounts::default(),
        }
    }
}
