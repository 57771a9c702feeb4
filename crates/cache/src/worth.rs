//! What a cached block is worth: the prefill that it can be expected to save, for each byte that it takes.
//!
//! A model with sliding or recurrent layers can resume only at a *checkpoint*: the recurrent state at the end of a
//! block, and the sliding blocks of the window before it. One may weigh as much as a thousand tokens of KV, and most
//! are never used. Which kinds are used depends on the traffic: the end of a reply, unless the chat template rewrites
//! replies, and then the end of the prompt. So the cache counts how often each kind turns out to be the one needed.

use crate::groups::{CacheGroup, CacheShape};

/// In 65,536ths of the worth of a block in a model with full attention alone.
pub(crate) type Worth = u32;

const WHOLE: f64 = 65_536.0;
/// The counts of a kind are halved when they reach this, so that they follow the traffic.
const MEMORY: f64 = 512.0;

/// Why a checkpoint is where it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checkpoint {
    /// At a regular distance in a prompt.
    InPrompt,
    PromptEnd,
    /// At a regular distance in a reply.
    InReply,
    ReplyEnd,
    /// One request has gone on from here, as a conversation's next turn does.
    Resumed,
    /// Several prompts part here.
    Fork,
}

/// For one kind of checkpoint: how many were made, and how many times a request needed one.
#[derive(Clone, Copy)]
struct Record {
    made: f64,
    needed: f64,
}

pub(crate) struct Appraiser {
    /// The bytes of a checkpoint over those of a node.
    checkpoint_blocks: f64,
    records: [Record; 6],
}

impl Appraiser {
    pub(crate) fn new(shape: &CacheShape) -> Self {
        let checkpoint_blocks = shape.checkpoint_bytes() as f64 / shape.block_bytes[CacheGroup::Full] as f64;
        // What is assumed at first, in the order of the kinds, with the weight of eight observations.
        let records = [0.02, 0.25, 0.01, 0.5, 0.02, 1.0].map(|chance| Record { made: 8.0, needed: 8.0 * chance });
        Self { checkpoint_blocks, records }
    }

    pub(crate) fn made(&mut self, kind: Checkpoint) {
        let record = &mut self.records[kind as usize];
        record.made += 1.0;
        if record.made >= MEMORY {
            *record = Record { made: record.made / 2.0, needed: record.needed / 2.0 };
        }
    }

    pub(crate) fn needed(&mut self, kind: Checkpoint) {
        self.records[kind as usize].needed += 1.0;
    }

    /// The worth of a prefix of `blocks` nodes, which is of use only with a checkpoint.
    pub(crate) fn prefix(&self, blocks: usize) -> Worth {
        (WHOLE * blocks as f64 / (blocks as f64 + self.checkpoint_blocks)) as Worth
    }

    /// The worth of a checkpoint after `blocks` nodes. It is never more than theirs, since it is of no use without them.
    pub(crate) fn checkpoint(&self, kind: Checkpoint, blocks: usize) -> Worth {
        let chance = |kind: Checkpoint| self.records[kind as usize].needed / self.records[kind as usize].made;
        // The nodes' own chance is that of the end at which conversations go on.
        let relative = chance(kind) / chance(Checkpoint::PromptEnd).max(chance(Checkpoint::ReplyEnd)).max(1e-3);
        self.prefix(blocks).min((WHOLE * relative * blocks as f64 / self.checkpoint_blocks) as Worth)
    }
}
