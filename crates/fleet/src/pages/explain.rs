//! `POST /kvloom/explain`: where a request would go, and why.

use std::sync::Arc;

use axum::Json;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use kvloom_api::ApiError;
use kvloom_api::outline::Outline;
use kvloom_net::intake::{Intake, Sender};
use kvloom_net::keys::Tenant;
use kvloom_route::{EndpointId, Explanation, Quote};
use serde_json::{Value, json};

use crate::refusal::refuse;
use crate::request::prompt::Fields;
use crate::{Fleet, Incoming};

pub const EXPLAIN_PATH: &str = "/kvloom/explain";

pub async fn explain(fleet: &Fleet, intake: &Intake, request: Request) -> Result<Response, ApiError> {
    let (mut head, body) = request.into_parts();
    let body = intake.read(&mut head, body, Sender::Client).await?;
    let api = Fields::read(&Outline::of(&body))?.and_then(|fields| fields.api());
    let api = api.ok_or_else(|| ApiError::schema("body", "The body is not a request of any inference API."))?;
    let incoming = Incoming {
        tenant: head.extensions.get::<Arc<Tenant>>().map(Arc::as_ref),
        ..Incoming::new(Some(api), &head.headers, body)
    };
    let request = Arc::new(fleet.read_request(incoming).await?.request);
    fleet.peek(|scheduler, now| scheduler.follow_moves(now, &request.prompt));
    let [decode, prefill] = match fleet.peek(|scheduler, now| scheduler.explain(now, request.clone())) {
        Ok(explanations) => explanations,
        Err(rejection) => return Ok(refuse(fleet, None, &request, rejection)),
    };
    let members = fleet.members();
    let name = |id: EndpointId| members.iter().find(|(member, _)| member.id == id).map(|(member, _)| member.name());
    let describe = |quote: &Quote| {
        let mut worker = json!({
            "worker": name(quote.endpoint),
            "matched_tokens": quote.prefix.matched,
            "matched_span_tokens": quote.prefix.spans,
            "loaded_tokens": quote.prefix.offloaded,
            "pulled_tokens": quote.pull.map_or(0, |(_, tokens)| tokens),
            "source": quote.pull.and_then(|(source, _)| name(source)),
            "predicted_seconds": quote.first_token,
            "cost": quote.cost,
        });
        quote.score.inspect(|&score| worker["score"] = score.into());
        worker
    };
    let workers = |leg: &Explanation| leg.quotes.iter().map(describe).collect::<Vec<Value>>();
    let answer = json!({
        "policy": fleet.config.scheduler.name(),
        "prompt_tokens": decode.choice.map(|choice| choice.prefix.total),
        "choice": decode.choice.and_then(|choice| name(choice.endpoint)),
        "miss": decode.choice.map(|choice| choice.miss.name()),
        "source": prefill.choice.or(decode.choice).and_then(|choice| name(choice.source?)),
        "workers": workers(&decode),
        "prefill_choice": prefill.choice.and_then(|choice| name(choice.endpoint)),
        "prefill_workers": workers(&prefill),
    });
    Ok(Json(answer).into_response())
}
