//! `/inference/v1/generate`, vLLM's API of token ids in and out.

mod render;
mod reply;

pub use render::{Render, Tokenized};
use reply::GenerateReply;
pub(crate) use reply::ID_PREFIX;

use crate::json::{Field, Object};
use crate::request::kv_transfer_params;
use crate::request::options::{cache_salt, priority};
use crate::request::prompt::token_ids;
use crate::{ApiError, EC_TRANSFER_PARAMS, MaxTokens, Options, Prompt, Reply, Request, limits};

pub(crate) fn parse(body: &Object) -> Result<(Request, Box<dyn Reply>), ApiError> {
    let prompt = Prompt::Tokens(token_ids(body)?);
    let params = body.read("sampling_params", Field::parameters)?.unwrap_or_default();
    let max_tokens = MaxTokens::read(&params, "max_tokens", 1)?;
    let logprobs = params.count("logprobs", 0..=limits::TOP_LOGPROBS)?;
    let options = Options {
        cache_salt: cache_salt(body)?,
        priority: priority(body)?,
        ..Options::read(&params, max_tokens, logprobs)?
    };
    let reply = GenerateReply::new(body, &options)?;
    let mut request = Request::read(body, "token_ids", vec![prompt], options)?;
    // Older vLLM reads it only from here, so some proxies write it only here.
    let extra_args = params.read("extra_args", Field::object)?.unwrap_or_default();
    request.kv_transfer_params = request.kv_transfer_params.or(kv_transfer_params(&extra_args)?);
    let nested = extra_args.read(EC_TRANSFER_PARAMS, Field::free_form_object)?;
    request.media.ec_transfer_params = request.media.ec_transfer_params.or(nested);
    request.read_spans(&extra_args)?;
    request.read_spans(&params)?;
    Ok((request, Box::new(reply)))
}
