//! Starts a fleet, and keeps its members: those given by hand, and those of a pool.

mod feeds;
mod figures;
mod handover;
mod health;
mod pool;
mod reports;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use http::HeaderMap;
use kvloom_api::kv_routes::DRAINING_HEADER;
use kvloom_config::{Events, Extractor, Renderer};
use kvloom_net::{BaseUrl, Upstream};
use kvloom_route::{CacheSize, Labels, Pod, Role, Seconds};

use crate::discovery::Endpoint;
use crate::driver::State;
use crate::events::{EventSources, Subscription};
use crate::{Fleet, FleetConfig, Member, WorkerSpec};

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
#[error("{0}: {1}")]
pub struct StartError(&'static str, Cause);

impl Fleet {
    /// Returns once each of `workers` has had a health check, so that the first request finds those that are up.
    pub async fn start(mut config: FleetConfig, workers: Vec<WorkerSpec>) -> Result<Arc<Self>, StartError> {
        if let (None, Some(events)) = (&config.events, &config.data.events) {
            let sources = open_events(events, config.data_parallel_size).await;
            config.events = Some(Arc::new(sources.map_err(|cause| StartError("KV events", cause))?));
        }
        let clients = config.data.feeds.iter().map(|feed| feeds::client(&feed.source)).collect::<Result<_, _>>();
        let clients = clients.map_err(|cause| StartError("cannot set up a data source", cause))?;
        let renderer = config.data.renderer.as_ref().and_then(reach_renderer);
        let fleet = Self::new(config, renderer, clients);
        let checks = workers.into_iter().filter_map(|worker| {
            fleet.add(worker).inspect_err(|known| tracing::warn!("{} is listed twice", known.name())).ok()
        });
        join_all(checks).await;
        fleet.follow_pool();
        fleet.start_sharing().await;
        fleet.keep_deletion_costs();
        Ok(fleet)
    }

    /// Adds a worker. The future makes its first health check, and must be run. If a worker of that name is known, even
    /// a draining one, this fails with that one's first member.
    pub fn add(self: &Arc<Self>, worker: WorkerSpec) -> Result<impl Future<Output = ()> + use<>, Arc<Member>> {
        Ok(self.watch(self.enlist(worker.upstream, &worker.role.labels(), worker.cache, None)?))
    }

    /// Drains every rank of the worker of that name, or calls that off. Returns whether there is such a worker.
    pub fn set_draining(&self, worker: &str, draining: bool) -> bool {
        self.change(|State { scheduler, members, .. }, now| {
            let ranks = members.values().filter(|member| member.upstream.worker() == worker);
            let dismiss = |rank: &Arc<Member>| {
                rank.is_dismissed.store(draining, Relaxed);
                scheduler.set_draining(now, rank.id, rank.is_draining());
            };
            ranks.map(dismiss).count() > 0
        })
    }

    /// A worker that says that it is stopping is drained, but stays a member, since it may start again.
    /// `headers` are those of its latest page. Returns whether it has just begun to stop.
    fn note_stopping(&self, ranks: &[Arc<Member>], headers: &HeaderMap) -> bool {
        let stopping = headers.contains_key(DRAINING_HEADER);
        let changed = ranks.iter().filter(|rank| rank.is_stopping.swap(stopping, Relaxed) != stopping);
        let apply =
            |rank: &Arc<Member>| self.update(|scheduler, now| scheduler.set_draining(now, rank.id, rank.is_draining()));
        changed.map(apply).count() > 0 && stopping
    }

    /// Adds a member for each of a worker's ranks, with its subscription and its scrapers. `found` is the worker's
    /// place in the pool.
    fn enlist(
        self: &Arc<Self>,
        upstream: Upstream,
        labels: &Labels,
        cache: Option<CacheSize>,
        found: Option<&Endpoint>,
    ) -> Result<Vec<Arc<Member>>, Arc<Member>> {
        let (config, upstream) = (&self.config, upstream.with_timeouts(self.config.reply_timeouts));
        let upstreams = match config.data_parallel_size {
            0 | 1 => vec![upstream.clone()],
            size => (0..size).map(|rank| upstream.for_rank(rank)).collect(),
        };
        let by_hand = || upstream.url().map_or_else(|| upstream.name().to_owned(), |url| url.address().to_string());
        let address = found.map_or_else(by_hand, |found| found.address.to_string());
        // The engines of `serve` share one model, and their metrics are not read.
        let is_own_engine = upstream.url().is_none() && cache.is_some();
        let ranks = self.change(|State { scheduler, members, .. }, now| {
            // Without health checks nothing drains, so a worker that is replaced at its address leaves right after.
            let mut known = members.values().take_while(|_| config.checks_health);
            if let Some(known) = known.find(|member| member.upstream.worker() == upstream.worker()) {
                return Err(known.clone());
            }
            let add = |upstream: Upstream| {
                let name = found.filter(|_| upstream.rank().is_none()).map_or(upstream.name(), |found| &found.name);
                let id = scheduler.add(Pod::new(name.to_owned(), address.clone(), labels.clone()));
                cache.or(config.data.cache.size).inspect(|&size| scheduler.set_cache_size(id, size));
                upstream.rank().inspect(|&rank| scheduler.set_rank(id, rank));
                if upstream.url().is_none() {
                    scheduler.set_interleaving(id);
                }
                if is_own_engine {
                    scheduler.set_kv_format(id, Some("in-process"));
                }
                scheduler.set_up(now, id, !config.checks_health);
                let member = Arc::new(Member {
                    id,
                    role: Role::of(labels),
                    address: address.clone(),
                    header: upstream.worker().try_into().expect("a worker's name is fit for a header"),
                    upstream: Arc::new(upstream),
                    models: Default::default(),
                    stages: Role::ALL.map(|role| role.is_taken_by(labels)),
                    has_fixed_cache: cache.is_some() || config.data.cache.is_fixed,
                    serves_pulls: is_own_engine.into(),
                    is_dismissed: false.into(),
                    is_stopping: false.into(),
                    handing_over: Default::default(),
                    counters: Default::default(),
                    events: Default::default(),
                });
                self.stages
                    .iter()
                    .zip(member.stages)
                    .for_each(|(count, takes)| _ = count.fetch_add(takes.into(), Relaxed));
                self.has_had_prefill.fetch_or(member.stages[Role::Prefill as usize], Relaxed);
                members.insert(id, member.clone());
                member
            };
            Ok(Vec::from_iter(upstreams.into_iter().map(add)))
        })?;
        ranks.iter().for_each(|member| self.subscribe(member, found.map_or(0, |found| found.rank * ranks.len())));
        let mut scrapers = self.start_feeds(&ranks, labels, found);
        let has_feed = config.data.feeds.iter().any(|feed| matches!(feed.extractor, Extractor::Models));
        if config.events.is_some() && !config.checks_health && !has_feed {
            scrapers.spawn(Self::follow_models(Arc::downgrade(self), ranks.clone()));
        }
        self.lock().scrapers.insert(ranks[0].id, scrapers);
        Ok(ranks)
    }

    fn remove(&self, state: &mut State, now: Seconds, ranks: &[Arc<Member>]) {
        for member in ranks.iter().filter_map(|rank| state.members.remove(&rank.id)) {
            state.scheduler.remove(now, member.id);
            state.scrapers.remove(&member.id);
            self.stages.iter().zip(member.stages).for_each(|(count, takes)| _ = count.fetch_sub(takes.into(), Relaxed));
        }
    }

    /// Follows a member's KV events, if it publishes any, for as long as it is a member.
    fn subscribe(self: &Arc<Self>, member: &Member, earlier_ranks: usize) {
        let (sources, rank) =
            (self.config.events.as_ref().zip(member.upstream.url()), member.upstream.rank().unwrap_or(0));
        let Some((live, replay)) = sources.and_then(|(sources, url)| sources.of(url, earlier_ranks, rank)) else {
            return;
        };
        let (fleet, id) = (Arc::downgrade(self), member.id);
        _ = member.events.set(Subscription::start(live, replay, move |events| {
            let Some(fleet) = fleet.upgrade() else { return };
            fleet.metrics.count_blocks(events);
            fleet.update(|scheduler, _| scheduler.apply_events(id, events));
        }));
    }
}

async fn open_events(events: &Events, ranks: usize) -> Result<EventSources, Cause> {
    Ok(match events {
        Events::Dial { port, replay_port } => {
            let replay = replay_port.iter().map(|port| port.to_string().parse()).collect::<Result<_, _>>()?;
            EventSources::open(vec![port.to_string().parse()?], replay, None, ranks).await?
        }
        Events::Listen(address) => EventSources::open(Vec::new(), Vec::new(), Some(&address.parse()?), ranks).await?,
    })
}

fn reach_renderer(Renderer { url, .. }: &Renderer) -> Option<Upstream> {
    let reached = url.parse::<BaseUrl>().map_err(Cause::from).and_then(|url| Ok(Upstream::network(&[url])?));
    reached.inspect_err(|error| tracing::warn!("doing without the token-producer at {url:?}: {error}")).ok()?.pop()
}
