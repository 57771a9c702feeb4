//! One choice: the engine's events for one sequence, turned into text.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::Stream;
use kvloom_api::{ApiError, Candidate, Finish, Output, PromptInfo, Scored, Usage};
use kvloom_engine::{Event, Generation, Logprobs};
use kvloom_prompt::{Detokenizer, PromptFormat, Sorter, StopMatcher, StopStrings};

use crate::metrics::{Outcome, Timeline};
use crate::plan::{Plan, PlannedPrompt};
use crate::structure::Fault;

/// How a request's tokens become text. Its choices share this.
pub(crate) struct TextRules {
    prompts: Arc<PromptFormat>,
    stop_strings: StopStrings,
    include_stop: bool,
    ignore_eos: bool,
    min_tokens: usize,
    skip_special_tokens: bool,
    grammar_fault: Fault,
}

impl TextRules {
    pub(crate) fn new(prompts: Arc<PromptFormat>, plan: &Plan) -> TextRules {
        let options = &plan.request.options;
        TextRules {
            prompts,
            stop_strings: StopStrings::new(&options.stop.strings, options.stop.include_in_output),
            include_stop: options.stop.include_in_output,
            ignore_eos: options.stop.ignore_eos,
            min_tokens: options.min_tokens,
            skip_special_tokens: options.skip_special_tokens,
            grammar_fault: plan.grammar_fault.clone(),
        }
    }

    fn finish(&self, id: u32, finish: kvloom_engine::Finish) -> Finish {
        match finish {
            kvloom_engine::Finish::Length => Finish::Length,
            kvloom_engine::Finish::Stop if !self.ignore_eos && self.prompts.eos_ids().contains(&id) => Finish::End,
            kvloom_engine::Finish::Stop => Finish::StopToken(id),
        }
    }

    fn scored(&self, id: u32, logprobs: Logprobs) -> Scored {
        let tokenizer = self.prompts.tokenizer();
        let candidate = |id, logprob, rank| Candidate { id, bytes: tokenizer.token_bytes(id).clone(), logprob, rank };
        let top = logprobs.top.into_iter().zip(1..).map(|((id, logprob), rank)| candidate(id, logprob, rank)).collect();
        Scored { token: candidate(id, logprobs.logprob, logprobs.rank), top }
    }
}

/// Yields one [`Output`] for each token, and ends after a finish or an error.
pub(crate) struct Choice {
    index: usize,
    /// Dropped at a stop string, which the engine cannot see, to end its work.
    generation: Option<Generation>,
    /// Leaves with the first output.
    prompt: Option<PromptInfo>,
    scores_prompt_only: bool,
    rules: Arc<TextRules>,
    detokenizer: Detokenizer,
    stops: StopMatcher,
    sorter: Sorter,
    has_called: bool,
    usage: Usage,
    timeline: Timeline,
}

impl Choice {
    pub(crate) fn new(
        index: usize,
        prompt: &PlannedPrompt,
        generation: Generation,
        rules: Arc<TextRules>,
        timeline: Timeline,
    ) -> Choice {
        Choice {
            index,
            generation: Some(generation),
            prompt: Some(prompt.info.clone()),
            scores_prompt_only: prompt.max_tokens == 0,
            detokenizer: Detokenizer::new(rules.skip_special_tokens).keeping(prompt.sorter.marker_ids()),
            stops: rules.stop_strings.matcher(),
            sorter: prompt.sorter.clone(),
            has_called: false,
            usage: Usage { prompt_tokens: prompt.info.token_ids.len(), ..Usage::default() },
            rules,
            timeline,
        }
    }

    fn on_event(&mut self, event: Event) -> Option<Result<Output, ApiError>> {
        match event {
            Event::Prefilled { cached_tokens, recomputed_tokens, queued, prompt_logprobs } => {
                self.usage = Usage { cached_tokens, recomputed_tokens, ..self.usage };
                self.timeline.prefilled(self.usage, queued);
                if let Some(prompt) = &mut self.prompt {
                    let positions = prompt.token_ids.iter().skip(1).zip(prompt_logprobs);
                    prompt.logprobs = positions.map(|(&id, logprobs)| self.rules.scored(id, logprobs)).collect();
                }
                None
            }
            Event::Token { id, logprobs, finish } => Some(Ok(self.on_token(id, logprobs, finish))),
            Event::Failed(reason) => {
                self.end(Outcome::Error);
                Some(Err(self.rules.grammar_fault.get().cloned().unwrap_or_else(|| {
                    tracing::error!(?reason, "a generation failed");
                    ApiError::internal(format!("Generation failed: {reason}."))
                })))
            }
        }
    }

    fn on_token(&mut self, id: u32, logprobs: Option<Logprobs>, finish: Option<kvloom_engine::Finish>) -> Output {
        self.timeline.token();
        let mut output = Output { index: self.index, prompt: self.prompt.take(), ..Output::default() };
        if self.scores_prompt_only {
            output.finish = Some(Finish::Length);
        } else {
            self.usage.completion_tokens += 1;
            output.token_ids.push(id);
            output.logprobs.extend(logprobs.map(|logprobs| self.rules.scored(id, logprobs)));
            self.write(id, finish.map(|finish| self.rules.finish(id, finish)), &mut output);
        }
        match output.finish {
            Some(Finish::Length) => self.end(Outcome::Length),
            Some(_) => self.end(Outcome::Stop),
            None => {}
        }
        Output { usage: self.usage, ..output }
    }

    /// Gives `output` what this token releases, and its finish, which a stop string overrides.
    fn write(&mut self, id: u32, finish: Option<Finish>, output: &mut Output) {
        let hidden = matches!(finish, Some(Finish::End | Finish::StopToken(_))) && !self.rules.include_stop;
        let mut piece = if hidden { String::new() } else { self.detokenizer.push(self.rules.prompts.tokenizer(), id) };
        if finish.is_some() {
            piece += &self.detokenizer.finish();
        }
        self.sorter.push(&piece, finish.is_some(), output);
        // Stop strings see only the answer's text: neither reasoning nor calls.
        let (text, stop) = self.stops.push(&output.text, self.usage.completion_tokens > self.rules.min_tokens);
        output.text = text;
        if let Some(stop) = stop {
            output.calls.clear();
            output.finish = Some(Finish::StopString(stop.into()));
            return;
        }
        if finish.is_some() || !output.calls.is_empty() {
            output.text += &self.stops.finish();
        }
        self.has_called |= !output.calls.is_empty();
        output.finish = if self.has_called && finish == Some(Finish::End) { Some(Finish::ToolCalls) } else { finish };
    }

    fn end(&mut self, outcome: Outcome) {
        self.generation = None;
        self.timeline.end(outcome);
    }
}

impl Stream for Choice {
    type Item = Result<Output, ApiError>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while let Some(generation) = &mut self.generation {
            let event = ready!(generation.poll_next(cx)).unwrap_or_else(|| Event::Failed("the engine stopped".into()));
            if let Some(item) = self.on_event(event) {
                return Poll::Ready(Some(item));
            }
        }
        Poll::Ready(None)
    }
}
