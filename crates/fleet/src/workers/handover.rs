//! Passes the cache of a worker that leaves to those that stay, and warms a worker that arrives.
//!
//! The fleet only says who pulls what. The KV goes from engine to engine.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use http::Request;
use http::header::CONTENT_TYPE;
use kvloom_api::kv_routes::{DONE, OFFERS, PULLS};
use kvloom_net::upstream::SendError;
use kvloom_route::{EndpointId, Handover, Label, Prompt, Tokens};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use crate::{Fleet, Member};

/// The tokens that a worker is asked to offer at once. An offer must be pulled within a minute.
const BATCH_TOKENS: Tokens = 65_536;
const PULLS_AT_ONCE: usize = 4;
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// The pause before a worker that had nothing more is asked again. Requests that were placed to pull from it have
/// this long to do so.
const PAUSE: Duration = Duration::from_millis(250);
/// While pulls are slow, the source is called this often. An engine that is stopping exits after 3 s without a call.
const KEEP_ALIVE: Duration = Duration::from_secs(1);
/// How long a first heir is waited for. A deploy stops a worker as its replacement comes up, whose format is not yet known.
const HEIR_WAIT: Duration = Duration::from_millis(1250);
/// How long the requests that a worker has from elsewhere are waited for.
const MAX_WAIT: Duration = Duration::from_secs(600);

#[derive(Deserialize)]
struct Offers {
    offers: Vec<Offer>,
    /// The worker's requests, each of which will leave more to offer.
    running: u64,
}

#[derive(Deserialize)]
struct Offer {
    label: Option<String>,
    tokens: Tokens,
    grant: Value,
}

impl Fleet {
    /// The value of the header by which a worker will know what this prompt leaves in its cache. `None` in a fleet
    /// whose workers hand nothing over.
    pub fn label(&self, prompt: &Prompt) -> Option<String> {
        self.has_handovers.load(Relaxed).then(|| Some(Label::of(prompt)?.to_string()))?
    }

    /// With `awaits_all`, the handover lasts until the worker has no request at all, and otherwise until it has none of
    /// this fleet's. If one is under way, this only waits for it.
    pub(super) fn hand_over(
        self: &Arc<Self>,
        ranks: &[Arc<Member>],
        awaits_all: bool,
    ) -> impl Future<Output = ()> + use<> {
        let begin = |rank: &Arc<Member>| Some((rank.clone(), self.lock().scheduler.begin_handover(rank.id)?));
        let ranks = Vec::from_iter(ranks.iter().filter(|rank| rank.hands_over()).filter_map(begin));
        let fleet = self.clone();
        async move {
            let Some(first) = ranks.first().map(|(rank, _)| rank.clone()) else { return };
            let Ok(_running) = first.handing_over.try_lock() else { return drop(first.handing_over.lock().await) };
            join_all(ranks.into_iter().map(|(rank, handover)| fleet.empty(rank, handover, awaits_all))).await;
            _ = fleet.call::<IgnoredAny>(&first, DONE, json!({})).await;
        }
    }

    /// Has a worker that has just started pull the prefixes that many conversations share.
    pub(super) async fn warm(self: Arc<Self>, new: Arc<Member>) {
        for (donor, tokens) in self.peek(|scheduler, _| scheduler.donors(new.id)) {
            let Some(donor) = self.member(donor).filter(|donor| donor.hands_over()) else { continue };
            let Ok(Offers { offers, .. }) = self.offers(&donor, tokens, true).await else { continue };
            for offer in offers {
                if self.pull(&new, &donor, &Offer { label: None, ..offer }).await {
                    self.metrics.warmed_tokens.inc_by(offer.tokens);
                }
            }
        }
    }

    async fn empty(&self, source: Arc<Member>, mut handover: Handover, awaits_all: bool) {
        let (began, mut moved, mut was_idle) = (Instant::now(), 0, false);
        while began.elapsed() < HEIR_WAIT && !self.peek(|scheduler, _| scheduler.has_heirs(&handover)) {
            sleep(PAUSE).await;
        }
        loop {
            let Offers { offers, running } = match self.offers(&source, BATCH_TOKENS, false).await {
                Ok(offers) => offers,
                Err(cause) => {
                    return tracing::warn!("{} stopped after handing over {moved} tokens: {cause}", source.name());
                }
            };
            if offers.is_empty() {
                let own =
                    self.peek(|scheduler, now| scheduler.status(now, source.id)).map(|status| status.load.requests);
                let is_idle = own.unwrap_or(0) == 0 && (running == 0 || !awaits_all || began.elapsed() > MAX_WAIT);
                if std::mem::replace(&mut was_idle, is_idle) && is_idle {
                    break;
                }
                sleep(PAUSE).await;
                continue;
            }
            let (tokens, has_room) = self.distribute(&source, &mut handover, offers).await;
            moved += tokens;
            if !has_room {
                break;
            }
        }
        tracing::info!("{} has handed over {moved} tokens of its cache", source.name());
    }

    /// Returns the tokens that were pulled, and whether the heirs have room for more. An offer that one heir fails to
    /// pull goes to one other.
    async fn distribute(&self, source: &Member, handover: &mut Handover, offers: Vec<Offer>) -> (Tokens, bool) {
        let mut offers = VecDeque::from_iter(offers.into_iter().map(|offer| (offer, None)));
        let (mut pulls, mut tokens, mut has_room) = (FuturesUnordered::new(), 0, true);
        loop {
            while pulls.len() < PULLS_AT_ONCE
                && let Some((offer, failed_by)) = offers.pop_front()
            {
                let heir = self.peek(|scheduler, _| scheduler.choose_heir(handover, offer.tokens, failed_by));
                has_room &= heir.is_some() || failed_by.is_some();
                let pull = |heir: Arc<Member>| async move {
                    (self.pull(&heir, source, &offer).await, heir.id, offer, failed_by.is_some())
                };
                pulls.extend(heir.and_then(|id| self.member(id)).map(pull));
            }
            let Ok(ended) = timeout(KEEP_ALIVE, pulls.next()).await else {
                // Listing the popular prefixes takes nothing off the source's list.
                _ = timeout(KEEP_ALIVE, self.offers(source, 0, true)).await;
                continue;
            };
            let Some((succeeded, heir, offer, was_retry)) = ended else { return (tokens, has_room) };
            if succeeded {
                handover.pulled(heir);
                tokens = offer.tokens.saturating_add(tokens);
                self.metrics.handed_over_tokens.inc_by(offer.tokens);
                let moved = offer.label.map(|label| (Label::parse(&label), heir));
                self.update(|scheduler, now| scheduler.handed_over(now, moved.as_slice()));
            } else {
                handover.failed(heir, offer.tokens);
                if !was_retry {
                    offers.push_front((offer, Some(heir)));
                }
            }
        }
    }

    async fn offers(&self, source: &Member, tokens: Tokens, popular: bool) -> Result<Offers, SendError> {
        self.call(source, OFFERS, json!({ "tokens": tokens, "popular": popular })).await
    }

    /// Returns whether `heir` now holds what was offered.
    async fn pull(&self, heir: &Member, source: &Member, Offer { label, grant, .. }: &Offer) -> bool {
        let body = json!({ "source": source.upstream.worker(), "grant": grant, "label": label });
        let pulled = tokio::select! {
            pulled = self.call::<IgnoredAny>(heir, PULLS, body) => pulled,
            () = self.goes_down(heir) => Err(SendError::Failed("it is down".into())),
        };
        pulled
            .inspect_err(|cause| tracing::warn!("{} could not pull from {}: {cause}", heir.name(), source.name()))
            .is_ok()
    }

    async fn goes_down(&self, member: &Member) {
        loop {
            sleep(KEEP_ALIVE).await;
            if !self.peek(|scheduler, now| scheduler.status(now, member.id)).is_some_and(|status| status.up) {
                return;
            }
        }
    }

    async fn call<T: DeserializeOwned>(&self, member: &Member, path: &str, body: Value) -> Result<T, SendError> {
        let request = Request::post(path).header(CONTENT_TYPE, "application/json");
        let (head, page) = self.exchange(member, request, body.to_string().into(), CALL_TIMEOUT).await?;
        let page = page.filter(|_| head.status.is_success());
        let page = page.ok_or_else(|| SendError::Failed(format!("{path} answered {}", head.status)))?;
        serde_json::from_slice(&page).map_err(|error| SendError::Failed(format!("{path} answered unreadably: {error}")))
    }

    fn member(&self, id: EndpointId) -> Option<Arc<Member>> {
        self.lock().members.get(&id).cloned()
    }
}
