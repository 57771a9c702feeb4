//! The pods, and what the requests in flight have taken from them.

use std::sync::Arc;

use super::round::{Facts, quote_of};
use super::{Job, Plan, Pod};
use crate::index::recency::Fork;
use crate::{Demand, Ending, EndpointId, RequestId, Router, Seconds, Tokens};

/// How much of a pod's time between tokens one reply replaces.
const TOKEN_TIME_WEIGHT: f64 = 0.2;

/// Invariant: `pods` are the router's endpoints, in its order.
#[derive(Debug)]
pub(super) struct Ledger {
    pub router: Router,
    pub pods: Vec<Pod>,
}

/// One stage of a request, on one pod.
#[derive(Clone, Copy, Debug)]
pub(super) struct Leg {
    pub flight: RequestId,
    pub endpoint: EndpointId,
    /// What it adds to the pod's tokens in flight.
    pub tokens: Tokens,
}

impl Ledger {
    pub(super) fn pod(&self, id: EndpointId) -> Option<&Pod> {
        self.pods.binary_search_by_key(&id, |pod| pod.id).ok().map(|position| &self.pods[position])
    }

    pub(super) fn pod_mut(&mut self, id: EndpointId) -> Option<&mut Pod> {
        self.pods.binary_search_by_key(&id, |pod| pod.id).ok().map(|position| &mut self.pods[position])
    }

    /// Each pod, with its requests in flight.
    pub(super) fn loads(&self) -> impl Iterator<Item = (&Pod, u64)> + Clone {
        self.pods.iter().zip(self.router.endpoints()).map(|(pod, endpoint)| (pod, endpoint.load().requests))
    }

    /// The one place where the facts about a request's candidates are published.
    pub(super) fn facts(&self, now: Seconds, plan: &Plan, job: &Job) -> Vec<Facts<'_>> {
        let endpoints = self.router.endpoints();
        let has_learned = || endpoints.iter().any(|endpoint| endpoint.pace.samples > 0);
        let predictor = plan.predictor.filter(|predictor| predictor.predict_in_produce && has_learned());
        let quotes = predictor.map(|_| self.router.quotes(now, &job.demand, |_| true)).unwrap_or_default();
        let (mut facts, mut fork) = (Vec::with_capacity(self.pods.len()), Fork::default());
        for (pod, endpoint) in self.pods.iter().zip(endpoints).filter(|(pod, _)| pod.is_in(job.subset.as_ref())) {
            let (prefix, share) =
                plan.blocks.publish(endpoint.prefix_match(now, &job.demand, &mut fork), job.demand.tokens.is_some());
            let forecast = predictor.zip(quote_of(&quotes, pod.id));
            facts.push(Facts {
                pod,
                requests: endpoint.load().requests,
                matched: prefix.matched,
                uncached: prefix.uncached(),
                share,
                forecast: forecast.map(|(predictor, quote)| predictor.forecast(job, pod, quote.first_token)),
            });
        }
        facts
    }

    /// Sends `demand` to a pod that the router did not choose.
    pub(super) fn open(
        &mut self,
        now: Seconds,
        demand: &Arc<Demand>,
        endpoint: EndpointId,
        tokens: Tokens,
        split: bool,
    ) -> Option<Leg> {
        let flight = self.router.assign(now, demand.clone(), endpoint, split)?;
        Some(self.charge(flight, endpoint, tokens))
    }

    pub(super) fn charge(&mut self, flight: RequestId, endpoint: EndpointId, tokens: Tokens) -> Leg {
        if let Some(pod) = self.pod_mut(endpoint) {
            pod.tokens += tokens;
        }
        Leg { flight, endpoint, tokens }
    }

    pub(super) fn refund(&mut self, leg: &mut Leg) {
        if let Some(pod) = self.pod_mut(leg.endpoint) {
            pod.tokens -= std::mem::take(&mut leg.tokens);
        }
    }

    pub(super) fn close(&mut self, now: Seconds, mut leg: Leg, ending: Ending) {
        self.refund(&mut leg);
        self.router.finish(now, leg.flight, ending);
    }

    pub(super) fn time_tokens(&mut self, endpoint: EndpointId, each: Seconds) {
        if let Some(pod) = self.pod_mut(endpoint) {
            pod.token_time = Some(pod.token_time.map_or(each, |known| known + TOKEN_TIME_WEIGHT * (each - known)));
        }
    }

    pub(super) fn remember_media(&mut self, endpoint: EndpointId, demand: &Demand, capacity: usize) {
        let Some(pod) = self.pod_mut(endpoint) else { return };
        for &item in &demand.prompt.attachments {
            pod.media.put(item, ());
            if pod.media.len() > capacity {
                pod.media.pop_lru();
            }
        }
    }
}
