//! The routes that turn a request into tokens, or tokens into text, and run no model.

use std::sync::Arc;

use axum::extract::{Request, State as With};
use axum::response::Response;
use kvloom_api::{ApiError, ApiType, Detokenize, Features, Prompt, Render, Tokenize, Tokenized, count_tokens, limits};
use kvloom_prompt::Tokenizer;
use serde::{Serialize, Serializer};

use crate::State;
use crate::exchange::{self, GivenId, HasMedia, json_response};
use crate::images::{self, PlannedImage};
use crate::plan::{Plan, check_model, encode};

pub(crate) async fn render(state: Arc<State>, api: ApiType, request: Request) -> Response {
    let id = GivenId::of(&request);
    let given = id.clone();
    let parse = move |body: &[u8]| Render::parse(api, body);
    let response = answer(state, request, parse, move |state, (request, render)| {
        let Plan { prompts, request, .. } = Plan::new(state, request)?;
        let prompts: Vec<_> = prompts
            .iter()
            .map(|prompt| Tokenized {
                token_ids: &prompt.info.token_ids,
                spans: &prompt.spans,
                features: Features(prompt.images.iter().map(PlannedImage::feature).collect()),
                max_tokens: prompt.max_tokens,
            })
            .collect();
        Ok(render.write(&given.header(state, &request), &request, &prompts))
    });
    id.echo(response.await.unwrap_or_else(|error| api.error_response(error)))
}

pub(crate) async fn tokenize(With(state): With<Arc<State>>, request: Request) -> Result<Response, ApiError> {
    answer(state, request, Tokenize::parse, |state, request| {
        let spelled = request.spelled;
        let ids = tokens(state, request)?;
        let spellings = spelled.then(|| Spellings(state.prompts.tokenizer(), &ids));
        Ok(Tokenize::reply(&ids, spellings, state.engine.info().max_model_len))
    })
    .await
}

/// Serializes as a list of strings, without holding them all.
struct Spellings<'a>(&'a Tokenizer, &'a [u32]);

impl Serialize for Spellings<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.1.iter().map(|&id| self.0.spelling(id)))
    }
}

pub(crate) async fn count(With(state): With<Arc<State>>, request: Request) -> Response {
    let count = |state: &State, request| Ok(count_tokens::reply(tokens(state, request)?.len()));
    answer(state, request, count_tokens::parse, count)
        .await
        .unwrap_or_else(|error| ApiType::Messages.error_response(error))
}

pub(crate) async fn detokenize(With(state): With<Arc<State>>, request: Request) -> Result<Response, ApiError> {
    let body = exchange::body(&state, request).await?;
    let text = exchange::digest(state, body, |state, body| {
        let Detokenize { model, tokens } = Detokenize::parse(body)?;
        check_model(state, model.as_ref())?;
        let vocab_size = state.engine.info().vocab_size;
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocab_size) {
            return Err(ApiError::unknown_token("tokens", id));
        }
        let text = state.prompts.tokenizer().decode_alone(&tokens);
        Ok(Detokenize::reply(&text.map_err(|error| ApiError::bad_value("tokens", error.to_string()))?))
    });
    text.await.map(json_response)
}

async fn answer<P: HasMedia>(
    state: Arc<State>,
    request: Request,
    parse: impl FnOnce(&[u8]) -> Result<P, ApiError> + Send + 'static,
    write: impl FnOnce(&State, P) -> Result<String, ApiError> + Send + 'static,
) -> Result<Response, ApiError> {
    let body = exchange::body(&state, request).await?;
    exchange::digest_with_media(state, body, parse, write).await.map(json_response)
}

/// The context is no limit here: clients count tokens to learn whether a prompt fits.
fn tokens(state: &State, mut request: Tokenize) -> Result<Vec<u32>, ApiError> {
    check_model(state, request.model.as_ref())?;
    let param = if matches!(request.prompt, Prompt::Chat(_)) { "messages" } else { "prompt" };
    let admit = |text: &str| match (text.len(), limits::TOKENIZE_BYTES) {
        (bytes, limit) if bytes > limit => {
            Err(ApiError::bad_value(param, format!("The text has {bytes} bytes, above the limit of {limit}.")))
        }
        _ => Ok(()),
    };
    let mut encoded = encode(state, request.prompt, param, request.add_special_tokens, admit)?;
    images::place(state, &mut request.media, None, param, &mut encoded)?;
    Ok(encoded.ids)
}
