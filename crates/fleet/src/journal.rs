//! What became of the latest requests, and the hits of the last minutes. It holds counts and times, and no text.

use std::collections::VecDeque;
use std::sync::Arc;

use http::StatusCode;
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
    /// Its [`tenant_hash`].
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
    /// The status of the worker's reply, if there was one.
    pub status: Option<StatusCode>,
    /// Whether the reply reached its end.
    pub is_complete: bool,
    /// Whether `cached` is the router's estimate, and not the worker's count.
    pub is_estimated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Outcome {
    Served,
    /// The client left, or flow control evicted the request, before the reply's end.
    Abandoned,
    /// The worker found fault with the request, or was too busy for it.
    Rejected,
    /// The worker failed.
    Failed,
    /// The router answered with an error of its own.
    Refused,
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    /// Its [`tenant_hash`].
    pub tenant: u64,
    pub ended: Seconds,
    pub outcome: Outcome,
    pub status: Option<StatusCode>,
    /// `None` if the router refused it.
    pub record: Option<RequestRecord>,
}

/// Totals over the requests that were served, and a count of those that the router refused.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Tally {
    pub requests: u64,
    pub prompt_tokens: Tokens,
    pub cached_tokens: Tokens,
    /// How many of `requests` have the router's estimate in place of the worker's count.
    pub estimated_requests: u64,
    pub refused_requests: u64,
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
            record.is_estimated = usage.cached.is_none();
        }
        let outcome = match ending {
            Ending::Failed => Outcome::Failed,
            _ if !record.is_complete => Outcome::Abandoned,
            Ending::Abandoned => Outcome::Rejected,
            Ending::Served(_) => Outcome::Served,
        };
        self.add(Entry { tenant: record.tenant, ended: now, outcome, status: record.status, record: Some(record) });
    }

    pub(crate) fn record_refusal(&self, now: Seconds, tenant: u64, status: StatusCode) {
        self.add(Entry { tenant, ended: now, outcome: Outcome::Refused, status: Some(status), record: None });
    }

    fn add(&self, entry: Entry) {
        let History { total, periods, entries } = &mut *self.0.lock();
        let number = (entry.ended / PERIOD) as u64;
        if periods.back().is_none_or(|&(last, _)| last < number) {
            periods.retain(|&(earlier, _)| earlier + PERIODS > number);
            periods.push_back((number, Tally::default()));
        }
        periods.back_mut().into_iter().map(|(_, tally)| tally).chain([total]).for_each(|tally| tally.add(&entry));
        if entries.len() == RECORDS {
            entries.pop_front();
        }
        entries.push_back(entry);
    }

    pub(crate) fn read(&self) -> History {
        self.0.lock().clone()
    }
}

/// Tells tenants apart without keeping their fairness ids.
pub(crate) fn tenant_hash(tenant: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(tenant.as_bytes())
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
    fn add(&mut self, entry: &Entry) {
        self.refused_requests += u64::from(entry.outcome == Outcome::Refused);
        let Some(record) = entry.record.as_ref().filter(|_| entry.outcome == Outcome::Served) else { return };
        self.requests += 1;
        self.estimated_requests += u64::from(record.is_estimated);
        self.prompt_tokens = self.prompt_tokens.saturating_add(record.prompt);
        self.cached_tokens = self.cached_tokens.saturating_add(record.cached);
    }
}
