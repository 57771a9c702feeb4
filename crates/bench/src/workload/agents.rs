//! Agents in a closed loop: each runs one recorded session after another, for a fixed time.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::ensure;
use fastrand::Rng;
use kvloom_route::Seconds;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Session, Turn, Wave, Workload, recordings};

const MAX_AGENTS: usize = 100_000;
/// How long an agent waits after a request that was refused or failed.
pub(crate) const RETRY_PAUSE: Seconds = 5.0;

#[derive(Clone, Copy, Debug)]
pub struct AgentOptions {
    /// How many agents run at once. The default is one for each session.
    pub agents: Option<usize>,
    /// Multiplies the number of agents.
    pub copies: usize,
    /// The time at the start that is left out of the figures. Agents begin during its first half.
    pub warmup: Seconds,
    /// The time that is measured.
    pub duration: Seconds,
    /// The longest pause between a reply and the next request, in the recording's time.
    pub max_pause: Seconds,
    /// Divides the pauses.
    pub speedup: f64,
    /// Divides the lengths.
    pub shrink: u32,
    /// Makes the number of active agents rise and fall.
    pub wave: Option<Wave>,
}

impl Default for AgentOptions {
    fn default() -> Self {
        let (warmup, duration, max_pause) = (400.0, 1200.0, 60.0);
        Self { agents: None, copies: 1, warmup, duration, max_pause, speedup: 1.0, shrink: 1, wave: None }
    }
}

/// What agents do after their first sessions.
#[derive(Debug)]
pub(crate) struct Agents {
    recordings: Vec<Arc<[Turn]>>,
    /// The time that is measured. The run stops at its end.
    pub window: Range<Seconds>,
    count: usize,
    wave: Option<Wave>,
}

impl Agents {
    /// When an agent sends a request that is ready at `time`. One that is not active waits for the load to rise.
    pub(crate) fn due(&self, session: &Session, time: Seconds) -> Seconds {
        let threshold = (session.conversation as f64 + 0.5) / self.count as f64;
        self.wave.map_or(time, |wave| wave.next_active(threshold, time))
    }

    /// The session that the same agent runs next, in text that no other session has.
    pub(crate) fn after(&self, ended: &Session) -> Session {
        let mut rng = Rng::with_seed(xxh3_64_with_seed(&[], ended.salt));
        let turns = self.recordings[rng.usize(..self.recordings.len())].clone();
        Session { salt: rng.u64(..), first_turn: 0, turns, ..*ended }
    }
}

impl Workload {
    /// Reads a session's file, a folder of them, or a `.tar` or `.tar.xz` archive. Each agent begins at a step that is
    /// drawn from all the sessions' steps, as if it had been running for long.
    pub fn read_sessions(path: &Path, options: AgentOptions, seed: u64) -> anyhow::Result<Self> {
        let recordings = recordings::read(path, &options)?;
        let count = options.agents.unwrap_or(recordings.len()).saturating_mul(options.copies);
        ensure!(count <= MAX_AGENTS, "at most {MAX_AGENTS} agents can run at once");
        let steps = Vec::from_iter(recordings.iter().flat_map(|turns| (0..turns.len()).map(move |turn| (turns, turn))));
        let mut rng = Rng::with_seed(seed);
        let session = |agent| {
            let (turns, first_turn) = steps[rng.usize(..steps.len())];
            let (start, salt) = (rng.f64() * options.warmup / 2.0, rng.u64(..));
            Session { start, salt, conversation: agent as u64, first_turn, turns: turns.clone() }
        };
        let sessions = (0..count).map(session).collect();
        let window = options.warmup..options.warmup + options.duration;
        let agents = Agents { recordings, window, count, wave: options.wave };
        Ok(Self { sessions, concurrency: Some(count), agents: Some(Arc::new(agents)) })
    }
}
