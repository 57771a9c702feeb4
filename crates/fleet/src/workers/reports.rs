//! What a worker's pages say of its models and its cache, whether a health check or a feed has fetched them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use http::request::Builder;
use http::response::Parts;
use http::{Request, StatusCode};
use kvloom_api::scrape::{CacheShape, Scrape};
use kvloom_net::upstream::SendError;
use kvloom_route::{CacheSize, Pulls, TierSize, TransferTotals, Transferred};
use serde_json::Value;

use crate::{Fleet, Member};

/// A longer page is not read.
pub(super) const MAX_PAGE_BYTES: usize = 8 << 20;

type Page = (Parts, Option<Bytes>);

/// The entries of a `/v1/models` page, if it can be read.
pub(super) fn model_entries(page: &[u8]) -> Option<Arc<Vec<Value>>> {
    let mut page: serde_json::Map<_, _> = serde_json::from_slice(page).ok()?;
    let Value::Array(mut entries) = page.remove("data")? else { return None };
    entries.retain(|entry| entry["id"].is_string());
    Some(Arc::new(entries))
}

impl Fleet {
    /// The head of a worker's page, and its body if that could be read.
    pub(super) async fn get(&self, member: &Member, path: &str, patience: Duration) -> Result<Page, SendError> {
        self.exchange(member, Request::get(path), Bytes::new(), patience).await
    }

    pub(super) async fn exchange(
        &self,
        member: &Member,
        request: Builder,
        body: Bytes,
        patience: Duration,
    ) -> Result<Page, SendError> {
        let mut request = request.body(body).map_err(|error| SendError::Failed(error.to_string()))?;
        self.config.authorize(request.headers_mut());
        let uri = request.uri().clone();
        let exchange = async {
            let (head, body) = member.upstream.send(request).await?.into_parts();
            Ok((head, axum::body::to_bytes(body, MAX_PAGE_BYTES).await.ok()))
        };
        let timed_out = |_| SendError::Failed(format!("{uri} did not answer in time"));
        tokio::time::timeout(patience, exchange).await.map_err(timed_out)?
    }

    /// The entries of a worker's `/v1/models`, if it answers with a page that can be read.
    pub(super) async fn fetch_models(&self, member: &Member) -> Option<Arc<Vec<Value>>> {
        let (head, page) = self.get(member, "/v1/models", self.config.health_timeout).await.ok()?;
        model_entries(&page.filter(|_| head.status == StatusCode::OK)?)
    }

    /// Keeps a worker's models known for the sake of tokenizing, which depends on its engine and its adapters. The
    /// scheduler is not told, so no request is kept from a worker that would load its adapter on demand.
    pub(super) async fn follow_models(fleet: Weak<Self>, ranks: Vec<Arc<Member>>) {
        while let Some(fleet) = fleet.upgrade() {
            if let Some(entries) = fleet.fetch_models(&ranks[0]).await {
                ranks.iter().for_each(|rank| _ = rank.models.send_replace(entries.clone()));
            }
            let interval = fleet.config.health_interval;
            drop(fleet);
            tokio::time::sleep(interval).await;
        }
    }

    /// Takes in the entries of a worker's `/v1/models`.
    pub(super) fn note_models(&self, ranks: &[Arc<Member>], entries: Arc<Vec<Value>>) {
        for rank in ranks {
            rank.models.send_replace(entries.clone());
            self.update(|scheduler, now| scheduler.set_models(now, rank.id, rank.model_ids()));
        }
    }

    /// Takes in a worker's metrics: whether it has restarted since `last`, the size of its cache, and what it fetches.
    /// `per_rank` is that size as the series that a config names give it.
    pub(super) fn note_metrics(
        self: &Arc<Self>,
        ranks: &[Arc<Member>],
        page: &str,
        last: &mut Scrape,
        per_rank: Option<CacheSize>,
    ) {
        let (scrape, name, count) = (Scrape::read(page), ranks[0].upstream.worker(), ranks.len());
        let has_restarted = scrape.restarted_since(last);
        if has_restarted {
            tracing::info!("{name} has restarted");
        }
        let tells_ranks_apart = self.config.checks_health && (count > 1 || self.config.events.is_some());
        if tells_ranks_apart && ![0, count, last.ranks].contains(&scrape.ranks) {
            tracing::warn!("{name} has {} ranks, but --data-parallel-size is {count}", scrape.ranks);
        }
        let scraped = scrape.cache.map(|CacheShape { tokens, block_tokens, checkpoint_interval }| CacheSize {
            tokens: tokens / count as u64,
            block_tokens,
            checkpoint_interval,
        });
        let checkpoint_interval = scraped.and_then(|size| size.checkpoint_interval);
        let size = per_rank.map(|size| CacheSize { checkpoint_interval, ..size }).or(scraped);
        let tier = scrape.disk_tokens.map(|tokens| TierSize { tokens: tokens / count as u64, persists: true });
        let [pulled, loaded] = [scrape.pulled, scrape.loaded]
            .map(|sums| sums.map(|(tokens, seconds)| Transferred { tokens, seconds }).unwrap_or_default());
        let totals = scrape.pulled.or(scrape.loaded).map(|_| TransferTotals { pulled, loaded });
        for rank in ranks {
            rank.serves_pulls.store(scrape.kv_format.is_some(), Relaxed);
            self.update(|scheduler, _| {
                scheduler.set_kv_format(rank.id, scrape.kv_format.as_deref());
                scheduler.set_tier(rank.id, tier);
                totals.inspect(|&totals| scheduler.report_transfers(rank.id, totals));
                if has_restarted {
                    scheduler.clear_cache(rank.id);
                    rank.events.get().inspect(|events| events.restart());
                }
                if scrape.is_kvloom {
                    scheduler.set_interleaving(rank.id);
                }
                size.filter(|_| !rank.has_fixed_cache).inspect(|&size| scheduler.set_cache_size(rank.id, size));
            });
            if rank.hands_over() && (has_restarted || last.kv_format.is_none()) {
                self.has_handovers.store(self.config.scheduler.pulls != Pulls::Off, Relaxed);
                tokio::spawn(self.clone().warm(rank.clone()));
            }
        }
        *last = scrape;
    }
}
