//! The routes of an embedding or reranking model.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State as With};
use axum::response::Response;
use axum::routing::{get, post};
use kvloom_api::{
    ApiError, ApiType, Detokenize, Header, Pooling, RequestNotes, Task, Tokenize, Warm, count_tokens, kv_routes,
    read_body,
};

use super::{State, inputs};
use crate::exchange::{self, GivenId, json_response};
use crate::lanes::Work;
use crate::routes::{Card, common, refuse};
use crate::submit::refusal;

/// The most numbers in a reply that is written in about a millisecond.
const INLINE_NUMBERS: usize = 16_384;

pub(super) fn router(state: Arc<State>) -> Router {
    let (worker, own) = (&state.worker, state.worker.task());
    let generating = ApiType::ALL.into_iter().flat_map(|api| [Some(api.path()), api.render_path()]).flatten();
    let others = generating.chain([Tokenize::PATH, Detokenize::PATH, count_tokens::PATH, Warm::PATH]);
    let mut router = Router::new().route("/health", get(health));
    // It caches nothing, and a router asks every worker.
    router = router.route(kv_routes::RESET, post(async || json_response(r#"{"success":true}"#)));
    for path in others.chain(Task::POOLING_ROUTES.map(|(path, _)| path)) {
        router = router
            .route(path, if Task::of_path(path) == own { post(pool) } else { refuse(own, &worker.model_names[0]) });
    }
    let card = Card { names: worker.model_names.clone(), context: worker.config.max_tokens, started: state.started };
    common(router, card, state.page.clone()).with_state(state)
}

async fn health(With(state): With<Arc<State>>) -> Result<(), ApiError> {
    state.worker.pooler.is_alive().then_some(()).ok_or_else(crate::submit::engine_stopped)
}

async fn pool(With(state): With<Arc<State>>, request: Request) -> Result<Response, ApiError> {
    let id = GivenId::of(&request);
    let (mut head, body) = request.into_parts();
    // The body counts against the budget until the reply, which bounds what may wait.
    let body = read_body(&mut head, body, state.worker.max_body_bytes, &state.worker.body_budget).await?;
    let (theirs, bytes, notes) = (state.clone(), body.clone(), RequestNotes::of(&head.extensions));
    let read = move || {
        let request = Pooling::parse(theirs.worker.task(), &bytes)?;
        notes.write(|notes| notes.model.clone_from(&request.model));
        inputs::read(&theirs.worker, &request).map(|inputs| (request, inputs))
    };
    let (request, inputs) = exchange::in_lane(Work { body_bytes: body.len(), is_slow: false }, read).await?;
    let tokens = inputs.iter().map(|input| input.tokens.len()).sum();
    let outputs = state.worker.pooler.pool(inputs).await.map_err(|error| refusal(error, request.param))?;
    state.metrics.inputs.inc_by(outputs.len() as u64);
    state.metrics.tokens.inc_by(tokens as u64);
    let header = Header {
        request_id: id.or_random(None),
        created: crate::unix_time(),
        model: state.worker.model_names[0].clone(),
    };
    let is_large = outputs.len() * outputs[0].len() > INLINE_NUMBERS || !state.worker.warms.is_empty();
    let write = move || {
        state.worker.warm(&request, &outputs);
        request.reply(&header, &outputs, tokens)
    };
    Ok(id.echo(json_response(exchange::run(is_large, write).await?)))
}
