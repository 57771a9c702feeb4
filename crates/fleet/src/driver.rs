//! The lock and the clock around the scheduler.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use kvloom_net::Upstream;
use kvloom_route::{Decision, EndpointId, Rejection, RequestId, Role, Scheduler, Seconds, Status};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::discovery::Pool;
use crate::events::Tokenizer;
use crate::journal::Journal;
use crate::metrics::Metrics;
use crate::shared::Sharing;
use crate::{FleetConfig, Member};

/// The scheduler's decision, with the members that it names.
#[derive(Debug)]
pub(crate) struct Placed {
    pub decision: Decision,
    pub decode: Arc<Member>,
    /// All other members that the decision names.
    pub others: BTreeMap<EndpointId, Arc<Member>>,
    /// Set if flow control may yet evict the request.
    pub eviction: Option<oneshot::Receiver<Answer>>,
}

pub(crate) type Answer = Result<Placed, Rejection>;

/// Invariant: `members` has the scheduler's endpoints.
#[derive(Debug)]
pub(crate) struct State {
    pub scheduler: Scheduler,
    pub members: BTreeMap<EndpointId, Arc<Member>>,
    /// The tasks that fetch each worker's pages, under its first rank. Dropping them ends them.
    pub scrapers: BTreeMap<EndpointId, JoinSet<()>>,
    pub waiters: BTreeMap<RequestId, oneshot::Sender<Answer>>,
}

/// The workers and their scheduler.
#[derive(Debug)]
pub struct Fleet {
    pub config: FleetConfig,
    pub metrics: Metrics,
    pub(crate) journal: Journal,
    pub(crate) tokenizer: Tokenizer,
    /// The server that an llm-d config names for tokenizing.
    pub(crate) renderer: Option<Upstream>,
    /// A client for each of the config's feeds.
    pub(crate) feed_clients: Vec<reqwest::Client>,
    /// The pool, as far as the members follow it.
    pub(crate) pool: watch::Sender<Option<Arc<Pool>>>,
    /// How many members take each [`Role`].
    pub(crate) stages: [AtomicUsize; 3],
    /// Whether any member has been able to hand its cache over.
    pub(crate) has_handovers: AtomicBool,
    pub(crate) has_had_prefill: AtomicBool,
    pub(crate) sharing: Sharing,
    epoch: Instant,
    state: Mutex<State>,
    /// When the scheduler next wants to be polled.
    alarm: watch::Sender<Option<Seconds>>,
}

impl Fleet {
    pub(crate) fn new(
        config: FleetConfig,
        renderer: Option<Upstream>,
        feed_clients: Vec<reqwest::Client>,
    ) -> Arc<Self> {
        let scheduler = Scheduler::new(config.scheduler.clone(), config.seed.unwrap_or_else(|| fastrand::u64(..)));
        let (members, scrapers, waiters, metrics, journal, tokenizer, pool, stages) = Default::default();
        let (state, epoch) = (Mutex::new(State { scheduler, members, scrapers, waiters }), Instant::now());
        let (alarm, alarms) = watch::channel(None);
        let fleet = Arc::new(Self {
            config,
            metrics,
            journal,
            tokenizer,
            renderer,
            feed_clients,
            pool,
            stages,
            has_handovers: AtomicBool::new(false),
            has_had_prefill: AtomicBool::new(false),
            sharing: Sharing::default(),
            epoch,
            state,
            alarm,
        });
        tokio::spawn(keep_time(Arc::downgrade(&fleet), epoch, alarms));
        fleet
    }

    /// Tells the scheduler something, and acts on what it then decides.
    pub fn update<T>(&self, update: impl FnOnce(&mut Scheduler, Seconds) -> T) -> T {
        self.change(|state, now| update(&mut state.scheduler, now))
    }

    /// For a reading, or for a change that releases no request by itself, such as a worker's new metrics.
    pub fn peek<T>(&self, peek: impl FnOnce(&mut Scheduler, Seconds) -> T) -> T {
        peek(&mut self.lock().scheduler, self.now())
    }

    /// All members, in the order in which they were added.
    pub fn members(&self) -> Vec<(Arc<Member>, Status)> {
        let (state, now) = (self.lock(), self.now());
        let with_status = |member: &Arc<Member>| Some((member.clone(), state.scheduler.status(now, member.id)?));
        state.members.values().filter_map(with_status).collect()
    }

    /// The members that could answer a client now.
    pub fn serving(&self) -> impl Iterator<Item = Arc<Member>> + use<> {
        let serves = |(member, status): &(Arc<Member>, Status)| {
            member.role == Some(Role::Decode) && status.up && !status.draining
        };
        self.members().into_iter().filter(serves).map(|(member, _)| member)
    }

    /// Whether any member takes this stage of a request.
    pub fn has(&self, role: Role) -> bool {
        self.stages[role as usize].load(Relaxed) > 0
    }

    /// Whether it has ever had a prefill worker.
    pub fn has_had_prefill(&self) -> bool {
        self.has_had_prefill.load(Relaxed)
    }

    /// `None` while the pool is unknown or does not exist, and if none is followed.
    pub fn pool(&self) -> Option<Arc<Pool>> {
        self.pool.borrow().clone()
    }

    pub(crate) fn mark_down(&self, member: &Member, cause: &dyn Display) {
        if self.update(|scheduler, now| scheduler.set_up(now, member.id, false)) {
            tracing::warn!("{} is down: {cause}", member.name());
            member.events.get().inspect(|events| events.restart());
        }
    }

    pub(crate) fn now(&self) -> Seconds {
        self.epoch.elapsed().as_secs_f64()
    }

    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut State, Seconds) -> T) -> T {
        let state = &mut *self.lock();
        let now = self.now();
        let result = change(state, now);
        while let Some((id, outcome)) = state.scheduler.poll(now) {
            // A waiter that is gone is about to finish its request.
            let Some(waiter) = state.waiters.remove(&id) else { continue };
            _ = waiter
                .send(outcome.and_then(|decision| self.resolve(state, id, decision).ok_or(Rejection::NoEndpoint)));
        }
        if state.scheduler.has_updates() {
            self.sharing.news.notify_one();
        }
        let wake = state.scheduler.next_wake(now);
        self.alarm.send_if_modified(|alarm| std::mem::replace(alarm, wake) != wake);
        result
    }

    /// `None` if a member has left since the decision was made.
    fn resolve(&self, state: &mut State, id: RequestId, decision: Decision) -> Option<Placed> {
        let legs = decision.prefill.iter().chain(&decision.encode).map(|leg| &leg.endpoint);
        let named =
            legs.chain(&decision.source).chain(&decision.fallbacks).chain(decision.scores.iter().map(|(id, _)| id));
        let others = named.map(|id| Some((*id, state.members.get(id)?.clone()))).collect::<Option<_>>()?;
        let decode = state.members.get(&decision.decode.endpoint)?.clone();
        let evicts = self.config.scheduler.flow_control.as_ref().is_some_and(|config| config.evicts);
        Some(Placed { decision, decode, others, eviction: evicts.then(|| state.wait_for(id)) })
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

impl State {
    /// The next thing that the scheduler says about a request.
    pub(crate) fn wait_for(&mut self, id: RequestId) -> oneshot::Receiver<Answer> {
        let (waiter, answer) = oneshot::channel();
        self.waiters.insert(id, waiter);
        answer
    }
}

/// Polls the scheduler at each alarm. Ends with the fleet.
async fn keep_time(fleet: Weak<Fleet>, epoch: Instant, mut alarms: watch::Receiver<Option<Seconds>>) {
    loop {
        let delay = alarms.borrow_and_update().and_then(|time| Duration::try_from_secs_f64(time).ok());
        let changed = match delay.and_then(|delay| epoch.checked_add(delay)) {
            Some(deadline) => tokio::time::timeout_at(deadline, alarms.changed()).await,
            None => Ok(alarms.changed().await),
        };
        let Some(fleet) = fleet.upgrade() else { return };
        if changed.is_err() {
            let started = fleet.now();
            fleet.update(|_, _| ());
            fleet.metrics.cycle_time.observe(fleet.now() - started);
        }
    }
}
