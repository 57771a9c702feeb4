//! The order in which held legs are served and shed.
//!
//! Priorities go one after another. Within one, each tenant has a lane of warm legs and a lane of cold ones, and the
//! lanes take turns by self-clocked fair queueing: the one whose next leg would leave its tenant least served goes
//! first. A warm leg may run ahead of that turn by the tokens that it has cached, which a long wait would lose.

use super::{ENDPOINT, Flow, Flows, Place, Queue, Wait, place};
use crate::cost::balancer::{Choice, PendingLeg};
use crate::cost::warmth::Reuse;
use crate::{QueueSize, RequestId, Seconds, Tokens};

/// Within a lane, a second of prefill puts a leg behind those that come up to so many seconds later.
const DEFERRAL: f64 = 10.0;
/// While conversations are being lost, the shortest cold prompts, with this share of all cold tokens, skip the line:
/// more conversations fit a cache if the short ones spend more of their time in it.
const SHORT_SHARE: f64 = 1.0 / 6.0;
/// Their head start, as a multiple of the time that the held prefill will take the fleet, which is less than its wait.
const HEAD_START: f64 = 2.0;
/// What a request costs its tenant beside its uncached tokens, so that cached prompts are not free.
const REQUEST_TOKENS: Tokens = 64;
/// Warm legs may take this many tokens for each that the waiting cold legs get.
const WARM_SHARE: Tokens = 3;

/// A held leg's part in the accounts of its tenant.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Charge {
    pub tokens: Tokens,
    pub is_warm: bool,
    /// How many tokens ahead of its tenant's turn it may go.
    pub lead: Tokens,
}

impl Charge {
    pub(super) fn of(choice: &Choice) -> Self {
        let (prefix, is_warm) = (choice.prefix(), choice.is_warm());
        Self { tokens: prefix.uncached() + REQUEST_TOKENS, is_warm, lead: if is_warm { prefix.matched } else { 0 } }
    }
}

/// How much older than it is a cold leg counts as, while cold legs go by arrival. `line` is how long the held prefill
/// will take the fleet.
pub(crate) fn head_start(choice: &Choice, line: Seconds, reuse: &Reuse) -> Seconds {
    let is_short = !choice.is_warm() && reuse.cold_share_up_to(choice.prefix().uncached()) <= SHORT_SHARE;
    if is_short { HEAD_START * line } else { 0.0 }
}

/// A leg in the queue, as the scheduler is offered it.
pub(crate) struct Held<'a> {
    pub id: RequestId,
    pub parent: RequestId,
    pub leg: &'a PendingLeg,
    pub turn: Turn,
}

/// The claim by which a held leg has its place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Turn {
    /// It is cold, and warm legs have had their share. It goes first, even to a crowded endpoint.
    Overdue,
    Warm,
    Cold,
}

impl Flow {
    /// When a leg's turn comes: the tokens that its tenant will have been served with it, less its lead.
    fn turn(&self, place: Place, charge: &Charge) -> (i128, Place) {
        (i128::from(self.served + charge.tokens) - i128::from(charge.lead), place)
    }
}

impl Flows {
    fn in_order(&self) -> impl Iterator<Item = (RequestId, Turn)> {
        let lanes = self.by_tenant.values().flat_map(|flow| [(flow, &flow.warm), (flow, &flow.waiting)]);
        let mut lanes = Vec::from_iter(lanes.filter_map(|(flow, lane)| {
            lane.first_key_value().map(|(&place, charge)| (flow.turn(place, charge), lane))
        }));
        lanes.sort_unstable_by_key(|&(turn, _)| turn);
        let others = lanes.into_iter().flat_map(|(_, lane)| lane).filter(|((_, id), _)| !self.overdue.contains(id));
        let others = others.map(|(&(_, id), charge)| (id, if charge.is_warm { Turn::Warm } else { Turn::Cold }));
        self.overdue.iter().map(|&id| (id, Turn::Overdue)).chain(others)
    }

    /// Notes that a leg was served that was not overdue. If it was warm, the next cold leg may be overdue now.
    pub(super) fn share_with_cold(&mut self, served: Charge) {
        if !served.is_warm {
            return self.passed = self.passed.saturating_sub(WARM_SHARE * served.tokens);
        }
        let heads = self.by_tenant.values().filter_map(|flow| {
            let (&place, charge) = flow.waiting.iter().find(|((_, id), _)| !self.overdue.contains(id))?;
            Some((flow.turn(place, charge), charge.tokens))
        });
        let Some(((_, (_, id)), tokens)) = heads.min() else { return self.passed = 0 };
        self.passed += served.tokens;
        if let Some(left) = self.passed.checked_sub(WARM_SHARE * tokens) {
            self.passed = left;
            self.overdue.insert(id);
        }
    }
}

impl Queue {
    /// A leg's rank in its lane, where the lowest goes first.
    pub(super) fn rank(&self, wait: &Wait, is_warm: bool) -> Seconds {
        match *wait {
            Wait::Endpoint { since, head_start, .. } if self.by_arrival && !is_warm => since - head_start,
            Wait::Endpoint { since, work, .. } => since + DEFERRAL * work,
            Wait::Admission { since, .. } => since,
        }
    }

    /// Orders the cold legs as the traffic calls for. The cheapest go first, unless conversations are
    /// being lost. Those must all get back in, and the longest would wait many times as long as the rest.
    pub(crate) fn follow(&mut self, reuse: &Reuse) {
        let by_arrival = reuse.is_losing();
        if std::mem::replace(&mut self.by_arrival, by_arrival) == by_arrival {
            return;
        }
        let mut bands = std::mem::take(&mut self.bands[ENDPOINT]);
        for flow in bands.values_mut().flat_map(|flows| flows.by_tenant.values_mut()) {
            for ((_, id), charge) in std::mem::take(&mut flow.waiting) {
                let place = place(self.rank(&self.waiting[&id].0, false), id);
                self.waiting.entry(id).and_modify(|waiting| waiting.1 = place);
                flow.waiting.insert(place, charge);
            }
        }
        self.bands[ENDPOINT] = bands;
    }

    /// The held legs in the order of service.
    pub(crate) fn legs(&self) -> impl Iterator<Item = Held<'_>> {
        self.bands[ENDPOINT].values().flat_map(Flows::in_order).filter_map(|(id, turn)| match &self.waiting[&id].0 {
            Wait::Endpoint { leg, parent, .. } => Some(Held { id, parent: *parent, leg, turn }),
            Wait::Admission { .. } => None,
        })
    }

    /// If the held legs are over `limit`, the one to shed. It is from the largest flow of the lowest priority: the
    /// newest cold leg, or else the newest.
    pub(crate) fn excess(&self, limit: QueueSize) -> Option<RequestId> {
        let too_many = self.sizes[ENDPOINT].requests > limit.requests;
        if !too_many && self.sizes[ENDPOINT].bytes <= limit.bytes {
            return None;
        }
        let size = |flow: &Flow| if too_many { flow.arrivals.len() as u64 } else { flow.bytes };
        let flows = self.bands[ENDPOINT].last_key_value()?.1.by_tenant.values();
        let flow = flows.max_by_key(|flow| (size(flow), !flow.waiting.is_empty(), flow.arrivals.last()))?;
        let may_go = |&id: &RequestId| flow.waiting.is_empty() || flow.waiting.contains_key(&self.waiting[&id].1);
        flow.arrivals.iter().rev().copied().find(may_go)
    }
}
