//! What the handlers of a request tell the access log, which sits outside them.

use std::sync::{Arc, Mutex, PoisonError};

use http::Extensions;

use crate::Usage;

/// A handle in a request's extensions. It is empty, and writing to it does nothing, unless the request is being recorded.
#[derive(Clone, Debug, Default)]
pub struct RequestNotes(Option<Arc<Mutex<Notes>>>);

#[derive(Debug, Default)]
pub struct Notes {
    /// The model as the client named it.
    pub model: Option<String>,
    /// The worker that was chosen, for a face whose replies do not name it.
    pub worker: Option<String>,
    /// The router's estimate of the prompt, for a reply that reports no usage.
    pub estimate: Option<PromptEstimate>,
    /// Whether a stream that began well has ended in an error event.
    pub has_failed: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct PromptEstimate {
    pub tokens: u64,
    pub cached_tokens: u64,
}

impl RequestNotes {
    /// A handle that keeps what is written to it.
    pub fn kept() -> Self {
        Self(Some(Arc::default()))
    }

    pub fn of(extensions: &Extensions) -> Self {
        extensions.get().cloned().unwrap_or_default()
    }

    /// Runs `write` only if the notes are kept.
    pub fn write(&self, write: impl FnOnce(&mut Notes)) {
        if let Some(notes) = &self.0 {
            write(&mut notes.lock().unwrap_or_else(PoisonError::into_inner));
        }
    }

    pub fn take(&self) -> Notes {
        let mut taken = Notes::default();
        self.write(|notes| taken = std::mem::take(notes));
        taken
    }
}

/// The usage of a stream so far, in its response's extensions. An engine in this process keeps it up to date, so the
/// counts are exact even if the client asks for no usage or hangs up.
#[derive(Clone, Debug, Default)]
pub struct RunningUsage(Arc<Mutex<Usage>>);

impl RunningUsage {
    pub fn set(&self, usage: Usage) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = usage;
    }

    pub fn get(&self) -> Usage {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
