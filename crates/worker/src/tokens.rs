//! The routes that turn a request into tokens, or tokens into text, and run no model.

use std::sync::Arc;

use axum::extract::{Request, State as With};
use axum::response::Response;
use kvloom_api::{ApiError, ApiType, Detokenize, Prompt, Render, Tokenize, Tokenized, count_tokens, limits};

use crate::State;
use crate::exchange::{self, GivenId, json_response};
use crate::plan::{Plan, check_model, encode};

pub(crate) async fn render(state: Arc<State>, api: ApiType, request: Request) -> Response {
    let id = GivenId::of(&request);
    let given = id.clone();
    let response = answer(state, request, move |state, body| {
        let (request, render) = Render::parse(api, body)?;
        let Plan { prompts, request } = Plan::new(state, request)?;
        let prompts: Vec<_> = prompts
            .iter()
            .map(|prompt| Tokenized {
                token_ids: &prompt.info.token_ids,
                spans: &prompt.spans,
                max_tokens: prompt.max_tokens,
            })
            .collect();
        Ok(render.write(&given.header(state, &request), &request, &prompts))
    });
    id.echo(response.await.unwrap_or_else(|error| api.error_response(error)))
}

pub(crate) async fn tokenize(With(state): With<Arc<State>>, request: Request) -> Result<Response, ApiError> {
    answer(state, request, |state, body| {
        let request = Tokenize::parse(body)?;
        let spelled = request.spelled;
        let ids = tokens(state, request)?;
        let spell = |&id| state.prompts.tokenizer().spelling(id);
        let spellings: Option<Vec<_>> = spelled.then(|| ids.iter().map(spell).collect());
        Ok(Tokenize::reply(&ids, spellings.as_deref(), state.engine.info().max_model_len))
    })
    .await
}

pub(crate) async fn count(With(state): With<Arc<State>>, request: Request) -> Response {
    let count = |state: &State, body: &[u8]| Ok(count_tokens::reply(tokens(state, count_tokens::parse(body)?)?.len()));
    answer(state, request, count).await.unwrap_or_else(|error| ApiType::Messages.error_response(error))
}

pub(crate) async fn detokenize(With(state): With<Arc<State>>, request: Request) -> Result<Response, ApiError> {
    answer(state, request, |state, body| {
        let Detokenize { model, tokens } = Detokenize::parse(body)?;
        check_model(state, model.as_ref())?;
        let vocab_size = state.engine.info().vocab_size;
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocab_size) {
            return Err(ApiError::unknown_token("tokens", id));
        }
        let text = state.prompts.tokenizer().decode_alone(&tokens);
        Ok(Detokenize::reply(&text.map_err(|error| ApiError::bad_value("tokens", error.to_string()))?))
    })
    .await
}

async fn answer(
    state: Arc<State>,
    request: Request,
    write: impl FnOnce(&State, &[u8]) -> Result<String, ApiError> + Send + 'static,
) -> Result<Response, ApiError> {
    let body = exchange::body(&state, request).await?;
    exchange::digest(state, body, write).await.map(json_response)
}

/// The context is no limit here: clients count tokens to learn whether a prompt fits.
fn tokens(state: &State, request: Tokenize) -> Result<Vec<u32>, ApiError> {
    check_model(state, request.model.as_ref())?;
    let param = if matches!(request.prompt, Prompt::Chat(_)) { "messages" } else { "prompt" };
    let admit = |text: &str| match (text.len(), limits::TOKENIZE_BYTES) {
        (bytes, limit) if bytes > limit => {
            Err(ApiError::bad_value(param, format!("The text has {bytes} bytes, above the limit of {limit}.")))
        }
        _ => Ok(()),
    };
    Ok(encode(state, request.prompt, param, request.add_special_tokens, admit)?.ids)
}
