//! The lock and the clock around the scheduler.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kvloom_fleet::fleet::keep_time;
use kvloom_route::profiles::{Job, JobId, Outcome, Plan, Rejection, Scheduler};
use kvloom_route::{Ending, Seconds};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use crate::metrics::Metrics;

struct State {
    scheduler: Scheduler,
    /// A job has two outcomes at most.
    waiters: HashMap<JobId, mpsc::UnboundedSender<Outcome>>,
}

pub(crate) struct Dispatcher {
    epoch: Instant,
    state: Mutex<State>,
    /// When the scheduler next wants to be polled.
    alarm: watch::Sender<Option<Seconds>>,
    metrics: Arc<Metrics>,
}

/// A job's place in the scheduler's accounts, which is given back however the request ends.
pub(crate) struct Claim {
    dispatcher: Arc<Dispatcher>,
    id: JobId,
    outcomes: mpsc::UnboundedReceiver<Outcome>,
    pub ending: Ending,
}

impl Dispatcher {
    pub(crate) fn start(plan: Plan, metrics: Arc<Metrics>) -> Arc<Self> {
        let state = Mutex::new(State { scheduler: Scheduler::new(plan, fastrand::u64(..)), waiters: HashMap::new() });
        let ((alarm, alarms), epoch) = (watch::channel(None), Instant::now());
        let dispatcher = Arc::new(Self { epoch, state, alarm, metrics });
        tokio::spawn(keep_time(Arc::downgrade(&dispatcher), epoch, alarms, |dispatcher: &Self| {
            let started = Instant::now();
            dispatcher.update(|_, _| ());
            dispatcher.metrics.cycle_time.observe(started.elapsed().as_secs_f64());
        }));
        dispatcher
    }

    pub(crate) fn submit(self: &Arc<Self>, job: Job) -> Claim {
        let ((waiter, outcomes), started) = (mpsc::unbounded_channel(), Instant::now());
        let id = self.change(|state, now| {
            let id = state.scheduler.submit(now, job);
            state.waiters.insert(id, waiter);
            id
        });
        self.metrics.scheduling_time.observe(started.elapsed().as_secs_f64());
        Claim { dispatcher: self.clone(), id, outcomes, ending: Ending::Abandoned }
    }

    /// Tells the scheduler something, and acts on what it then decides.
    pub(crate) fn update<T>(&self, update: impl FnOnce(&mut Scheduler, Seconds) -> T) -> T {
        self.change(|state, now| update(&mut state.scheduler, now))
    }

    /// For what releases no job by itself, such as a reading of metrics.
    pub(crate) fn peek<T>(&self, peek: impl FnOnce(&mut Scheduler, Seconds) -> T) -> T {
        peek(&mut self.lock().scheduler, self.epoch.elapsed().as_secs_f64())
    }

    fn change<T>(&self, change: impl FnOnce(&mut State, Seconds) -> T) -> T {
        let state = &mut *self.lock();
        let now = self.epoch.elapsed().as_secs_f64();
        let result = change(state, now);
        while let Some((id, outcome)) = state.scheduler.poll(now) {
            if let Some(waiter) = state.waiters.get(&id) {
                _ = waiter.send(outcome);
            }
        }
        let wake = state.scheduler.next_wake(now);
        self.alarm.send_if_modified(|alarm| std::mem::replace(alarm, wake) != wake);
        result
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Claim {
    /// First where it goes, then perhaps its eviction. Safe to cancel.
    pub(crate) async fn outcome(&mut self) -> Outcome {
        self.outcomes.recv().await.unwrap_or(Err(Rejection::NoEndpoints))
    }

    pub(crate) fn served_by(&self, address: &str) {
        self.dispatcher.update(|scheduler, now| scheduler.served_by(now, self.id, address));
    }

    pub(crate) fn first_token(&self) {
        self.dispatcher.update(|scheduler, now| scheduler.first_token(now, self.id));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.dispatcher.change(|state, now| {
            state.waiters.remove(&self.id);
            state.scheduler.finish(now, self.id, self.ending);
        });
    }
}
