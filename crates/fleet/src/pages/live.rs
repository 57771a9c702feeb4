//! The live page, and the figures that it polls.

use axum::Json;
use axum::response::{Html, IntoResponse, Response};
use http::StatusCode;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, WWW_AUTHENTICATE};
use kvloom_net::keys::KeyHolder;
use kvloom_route::{Role, Seconds, Status};
use serde_json::{Value, json};

use crate::journal::{Entry, PERIOD, tenant_hash};
use crate::{Fleet, Member};

pub const LIVE_PATH: &str = "/kvloom/live";
const SHOWN_REQUESTS: usize = 50;

/// A browser cannot show a key by itself, so a refusal has the same page as its body, which then asks for one.
pub fn live_page(is_allowed: bool) -> Response {
    let nonce = uuid::Uuid::new_v4().simple();
    let page = format!(
        "{}<style nonce={nonce}>{}</style><script nonce={nonce} type=module>{}{}{}</script>",
        include_str!("page.html"),
        include_str!("page.css"),
        include_str!("page.js"),
        include_str!("recent.js"),
        include_str!("chat.js"),
    );
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:; connect-src 'self'"
    );
    let page = ([(CONTENT_SECURITY_POLICY, policy)], Html(page));
    if is_allowed {
        return page.into_response();
    }
    (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], page).into_response()
}

/// Shows a request that the router or the picker has answered with an error of its own.
pub fn show_refusal(fleet: &Fleet, holder: Option<KeyHolder>, status: StatusCode) {
    fleet.journal.record_refusal(fleet.now(), holder.map_or(0, tenant_of), status);
}

fn tenant_of(KeyHolder(number): KeyHolder) -> u64 {
    tenant_hash(&number.to_string())
}

/// The holder of one of several keys is shown only its own requests. The chat leaves out `pooling_models`.
pub fn live_figures(fleet: &Fleet, holder: Option<KeyHolder>, pooling_models: &[&str]) -> Response {
    let (now, history, members) = (fleet.now(), fleet.journal.read(), fleet.members());
    let tenant = holder.map(tenant_of);
    let is_own = |entry: &&Entry| tenant.is_none_or(|tenant| entry.tenant == tenant);
    let recent = history.entries.iter().rev().filter(is_own).take(SHOWN_REQUESTS);
    let rates: Vec<_> = members.iter().filter_map(|(_, status)| status.prefill_rate).collect();
    let figures = json!({
        "policy": fleet.config.scheduler.name(),
        "chat": !fleet.config.scheduler.behind_sidecar,
        "pooling_models": pooling_models,
        "held": fleet.peek(|scheduler, _| scheduler.queue_size().requests),
        "prefill_tokens_per_s": (!rates.is_empty()).then(|| rates.iter().sum::<f64>() / rates.len() as f64),
        "total": history.total,
        "period_s": PERIOD,
        "history": history.history(now),
        "workers": members.iter().map(|(member, status)| worker(member, status)).collect::<Vec<_>>(),
        "recent": recent.map(|entry| request(now, entry)).collect::<Vec<_>>(),
    });
    ([(CACHE_CONTROL, "no-store")], Json(figures)).into_response()
}

fn worker(member: &Member, status: &Status) -> Value {
    let state = match status {
        Status { up: false, .. } => "down",
        Status { draining: true, .. } => "draining",
        Status { breaker_open: true, .. } => "resting",
        _ => "up",
    };
    let has_events = member.events.get().is_some();
    json!({
        "name": member.name(),
        "role": member.role.map_or("none", Role::name),
        "state": state,
        "models": member.model_ids(),
        "requests_in_flight": status.load.requests,
        "queued_prefill_tokens": status.load.queued_prefill,
        "prefill_tokens_per_s": status.prefill_rate,
        "cached_tokens": if has_events { status.reported_tokens } else { status.indexed_tokens },
        "estimated": !has_events,
        "cache_capacity_tokens": status.cache_capacity,
    })
}

fn request(now: Seconds, Entry { record, ended, outcome, status, .. }: &Entry) -> Value {
    let record = record.as_ref();
    json!({
        "age_s": now - ended,
        "outcome": outcome,
        "status": status.map(|status| status.as_u16()),
        "worker": record.map(|record| &*record.worker),
        "prefill_worker": record.and_then(|record| record.prefill_worker.as_deref()),
        "prompt_tokens": record.map(|record| record.prompt),
        "cached_tokens": record.map(|record| record.cached),
        "estimated": record.map(|record| record.is_estimated),
        "miss": record.map(|record| record.miss.name()),
        "first_token_s": record.and_then(|record| Some(record.first_token? - record.arrived)),
        "duration_s": record.map(|record| ended - record.arrived),
    })
}
