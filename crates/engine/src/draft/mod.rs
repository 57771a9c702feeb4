//! Speculation by a draft model: a small model guesses the next few tokens, and a step of the large one checks them all.
//!
//! As with prompt lookup, each token is still sampled from its own logits, so the draft changes the speed and never the
//! output. It keeps its KV apart, and reads a text only once guessing for it is likely to pay.

mod payoff;
mod texts;

use std::fmt;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use kvloom_cache::{CacheGroup, CacheShape};
use kvloom_model::{Backend, ForwardError, Isa, Model};

use self::payoff::{Payoff, Stance};
use self::texts::Texts;
use crate::config::EngineInfo;
use crate::lookup::SPARE_ROWS;
use crate::sequence::Sequence;

/// The most sequences that get guesses at once. With more, a step has no rows to spare.
const MAX_SEQUENCES: usize = SPARE_ROWS / 2;
/// The most tokens that the draft reads before one step, which bounds the pause in a stream.
const CATCH_UP_TOKENS: usize = 256;
/// The part of an engine's cache memory that its draft may take beside it.
pub(crate) const CACHE_SHARE: usize = 4;

/// A model with the same tokens as the engine's.
#[derive(Clone)]
pub struct Draft {
    pub model: Arc<dyn Model>,
    /// The most tokens guessed for a sequence in one step.
    pub tokens: usize,
}

impl fmt::Debug for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Draft").field("tokens", &self.tokens).finish_non_exhaustive()
    }
}

/// What a [`Drafter`] must know of its back end.
#[derive(Clone, Copy, Debug)]
pub struct DraftInfo {
    pub cache: CacheShape,
    /// Its blocks in each attention group.
    pub blocks: usize,
    pub context: usize,
    /// The ids below this are tokens of both models.
    pub vocab_size: usize,
    /// The most tokens guessed for a sequence in one step.
    pub tokens: usize,
}

impl DraftInfo {
    /// The recurrent states that it needs: for each text, those before and after each guess.
    pub fn states(&self) -> usize {
        MAX_SEQUENCES * (self.tokens + 2)
    }
}

/// The tokens that the draft expects after a sequence's first `len`, each with its probability under the draft.
struct Forecast {
    /// The sequence's place in the queue.
    sequence: usize,
    text: usize,
    len: usize,
    tokens: Vec<(u32, f32)>,
}

/// Runs a draft model for one engine.
pub struct Drafter {
    backend: Box<dyn Backend>,
    info: DraftInfo,
    isa: Isa,
    /// What guessing costs and saves is measured, since it differs with the machine, the models and the context.
    clock: Box<dyn Fn() -> Instant + Send>,
    texts: Texts,
    payoff: Payoff,
    /// Those for the current step.
    forecasts: Vec<Forecast>,
    /// When the draft began its work for the current step, and when it ended it.
    worked: (Instant, Instant),
}

impl Draft {
    pub(crate) fn start(&self, engine: &EngineInfo, threads: usize) -> io::Result<Drafter> {
        let (model, cache) = (self.model.info(), self.model.cache_shape(engine.block_size));
        let context = model.max_positions.min(engine.max_model_len);
        let blocks = (engine.cache_bytes / CACHE_SHARE / cache.kv_bytes()).min(2 * context.div_ceil(cache.block_size));
        let vocab_size = model.vocab_size.min(engine.vocab_size);
        let info = DraftInfo { cache, blocks, context, vocab_size, tokens: self.tokens.min(SPARE_ROWS - 1) };
        let bytes = (blocks * cache.kv_bytes()).max(info.states() * cache.block_bytes[CacheGroup::Recurrent]);
        let backend = Arc::clone(&self.model).backend(threads, cache.block_size, bytes)?;
        Ok(Drafter::new(backend, info, model.isa, Box::new(Instant::now)))
    }
}

impl Drafter {
    pub fn new(backend: Box<dyn Backend>, info: DraftInfo, isa: Isa, clock: Box<dyn Fn() -> Instant + Send>) -> Self {
        let (texts, worked) = (Texts::new(&info), (clock(), clock()));
        Self { backend, info, isa, clock, texts, payoff: Payoff::default(), forecasts: Vec::new(), worked }
    }

    /// Comes before a step is planned, and leaves guesses with those of `sequences` for which they are likely to pay.
    pub(crate) fn propose(&mut self, sequences: &mut [Sequence]) {
        self.worked.0 = (self.clock)();
        self.forecasts.clear();
        sequences.iter_mut().for_each(|sequence| sequence.proposals.clear());
        // A step that reads a prompt has no arithmetic to spare.
        let only_decoding = sequences.iter().all(|sequence| sequence.is_decoding() || !sequence.is_seated());
        let decoding = sequences.iter().filter(|sequence| sequence.is_decoding()).count();
        if only_decoding
            && (1..=MAX_SEQUENCES).contains(&decoding)
            && let Err(error) = self.draft(sequences, decoding)
        {
            tracing::error!("a forward pass of the draft model failed: {error}");
            self.texts = Texts::new(&self.info);
        }
        self.worked.1 = (self.clock)();
    }

    fn draft(&mut self, sequences: &mut [Sequence], decoding: usize) -> Result<(), ForwardError> {
        let (stance, mut budget, mut open) = (self.payoff.stance(decoding), CATCH_UP_TOKENS, Vec::new());
        self.texts.begin_step();
        for (index, sequence) in sequences.iter().enumerate().filter(|(_, sequence)| sequence.is_decoding()) {
            let (tokens, salt) = (sequence.tokens(), sequence.salt.as_deref());
            let room =
                self.info.tokens.min(sequence.tokens_left() - 1).min(self.info.context.saturating_sub(tokens.len()));
            if room == 0 || budget == 0 || stance == Stance::Resting {
                continue;
            }
            let unread = self.texts.unread(salt, tokens);
            let horizon = sequence.tokens_left().min((tokens.len() - sequence.prompt_len).max(payoff::LEAST_HORIZON));
            if self.payoff.is_worth_reading(stance, decoding, unread, unread.min(budget), horizon)
                && let Some((text, count)) = self.texts.follow(salt, tokens, budget, room)
            {
                budget -= count;
                open.push(Open { forecast: self.forecasts.len(), room, chance: 1.0 });
                self.forecasts.push(Forecast { sequence: index, text, len: tokens.len(), tokens: Vec::new() });
            }
        }
        let mut spare = SPARE_ROWS - decoding;
        while !open.is_empty() {
            let guesses = self.forward(&open)?;
            let mut guesses = guesses.into_iter();
            open.retain_mut(|open| {
                let (Some(Some((token, probability))), forecast) = (guesses.next(), &mut self.forecasts[open.forecast])
                else {
                    return false;
                };
                forecast.tokens.push((token, probability));
                open.chance *= self.payoff.chance(probability);
                let taken = spare > 0 && self.payoff.is_worth_a_row(decoding, open.chance);
                if taken {
                    spare -= 1;
                    sequences[forecast.sequence].proposals.push(token);
                }
                taken && forecast.tokens.len() < open.room
            });
            let chances: Vec<_> = open.iter().map(|open| open.chance).collect();
            if spare == 0 || !self.payoff.is_worth_a_pass(decoding, &chances) {
                break;
            }
            for forecast in open.iter().map(|open| &self.forecasts[open.forecast]) {
                self.texts.extend(forecast.text, forecast.tokens[forecast.tokens.len() - 1].0);
            }
        }
        Ok(())
    }

    /// Computes what each open forecast's text has pending. Gives the likeliest next token of those that are caught up.
    fn forward(&mut self, open: &[Open]) -> Result<Vec<Option<(u32, f32)>>, ForwardError> {
        let (began, isa, vocab_size) = ((self.clock)(), self.isa, self.info.vocab_size);
        let forecasts = || open.iter().map(|open| &self.forecasts[open.forecast]);
        let batch: Vec<_> = forecasts().map(|forecast| self.texts.chunk(forecast.text, forecast.len)).collect();
        let guesses = Mutex::new(vec![None; batch.len()]);
        self.backend.forward(&batch, &|row, logits| {
            let (logits, token) = (&logits[..vocab_size], isa.argmax(&logits[..vocab_size]));
            let probability = (logits[token] - isa.log_sum_exp(logits)).exp();
            guesses.lock().expect("storing does not panic")[row.chunk] = Some((token as u32, probability));
        })?;
        self.payoff.drafted(batch.iter().map(|chunk| chunk.tokens.len()).sum(), (self.clock)() - began);
        Ok(guesses.into_inner().expect("storing does not panic"))
    }

    /// Comes after a step is committed. It had `rows` rows, unless it read a prompt.
    pub(crate) fn learn(&mut self, sequences: &[Sequence], rows: Option<usize>) {
        for forecast in &self.forecasts {
            // The token after the last guess that was checked shows whether the next one would have been right.
            let sampled = &sequences[forecast.sequence].tokens()[forecast.len..];
            for (&(guess, probability), &token) in forecast.tokens.iter().zip(sampled) {
                self.payoff.checked(probability, guess == token);
            }
        }
        let (drafting, step) = (self.worked.1 - self.worked.0, (self.clock)() - self.worked.1);
        if let Some(rows) = rows {
            self.payoff.stepped(rows, step);
        }
        self.payoff.passed(step, drafting);
    }
}

/// A forecast that may get another token.
struct Open {
    forecast: usize,
    /// The most that it may have.
    room: usize,
    /// That all its tokens so far are right.
    chance: f64,
}
