//! The prefixes that one endpoint was sent, in order of last use.
//!
//! The blocks that a prompt was the last to use are one stretch of that prompt, here called a run. A new prompt
//! takes over the heads of the runs along its path and becomes the newest run:
//!
//! ```text
//! sent A B C D    1: A B C D
//! sent A B X      1:     C D    2: A B X
//! ```
//!
//! So the work is a few table operations for each prompt, and none for each block.

pub(crate) mod recap;

use std::collections::BTreeMap;
use std::ops::RangeBounds;

use hashbrown::HashMap;

use crate::Tokens;
use crate::index::prompt::Block;

/// The number of a prompt among those that the endpoint was sent, and of its run.
pub(crate) type Serial = u64;
/// Lower numbers are for the runs that another replica's recap adds.
pub(crate) const FIRST_SERIAL: Serial = 1 << 40;

#[derive(Clone, Copy, Debug)]
struct Entry {
    key: u64,
    end: u32,
    branches: u32,
}

/// Invariant: `entries[first..]` is not empty.
#[derive(Debug)]
struct Run<Note> {
    serial: Serial,
    note: Note,
    entries: Vec<Entry>,
    first: usize,
    /// The tokens of the prompt that precede the run.
    start: Tokens,
}

impl<Note> Run<Note> {
    fn live(&self) -> &[Entry] {
        &self.entries[self.first..]
    }

    fn end(&self) -> Tokens {
        self.entries.last().map_or(self.start, |entry| entry.end.into())
    }

    fn tokens(&self) -> Tokens {
        self.end() - self.start
    }

    /// How many blocks it has in common with `blocks`, whose first is its own. Keys are chained, so the two agree up
    /// to some point and never after. Most part early, hence the search from the front, if `guess` is wrong.
    fn shared(&self, blocks: &[Block], guess: usize) -> usize {
        let live = self.live();
        let agree = |count: usize| {
            live.get(count - 1).zip(blocks.get(count - 1)).is_some_and(|(entry, block)| entry.key == block.key)
        };
        if guess > 0 && agree(guess) && !agree(guess + 1) {
            return guess;
        }
        let mut step = 1;
        while agree(2 * step) {
            step *= 2;
        }
        let mut count = step;
        while step > 1 {
            step /= 2;
            count += if agree(count + step) { step } else { 0 };
        }
        count
    }
}

/// Where a prompt left the first run of the last endpoint that was asked. Most endpoints share the same system prompt
/// with it and no more, so over a large fleet, trying there first saves most of the misses in the processor's cache.
#[derive(Debug, Default)]
pub(crate) struct Fork(usize);

/// The longest prefix of a prompt within some part of the list.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reach {
    pub tokens: Tokens,
    /// The run in which it ends, which is the oldest on its path.
    pub run: Serial,
    /// The tokens before that run, after which an earlier prompt ended or went its own way.
    pub run_start: Tokens,
    pub branches: u32,
}

/// Invariant: no block is older than one that follows it in a prompt. So eviction takes tails before heads, and the
/// blocks held of any prompt are a prefix of it.
#[derive(Debug)]
pub(crate) struct Recency<Note = ()> {
    /// The runs, by the key of their first block.
    runs: HashMap<u64, Run<Note>>,
    order: BTreeMap<Serial, u64>,
    next: Serial,
    /// Runs before this are evicted. They are remembered for a while, to tell why a prompt missed.
    horizon: Serial,
    /// In the runs from the horizon on. What passes the capacity is evicted from the tail of the run at the horizon.
    recent_tokens: Tokens,
    all_tokens: Tokens,
    capacity: Tokens,
}

/// Evicted runs are kept until the list has twice the capacity, or this.
const MIN_MEMORY: Tokens = 1 << 20;
/// Bounds the memory that tiny prompts can take. On a worker, their replies fill the difference.
const MEMORY_PER_RUN: Tokens = 256;

impl<Note> Default for Recency<Note> {
    fn default() -> Self {
        let (runs, order, next, horizon) = (HashMap::new(), BTreeMap::new(), FIRST_SERIAL, FIRST_SERIAL);
        Self { runs, order, next, horizon, recent_tokens: 0, all_tokens: 0, capacity: 0 }
    }
}

impl<Note: Default> Recency<Note> {
    pub(crate) fn capacity(&self) -> Tokens {
        self.capacity
    }

    pub(crate) fn held_tokens(&self) -> Tokens {
        self.recent_tokens.min(self.capacity)
    }

    /// How much of a prompt is held, and how much is held or remembered. Leaves recency alone.
    pub(crate) fn lookup(&self, blocks: &[Block]) -> (Reach, Reach) {
        self.lookup_after(blocks, &mut Fork::default())
    }

    pub(crate) fn lookup_after(&self, blocks: &[Block], fork: &mut Fork) -> (Reach, Reach) {
        let mut rest = blocks;
        let (mut held, mut seen) = (Reach::default(), Reach::default());
        while let Some(run) = rest.first().and_then(|block| self.runs.get(&block.key)) {
            let is_first = rest.len() == blocks.len();
            let shared = run.shared(rest, if is_first { fork.0 } else { 0 });
            fork.0 = if is_first { shared } else { fork.0 };
            let last = run.live()[shared - 1];
            seen = Reach { tokens: last.end.into(), run: run.serial, run_start: run.start, branches: last.branches };
            if run.serial > self.horizon {
                held = seen;
            } else if run.serial == self.horizon {
                let overflow = self.recent_tokens - self.held_tokens();
                held = Reach { tokens: seen.tokens.min(run.end() - overflow), ..seen };
            }
            rest = &rest[shared..];
        }
        (held, seen)
    }

    pub(crate) fn insert(&mut self, blocks: &[Block], whole_blocks: usize) -> Serial {
        let blocks = &blocks[..blocks.partition_point(|block| block.end <= u32::MAX.into())];
        let mut entries = Vec::with_capacity(blocks.len());
        while let Some(mut run) = blocks.get(entries.len()).and_then(|block| self.take(block.key)) {
            let shared = run.shared(&blocks[entries.len()..], 0);
            entries.extend_from_slice(&run.live()[..shared]);
            run.start = run.live()[shared - 1].end.into();
            run.first += shared;
            self.put(run);
        }
        let known = entries.len();
        if let Some(fork) = entries.last_mut().filter(|_| known < blocks.len()) {
            fork.branches = fork.branches.saturating_add(1);
        }
        // A partial last block is no branch: a continuation of this very prompt replaces it.
        entries.extend(blocks.iter().enumerate().skip(known).map(|(position, block)| Entry {
            key: block.key,
            end: block.end as u32,
            branches: u32::from(position + 1 < whole_blocks),
        }));
        let serial = self.next;
        self.next += 1;
        self.put(Run { serial, note: Note::default(), entries, first: 0, start: 0 });
        self.trim();
        serial
    }

    /// What the owner keeps with run `serial`, for as long as any of that is left.
    pub(crate) fn note(&self, serial: Serial) -> Option<&Note> {
        Some(&self.runs.get(self.order.get(&serial)?)?.note)
    }

    pub(crate) fn set_note(&mut self, serial: Serial, note: Note) {
        if let Some(run) = self.run_mut(serial) {
            run.note = note;
        }
    }

    /// Removes the blocks past `keep` tokens that only prompt `serial` has used.
    pub(crate) fn retract(&mut self, serial: Serial, keep: Tokens) {
        if let Some(mut run) = self.order.get(&serial).copied().and_then(|key| self.take(key)) {
            let kept = run.live().partition_point(|entry| Tokens::from(entry.end) <= keep);
            run.entries.truncate(run.first + kept);
            self.put(run);
            self.trim();
        }
    }

    pub(crate) fn resize(&mut self, capacity: Tokens) {
        self.capacity = capacity;
        self.trim();
    }

    /// Counts run `serial` and all before it as evicted.
    pub(crate) fn evict_through(&mut self, serial: Serial) {
        self.move_horizon(self.horizon.max(serial + 1));
    }

    /// Counts run `serial` and all after it as held, as far as the capacity allows.
    pub(crate) fn restore_from(&mut self, serial: Serial) {
        self.move_horizon(self.horizon.min(serial));
    }

    pub(crate) fn clear(&mut self) {
        *self = Self { next: self.next, horizon: self.next, capacity: self.capacity, ..Self::default() };
    }

    /// Takes time linear in the number of runs.
    pub(crate) fn tokens_in(&self, serials: impl RangeBounds<Serial>) -> Tokens {
        self.order.range(serials).map(|(_, key)| self.runs[key].tokens()).sum()
    }

    fn run_mut(&mut self, serial: Serial) -> Option<&mut Run<Note>> {
        self.runs.get_mut(self.order.get(&serial)?)
    }

    fn move_horizon(&mut self, horizon: Serial) {
        self.horizon = horizon;
        self.recent_tokens = self.tokens_in(horizon..);
        self.trim();
    }

    fn trim(&mut self) {
        let memory = self.capacity.saturating_mul(2).max(MIN_MEMORY);
        while let Some((&serial, &key)) = self.order.first_key_value()
            && (self.runs.len() as Tokens > memory / MEMORY_PER_RUN
                || self.all_tokens > memory && serial < self.horizon)
        {
            self.take(key);
        }
        if self.recent_tokens <= self.capacity {
            return;
        }
        for (&serial, key) in self.order.range(self.horizon..) {
            let newer = self.recent_tokens - self.runs[key].tokens();
            if newer < self.capacity {
                self.horizon = serial;
                break;
            }
            (self.horizon, self.recent_tokens) = (serial + 1, newer);
        }
    }

    fn take(&mut self, key: u64) -> Option<Run<Note>> {
        let run = self.runs.remove(&key)?;
        self.order.remove(&run.serial);
        self.all_tokens -= run.tokens();
        self.recent_tokens -= if run.serial >= self.horizon { run.tokens() } else { 0 };
        Some(run)
    }

    fn put(&mut self, mut run: Run<Note>) {
        let Some(&Entry { key, .. }) = run.live().first() else { return };
        if run.live().len() < run.entries.capacity() / 2 {
            (run.entries, run.first) = (run.live().to_vec(), 0);
        }
        // Only a collision of hashes leaves a run under this key.
        self.take(key);
        self.all_tokens += run.tokens();
        self.recent_tokens += if run.serial >= self.horizon { run.tokens() } else { 0 };
        self.order.insert(run.serial, key);
        self.runs.insert(key, run);
    }
}
