//! One rank's latest [`Record`] of each conversation, and the order in which they are offered.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use kvloom_engine::BlockHash;

use super::{Record, popular};

const MOST_RECORDS: usize = 4096;
/// Records that share a prefix each keep a copy of its tokens, so they may have more tokens than the cache.
const TOKENS_PER_CACHED_TOKEN: usize = 16;
/// At 6 bytes a token, with its share of a hash, this is 48 MiB.
const MOST_TOKENS: usize = 8 << 20;
/// The chance that a conversation goes on is taken to halve in this time.
const HALF_LIFE: Duration = Duration::from_secs(300);
/// After this long, what has been offered is offered again: the drain may have been called off.
const OFFER_MEMORY: Duration = Duration::from_secs(60);

pub(crate) struct Ledger {
    most_tokens: usize,
    /// Whether a router has labelled anything, and so will come for it.
    pub(super) has_labels: AtomicBool,
    /// The requests that have yet to leave their records.
    pub(super) running: AtomicUsize,
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    /// Oldest first.
    entries: VecDeque<Entry>,
    next_id: u64,
    offered: HashMap<Offered, Instant>,
}

#[derive(Clone)]
struct Entry {
    id: u64,
    record: Arc<Record>,
    ended: Instant,
    /// Whether its conversation has come back before.
    has_returned: bool,
}

#[derive(PartialEq, Eq, Hash)]
enum Offered {
    Conversation(u64),
    Shared(BlockHash),
}

/// Which records to offer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Listing {
    /// The shared ones, as often as they are asked for.
    Popular,
    /// The shared ones and then the conversations, each once.
    Everything,
}

impl Ledger {
    /// `cache_tokens` is what the rank's memory and disk hold, or its context if that is longer, as with sliding layers.
    pub(crate) fn new(cache_tokens: usize) -> Self {
        let (has_labels, running, book) = Default::default();
        let most_tokens = cache_tokens.saturating_mul(TOKENS_PER_CACHED_TOKEN).min(MOST_TOKENS);
        Self { most_tokens, has_labels, running, book }
    }

    fn book(&self) -> MutexGuard<'_, Book> {
        self.book.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Puts `record` in place of its conversation's earlier turns, and forgets the oldest records beyond the limits.
    pub(super) fn remember(&self, record: Arc<Record>, now: Instant) {
        let Book { entries, next_id, .. } = &mut *self.book();
        let before = entries.len();
        entries.retain(|earlier| !record.replaces(&earlier.record));
        if entries.iter().any(|later| later.record.replaces(&record)) {
            return;
        }
        *next_id += 1;
        entries.push_back(Entry { id: *next_id, record, ended: now, has_returned: entries.len() < before });
        let mut tokens = 0;
        let fits = |entry: &&Entry| {
            tokens += entry.record.weight();
            tokens <= self.most_tokens
        };
        let kept = entries.iter().rev().take(MOST_RECORDS).take_while(fits).count();
        entries.drain(..entries.len() - kept);
    }

    /// Lets what was offered long ago be offered again.
    pub(super) fn forget_old_offers(&self, now: Instant) {
        self.book().offered.retain(|_, at| now.saturating_duration_since(*at) < OFFER_MEMORY);
    }

    /// The most valuable records, each with its `cached` tokens, until those reach `tokens`. Records of which nothing
    /// is cached are passed over. Takes time in proportion to the ledger, which is not locked meanwhile.
    pub(super) fn offer(
        &self,
        listing: Listing,
        tokens: usize,
        now: Instant,
        cached: impl Fn(&Record) -> usize,
    ) -> Vec<(Arc<Record>, usize)> {
        let entries = Vec::from_iter(self.book().entries.iter().cloned());
        let is_new = |key| listing == Listing::Popular || self.book().offered.insert(key, now).is_none();
        let popular = popular::find(&Vec::from_iter(entries.iter().map(|entry| &*entry.record)));
        let shared = popular.iter().filter(|popular| is_new(Offered::Shared(popular.name)));
        let is_listed = |entry: &&Entry| listing == Listing::Everything && !entry.record.is_shared;
        let mut ranked = Vec::from_iter(entries.iter().filter(is_listed).map(|entry| (entry.value(now), entry)));
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        let conversations = ranked.iter().filter(|(_, entry)| is_new(Offered::Conversation(entry.id)));
        let records = (shared.map(|popular| Arc::new(popular.to_record())))
            .chain(conversations.map(|(_, entry)| entry.record.clone()));
        let (mut offers, mut total) = (Vec::new(), 0);
        // Taking a record from the iterator marks it as offered, so none is taken beyond the last.
        for (held, record) in records.map(|record| (cached(&record), record)).filter(|&(held, _)| held > 0) {
            offers.push((record, held));
            total += held;
            if total >= tokens {
                break;
            }
        }
        offers
    }
}

impl Entry {
    /// The prefill that it can be expected to save: its tokens, times the chance of a next turn.
    fn value(&self, now: Instant) -> f64 {
        let chance = 0.5f64.powf(now.saturating_duration_since(self.ended).div_duration_f64(HALF_LIFE));
        let tokens = self.record.reusable_tokens(|chain| chain.reusable().len());
        tokens as f64 * if self.has_returned { chance } else { chance / 2.0 }
    }
}
