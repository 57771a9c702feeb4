//! The memory that grammars take, counted for each request and for all together.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::PromptError;

const POOL_BYTES: usize = 1 << 30;
const REQUEST_BYTES: usize = 256 << 20;
/// Requests that take more than this may fill only half of the pool, so that ordinary ones still find room.
const ORDINARY_BYTES: usize = 8 << 20;

/// The bytes of all requests' grammars.
#[derive(Default)]
pub(super) struct Pool(AtomicUsize);

/// One request's part of the pool, which dropping it gives back.
pub(super) struct Reservation {
    pool: Arc<Pool>,
    bytes: usize,
}

impl Reservation {
    pub(super) fn new(pool: &Arc<Pool>) -> Reservation {
        Reservation { pool: pool.clone(), bytes: 0 }
    }

    /// Records that the request now takes `bytes`, and fails if it has grown past a limit.
    pub(super) fn resize(&mut self, bytes: usize) -> Result<(), PromptError> {
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes <= before {
            self.pool.0.fetch_sub(before - bytes, Relaxed);
            return Ok(());
        }
        let total = self.pool.0.fetch_add(bytes - before, Relaxed) + (bytes - before);
        if bytes > REQUEST_BYTES {
            return Err(PromptError::Grammar(format!("it takes more than {} MiB", REQUEST_BYTES >> 20)));
        }
        let room = if bytes > ORDINARY_BYTES { POOL_BYTES / 2 } else { POOL_BYTES };
        if total > room { Err(PromptError::GrammarsFull) } else { Ok(()) }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.pool.0.fetch_sub(self.bytes, Relaxed);
    }
}
