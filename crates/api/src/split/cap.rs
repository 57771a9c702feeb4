//! The one rule for asking a worker to compute a prompt and no answer.

use crate::{ApiType, JsonObject};

impl ApiType {
    /// A copy of `body` that asks for a single token, unstreamed.
    pub fn cap(self, body: &JsonObject) -> JsonObject {
        let mut capped = body.clone();
        match self {
            ApiType::Chat => one_token(&mut capped, &["max_tokens", "max_completion_tokens"]),
            ApiType::Completions | ApiType::Messages => one_token(&mut capped, &["max_tokens"]),
            ApiType::Responses => {
                one_token(&mut capped, &["max_output_tokens"]);
                capped.set("store", false);
            }
            ApiType::Generate => capped.edit("sampling_params", |params| one_token(params, &["max_tokens"])),
        }
        capped.set("stream", false);
        capped.remove("stream_options");
        capped
    }
}

fn one_token(params: &mut JsonObject, limits: &[&str]) {
    for limit in limits {
        params.set(limit, 1);
    }
    params.remove("min_tokens");
}
