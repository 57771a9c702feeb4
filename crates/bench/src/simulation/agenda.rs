//! The virtual clock's list of things to come.

use std::collections::BTreeMap;

use kvloom_route::Seconds;

/// Events at one moment come in the order in which they were added.
pub(super) struct Agenda<E> {
    events: BTreeMap<Slot, E>,
    added: u64,
}

/// The bits of a time that is not negative sort as the time does.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slot(u64, u64);

impl<E> Agenda<E> {
    pub(super) fn new() -> Self {
        Self { events: BTreeMap::new(), added: 0 }
    }

    pub(super) fn add(&mut self, time: Seconds, event: E) -> Slot {
        self.added += 1;
        let slot = Slot(time.abs().to_bits(), self.added);
        self.events.insert(slot, event);
        slot
    }

    /// For an alarm that has one time or none.
    pub(super) fn reset(&mut self, alarm: &mut Option<Slot>, time: Option<Seconds>, event: E) {
        if let Some(slot) = alarm.take() {
            self.events.remove(&slot);
        }
        *alarm = time.map(|time| self.add(time, event));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub(super) fn pop(&mut self) -> Option<(Seconds, E)> {
        self.events.pop_first().map(|(Slot(time, _), event)| (Seconds::from_bits(time), event))
    }
}
