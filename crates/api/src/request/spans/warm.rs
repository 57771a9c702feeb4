//! `/kvloom/spans`, which computes documents before any prompt needs them.

use serde_json::json;

use super::{KvReuse, ReusePolicy};
use crate::apis::completions::prompt;
use crate::json::Object;
use crate::request::options::cache_salt;
use crate::{ApiError, Generated, MaxTokens, Options, Request, limits};

pub struct Warm;

impl Warm {
    pub const PATH: &str = "/kvloom/spans";

    /// A request with one prompt for each document. The caller makes all of each prompt a span.
    pub fn parse(body: &[u8]) -> Result<Request, ApiError> {
        let body = Object::from_body(body)?;
        let field = body.require("spans")?;
        let prompts = field.list(limits::CHOICES)?.iter().map(prompt).collect::<Result<Vec<_>, _>>()?;
        if prompts.is_empty() {
            return Err(field.invalid("must not be empty"));
        }
        let defaults = Options::read(&Object::default(), Some(MaxTokens { count: 1, param: "spans" }), None)?;
        let request = Request::read(&body, "spans", prompts, Options { cache_salt: cache_salt(&body)?, ..defaults })?;
        Ok(Request {
            add_special_tokens: false,
            kv_reuse: KvReuse { policy: ReusePolicy::None, ..KvReuse::default() },
            kv_transfer_params: None,
            cache_hit_threshold: None,
            ..request
        })
    }

    pub fn reply(generated: &Generated) -> String {
        // The last token of a prompt is always computed.
        let spans = generated.choices.iter().map(|choice| choice.usage).map(|usage| {
            json!({"tokens": usage.prompt_tokens, "was_cached": usage.cached_tokens + 1 == usage.prompt_tokens})
        });
        json!({"spans": spans.collect::<Vec<_>>()}).to_string()
    }
}
