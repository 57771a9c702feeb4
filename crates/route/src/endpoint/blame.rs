//! Decides whether a failure is the endpoint's fault or the request's, and tells the circuit breakers.
//!
//! A request that fails on a second endpoint is taken to be at fault, and its failures stop counting against any. If
//! some endpoint then serves it, the request was sound, and they count after all.

use hashbrown::HashMap;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::endpoint::InFlight;
use crate::endpoint::set::EndpointSet;
use crate::{Ending, EndpointId, Role, RoutingRequest, Seconds, Tokens};

/// With more failed requests than this, all of them are forgotten.
const MAX_REQUESTS: usize = 4096;
const MAX_ENDPOINTS_PER_REQUEST: usize = 16;

#[derive(Debug, Default)]
pub(crate) struct Blame {
    /// For the fingerprint of each request that has failed and not been served since: where it failed, and how many
    /// failures count there.
    failed: HashMap<u64, Vec<(EndpointId, u32)>>,
}

impl Blame {
    pub(crate) fn record(
        &mut self,
        now: Seconds,
        fleet: &mut EndpointSet,
        leg: &InFlight,
        ending: Ending,
        behind_sidecar: bool,
    ) {
        // Behind a sidecar, the legs of a request share one reply, so neither is a second opinion on the other.
        let request = || fingerprint(&leg.request, if behind_sidecar { leg.role as u64 } else { 0 });
        // A prefill leg is capped at one token, so its success does not show that the whole request is sound.
        let is_whole = leg.role != Role::Prefill || behind_sidecar;
        match ending {
            Ending::Served(_) if is_whole && !self.failed.is_empty() => {
                self.served(now, fleet, request(), leg.placement.endpoint)
            }
            Ending::Failed => self.failed(now, fleet, request(), leg.placement.endpoint),
            Ending::Served(_) | Ending::Abandoned => {}
        }
    }

    fn failed(&mut self, now: Seconds, fleet: &mut EndpointSet, request: u64, id: EndpointId) {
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

    fn served(&mut self, now: Seconds, fleet: &mut EndpointSet, request: u64, id: EndpointId) {
        if let Some(places) = self.failed.remove(&request).filter(|places| places.len() > 1) {
            for (place, _) in places.into_iter().filter(|&(place, _)| place != id) {
                fleet.update(place, |endpoint| endpoint.breaker.failed(now));
            }
        }
    }
}

/// Equal for a request and its retries, be they the router's or the client's.
fn fingerprint(request: &RoutingRequest, stage: u64) -> u64 {
    let parts = [request.prompt.key_at(Tokens::MAX).unwrap_or(0), request.bytes, stage];
    parts.iter().fold(xxh3_64(request.tenant.as_bytes()), |hash, part| xxh3_64_with_seed(&part.to_le_bytes(), hash))
}

/// When several endpoints all fail, the requests are the likelier cause. Left open, their breakers would send all
/// traffic to the first endpoint that serves one.
fn close_if_all_open(now: Seconds, fleet: &mut EndpointSet, failed: EndpointId) {
    let role = fleet.find(failed).map(|endpoint| endpoint.role);
    let peers = || fleet.iter().filter(|endpoint| Some(endpoint.role) == role && endpoint.takes_requests());
    if peers().all(|endpoint| endpoint.breaker.is_open(now)) && peers().count() > 1 {
        for id in peers().map(|endpoint| endpoint.id).collect::<Vec<_>>() {
            fleet.update(id, |endpoint| endpoint.breaker.succeeded());
        }
    }
}
