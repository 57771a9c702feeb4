//! Computing documents before any prompt needs them.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Request, State as With};
use axum::response::Response;
use kvloom_api::{ApiError, Prompt, Warm};

use crate::exchange::{self, json_response};
use crate::generate::{Arrival, Job};
use crate::plan::{Plan, check_length};
use crate::{State, kv};

/// Each document runs as a prompt that is all one span, so it is cached and stored as any span is.
pub(crate) async fn warm(With(state): With<Arc<State>>, request: Request) -> Result<Response, ApiError> {
    let body = exchange::body(&state, request).await?;
    let arrival = Arrival { time: Instant::now(), reached_at: None };
    let plan = exchange::digest(state.clone(), body, plan).await?;
    kv::gather(&state, &plan, None).await;
    Ok(json_response(Warm::reply(&Job::start(&state, plan, arrival)?.collect().await?)))
}

fn plan(state: &State, body: &[u8]) -> Result<Plan, ApiError> {
    let mut request = Warm::parse(body)?;
    // Tokenized here, so that no separator cuts a document up.
    for prompt in &mut request.prompts {
        if let Prompt::Text(text) = prompt {
            check_length(state, text)?;
            let ids = state.prompts.tokenizer().encode(text, false);
            *prompt = Prompt::Tokens(ids.map_err(|error| ApiError::bad_value("spans", error.to_string()))?);
        }
    }
    let mut plan = Plan::new(state, request)?;
    plan.prompts.iter_mut().for_each(|prompt| prompt.spans.push(0..prompt.info.token_ids.len()));
    Ok(plan)
}
