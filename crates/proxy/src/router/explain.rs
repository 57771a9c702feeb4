//! `POST /kvloom/explain`: where a request would go, and why.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use kvloom_api::ApiError;
use kvloom_api::outline::Outline;
use kvloom_fleet::prompt::Fields;
use kvloom_net::intake::Sender;
use kvloom_route::{EndpointId, Explanation, Quote, Role};
use serde_json::{Value, json};

use super::ranks::read_wishes;
use super::refusal::refuse;
use crate::Gateway;

pub(crate) async fn explain(State(gateway): State<Gateway>, request: Request) -> Result<Response, ApiError> {
    let (mut head, body) = request.into_parts();
    let body = gateway.intake.read(&mut head, body, Sender::Client).await?;
    let no_prompt = || ApiError::schema("body", "The body is not a request of any inference API.");
    let outline = Outline::of(&body);
    let fields = Fields::read(&outline)?.ok_or_else(no_prompt)?;
    let api = fields.api().ok_or_else(no_prompt)?;
    let mut demand = fields.demand(Some(api), gateway.config.auto_spans.as_ref());
    read_wishes(&gateway.config, &head.headers, &body, &mut demand)?;
    gateway.tokenize(api, &head.headers, &body, &mut demand).await;
    let demand = Arc::new(demand);
    let explain = |role| gateway.fleet.update(|router, now| router.explain(now, demand.clone(), role));
    let Explanation { quotes, choice } = match explain(Role::Decode) {
        Ok(explanation) => explanation,
        Err(refusal) => return Ok(refuse(&gateway.fleet, None, &demand, refusal)),
    };
    let prefill = explain(Role::Prefill).ok();
    let members = gateway.fleet.members();
    let name = |id: EndpointId| members.iter().find(|(member, _)| member.id == id).map(|(member, _)| member.name());
    let describe = |quotes: &[Quote]| -> Vec<Value> {
        let describe = |quote: &Quote| {
            json!({
                "worker": name(quote.endpoint),
                "matched_tokens": quote.prefix.matched,
                "matched_span_tokens": quote.prefix.spans,
                "predicted_seconds": quote.first_token,
                "cost": quote.cost,
            })
        };
        quotes.iter().map(describe).collect()
    };
    let answer = json!({
        "policy": gateway.config.router.policy.name(),
        "prompt_tokens": choice.prefix.total,
        "choice": name(choice.endpoint),
        "miss": choice.miss.name(),
        "workers": describe(&quotes),
        "prefill_choice": prefill.as_ref().filter(|_| choice.split).and_then(|prefill| name(prefill.choice.endpoint)),
        "prefill_workers": describe(prefill.as_ref().map_or(&[], |prefill| &prefill.quotes)),
    });
    Ok(Json(answer).into_response())
}
