//! Computing documents before any prompt needs them.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Request, State as With};
use axum::response::Response;
use kvloom_api::{ApiError, Prompt, Warm};
use kvloom_route::PromptKind;

use crate::exchange::{self, json_response};
use crate::generate::{Arrival, Job};
use crate::plan::{Plan, check_length};
use crate::ranks::{Ranks, Wishes};
use crate::{State, ahead, kv};

/// A shorter text is more likely a query than a document.
const SHORTEST_DOCUMENT_BYTES: usize = 100;

/// Each document runs as a prompt that is all one span, so it is cached and stored as any span is. Unless the request
/// names a rank, every rank gets them, one after another, so that those after the first can read them from disk.
pub(crate) async fn warm(With(ranks): With<Arc<Ranks>>, request: Request) -> Result<Response, ApiError> {
    let headers = request.headers().clone();
    let body = exchange::body(&ranks.states[0], request).await?;
    let (asked, mut reply) = (ranks.wishes(&headers, &[])?.rank, None);
    for rank in asked.map_or(0..ranks.states.len(), |rank| rank..rank + 1) {
        let (state, arrival) = (&ranks.states[rank], Arrival { time: Instant::now(), reached_at: None, trace: None });
        let prepare = {
            let ranks = ranks.clone();
            move |state: &State, body: &[u8]| {
                let plan = plan(state, body)?;
                Ok((ranks.seat(Wishes::on(rank), &plan, PromptKind::Completion), plan))
            }
        };
        let (seat, plan) = exchange::digest(state.clone(), body.clone(), prepare).await?;
        kv::gather(state, &plan, None).await;
        let generated = Job::start(state, plan, arrival)?.seated(seat).collect().await?;
        reply.get_or_insert_with(|| Warm::reply(&generated));
    }
    Ok(json_response(reply.expect("there is a rank")))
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

/// Has every rank compute, when it has nothing else to do, the spans that a prompt which cites `document` will have.
pub(crate) fn in_idle_time(ranks: &Ranks, document: &str, salt: Option<&str>) {
    let first = &ranks.states[0];
    let spans = first.options.auto_spans.clone().unwrap_or_default().spans_of(document);
    let texts = spans.iter().filter(|text| text.len() >= SHORTEST_DOCUMENT_BYTES && check_length(first, text).is_ok());
    for tokens in texts.filter_map(|text| first.prompts.tokenizer().encode(text, false).ok()) {
        ranks.states.iter().for_each(|state| ahead::warm(state, tokens.clone(), salt.map(Into::into)));
    }
}
