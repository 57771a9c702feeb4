//! What became of the latest requests, and the hits of the last minutes. It holds counts and times, and no text.

use std::collections::VecDeque;
use std::sync::Arc;

use kvloom_route::{Ending, Miss, Seconds, Tokens};
use parking_lot::Mutex;
use serde::Serialize;

pub(crate) const PERIOD: Seconds = 5.0;
const PERIODS: u64 = 120;
/// More than a page shows, since a tenant is shown only its own.
const RECORDS: usize = 512;

/// One inference request's stay on the worker that decodes it.
#[derive(Clone, Debug)]
pub(crate) struct RequestRecord {
    /// The hash of its fairness id.
    pub tenant: u64,
    pub arrived: Seconds,
    pub first_token: Option<Seconds>,
    pub worker: Arc<str>,
    pub prefill_worker: Option<Arc<str>>,
    /// The router's estimates, until the worker's usage replaces them.
    pub prompt: Tokens,
    pub cached: Tokens,
    /// Tokens of spans that were found, and yet computed again.
    pub repaired: Tokens,
    pub miss: Miss,
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub record: RequestRecord,
    pub ended: Seconds,
    pub ending: Ending,
}

/// Totals over the requests that were served.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Tally {
    pub requests: u64,
    pub prompt_tokens: Tokens,
    pub cached_tokens: Tokens,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    pub total: Tally,
    /// Each period's number and totals. Quiet ones are left out.
    pub periods: VecDeque<(u64, Tally)>,
    /// The latest requests, the oldest first.
    pub entries: VecDeque<Entry>,
}

#[derive(Debug, Default)]
pub(crate) struct Journal(Mutex<History>);

impl Journal {
    pub(crate) fn record(&self, now: Seconds, mut record: RequestRecord, ending: Ending) {
        if let Ending::Served(Some(usage)) = ending {
            let estimate = usage.prompt as f64 * record.cached as f64 / record.prompt.max(1) as f64;
            let found = usage.cached.unwrap_or(estimate as Tokens).min(usage.prompt);
            (record.prompt, record.cached) = (usage.prompt, found.saturating_sub(record.repaired));
        }
        let History { total, periods, entries } = &mut *self.0.lock();
        if let Ending::Served(_) = ending {
            let number = (now / PERIOD) as u64;
            if periods.back().is_none_or(|&(last, _)| last < number) {
                periods.retain(|&(earlier, _)| earlier + PERIODS > number);
                periods.push_back((number, Tally::default()));
            }
            periods.back_mut().into_iter().map(|(_, tally)| tally).chain([total]).for_each(|tally| tally.add(&record));
        }
        if entries.len() == RECORDS {
            entries.pop_front();
        }
        entries.push_back(Entry { record, ended: now, ending });
    }

    pub(crate) fn read(&self) -> History {
        self.0.lock().clone()
    }
}

impl History {
    /// Each period up to the present one, the oldest first.
    pub(crate) fn history(&self, now: Seconds) -> Vec<Tally> {
        let last = (now / PERIOD) as u64;
        let tally = |number| self.periods.iter().find(|&&(own, _)| own == number).map(|&(_, tally)| tally);
        ((last + 1).saturating_sub(PERIODS)..=last).map(|number| tally(number).unwrap_or_default()).collect()
    }
}

impl Tally {
    fn add(&mut self, record: &RequestRecord) {
        self.requests += 1;
        self.prompt_tokens = self.prompt_tokens.saturating_add(record.prompt);
        self.cached_tokens = self.cached_tokens.saturating_add(record.cached);
    }
}
