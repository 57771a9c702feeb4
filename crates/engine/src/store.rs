//! An engine's blocks, as other threads see them while it runs: this is how KV and checkpoints get in and out.

use std::mem::take;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kvloom_cache::{BlockCounts, BlockHash, BlockId, BlockTable, BlockTrie, CacheGroup, Chain, Observer, Pin, Pins};
use kvloom_model::{BlockMemory, NotFinite};

use crate::config::EngineInfo;

/// The trie and the memory that it accounts for. The lock is never held during a forward pass or a copy.
pub struct KvStore {
    info: EngineInfo,
    trie: Mutex<BlockTrie>,
    memory: Arc<dyn BlockMemory>,
    /// Present while the engine works ahead.
    idle_work: Mutex<Option<IdleWork>>,
}

#[derive(Clone, Copy)]
struct IdleWork {
    /// The blocks that were active before it took its own.
    others_blocks: usize,
    /// Whether an import has found no room since.
    is_in_the_way: bool,
}

impl KvStore {
    pub fn new(info: &EngineInfo, memory: Arc<dyn BlockMemory>) -> Arc<Self> {
        let discarded = memory.clone();
        let trie =
            BlockTrie::new(info.cache, info.cache_bytes, Box::new(move |group, id| discarded.discard(group, id)));
        Arc::new(Self { info: *info, trie: Mutex::new(trie), memory, idle_work: Mutex::default() })
    }

    pub(crate) fn trie(&self) -> MutexGuard<'_, BlockTrie> {
        self.trie.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The blocks of work done ahead count as cached, since any request may have them.
    pub fn counts(&self) -> BlockCounts {
        let idle_work = self.idle_work();
        let counts = self.trie().counts();
        let active = idle_work.map_or(counts.active, |work| counts.active.min(work.others_blocks));
        BlockCounts { active, cached: counts.cached + counts.active - active, ..counts }
    }

    /// To be locked before the trie.
    fn idle_work(&self) -> MutexGuard<'_, Option<IdleWork>> {
        self.idle_work.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Comes before each step of working ahead. False if the work must give its blocks up instead.
    pub(crate) fn begin_idle_work(&self) -> bool {
        let begin = || IdleWork { others_blocks: self.trie().counts().active, is_in_the_way: false };
        !self.idle_work().get_or_insert_with(begin).is_in_the_way
    }

    pub(crate) fn end_idle_work(&self) {
        *self.idle_work() = None;
    }

    pub fn observe(&self, observer: Box<dyn Observer>) {
        self.trie().observe(observer);
    }

    /// The size of the largest block on its way in or out.
    pub fn block_bytes(&self) -> usize {
        CacheGroup::ALL.into_iter().map(|group| self.memory.content_bytes(group)).fold(0, usize::max)
    }

    /// What a block is called on disk and in transfers, or `None` if it holds nothing.
    fn name(&self, group: CacheGroup, index: usize, hashes: &[BlockHash]) -> Option<BlockHash> {
        let (shape, holds_anything) = (&self.info.cache, |group| self.memory.content_bytes(group) > 0);
        // Where all layers slide, a block within the first window is the same as if none did.
        let within_window = group == CacheGroup::Sliding && (index + 1) * shape.block_size <= shape.window;
        let plain = group == CacheGroup::Full || (within_window && !holds_anything(CacheGroup::Full));
        holds_anything(group).then(|| if plain { hashes[index] } else { hashes[index].in_group(group, shape.window) })
    }

    /// How many blocks of `prompt` need no computing. Changes nothing.
    pub fn matched(&self, prompt: &Chain) -> usize {
        let trie = self.trie();
        prompt.resumable(prompt.reusable(), |prefix| trie.resumable(prefix, prompt.is_whole()))
    }

    /// What [`Self::matched`] would be after importing the blocks that are `elsewhere`.
    pub fn reachable(&self, prompt: &Chain, elsewhere: impl Fn(&BlockHash) -> bool) -> usize {
        self.deepest(prompt, BlockTrie::has, elsewhere)
    }

    /// The most blocks of `prompt` after which another engine could resume, given what can be read from this cache
    /// now and the blocks that are `elsewhere`.
    pub fn exportable(&self, prompt: &Chain, elsewhere: impl Fn(&BlockHash) -> bool) -> usize {
        self.deepest(prompt, BlockTrie::has_filled, elsewhere)
    }

    /// The name and the size of each block that resuming `prompt` after `blocks` blocks takes.
    pub fn needed(&self, prompt: &Chain, blocks: usize) -> impl Iterator<Item = (BlockHash, usize)> {
        CacheGroup::ALL.into_iter().flat_map(move |group| {
            let named =
                move |index| Some((self.name(group, index, prompt.hashes())?, self.memory.content_bytes(group)));
            self.info.cache.needed(group, blocks, prompt.is_whole()).filter_map(named)
        })
    }

    /// Holds those of the [`Self::needed`] blocks that can be read from this cache now.
    pub fn export(self: &Arc<Self>, prompt: &Chain, blocks: usize) -> Export {
        let hashes = &prompt.hashes()[..blocks];
        let pins = self.trie().pin_filled(hashes, prompt.is_whole());
        Export::of(self, pins, hashes)
    }

    fn deepest(
        &self,
        prompt: &Chain,
        is_cached: fn(&BlockTrie, CacheGroup, &BlockHash) -> bool,
        elsewhere: impl Fn(&BlockHash) -> bool,
    ) -> usize {
        let hashes = prompt.reusable();
        let has = |group, index: usize| {
            let cached = is_cached(&self.trie(), group, &hashes[index]);
            cached || self.name(group, index, hashes).is_none_or(|name| elsewhere(&name))
        };
        let nodes = (0..hashes.len()).take_while(|&index| has(CacheGroup::Full, index)).count();
        prompt.resumable(&hashes[..nodes], |prefix| {
            self.info.cache.deepest_resumable(0..prefix.len(), prompt.is_whole(), has)
        })
    }

    /// The blocks of `prompt` after which a decode worker takes over from a prefill worker.
    pub fn handover(&self, prompt: &Chain) -> usize {
        let checkpoint = self.info.handover_checkpoint(prompt.tokens().len()).filter(|_| !prompt.is_whole());
        checkpoint.unwrap_or(usize::MAX).min(prompt.reusable().len())
    }

    /// Makes room for what the cache lacks to resume `prompt` after `blocks` blocks, or gives `None` while it has none.
    pub fn import(self: &Arc<Self>, prompt: &Arc<Chain>, blocks: usize) -> Option<Import> {
        let mut trie = self.trie();
        let Some((mut pins, empty)) = trie.pin_for_import(prompt, blocks) else {
            drop(trie);
            self.idle_work().iter_mut().for_each(|work| work.is_in_the_way = true);
            return None;
        };
        let (mut places, mut names) = (Vec::new(), Vec::new());
        for place in empty {
            let Pin { group, index, .. } = pins.as_slice()[place];
            match self.name(group, index, prompt.hashes()) {
                Some(name) => {
                    places.push(place);
                    names.push(name);
                }
                None => trie.publish_pin(&mut pins, place, prompt),
            }
        }
        Some(Import { hold: Hold { store: self.clone(), pins }, prompt: prompt.clone(), places, names, added: 0 })
    }
}

/// Keeps blocks from eviction until dropped.
struct Hold {
    store: Arc<KvStore>,
    pins: Pins,
}

impl Hold {
    fn block_bytes(&self, place: usize) -> usize {
        self.store.memory.content_bytes(self.pins.as_slice()[place].group)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.store.trie().unpin(take(&mut self.pins));
    }
}

/// Computed blocks, from the start of a chain. They stay in the pool, unchanged, until this is dropped.
pub struct Export {
    hold: Hold,
    /// For each block that holds anything: its place among the pins, and its name.
    places: Vec<usize>,
    names: Vec<BlockHash>,
}

impl Export {
    /// What resuming after `hashes` takes, and with `earlier` also the checkpoints on the way there.
    pub(crate) fn new(store: &Arc<KvStore>, table: &BlockTable, hashes: &[BlockHash], earlier: bool) -> Self {
        let pins = store.trie().pin(table, hashes, earlier);
        Self::of(store, pins, hashes)
    }

    fn of(store: &Arc<KvStore>, pins: Pins, hashes: &[BlockHash]) -> Self {
        let named = |(place, pin): (usize, &Pin)| Some((place, store.name(pin.group, pin.index, hashes)?));
        let (places, names) = pins.as_slice().iter().enumerate().filter_map(named).unzip();
        Self { hold: Hold { store: store.clone(), pins }, places, names }
    }

    /// The blocks' names, in order of position.
    pub fn hashes(&self) -> &[BlockHash] {
        &self.names
    }

    /// Those of the trie's nodes.
    pub fn block_ids(&self) -> impl Iterator<Item = BlockId> {
        self.hold.pins.as_slice().iter().filter(|pin| pin.group == CacheGroup::Full).map(|pin| pin.id)
    }

    pub fn block_bytes(&self, index: usize) -> usize {
        self.hold.block_bytes(self.places[index])
    }

    /// Makes `into` the block at `index`.
    pub fn read(&self, index: usize, into: &mut Vec<u8>) {
        let Pin { group, id, .. } = self.hold.pins.as_slice()[self.places[index]];
        into.resize(self.block_bytes(index), 0);
        self.hold.store.memory.read(group, id, into);
    }
}

/// Fills a prompt's missing blocks in order. Those that have been added stay cached when this is dropped, and the
/// prompt's sequence finds them like any others.
pub struct Import {
    hold: Hold,
    prompt: Arc<Chain>,
    /// For each block that was missing: its place among the pins, and its name.
    places: Vec<usize>,
    names: Vec<BlockHash>,
    added: usize,
}

impl Import {
    pub fn missing(&self) -> &[BlockHash] {
        &self.names[self.added..]
    }

    /// The size of the first missing block.
    pub fn block_bytes(&self) -> usize {
        self.hold.block_bytes(self.places[self.added])
    }

    /// Takes the content of the first missing block.
    pub fn add(&mut self, block: &[u8]) -> Result<(), NotFinite> {
        assert_eq!(block.len(), self.block_bytes());
        let (Hold { store, pins }, place) = (&mut self.hold, self.places[self.added]);
        let Pin { group, id, .. } = pins.as_slice()[place];
        store.memory.write(group, id, block)?;
        self.added += 1;
        store.trie().publish_pin(pins, place, &self.prompt);
        Ok(())
    }
}
