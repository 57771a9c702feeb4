//! Made-up workloads of the three common shapes.

use anyhow::ensure;
use fastrand::Rng;
use kvloom_route::Seconds;

use super::{MAX_PASSAGES, MAX_TOKENS, Passage, Session, Turn, Voice, Workload};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A system prompt, then a question.
    SharedPrefix,
    /// A system prompt, then a conversation.
    MultiTurn,
    /// Some documents in any order, then a question.
    Rag,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::SharedPrefix, Self::MultiTurn, Self::Rag];

    pub fn name(self) -> &'static str {
        match self {
            Self::SharedPrefix => "shared-prefix",
            Self::MultiTurn => "multi-turn",
            Self::Rag => "rag",
        }
    }
}

/// Invariant: counts, the rate, and the lengths of questions and replies are above 0.
#[derive(Clone, Copy, Debug)]
pub struct Synthetic {
    pub kind: Kind,
    pub requests: usize,
    /// Requests a second. Sessions start as a Poisson process.
    pub rate: f64,
    /// How many system prompts or documents there are, and the length of each.
    pub shared_texts: u64,
    pub shared_tokens: u32,
    /// The mean lengths of a question and of a reply, and the share of those by which one may differ.
    pub input_tokens: u32,
    pub output_tokens: u32,
    pub spread: f64,
    pub turns: usize,
    /// The mean pause before a later turn.
    pub think_time: Seconds,
    /// In one prompt.
    pub documents: usize,
}

impl Default for Synthetic {
    fn default() -> Self {
        Self {
            kind: Kind::SharedPrefix,
            requests: 64,
            rate: 1.0,
            shared_texts: 8,
            shared_tokens: 512,
            input_tokens: 64,
            output_tokens: 32,
            spread: 0.5,
            turns: 4,
            think_time: 1.0,
            documents: 3,
        }
    }
}

impl Synthetic {
    pub fn generate(self, seed: u64) -> anyhow::Result<Workload> {
        let (turns, shared) = match self.kind {
            Kind::SharedPrefix => (1, 1),
            Kind::MultiTurn => (self.turns, 1),
            Kind::Rag => (1, self.documents),
        };
        ensure!(shared as u64 <= self.shared_texts, "--documents must be at most --shared-texts");
        let passages = self.requests.saturating_mul(shared + turns);
        ensure!(passages <= MAX_PASSAGES, "the workload is too large: lower --requests, --turns or --documents");
        let own_tokens = turns as f64 * f64::from(self.input_tokens + self.output_tokens) * (1.0 + self.spread);
        let longest = own_tokens + shared as f64 * f64::from(self.shared_tokens);
        ensure!(longest <= MAX_TOKENS.into(), "a prompt and its reply have at most {MAX_TOKENS} tokens");

        let (mut rng, mut start, mut sessions) = (Rng::with_seed(seed), 0.0, Vec::new());
        for first in (0..self.requests).step_by(turns) {
            let opening = self.opening(&mut rng, shared);
            let own = self.converse(&mut rng, opening, turns.min(self.requests - first));
            sessions.push(Session { start, salt: 0, conversation: first as u64, first_turn: 0, turns: own.into() });
            start += exponential(&mut rng, turns as f64 / self.rate);
        }
        Ok(Workload { sessions, concurrency: None, agents: None })
    }

    /// Different shared texts. Of documents, the low numbers are the popular ones.
    fn opening(&self, rng: &mut Rng, count: usize) -> Vec<Passage> {
        let (voice, skew) = if self.kind == Kind::Rag { (Voice::Document, 2) } else { (Voice::System, 1) };
        let mut passages: Vec<Passage> = Vec::new();
        while passages.len() < count && self.shared_tokens > 0 {
            let id = (rng.f64().powi(skew) * self.shared_texts as f64) as u64;
            if passages.iter().all(|passage| passage.id != id) {
                passages.push(Passage { id, tokens: self.shared_tokens, voice });
            }
        }
        passages
    }

    /// A later turn holds made-up replies, so that its text does not depend on the server.
    fn converse(&self, rng: &mut Rng, mut history: Vec<Passage>, turns: usize) -> Vec<Turn> {
        let turn = |number| {
            let mut say = |voice, mean: u32| {
                let tokens = f64::from(mean) * (1.0 + self.spread * (2.0 * rng.f64() - 1.0));
                Passage { id: rng.u64(..), tokens: (tokens.round() as u32).max(1), voice }
            };
            let (question, reply) = (say(Voice::User, self.input_tokens), say(Voice::Assistant, self.output_tokens));
            history.push(question);
            let prompt = history.as_slice().into();
            history.push(reply);
            let pause = if number == 0 { 0.0 } else { exponential(rng, self.think_time) };
            Turn { pause, prompt, is_cut: false, output: reply.tokens }
        };
        (0..turns).map(turn).collect()
    }
}

fn exponential(rng: &mut Rng, mean: f64) -> f64 {
    mean * (1.0 - rng.f64()).ln().abs()
}
