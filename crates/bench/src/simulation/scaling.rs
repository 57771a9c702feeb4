//! Workers that come and go. An autoscaler asks for them; they start, serve, drain and leave.

use kvloom_route::{Role, Seconds, Sizer, Tokens};

use super::autoscaler::{Autoscaler, Controller, SYNC_PERIOD, Signal};
use super::worker::Worker;
use super::{Event, Fleet, Simulation};
use crate::run::Scaled;

/// How often workers are looked at.
const TICK: Seconds = 1.0;

pub(super) struct Scaling<'a> {
    fleet: Fleet<'a>,
    scaler: Autoscaler,
    /// One for each replica of the router.
    sizers: Vec<Sizer>,
    deployments: Vec<Deployment>,
    next_sync: Seconds,
}

/// The workers of one role. One that has started is known by the number of its first rank.
struct Deployment {
    role: Role,
    controller: Controller,
    /// When each will be ready, soonest first.
    starting: Vec<Seconds>,
    serving: Vec<usize>,
    draining: Vec<usize>,
    /// What the signal last asked for.
    needed: f64,
}

impl<'a> Scaling<'a> {
    pub(super) fn new(fleet: Fleet<'a>, scaler: Autoscaler) -> Self {
        let Fleet { workers, prefill_workers, ranks, .. } = fleet;
        let roles = [(Role::Decode, 0..workers), (Role::Prefill, workers..workers + prefill_workers)];
        let deployments = roles.into_iter().filter(|(_, numbers)| !numbers.is_empty()).map(|(role, numbers)| {
            let (controller, starting, draining) = Default::default();
            let (needed, serving) = (numbers.len() as f64, numbers.map(|number| number * ranks).collect());
            Deployment { role, controller, starting, serving, draining, needed }
        });
        let sizers = (0..fleet.routers.replicas).map(|_| Sizer::new(scaler.goal)).collect();
        Self { fleet, scaler, sizers, deployments: deployments.collect(), next_sync: 0.0 }
    }
}

impl Deployment {
    /// Kubernetes counts a pod that is starting, and not one that is being deleted.
    fn size(&self) -> usize {
        self.starting.len() + self.serving.len()
    }
}

impl<'a> Simulation<'a> {
    /// Goes on for as long as anything else is to come.
    pub(super) fn scale(&mut self) {
        let Some(mut scaling) = self.scaling.take().filter(|_| !self.agenda.is_empty()) else { return };
        let is_sync = self.now >= scaling.next_sync;
        if is_sync {
            scaling.next_sync += SYNC_PERIOD;
            self.read_needs(&mut scaling);
        }
        let Scaling { fleet, scaler, deployments, .. } = &mut scaling;
        for deployment in deployments.iter_mut() {
            self.read_queues(deployment, fleet, scaler.signal);
            if is_sync {
                let size = deployment.controller.decide(self.now, scaler, deployment.size(), deployment.needed);
                self.resize(deployment, fleet, size, scaler.goal.startup);
            }
            self.start_and_stop(deployment, fleet);
        }
        let workers = deployments.iter().map(|deployment| deployment.size() + deployment.draining.len()).sum();
        let needed = deployments.iter().map(|deployment| deployment.needed).sum();
        let is_measured = self.is_measured();
        self.run.scaled.get_or_insert_with(Scaled::default).note(
            self.now,
            workers,
            needed,
            is_measured.then_some(TICK),
        );
        (0..self.replicas.len()).for_each(|replica| self.poll(replica));
        self.agenda.add(self.now + TICK, Event::Scale);
        self.scaling = Some(scaling);
    }

    /// Of the replicas' answers the largest stands, as in the chart's query.
    fn read_needs(&mut self, Scaling { fleet, scaler, sizers, deployments, .. }: &mut Scaling) {
        if scaler.signal != Signal::Kvloom {
            return;
        }
        let reviews = sizers.iter_mut().zip(&mut self.replicas);
        let needs = Vec::from_iter(reviews.flat_map(|(sizer, one)| sizer.review(&one.scheduler.demand(self.now))));
        for deployment in deployments {
            let answers = needs.iter().filter(|need| need.role == deployment.role);
            deployment.needed = answers.map(|need| need.workers(fleet.ranks as f64)).max().unwrap_or(1) as f64;
        }
    }

    fn read_queues(&mut self, deployment: &mut Deployment, fleet: &Fleet, signal: Signal) {
        let (each, counts_running) = match signal {
            Signal::Kvloom => return,
            Signal::Queue(each) => (each, false),
            Signal::InFlight(each) => (each, true),
        };
        let held: usize = self.replicas.iter().map(|replica| replica.scheduler.held(deployment.role)).sum();
        let ranks = deployment.serving.iter().chain(&deployment.draining).flat_map(|&first| first..first + fleet.ranks);
        let readings = ranks.map(|number| self.workers[number].0.readings());
        let at_workers: f64 = readings.map(|one| one.waiting + if counts_running { one.running } else { 0.0 }).sum();
        deployment.needed = deployment.controller.average((held as f64 + at_workers) / each);
    }

    /// Like a ReplicaSet, it removes workers that are not ready first, and then those with the lowest deletion cost.
    fn resize(&mut self, deployment: &mut Deployment, fleet: &Fleet, size: usize, startup: Seconds) {
        deployment.starting.resize(size.saturating_sub(deployment.serving.len()), self.now + startup);
        while deployment.serving.len() > size {
            let worth = |&position: &usize| -> Tokens {
                let first = deployment.serving[position];
                (first..first + fleet.ranks).map(|number| self.replicas[0].cache_worth(self.now, number)).sum()
            };
            let cheapest = (0..deployment.serving.len()).rev().min_by_key(worth).expect("there are more than `size`");
            let first = deployment.serving.remove(cheapest);
            for replica in &mut self.replicas {
                (first..first + fleet.ranks).for_each(|number| replica.drain(self.now, number));
            }
            deployment.draining.push(first);
        }
    }

    fn start_and_stop(&mut self, deployment: &mut Deployment, fleet: &Fleet<'a>) {
        let ready = deployment.starting.partition_point(|&ready| ready <= self.now);
        deployment.starting.drain(..ready);
        for _ in 0..ready {
            deployment.serving.push(self.workers.len());
            for _ in 0..fleet.ranks {
                self.replicas.iter_mut().for_each(|replica| replica.add(self.now, fleet, deployment.role));
                self.workers.push((Worker::new(fleet.speeds), None));
            }
            let listed = self.run.by_worker.len();
            self.run.by_worker.extend((listed..self.workers.len()).map(|number| (format!("worker-{number}"), 0)));
        }
        deployment.draining.retain(|&first| {
            let ranks = first..first + fleet.ranks;
            let is_busy = ranks.clone().any(|number| self.replicas.iter().any(|one| one.has_load(self.now, number)));
            for replica in self.replicas.iter_mut().filter(|_| !is_busy) {
                ranks.clone().for_each(|number| replica.remove(self.now, number));
            }
            is_busy
        });
    }
}
