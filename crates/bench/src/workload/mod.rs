//! Requests and their times, without text, so that the load generator and the simulator can be given the same ones.

mod agents;
mod recordings;
mod synthetic;
mod trace;
mod wave;

use std::sync::Arc;

use anyhow::ensure;
use fastrand::Rng;
use kvloom_route::Seconds;

pub use self::agents::AgentOptions;
pub(crate) use self::agents::{Agents, RETRY_PAUSE};
pub use self::recordings::holds_sessions;
pub use self::synthetic::{Kind, Synthetic};
pub use self::trace::TraceOptions;
pub use self::wave::Wave;

/// The most requests in a workload, and tokens in a prompt or a reply.
pub const MAX_REQUESTS: usize = 20_000_000;
pub const MAX_TOKENS: u32 = 1 << 24;
/// Bounds the memory of a workload, at 16 bytes each.
const MAX_PASSAGES: usize = 1 << 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Voice {
    System,
    User,
    /// In a user's message.
    Document,
    Assistant,
}

impl Voice {
    /// Passages of one role that follow each other are one message.
    pub(crate) fn role(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User | Self::Document => "user",
            Self::Assistant => "assistant",
        }
    }
}

/// A stretch of a prompt. Passages with one id, in sessions with one salt, have the same text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Passage {
    pub id: u64,
    pub tokens: u32,
    pub voice: Voice,
}

#[derive(Debug)]
pub(crate) struct Turn {
    /// After the end of the session's last reply.
    pub pause: Seconds,
    pub prompt: Box<[Passage]>,
    /// Whether its last passage is only the start of one.
    pub is_cut: bool,
    pub output: u32,
}

/// One user's requests, each sent after the reply to the last. Invariant: it has at least one.
#[derive(Clone, Debug)]
pub(crate) struct Session {
    pub start: Seconds,
    pub salt: u64,
    /// Sessions that are turns of one conversation have the same. In an agent's sessions, it is the agent's number.
    pub conversation: u64,
    /// The turns before this one are not sent.
    pub first_turn: usize,
    pub turns: Arc<[Turn]>,
}

#[derive(Debug)]
pub struct Workload {
    /// In order of their starts, which are at or after 0. With `agents`, the first session of each agent.
    pub(crate) sessions: Vec<Session>,
    /// In a closed loop, this many sessions run at a time, and only agents heed their starts.
    pub(crate) concurrency: Option<usize>,
    pub(crate) agents: Option<Arc<Agents>>,
}

impl Workload {
    pub fn requests(&self) -> usize {
        self.sessions.iter().map(|session| session.turns.len()).sum()
    }

    pub fn concurrency(&self) -> Option<usize> {
        self.concurrency
    }

    /// The length of a progress bar: the seconds for which agents run, or else the requests.
    pub(crate) fn length(&self) -> usize {
        self.agents.as_ref().map_or_else(|| self.requests(), |agents| agents.window.end as usize)
    }

    pub fn in_closed_loop(self, concurrency: Option<usize>) -> Self {
        Self { concurrency, ..self }
    }

    /// That many times the traffic, from users who share no text. Each further copy starts at a random point of the
    /// original and wraps round, so the copies' bursts do not coincide.
    pub fn copied(mut self, copies: usize, seed: u64) -> anyhow::Result<Self> {
        ensure!(
            copies.saturating_mul(self.requests()) <= MAX_REQUESTS,
            "a workload has at most {MAX_REQUESTS} requests"
        );
        let (count, mut rng) = (self.sessions.len(), Rng::with_seed(seed));
        let span = self.sessions.last().map_or(0.0, |last| last.start * (1.0 + 1.0 / count as f64));
        for _ in 1..copies {
            let (shift, salt, first) = (rng.f64() * span, rng.u64(..), self.sessions.len());
            self.sessions.extend_from_within(..count);
            for session in &mut self.sessions[first..] {
                let start = session.start + shift;
                (session.start, session.salt) = (if start < span { start } else { start - span }, salt);
            }
        }
        self.sessions.sort_by(|a, b| a.start.total_cmp(&b.start));
        Ok(self)
    }
}
