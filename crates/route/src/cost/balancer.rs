//! The policy's choice of an endpoint for one leg of a request.

use std::cell::{Cell, LazyCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use crate::cost::price::{Candidate, Market};
use crate::cost::pull::Pull;
use crate::cost::speed::{DEFAULT_PER_TOKEN, RELIABLE_SAMPLES};
use crate::cost::transfer::FetchSpeed;
use crate::cost::warmth::{Reuse, is_cold, net_of_fetches};
use crate::endpoint::Endpoint;
use crate::endpoint::set::EndpointSet;
use crate::index::directory::Directory;
use crate::index::recency::Fork;
use crate::index::recency::recap::PackedRun;
use crate::{
    AffinityCandidate, AffinityCharge, AffinityChoice, AffinityConfig, AffinityTable, ConversationId, EndpointId, Miss,
    Placement, PolicyConfig, PrefixMatch, Prompt, Quote, Rejection, RequestId, Role, RoutingRequest, Seconds,
};

/// An endpoint's own speed is believed until it has been passed over for this many rounds, so that one thought slow
/// gets another chance.
const TRUSTED_ROUNDS: u64 = 64;
/// With more endpoints than this, a request is priced where its prefix was sent and on a sample of the rest.
const SMALL_FLEET: usize = 64;
/// The sample is the next in turn, and then those that have room.
const SAMPLE_IN_TURN: usize = 8;
const SAMPLE_WITH_ROOM: usize = 24;
/// The affinity table of a scheduler without conversation affinity, in which only profiles bind sessions.
const SESSIONS_ONLY: AffinityConfig = AffinityConfig { token_aware: false, window: None, max_conversations: 1 << 18 };

/// A leg of a request that has no endpoint yet.
#[derive(Debug)]
pub(crate) struct PendingLeg {
    pub request: Arc<RoutingRequest>,
    pub role: Role,
    /// A hash of the request's tenant, by which replicas agree on its flow in the queue.
    pub tenant: String,
    /// The endpoints that must not get it, in order of id.
    pub avoid: Vec<EndpointId>,
    pub may_pull: bool,
    /// Where it would have gone the last time that it was priced and had to wait.
    pub tentative: Cell<Option<TentativePlacement>>,
}

impl PendingLeg {
    pub(crate) fn new(request: Arc<RoutingRequest>, role: Role, avoid: &[EndpointId]) -> Self {
        let tenant = match request.tenant.as_bytes() {
            [] => String::new(),
            name => format!("{:x}", xxh3_64(name)),
        };
        let may_pull = role != Role::Encode && !request.never_pull && !request.only_if_cached;
        Self { request, role, tenant, avoid: avoid.to_vec(), may_pull, tentative: Cell::new(None) }
    }

    /// Its place in [`Balancer::turns`].
    fn rotation(&self) -> usize {
        if self.request.is_utility { Role::ALL.len() } else { self.role as usize }
    }
}

/// The endpoint that a held leg waits for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TentativePlacement {
    pub endpoint: EndpointId,
    /// The time that the leg's prefill would take there.
    pub work: Seconds,
    /// The leg is not priced again before this moment, unless the endpoint has room.
    pub stands_until: Seconds,
}

/// For each endpoint, the prefill of the held requests that wait for it.
pub(crate) type HeldWork = BTreeMap<EndpointId, Seconds>;

/// The endpoints, and what the policy remembers between its choices.
#[derive(Debug)]
pub(crate) struct Balancer {
    pub config: PolicyConfig,
    pub endpoints: EndpointSet,
    /// The holders of prefixes in each role, kept while the fleet is large.
    directories: [Directory; 3],
    /// For each role, the id at which the search for the cheapest starts. Only ties move it, so that the turns of
    /// old conversations do not decide where new ones go. The last is for utility requests, such as
    /// `/tokenize`, which would otherwise use up the turns between a client's chat requests.
    turns: [usize; 4],
    last_request: RequestId,
    pub reuse: Reuse,
    /// The homes of conversations and of llm-d's sessions. Its places are the endpoints' numbers.
    pub homes: AffinityTable,
}

/// The candidates for one request, priced.
#[derive(Debug)]
pub(crate) struct Choice {
    candidates: Vec<Candidate>,
    /// The best pull for each candidate. It is empty if none has one.
    pulls: Vec<Option<Pull>>,
    winner: usize,
    /// The pull that the winner makes.
    pull: Option<Pull>,
    /// The typical candidate's seconds for a token of prefill.
    pub per_token: Seconds,
    /// Whether a prefill endpoint should compute the prompt for the winner.
    pub split: bool,
    /// Present if the request's conversation decided, and not the policy.
    pick: Option<AffinityChoice>,
    /// How many of the first candidates are a sample. None is if all endpoints were priced.
    sampled: usize,
}

impl Choice {
    pub(crate) fn winner(&self) -> &Candidate {
        &self.candidates[self.winner]
    }

    /// The winner's match, with what it pulls.
    pub(crate) fn prefix(&self) -> PrefixMatch {
        self.pull.map_or(self.winner().prefix, |pull| pull.prefix)
    }

    /// The time that the prompt's prefill would take on the winner.
    pub(crate) fn work(&self) -> Seconds {
        self.per_token * self.prefix().work() as f64
    }

    /// Whether the prompt is warm on any candidate, be it by a load or a pull.
    pub(crate) fn is_warm(&self) -> bool {
        self.with_pulls().any(|(candidate, pull)| !candidate.is_cold(pull, self.per_token))
    }

    pub(crate) fn placement(&self, leg: RequestId) -> Placement {
        let (prefix, source) = (self.prefix(), self.pull.map(|pull| pull.source));
        Placement { leg, endpoint: self.winner().id, prefix, miss: Miss::predict(prefix, self.matches()), source }
    }

    /// Each candidate, with its pull if that pays.
    fn with_pulls(&self) -> impl Iterator<Item = (&Candidate, Option<&Pull>)> {
        let pull = |position: usize| self.pulls.get(position)?.as_ref().filter(|pull| pull.pays);
        self.candidates.iter().enumerate().map(move |(position, candidate)| (candidate, pull(position)))
    }

    /// All that the candidates hold or could pull.
    fn matches(&self) -> impl Iterator<Item = PrefixMatch> {
        let pullable = self.pulls.iter().flatten().map(|pull| pull.prefix);
        self.candidates.iter().map(|candidate| candidate.prefix).chain(pullable)
    }

    /// Whether the next search should start after the winner: it won from a sample, or by coming first among equals.
    fn moves_turn(&self) -> bool {
        if self.sampled > 0 {
            return self.winner < self.sampled;
        }
        self.pick.is_none() && self.candidates[self.winner + 1..].iter().any(|other| other.cost == self.winner().cost)
    }

    /// For a request that will wait for its winner. In a large fleet, pricing every held request at every event would
    /// cost more than all else, so there the choice stands for half of the wait. So does that of a conversation's
    /// home, which no other endpoint's room will change.
    pub(crate) fn tentative(&self, now: Seconds) -> TentativePlacement {
        let Candidate { id, wait, .. } = *self.winner();
        let stands_until = if self.sampled > 0 || self.pick.is_some() { now + wait / 2.0 } else { now };
        TentativePlacement { endpoint: id, work: self.work(), stands_until }
    }
}

impl Balancer {
    pub(crate) fn new(config: PolicyConfig) -> Self {
        let homes = AffinityTable::new(config.affinity.unwrap_or(SESSIONS_ONLY), config.max_in_flight);
        let (endpoints, directories) = (EndpointSet::new(config), Default::default());
        Self {
            config,
            endpoints,
            directories,
            turns: [0; 4],
            last_request: RequestId(0),
            reuse: Reuse::default(),
            homes,
        }
    }

    /// The model that an endpoint must list. If all list the same, any may take an unlisted one: it knows its own
    /// aliases, and its refusal is the one that the client should see.
    fn required_model<'a>(&self, leg: &'a PendingLeg) -> Result<Option<&'a str>, Rejection> {
        let model = leg.request.model.as_deref();
        if !self.endpoints.lists_models() {
            return Ok(None);
        }
        if self.endpoints.iter().any(|endpoint| !endpoint.models.is_empty() && endpoint.serves(model)) {
            return Ok(model);
        }
        let mut lists = self.endpoints.iter().filter(|endpoint| endpoint.up || !endpoint.models.is_empty());
        let first = lists.clone().next().map(|endpoint| &endpoint.models);
        if lists.clone().all(|endpoint| Some(&endpoint.models) == first) {
            Ok(None)
        } else if lists.any(|endpoint| endpoint.models.is_empty()) {
            Ok(model)
        } else {
            Err(Rejection::UnknownModel)
        }
    }

    /// The test of whether an endpoint may take a request.
    fn suits<'a>(&self, leg: &'a PendingLeg) -> Result<impl Fn(&&Endpoint) -> bool + Copy + use<'a>, Rejection> {
        let model = self.required_model(leg)?;
        let has_home = self.conversation(leg).is_some_and(|id| self.homes.home(id).is_some());
        let rank = leg.request.rank.filter(|_| !has_home && leg.role == Role::Decode);
        Ok(move |endpoint: &&Endpoint| {
            let has_rank = rank.is_none_or(|rank| endpoint.rank == Some(rank));
            endpoint.role == Some(leg.role)
                && has_rank
                && endpoint.is_allowed(&leg.request, &leg.avoid)
                && endpoint.serves(model)
        })
    }

    /// The endpoints that may take a leg, in turn.
    pub(crate) fn eligible<'a>(
        &'a self,
        now: Seconds,
        leg: &'a PendingLeg,
    ) -> Result<impl Iterator<Item = &'a Endpoint> + Clone, Rejection> {
        let able = self.endpoints.in_turn(self.turns[leg.rotation()]).filter(self.suits(leg)?);
        able.clone().next().ok_or(Rejection::NoEndpoint)?;
        Ok(without_open_breakers(now, able))
    }

    /// Whether any endpoint that may take a request has room for it.
    pub(crate) fn has_room_for(&self, now: Seconds, leg: &PendingLeg) -> bool {
        self.suits(leg).is_ok_and(|suits| self.endpoints.with_room(now, leg.role, 0).any(|one| suits(&one)))
    }

    pub(crate) fn choose(&self, now: Seconds, leg: &PendingLeg, held: &HeldWork) -> Result<Choice, Rejection> {
        match self.shortlist(now, leg) {
            Some((listed, sampled)) => Ok(Choice { sampled, ..self.decide(now, leg, held, listed.into_iter())? }),
            None => self.choose_of_all(now, leg, held),
        }
    }

    pub(crate) fn choose_of_all(&self, now: Seconds, leg: &PendingLeg, held: &HeldWork) -> Result<Choice, Rejection> {
        self.decide(now, leg, held, self.eligible(now, leg)?)
    }

    /// Whether legs are priced on a shortlist. Only the cost policy allows that.
    fn samples(&self) -> bool {
        self.endpoints.len() > SMALL_FLEET && self.config.policy.binds_late()
    }

    /// A sample and then the prompt's holders, with the length of the sample.
    fn shortlist(&self, now: Seconds, leg: &PendingLeg) -> Option<(Vec<&Endpoint>, usize)> {
        // The directory knows nothing of what events report, or of conversations' homes.
        if !self.samples() || leg.request.tokens.is_some() || self.conversation(leg).is_some() {
            return None;
        }
        let suits = self.suits(leg).ok()?;
        let is_ready =
            |one: &&Endpoint| suits(one) && one.has_slot(self.config.max_in_flight) && !one.breaker.is_open(now);
        let in_turn = self.endpoints.in_turn(self.turns[leg.rotation()]).filter(is_ready);
        let mut listed: Vec<_> = in_turn.take(SAMPLE_IN_TURN).collect();
        let with_room = self.endpoints.with_room(now, leg.role, listed.last()?.id.0 + 1).filter(is_ready);
        add_new(&mut listed, with_room.take(SAMPLE_WITH_ROOM));
        let sampled = listed.len();
        let holders = self.directories[leg.role as usize].holders(&leg.request.prompt);
        add_new(&mut listed, holders.filter_map(|id| self.endpoints.find(id)).filter(is_ready));
        Some((listed, sampled))
    }

    /// The endpoints that may hold part of a prompt, in order of id: in a large fleet those that were last sent it, and
    /// otherwise all.
    pub(super) fn possible_holders(&self, request: &RoutingRequest) -> Vec<EndpointId> {
        if !self.samples() || request.tokens.is_some() {
            return self.endpoints.iter().map(|endpoint| endpoint.id).collect();
        }
        let mut holders = Vec::from_iter(self.directories.iter().flat_map(|one| one.holders(&request.prompt)));
        holders.sort_unstable();
        holders.dedup();
        holders
    }

    /// The cheapest wins, unless the request's conversation has a say.
    fn decide<'a>(
        &self,
        now: Seconds,
        leg: &PendingLeg,
        held: &HeldWork,
        eligible: impl Iterator<Item = &'a Endpoint> + Clone,
    ) -> Result<Choice, Rejection> {
        let per_token = typical_per_token(eligible.clone());
        let mut candidates = self.candidates(now, leg, held, per_token, eligible);
        let pulls = self.pulls(now, leg, per_token, &candidates);
        // A second copy of a conversation evicts as much as a cold prompt does. One that has lost its worker must move.
        for (candidate, pull) in candidates.iter_mut().zip(&pulls) {
            let pull = pull.as_ref().filter(|pull| pull.pays && !pull.is_copy);
            candidate.is_barred = candidate.is_barred && candidate.is_cold(pull, per_token);
        }
        let market = Market { per_token, reserve: self.reuse.reserve() };
        self.config.policy.price(leg.request.prompt.kind, market, &mut candidates, &pulls);
        let seats = || candidates.iter().map(Candidate::seat).collect::<Vec<_>>();
        let pick = self.conversation(leg).and_then(|id| self.homes.choose(id, &seats()));
        let winner = match pick {
            Some(pick) => candidates.iter().position(|candidate| candidate.id.0 == pick.seat.place),
            None => (0..candidates.len()).min_by(|&a, &b| {
                let (a, b) = (&candidates[a], &candidates[b]);
                a.is_barred.cmp(&b.is_barred).then(a.cost.total_cmp(&b.cost))
            }),
        };
        let winner = winner.ok_or(Rejection::NoEndpoint)?;
        let is_probe_due = |pull: &Pull| {
            self.endpoints.find(candidates[winner].id).is_some_and(|one| one.transfers.is_probe_due(pull.prefix.pulled))
        };
        let pull = pulls.get(winner).copied().flatten().filter(|pull| pull.pays || is_probe_due(pull));
        let prefix = pull.map_or(candidates[winner].prefix, |pull| pull.prefix);
        let lacks_enough = prefix.uncached() >= self.config.min_split_tokens;
        let wants_split = leg.role == Role::Decode && lacks_enough && !leg.request.never_split;
        let split = wants_split
            && self.endpoints.can_split(now, None)
            && self.endpoints.can_split(now, self.required_model(leg)?);
        // Of a split request, only the prefill leg pulls.
        Ok(Choice { winner, candidates, pulls, pull: pull.filter(|_| !split), per_token, split, pick, sampled: 0 })
    }

    /// Describes the eligible endpoints that have a free slot, or all of them if none has. While conversations are being
    /// lost, a prompt may also wait for a slot where it is warm.
    fn candidates<'a>(
        &self,
        now: Seconds,
        leg: &PendingLeg,
        held: &HeldWork,
        per_token: Seconds,
        eligible: impl Iterator<Item = &'a Endpoint> + Clone,
    ) -> Vec<Candidate> {
        let has_slot = |endpoint: &Endpoint| endpoint.has_slot(self.config.max_in_flight);
        let all_full = !eligible.clone().any(has_slot);
        let is_free = |endpoint: &Endpoint| all_full || has_slot(endpoint);
        let (mut candidates, mut fork) = (Vec::with_capacity(eligible.size_hint().1.unwrap_or(0)), Fork::default());
        let usual = LazyCell::new(|| FetchSpeed::typical(eligible.clone().map(|one| &one.transfers), per_token));
        candidates.extend(eligible.clone().filter(|one| is_free(one) || self.reuse.is_losing()).filter_map(
            |endpoint| {
                let (prefix, capacity) =
                    (endpoint.prefix_match(now, &leg.request, &mut fork), endpoint.index.capacity());
                let load_time = if prefix.offloaded > 0 { endpoint.transfers.speed(*usual).time(prefix) } else { 0.0 };
                let is_cold = is_cold(net_of_fetches(prefix, load_time, per_token), capacity);
                (is_free(endpoint) || !is_cold).then(|| Candidate {
                    id: endpoint.id,
                    prefix,
                    load_time,
                    load: endpoint.load(),
                    capacity,
                    is_barred: is_cold && self.is_crowded(endpoint),
                    wait: endpoint.backlog.wait(now, &endpoint.speed) + held.get(&endpoint.id).unwrap_or(&0.0),
                    per_token: self.is_trusted(endpoint).then_some(endpoint.speed.per_token),
                    cost: 0.0,
                })
            },
        ));
        candidates
    }

    /// Whether an endpoint's cache has no room to spare for a cold prompt.
    pub(crate) fn is_crowded(&self, endpoint: &Endpoint) -> bool {
        self.reuse.is_crowded(endpoint.occupancy())
    }

    /// Prices a leg that has just come, and learns from it how much of the traffic continues conversations.
    pub(crate) fn choose_on_arrival(&mut self, now: Seconds, leg: &PendingLeg) -> Result<Choice, Rejection> {
        let choice = self.choose(now, leg, &HeldWork::new())?;
        if self.config.policy.binds_late() && leg.role != Role::Encode {
            let longest = choice.matches().max_by_key(|one| (one.matched + one.evicted, one.matched));
            self.reuse.observe(longest.unwrap_or_default(), choice.is_warm());
        }
        Ok(choice)
    }

    /// The conversation whose home decides a leg.
    fn conversation(&self, leg: &PendingLeg) -> Option<ConversationId> {
        leg.request.conversation.filter(|_| self.config.affinity.is_some() && leg.role == Role::Decode)
    }

    /// Enters a choice that was acted on in the accounts of conversations.
    pub(crate) fn charge(&mut self, leg: &PendingLeg, choice: &Choice) -> Option<AffinityCharge> {
        let pick = choice.pick.unwrap_or(AffinityChoice { seat: choice.winner().seat(), in_turn: false });
        self.charge_seat(leg.role, leg.request.conversation, choice.winner().prefix.total, pick)
    }

    /// Notes a peer's placement, as [`Self::commit`] and [`Self::charge`] note this replica's.
    pub(crate) fn follow(
        &mut self,
        role: Role,
        request: &RoutingRequest,
        Placement { leg, endpoint, prefix, .. }: Placement,
        is_home: bool,
    ) -> Option<AffinityCharge> {
        if let Some(fleet_tokens) = self.directory_tokens(endpoint) {
            self.directories[role as usize].record(&request.prompt, endpoint, fleet_tokens);
        }
        self.last_request = leg;
        // Replicas that have given a conversation different homes settle on the one that was used last.
        let conversation = request.conversation.filter(|_| is_home && role == Role::Decode);
        if let Some(moved) = conversation.filter(|&id| self.homes.home(id).is_some_and(|home| home != endpoint.0)) {
            self.homes.forget(moved);
        }
        let in_turn = conversation.is_some_and(|id| self.homes.home(id).is_none());
        let seat = AffinityCandidate { place: endpoint.0, requests: 0, cached: prefix.matched };
        self.charge_seat(role, conversation, prefix.total, AffinityChoice { seat, in_turn })
    }

    /// Enters a peer's recap of what an endpoint holds in the directory of a large fleet.
    pub(crate) fn adopt(&mut self, id: EndpointId, runs: &[PackedRun]) {
        if let Some((role, fleet_tokens)) =
            self.endpoints.find(id).and_then(|one| one.role).zip(self.directory_tokens(id))
        {
            self.directories[role as usize].adopt(runs, id, fleet_tokens);
        }
    }

    /// Enters a prefix that an endpoint has pulled from one that left.
    pub(crate) fn inherit(&mut self, id: EndpointId, prefix: &Prompt) {
        let role = self.endpoints.update(id, |heir| (heir.index.insert(prefix), heir.role).1).flatten();
        if let Some((role, fleet_tokens)) = role.zip(self.directory_tokens(id)) {
            self.directories[role as usize].record(prefix, id, fleet_tokens);
        }
    }

    /// What all caches would hold if each were like this endpoint's. `None` if the fleet keeps no directories.
    fn directory_tokens(&self, id: EndpointId) -> Option<u64> {
        self.samples().then(|| Some(self.endpoints.find(id)?.index.reach() * self.endpoints.len() as u64))?
    }

    fn charge_seat(
        &mut self,
        role: Role,
        conversation: Option<ConversationId>,
        tokens: u64,
        pick: AffinityChoice,
    ) -> Option<AffinityCharge> {
        self.config.affinity.filter(|_| role == Role::Decode)?;
        let places =
            self.endpoints.iter().filter(|endpoint| endpoint.role == Some(Role::Decode) && endpoint.takes_requests());
        self.homes.set_size(places.clone().count(), places.map(|endpoint| endpoint.index.capacity()).sum());
        Some(self.homes.record(conversation, tokens, pick))
    }

    fn is_trusted(&self, endpoint: &Endpoint) -> bool {
        let passed_over = self.last_request.0.saturating_sub(endpoint.last_request.0);
        endpoint.speed.is_reliable() && passed_over < TRUSTED_ROUNDS * self.endpoints.len() as u64
    }

    /// Notes that the choice was acted on.
    pub(crate) fn commit(&mut self, id: RequestId, leg: &PendingLeg, choice: &Choice) {
        let winner = choice.winner();
        if choice.moves_turn() {
            self.turns[leg.rotation()] = winner.id.0 + 1;
        }
        if let Some(fleet_tokens) = self.directory_tokens(winner.id) {
            self.directories[leg.role as usize].record(&leg.request.prompt, winner.id, fleet_tokens);
        }
        self.last_request = self.last_request.max(id);
        let possible = choice.pulls.get(choice.winner).copied().flatten();
        if let Some(unprofitable) = possible.filter(|pull| !pull.pays && !choice.split) {
            self.endpoints.update(winner.id, |endpoint| match choice.pull {
                Some(_) => endpoint.transfers.probe(),
                None => endpoint.transfers.decline(unprofitable.prefix.pulled),
            });
        }
    }

    /// The policy's prices for the endpoints that are `wanted`, whatever their roles, in order of id. They count no pulls.
    pub(crate) fn price(
        &self,
        now: Seconds,
        request: &Arc<RoutingRequest>,
        wanted: impl Fn(EndpointId) -> bool,
    ) -> Vec<Quote> {
        let leg = PendingLeg { may_pull: false, ..PendingLeg::new(request.clone(), Role::Decode, &[]) };
        let model = self.required_model(&leg).unwrap_or_default();
        let able = self.endpoints.iter().filter(|endpoint| wanted(endpoint.id) && endpoint.serves(model));
        let choice = self.decide(now, &leg, &HeldWork::new(), without_open_breakers(now, able));
        choice.map(|choice| self.quotes(&choice)).unwrap_or_default()
    }

    /// The candidates of a choice, in order of id.
    pub(crate) fn quotes(&self, choice: &Choice) -> Vec<Quote> {
        let quote = |(candidate, pull): (&Candidate, Option<&Pull>)| {
            let Candidate { id, prefix, load_time, wait, per_token, cost, .. } = *candidate;
            let pull = if id == choice.winner().id { choice.pull.as_ref() } else { pull };
            let base = self.endpoints.find(id).map_or(0.0, |endpoint| endpoint.speed.base);
            let (work, pull_time) = pull.map_or((prefix.work(), 0.0), |pull| (pull.prefix.work(), pull.time));
            let first_token = wait + base + per_token.unwrap_or(choice.per_token) * work as f64 + load_time + pull_time;
            let pull = pull.map(|pull| (pull.source, pull.prefix.pulled));
            Quote { endpoint: id, prefix, pull, first_token, cost, score: None }
        };
        let mut quotes: Vec<_> = choice.with_pulls().map(quote).collect();
        quotes.sort_by_key(|quote| quote.endpoint);
        quotes
    }
}

/// Leaves out the endpoints whose circuit breakers are open, unless that is all of them.
fn without_open_breakers<'a>(
    now: Seconds,
    endpoints: impl Iterator<Item = &'a Endpoint> + Clone,
) -> impl Iterator<Item = &'a Endpoint> + Clone {
    let all_open = endpoints.clone().all(|endpoint| endpoint.breaker.is_open(now));
    endpoints.filter(move |endpoint| all_open || !endpoint.breaker.is_open(now))
}

fn add_new<'a>(listed: &mut Vec<&'a Endpoint>, more: impl Iterator<Item = &'a Endpoint>) {
    for endpoint in more {
        if !listed.iter().any(|&known| std::ptr::eq(known, endpoint)) {
            listed.push(endpoint);
        }
    }
}

/// The mean time for a token of prefill, in which an endpoint with few samples counts for less.
fn typical_per_token<'a>(endpoints: impl Iterator<Item = &'a Endpoint>) -> Seconds {
    let (sum, weight) = endpoints.fold((0.0, 0.0), |(sum, total), Endpoint { speed, .. }| {
        let weight = f64::from(speed.samples.min(RELIABLE_SAMPLES));
        (sum + weight * speed.per_token, total + weight)
    });
    if weight > 0.0 { sum / weight } else { DEFAULT_PER_TOKEN }
}
