//! The memory that all request bodies of one server may take together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

use super::storage::Storage;
use crate::{ApiError, limits};

/// Clones share one account.
#[derive(Clone, Debug)]
pub struct BodyBudget {
    total: usize,
    used: Arc<AtomicUsize>,
}

impl BodyBudget {
    pub fn new(total_bytes: usize) -> Self {
        Self { total: total_bytes, used: Arc::default() }
    }
}

impl Default for BodyBudget {
    fn default() -> Self {
        Self::new(limits::TOTAL_BODY_BYTES)
    }
}

/// Bytes that count against a budget until this is dropped.
#[derive(Debug)]
pub struct Reservation {
    budget: BodyBudget,
    bytes: usize,
}

impl Reservation {
    /// An empty one. The budget is taken to be at least `largest_body`, so that any one body fits.
    pub fn new(largest_body: usize, budget: &BodyBudget) -> Self {
        Self { budget: BodyBudget { total: budget.total.max(largest_body), used: budget.used.clone() }, bytes: 0 }
    }

    /// Fails with 503, and reserves nothing more, past the budget.
    pub fn grow(&mut self, bytes: usize) -> Result<(), ApiError> {
        let used = self.budget.used.fetch_add(bytes, Relaxed) + bytes;
        self.check(self.bytes + bytes, used).inspect_err(|_| _ = self.budget.used.fetch_sub(bytes, Relaxed))?;
        self.bytes += bytes;
        Ok(())
    }

    /// Small bodies may pass the total by a quarter, so that large uploads do not shut out everyone else.
    fn check(&self, length: usize, used: usize) -> Result<(), ApiError> {
        let total = self.budget.total;
        let reserve = if length <= limits::SMALL_BODY_BYTES { total / 4 } else { 0 };
        if used > total.saturating_add(reserve) {
            let message = format!("The request bodies in flight have reached their limit of {total} bytes. Try again.");
            return Err(ApiError::unavailable(message));
        }
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}

/// A body that is arriving. Its bytes count against the budget until it is dropped, or until the last clone of the
/// `Bytes` that it becomes is.
#[derive(Debug)]
pub struct BodyBuffer {
    reservation: Reservation,
    limit: usize,
    /// The length that the client has declared, or 0.
    declared: usize,
    /// The first piece, while it is the only one. Most bodies come in one, and are not copied.
    only: Bytes,
    joined: Storage,
}

impl BodyBuffer {
    /// `limit` is the most bytes of this one body.
    pub fn new(limit: usize, budget: &BodyBudget) -> Self {
        let reservation = Reservation::new(limit, budget);
        Self { reservation, limit, declared: 0, only: Bytes::new(), joined: Storage::Heap(Vec::new()) }
    }

    /// An empty buffer for what this one decompresses to. It has as much room as if this one were already gone.
    pub(super) fn successor(&self) -> Self {
        let Reservation { budget, bytes } = &self.reservation;
        Self::new(self.limit, &BodyBudget { total: budget.total.saturating_add(*bytes), used: budget.used.clone() })
    }

    /// Refuses early a body whose declared length does not fit. Nothing is reserved, since a declaration costs a
    /// client nothing.
    pub fn declare(&mut self, length: usize) -> Result<(), ApiError> {
        self.declared = length;
        self.check_limit(length)?;
        self.reservation.check(length, self.reservation.budget.used.load(Relaxed).saturating_add(length))
    }

    /// Fails with 413 past the limit of one body, and with 503 past the budget.
    pub fn push(&mut self, piece: Bytes) -> Result<(), ApiError> {
        let length = self.as_ref().len() + piece.len();
        self.check_limit(length)?;
        self.reservation.grow(piece.len())?;
        if length == piece.len() {
            self.only = piece;
        } else if !piece.is_empty() {
            let appended = [std::mem::take(&mut self.only), piece]
                .iter()
                .try_for_each(|piece| self.joined.append(piece, self.declared, self.limit));
            appended.map_err(|error| ApiError::unavailable(format!("There is no memory for the body: {error}.")))?;
        }
        Ok(())
    }

    fn check_limit(&self, length: usize) -> Result<(), ApiError> {
        if length > self.limit { Err(ApiError::too_large(self.limit)) } else { Ok(()) }
    }
}

impl AsRef<[u8]> for BodyBuffer {
    fn as_ref(&self) -> &[u8] {
        if self.only.is_empty() { self.joined.as_ref() } else { &self.only }
    }
}

/// An edited copy of a body, which keeps the original counted against the budget for as long as the copy lives.
pub fn edited_body(original: &Bytes, edited: Bytes) -> Bytes {
    struct Edited {
        edited: Bytes,
        _original: Bytes,
    }
    impl AsRef<[u8]> for Edited {
        fn as_ref(&self) -> &[u8] {
            &self.edited
        }
    }
    Bytes::from_owner(Edited { edited, _original: original.clone() })
}
