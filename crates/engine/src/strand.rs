//! Tokens on their way through the cache and the model.

use std::mem::take;
use std::ops::Range;

use kvloom_cache::{BlockTable, BlockTrie, Chain};
use kvloom_model::{Blocks, Chunk, Place};

/// A request's own tokens, or one of its spans.
pub(crate) struct Strand {
    pub(crate) chain: Chain,
    pub(crate) table: BlockTable,
    /// The positions below this need no more work.
    pub(crate) computed: usize,
    /// What the current step computes, ascending, and the tokens there.
    positions: Vec<u32>,
    tokens: Vec<u32>,
    /// How many of the last of those are guesses, past the end of the chain.
    guesses: usize,
}

impl Strand {
    pub(crate) fn new(chain: Chain) -> Self {
        Self { chain, table: BlockTable::default(), computed: 0, positions: Vec::new(), tokens: Vec::new(), guesses: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.chain.tokens().len()
    }

    /// Finds blocks for the first `needed` tokens, taking as many of the first `reusable` from the trie as it has.
    /// Returns how many tokens its complete blocks then hold, or `None`, with nothing changed, if the pool is short.
    pub(crate) fn reserve(&mut self, trie: &mut BlockTrie, reusable: usize, needed: usize) -> Option<usize> {
        let size = self.chain.block_size();
        let blocks = trie.reserve(&mut self.table, self.chain.within(reusable), needed.div_ceil(size))?;
        let complete = self.len().min(blocks * size);
        self.computed = self.computed.max(complete);
        Some(complete)
    }

    /// Puts `positions` in the current step, and publishes the blocks that it will complete. Returns how many.
    pub(crate) fn schedule(&mut self, trie: &mut BlockTrie, positions: impl Iterator<Item = usize>) -> usize {
        self.positions.extend(positions.map(|position| position as u32));
        self.tokens.extend(self.positions.iter().map(|&position| self.chain.tokens()[position as usize]));
        let blocks = self.chain.within(self.end()).len();
        trie.publish(&mut self.table, &self.chain, blocks);
        self.positions.len()
    }

    /// Adds tokens that may follow the chain to a step that reaches its end. False if the pool is short.
    pub(crate) fn schedule_guesses(&mut self, trie: &mut BlockTrie, guesses: &[u32]) -> bool {
        let positions = self.len()..self.len() + guesses.len();
        let reserved = trie.reserve(&mut self.table, &[], positions.end.div_ceil(self.chain.block_size())).is_some();
        if reserved {
            self.positions.extend(positions.map(|position| position as u32));
            self.tokens.extend(guesses);
            self.guesses = guesses.len();
        }
        reserved
    }

    /// Publishes the blocks that right guesses have completed.
    pub(crate) fn publish_computed(&mut self, trie: &mut BlockTrie) {
        self.schedule(trie, std::iter::empty());
        self.settle(trie);
    }

    /// What `computed` will be after the current step.
    pub(crate) fn end(&self) -> usize {
        self.positions.iter().nth_back(self.guesses).map_or(self.computed, |&last| last as usize + 1)
    }

    /// The current step's work, if there is any, with logits from position `first_logits` on.
    pub(crate) fn chunk(&self, first_logits: usize) -> Option<Chunk<'_>> {
        let Self { positions, tokens, table, .. } = self;
        let logit_rows = self.scheduled_in(first_logits..usize::MAX);
        (!tokens.is_empty()).then(|| Chunk {
            tokens,
            positions,
            blocks: Blocks { full: table.blocks(), sliding: &[] },
            recurrence: Default::default(),
            logit_rows,
            received: None,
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

    pub(crate) fn place(&self, position: usize) -> Place<'_> {
        Place { blocks: Blocks { full: self.table.blocks(), sliding: &[] }, position }
    }

    /// Gives up the blocks, and with them all progress.
    pub(crate) fn take_table(&mut self) -> BlockTable {
        self.computed = 0;
        take(&mut self.table)
    }
}
