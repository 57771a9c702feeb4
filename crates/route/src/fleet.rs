//! The choice among the endpoints.

use std::collections::BTreeMap;

use crate::affinity::ranks::seat;
use crate::cost::pace::{DEFAULT_PER_TOKEN, RELIABLE_SAMPLES};
use crate::cost::policy::Candidate;
use crate::endpoint::Endpoint;
use crate::endpoint::roster::Roster;
use crate::index::directory::Directory;
use crate::index::recency::Fork;
use crate::request::{Search, Wish};
use crate::{
    Charge, ConversationId, EndpointId, Explanation, Homes, Miss, Pick, Placement, Quote, Refusal, RequestId, Role,
    RouterConfig, Seconds,
};

/// An endpoint's own speed is believed until it has been passed over for this many rounds, so that one thought slow
/// gets another chance.
const TRUSTED_ROUNDS: u64 = 64;
/// In a larger fleet, a request is priced where its prefix was sent and on a sample of the rest.
const SMALL_FLEET: usize = 64;
/// The sample is the next in turn, and then those that have room.
const SAMPLE_IN_TURN: usize = 8;
const SAMPLE_WITH_ROOM: usize = 24;

/// For each endpoint, the prefill of the held requests that wait for it.
pub(crate) type Plan = BTreeMap<EndpointId, Seconds>;

#[derive(Debug)]
pub(crate) struct Fleet {
    pub config: RouterConfig,
    pub endpoints: Roster,
    /// For each role. Kept while the fleet is large.
    directories: [Directory; 3],
    /// For each role, the id at which the search for the cheapest starts. Only ties move it, so that the turns of
    /// old conversations do not decide where new ones go.
    turns: [usize; 3],
    last_request: RequestId,
    /// Present with conversation affinity. Its places are the decode endpoints.
    pub homes: Option<Homes>,
}

/// The candidates for one request, priced.
#[derive(Debug)]
pub(crate) struct Choice {
    candidates: Vec<Candidate>,
    winner: usize,
    /// The typical candidate's seconds for a token of prefill.
    pub per_token: Seconds,
    can_split: bool,
    /// Present if the request's conversation decided, and not the policy.
    pick: Option<Pick>,
    /// How many of the first candidates are a sample. None is if all endpoints were priced.
    sampled: usize,
}

impl Choice {
    pub(crate) fn winner(&self) -> &Candidate {
        &self.candidates[self.winner]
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
    pub(crate) fn wish(&self, now: Seconds) -> Wish {
        let Candidate { id, prefix, wait, .. } = *self.winner();
        let stands_until = if self.sampled > 0 || self.pick.is_some() { now + wait / 2.0 } else { now };
        Wish { endpoint: id, work: self.per_token * prefix.work() as f64, stands_until }
    }
}

impl Fleet {
    pub(crate) fn new(config: RouterConfig) -> Self {
        let homes = config.affinity.map(|affinity| Homes::new(affinity, config.max_in_flight));
        let (endpoints, directories) = (Roster::new(config), Default::default());
        Self { config, endpoints, directories, turns: [0; 3], last_request: RequestId(0), homes }
    }

    /// The model that an endpoint must list. If all list the same, any may take an unlisted one: it knows its own
    /// aliases, and its refusal is the one that the client should see.
    fn required_model<'a>(&self, search: &'a Search) -> Result<Option<&'a str>, Refusal> {
        let model = search.demand.model.as_deref();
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
            Err(Refusal::UnknownModel)
        }
    }

    /// The test of whether an endpoint may take a request.
    fn suits<'a>(&self, search: &'a Search) -> Result<impl Fn(&&Endpoint) -> bool + Copy + use<'a>, Refusal> {
        let model = self.required_model(search)?;
        let has_home = self.conversation(search).is_some_and(|(homes, id)| homes.home(id).is_some());
        let rank = search.demand.rank.filter(|_| !has_home && search.role == Role::Decode);
        Ok(move |endpoint: &&Endpoint| {
            let wanted = endpoint.role == search.role && search.avoid.binary_search(&endpoint.id).is_err();
            let wanted = wanted && rank.is_none_or(|rank| endpoint.rank == Some(rank));
            wanted && endpoint.takes_requests() && endpoint.serves(model)
        })
    }

    /// The endpoints that may take a request, in turn. A resting one is better than none.
    pub(crate) fn eligible<'a>(
        &'a self,
        now: Seconds,
        search: &'a Search,
    ) -> Result<impl Iterator<Item = &'a Endpoint> + Clone, Refusal> {
        let able = self.endpoints.in_turn(self.turns[search.role as usize]).filter(self.suits(search)?);
        able.clone().next().ok_or(Refusal::NoEndpoint)?;
        let all_resting = able.clone().all(|endpoint| endpoint.breaker.is_open(now));
        Ok(able.filter(move |endpoint| all_resting || !endpoint.breaker.is_open(now)))
    }

    /// Whether any endpoint that may take a request has room for it.
    pub(crate) fn has_room_for(&self, now: Seconds, search: &Search) -> bool {
        self.suits(search).is_ok_and(|suits| self.endpoints.with_room(now, search.role, 0).any(|one| suits(&one)))
    }

    pub(crate) fn choose(&self, now: Seconds, search: &Search, plan: &Plan) -> Result<Choice, Refusal> {
        match self.shortlist(now, search) {
            Some((listed, sampled)) => Ok(Choice { sampled, ..self.decide(now, search, plan, listed.into_iter())? }),
            None => self.choose_of_all(now, search, plan),
        }
    }

    pub(crate) fn choose_of_all(&self, now: Seconds, search: &Search, plan: &Plan) -> Result<Choice, Refusal> {
        self.decide(now, search, plan, self.eligible(now, search)?)
    }

    /// The other policies are defined over all endpoints.
    fn samples(&self) -> bool {
        self.endpoints.len() > SMALL_FLEET && self.config.policy.binds_late()
    }

    /// A sample and then the prompt's holders, with the length of the sample.
    fn shortlist(&self, now: Seconds, search: &Search) -> Option<(Vec<&Endpoint>, usize)> {
        // The directory knows nothing of what events report, or of conversations' homes.
        if !self.samples() || search.demand.tokens.is_some() || self.conversation(search).is_some() {
            return None;
        }
        let suits = self.suits(search).ok()?;
        let is_ready =
            |one: &&Endpoint| suits(one) && one.has_slot(self.config.max_in_flight) && !one.breaker.is_open(now);
        let in_turn = self.endpoints.in_turn(self.turns[search.role as usize]).filter(is_ready);
        let mut listed: Vec<_> = in_turn.take(SAMPLE_IN_TURN).collect();
        let with_room = self.endpoints.with_room(now, search.role, listed.last()?.id.0 + 1).filter(is_ready);
        add_new(&mut listed, with_room.take(SAMPLE_WITH_ROOM));
        let sampled = listed.len();
        let holders = self.directories[search.role as usize].holders(&search.demand.prompt);
        add_new(&mut listed, holders.filter_map(|id| self.endpoints.find(id)).filter(is_ready));
        Some((listed, sampled))
    }

    /// The cheapest wins, unless the request's conversation has a say.
    fn decide<'a>(
        &self,
        now: Seconds,
        search: &Search,
        plan: &Plan,
        eligible: impl Iterator<Item = &'a Endpoint> + Clone,
    ) -> Result<Choice, Refusal> {
        let per_token = typical_per_token(eligible.clone());
        let mut candidates = self.candidates(now, search, plan, eligible);
        self.config.policy.price(search.demand.prompt.kind, per_token, &mut candidates);
        let seats = || candidates.iter().map(seat).collect::<Vec<_>>();
        let pick = self.conversation(search).and_then(|(homes, id)| homes.choose(id, &seats()));
        let winner = match pick {
            Some(pick) => candidates.iter().position(|candidate| candidate.id.0 == pick.seat.place),
            None => (0..candidates.len()).min_by(|&a, &b| candidates[a].cost.total_cmp(&candidates[b].cost)),
        };
        let might_split = search.role == Role::Decode && self.endpoints.can_split(now, None);
        let can_split = might_split && self.endpoints.can_split(now, self.required_model(search)?);
        Ok(Choice { winner: winner.ok_or(Refusal::NoEndpoint)?, candidates, per_token, can_split, pick, sampled: 0 })
    }

    /// Those that have a free slot, or all if none has.
    fn candidates<'a>(
        &self,
        now: Seconds,
        search: &Search,
        plan: &Plan,
        eligible: impl Iterator<Item = &'a Endpoint> + Clone,
    ) -> Vec<Candidate> {
        let has_slot = |endpoint: &Endpoint| endpoint.has_slot(self.config.max_in_flight);
        let all_full = !eligible.clone().any(has_slot);
        let (mut candidates, mut fork) = (Vec::with_capacity(eligible.size_hint().1.unwrap_or(0)), Fork::default());
        candidates.extend(eligible.filter(|endpoint| all_full || has_slot(endpoint)).map(|endpoint| Candidate {
            id: endpoint.id,
            prefix: endpoint.prefix_match(now, &search.demand, &mut fork),
            load: endpoint.load(),
            capacity: endpoint.index.capacity(),
            wait: endpoint.backlog.wait(now, &endpoint.pace) + plan.get(&endpoint.id).unwrap_or(&0.0),
            per_token: self.is_trusted(endpoint).then_some(endpoint.pace.per_token),
            cost: 0.0,
        }));
        candidates
    }

    fn conversation(&self, search: &Search) -> Option<(&Homes, ConversationId)> {
        self.homes.as_ref().zip(search.demand.conversation).filter(|_| search.role == Role::Decode)
    }

    /// Enters a choice that was acted on in the accounts of conversations.
    pub(crate) fn charge(&mut self, search: &Search, choice: &Choice) -> Option<Charge> {
        let homes = self.homes.as_mut().filter(|_| search.role == Role::Decode)?;
        let places =
            self.endpoints.iter().filter(|endpoint| endpoint.role == Role::Decode && endpoint.takes_requests());
        homes.set_size(places.clone().count(), places.map(|endpoint| endpoint.index.capacity()).sum());
        let pick = choice.pick.unwrap_or(Pick { seat: seat(choice.winner()), in_turn: false });
        Some(homes.record(search.demand.conversation, choice.winner().prefix.total, pick))
    }

    fn is_trusted(&self, endpoint: &Endpoint) -> bool {
        let passed_over = self.last_request.0.saturating_sub(endpoint.last_request.0);
        endpoint.pace.is_reliable() && passed_over < TRUSTED_ROUNDS * self.endpoints.len() as u64
    }

    pub(crate) fn placement(&self, choice: &Choice) -> Placement {
        let Candidate { id, prefix, .. } = *choice.winner();
        let miss = Miss::predict(prefix, choice.candidates.iter().map(|candidate| candidate.prefix));
        let split = choice.can_split && prefix.uncached() >= self.config.min_split_tokens;
        Placement { endpoint: id, prefix, miss, split }
    }

    /// Notes that the choice was acted on.
    pub(crate) fn commit(&mut self, id: RequestId, search: &Search, choice: &Choice) {
        let winner = choice.winner();
        if choice.moves_turn() {
            self.turns[search.role as usize] = winner.id.0 + 1;
        }
        if self.samples() {
            let fleet_tokens = winner.capacity * self.endpoints.len() as u64;
            self.directories[search.role as usize].record(&search.demand.prompt, winner.id, fleet_tokens);
        }
        self.last_request = self.last_request.max(id);
    }

    pub(crate) fn explain(&self, choice: &Choice) -> Explanation {
        let quote = |&Candidate { id, prefix, wait, per_token, cost, .. }: &Candidate| {
            let base = self.endpoints.find(id).map_or(0.0, |endpoint| endpoint.pace.base);
            let first_token = wait + base + per_token.unwrap_or(choice.per_token) * prefix.work() as f64;
            Quote { endpoint: id, prefix, first_token, cost }
        };
        let mut quotes: Vec<_> = choice.candidates.iter().map(quote).collect();
        quotes.sort_by_key(|quote| quote.endpoint);
        Explanation { quotes, choice: self.placement(choice) }
    }
}

fn add_new<'a>(listed: &mut Vec<&'a Endpoint>, more: impl Iterator<Item = &'a Endpoint>) {
    for endpoint in more {
        if !listed.iter().any(|&known| std::ptr::eq(known, endpoint)) {
            listed.push(endpoint);
        }
    }
}

/// The mean over those that have been timed, which counts the little-known for less.
fn typical_per_token<'a>(endpoints: impl Iterator<Item = &'a Endpoint>) -> Seconds {
    let (sum, weight) = endpoints.fold((0.0, 0.0), |(sum, total), Endpoint { pace, .. }| {
        let weight = f64::from(pace.samples.min(RELIABLE_SAMPLES));
        (sum + weight * pace.per_token, total + weight)
    });
    if weight > 0.0 { sum / weight } else { DEFAULT_PER_TOKEN }
}
