//! Events on their way from the engine's thread to the publisher.

use std::mem::take;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kvloom_api::kv_events::{Event, ImageInBlock, Removed, Stored, short_hash};
use kvloom_engine::{BlockHash, CacheGroup, CacheShape, Observer};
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

pub(super) struct NoteTaker {
    pub(super) notebook: Arc<Notebook>,
    pub(super) shape: CacheShape,
}

impl NoteTaker {
    /// A model with full attention alone names no group.
    fn index(&self, group: CacheGroup) -> Option<u32> {
        (self.shape.checkpoint_bytes() > 0).then_some(group as u32)
    }
}

/// vLLM's name for a group's kind of layer.
fn kind(group: CacheGroup) -> &'static str {
    match group {
        CacheGroup::Full => "full_attention",
        CacheGroup::Sliding => "sliding_window",
        CacheGroup::Recurrent => "mamba",
    }
}

impl Observer for NoteTaker {
    fn stored(&mut self, group: CacheGroup, block: kvloom_engine::Stored<'_>) {
        let (hash, parent) = (short_hash(&block.hash.0), block.parent.map(|parent| short_hash(&parent.0)));
        let images = |index| {
            block.images.iter().map(move |image| ImageInBlock {
                block: index,
                hash: hex::encode(image.hash),
                offset: image.tokens.start as i64 - block.position as i64,
            })
        };
        let (index, mut events) = (self.index(group), self.notebook.lock());
        // The groups' blocks come in turns, so the event to continue may lie behind another group's.
        let mut latest = events
            .iter_mut()
            .rev()
            .take(2)
            .map_while(|event| if let Event::Stored(stored) = event { Some(stored) } else { None });
        if let Some(last) = latest.find(|stored| stored.group == index)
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
            group: index,
            attention_kind: index.map(|_| kind(group).into()),
            sliding_window: (group == CacheGroup::Sliding).then_some(self.shape.window),
            ..Stored::default()
        };
        self.notebook.push(&mut events, Event::Stored(stored));
    }

    fn removed(&mut self, group: CacheGroup, hash: BlockHash) {
        let (hash, mut events) = (short_hash(&hash.0), self.notebook.lock());
        if let Some(Event::Removed(last)) = events.last_mut()
            && last.group == self.index(group)
        {
            return last.hashes.push(hash);
        }
        let removed = Removed { hashes: vec![hash], medium: Some(MEDIUM.into()), group: self.index(group) };
        self.notebook.push(&mut events, Event::Removed(removed));
    }
}
