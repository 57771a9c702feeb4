//! A job's life: submitted, perhaps queued, placed, answered, finished.

mod by_policy;
mod by_profiles;

use std::collections::VecDeque;

use fastrand::Rng;
use hashbrown::HashMap;
use lru::LruCache;

use super::flow::Flows;
use super::ledger::{Ledger, Leg};
use super::session::Sessions;
use super::{Decision, Handler, Job, JobId, Labels, Outcome, Plan, Pod, Rejection, Stage};
use crate::{Ending, EndpointId, PrefixMatch, RequestId, Role, Router, RouterConfig, Seconds};

/// The pause after an eviction, in which the workers' metrics can show its effect.
const EVICTION_PAUSE: Seconds = 0.1;

#[derive(Debug, Default)]
struct Entry {
    job: Job,
    /// Its request in the router's queue.
    held: Option<RequestId>,
    primary: Option<Leg>,
    /// The stages before decoding, which are over by the first token.
    early: Vec<Leg>,
    split: bool,
    /// What the proxy was told, and the endpoints that that stands for.
    destinations: Vec<(String, EndpointId)>,
    prefix: PrefixMatch,
    first_token: Option<Seconds>,
}

/// After any call that changes it, and at [`Self::next_wake`], a driver calls [`Self::poll`] until that has nothing
/// more to say. Every job that was submitted must be finished, once. Unknown ids are ignored.
#[derive(Debug)]
pub struct Scheduler {
    plan: Plan,
    ledger: Ledger,
    flows: Option<Flows>,
    jobs: HashMap<JobId, Entry>,
    held: HashMap<RequestId, JobId>,
    /// The burst that is gathering, and when it is placed.
    burst: (Vec<JobId>, Seconds),
    outcomes: VecDeque<(JobId, Outcome)>,
    sessions: Sessions,
    rng: Rng,
    submitted: u64,
    next_eviction: Seconds,
}

/// The pool.
impl Scheduler {
    pub fn new(plan: Plan, seed: u64) -> Self {
        let config = if let Handler::Policy(config) = plan.handler { config } else { RouterConfig::default() };
        Self {
            ledger: Ledger { router: Router::new(config), pods: Vec::new() },
            flows: plan.flow_control.clone().map(Flows::new),
            plan,
            jobs: HashMap::new(),
            held: HashMap::new(),
            burst: (Vec::new(), 0.0),
            outcomes: VecDeque::new(),
            sessions: LruCache::unbounded(),
            rng: Rng::with_seed(seed),
            submitted: 0,
            next_eviction: Seconds::NEG_INFINITY,
        }
    }

    /// `name` is `NAMESPACE/NAME`, and `address` is `IP:PORT`.
    pub fn add(&mut self, now: Seconds, name: String, address: String, labels: Labels) -> EndpointId {
        // Profiles give out the stages themselves.
        let role = if self.follows_policy() { Stage::role_of(&labels) } else { Some(Role::Decode) };
        let id = self.ledger.router.add_behind_sidecar(role.unwrap_or(Role::Decode));
        self.ledger.router.set_up(now, id, role.is_some());
        self.ledger.pods.push(Pod::new(id, name, address, labels));
        self.flows.iter_mut().for_each(|flows| flows.set_pool_empty(now, false));
        id
    }

    pub fn remove(&mut self, now: Seconds, id: EndpointId) {
        self.ledger.router.remove(now, id);
        self.ledger.pods.retain(|pod| pod.id != id);
        self.flows.iter_mut().for_each(|flows| flows.set_pool_empty(now, self.ledger.pods.is_empty()));
    }

    /// Returns whether the labels could be changed in place. A pod whose stages change must be added anew.
    pub fn relabel(&mut self, id: EndpointId, labels: &Labels) -> bool {
        let keeps_stages =
            |pod: &&mut Pod| Stage::ALL.iter().all(|&stage| pod.takes(stage) == stage.is_taken_by(labels));
        self.ledger.pod_mut(id).filter(keeps_stages).map(|pod| pod.labels.clone_from(labels)).is_some()
    }

    pub fn pods(&self) -> &[Pod] {
        &self.ledger.pods
    }

    /// For its readings and attributes.
    pub fn pod_mut(&mut self, id: EndpointId) -> Option<&mut Pod> {
        self.ledger.pod_mut(id)
    }

    /// For what is known of the endpoints' caches. Endpoints and requests go through the scheduler.
    pub fn router(&mut self) -> &mut Router {
        &mut self.ledger.router
    }

    /// Of the pods that take `stage`, where 1 is full.
    pub fn saturation(&self, now: Seconds, stage: Stage) -> Option<f64> {
        self.plan.detector.saturation(now, self.ledger.loads().filter(|(pod, _)| pod.takes(stage)))
    }

    pub fn indexed_blocks(&self) -> u64 {
        self.ledger.router.endpoints().iter().map(|endpoint| endpoint.index.tokens() / self.plan.blocks.tokens).sum()
    }

    /// Any endpoint, for a request that has no body to go by. One that decodes is preferred.
    pub fn any(&mut self, job: &Job) -> Option<String> {
        let pods = self.ledger.pods.iter().filter(|pod| pod.is_in(job.subset.as_ref()));
        pods.max_by_key(|pod| (pod.takes(Stage::Decode), self.rng.u32(..))).map(|pod| pod.address.clone())
    }

    fn pool_saturation(&self, now: Seconds) -> f64 {
        let stages = [Stage::Prefill, Stage::Decode].into_iter().filter_map(|stage| self.saturation(now, stage));
        stages.reduce(f64::max).or_else(|| self.plan.detector.saturation(now, self.ledger.loads())).unwrap_or(1.0)
    }

    fn follows_policy(&self) -> bool {
        matches!(self.plan.handler, Handler::Policy(_))
    }
}

/// Jobs.
impl Scheduler {
    pub fn submit(&mut self, now: Seconds, job: Job) -> JobId {
        self.submitted += 1;
        let id = JobId(self.submitted);
        let queued = self.flows.as_mut().map(|flows| flows.push(now, id, &job));
        let is_sheddable = job.priority < 0 && !self.ledger.pods.is_empty();
        self.jobs.insert(id, Entry { job, ..Entry::default() });
        match queued {
            Some(true) => {}
            Some(false) => self.reject_queued(id, Rejection::QueueFull),
            None if is_sheddable && self.pool_saturation(now) >= 1.0 => self.reject(id, Rejection::Shed),
            None => self.admit(now, id),
        }
        id
    }

    /// The next job to have been placed or rejected. One that was placed may come again, as evicted.
    pub fn poll(&mut self, now: Seconds) -> Option<(JobId, Outcome)> {
        while self.outcomes.is_empty() && self.step(now) {}
        self.outcomes.pop_front()
    }

    /// When the passing of time alone may release a job.
    pub fn next_wake(&self, now: Seconds) -> Option<Seconds> {
        let burst = (!self.burst.0.is_empty()).then_some(self.burst.1);
        let wakes = [burst, self.flows.as_ref().and_then(Flows::next_wake), self.ledger.router.next_wake(now)];
        wakes.into_iter().flatten().min_by(Seconds::total_cmp)
    }

    /// The proxy says who answered. If that is a fallback, the load and the prompt are moved there.
    pub fn served_by(&mut self, now: Seconds, id: JobId, address: &str) {
        let Some(entry) = self.jobs.get_mut(&id) else { return };
        let told = entry.destinations.iter().find(|(told, _)| told == address).map(|&(_, endpoint)| endpoint);
        let endpoint = told.or_else(|| Some(self.ledger.pods.iter().find(|pod| pod.address == address)?.id));
        if let Some(endpoint) = endpoint
            && let Some(leg) = entry.primary.take_if(|leg| leg.endpoint != endpoint)
        {
            self.ledger.close(now, leg, Ending::Abandoned);
            entry.primary = self.ledger.open(now, &entry.job.demand, endpoint, leg.tokens, entry.split);
        }
    }

    pub fn first_token(&mut self, now: Seconds, id: JobId) {
        let Some(entry) = self.jobs.get_mut(&id) else { return };
        entry.first_token = Some(now);
        for leg in entry.early.drain(..) {
            self.ledger.router.first_token(now, leg.flight);
            self.ledger.close(now, leg, Ending::Served(None));
        }
        if let Some(leg) = &mut entry.primary {
            self.ledger.router.first_token(now, leg.flight);
            if self.plan.in_flight.output(&entry.job).is_none() {
                self.ledger.refund(leg);
            }
        }
    }

    pub fn finish(&mut self, now: Seconds, id: JobId, ending: Ending) {
        let Some(entry) = self.jobs.remove(&id) else { return };
        self.flows.iter_mut().for_each(|flows| flows.remove(id, entry.job.priority));
        if let Some(request) = entry.held {
            self.held.remove(&request);
            self.ledger.router.finish(now, request, Ending::Abandoned);
        }
        // Which stage a failure was in cannot be told from here.
        let early_ending = if matches!(ending, Ending::Served(_)) { Ending::Served(None) } else { Ending::Abandoned };
        entry.early.into_iter().for_each(|leg| self.ledger.close(now, leg, early_ending));
        let Some(leg) = entry.primary else { return };
        self.ledger.close(now, leg, ending);
        let usage = if let Ending::Served(usage) = ending { usage } else { None };
        let (input, output) = usage.map_or((entry.job.prompt_tokens(), 0), |usage| (usage.prompt, usage.output));
        self.flows.iter_mut().for_each(|flows| flows.served(now, &entry.job, input as f64 + 2.0 * output as f64));
        if let Some(first_token) = entry.first_token.filter(|_| output > 1) {
            self.ledger.time_tokens(leg.endpoint, (now - first_token) / (output - 1) as f64);
        }
    }

    /// Returns whether there was anything to do.
    fn step(&mut self, now: Seconds) -> bool {
        if let Some((request, verdict)) = self.ledger.router.poll(now) {
            self.hear_verdict(now, request, verdict);
        } else if !self.burst.0.is_empty() && now >= self.burst.1 {
            self.place_burst(now);
        } else if let Some(id) = self.flows.as_mut().and_then(|flows| flows.expired(now)) {
            self.reject_queued(id, Rejection::Expired);
        } else if self.flows.as_mut().is_some_and(|flows| flows.start_cycle(now)) {
            let saturation = if self.ledger.pods.is_empty() { f64::INFINITY } else { self.pool_saturation(now) };
            match self.flows.as_mut().and_then(|flows| flows.dispatch(now, saturation)) {
                Some(id) => self.admit(now, id),
                None => self.evict(now),
            }
        } else {
            return false;
        }
        true
    }

    fn admit(&mut self, now: Seconds, id: JobId) {
        match self.plan.burst {
            Some(burst) if self.burst.0.len() < burst.batch() => {
                if self.burst.0.is_empty() {
                    self.burst.1 = now + burst.window();
                }
                self.burst.0.push(id);
            }
            _ => self.place(now, id, None),
        }
    }

    fn place_burst(&mut self, now: Seconds) {
        let mut ids = std::mem::take(&mut self.burst.0);
        ids.retain(|id| self.jobs.contains_key(id));
        let jobs: Vec<_> = ids.iter().map(|id| (*id, &self.jobs[id].job)).collect();
        let places = self.plan.burst.map(|burst| burst.place(&jobs, &self.ledger.pods)).unwrap_or_default();
        ids.into_iter().for_each(|id| self.place(now, id, places.get(&id).copied()));
    }

    fn place(&mut self, now: Seconds, id: JobId, burst: Option<EndpointId>) {
        if !self.follows_policy() {
            return self.run_profiles(now, id, burst);
        }
        match self.screen(now, id) {
            Ok(()) => self.ask_router(now, id, Role::Decode),
            Err(rejection) => self.reject(id, rejection),
        }
    }

    /// Ends the least important, then newest, of the sheddable jobs that run while a better one waits.
    fn evict(&mut self, now: Seconds) {
        let evicts = self.plan.flow_control.as_ref().is_some_and(|config| config.evicts) && now >= self.next_eviction;
        let Some(waiting) = self.flows.as_ref().filter(|_| evicts).and_then(Flows::first_priority) else { return };
        self.next_eviction = now + EVICTION_PAUSE;
        let running =
            self.jobs.iter().filter(|(_, entry)| entry.primary.is_some() && entry.job.priority < waiting.min(0));
        if let Some((&id, _)) = running.max_by_key(|&(id, entry)| (-i64::from(entry.job.priority), id)) {
            self.finish(now, id, Ending::Abandoned);
            self.reject(id, Rejection::Evicted);
        }
    }

    fn decide(&mut self, id: JobId, mut decision: Decision, picks: &[EndpointId]) {
        if let Some(port) = self.plan.primary_port {
            decision.rank = decision.destinations.first().cloned();
            let pods = picks.iter().filter_map(|&pick| self.ledger.pod(pick));
            decision.destinations = pods.map(|pod| format!("{}:{port}", pod.host())).collect();
        }
        if let Some(entry) = self.jobs.get_mut(&id) {
            entry.destinations = decision.destinations.iter().cloned().zip(picks.iter().copied()).collect();
        }
        self.outcomes.push_back((id, Ok(decision)));
    }

    fn reject(&mut self, id: JobId, rejection: Rejection) {
        self.outcomes.push_back((id, Err(rejection)));
    }

    fn reject_queued(&mut self, id: JobId, rejection: Rejection) {
        self.reject(id, if self.ledger.pods.is_empty() { Rejection::NoEndpoints } else { rejection });
    }
}
