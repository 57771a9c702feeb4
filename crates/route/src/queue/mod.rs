//! The one queue. Priorities go in order, tenants of one priority take turns by tokens, and a tenant's cheapest
//! request goes first, unless another has waited long enough.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashMap;

use crate::request::Search;
use crate::{RequestId, Role, Seconds, Tokens};

/// The seconds of prefill that a request is forgiven for each second that it has waited.
const AGING: f64 = 0.1;
/// What a request costs its tenant beside its uncached tokens, so that cached prompts are not free.
const REQUEST_TOKENS: Tokens = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueSize {
    pub requests: usize,
    pub bytes: u64,
}

#[derive(Debug)]
pub(crate) struct Held {
    pub search: Search,
    /// Its prefill, on the endpoint that held the most of it when it came.
    work: Seconds,
    tokens: Tokens,
    place: Place,
}

/// A priority and a tenant.
type FlowId = (i64, u64);
/// Work plus aging, in microseconds. All age alike, so the order never changes.
type Place = (i64, RequestId);

/// Invariant: not empty.
#[derive(Debug)]
struct Flow {
    /// The tokens that it has been served, counted from its priority's clock when it began to wait.
    served: Tokens,
    waiting: BTreeMap<Place, Tokens>,
    /// The same, oldest first.
    arrivals: BTreeSet<RequestId>,
    bytes: u64,
}

/// Fairness is self-clocked fair queueing: the flow whose next request would leave it least served goes first.
#[derive(Debug, Default)]
pub(crate) struct Queue {
    held: HashMap<RequestId, Held>,
    flows: BTreeMap<FlowId, Flow>,
    /// For each priority that has a flow, the most that one has been served.
    clocks: HashMap<i64, Tokens>,
    bytes: u64,
    work: Seconds,
    /// How many look for an endpoint in each role.
    searches: [usize; 3],
}

impl Queue {
    pub(crate) fn size(&self) -> QueueSize {
        QueueSize { requests: self.held.len(), bytes: self.bytes }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub(crate) fn work(&self) -> Seconds {
        self.work
    }

    pub(crate) fn awaits(&self, role: Role) -> bool {
        self.searches[role as usize] > 0
    }

    pub(crate) fn push(&mut self, now: Seconds, id: RequestId, search: Search, uncached: Tokens, work: Seconds) {
        let (demand, tokens) = (&search.demand, uncached + REQUEST_TOKENS);
        let place = (((work + AGING * now) * 1e6) as i64, id);
        let served = *self.clocks.entry(demand.priority).or_default();
        let new_flow = || Flow { served, waiting: BTreeMap::new(), arrivals: BTreeSet::new(), bytes: 0 };
        let flow = self.flows.entry((demand.priority, demand.tenant)).or_insert_with(new_flow);
        flow.waiting.insert(place, tokens);
        flow.bytes += demand.bytes;
        flow.arrivals.insert(id);
        self.bytes += demand.bytes;
        self.work += work;
        self.searches[search.role as usize] += 1;
        self.held.insert(id, Held { search, work, tokens, place });
    }

    /// In the order of service.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (RequestId, &Search)> {
        let mut flows: Vec<_> = self.flows.iter().collect();
        flows.sort_by_cached_key(|&(&(priority, _), flow)| {
            (priority, flow.waiting.first_key_value().map(|(&place, tokens)| (flow.served + tokens, place)))
        });
        flows.into_iter().flat_map(|(_, flow)| flow.waiting.keys()).map(|(_, id)| (*id, &self.held[id].search))
    }

    /// Removes a request, and charges its tenant for it.
    pub(crate) fn serve(&mut self, id: RequestId) -> Option<Search> {
        let Held { search: Search { demand, .. }, tokens, .. } = self.held.get(&id)?;
        let flow = self.flows.get_mut(&(demand.priority, demand.tenant))?;
        flow.served += tokens;
        self.clocks.entry(demand.priority).and_modify(|clock| *clock = flow.served.max(*clock));
        self.remove(id)
    }

    pub(crate) fn remove(&mut self, id: RequestId) -> Option<Search> {
        let Held { search, place, work, .. } = self.held.remove(&id)?;
        let (priority, bytes) = (search.demand.priority, search.demand.bytes);
        let flow = self.flows.get_mut(&(priority, search.demand.tenant))?;
        flow.waiting.remove(&place);
        flow.bytes -= bytes;
        flow.arrivals.remove(&id);
        self.bytes -= bytes;
        self.work -= work;
        self.searches[search.role as usize] -= 1;
        if flow.waiting.is_empty() {
            self.flows.remove(&(priority, search.demand.tenant));
            if self.flows.range((priority, 0)..=(priority, u64::MAX)).next().is_none() {
                self.clocks.remove(&priority);
            }
        }
        Some(search)
    }

    /// If the queue is over `limit`, the request to shed: the newest of the largest flow of the last priority.
    pub(crate) fn excess(&self, limit: QueueSize) -> Option<RequestId> {
        let too_many = self.held.len() > limit.requests;
        if !too_many && self.bytes <= limit.bytes {
            return None;
        }
        let newest = |flow: &Flow| flow.arrivals.last().copied();
        let size = |flow: &Flow| if too_many { flow.waiting.len() as u64 } else { flow.bytes };
        self.flows.iter().map(|(&(priority, _), flow)| (priority, size(flow), newest(flow))).max()?.2
    }
}
