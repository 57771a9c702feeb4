//! The fleet's state, and the one step that reads it, chooses and records the choice.

use std::sync::Arc;

use crate::index::PrefixIndex;
use crate::load::LoadCounters;
use crate::policy::Candidate;
use crate::{InFlight, Load, Policy, PrefixMatch, Prompt, Tokens};

/// An endpoint's number in the [`Router`] that issued it. They count from 0, in order of addition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EndpointId(usize);

impl EndpointId {
    pub fn index(self) -> usize {
        self.0
    }
}

#[derive(Debug)]
pub struct Placement {
    pub endpoint: EndpointId,
    /// What the endpoint held before this request.
    pub prefix: PrefixMatch,
    pub in_flight: InFlight,
}

#[derive(Debug)]
struct Endpoint {
    up: bool,
    index: PrefixIndex,
    load: Arc<LoadCounters>,
}

#[derive(Debug)]
pub struct Router {
    policy: Policy,
    endpoints: Vec<Endpoint>,
    /// Where the search for the cheapest starts. Only ties move it, so that the turns of old conversations do
    /// not decide where new ones go.
    turn: usize,
}

impl Router {
    pub fn new(policy: Policy) -> Self {
        Self { policy, endpoints: Vec::new(), turn: 0 }
    }

    /// Adds an endpoint that caches about `capacity` tokens. It is down until [`Self::set_up`] says otherwise.
    pub fn add(&mut self, capacity: Tokens) -> EndpointId {
        self.endpoints.push(Endpoint { up: false, index: PrefixIndex::new(capacity), load: Arc::default() });
        EndpointId(self.endpoints.len() - 1)
    }

    /// Returns whether that was news. An endpoint that goes down is assumed to lose its cache. Its load stands,
    /// since its requests have yet to end.
    pub fn set_up(&mut self, id: EndpointId, up: bool) -> bool {
        let endpoint = &mut self.endpoints[id.0];
        if !up {
            endpoint.index.clear();
        }
        std::mem::replace(&mut endpoint.up, up) != up
    }

    pub fn is_up(&self, id: EndpointId) -> bool {
        self.endpoints[id.0].up
    }

    pub fn load(&self, id: EndpointId) -> Load {
        self.endpoints[id.0].load.read()
    }

    pub fn indexed_tokens(&self, id: EndpointId) -> Tokens {
        self.endpoints[id.0].index.tokens()
    }

    /// How much of `prompt` an endpoint holds. Changes nothing.
    pub fn prefix_match(&self, id: EndpointId, prompt: &Prompt) -> PrefixMatch {
        self.endpoints[id.0].index.lookup(prompt)
    }

    /// Chooses an endpoint, unless all are down. The choice counts at once, in both load and index, so each
    /// request of a burst sees those before it.
    pub fn place(&mut self, prompt: &Prompt) -> Option<Placement> {
        let in_turn = (self.turn..self.endpoints.len()).chain(0..self.turn).map(EndpointId);
        let ids: Vec<_> = in_turn.filter(|&id| self.is_up(id)).collect();
        let candidates: Vec<_> =
            ids.iter().map(|&id| Candidate { prefix: self.prefix_match(id, prompt), load: self.load(id) }).collect();

        let costs = self.policy.costs(prompt.kind, &candidates);
        let (winner, lowest) = costs.iter().enumerate().min_by_key(|&(_, cost)| cost)?;
        let (id, prefix) = (ids[winner], candidates[winner].prefix);
        if costs[winner + 1..].contains(lowest) {
            self.turn = id.0 + 1;
        }

        let endpoint = &mut self.endpoints[id.0];
        endpoint.index.insert(prompt);
        Some(Placement { endpoint: id, prefix, in_flight: InFlight::new(endpoint.load.clone(), prefix.uncached()) })
    }
}
