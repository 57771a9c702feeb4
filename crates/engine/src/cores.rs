//! Taking turns at a set of cores.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

/// Cores that several models share, one step at a time, in the order of asking. A step's threads wait for each other
/// hundreds of times, so two steps at once on the same cores take far longer than one after the other.
///
/// A clone names the same cores.
#[derive(Clone, Debug, Default)]
pub struct Cores(Arc<(Mutex<Tickets>, Condvar)>);

#[derive(Debug, Default)]
struct Tickets {
    issued: u64,
    ended: u64,
}

/// Holds the cores until it is dropped.
pub(crate) struct CoreTurn<'a>(&'a Cores);

impl Cores {
    fn lock(&self) -> MutexGuard<'_, Tickets> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn take(&self) -> CoreTurn<'_> {
        let mut tickets = self.lock();
        let own = tickets.issued;
        tickets.issued += 1;
        drop(self.0.1.wait_while(tickets, |tickets| tickets.ended < own));
        CoreTurn(self)
    }

    /// `None` if another holds them or waits for them.
    pub(crate) fn take_if_idle(&self) -> Option<CoreTurn<'_>> {
        let mut tickets = self.lock();
        (tickets.issued == tickets.ended).then(|| {
            tickets.issued += 1;
            CoreTurn(self)
        })
    }
}

impl Drop for CoreTurn<'_> {
    fn drop(&mut self) {
        self.0.lock().ended += 1;
        self.0.0.1.notify_all();
    }
}
