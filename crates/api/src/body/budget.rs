//! The memory that all request bodies of one server may take together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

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

/// A body that is arriving. Its bytes count against the budget until it is dropped, or until the last clone of the
/// `Bytes` that it becomes is.
#[derive(Debug)]
pub struct BodyBuffer {
    budget: BodyBudget,
    limit: usize,
    /// The length that the client has declared, or 0.
    declared: usize,
    /// The first piece, while it is the only one. Most bodies come in one, and are not copied.
    only: Bytes,
    joined: Vec<u8>,
}

impl BodyBuffer {
    /// `limit` is the most bytes of this one body.
    pub fn new(limit: usize, budget: &BodyBudget) -> Self {
        Self { budget: budget.clone(), limit, declared: 0, only: Bytes::new(), joined: Vec::new() }
    }

    /// An empty buffer for what this one decompresses to. It has as much room as if this one were already gone.
    pub(super) fn successor(&self) -> Self {
        let total = self.budget.total.max(self.limit).saturating_add(self.as_ref().len());
        Self::new(self.limit, &BodyBudget { total, used: self.budget.used.clone() })
    }

    /// Refuses early a body whose declared length does not fit. Nothing is reserved, since a declaration costs a
    /// client nothing.
    pub fn declare(&mut self, length: usize) -> Result<(), ApiError> {
        self.declared = length;
        self.check(length, self.budget.used.load(Relaxed).saturating_add(length))
    }

    /// Fails with 413 past the limit of one body, and with 503 past the budget.
    pub fn push(&mut self, piece: Bytes) -> Result<(), ApiError> {
        let length = self.as_ref().len() + piece.len();
        let used = self.budget.used.fetch_add(piece.len(), Relaxed) + piece.len();
        self.check(length, used).inspect_err(|_| _ = self.budget.used.fetch_sub(piece.len(), Relaxed))?;
        if length == piece.len() {
            self.only = piece;
        } else if !piece.is_empty() {
            if length > self.joined.capacity() {
                let most = if length <= self.declared { self.declared } else { self.limit };
                self.joined.reserve_exact(length.saturating_mul(2).min(most) - self.joined.len());
            }
            self.joined.extend_from_slice(&std::mem::take(&mut self.only));
            self.joined.extend_from_slice(&piece);
        }
        Ok(())
    }

    /// Small bodies may pass the total by a quarter, so that large uploads do not shut out everyone else.
    fn check(&self, length: usize, used: usize) -> Result<(), ApiError> {
        let total = self.budget.total.max(self.limit);
        let reserve = if length <= limits::SMALL_BODY_BYTES { total / 4 } else { 0 };
        if length > self.limit {
            Err(ApiError::too_large(self.limit))
        } else if used > total.saturating_add(reserve) {
            let message = format!("The request bodies in flight have reached their limit of {total} bytes. Try again.");
            Err(ApiError::unavailable(message))
        } else {
            Ok(())
        }
    }
}

impl AsRef<[u8]> for BodyBuffer {
    fn as_ref(&self) -> &[u8] {
        if self.joined.is_empty() { &self.only } else { &self.joined }
    }
}

impl Drop for BodyBuffer {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.as_ref().len(), Relaxed);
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
