//! Keeps the router's picture of a worker fresh: whether it is up, what it serves, and what its cache is like.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use http::{Request, StatusCode, Uri};
use kvloom_api::scrape::Scrape;
use kvloom_fleet::fleet::{Fleet, Member};
use kvloom_fleet::scrape::{cache_size, model_entries, model_ids};
use kvloom_net::lifeline::Cut;
use kvloom_net::upstream::SendError;
use kvloom_route::CacheSize;
use tokio::time::Instant;

use super::auth::authorize_for_worker;
use crate::{Gateway, GatewayConfig};

/// A worker keeps its place and its index entries through fewer bad answers in a row than this.
const STRIKES: u32 = 3;
/// A longer page is not read.
const MAX_PAGE_BYTES: usize = 8 << 20;

struct Watcher {
    config: Arc<GatewayConfig>,
    /// A member for each of the worker's ranks. They share an address, so asking the first is enough.
    ranks: Vec<Arc<Member>>,
    strikes: u32,
    /// When the first of a run of failed checks began.
    failing_since: Option<Instant>,
    /// When the first of a run of checks that timed out began.
    silent_since: Option<Instant>,
    last_scrape: Scrape,
}

impl Gateway {
    /// Checks the worker once before it resolves, then keeps checking until the worker has drained or the fleet is gone.
    pub(super) fn watch(&self, ranks: Vec<Arc<Member>>) -> impl Future<Output = ()> + use<> {
        let (config, fleet) = (self.config.clone(), self.fleet.clone());
        let mut watcher = Watcher {
            config,
            ranks,
            strikes: 0,
            failing_since: None,
            silent_since: None,
            last_scrape: Scrape::default(),
        };
        async move {
            if let Err(cause) = watcher.check(&fleet).await {
                tracing::warn!("{} is not up yet: {cause}", watcher.name());
            }
            tokio::spawn(watcher.run(Arc::downgrade(&fleet)));
        }
    }
}

impl Watcher {
    async fn run(mut self, fleet: Weak<Fleet>) {
        loop {
            tokio::time::sleep(self.config.health_interval).await;
            let Some(fleet) = fleet.upgrade() else { return };
            if fleet.remove_if_drained(&self.ranks) {
                return tracing::info!("{} has drained", self.name());
            }
            let began = Instant::now();
            let checked = self.check(&fleet).await;
            let is_silent = checked.is_err() && began.elapsed() >= self.config.health_timeout;
            let (failed, is_silent) = match checked {
                // The router's own shortage tells nothing of the worker.
                Err(SendError::Exhausted(_)) => continue,
                Ok(was_down) => {
                    if was_down {
                        tracing::info!("{} is up", self.name());
                    }
                    (None, false)
                }
                // A worker that is delivering tokens is alive, however slow its `/health`.
                Err(_) if is_silent && self.ranks[0].upstream.lifeline.has_delivered_since(began) => (None, false),
                Err(SendError::Failed(_)) if self.strikes + 1 < STRIKES && !is_silent => {
                    self.strikes += 1;
                    (Some(began), false)
                }
                Err(cause) => {
                    self.ranks.iter().for_each(|rank| fleet.mark_down(rank, &cause));
                    (Some(began), is_silent)
                }
            };
            self.end_stranded_requests(failed, is_silent);
        }
    }

    /// `failed` is when the last check began, if it failed. A worker that refuses connections or answers 503 may be
    /// finishing its requests before it stops, so only its stalled streams are ended. A silent one loses all.
    fn end_stranded_requests(&mut self, failed: Option<Instant>, is_silent: bool) {
        self.failing_since = failed.and(self.failing_since.or(failed));
        self.silent_since = self.silent_since.or(failed).filter(|_| is_silent);
        let Some(longest) = self.config.worker_timeout else { return };
        let is_overdue = |since: Option<Instant>| since.is_some_and(|since| since.elapsed() >= longest);
        if is_overdue(self.failing_since) {
            self.ranks[0].upstream.lifeline.cut(Cut { silent_for: longest, unanswered: is_overdue(self.silent_since) });
        }
    }

    /// Returns whether the worker had been down. Any answer but a server error will do: not every OpenAI-compatible
    /// server has `/health`, or leaves it open.
    async fn check(&mut self, fleet: &Fleet) -> Result<bool, SendError> {
        let (status, _) = self.get("/health").await?;
        if status.is_server_error() {
            return Err(SendError::Failed(format!("/health answered {status}")));
        }
        self.strikes = 0;
        self.read_models(fleet).await;
        if self.ranks[0].scraped {
            self.read_metrics(fleet).await;
        }
        let news = self.ranks.iter().filter(|rank| fleet.update(|router, now| router.set_up(now, rank.id, true)));
        Ok(news.count() > 0)
    }

    /// A page that cannot be had or read leaves what was known.
    async fn read_models(&self, fleet: &Fleet) {
        if let Ok((StatusCode::OK, Some(page))) = self.get("/v1/models").await
            && let Some(entries) = model_entries(&page)
        {
            let ids = model_ids(&entries);
            for rank in &self.ranks {
                rank.models.send_replace(entries.clone());
                fleet.update(|router, now| router.set_models(now, rank.id, ids.clone()));
            }
        }
    }

    async fn read_metrics(&mut self, fleet: &Fleet) {
        let Ok((StatusCode::OK, Some(page))) = self.get("/metrics").await else { return };
        let scrape = Scrape::read(&String::from_utf8_lossy(&page));
        if scrape.restarted_since(&self.last_scrape) {
            tracing::info!("{} has restarted", self.name());
            for rank in &self.ranks {
                fleet.update(|router, _| router.clear_cache(rank.id));
                rank.events.get().inspect(|events| events.restart());
            }
        }
        let ranks = self.ranks.len();
        if ![0, ranks, self.last_scrape.ranks].contains(&scrape.ranks) && (ranks > 1 || self.config.events.is_some()) {
            tracing::warn!("{} has {} ranks, but --data-parallel-size is {ranks}", self.name(), scrape.ranks);
        }
        if let Some(whole) = cache_size(&scrape) {
            let size = CacheSize { tokens: whole.tokens / ranks as u64, ..whole };
            self.ranks.iter().for_each(|rank| fleet.update(|router, _| router.set_cache_size(rank.id, size)));
        }
        self.last_scrape = scrape;
    }

    fn name(&self) -> &str {
        self.ranks[0].upstream.worker()
    }

    async fn get(&self, path: &'static str) -> Result<(StatusCode, Option<Bytes>), SendError> {
        let mut request = Request::new(Bytes::new());
        *request.uri_mut() = Uri::from_static(path);
        authorize_for_worker(&self.config, request.headers_mut());
        let exchange = async {
            let (head, body) = self.ranks[0].upstream.send(request).await?.into_parts();
            Ok((head.status, axum::body::to_bytes(body, MAX_PAGE_BYTES).await.ok()))
        };
        let timed_out = |_| SendError::Failed(format!("{path} did not answer in time"));
        tokio::time::timeout(self.config.health_timeout, exchange).await.map_err(timed_out)?
    }
}
