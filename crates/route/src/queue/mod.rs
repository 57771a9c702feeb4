//! The one queue, in which a request waits for admission by flow control, and then for an endpoint with room.
//!
//! For each of the two it has a band for each priority, and a band has a flow for each tenant. `flow_control` has the
//! order of admission, and `order` that of the legs that wait for an endpoint.

pub(crate) mod flow_config;
pub(crate) mod flow_control;
pub(crate) mod order;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hashbrown::HashMap;

use self::order::Charge;
use crate::cost::balancer::{Choice, PendingLeg};
use crate::scaling::meter::Waiting;
use crate::{QueueSize, RequestId, Role, RoutingRequest, Seconds, Tokens};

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
        since: Seconds,
        head_start: Seconds,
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

    /// A request that waits for admission counts as its decode leg.
    fn role(&self) -> Role {
        match self {
            Self::Admission { .. } => Role::Decode,
            Self::Endpoint { leg, .. } => leg.role,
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

fn place(rank: Seconds, id: RequestId) -> Place {
    ((rank * 1e6) as i64, id)
}

/// The requests of one tenant at one priority. Invariant: not empty.
#[derive(Debug, Default)]
struct Flow {
    /// The tokens that it has been served, counted from its band's clock when it began to wait.
    served: Tokens,
    /// Its cold legs, or its requests that wait for admission.
    waiting: BTreeMap<Place, Charge>,
    warm: BTreeMap<Place, Charge>,
    /// Its requests, oldest first.
    arrivals: BTreeSet<RequestId>,
    bytes: u64,
}

/// The flows of one priority. Invariant: not empty.
#[derive(Debug, Default)]
struct Flows {
    by_tenant: BTreeMap<String, Flow>,
    /// The most tokens that one of them has been served, without the lead of warm legs.
    clock: Tokens,
    /// The tokens of warm legs that have passed cold ones, and for which no cold leg has had its share.
    passed: Tokens,
    /// The cold legs that go before all others.
    overdue: BTreeSet<RequestId>,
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
    /// For each role, how many have ever joined the queue, less those that left it to be served.
    unplaced: [i64; 3],
    /// The last to have left unserved. If it joins again, it has only changed its place.
    dropped: Option<RequestId>,
    /// Whether cold legs go in order of arrival, and not the cheapest first.
    by_arrival: bool,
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

    pub(crate) fn unplaced(&self, role: Role) -> i64 {
        self.unplaced[role as usize]
    }

    /// Takes time linear in the length of the queue.
    pub(crate) fn waiting(&self, role: Role) -> Waiting {
        let (mut legs, mut microseconds) = (0, 0);
        for (wait, _) in self.waiting.values().filter(|(wait, _)| wait.role() == role) {
            legs += 1;
            // A sum of whole numbers does not depend on the table's order.
            microseconds += if let Wait::Endpoint { work, .. } = wait { u128::from((work * 1e6) as u64) } else { 0 };
        }
        Waiting { legs, prefill: microseconds as f64 / 1e6, unplaced: self.unplaced(role) }
    }

    /// When a request or a leg began to wait.
    pub(crate) fn since(&self, id: RequestId) -> Option<Seconds> {
        let (Wait::Admission { since, .. } | Wait::Endpoint { since, .. }) = self.waiting.get(&id)?.0;
        Some(since)
    }

    /// Holds a leg until an endpoint has room. It has waited `since` that moment.
    pub(crate) fn hold(
        &mut self,
        since: Seconds,
        head_start: Seconds,
        id: RequestId,
        parent: RequestId,
        leg: PendingLeg,
        choice: &Choice,
    ) {
        let work = choice.work();
        self.work += work;
        self.held[leg.role as usize] += 1;
        let (wait, charge) = (Wait::Endpoint { leg, parent, work, since, head_start }, Charge::of(choice));
        let rank = self.rank(&wait, charge.is_warm);
        self.push(id, wait, rank, charge);
    }

    fn push(&mut self, id: RequestId, wait: Wait, rank: Seconds, charge: Charge) {
        let ((stage, request), place) = (wait.parts(), place(rank, id));
        let flows = self.bands[stage].entry(Reverse(request.priority)).or_default();
        let new_flow = || Flow { served: flows.clock, ..Flow::default() };
        let flow = flows.by_tenant.entry(wait.flow().clone()).or_insert_with(new_flow);
        let lane = if charge.is_warm { &mut flow.warm } else { &mut flow.waiting };
        lane.insert(place, charge);
        flow.arrivals.insert(id);
        flows.arrivals.insert(id);
        for bytes in [&mut flow.bytes, &mut flows.bytes, &mut self.sizes[stage].bytes] {
            *bytes += request.bytes;
        }
        self.sizes[stage].requests += 1;
        self.unplaced[wait.role() as usize] += i64::from(self.dropped != Some(id));
        self.waiting.insert(id, (wait, place));
    }

    /// Takes a request out. If it `is_served`, its tenant is charged for it.
    pub(crate) fn remove(&mut self, id: RequestId, is_served: bool) -> Option<Wait> {
        let (wait, place) = self.waiting.remove(&id)?;
        let (stage, request) = wait.parts();
        let flows = self.bands[stage].get_mut(&Reverse(request.priority))?;
        let flow = flows.by_tenant.get_mut(wait.flow())?;
        let charge = flow.warm.remove(&place).or_else(|| flow.waiting.remove(&place))?;
        if is_served {
            flow.served += charge.tokens;
            flows.clock = flows.clock.max(flow.served.saturating_sub(charge.lead));
        }
        flow.arrivals.remove(&id);
        flows.arrivals.remove(&id);
        for bytes in [&mut flow.bytes, &mut flows.bytes, &mut self.sizes[stage].bytes] {
            *bytes -= request.bytes;
        }
        self.sizes[stage].requests -= 1;
        self.unplaced[wait.role() as usize] -= i64::from(is_served);
        self.dropped = (!is_served).then_some(id);
        if flow.arrivals.is_empty() {
            flows.by_tenant.remove(wait.flow());
        }
        if flows.arrivals.is_empty() {
            self.bands[stage].remove(&Reverse(request.priority));
        } else if !flows.overdue.remove(&id) && is_served {
            flows.share_with_cold(charge);
        }
        if let Wait::Endpoint { leg, work, .. } = &wait {
            self.work -= work;
            self.held[leg.role as usize] -= 1;
        }
        Some(wait)
    }
}
