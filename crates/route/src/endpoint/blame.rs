//! Decides whether a failure is the endpoint's fault or the request's, and tells the circuit breakers.
//!
//! A request that fails on a second endpoint is taken to be at fault, and its failures stop counting against any. If
//! some endpoint then serves it, the request was sound, and they count after all.

use hashbrown::HashMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::endpoint::Endpoint;
use crate::endpoint::roster::Roster;
use crate::{Demand, Ending, EndpointId, Role, Seconds, Tokens};

/// Beyond this, all are forgotten.
const MAX_REQUESTS: usize = 4096;
const MAX_ENDPOINTS_PER_REQUEST: usize = 16;

/// Equal for a request and its retries, be they the router's or the client's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fingerprint(u64);

impl Fingerprint {
    pub(crate) fn of(demand: &Demand, endpoint: &Endpoint) -> Self {
        // Behind a sidecar, the stages of a request share one reply, so neither is a second opinion on the other.
        let stage = if endpoint.behind_sidecar { endpoint.role as u64 } else { 0 };
        let parts = [demand.prompt.key_at(Tokens::MAX).unwrap_or(0), demand.bytes, demand.tenant, stage];
        Self(parts.iter().fold(0, |hash, part| xxh3_64_with_seed(&part.to_le_bytes(), hash)))
    }
}

#[derive(Debug, Default)]
pub(crate) struct Blame {
    /// For each request that has failed and not been served since: where, and how many failures count there.
    failed: HashMap<Fingerprint, Vec<(EndpointId, u32)>>,
}

impl Blame {
    pub(crate) fn record(
        &mut self,
        now: Seconds,
        fleet: &mut Roster,
        request: Fingerprint,
        id: EndpointId,
        ending: Ending,
    ) {
        match ending {
            Ending::Served(_) => self.served(now, fleet, request, id),
            Ending::Failed => self.failed(now, fleet, request, id),
            Ending::Abandoned => {}
        }
    }

    fn failed(&mut self, now: Seconds, fleet: &mut Roster, request: Fingerprint, id: EndpointId) {
        if self.failed.len() >= MAX_REQUESTS {
            self.failed.clear();
        }
        let places = self.failed.entry(request).or_default();
        if places.iter().all(|&(place, _)| place != id) && places.len() < MAX_ENDPOINTS_PER_REQUEST {
            places.push((id, 0));
        }
        if let [(_, counted)] = &mut places[..] {
            *counted += u32::from(fleet.update(id, |endpoint| endpoint.breaker.failed(now)) == Some(true));
            close_if_all_open(now, fleet, id);
        } else {
            for (place, counted) in places {
                fleet.update(*place, |endpoint| endpoint.breaker.withdraw(std::mem::take(counted)));
            }
        }
    }

    fn served(&mut self, now: Seconds, fleet: &mut Roster, request: Fingerprint, id: EndpointId) {
        // A prefill leg is capped at one token, so its success does not show that the whole request is sound.
        let is_whole = |endpoint: &Endpoint| endpoint.role != Role::Prefill || endpoint.behind_sidecar;
        if !self.failed.is_empty()
            && fleet.find(id).is_some_and(is_whole)
            && let Some(places) = self.failed.remove(&request).filter(|places| places.len() > 1)
        {
            for (place, _) in places.into_iter().filter(|&(place, _)| place != id) {
                fleet.update(place, |endpoint| endpoint.breaker.failed(now));
            }
        }
    }
}

/// When several endpoints all fail, the requests are the likelier cause. Left open, their breakers would send all
/// traffic to the first endpoint that serves one.
fn close_if_all_open(now: Seconds, fleet: &mut Roster, failed: EndpointId) {
    let role = fleet.find(failed).map(|endpoint| endpoint.role);
    let peers = || fleet.iter().filter(|endpoint| Some(endpoint.role) == role && endpoint.takes_requests());
    if peers().all(|endpoint| endpoint.breaker.is_open(now)) && peers().count() > 1 {
        for id in peers().map(|endpoint| endpoint.id).collect::<Vec<_>>() {
            fleet.update(id, |endpoint| endpoint.breaker.succeeded());
        }
    }
}
