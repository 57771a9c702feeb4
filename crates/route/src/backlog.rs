//! The prompts that an endpoint has yet to compute, and when it should be through with them.

use std::collections::VecDeque;

use crate::pace::Pace;
use crate::{RequestId, Seconds, Tokens};

#[derive(Debug)]
struct Prefill {
    id: RequestId,
    tokens: Tokens,
    /// When it is taken to be done, if its reply will not show that.
    unseen_until: Option<Seconds>,
}

#[derive(Debug)]
pub(crate) struct Backlog {
    /// In order of sending.
    prefills: VecDeque<Prefill>,
    tokens: Tokens,
    pub busy_until: Seconds,
    /// When the last prefill that its reply will not show should end.
    pub unseen_until: Seconds,
    last_first_token: Seconds,
}

impl Default for Backlog {
    fn default() -> Self {
        let never = Seconds::NEG_INFINITY;
        Self { prefills: VecDeque::new(), tokens: 0, busy_until: never, unseen_until: never, last_first_token: never }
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
    pub(crate) fn wait(&self, now: Seconds, pace: &Pace) -> Seconds {
        let overdue = (now - self.busy_until).min(pace.prefill_time(self.tokens));
        pace.contention * self.remaining(now).max(overdue)
    }

    pub(crate) fn push(&mut self, now: Seconds, id: RequestId, tokens: Tokens, streamed: bool, pace: &Pace) {
        self.busy_until = self.busy_until.max(now) + pace.prefill_time(tokens);
        if !streamed {
            self.unseen_until = self.busy_until;
        }
        self.tokens += tokens;
        self.prefills.push_back(Prefill { id, tokens, unseen_until: (!streamed).then_some(self.busy_until) });
    }

    pub(crate) fn next_expiry(&self) -> Seconds {
        self.prefills.front().and_then(|first| first.unseen_until).unwrap_or(Seconds::INFINITY)
    }

    /// Drops the prefills that should have ended unseen.
    pub(crate) fn expire(&mut self, now: Seconds) {
        while let Some(ended) = self.prefills.pop_front_if(|first| first.unseen_until.is_some_and(|end| end <= now)) {
            self.tokens -= ended.tokens;
        }
    }

    /// Resets the forecast by a first token. Returns until when the endpoint was busy with other prompts.
    pub(crate) fn first_token(&mut self, now: Seconds, id: RequestId, pace: &Pace) -> Seconds {
        let previous = std::mem::replace(&mut self.last_first_token, now);
        let Some(position) = self.take(id) else { return previous };
        // Those that it overtook may be nearly done, or stalled, so they bound the forecast and do not set it.
        let overtaken: Tokens = self.prefills.range(..position).map(|prefill| prefill.tokens).sum();
        let (soonest, latest) = (pace.prefill_time(self.tokens - overtaken), pace.prefill_time(self.tokens));
        self.busy_until = self.busy_until.clamp(now + soonest, now + latest);
        if position > 0 { now } else { previous }
    }

    /// The request has ended, whether or not its prompt was computed.
    pub(crate) fn remove(&mut self, now: Seconds, id: RequestId, pace: &Pace) {
        if self.take(id).is_some() {
            self.busy_until = self.busy_until.min(now + pace.prefill_time(self.tokens));
            self.unseen_until = self.unseen_until.min(self.busy_until);
        }
    }

    fn take(&mut self, id: RequestId) -> Option<usize> {
        let position = self.prefills.iter().position(|prefill| prefill.id == id)?;
        self.tokens -= self.prefills.remove(position)?.tokens;
        Some(position)
    }
}
