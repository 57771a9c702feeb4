//! Fits a request's texts to an embedding or reranking model.

use kvloom_api::{ApiError, Pooling, Prompt};
use kvloom_engine::PoolingInput;
use kvloom_prompt::{PromptError, Segment};

use super::PoolingWorker;
use crate::plan::check_name;

/// Text has far fewer bytes a token. What lies beyond so many for each token that the model takes is never tokenized.
const BYTES_PER_TOKEN: usize = 32;

/// Tokenizes, so it takes time in proportion to the texts.
pub(super) fn read(worker: &PoolingWorker, request: &Pooling) -> Result<Vec<PoolingInput>, ApiError> {
    check_name(&worker.model_names, request.model.as_ref())?;
    let (context, width) = (worker.config.max_tokens, worker.config.hidden_size);
    if let Some(asked) = request.dimensions.filter(|&asked| asked != width) {
        return Err(ApiError::bad_value(
            "dimensions",
            format!("This model's embeddings have {width} dimensions, not {asked}."),
        ));
    }
    let most = request.truncate.map(|tokens| tokens.min(context));
    let too_long = |param: &str, place: &str, size: String| {
        let message = format!(
            "This model's maximum context length is {context} tokens, but `{place}` has {size}. \
             Send `\"truncate_prompt_tokens\": -1` to cut it."
        );
        ApiError::bad_value(param, message)
    };
    let refused = |error: PromptError| ApiError::bad_value(request.param, error.to_string());
    let segment = |param: &str, place: &str, text: &str| -> Result<Segment, ApiError> {
        let kept = &text[..text.floor_char_boundary(context * BYTES_PER_TOKEN)];
        if kept.len() < text.len() && most.is_none() {
            return Err(too_long(param, place, format!("{} bytes", text.len())));
        }
        worker.tokenizer.segment(kept).map_err(refused)
    };
    let query = request.query.as_deref().map(|query| segment("query", "query", query)).transpose()?;
    let input = |(index, prompt): (usize, &Prompt)| {
        let (param, place) = (request.param, format!("{}.{index}", request.param));
        let (tokens, first_segment) = match (prompt, query.clone()) {
            (Prompt::Text(text), None) => {
                worker.tokenizer.join(segment(param, &place, text)?, None, most).map_err(refused)?
            }
            (Prompt::Text(text), Some(query)) => {
                worker.tokenizer.join(query, Some(segment(param, &place, text)?), most).map_err(refused)?
            }
            (Prompt::Tokens(ids), _) => (ids[..ids.len().min(most.unwrap_or(usize::MAX))].to_vec(), usize::MAX),
            (Prompt::Chat(_), _) => unreachable!("these routes take no conversations"),
        };
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= worker.config.vocab_size) {
            return Err(ApiError::unknown_token(param, id));
        }
        match tokens.len() {
            0 => Err(ApiError::bad_value(param, format!("`{place}` has no tokens."))),
            count if count > context => Err(too_long(
                param,
                &place,
                format!("{count} tokens{}", if query.is_some() { " with the query" } else { "" }),
            )),
            _ => Ok(PoolingInput { tokens, first_segment }),
        }
    };
    request.inputs.iter().enumerate().map(input).collect()
}
