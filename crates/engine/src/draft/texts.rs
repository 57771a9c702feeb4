//! The texts that the draft model has read, and their KV. A sequence takes the one that has most of its tokens, so the
//! next turn of a conversation goes on where the last ended.

use std::ops::Range;

use kvloom_cache::CacheGroup;
use kvloom_model::{Blocks, Chunk, Recurrence, Snapshot};

use super::{DraftInfo, MAX_SEQUENCES};

#[derive(Default)]
struct Text {
    /// Texts of different salts share nothing, or one tenant's speed would tell of another's prompt.
    salt: Option<String>,
    /// Those that have KV once the pending ones are computed.
    tokens: Vec<u32>,
    pending: Range<usize>,
    /// The same in both attention groups.
    blocks: Vec<u32>,
    /// The recurrent states that it can go back to, ascending. The last follows the pending tokens.
    states: Vec<Snapshot>,
    /// The last step in which a sequence had it.
    used: u64,
}

pub(super) struct Texts {
    info: DraftInfo,
    texts: [Text; MAX_SEQUENCES],
    free_blocks: Vec<u32>,
    free_states: Vec<u32>,
    /// 0, 1, 2 and so on.
    positions: Vec<u32>,
    step: u64,
}

impl Texts {
    pub(super) fn new(info: &DraftInfo) -> Self {
        let ids = |count: usize| (0..count as u32).rev().collect();
        let (texts, positions) = Default::default();
        Self { info: *info, texts, free_blocks: ids(info.blocks), free_states: ids(info.states()), positions, step: 0 }
    }

    pub(super) fn begin_step(&mut self) {
        self.step += 1;
    }

    /// The free text to take for `tokens`, and how many of them it need not read. The last one is always read.
    fn best(&self, salt: Option<&str>, tokens: &[u32]) -> Option<(usize, usize)> {
        let kept = |text: &Text| {
            let common = text
                .tokens
                .iter()
                .zip(&tokens[..tokens.len() - 1])
                .take_while(|&(&a, &b)| a == known(&self.info, b))
                .count();
            let kept = match self.info.cache.has(CacheGroup::Recurrent) {
                true => text.states.iter().map(|state| state.tokens).rfind(|&tokens| tokens <= common).unwrap_or(0),
                false => common,
            };
            // A short common start is not worth another conversation's KV.
            let is_most = 2 * kept >= text.tokens.len().saturating_sub(self.info.tokens);
            if text.salt.as_deref() == salt && is_most { kept } else { 0 }
        };
        let free = self.texts.iter().enumerate().filter(|(_, text)| text.used < self.step);
        let best = free.map(|(index, text)| (kept(text), std::cmp::Reverse(text.used), index)).max();
        best.map(|(kept, _, index)| (index, kept))
    }

    /// How many of `tokens` the draft would have to read.
    pub(super) fn unread(&self, salt: Option<&str>, tokens: &[u32]) -> usize {
        tokens.len() - self.best(salt, tokens).map_or(0, |(_, kept)| kept)
    }

    /// Takes a text for this step, and makes up to `budget` of the `tokens` that it lacks pending, with blocks for
    /// `guesses` more. Gives the text and the pending tokens, or `None` if they do not fit.
    pub(super) fn follow(
        &mut self,
        salt: Option<&str>,
        tokens: &[u32],
        budget: usize,
        guesses: usize,
    ) -> Option<(usize, usize)> {
        let ((index, kept), needed) =
            (self.best(salt, tokens)?, (tokens.len() + guesses).div_ceil(self.info.cache.block_size));
        // The texts of the last step are of sequences that may still be running.
        let is_idle = |other: usize, text: &Text| other != index && text.used + 1 < self.step;
        let mut idle: Vec<_> = (0..MAX_SEQUENCES).filter(|&other| is_idle(other, &self.texts[other])).collect();
        idle.sort_by_key(|&other| std::cmp::Reverse(self.texts[other].used));
        while self.texts[index].blocks.len() + self.free_blocks.len() < needed {
            let Text { blocks, states, .. } = std::mem::take(&mut self.texts[idle.pop()?]);
            self.free_blocks.extend(blocks);
            self.free_states.extend(states.iter().map(|state| state.block));
        }
        let text = &mut self.texts[index];
        (text.salt, text.used) = (salt.map(Into::into), self.step);
        self.free_blocks.extend(text.blocks.drain(needed.min(text.blocks.len())..));
        text.blocks.extend(self.free_blocks.drain(self.free_blocks.len() - (needed - text.blocks.len())..));
        self.free_states.extend(text.states.extract_if(.., |state| state.tokens != kept).map(|state| state.block));
        text.tokens.truncate(kept);
        let pending = &tokens[kept..tokens.len().min(kept + budget)];
        self.append(index, pending);
        Some((index, pending.len()))
    }

    /// Makes a guess pending, once the text's last chunk is computed.
    pub(super) fn extend(&mut self, text: usize, guess: u32) {
        self.append(text, &[guess]);
    }

    fn append(&mut self, text: usize, tokens: &[u32]) {
        let text = &mut self.texts[text];
        text.pending = text.tokens.len()..text.tokens.len() + tokens.len();
        text.tokens.extend(tokens.iter().map(|&token| known(&self.info, token)));
        self.positions.extend(self.positions.len() as u32..text.pending.end as u32);
        if self.info.cache.has(CacheGroup::Recurrent) {
            let block = self.free_states.pop().expect("there is a state for each guess of each text");
            text.states.push(Snapshot { tokens: text.pending.end, block });
        }
    }

    /// The pending tokens of a text, with logits if they reach the end of its sequence of `len` tokens.
    pub(super) fn chunk(&self, text: usize, len: usize) -> Chunk<'_> {
        let Text { tokens, pending, blocks, states, .. } = &self.texts[text];
        let (earlier, last) = states.split_at(states.len().saturating_sub(1));
        Chunk {
            tokens: &tokens[pending.clone()],
            positions: &self.positions[pending.clone()],
            blocks: Blocks { full: blocks, sliding: blocks },
            recurrence: Recurrence { from: earlier.last().map(|state| state.block), snapshots: last },
            logit_rows: usize::from(pending.end >= len),
            received: None,
            depths: &[],
            overrides: None,
        }
    }
}

/// What the draft reads for `token`. Another in the place of one that it lacks only spoils its guesses.
fn known(info: &DraftInfo, token: u32) -> u32 {
    token.min(info.vocab_size as u32 - 1)
}
