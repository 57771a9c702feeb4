//! Events on their way from the engine's thread to the publisher.

use std::mem::take;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kvloom_api::kv_events::{Event, ImageInBlock, Removed, Stored, short_hash};
use kvloom_engine::{BlockHash, Observer};
use tokio::sync::Notify;

/// vLLM's name for the memory that the model reads, on a CPU too.
const MEDIUM: &str = "GPU";

pub(super) struct Notebook {
    events: Mutex<Vec<Event>>,
    limit: usize,
    written: Notify,
}

impl Notebook {
    pub(super) fn new(limit: usize) -> Self {
        Self { events: Mutex::default(), limit, written: Notify::new() }
    }

    /// Resolves once there is something to take.
    pub(super) async fn written(&self) {
        self.written.notified().await;
    }

    pub(super) fn take(&self) -> Vec<Event> {
        take(&mut self.lock())
    }

    /// When the notebook is full, subscribers are told to forget everything: they then know too little, but nothing
    /// false, and the engine does not wait.
    fn push(&self, events: &mut Vec<Event>, event: Event) {
        if events.is_empty() {
            self.written.notify_one();
        } else if events.len() >= self.limit {
            *events = vec![Event::Cleared];
        }
        events.push(event);
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Event>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct NoteTaker(pub(super) Arc<Notebook>);

impl Observer for NoteTaker {
    fn stored(&mut self, block: kvloom_engine::Stored<'_>) {
        let (hash, parent) = (short_hash(&block.hash.0), block.parent.map(|parent| short_hash(&parent.0)));
        let images = |index| {
            block.images.iter().map(move |image| ImageInBlock {
                block: index,
                hash: hex::encode(image.hash),
                offset: image.tokens.start as i64 - block.position as i64,
            })
        };
        let mut events = self.0.lock();
        if let Some(Event::Stored(last)) = events.last_mut()
            && last.hashes.last() == parent.as_ref()
        {
            last.images.extend(images(last.hashes.len()));
            last.hashes.push(hash);
            return last.tokens.extend(block.tokens);
        }
        let stored = Stored {
            hashes: vec![hash],
            parent,
            tokens: block.tokens.to_vec(),
            block_size: block.tokens.len(),
            medium: Some(MEDIUM.into()),
            cache_salt: block.salt.map(Into::into),
            images: images(0).collect(),
            ..Stored::default()
        };
        self.0.push(&mut events, Event::Stored(stored));
    }

    fn removed(&mut self, hash: BlockHash) {
        let (hash, mut events) = (short_hash(&hash.0), self.0.lock());
        if let Some(Event::Removed(last)) = events.last_mut() {
            return last.hashes.push(hash);
        }
        let removed = Removed { hashes: vec![hash], medium: Some(MEDIUM.into()), group: None };
        self.0.push(&mut events, Event::Removed(removed));
    }
}
