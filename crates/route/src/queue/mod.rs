//! The one queue, in which a request waits for admission by flow control, and then for an endpoint with room.
//!
//! For each of the two it has a band for each priority, and a band has a flow for each tenant. Legs that wait for an
//! endpoint go by priority; tenants of one priority take turns by tokens; and a tenant's cheapest leg goes first,
//! unless another has waited long enough. `flow_control` has the order of admission.

pub(crate) mod flow_config;
pub(crate) mod flow_control;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hashbrown::HashMap;

use crate::cost::balancer::PendingLeg;
use crate::{QueueSize, RequestId, Role, RoutingRequest, Seconds, Tokens};

/// The seconds of prefill that a request is forgiven for each second that it has waited.
const AGING: f64 = 0.1;
/// What a request costs its tenant beside its uncached tokens, so that cached prompts are not free.
const REQUEST_TOKENS: Tokens = 64;

/// What a request waits for.
#[derive(Debug)]
pub(crate) enum Wait {
    Admission {
        request: Arc<RoutingRequest>,
        since: Seconds,
    },
    /// `work` is the leg's prefill, on the endpoint that was best for it when it came.
    Endpoint {
        leg: PendingLeg,
        parent: RequestId,
        work: Seconds,
    },
}

impl Wait {
    /// The name of its flow within its band.
    fn flow(&self) -> &String {
        match self {
            Self::Admission { request, .. } => &request.tenant,
            Self::Endpoint { leg, .. } => &leg.tenant,
        }
    }

    /// The position of its bands in [`Queue::bands`], and its request.
    fn parts(&self) -> (usize, &RoutingRequest) {
        match self {
            Self::Admission { request, .. } => (ADMISSION, request),
            Self::Endpoint { leg, .. } => (ENDPOINT, &leg.request),
        }
    }
}

const ADMISSION: usize = 0;
const ENDPOINT: usize = 1;

/// A request's rank within its flow, in microseconds. The lowest goes first.
type Place = (i64, RequestId);

/// The requests of one tenant at one priority. Invariant: not empty.
#[derive(Debug, Default)]
struct Flow {
    /// The tokens that it has been served, counted from its band's clock when it began to wait.
    served: Tokens,
    /// Each request, with the tokens that its tenant is charged for it.
    waiting: BTreeMap<Place, Tokens>,
    /// Its requests, oldest first.
    arrivals: BTreeSet<RequestId>,
    bytes: u64,
}

/// The flows of one priority. Invariant: not empty.
#[derive(Debug, Default)]
struct Flows {
    by_tenant: BTreeMap<String, Flow>,
    /// The most tokens that one of them has been served.
    clock: Tokens,
    /// The requests of all of them, oldest first.
    arrivals: BTreeSet<RequestId>,
    bytes: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    waiting: HashMap<RequestId, (Wait, Place)>,
    /// Those that wait for admission and those that wait for an endpoint, each with the highest priority first.
    bands: [BTreeMap<Reverse<i64>, Flows>; 2],
    sizes: [QueueSize; 2],
    /// The prefill of the held legs.
    work: Seconds,
    /// How many legs are held for each role.
    held: [usize; 3],
}

impl Queue {
    pub(crate) fn size(&self) -> QueueSize {
        let [admission, endpoint] = self.sizes;
        QueueSize { requests: admission.requests + endpoint.requests, bytes: admission.bytes + endpoint.bytes }
    }

    pub(crate) fn holds_legs(&self) -> bool {
        self.sizes[ENDPOINT].requests > 0
    }

    pub(crate) fn work(&self) -> Seconds {
        self.work
    }

    pub(crate) fn awaits(&self, role: Role) -> bool {
        self.held[role as usize] > 0
    }

    /// Holds a leg until an endpoint has room. All legs age alike, so their order never changes.
    pub(crate) fn hold(
        &mut self,
        now: Seconds,
        id: RequestId,
        parent: RequestId,
        leg: PendingLeg,
        uncached: Tokens,
        work: Seconds,
    ) {
        self.work += work;
        self.held[leg.role as usize] += 1;
        self.push(id, Wait::Endpoint { leg, parent, work }, work + AGING * now, uncached + REQUEST_TOKENS);
    }

    fn push(&mut self, id: RequestId, wait: Wait, rank: Seconds, tokens: Tokens) {
        let ((stage, request), place) = (wait.parts(), ((rank * 1e6) as i64, id));
        let flows = self.bands[stage].entry(Reverse(request.priority)).or_default();
        let new_flow = || Flow { served: flows.clock, ..Flow::default() };
        let flow = flows.by_tenant.entry(wait.flow().clone()).or_insert_with(new_flow);
        flow.waiting.insert(place, tokens);
        flow.arrivals.insert(id);
        flows.arrivals.insert(id);
        for bytes in [&mut flow.bytes, &mut flows.bytes, &mut self.sizes[stage].bytes] {
            *bytes += request.bytes;
        }
        self.sizes[stage].requests += 1;
        self.waiting.insert(id, (wait, place));
    }

    /// The held legs in the order of service, each with its own id and its request's. Fairness is self-clocked fair
    /// queueing: the flow whose next leg would leave it least served goes first.
    pub(crate) fn legs(&self) -> impl Iterator<Item = (RequestId, RequestId, &PendingLeg)> {
        let flows = self.bands[ENDPOINT].values().flat_map(|flows| {
            let mut flows: Vec<_> = flows.by_tenant.values().collect();
            flows.sort_by_cached_key(|flow| {
                flow.waiting.first_key_value().map(|(&place, tokens)| (flow.served + tokens, place))
            });
            flows
        });
        flows.flat_map(|flow| flow.waiting.keys()).filter_map(|&(_, id)| match &self.waiting[&id].0 {
            Wait::Endpoint { leg, parent, .. } => Some((id, *parent, leg)),
            Wait::Admission { .. } => None,
        })
    }

    /// Takes a request out. If it `is_served`, its tenant is charged for it.
    pub(crate) fn remove(&mut self, id: RequestId, is_served: bool) -> Option<Wait> {
        let (wait, place) = self.waiting.remove(&id)?;
        let (stage, request) = wait.parts();
        let flows = self.bands[stage].get_mut(&Reverse(request.priority))?;
        let flow = flows.by_tenant.get_mut(wait.flow())?;
        let tokens = flow.waiting.remove(&place)?;
        if is_served {
            flow.served += tokens;
            flows.clock = flows.clock.max(flow.served);
        }
        flow.arrivals.remove(&id);
        flows.arrivals.remove(&id);
        for bytes in [&mut flow.bytes, &mut flows.bytes, &mut self.sizes[stage].bytes] {
            *bytes -= request.bytes;
        }
        self.sizes[stage].requests -= 1;
        if flows.arrivals.is_empty() {
            self.bands[stage].remove(&Reverse(request.priority));
        } else if flow.waiting.is_empty() {
            flows.by_tenant.remove(wait.flow());
        }
        if let Wait::Endpoint { leg, work, .. } = &wait {
            self.work -= work;
            self.held[leg.role as usize] -= 1;
        }
        Some(wait)
    }

    /// If the held legs are over `limit`, the one to shed: the newest of the largest flow of the lowest priority.
    pub(crate) fn excess(&self, limit: QueueSize) -> Option<RequestId> {
        let too_many = self.sizes[ENDPOINT].requests > limit.requests;
        if !too_many && self.sizes[ENDPOINT].bytes <= limit.bytes {
            return None;
        }
        let size = |flow: &Flow| if too_many { flow.waiting.len() as u64 } else { flow.bytes };
        let flows = self.bands[ENDPOINT].last_key_value()?.1.by_tenant.values();
        flows.map(|flow| (size(flow), flow.arrivals.last().copied())).max()?.1
    }
}
