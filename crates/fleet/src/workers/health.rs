//! Checks that a worker is up, ends its requests when it is frozen, and lets it leave once it has drained.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::StatusCode;
use http::response::Parts;
use kvloom_api::scrape::Scrape;
use kvloom_net::lifeline::Cut;
use kvloom_net::upstream::SendError;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::{Fleet, Member, models};

/// A worker keeps its place and its index entries through fewer bad answers in a row than this.
const STRIKES: u32 = 3;

struct Watcher {
    /// A member for each of the worker's ranks. They share an address, so asking the first is enough.
    ranks: Vec<Arc<Member>>,
    strikes: u32,
    has_been_up: bool,
    /// When the first of a run of failed checks began.
    failing_since: Option<Instant>,
    /// When the first of a run of checks that timed out began.
    silent_since: Option<Instant>,
    last_scrape: Scrape,
    /// Set from the moment that the worker is seen to drain. Dropping it ends the handover.
    handover: Option<JoinSet<()>>,
}

impl Fleet {
    /// Resolves after one check of the worker. Checks go on until the worker has drained or the fleet is gone.
    pub(super) fn watch(self: &Arc<Self>, ranks: Vec<Arc<Member>>) -> impl Future<Output = ()> + use<> {
        let fleet = self.clone();
        let mut watcher = Watcher {
            ranks,
            strikes: 0,
            has_been_up: false,
            failing_since: None,
            silent_since: None,
            last_scrape: Scrape::default(),
            handover: None,
        };
        async move {
            if let Err(cause) = watcher.check(&fleet).await {
                tracing::warn!("{} is not up yet: {cause}", watcher.name());
            }
            tokio::spawn(watcher.run(Arc::downgrade(&fleet), fleet.config.health_interval));
        }
    }
}

impl Watcher {
    async fn run(mut self, fleet: Weak<Fleet>, interval: Duration) {
        loop {
            tokio::time::sleep(interval).await;
            let Some(fleet) = fleet.upgrade() else { return };
            if self.follow_drain(&fleet) && self.leave_if_drained(&fleet) {
                return tracing::info!("{} has drained", self.name());
            }
            let began = Instant::now();
            let checked = self.check(&fleet).await;
            let is_silent = checked.is_err() && began.elapsed() >= fleet.config.health_timeout;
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
            self.end_stranded_requests(fleet.config.worker_timeout, failed, is_silent);
            self.follow_drain(&fleet);
        }
    }

    /// `failed` is when the last check began, if it failed. A worker that refuses connections or answers 503 may be
    /// finishing its requests before it stops, so only its stalled streams are ended. A silent one loses all.
    fn end_stranded_requests(&mut self, longest: Option<Duration>, failed: Option<Instant>, is_silent: bool) {
        self.failing_since = failed.and(self.failing_since.or(failed));
        self.silent_since = self.silent_since.or(failed).filter(|_| is_silent);
        let Some(longest) = longest else { return };
        let is_overdue = |since: Option<Instant>| since.is_some_and(|since| since.elapsed() >= longest);
        if is_overdue(self.failing_since) {
            self.ranks[0].upstream.lifeline.cut(Cut { silent_for: longest, unanswered: is_overdue(self.silent_since) });
        }
    }

    /// Returns whether the worker had been down. Any answer but a server error will do: not every OpenAI-compatible
    /// server has `/health`, or leaves it open.
    async fn check(&mut self, fleet: &Arc<Fleet>) -> Result<bool, SendError> {
        let get = |path| fleet.get(&self.ranks[0], path, fleet.config.health_timeout);
        let (path, Parts { status, mut headers, .. }) = self.probe(fleet).await?;
        if status.is_server_error() {
            return Err(SendError::Failed(format!("{path} answered {status}")));
        }
        (self.strikes, self.has_been_up) = (0, true);
        if let Some(entries) = fleet.fetch_models(&self.ranks[0]).await {
            fleet.note_models(&self.ranks, entries);
        }
        // The engines in this process share one page, and never restart.
        let is_remote = self.ranks[0].upstream.url().is_some();
        if (is_remote || !self.ranks[0].has_fixed_cache)
            && let Ok((Parts { status: StatusCode::OK, headers: own, .. }, Some(page))) = get("/metrics").await
        {
            // A sidecar answers `/health` itself, and leaves this page to its engine.
            headers = own;
            fleet.note_metrics(&self.ranks, &String::from_utf8_lossy(&page), &mut self.last_scrape, None);
        }
        fleet.note_stopping(&self.ranks, &headers);
        let news = self.ranks.iter().filter(|rank| fleet.update(|scheduler, now| scheduler.set_up(now, rank.id, true)));
        Ok(news.count() > 0)
    }

    /// Asks whether the worker is up. Returns the path that was asked, and the head of its answer.
    ///
    /// SGLang's `/health` generates a token and takes a second, so SGLang is asked `/ready`, if its version has that.
    async fn probe(&self, fleet: &Fleet) -> Result<(&'static str, Parts), SendError> {
        let first = &self.ranks[0];
        let ask = async |path| Ok((path, fleet.get(first, path, fleet.config.health_timeout).await?.0));
        let entries = match self.has_been_up {
            true => first.models.borrow().clone(),
            false => fleet.fetch_models(first).await.unwrap_or_default(),
        };
        if models::is_sglang(&entries) {
            let (path, head) = ask("/ready").await?;
            if !head.status.is_client_error() {
                return Ok((path, head));
            }
        }
        ask("/health").await
    }

    /// Starts the handover of a worker that has begun to drain, or ends that of one that no longer does. Returns whether
    /// it drains and has nothing left to hand over.
    fn follow_drain(&mut self, fleet: &Arc<Fleet>) -> bool {
        let first = &self.ranks[0];
        if !first.is_draining() || !first.hands_over() {
            self.handover = None;
            return first.is_draining();
        }
        let start = || JoinSet::from_iter([fleet.hand_over(&self.ranks, first.is_stopping.load(Relaxed))]);
        let handover = self.handover.get_or_insert_with(start);
        handover.try_join_next();
        handover.is_empty()
    }

    /// Returns whether all the worker's ranks were dismissed and idle, and so have left.
    fn leave_if_drained(&self, fleet: &Fleet) -> bool {
        fleet.change(|state, now| {
            let is_idle = |rank: &Member| state.scheduler.status(now, rank.id).is_some_and(|it| it.load.requests == 0);
            let all_drained = self.ranks.iter().all(|rank| rank.is_dismissed.load(Relaxed) && is_idle(rank));
            all_drained.then(|| fleet.remove(state, now, &self.ranks)).is_some()
        })
    }

    fn name(&self) -> &str {
        self.ranks[0].upstream.worker()
    }
}
