//! Who may read cached blocks from the KV port. A ticket is given out over HTTP, so behind the API key, and holds no
//! blocks.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::handover::Record;
use crate::State;
use crate::exchange::random_id;

const LIFETIME: Duration = Duration::from_secs(60);
/// Beyond this many tickets, the oldest ends early.
const MOST_OPEN: usize = 16_384;

/// What a ticket admits to.
#[derive(Clone)]
pub(super) struct Permit {
    /// The ranks whose caches may be read.
    pub(super) ranks: Vec<Weak<State>>,
    /// What the holder is told to pull, if the ticket is an offer's grant.
    pub(super) offer: Option<Arc<Record>>,
}

#[derive(Default)]
pub(super) struct Tickets(Mutex<Book>);

#[derive(Default)]
struct Book {
    /// Each with whether it has been used.
    open: HashMap<String, (Permit, bool)>,
    /// Oldest first.
    issued: VecDeque<(Instant, String)>,
    connections: usize,
    last_activity: Option<Instant>,
}

/// What an engine that is stopping has to wait for.
#[derive(Default)]
pub(super) struct Activity {
    pub(super) is_serving: bool,
    pub(super) has_unused_tickets: bool,
    /// When a ticket was last issued, or a connection last ended.
    pub(super) last: Option<Instant>,
}

/// Counts a connection until it is dropped.
pub(super) struct Serving<'a>(&'a Tickets);

impl Tickets {
    /// The book, less the tickets that have ended.
    fn book(&self) -> MutexGuard<'_, Book> {
        let mut book = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Book { open, issued, .. } = &mut *book;
        while let Some((_, id)) = issued.pop_front_if(|(at, _)| at.elapsed() > LIFETIME || open.len() > MOST_OPEN) {
            open.remove(&id);
        }
        book
    }

    pub(super) fn issue(&self, permit: Permit) -> String {
        let (id, mut book, now) = (random_id(), self.book(), Instant::now());
        book.open.insert(id.clone(), (permit, false));
        book.issued.push_back((now, id.clone()));
        book.last_activity = Some(now);
        id
    }

    /// A ticket can be used any number of times, so that a pull can be tried again by another engine.
    pub(super) fn admit(&self, id: &str) -> Option<(Permit, Serving<'_>)> {
        let mut book = self.book();
        let (permit, is_used) = book.open.get_mut(id)?;
        let permit = permit.clone();
        *is_used = true;
        book.connections += 1;
        Some((permit, Serving(self)))
    }

    pub(super) fn activity(&self) -> Activity {
        let book = self.book();
        let has_unused_tickets = book.open.values().any(|(_, is_used)| !is_used);
        Activity { is_serving: book.connections > 0, has_unused_tickets, last: book.last_activity }
    }
}

impl Drop for Serving<'_> {
    fn drop(&mut self) {
        let mut book = self.0.book();
        book.connections -= 1;
        book.last_activity = Some(Instant::now());
    }
}
