//! The endpoints, and the choice among them.

use std::collections::BTreeMap;

use crate::endpoint::Endpoint;
use crate::pace::{DEFAULT_PER_TOKEN, RELIABLE_SAMPLES};
use crate::policy::Candidate;
use crate::ranks::seat;
use crate::recency::Fork;
use crate::request::Search;
use crate::{
    Charge, ConversationId, EndpointId, Explanation, Homes, Miss, Pick, Placement, Quote, Refusal, RequestId, Role,
    RouterConfig, Seconds,
};

/// An endpoint's own speed is believed until it has been passed over for this many rounds, so that one thought slow
/// gets another chance.
const TRUSTED_ROUNDS: u64 = 64;

/// For each endpoint, the prefill of the held requests that wait for it.
pub(crate) type Plan = BTreeMap<EndpointId, Seconds>;

#[derive(Debug)]
pub(crate) struct Fleet {
    pub config: RouterConfig,
    /// In order of id.
    pub endpoints: Vec<Endpoint>,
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
}

impl Choice {
    pub(crate) fn winner(&self) -> &Candidate {
        &self.candidates[self.winner]
    }
}

impl Fleet {
    pub(crate) fn new(config: RouterConfig) -> Self {
        let homes = config.affinity.map(|affinity| Homes::new(affinity, config.max_in_flight));
        Self { config, endpoints: Vec::new(), turns: [0; 3], last_request: RequestId(0), homes }
    }

    pub(crate) fn get(&self, id: EndpointId) -> Option<&Endpoint> {
        self.position(id).map(|position| &self.endpoints[position])
    }

    pub(crate) fn get_mut(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        self.position(id).map(|position| &mut self.endpoints[position])
    }

    fn position(&self, id: EndpointId) -> Option<usize> {
        self.endpoints.binary_search_by_key(&id, |endpoint| endpoint.id).ok()
    }

    /// Whether it should be sent a request now.
    pub(crate) fn has_room(&self, now: Seconds, endpoint: &Endpoint) -> bool {
        let fed = self.config.policy.binds_late() && now < endpoint.fed_until();
        // With prefill workers, a decode worker's prompts are short, and the wait is for a prefill worker.
        self.has_slot(endpoint) && (!fed || endpoint.role == Role::Decode && self.can_split(now, None))
    }

    fn has_slot(&self, endpoint: &Endpoint) -> bool {
        endpoint.takes_requests() && self.config.max_in_flight.is_none_or(|most| endpoint.load().requests < most)
    }

    fn can_split(&self, now: Seconds, model: Option<&str>) -> bool {
        let mut prefillers = self.endpoints.iter().filter(|endpoint| endpoint.role == Role::Prefill);
        prefillers.any(|endpoint| endpoint.takes_requests() && !endpoint.breaker.is_open(now) && endpoint.serves(model))
    }

    /// The model that an endpoint must list. If all list the same, any may take an unlisted one: it knows its own
    /// aliases, and its refusal is the one that the client should see.
    fn required_model<'a>(&self, search: &'a Search) -> Result<Option<&'a str>, Refusal> {
        let model = search.demand.model.as_deref();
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

    /// The endpoints that may take a request, in turn. A resting one is better than none.
    pub(crate) fn eligible<'a>(
        &'a self,
        now: Seconds,
        search: &'a Search,
    ) -> Result<impl Iterator<Item = &'a Endpoint> + Clone, Refusal> {
        let model = self.required_model(search)?;
        let has_home = self.conversation(search).is_some_and(|(homes, id)| homes.home(id).is_some());
        let rank = search.demand.rank.filter(|_| !has_home && search.role == Role::Decode);
        let turn = self.endpoints.partition_point(|endpoint| endpoint.id.0 < self.turns[search.role as usize]);
        let able = self.endpoints[turn..].iter().chain(&self.endpoints[..turn]).filter(move |endpoint| {
            let wanted = endpoint.role == search.role && search.avoid.binary_search(&endpoint.id).is_err();
            let wanted = wanted && rank.is_none_or(|rank| endpoint.rank == Some(rank));
            wanted && endpoint.takes_requests() && endpoint.serves(model)
        });
        able.clone().next().ok_or(Refusal::NoEndpoint)?;
        let all_resting = able.clone().all(|endpoint| endpoint.breaker.is_open(now));
        Ok(able.filter(move |endpoint| all_resting || !endpoint.breaker.is_open(now)))
    }

    pub(crate) fn choose(&self, now: Seconds, search: &Search, plan: &Plan) -> Result<Choice, Refusal> {
        let eligible = self.eligible(now, search)?;
        let per_token = typical_per_token(eligible.clone());
        let all_full = !eligible.clone().any(|endpoint| self.has_slot(endpoint));
        let (mut candidates, mut fork) = (Vec::with_capacity(self.endpoints.len()), Fork::default());
        candidates.extend(eligible.filter(|endpoint| all_full || self.has_slot(endpoint)).map(|endpoint| Candidate {
            id: endpoint.id,
            prefix: endpoint.prefix_match(now, &search.demand, &mut fork),
            load: endpoint.load(),
            capacity: endpoint.index.capacity(),
            wait: endpoint.backlog.wait(now, &endpoint.pace) + plan.get(&endpoint.id).unwrap_or(&0.0),
            per_token: self.is_trusted(endpoint).then_some(endpoint.pace.per_token),
            cost: 0.0,
        }));
        self.config.policy.price(search.demand.prompt.kind, per_token, &mut candidates);
        let seats = || candidates.iter().map(seat).collect::<Vec<_>>();
        let pick = self.conversation(search).and_then(|(homes, id)| homes.choose(id, &seats()));
        let winner = match pick {
            Some(pick) => candidates.iter().position(|candidate| candidate.id.0 == pick.seat.place),
            None => (0..candidates.len()).min_by(|&a, &b| candidates[a].cost.total_cmp(&candidates[b].cost)),
        };
        let might_split = search.role == Role::Decode && self.can_split(now, None);
        let can_split = might_split && self.can_split(now, self.required_model(search)?);
        Ok(Choice { winner: winner.ok_or(Refusal::NoEndpoint)?, candidates, per_token, can_split, pick })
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
    pub(crate) fn commit(&mut self, id: RequestId, role: Role, choice: &Choice) {
        let winner = choice.winner();
        if choice.pick.is_none() && choice.candidates[choice.winner + 1..].iter().any(|other| other.cost == winner.cost)
        {
            self.turns[role as usize] = winner.id.0 + 1;
        }
        self.last_request = self.last_request.max(id);
    }

    pub(crate) fn explain(&self, choice: &Choice) -> Explanation {
        let quote = |&Candidate { id, prefix, wait, per_token, cost, .. }: &Candidate| {
            let base = self.get(id).map_or(0.0, |endpoint| endpoint.pace.base);
            let first_token = wait + base + per_token.unwrap_or(choice.per_token) * prefix.uncached() as f64;
            Quote { endpoint: id, prefix, first_token, cost }
        };
        let mut quotes: Vec<_> = choice.candidates.iter().map(quote).collect();
        quotes.sort_by_key(|quote| quote.endpoint);
        Explanation { quotes, choice: self.placement(choice) }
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
