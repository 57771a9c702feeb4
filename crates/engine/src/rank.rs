//! A sequence's place in the queue.

/// The least goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub(crate) priority: i64,
    /// How many other sequences of its request go before it. Every request's first comes before any request's second.
    pub(crate) siblings_ahead: usize,
    pub(crate) arrival: u64,
}

impl Rank {
    pub(crate) fn new(priority: i64) -> Self {
        Self { priority, ..Self::default() }
    }

    /// Whether a waiting sequence of this rank may take the seat of a running one. Being older is not enough.
    pub(crate) fn displaces(self, running: Self) -> bool {
        (self.priority, self.siblings_ahead) < (running.priority, running.siblings_ahead)
    }
}
