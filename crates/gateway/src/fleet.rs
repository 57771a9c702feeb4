//! The workers, and the router that chooses among them.

use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};

use kvloom_route::{EndpointId, InFlight, Prompt, Router};

use crate::metrics::Counters;
use crate::{GatewayConfig, Upstream};

#[derive(Debug)]
pub(crate) struct Member {
    pub id: EndpointId,
    pub upstream: Upstream,
    pub counters: Counters,
}

/// Invariant: a member's position in `members` is its id's index.
#[derive(Debug)]
pub(crate) struct Fleet {
    pub members: Vec<Member>,
    router: Mutex<Router>,
}

impl Fleet {
    pub(crate) fn new(config: &GatewayConfig, upstreams: Vec<Upstream>) -> Self {
        let mut router = Router::new(config.policy);
        let member = |upstream| Member { id: router.add(config.cache_tokens), upstream, counters: Counters::default() };
        let members = upstreams.into_iter().map(member).collect();
        Self { members, router: Mutex::new(router) }
    }

    pub(crate) fn router(&self) -> MutexGuard<'_, Router> {
        // The router's state is only advice, so whatever a panic left of it beats refusing every request.
        self.router.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn place(&self, prompt: &Prompt) -> Option<(&Member, InFlight)> {
        let placement = self.router().place(prompt)?;
        let member = &self.members[placement.endpoint.index()];
        member.counters.placed(placement.prefix);
        Some((member, placement.in_flight))
    }

    pub(crate) fn first_up(&self) -> Option<&Member> {
        let router = self.router();
        self.members.iter().find(|member| router.is_up(member.id))
    }

    /// Returns whether the member had been down.
    pub(crate) fn mark_up(&self, member: &Member) -> bool {
        self.router().set_up(member.id, true)
    }

    pub(crate) fn mark_down(&self, member: &Member, cause: &dyn Display) {
        let was_up = self.router().set_up(member.id, false);
        if was_up {
            tracing::warn!("{} is down: {cause}", member.upstream.name());
        }
    }
}
