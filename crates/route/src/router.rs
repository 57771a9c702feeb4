//! A request's life: submitted, perhaps held, placed, answered, finished.

mod outside;

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;

use crate::endpoint::blame::Blame;
use crate::endpoint::{Endpoint, Flight};
use crate::fleet::{Choice, Fleet, Plan};
use crate::queue::Queue;
use crate::request::Search;
use crate::{
    AffinityConfig, CacheEvent, CacheSize, Demand, Ending, EndpointId, Explanation, Miss, Policy, QueueSize, Refusal,
    RequestId, Role, Seconds, Status, Tokens, Verdict,
};

#[derive(Clone, Copy, Debug)]
pub struct RouterConfig {
    pub policy: Policy,
    /// Beyond this, held requests are shed.
    pub queue_limit: QueueSize,
    /// So they are once their prompts would keep every endpoint busy for longer than this.
    pub max_queue_time: Option<Seconds>,
    /// The most requests that one endpoint is given at a time.
    pub max_in_flight: Option<u64>,
    /// With prefill endpoints, a request is split if its decode endpoint lacks this many of its tokens.
    pub min_split_tokens: Tokens,
    /// With it, a request that names its conversation is placed by that, and not by the policy.
    pub affinity: Option<AffinityConfig>,
}

impl Default for RouterConfig {
    fn default() -> Self {
        let queue_limit = QueueSize { requests: 4096, bytes: 1 << 30 };
        Self {
            policy: Policy::default(),
            queue_limit,
            max_queue_time: None,
            max_in_flight: None,
            min_split_tokens: 256,
            affinity: None,
        }
    }
}

/// After any call that changes it, and at [`Self::next_wake`], a driver calls [`Self::poll`] until that has nothing
/// more to say. Every request that was submitted must be finished, once. Unknown ids are ignored.
#[derive(Debug)]
pub struct Router {
    fleet: Fleet,
    queue: Queue,
    blame: Blame,
    flights: HashMap<RequestId, Flight>,
    verdicts: VecDeque<(RequestId, Verdict)>,
    endpoints_added: usize,
    requests_submitted: u64,
}

/// The fleet.
impl Router {
    pub fn new(config: RouterConfig) -> Self {
        Self {
            fleet: Fleet::new(config),
            queue: Queue::default(),
            blame: Blame::default(),
            flights: HashMap::new(),
            verdicts: VecDeque::new(),
            endpoints_added: 0,
            requests_submitted: 0,
        }
    }

    /// The endpoint is down until [`Self::set_up`] says otherwise.
    pub fn add(&mut self, role: Role) -> EndpointId {
        let id = EndpointId(self.endpoints_added);
        self.endpoints_added += 1;
        self.fleet.endpoints.add(id, role);
        id
    }

    pub fn remove(&mut self, now: Seconds, id: EndpointId) {
        self.fleet.endpoints.remove(id);
        self.evacuate(id);
        self.refuse_stranded(now);
    }

    /// Returns whether that was news. An endpoint that goes down is assumed to lose its cache. Its load stands,
    /// since its requests have yet to end.
    pub fn set_up(&mut self, now: Seconds, id: EndpointId, up: bool) -> bool {
        let news = self.fleet.endpoints.update(id, |endpoint| std::mem::replace(&mut endpoint.up, up)) == Some(!up);
        if news && !up {
            self.clear_cache(id);
            self.refuse_stranded(now);
        }
        news
    }

    /// A draining endpoint is given no more requests.
    pub fn set_draining(&mut self, now: Seconds, id: EndpointId, draining: bool) {
        self.change(id, |endpoint| endpoint.draining = draining);
        if draining {
            self.evacuate(id);
        }
        self.refuse_stranded(now);
    }

    pub fn set_models(&mut self, now: Seconds, id: EndpointId, models: Vec<String>) {
        if self.fleet.endpoints.find(id).is_some_and(|endpoint| endpoint.models != models) {
            self.change(id, |endpoint| endpoint.models = models);
            self.refuse_stranded(now);
        }
    }

    /// Without this, the size of an endpoint's cache is learned from its usage.
    pub fn set_cache_size(&mut self, id: EndpointId, size: CacheSize) {
        self.change(id, |endpoint| endpoint.index.set_size(size));
    }

    /// The endpoint has restarted, or its cache was reset.
    pub fn clear_cache(&mut self, id: EndpointId) {
        self.change(id, |endpoint| endpoint.index.clear());
        self.evacuate(id);
    }

    /// The endpoint is one data-parallel rank of a worker.
    pub fn set_rank(&mut self, id: EndpointId, rank: usize) {
        self.change(id, |endpoint| endpoint.rank = Some(rank));
    }

    /// What the endpoint has reported of its cache. From the first call on, requests with tokens match precisely.
    pub fn apply_events(&mut self, id: EndpointId, events: &[CacheEvent]) {
        self.change(id, |endpoint| events.iter().for_each(|event| endpoint.precise.apply(event)));
    }

    pub fn status(&self, now: Seconds, id: EndpointId) -> Option<Status> {
        let pinned = self.fleet.homes.as_ref().map_or(0, |homes| homes.pinned(id.0));
        self.fleet.endpoints.find(id).map(|endpoint| endpoint.status(now, pinned))
    }

    pub fn queue_size(&self) -> QueueSize {
        self.queue.size()
    }

    fn evacuate(&mut self, id: EndpointId) {
        self.fleet.homes.iter_mut().for_each(|homes| homes.evacuate(id.0));
    }

    fn change(&mut self, id: EndpointId, change: impl FnOnce(&mut Endpoint)) {
        self.fleet.endpoints.update(id, change);
    }
}

/// Requests.
impl Router {
    /// Asks for an endpoint in `role` that is none of `avoid`.
    pub fn submit(&mut self, now: Seconds, demand: Arc<Demand>, role: Role, avoid: &[EndpointId]) -> RequestId {
        self.requests_submitted += 1;
        let id = RequestId(self.requests_submitted);
        let search = Search::new(demand, role, avoid.to_vec());
        self.fleet.endpoints.expire(now);
        match self.fleet.choose(now, &search, &Plan::new()) {
            Err(refusal) => self.verdicts.push_back((id, Err(refusal))),
            Ok(choice) if self.queue.is_empty() && self.can_start(now, &choice) => {
                self.start(now, id, &search, &choice)
            }
            Ok(choice) => {
                let prefix = choice.winner().prefix;
                self.queue.push(now, id, search, prefix.uncached(), choice.per_token * prefix.work() as f64);
            }
        }
        id
    }

    /// The next request to have been placed or refused.
    pub fn poll(&mut self, now: Seconds) -> Option<(RequestId, Verdict)> {
        if self.verdicts.is_empty() && !self.queue.is_empty() {
            self.fleet.endpoints.expire(now);
            if let Some((id, choice)) = self.next_release(now)
                && let Some(search) = self.queue.serve(id)
            {
                self.start(now, id, &search, &choice);
            } else if let Some(id) = self.excess() {
                self.refuse(id, Refusal::QueueFull { retry_after: self.queue_time() });
            }
        }
        self.verdicts.pop_front()
    }

    /// When the passing of time alone may release a held request.
    pub fn next_wake(&self, now: Seconds) -> Option<Seconds> {
        if self.queue.is_empty() { None } else { self.fleet.endpoints.next_change(now) }
    }

    /// A request that was to be split will be computed whole by its decode endpoint.
    pub fn unsplit(&mut self, now: Seconds, id: RequestId) {
        self.with_flight(id, |endpoint, flight| endpoint.start_prefill(now, flight));
    }

    pub fn first_token(&mut self, now: Seconds, id: RequestId) {
        self.with_flight(id, |endpoint, flight| endpoint.first_token(now, flight));
    }

    /// Ends a request, held or placed. Returns why it missed the cache, if the worker's usage tells.
    pub fn finish(&mut self, now: Seconds, id: RequestId, ending: Ending) -> Option<Miss> {
        let Some(flight) = self.flights.remove(&id) else {
            self.queue.remove(id);
            return None;
        };
        if let Some((homes, charge)) = self.fleet.homes.as_mut().zip(flight.charge) {
            homes.finish(charge, flight.output(ending));
        }
        self.blame.record(now, &mut self.fleet.endpoints, flight.fingerprint, flight.placement.endpoint, ending);
        self.fleet.endpoints.update(flight.placement.endpoint, |endpoint| endpoint.finish(now, &flight, ending))?
    }

    /// Where a request would go if none were held. Changes nothing.
    pub fn explain(&self, now: Seconds, demand: Arc<Demand>, role: Role) -> Result<Explanation, Refusal> {
        let choice = self.fleet.choose_of_all(now, &Search::new(demand, role, Vec::new()), &Plan::new())?;
        Ok(self.fleet.explain(&choice))
    }

    /// The first held request whose best endpoint has room. Those before it count as queued at theirs, so a request
    /// turns to an idle endpoint once the line for a busy one is too long.
    fn next_release(&self, now: Seconds) -> Option<(RequestId, Choice)> {
        let endpoints = &self.fleet.endpoints;
        let roles = [Role::Decode, Role::Prefill, Role::Encode];
        let has_room = roles.map(|role| self.queue.awaits(role) && endpoints.with_room(now, role, 0).next().is_some());
        if !has_room.contains(&true) {
            return None;
        }
        let mut plan = Plan::new();
        for (id, search) in self.queue.iter().filter(|(_, search)| has_room[search.role as usize]) {
            let wish = match search.wish.get() {
                Some(wish) if now < wish.stands_until && endpoints.is_fed(now, wish.endpoint) => wish,
                _ if !self.fleet.has_room_for(now, search) => continue,
                _ => match self.fleet.choose(now, search, &plan).ok()? {
                    choice if self.can_start(now, &choice) => return Some((id, choice)),
                    choice => choice.wish(now),
                },
            };
            search.wish.set(Some(wish));
            *plan.entry(wish.endpoint).or_default() += wish.work;
        }
        None
    }

    fn queue_time(&self) -> Seconds {
        self.queue.work() / self.fleet.endpoints.len() as f64
    }

    /// The request to shed. One prompt alone may be of any length.
    fn excess(&self) -> Option<RequestId> {
        let RouterConfig { queue_limit: mut limit, max_queue_time, .. } = self.fleet.config;
        if max_queue_time.is_some_and(|most| self.queue_time() > most) {
            limit.requests = limit.requests.min(1);
        }
        self.queue.excess(limit)
    }

    fn can_start(&self, now: Seconds, choice: &Choice) -> bool {
        self.fleet.endpoints.has_room(now, choice.winner().id)
    }

    fn start(&mut self, now: Seconds, id: RequestId, search: &Search, choice: &Choice) {
        let placement = self.fleet.placement(choice);
        self.fleet.commit(id, search, choice);
        let charge = self.fleet.charge(search, choice);
        let flight = self.fleet.endpoints.update(placement.endpoint, |chosen| chosen.start(now, id, search, placement));
        let mut flight = flight.expect("it has just been chosen");
        flight.charge = charge;
        self.flights.insert(id, flight);
        self.verdicts.push_back((id, Ok(placement)));
    }

    fn refuse(&mut self, id: RequestId, refusal: Refusal) {
        self.queue.remove(id);
        self.verdicts.push_back((id, Err(refusal)));
    }

    /// Refuses the held requests that no endpoint is left for.
    fn refuse_stranded(&mut self, now: Seconds) {
        let refusal = |(id, search)| Some((id, self.fleet.eligible(now, search).err()?));
        for (id, refusal) in self.queue.iter().filter_map(refusal).collect::<Vec<_>>() {
            self.refuse(id, refusal);
        }
    }

    fn with_flight(&mut self, id: RequestId, act: impl FnOnce(&mut Endpoint, &mut Flight)) {
        if let Some(flight) = self.flights.get_mut(&id) {
            self.fleet.endpoints.update(flight.placement.endpoint, |endpoint| act(endpoint, flight));
        }
    }
}
