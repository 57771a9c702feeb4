//! The prompts that an endpoint has yet to compute, and when it should be through with them.

use std::collections::VecDeque;

use crate::cost::speed::SpeedModel;
use crate::{PrefixMatch, RequestId, Seconds, Tokens};

/// Forecasts err, so until the first tokens have come, this share of the work is taken to remain.
const UNPROVEN: f64 = 0.3;

#[derive(Debug)]
struct Prefill {
    id: RequestId,
    tokens: Tokens,
    work: Tokens,
    priority: i64,
    /// Whether it waits for KV first, so that later prompts may pass it without sharing the worker with it.
    fetches: bool,
    /// When it is taken to be done, if its reply will not show that.
    unseen_until: Option<Seconds>,
}

#[derive(Debug)]
pub(crate) struct Backlog {
    /// The unfinished prompts, in order of sending.
    prefills: VecDeque<Prefill>,
    tokens: Tokens,
    work: Tokens,
    pub busy_until: Seconds,
    /// When the last prefill that its reply will not show should end.
    pub unseen_until: Seconds,
    last_first_token: Seconds,
}

impl Default for Backlog {
    fn default() -> Self {
        let never = Seconds::NEG_INFINITY;
        Self {
            prefills: VecDeque::new(),
            tokens: 0,
            work: 0,
            busy_until: never,
            unseen_until: never,
            last_first_token: never,
        }
    }
}

impl Backlog {
    pub(crate) fn requests(&self) -> u64 {
        self.prefills.len() as u64
    }

    pub(crate) fn tokens(&self) -> Tokens {
        self.tokens
    }

    pub(crate) fn remaining(&self, now: Seconds) -> Seconds {
        (self.busy_until - now).max(0.0)
    }

    /// How long a new request would wait. Work that is overdue is expected to take as long again.
    pub(crate) fn wait(&self, now: Seconds, speed: &SpeedModel) -> Seconds {
        let whole = speed.prefill_time(self.work);
        let overdue = (now - self.busy_until).min(whole);
        speed.contention * self.remaining(now).max(overdue).max(UNPROVEN * whole)
    }

    pub(crate) fn push(
        &mut self,
        now: Seconds,
        id: RequestId,
        prefix: PrefixMatch,
        priority: i64,
        streamed: bool,
        speed: &SpeedModel,
    ) {
        let (tokens, work) = (prefix.uncached(), prefix.work());
        self.busy_until = self.busy_until.max(now) + speed.prefill_time(work);
        if !streamed {
            self.unseen_until = self.busy_until;
        }
        (self.tokens, self.work) = (self.tokens + tokens, self.work + work);
        self.prefills.push_back(Prefill {
            id,
            tokens,
            work,
            priority,
            fetches: prefix.fetched() > 0,
            unseen_until: (!streamed).then_some(self.busy_until),
        });
    }

    /// Whether a worker that interleaves prompts would run a new one ahead of these: it is more urgent than all of
    /// them, or as urgent and, with the others that have overtaken, under half of the longest.
    pub(crate) fn yields_to(&self, priority: i64, work: Tokens) -> bool {
        let most_urgent = self.prefills.iter().map(|prefill| prefill.priority).max().unwrap_or(i64::MIN);
        let longest = self.prefills.iter().map(|prefill| prefill.work).max().unwrap_or(0);
        priority > most_urgent || priority == most_urgent && self.work - longest + work < longest / 2
    }

    pub(crate) fn next_expiry(&self) -> Seconds {
        self.prefills.front().and_then(|first| first.unseen_until).unwrap_or(Seconds::INFINITY)
    }

    /// Drops the prefills that should have ended unseen.
    pub(crate) fn expire(&mut self, now: Seconds) {
        while self.prefills.front().is_some_and(|first| first.unseen_until.is_some_and(|end| end <= now)) {
            self.take_at(0);
        }
    }

    /// Resets the forecast by a first token. Returns until when the endpoint was busy with other prompts.
    pub(crate) fn first_token(&mut self, now: Seconds, id: RequestId, speed: &SpeedModel) -> Seconds {
        let previous = std::mem::replace(&mut self.last_first_token, now);
        let Some(position) = self.take(id) else { return previous };
        // Those that it overtook may be nearly done, or stalled, so they bound the forecast and do not set it.
        let overtaken: Tokens = self.prefills.range(..position).map(|prefill| prefill.work).sum();
        let (soonest, latest) = (speed.prefill_time(self.work - overtaken), speed.prefill_time(self.work));
        self.busy_until = self.busy_until.clamp(now + soonest, now + latest);
        if self.prefills.range(..position).any(|prefill| !prefill.fetches) { now } else { previous }
    }

    /// The request has ended, whether or not its prompt was computed.
    pub(crate) fn remove(&mut self, now: Seconds, id: RequestId, speed: &SpeedModel) {
        if self.take(id).is_some() {
            self.busy_until = self.busy_until.min(now + speed.prefill_time(self.work));
            self.unseen_until = self.unseen_until.min(self.busy_until);
        }
    }

    fn take(&mut self, id: RequestId) -> Option<usize> {
        let position = self.prefills.iter().position(|prefill| prefill.id == id)?;
        self.take_at(position);
        Some(position)
    }

    fn take_at(&mut self, position: usize) {
        if let Some(Prefill { tokens, work, .. }) = self.prefills.remove(position) {
            (self.tokens, self.work) = (self.tokens - tokens, self.work - work);
        }
    }
}
