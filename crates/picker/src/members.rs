//! Keeps the scheduler's endpoints in step with the pool, each with its scrapers and its subscription.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use kvloom_config::{CacheGuess, DataLayer, Events};
use kvloom_fleet::discovery::{Endpoint, Pool, PoolWatch};
use kvloom_fleet::events::{EventSources, Subscription};
use kvloom_net::BaseUrl;
use kvloom_route::EndpointId;
use serde_json::Value;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::PickerError;
use crate::dispatcher::Dispatcher;
use crate::feeds::Feeds;

/// What an endpoint's scrapers share.
pub(crate) struct Member {
    pub id: EndpointId,
    pub endpoint: Endpoint,
    pub url: BaseUrl,
    /// The entries of its `/v1/models`, if they are fetched.
    pub models: watch::Sender<Arc<Vec<Value>>>,
    pub events: Option<Subscription>,
}

#[derive(Default)]
struct State {
    /// As far as it has been applied.
    pool: Option<Arc<Pool>>,
    /// By name. Dropping the tasks ends them.
    members: HashMap<String, (Arc<Member>, JoinSet<()>)>,
}

pub(crate) struct Members {
    dispatcher: Arc<Dispatcher>,
    feeds: Feeds,
    cache: CacheGuess,
    /// And whether ranks have ports of their own there.
    events: Option<(EventSources, bool)>,
    state: Mutex<State>,
}

impl Members {
    pub(crate) async fn start(
        data: &DataLayer,
        interval: Duration,
        dispatcher: Arc<Dispatcher>,
        mut pool: PoolWatch,
    ) -> Result<Arc<Self>, PickerError> {
        let events = match &data.events {
            Some(events) => Some(open(events).await.map_err(|error| PickerError(format!("KV events: {error}")))?),
            None => None,
        };
        let (feeds, state) = (Feeds::new(data, interval)?, Mutex::default());
        let members = Arc::new(Self { dispatcher, feeds, cache: data.cache, events, state });
        members.apply(pool.borrow_and_update().clone());
        let follower = Arc::downgrade(&members);
        tokio::spawn(async move {
            while pool.changed().await.is_ok()
                && let Some(members) = follower.upgrade()
            {
                let current = pool.borrow_and_update().clone();
                members.apply(current);
            }
        });
        Ok(members)
    }

    pub(crate) fn pool(&self) -> Option<Arc<Pool>> {
        self.lock().pool.clone()
    }

    /// By chance, among those that are `able`.
    pub(crate) fn any(&self, able: impl Fn(&Member) -> bool) -> Option<Arc<Member>> {
        let state = self.lock();
        let endpoints = &state.pool.as_ref()?.endpoints;
        let (before, after) = endpoints.split_at(fastrand::usize(..=endpoints.len()));
        let mut members = after.iter().chain(before).filter_map(|endpoint| state.members.get(&endpoint.name));
        members.find(|(member, _)| able(member)).map(|(member, _)| member.clone())
    }

    fn apply(&self, pool: Option<Arc<Pool>>) {
        let state = &mut *self.lock();
        let endpoints = || pool.iter().flat_map(|pool| &pool.endpoints);
        let wanted: HashMap<_, _> = endpoints().map(|endpoint| (&endpoint.name, endpoint)).collect();
        // All at once, so that no job that waits is refused between the old endpoints and the new.
        self.dispatcher.update(|scheduler, now| {
            let mut stays = |name: &String, (member, _): &mut (Arc<Member>, _)| {
                let same_place = wanted.get(name).filter(|endpoint| endpoint.address == member.endpoint.address);
                same_place.is_some_and(|endpoint| scheduler.relabel(member.id, &endpoint.labels))
            };
            let gone: Vec<_> = state.members.extract_if(|name, member| !stays(name, member)).collect();
            for endpoint in endpoints() {
                let is_new = !state.members.contains_key(&endpoint.name);
                let Some(url) = is_new.then(|| format!("http://{}", endpoint.address).parse().ok()).flatten() else {
                    continue;
                };
                let id =
                    scheduler.add(now, endpoint.name.clone(), endpoint.address.to_string(), endpoint.labels.clone());
                self.cache.size.inspect(|&size| scheduler.router().set_cache_size(id, size));
                let events = self.subscribe(id, &url, endpoint.rank);
                let member =
                    Arc::new(Member { id, endpoint: endpoint.clone(), url, models: Default::default(), events });
                let scrapers = self.feeds.start(&self.dispatcher, &member);
                state.members.insert(endpoint.name.clone(), (member, scrapers));
            }
            gone.into_iter().for_each(|(_, (member, _))| scheduler.remove(now, member.id));
        });
        state.pool = pool;
    }

    fn subscribe(&self, id: EndpointId, url: &BaseUrl, rank: usize) -> Option<Subscription> {
        let (sources, by_rank) = self.events.as_ref()?;
        let (live, replay) = sources.of(url, if *by_rank { rank } else { 0 })?;
        let dispatcher = self.dispatcher.clone();
        Some(Subscription::start(live, replay, move |events| {
            dispatcher.peek(|scheduler, _| scheduler.router().apply_events(id, events));
        }))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn open(events: &Events) -> Result<(EventSources, bool), Box<dyn std::error::Error + Send + Sync>> {
    Ok(match events {
        Events::Dial { port, replay_port } => {
            let replay = replay_port.iter().map(|port| port.to_string().parse()).collect::<Result<_, _>>()?;
            let live = vec![port.to_string().parse()?];
            (EventSources::open(live, replay, None, 1).await?, true)
        }
        Events::Listen(address) => {
            let address = address.parse()?;
            (EventSources::open(Vec::new(), Vec::new(), Some(&address), 1).await?, false)
        }
    })
}
