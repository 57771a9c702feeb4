//! A worker's data-parallel ranks, and the choice of one for each request.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::HeaderMap;
use kvloom_api::{ApiError, DATA_PARALLEL_RANK, Output, RANK_HEADER, conversation_name, requested_rank};
use kvloom_engine::EngineInfo;
use kvloom_route::{
    AffinityConfig, CacheSize, ConversationId, Prompt, PromptBuilder, PromptKind, RankPlacement, RankRequest,
    RanksConfig, Tokens,
};

use crate::State;
use crate::kv::Drain;
use crate::plan::Plan;
use crate::submit::engine_request;

pub(crate) struct Ranks {
    /// Never empty. They differ only in their engines and metrics, so the first can do whatever needs neither.
    pub(crate) states: Vec<Arc<State>>,
    pub(crate) drain: Drain,
    has_affinity: bool,
    placer: Mutex<kvloom_route::Ranks>,
}

/// What a request says about its place.
pub(crate) struct Wishes {
    pub(crate) rank: Option<usize>,
    conversation: Option<ConversationId>,
}

impl Wishes {
    pub(crate) fn on(rank: usize) -> Self {
        Self { rank: Some(rank), conversation: None }
    }
}

/// A request on its rank, which counts there until this is dropped.
pub(crate) struct Seat {
    ranks: Arc<Ranks>,
    /// Absent if there was nothing to choose or to count.
    stay: Option<RankPlacement>,
    output: Tokens,
}

/// An engine's cache, as a router sees it.
pub fn cache_size(info: &EngineInfo) -> CacheSize {
    let size = CacheSize::new((info.num_blocks * info.block_size) as Tokens, info.block_size as Tokens);
    CacheSize { checkpoint_interval: info.checkpoint_interval().map(|tokens| tokens as Tokens), ..size }
}

impl Ranks {
    pub(crate) fn new(states: Vec<Arc<State>>, affinity: Option<AffinityConfig>) -> Self {
        let info = states[0].engine.info();
        let cache = cache_size(info);
        let config = RanksConfig { ranks: states.len(), cache, max_requests: info.max_num_seqs as u64, affinity };
        let placer = Mutex::new(kvloom_route::Ranks::new(config));
        Self { states, drain: Drain::default(), has_affinity: affinity.is_some(), placer }
    }

    /// The rank that a request's headers name, or else all.
    pub(crate) fn named_in(&self, headers: &HeaderMap) -> Result<&[Arc<State>], ApiError> {
        Ok(self.wishes(headers, &[])?.rank.map_or(&self.states[..], |rank| &self.states[rank..=rank]))
    }

    pub(crate) fn wishes(&self, headers: &HeaderMap, body: &[u8]) -> Result<Wishes, ApiError> {
        let asked = requested_rank(headers, &DATA_PARALLEL_RANK, self.states.len())?;
        let ordered = requested_rank(headers, &RANK_HEADER, self.states.len())?;
        let name = if self.has_affinity { conversation_name(headers, body)? } else { None };
        let conversation = name.filter(|_| ordered.is_none()).map(|name| ConversationId::new("", &name));
        Ok(Wishes { rank: ordered.or(asked), conversation })
    }

    /// Hashes the prompt, so it takes time in proportion to that.
    pub(crate) fn seat(self: Arc<Self>, wishes: Wishes, plan: &Plan, kind: PromptKind) -> Seat {
        let (first, Wishes { rank, conversation }) = (&self.states[0], wishes);
        let stay = (self.states.len() > 1 || self.has_affinity).then(|| {
            let chain = engine_request(first, plan, &plan.prompts[0], 0).chain(first.engine.info());
            let cached = |state: &Arc<State>| (state.engine.store().matched(&chain) * chain.block_size()) as Tokens;
            let (prompt, cached) = (keys(first, plan, kind), self.states.iter().map(cached).collect::<Vec<_>>());
            self.change(|placer| placer.place(RankRequest { prompt: &prompt, conversation, rank, cached: &cached }))
        });
        Seat { ranks: self, stay, output: 0 }
    }

    fn change<T>(&self, change: impl FnOnce(&mut kvloom_route::Ranks) -> T) -> T {
        let mut placer = self.lock();
        let outcome = change(&mut placer);
        for (rank, state) in self.states.iter().enumerate() {
            state.metrics.pinned_tokens.set(placer.pinned(rank) as i64);
        }
        outcome
    }

    fn lock(&self) -> MutexGuard<'_, kvloom_route::Ranks> {
        self.placer.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A batch is joined, so it matches by its first prompt and weighs as all.
fn keys(state: &State, plan: &Plan, kind: PromptKind) -> Prompt {
    let mut keys = PromptBuilder::new(kind, "", plan.request.options.cache_salt.as_deref().unwrap_or_default());
    for prompt in &plan.prompts {
        let (ids, mut position) = (&prompt.info.token_ids, 0);
        let replies = if prompt.spans.is_empty() { Vec::new() } else { state.prompts.replies_in(ids) };
        let plain = |keys: &mut PromptBuilder, positions: Range<usize>| {
            for position in positions {
                if replies.binary_search(&position).is_ok() {
                    keys.end_turn();
                }
                keys.token(ids[position]);
            }
        };
        for (span, tokens) in prompt.spans.iter().filter_map(|span| Some((span, ids.get(span.clone())?))) {
            plain(&mut keys, position..span.start);
            keys.span(&tokens.iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<_>>());
            position = span.end;
        }
        plain(&mut keys, position..ids.len());
    }
    keys.finish()
}

impl Seat {
    pub(crate) fn rank(&self) -> usize {
        self.stay.as_ref().map_or(0, RankPlacement::rank)
    }

    pub(crate) fn state(&self) -> Arc<State> {
        self.ranks.states[self.rank()].clone()
    }

    /// The next turn goes on from one choice, so the longest counts.
    pub(crate) fn heard(&mut self, output: &Output) {
        if let Some(stay) = self.stay.as_mut().filter(|_| self.output == 0) {
            self.ranks.lock().first_token(stay);
        }
        self.output = self.output.max(output.usage.completion_tokens as Tokens);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if let Some(stay) = self.stay {
            self.ranks.change(|placer| placer.finish(stay, self.output));
        }
    }
}
