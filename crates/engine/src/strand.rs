//! Tokens on their way through the cache and the model.

use std::mem::take;
use std::ops::{Range, RangeInclusive};

use kvloom_cache::{BlockHash, BlockTable, BlockTrie, CacheGroup, Chain, Checkpoint, Demand, FORK_TOKENS};
use kvloom_model::{Blocks, Chunk, Place, Recurrence, Snapshot};

use crate::checkpoints::Checkpoints;

/// A request's own tokens, or one of its spans.
pub(crate) struct Strand {
    pub(crate) chain: Chain,
    pub(crate) table: BlockTable,
    /// The positions below this need no more work.
    pub(crate) computed: usize,
    /// The position from which its KV will be computed again, and so is not published or left behind a window.
    pub(crate) provisional: Option<usize>,
    pub(crate) checkpoints: Option<Checkpoints>,
    /// What the current step computes, ascending, and the tokens there.
    positions: Vec<u32>,
    tokens: Vec<u32>,
    /// How many of the last of those are guesses, past the end of the chain.
    guesses: usize,
    /// What `computed` was before the current step.
    step_start: usize,
    /// The recurrent states that the current step leaves.
    snapshots: Vec<Snapshot>,
}

impl Strand {
    pub(crate) fn new(chain: Chain, checkpoints: Option<Checkpoints>) -> Self {
        let (table, computed, positions, tokens, guesses, step_start, snapshots) = Default::default();
        Self {
            chain,
            table,
            computed,
            provisional: None,
            checkpoints,
            positions,
            tokens,
            guesses,
            step_start,
            snapshots,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.chain.tokens().len()
    }

    /// The hashes of the blocks within the first `tokens` tokens whose KV will not change.
    pub(crate) fn final_within(&self, tokens: usize) -> &[BlockHash] {
        self.chain.within(tokens.min(self.provisional.unwrap_or(tokens)))
    }

    /// The position up to which the trie has what it takes to go on, taking no more than `reusable` tokens from it.
    pub(crate) fn resumable(&self, trie: &BlockTrie, reusable: usize, whole: bool) -> usize {
        let deepest = |prefix: &[BlockHash]| trie.resumable(prefix, whole);
        self.chain.resumable(self.chain.within(reusable), deepest) * self.chain.block_size()
    }

    pub(crate) fn positions(&self) -> &[u32] {
        &self.positions
    }

    /// Finds blocks for `demand`, taking as many of the first `reusable` tokens from the trie as it can. Returns how
    /// many tokens its complete blocks then hold, or `None`, with no progress lost, if the pool is short.
    pub(crate) fn reserve(&mut self, trie: &mut BlockTrie, reusable: usize, demand: Demand) -> Option<usize> {
        if !demand.whole {
            trie.slide(&mut self.table, self.computed.min(self.provisional.unwrap_or(usize::MAX)));
        }
        let (fresh, prefix, size) =
            (self.table.full().is_empty(), self.chain.within(reusable), self.chain.block_size());
        let blocks = trie.reserve(&mut self.table, prefix, Demand { computed: self.computed, ..demand })?;
        if let Some(checkpoints) = self.checkpoints.as_mut().filter(|_| fresh) {
            checkpoints.start(trie.shape(), blocks);
            let fork = trie.matched(prefix);
            if fork.saturating_sub(blocks) * size >= FORK_TOKENS {
                checkpoints.add_fork(fork);
            }
        }
        let complete = self.len().min(blocks * size);
        self.computed = self.computed.max(complete);
        Some(complete)
    }

    /// Puts `positions` in the current step, and publishes the blocks that it will complete. Returns how many.
    pub(crate) fn schedule(&mut self, trie: &mut BlockTrie, positions: impl Iterator<Item = usize>) -> usize {
        self.step_start = self.computed;
        self.positions.extend(positions.map(|position| position as u32));
        self.tokens.extend(self.positions.iter().map(|&position| self.chain.tokens()[position as usize]));
        let blocks = self.final_within(self.end()).len();
        trie.publish(&mut self.table, &self.chain, blocks);
        if let Some(last) = self.table.next_state() {
            let wanted = |&blocks: &usize| self.checkpoints.as_ref().and_then(|wanted| wanted.after(blocks)).is_some();
            let inner: Vec<_> = self.boundaries(self.end() - 1).filter(wanted).collect();
            // A checkpoint for which there is no room is not made.
            let snapshot = |blocks| {
                Some(Snapshot { tokens: blocks * self.chain.block_size(), block: trie.reserve_state(&mut self.table)? })
            };
            self.snapshots = inner.into_iter().filter_map(snapshot).collect();
            self.snapshots.push(Snapshot { tokens: self.end(), block: last });
        }
        self.positions.len()
    }

    /// The ends of blocks that lie after the start of the current step and not after position `end`, in blocks.
    fn boundaries(&self, end: usize) -> RangeInclusive<usize> {
        self.step_start / self.chain.block_size() + 1..=self.final_within(end).len()
    }

    /// Adds tokens that may follow the chain to a step that reaches its end. False if the pool is short.
    pub(crate) fn schedule_guesses(&mut self, trie: &mut BlockTrie, guesses: &[u32]) -> bool {
        let positions = self.len()..self.len() + guesses.len();
        if trie.reserve(&mut self.table, &[], Demand::up_to(positions.end)).is_none() {
            return false;
        }
        // A recurrence cannot be rolled back, so the state before each guess is kept until the guess is checked.
        if let Some(&Snapshot { block: last, .. }) = self.snapshots.last() {
            let snapshot = |tokens| Some(Snapshot { tokens, block: trie.reserve_state(&mut self.table)? });
            let Some(kept) = positions.clone().map(snapshot).collect::<Option<Vec<_>>>() else { return false };
            self.snapshots.pop();
            self.snapshots.extend(kept.into_iter().chain([Snapshot { tokens: positions.end, block: last }]));
        }
        self.positions.extend(positions.map(|position| position as u32));
        self.tokens.extend(guesses);
        self.guesses = guesses.len();
        true
    }

    /// What `computed` will be after the current step.
    pub(crate) fn end(&self) -> usize {
        self.positions.iter().nth_back(self.guesses).map_or(self.computed, |&last| last as usize + 1)
    }

    /// How many of the first blocks of `prefix` this strand has too.
    pub(crate) fn common_blocks(&self, prefix: &[BlockHash]) -> usize {
        let (mut same, mut different) = (0, prefix.len().min(self.chain.hashes().len()));
        while same < different {
            let middle = (same + different) / 2;
            if prefix[middle] == self.chain.hashes()[middle] { same = middle + 1 } else { different = middle }
        }
        same
    }

    /// Whether this strand is at work on `prefix` beyond `position`, so that computing from there would repeat it.
    pub(crate) fn leads(&self, prefix: &[BlockHash], position: usize) -> bool {
        let common = || self.common_blocks(prefix) * self.chain.block_size();
        self.end() > position && self.computed.max(position + 1) <= common()
    }

    /// The current step's work, if there is any, with logits from position `first_logits` on.
    pub(crate) fn chunk(&self, first_logits: usize) -> Option<Chunk<'_>> {
        (!self.tokens.is_empty()).then(|| Chunk {
            tokens: &self.tokens,
            positions: &self.positions,
            blocks: self.blocks(),
            recurrence: Recurrence { from: self.table.state(), snapshots: &self.snapshots },
            logit_rows: self.scheduled_in(first_logits..usize::MAX),
            received: None,
            depths: &[],
            overrides: None,
        })
    }

    pub(crate) fn scheduled_in(&self, range: Range<usize>) -> usize {
        self.positions.iter().filter(|&&position| range.contains(&(position as usize))).count()
    }

    /// The current step succeeded.
    pub(crate) fn settle(&mut self, trie: &mut BlockTrie) {
        trie.settle(&mut self.table);
        self.computed = self.end();
        self.positions.clear();
        self.tokens.clear();
        self.guesses = 0;
    }

    /// Ends a settled step once its guesses are checked: publishes the blocks that right ones completed, makes the
    /// checkpoints that were passed, and keeps the recurrent state after the last token that counts.
    pub(crate) fn advance(&mut self, trie: &mut BlockTrie) {
        let blocks = self.final_within(self.computed).len();
        trie.publish(&mut self.table, &self.chain, blocks);
        trie.settle(&mut self.table);
        let (snapshots, recurrent) = (take(&mut self.snapshots), trie.shape().has(CacheGroup::Recurrent));
        let state_after =
            |tokens| snapshots.iter().find(|snapshot| snapshot.tokens == tokens).map(|snapshot| snapshot.block);
        let Some(checkpoints) = &self.checkpoints else { return };
        for blocks in self.boundaries(self.computed) {
            let state = state_after(blocks * self.chain.block_size());
            if state.is_some() || !recurrent {
                trie.pass_boundary(&mut self.table, blocks, state);
                checkpoints.after(blocks).into_iter().for_each(|kind| trie.checkpoint(&self.table, &self.chain, kind));
            }
        }
        state_after(self.computed).into_iter().for_each(|state| trie.continue_from(&mut self.table, state));
    }

    /// Leaves a checkpoint as near as it can to where the strand has got.
    pub(crate) fn checkpoint_end(&self, trie: &mut BlockTrie) {
        if self.checkpoints.is_some() {
            trie.checkpoint(&self.table, &self.chain, Checkpoint::ReplyEnd);
        }
    }

    fn blocks(&self) -> Blocks<'_> {
        Blocks { full: self.table.full(), sliding: self.table.sliding() }
    }

    pub(crate) fn place(&self, position: usize) -> Place<'_> {
        Place { blocks: self.blocks(), position }
    }

    /// Gives up the blocks, and with them all progress.
    pub(crate) fn take_table(&mut self) -> BlockTable {
        (self.computed, self.provisional) = (0, None);
        take(&mut self.table)
    }
}
