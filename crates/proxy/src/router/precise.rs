//! Feeds the precise index: workers' events on one side, and requests' tokens on the other.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;
use kvloom_api::ApiType;
use kvloom_fleet::events::Subscription;
use kvloom_fleet::fleet::Member;
use kvloom_route::{Demand, Role};

use super::auth::authorize_for_worker;
use crate::Gateway;

impl Gateway {
    /// Subscribes to a member's events, if it publishes any, for as long as it is one.
    pub(super) fn follow(&self, member: &Member) {
        let rank = member.upstream.rank().unwrap_or(0);
        let sources = self.config.events.as_ref().zip(member.upstream.url());
        let Some((live, replay)) = sources.and_then(|(sources, url)| sources.of(url, rank)) else { return };
        let (fleet, id) = (Arc::downgrade(&self.fleet), member.id);
        _ = member.events.set(Subscription::start(live, replay, move |events| {
            fleet.upgrade().inspect(|fleet| fleet.update(|router, _| router.apply_events(id, events)));
        }));
    }

    /// Gives a demand its tokens, if they can be had. The least busy worker of its model is asked.
    pub(super) async fn tokenize(&self, api: ApiType, headers: &HeaderMap, body: &Bytes, demand: &mut Demand) {
        if self.config.events.is_none() || !demand.prompt.is_plain() {
            return;
        }
        let lists_model = |member: &Member| demand.model.as_deref().and_then(|name| member.lists(name)) != Some(false);
        let able = self.fleet.members().into_iter().filter(|(member, status)| {
            member.role == Role::Decode && status.up && !status.breaker_open && lists_model(member)
        });
        let Some((member, _)) = able.min_by_key(|(_, status)| (status.load.requests, fastrand::u32(..))) else {
            return;
        };
        let (models, mut headers) = (member.models.borrow().clone(), headers.clone());
        authorize_for_worker(&self.config, &mut headers);
        demand.tokens = self.tokenizer.tokens(&member.upstream, &models, api, &headers, body).await;
        match &demand.tokens {
            Some(prompt) => demand.bytes += prompt.tokens() * size_of::<u32>() as u64,
            None => _ = self.fleet.metrics.untokenized.inc(),
        }
    }
}
