//! A router's three calls in a handover.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{Request, State as With};
use axum::http::Uri;
use kvloom_api::ApiError;
use kvloom_api::kv_routes::Ticket;
use kvloom_engine::{Chain, Recipe};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Record;
use super::ledger::Listing;
use super::running::MAX_LABEL_BYTES;
use crate::kv::peer::Peer;
use crate::kv::routes::channel;
use crate::kv::supply;
use crate::kv::tickets::Permit;
use crate::ranks::Ranks;
use crate::{State, ahead, exchange};

/// How long a pull waits for running requests to leave it room. The router then tries another engine.
const ROOM_WAIT: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
struct OffersRequest {
    tokens: usize,
    #[serde(default)]
    popular: bool,
}

#[derive(Deserialize)]
struct PullRequest {
    /// The URL of the engine that gave the grant.
    source: String,
    grant: Ticket,
    label: Option<String>,
}

async fn read<T: DeserializeOwned>(ranks: &Ranks, request: Request) -> Result<T, ApiError> {
    let body = exchange::body(&ranks.states[0], request).await?;
    serde_json::from_slice(&body).map_err(|error| ApiError::schema("body", format!("The body is not valid: {error}.")))
}

pub(in crate::kv) async fn offers(With(ranks): With<Arc<Ranks>>, request: Request) -> Result<Json<Value>, ApiError> {
    let (states, channel) = (ranks.named_in(request.headers())?.to_vec(), channel(&ranks)?.clone());
    let OffersRequest { mut tokens, popular } = read(&ranks, request).await?;
    ranks.drain.offers_asked();
    // Counted first, so that a request which ends meanwhile is counted or offered, if not both.
    let running: usize = states.iter().map(|state| state.ledger.running.load(SeqCst)).sum();
    let list = move || {
        let (listing, now) = (if popular { Listing::Popular } else { Listing::Everything }, Instant::now());
        let mut offers = Vec::new();
        for state in &states {
            if !ranks.drain.is_stopping() {
                state.ledger.forget_old_offers(now);
            }
            let cached = |record: &Record| record.reusable_tokens(|chain| supply::depth(state, chain));
            for (record, held) in state.ledger.offer(listing, tokens, now, cached) {
                let grant = channel.ticket(Permit { ranks: vec![Arc::downgrade(state)], offer: Some(record.clone()) });
                offers.push(json!({"label": record.label, "tokens": held, "shared": record.is_shared, "grant": grant}));
                tokens = tokens.saturating_sub(held);
            }
            if tokens == 0 && !offers.is_empty() {
                break;
            }
        }
        offers
    };
    let offers = exchange::run(true, list).await?;
    Ok(Json(json!({"offers": offers, "running": running})))
}

pub(in crate::kv) async fn pull(With(ranks): With<Arc<Ranks>>, request: Request) -> Result<Json<Value>, ApiError> {
    let emptiest = ranks.named_in(request.headers())?.iter().max_by_key(|state| state.engine.store().counts().free);
    let state = emptiest.expect("there is a rank");
    let PullRequest { source, mut grant, label } = read(&ranks, request).await?;
    if label.as_ref().is_some_and(|label| label.len() > MAX_LABEL_BYTES) {
        return Err(ApiError::bad_value("label", format!("`label` is above the limit of {MAX_LABEL_BYTES} bytes.")));
    }
    if ranks.drain.is_stopping() {
        return Err(ApiError::unavailable("The engine is stopping."));
    }
    let source_host = || Some(source.parse::<Uri>().ok()?.host()?.trim_matches(['[', ']']).to_owned());
    grant.remote_host = grant.remote_host.or_else(source_host);
    let mut peer = Peer::new(grant).ok_or_else(|| ApiError::bad_value("source", "`source` must be a URL."))?;

    let failed = |cause: String| ApiError::bad_gateway(format!("The engine {cause}."));
    let (offer, store) = (peer.offer(state).await.map_err(failed)?, state.engine.store());
    let block_size = state.engine.info().block_size;
    let record = exchange::run(true, move || Record::from_wire(offer, label, block_size)).await?;
    for chain in record.chains(store) {
        peer.pull(state, &Arc::new(chain), ROOM_WAIT).await.map_err(failed)?;
    }
    let tokens = record.reusable_tokens(|chain| store.matched(chain));
    if tokens == 0 {
        return Err(ApiError::bad_gateway("The source no longer has what it offered."));
    }
    finish_working_ahead(state, &record);
    state.ledger.has_labels.store(true, SeqCst);
    state.ledger.remember(Arc::new(record), Instant::now());
    Ok(Json(json!({"tokens": tokens})))
}

/// The source may have had no idle time in which to compute the conversation's next turn.
fn finish_working_ahead(state: &Arc<State>, record: &Record) {
    let is_cached = |chain: &Chain| state.engine.store().matched(chain) == chain.reusable().len();
    if is_cached(&record.prompt(state.engine.store())) {
        for chain in record.rewritten().iter().filter(|chain| !is_cached(chain) && chain.repairs_end() == 0) {
            let Recipe { salt, mut tokens, .. } = chain.recipe();
            tokens.pop();
            ahead::start(state, kvloom_engine::Request { prompt: tokens, salt, ..Default::default() });
        }
    }
}

pub(in crate::kv) async fn done(With(ranks): With<Arc<Ranks>>) -> Json<Value> {
    ranks.drain.done();
    Json(json!({}))
}
