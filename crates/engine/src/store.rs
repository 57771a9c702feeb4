//! An engine's KV blocks, as other threads see them while it runs: this is how KV gets in and out.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kvloom_cache::{BlockCounts, BlockHash, BlockId, BlockTable, BlockTrie, Chain, Observer};
use kvloom_model::{BlockMemory, CacheGroup, NotFinite};

/// The trie and the memory that it accounts for. The lock is never held during a forward pass or a copy.
pub struct KvStore {
    trie: Mutex<BlockTrie>,
    memory: Arc<dyn BlockMemory>,
}

impl KvStore {
    pub fn new(blocks: usize, memory: Arc<dyn BlockMemory>) -> Arc<Self> {
        Arc::new(Self { trie: Mutex::new(BlockTrie::new(blocks)), memory })
    }

    pub(crate) fn trie(&self) -> MutexGuard<'_, BlockTrie> {
        self.trie.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn counts(&self) -> BlockCounts {
        self.trie().counts()
    }

    pub fn observe(&self, observer: Box<dyn Observer>) {
        self.trie().observe(observer);
    }

    /// The size of a block on its way in or out.
    pub fn block_bytes(&self) -> usize {
        self.memory.content_bytes(CacheGroup::Full)
    }

    /// How many blocks of `prompt` need no computing. Changes nothing.
    pub fn matched(&self, prompt: &Chain) -> usize {
        self.trie().matched(prompt.reusable())
    }

    /// Makes room for the blocks of `prompt` that the cache lacks, or gives `None` while the pool has none.
    pub fn import(self: &Arc<Self>, prompt: &Arc<Chain>) -> Option<Import> {
        let mut table = BlockTable::default();
        let complete = self.trie().reserve(&mut table, prompt.reusable(), prompt.reusable().len())?;
        Some(Import { hold: Hold { store: self.clone(), table }, prompt: prompt.clone(), complete })
    }
}

/// Keeps blocks from eviction until dropped.
struct Hold {
    store: Arc<KvStore>,
    table: BlockTable,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.store.trie().release(&mut self.table);
    }
}

/// Computed blocks, from the start of a chain. They stay in the pool, unchanged, until this is dropped.
pub struct Export {
    hold: Hold,
    hashes: Vec<BlockHash>,
}

impl Export {
    pub(crate) fn new(store: &Arc<KvStore>, table: &BlockTable, hashes: &[BlockHash]) -> Self {
        let table = store.trie().share(table, hashes.len());
        Self { hold: Hold { store: store.clone(), table }, hashes: hashes.to_vec() }
    }

    pub fn hashes(&self) -> &[BlockHash] {
        &self.hashes
    }

    pub fn block_ids(&self) -> &[BlockId] {
        self.hold.table.blocks()
    }

    /// Makes `into` the block at `index`.
    pub fn read(&self, index: usize, into: &mut Vec<u8>) {
        into.resize(self.hold.store.block_bytes(), 0);
        self.hold.store.memory.read(CacheGroup::Full, self.block_ids()[index], into);
    }
}

/// Fills a prompt's missing blocks in order. Those that have been added stay cached when this is dropped, and the
/// prompt's sequence finds them like any others.
pub struct Import {
    hold: Hold,
    prompt: Arc<Chain>,
    complete: usize,
}

impl Import {
    pub fn missing(&self) -> &[BlockHash] {
        &self.prompt.reusable()[self.complete..]
    }

    pub fn block_bytes(&self) -> usize {
        self.hold.store.block_bytes()
    }

    /// Takes the content of the first missing block.
    pub fn add(&mut self, block: &[u8]) -> Result<(), NotFinite> {
        assert_eq!(block.len(), self.block_bytes());
        let Hold { store, table } = &mut self.hold;
        store.memory.write(CacheGroup::Full, table.blocks()[self.complete], block)?;
        self.complete += 1;
        let mut trie = store.trie();
        trie.publish(table, &self.prompt, self.complete);
        trie.settle(table);
        Ok(())
    }
}
