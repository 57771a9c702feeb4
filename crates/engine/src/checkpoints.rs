//! Where a sequence makes checkpoints, on a model with sliding or recurrent layers.

use kvloom_cache::{CacheGroup, CacheShape, Checkpoint};

/// A chat template may write this many of a prompt's last tokens differently in the next turn.
const GENERATION_PROMPT_TOKENS: usize = 16;
/// A reply may come back with other tokens from any point on, so its checkpoints are this close together.
const REPLY_INTERVAL: usize = 64;
const LONGEST_PROMPT_INTERVAL: usize = 512;

pub(crate) struct Checkpoints {
    /// All of these count blocks.
    prompt_interval: usize,
    reply_interval: usize,
    prompt_end: usize,
    /// Up to here, checkpoints are as close together as in a reply.
    dense_end: usize,
    forks: Vec<usize>,
}

/// The blocks before the checkpoint at the end of a prompt of `tokens` tokens.
pub(crate) fn prompt_end(shape: &CacheShape, tokens: usize) -> usize {
    tokens.saturating_sub(GENERATION_PROMPT_TOKENS + 1) / shape.block_size
}

/// The blocks between a prompt's checkpoints. As far as the limits allow, they take as much memory as its KV.
pub(crate) fn prompt_interval(shape: &CacheShape) -> usize {
    let weight = shape.checkpoint_bytes() / shape.block_bytes[CacheGroup::Full];
    weight.clamp(blocks(shape, REPLY_INTERVAL), blocks(shape, LONGEST_PROMPT_INTERVAL))
}

fn blocks(shape: &CacheShape, tokens: usize) -> usize {
    (tokens / shape.block_size).max(1)
}

impl Checkpoints {
    /// `None` if the model can resume after any block.
    pub(crate) fn new(shape: &CacheShape, prompt_len: usize) -> Option<Self> {
        (shape.checkpoint_bytes() > 0).then(|| Self {
            prompt_interval: prompt_interval(shape),
            reply_interval: blocks(shape, REPLY_INTERVAL),
            prompt_end: prompt_end(shape, prompt_len),
            dense_end: 0,
            forks: Vec::new(),
        })
    }

    /// The sequence starts computing after `resumed` blocks. The rest of a burst arrives only while its first step runs,
    /// too late to ask for a fork there, so that step makes checkpoints close together.
    pub(crate) fn start(&mut self, shape: &CacheShape, resumed: usize) {
        self.dense_end = resumed + blocks(shape, LONGEST_PROMPT_INTERVAL);
    }

    /// Another prompt leaves this one after `blocks` blocks.
    pub(crate) fn add_fork(&mut self, blocks: usize) {
        if !self.forks.contains(&blocks) {
            self.forks.push(blocks);
        }
    }

    /// The checkpoint to make after `blocks` blocks, if any.
    pub(crate) fn after(&self, blocks: usize) -> Option<Checkpoint> {
        match blocks.checked_sub(self.prompt_end) {
            _ if self.forks.contains(&blocks) => Some(Checkpoint::Fork),
            None => {
                let is_dense = blocks <= self.dense_end && blocks.is_multiple_of(self.reply_interval);
                (is_dense || blocks.is_multiple_of(self.prompt_interval)).then_some(Checkpoint::InPrompt)
            }
            Some(0) => Some(Checkpoint::PromptEnd),
            Some(beyond) => beyond.is_multiple_of(self.reply_interval).then_some(Checkpoint::InReply),
        }
    }
}
