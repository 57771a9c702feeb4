//! The request that asks for the rest of a reply.

use bytes::Bytes;
use kvloom_api::{ApiType, JsonObject};
use kvloom_disagg::{can_start_anywhere, continued_chat};
use kvloom_fleet::Member;
use serde_json::Value;

use super::transcript::{Transcript, Written};

const PARAMS: &str = "sampling_params";
const COMPLETIONS_DEFAULT_LIMIT: u64 = 16;

/// The servers that are known to heed `continue_final_message`, as they sign their models. Another might open a new
/// turn.
const CONTINUERS: [&str; 4] = ["kvloom", "vllm", "sglang", "llamacpp"];

/// Whether the same request would get the same reply.
pub(super) fn is_determined(api: ApiType, request: &JsonObject) -> bool {
    let settings = settings(api, request);
    let is_seeded = settings.get::<f64>("seed").is_some_and(|seed| seed != -1.0);
    is_seeded || settings.get("temperature") == Some(0.0) || settings.get("top_k") == Some(1)
}

/// Whether it samples from the seed that the router drew for the request.
pub(super) fn heeds_our_seed(member: &Member) -> bool {
    member.models.borrow().iter().any(|model| model["owned_by"] == "kvloom")
}

fn settings(api: ApiType, request: &JsonObject) -> JsonObject {
    match api {
        ApiType::Generate => request.object(PARAMS).unwrap_or_default(),
        ApiType::Chat | ApiType::Completions | ApiType::Responses | ApiType::Messages => request.clone(),
    }
}

pub(super) struct Continuation {
    api: ApiType,
    pub body: Bytes,
    /// The tokens of the reply that have become prompt.
    pub carried: u64,
}

impl Continuation {
    pub(super) fn of(request: &JsonObject, transcript: &Transcript) -> Option<Self> {
        let (api, written) = (transcript.api, transcript.written.as_ref().filter(|written| written.tokens > 0)?);
        let mut settings = Some(settings(api, request)).filter(can_start_anywhere)?;
        if api == ApiType::Completions && !settings.contains("max_tokens") {
            settings.set("max_tokens", COMPLETIONS_DEFAULT_LIMIT);
        }
        for name in ["max_tokens", "max_completion_tokens"] {
            if let Some(limit) = settings.get::<u64>(name) {
                settings.set(name, limit.checked_sub(written.tokens).filter(|&rest| rest > 0)?);
            }
        }
        settings
            .get::<u64>("min_tokens")
            .inspect(|least| settings.set("min_tokens", least.saturating_sub(written.tokens)));
        let body = match api {
            ApiType::Chat => continued_chat(settings, &written.text)?,
            ApiType::Completions => match request.get::<String>("prompt") {
                Some(prompt) => {
                    settings.set("prompt", prompt + &written.text);
                    settings
                }
                None => with_ids(settings, "prompt", written)?,
            },
            ApiType::Generate => {
                let mut body = with_ids(request.clone(), "token_ids", written)?;
                body.set(PARAMS, settings);
                body
            }
            ApiType::Responses | ApiType::Messages => return None,
        };
        Some(Self { api, body: body.to_bytes(), carried: written.tokens })
    }

    pub(super) fn suits(&self, member: &Member) -> bool {
        let continues = |model: &Value| model["owned_by"].as_str().is_some_and(|owner| CONTINUERS.contains(&owner));
        self.api != ApiType::Chat || member.models.borrow().iter().any(continues)
    }
}

/// A span that ran to the end of the prompt would take in the reply.
fn with_ids(mut body: JsonObject, name: &str, written: &Written) -> Option<JsonObject> {
    let has_spans = memchr::memmem::find(&body.to_bytes(), b"span_starts").is_some();
    let prompt: Vec<u32> = body.get(name).filter(|_| !has_spans && written.token_ids.len() as u64 == written.tokens)?;
    body.set(name, [&prompt[..], &written.token_ids].concat());
    Some(body)
}
