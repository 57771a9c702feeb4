//! The selector that runs llm-d's profiles. It places all of a request's legs at once, and holds none.

use std::sync::Arc;

use fastrand::Rng;

use super::Scheduler;
use crate::index::recency::Fork;
use crate::profiles::cycle::{Cycle, Facts, quote_of};
use crate::profiles::handler::{Handler, Rankings};
use crate::profiles::profile::Ranking;
use crate::profiles::scorer::is_cold;
use crate::{
    ConversationId, Decision, EndpointId, Explanation, Labels, Miss, Placement, Pod, Prediction, Pulls, Quote,
    Rejection, RequestId, Role, RoutingRequest, Seconds, Selector,
};

/// One profile's pick, in a form that borrows nothing from the scheduler.
struct Selection {
    role: Role,
    placement: Placement,
    /// Whether no candidate held any of the prompt.
    is_cold: bool,
    sessions: Vec<ConversationId>,
}

impl Scheduler {
    /// For the rollout screener: the labels of every ready pod in its scope, in the pool or not.
    pub fn count_revisions(&mut self, pods: &[Labels]) {
        self.revisions = self.config.rollout.as_ref().map(|rollout| rollout.shares(pods)).unwrap_or_default();
    }

    /// Each revision's share of new requests, from 0 to 1.
    pub fn revision_shares(&self) -> impl Iterator<Item = (&str, f64)> {
        self.revisions.iter().map(|(revision, &share)| (revision.as_str(), share))
    }

    pub(super) fn run_admitters(&mut self, now: Seconds, id: RequestId) -> Result<(), Rejection> {
        if self.config.admitters.is_empty() {
            return Ok(());
        }
        let (rng, entry) = (self.rng.fork(), &self.requests[&id]);
        let pool = self.facts(now, &entry.request, &entry.avoid)?;
        self.admits(&mut self.cycle(now, &entry.request, &pool, rng))
    }

    pub(super) fn run_profiles(&mut self, now: Seconds, id: RequestId, burst: Option<EndpointId>) {
        let (mut rng, entry) = (self.rng.fork(), &self.requests[&id]);
        let chosen = self.facts(now, &entry.request, &entry.avoid).and_then(|mut pool| {
            self.screen(&mut pool, &entry.request, None, &mut rng)?;
            let cycle = &mut Cycle { burst, ..self.cycle(now, &entry.request, &pool, rng) };
            self.admits(cycle)?;
            let rankings = self.rank(cycle, None)?;
            Ok((self.picks(cycle, &rankings), self.conclude(cycle, &rankings)?))
        });
        match chosen {
            Ok((picks, decision)) => {
                self.requests.entry(id).and_modify(|entry| entry.decision = Some(decision));
                self.book(now, id, picks);
            }
            Err(rejection) => self.reject(now, id, rejection),
        }
    }

    pub(super) fn rerun_profile(&mut self, now: Seconds, id: RequestId, role: Role) {
        let (mut rng, entry) = (self.rng.fork(), &self.requests[&id]);
        let decode = entry.decision.as_ref().map(|decision| decision.decode.endpoint);
        let picks = self.facts(now, &entry.request, &entry.avoid).and_then(|mut pool| {
            let peer = decode.and_then(|id| self.balancer.endpoints.find(id)).map(|endpoint| &endpoint.pod);
            self.screen(&mut pool, &entry.request, peer, &mut rng)?;
            let cycle = &mut Cycle { peer, ..self.cycle(now, &entry.request, &pool, rng) };
            let rankings = self.rank(cycle, Some(role))?;
            Ok(self.picks(cycle, &rankings))
        });
        self.book(now, id, picks.unwrap_or_default());
    }

    pub(super) fn explain_profiles(
        &self,
        now: Seconds,
        request: &Arc<RoutingRequest>,
    ) -> Result<[Explanation; 2], Rejection> {
        let (mut pool, mut rng) = (self.facts(now, request, &[])?, self.rng.clone().fork());
        self.screen(&mut pool, request, None, &mut rng)?;
        let cycle = &mut self.cycle(now, request, &pool, rng);
        let [decode, prefill, _] = self.rank(cycle, None)?;
        let is_split = prefill.is_some();
        Ok([(decode, !is_split), (prefill, true)].map(|(ranking, computes)| {
            let candidates = ranking.as_ref().map_or(&[][..], |ranking| &ranking.candidates);
            let score = |id| candidates.iter().find(|candidate| candidate.id == id).map(|candidate| candidate.score);
            let quotes = self.balancer.price(now, request, |id| score(id).is_some());
            Explanation {
                quotes: quotes.into_iter().map(|quote| Quote { score: score(quote.endpoint), ..quote }).collect(),
                choice: ranking.as_ref().map(|ranking| self.placement(cycle, ranking.best(), computes)),
            }
        }))
    }

    /// The one place where the facts about a request's candidates are published.
    fn facts(
        &self,
        now: Seconds,
        request: &Arc<RoutingRequest>,
        avoid: &[EndpointId],
    ) -> Result<Vec<Facts<'_>>, Rejection> {
        let Self { config, balancer, .. } = self;
        let has_learned = || balancer.endpoints.iter().any(|endpoint| endpoint.speed.samples > 0);
        let predictor = config.predictor.filter(|predictor| predictor.predict_in_produce && has_learned());
        let quotes = predictor.map(|_| balancer.price(now, request, |_| true)).unwrap_or_default();
        let (mut pool, mut fork) = (Vec::with_capacity(balancer.endpoints.len()), Fork::default());
        let has_rank = |rank| request.rank.is_none() || request.rank == rank;
        for endpoint in balancer.endpoints.iter().filter(|one| one.is_allowed(request, avoid) && has_rank(one.rank)) {
            let (prefix, pod) = (endpoint.prefix_match(now, request, &mut fork), &endpoint.pod);
            let (coarse, share) = config.blocks.publish(prefix, request.tokens.is_some());
            let (in_memory, memory_share) = match prefix.offloaded {
                0 => (coarse, share),
                _ => config.blocks.publish(prefix.in_memory(), request.tokens.is_some()),
            };
            let forecast = predictor.zip(quote_of(&quotes, endpoint.id));
            pool.push(Facts {
                id: endpoint.id,
                pod,
                requests: endpoint.load().requests,
                prefix,
                matched: coarse.matched,
                uncached: coarse.uncached(),
                share,
                in_memory: (in_memory.matched, memory_share),
                forecast: forecast.map(|(predictor, quote)| predictor.forecast(request, pod, quote.first_token)),
            });
        }
        if pool.is_empty() { Err(Rejection::NoEndpoint) } else { Ok(pool) }
    }

    fn screen(
        &self,
        pool: &mut Vec<Facts>,
        request: &RoutingRequest,
        peer: Option<&Pod>,
        rng: &mut Rng,
    ) -> Result<(), Rejection> {
        self.config.rollout.as_ref().map_or(Ok(()), |rollout| rollout.screen(pool, request, &self.revisions, peer, rng))
    }

    fn cycle<'a>(
        &'a self,
        now: Seconds,
        request: &'a Arc<RoutingRequest>,
        pool: &'a [Facts<'a>],
        rng: Rng,
    ) -> Cycle<'a> {
        let (topology, balancer) = (&self.config.topology, &self.balancer);
        Cycle { now, request, topology, balancer, pool, burst: None, peer: None, rng }
    }

    fn admits(&self, cycle: &mut Cycle) -> Result<(), Rejection> {
        self.config.admitters.iter().all(|admitter| admitter.admits(cycle)).then_some(()).ok_or(Rejection::Denied)
    }

    /// Runs the handler, or with `only`, the profile of that role alone.
    fn rank<'a>(&'a self, cycle: &mut Cycle<'a>, only: Option<Role>) -> Result<Rankings<'a>, Rejection> {
        let Selector::Profiles(handler) = &self.config.selector else { return Err(Rejection::UnknownProfile) };
        let profiles = &self.config.profiles;
        match only {
            Some(role) => Ok(handler.rerun(role, profiles, cycle)),
            None => handler.run(profiles, cycle),
        }
    }

    /// The decision, less its prefill and encode legs, which join it as they are booked.
    fn conclude(&self, cycle: &Cycle, [decode, prefill, _]: &Rankings) -> Result<Decision, Rejection> {
        let decode = decode.as_ref().ok_or(Rejection::Filtered)?;
        let is_too_cold = match &self.config.selector {
            Selector::Profiles(Handler::Header { gate: Some(gate), .. }) => {
                cycle.request.only_if_cached && gate.agrees(cycle.request, Some(decode.best()))
            }
            _ => self.lacks_required_cache(cycle.request, decode.best().prefix),
        };
        if is_too_cold {
            return Err(Rejection::NotCached);
        }
        let (computer, served) = (prefill.as_ref().unwrap_or(decode).best(), decode.best().pod);
        let source = self.source(cycle, computer).map(|source| source.id);
        let labels = self.config.rollout.iter().flat_map(|rollout| rollout.reply_headers(served));
        let labels = labels.chain(decode.label_headers());
        let tokens = |ranking: &Ranking| {
            Vec::from_iter(ranking.profile.sessions().filter_map(|one| one.token(ranking.best().pod)))
        };
        let scored = decode.candidates.iter().take_while(|_| self.config.emit_scores);
        Ok(Decision {
            source,
            fallbacks: decode.picks()[1..].iter().map(|pick| pick.id).collect(),
            scores: scored.map(|candidate| (candidate.id, candidate.score)).collect(),
            reply_headers: prefill.iter().chain([decode]).flat_map(tokens).chain(labels).collect(),
            prediction: computer
                .forecast
                .map(|forecast| Prediction { first_token: forecast.first_token, per_token: served.token_time }),
            ..Decision::new(self.placement(cycle, decode.best(), prefill.is_none()))
        })
    }

    /// Opens a leg for each pick, and updates what the plugins remember.
    fn book(&mut self, now: Seconds, id: RequestId, picks: Vec<Selection>) {
        let request = self.requests[&id].request.clone();
        // Media stay with the decode worker, and with the first worker to see them.
        let first = picks.iter().rev().max_by_key(|pick| pick.role as usize).map(|pick| pick.placement.endpoint);
        for Selection { role, mut placement, is_cold, sessions } in picks {
            placement.leg = if role == Role::Decode { id } else { self.new_id() };
            // An encoder computes no KV, so it is sent no prompt.
            let sent = if role == Role::Encode { Arc::default() } else { request.clone() };
            self.open_leg(now, id, role, sent, placement);
            sessions.into_iter().for_each(|key| self.bind(now, key, placement.endpoint));
            let Some(pod) = self.balancer.endpoints.pod_mut(placement.endpoint) else { continue };
            if is_cold {
                pod.last_cold = placement.leg.0;
            }
            if role == Role::Decode || first == Some(placement.endpoint) {
                pod.remember_media(&request.prompt.attachments, self.config.media_items);
            }
        }
        self.decide(now, id);
    }

    /// The best endpoint to decode, the best to prefill, and all the picks to encode.
    fn picks(&self, cycle: &Cycle, [decode, prefill, encode]: &Rankings) -> Vec<Selection> {
        let best = [(Role::Decode, decode), (Role::Prefill, prefill)].into_iter().filter_map(|(role, ranking)| {
            let ranking = ranking.as_ref()?;
            let sessions = ranking.profile.sessions().filter_map(|session| session.key(cycle.request)).collect();
            Some(Selection {
                role,
                placement: self.placement(cycle, ranking.best(), role == Role::Prefill || prefill.is_none()),
                is_cold: is_cold(&ranking.candidates),
                sessions,
            })
        });
        let encoders = encode.iter().flat_map(Ranking::picks).map(|pick| {
            let placement = Placement::new(RequestId(0), pick.id, Default::default(), Miss::default());
            Selection { role: Role::Encode, placement, is_cold: false, sessions: Vec::new() }
        });
        best.chain(encoders).collect()
    }

    /// The peer that llm-d's `p2p-source-producer` names for the endpoint that computes the prompt.
    fn source<'a>(&self, cycle: &Cycle<'a>, computer: &Facts) -> Option<&'a Facts<'a>> {
        let rule = self.config.peer_source.filter(|_| self.config.pulls != Pulls::Off)?;
        let richest = cycle.pool.iter().max_by_key(|facts| facts.matched)?;
        (richest.matched - computer.matched >= rule.min_cached_token_delta.max(1)).then_some(richest)
    }

    /// The leg has no id until it is booked. If it `computes` the prompt, it counts what it is known to pull.
    fn placement(&self, cycle: &Cycle, chosen: &Facts, computes: bool) -> Placement {
        let source = self.source(cycle, chosen).filter(|source| computes && self.can_pull(chosen.id, source.id));
        let prefix = source.map_or(chosen.prefix, |source| chosen.prefix.pulling(source.prefix));
        let miss = Miss::predict(prefix, cycle.pool.iter().map(|facts| facts.prefix));
        Placement { leg: RequestId(0), endpoint: chosen.id, prefix, miss, source: source.map(|source| source.id) }
    }
}
