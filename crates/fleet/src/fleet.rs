//! The workers, and the lock and the clock around the router that chooses among them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::Duration;

use http::HeaderValue;
use kvloom_net::Upstream;
use kvloom_route::{
    CacheSize, Demand, EndpointId, Placement, Refusal, RequestId, Role, Router, RouterConfig, Seconds, Status,
};
use serde_json::Value;
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;

use crate::events::Subscription;
use crate::journal::Journal;
use crate::metrics::{Counters, Metrics};
use crate::ticket::{Claim, Ticket};

#[derive(Debug)]
pub struct WorkerSpec {
    pub upstream: Upstream,
    pub role: Role,
    /// If it is not given, the worker's metrics are asked.
    pub cache: Option<CacheSize>,
}

#[derive(Debug)]
pub struct Member {
    pub id: EndpointId,
    pub role: Role,
    pub upstream: Arc<Upstream>,
    /// Its worker's name, ready for a response.
    pub header: HeaderValue,
    /// Whether its metrics are read.
    pub scraped: bool,
    /// The entries of its `/v1/models`.
    pub models: watch::Sender<Vec<Value>>,
    pub counters: Counters,
    /// Set if it publishes KV events.
    pub events: OnceLock<Subscription>,
}

impl Member {
    pub fn name(&self) -> &str {
        self.upstream.name()
    }

    /// Whether its `/v1/models` has the name. `None` if it has listed no models.
    pub fn lists(&self, model: &str) -> Option<bool> {
        let models = self.models.borrow();
        (!models.is_empty()).then(|| models.iter().any(|entry| entry["id"] == model))
    }
}

type Answer = Result<(Placement, Arc<Member>), Refusal>;

/// Invariant: `members` has the router's endpoints.
#[derive(Debug)]
struct State {
    router: Router,
    members: BTreeMap<EndpointId, Arc<Member>>,
    waiters: BTreeMap<RequestId, oneshot::Sender<Answer>>,
}

#[derive(Debug)]
pub struct Fleet {
    epoch: Instant,
    state: Mutex<State>,
    /// When the router next wants to be polled.
    alarm: watch::Sender<Option<Seconds>>,
    pub metrics: Metrics,
    pub journal: Journal,
}

impl Fleet {
    pub fn start(config: RouterConfig) -> Arc<Self> {
        let state = State { router: Router::new(config), members: BTreeMap::new(), waiters: BTreeMap::new() };
        let (alarm, alarms) = watch::channel(None);
        let epoch = Instant::now();
        let (metrics, journal) = Default::default();
        let fleet = Arc::new(Self { epoch, state: Mutex::new(state), alarm, metrics, journal });
        tokio::spawn(keep_time(Arc::downgrade(&fleet), epoch, alarms, |fleet: &Self| fleet.update(|_, _| ())));
        fleet
    }

    /// Waits until a worker in `role`, and none of `avoid`, should be sent the request.
    pub async fn place(
        self: &Arc<Self>,
        demand: &Arc<Demand>,
        role: Role,
        avoid: &[EndpointId],
    ) -> Result<Ticket, Refusal> {
        let (waiter, answer) = oneshot::channel();
        let claim = self.change(|state, now| {
            let id = state.router.submit(now, demand.clone(), role, avoid);
            state.waiters.insert(id, waiter);
            Claim::new(self.clone(), id, now)
        });
        let (placement, member) = answer.await.unwrap_or(Err(Refusal::NoEndpoint))?;
        Ok(Ticket::new(claim, placement, member))
    }

    /// Tells the router something, and acts on what it then decides.
    pub fn update<T>(&self, update: impl FnOnce(&mut Router, Seconds) -> T) -> T {
        self.change(|state, now| update(&mut state.router, now))
    }

    pub fn read<T>(&self, read: impl FnOnce(&Router, Seconds) -> T) -> T {
        read(&self.lock().router, self.now())
    }

    /// As [`Self::update`], for a request that may have stopped waiting.
    pub fn withdraw<T>(&self, id: RequestId, update: impl FnOnce(&mut Router, Seconds) -> T) -> T {
        self.change(|state, now| {
            state.waiters.remove(&id);
            update(&mut state.router, now)
        })
    }

    /// The new member is down until it is checked. A worker of that name, even a draining one, is kept instead.
    pub fn add(&self, WorkerSpec { upstream, role, cache }: WorkerSpec) -> Result<Arc<Member>, Arc<Member>> {
        self.change(|state, _| {
            if let Some(known) = state.members.values().find(|member| member.name() == upstream.name()) {
                return Err(known.clone());
            }
            let id = state.router.add(role);
            cache.inspect(|&size| state.router.set_cache_size(id, size));
            upstream.rank().inspect(|&rank| state.router.set_rank(id, rank));
            let header = upstream.worker().try_into().expect("a worker's name is fit for a header");
            let (upstream, (models, counters, events)) = (Arc::new(upstream), Default::default());
            let member =
                Arc::new(Member { id, role, upstream, header, scraped: cache.is_none(), models, counters, events });
            state.members.insert(id, member.clone());
            Ok(member)
        })
    }

    /// Returns whether all of a worker's ranks were draining and idle, and so have left.
    pub fn remove_if_drained(&self, ranks: &[Arc<Member>]) -> bool {
        self.change(|State { router, members, .. }, now| {
            let is_drained = |status: Status| status.draining && status.load.requests == 0;
            let drained = ranks.iter().all(|rank| router.status(now, rank.id).is_some_and(is_drained));
            for rank in ranks.iter().filter(|_| drained) {
                router.remove(now, rank.id);
                members.remove(&rank.id);
            }
            drained
        })
    }

    /// In order of addition.
    pub fn members(&self) -> Vec<(Arc<Member>, Status)> {
        let (state, now) = (self.lock(), self.now());
        let with_status = |member: &Arc<Member>| Some((member.clone(), state.router.status(now, member.id)?));
        state.members.values().filter_map(with_status).collect()
    }

    pub fn has(&self, role: Role) -> bool {
        self.lock().members.values().any(|member| member.role == role)
    }

    /// The members that could answer a client now.
    pub fn serving(&self) -> impl Iterator<Item = Arc<Member>> + use<> {
        let serves =
            |(member, status): &(Arc<Member>, Status)| member.role == Role::Decode && status.up && !status.draining;
        self.members().into_iter().filter(serves).map(|(member, _)| member)
    }

    pub fn mark_down(&self, member: &Member, cause: &dyn Display) {
        if self.update(|router, now| router.set_up(now, member.id, false)) {
            tracing::warn!("{} is down: {cause}", member.name());
            member.events.get().inspect(|events| events.restart());
        }
    }

    pub fn now(&self) -> Seconds {
        self.epoch.elapsed().as_secs_f64()
    }

    fn change<T>(&self, change: impl FnOnce(&mut State, Seconds) -> T) -> T {
        let state = &mut *self.lock();
        let now = self.now();
        let outcome = change(state, now);
        while let Some((id, verdict)) = state.router.poll(now) {
            let answer = verdict.map(|placement| (placement, state.members[&placement.endpoint].clone()));
            // A waiter that is gone has a claim that is about to end the request.
            _ = state.waiters.remove(&id).map(|waiter| waiter.send(answer));
        }
        let wake = state.router.next_wake(now);
        self.alarm.send_if_modified(|alarm| std::mem::replace(alarm, wake) != wake);
        outcome
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        // The router's state is only advice, so whatever a panic left of it beats refusing every request.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Calls `wake` at each alarm. Ends with its owner.
pub async fn keep_time<T>(
    owner: Weak<T>,
    epoch: Instant,
    mut alarms: watch::Receiver<Option<Seconds>>,
    wake: impl Fn(&T),
) {
    loop {
        let delay = alarms.borrow_and_update().and_then(|time| Duration::try_from_secs_f64(time).ok());
        let changed = match delay.and_then(|delay| epoch.checked_add(delay)) {
            Some(deadline) => tokio::time::timeout_at(deadline, alarms.changed()).await,
            None => Ok(alarms.changed().await),
        };
        let Some(owner) = owner.upgrade() else { return };
        if changed.is_err() {
            wake(&owner);
        }
    }
}
