//! The endpoints, and a few bytes about each by which a large fleet is searched without visiting them.

use std::ops::Deref;

use crate::endpoint::Endpoint;
use crate::{EndpointId, Pod, PolicyConfig, Role, Seconds};

/// Whether an endpoint should be sent a request.
#[derive(Clone, Copy, Debug)]
struct Gate {
    id: EndpointId,
    role: Option<Role>,
    has_slot: bool,
    fed_until: Seconds,
    resting_until: Seconds,
    reserved_until: Seconds,
}

/// Invariant: endpoints change through [`Self::update`] alone, so all that is derived from them is current.
#[derive(Debug)]
pub(crate) struct EndpointSet {
    config: PolicyConfig,
    /// The endpoints, in order of id.
    endpoints: Vec<Endpoint>,
    gates: Vec<Gate>,
    prefillers: Vec<EndpointId>,
    /// How many endpoints have said which models they serve.
    listing: usize,
    /// How many endpoints can pull.
    pulling: usize,
    /// No prefill ends unseen before this.
    next_expiry: Seconds,
}

impl Deref for EndpointSet {
    type Target = [Endpoint];

    fn deref(&self) -> &[Endpoint] {
        &self.endpoints
    }
}

impl EndpointSet {
    pub(crate) fn new(config: PolicyConfig) -> Self {
        let (endpoints, gates, prefillers) = Default::default();
        Self { config, endpoints, gates, prefillers, listing: 0, pulling: 0, next_expiry: Seconds::INFINITY }
    }

    /// `id` must be higher than all before it.
    pub(crate) fn add(&mut self, id: EndpointId, pod: Pod) {
        let endpoint = Endpoint::new(id, pod);
        self.prefillers.extend((endpoint.role == Some(Role::Prefill)).then_some(id));
        self.gates.push(Gate::of(&endpoint, &self.config));
        self.endpoints.push(endpoint);
    }

    pub(crate) fn remove(&mut self, id: EndpointId) {
        let Some(position) = self.position(id) else { return };
        self.gates.remove(position);
        self.prefillers.retain(|&prefiller| prefiller != id);
        let endpoint = self.endpoints.remove(position);
        self.listing -= usize::from(!endpoint.models.is_empty());
        self.pulling -= usize::from(endpoint.format.is_some());
    }

    pub(crate) fn find(&self, id: EndpointId) -> Option<&Endpoint> {
        self.position(id).map(|position| &self.endpoints[position])
    }

    pub(crate) fn update<T>(&mut self, id: EndpointId, update: impl FnOnce(&mut Endpoint) -> T) -> Option<T> {
        let position = self.position(id)?;
        let endpoint = &mut self.endpoints[position];
        self.listing -= usize::from(!endpoint.models.is_empty());
        self.pulling -= usize::from(endpoint.format.is_some());
        let outcome = update(endpoint);
        self.pulling += usize::from(endpoint.format.is_some());
        self.listing += usize::from(!endpoint.models.is_empty());
        self.gates[position] = Gate::of(endpoint, &self.config);
        self.next_expiry = self.next_expiry.min(endpoint.backlog.next_expiry());
        Some(outcome)
    }

    /// For changes that cannot affect whether the endpoint has room.
    pub(crate) fn pod_mut(&mut self, id: EndpointId) -> Option<&mut Pod> {
        self.position(id).map(|position| &mut self.endpoints[position].pod)
    }

    /// Drops the prefills that should have ended unseen.
    pub(crate) fn expire(&mut self, now: Seconds) {
        if now >= self.next_expiry {
            self.endpoints.iter_mut().for_each(|endpoint| endpoint.backlog.expire(now));
            let expiries = self.endpoints.iter().map(|endpoint| endpoint.backlog.next_expiry());
            self.next_expiry = expiries.fold(Seconds::INFINITY, Seconds::min);
        }
    }

    pub(crate) fn lists_models(&self) -> bool {
        self.listing > 0
    }

    /// Whether there may be an endpoint that can pull from another.
    pub(crate) fn any_pulls(&self) -> bool {
        self.pulling > 1
    }

    pub(crate) fn can_split(&self, now: Seconds, model: Option<&str>) -> bool {
        let mut prefillers = self.prefillers.iter().filter_map(|&id| self.find(id));
        prefillers.any(|endpoint| endpoint.takes_requests() && !endpoint.breaker.is_open(now) && endpoint.serves(model))
    }

    /// All endpoints, from the first whose id is at least `turn`.
    pub(crate) fn in_turn(&self, turn: usize) -> impl Iterator<Item = &Endpoint> + Clone {
        self.positions_from(turn).map(|position| &self.endpoints[position])
    }

    /// In the order of [`Self::in_turn`], the endpoints in `role` that should be sent a request now.
    pub(crate) fn with_room(&self, now: Seconds, role: Role, turn: usize) -> impl Iterator<Item = &Endpoint> {
        let splits = self.can_split(now, None);
        let is_open = move |gate: &Gate| gate.role == Some(role) && gate.is_open(now, splits);
        self.positions_from(turn).filter(move |&at| is_open(&self.gates[at])).map(|at| &self.endpoints[at])
    }

    pub(crate) fn has_room(&self, now: Seconds, id: EndpointId) -> bool {
        self.position(id).is_some_and(|position| self.gates[position].is_open(now, self.can_split(now, None)))
    }

    /// Whether an endpoint lacks nothing but time to have room.
    pub(crate) fn is_fed(&self, now: Seconds, id: EndpointId) -> bool {
        let gate = self.position(id).map(|position| self.gates[position]);
        gate.is_some_and(|gate| gate.has_slot && !gate.is_open(now, self.can_split(now, None)))
    }

    /// When the passing of time alone may next give an endpoint room.
    pub(crate) fn next_change(&self, now: Seconds) -> Option<Seconds> {
        let changes = self.gates.iter().flat_map(|gate| [gate.fed_until, gate.resting_until, gate.reserved_until]);
        let next = changes.fold(Seconds::INFINITY, |next, time| if time > now && time < next { time } else { next });
        next.is_finite().then_some(next)
    }

    fn positions_from(&self, turn: usize) -> impl Iterator<Item = usize> + Clone + use<> {
        let first = self.gates.partition_point(|gate| gate.id.0 < turn);
        (first..self.gates.len()).chain(0..first)
    }

    fn position(&self, id: EndpointId) -> Option<usize> {
        // Until one is removed, each is at its own number.
        let at_own = self.gates.get(id.0).is_some_and(|gate| gate.id == id);
        if at_own { Some(id.0) } else { self.gates.binary_search_by_key(&id, |gate| gate.id).ok() }
    }
}

impl Gate {
    fn of(endpoint: &Endpoint, config: &PolicyConfig) -> Self {
        Self {
            id: endpoint.id,
            role: endpoint.role,
            has_slot: endpoint.has_slot(config.max_in_flight),
            fed_until: if config.policy.binds_late() { endpoint.fed_until() } else { Seconds::NEG_INFINITY },
            resting_until: endpoint.breaker.resting_until.unwrap_or(Seconds::NEG_INFINITY),
            reserved_until: endpoint.reserved.map_or(Seconds::NEG_INFINITY, |(_, until)| until),
        }
    }

    /// With prefill workers, a decode worker's prompts are short, and the wait is for a prefill worker.
    fn is_open(&self, now: Seconds, splits: bool) -> bool {
        self.has_slot
            && now >= self.reserved_until
            && (now >= self.fed_until || splits && self.role == Some(Role::Decode))
    }
}
