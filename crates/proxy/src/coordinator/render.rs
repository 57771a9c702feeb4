//! `render`: turns a request into tokens and features, by which the gateway routes its legs.

use kvloom_api::{ApiType, Features, JsonObject};
use kvloom_disagg::{Call, ask};
use kvloom_net::TlsRootsError;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::config::{RenderParams, unless_zero};
use super::error::ErrorReply;
use super::metrics::Metrics;
use super::peer::ServiceLink;
use super::steps::RENDER;

pub(super) struct Renderer {
    service: ServiceLink,
    max_tokens: usize,
    max_placeholder_tokens: usize,
}

/// A conversation as the model will see it. It has a feature for each of the request's media parts, in order.
pub(super) struct Rendered {
    pub(super) ids: Vec<u32>,
    pub(super) features: Features,
    /// The generate request that they came in.
    pub(super) request: JsonObject,
}

/// The `tokens` field, which endpoint pickers read and workers ignore.
pub(super) fn hint(ids: &[u32], features: &Features) -> Value {
    let mut hint = json!({"token_ids": ids});
    if !features.0.is_empty() {
        hint["features"] = features.outline();
    }
    hint
}

impl Renderer {
    pub(super) fn new(params: &RenderParams, metrics: &Metrics) -> Result<Self, TlsRootsError> {
        Ok(Self {
            service: ServiceLink::new(&params.remote(), metrics.calls(RENDER))?,
            max_tokens: unless_zero(params.max_total_tokens),
            max_placeholder_tokens: unless_zero(params.max_total_placeholder_tokens),
        })
    }

    /// `None` for a request that is tokens, or has become them.
    pub(super) async fn render(&self, call: &mut Call) -> Result<Option<Rendered>, ErrorReply> {
        match call.api {
            ApiType::Chat | ApiType::Responses | ApiType::Messages => self.conversation(call).await.map(Some),
            ApiType::Completions => self.completion(call).await.map(|()| None),
            ApiType::Generate => {
                let (ids, features) = Features::of_request(&call.body)?;
                require_object(&call.body, "sampling_params")?;
                require_object(&call.body.object("sampling_params").unwrap_or_default(), "extra_args")?;
                self.admit(ids.len(), &features).map(|()| None)
            }
        }
    }

    async fn conversation(&self, call: &Call) -> Result<Rendered, ErrorReply> {
        let request = JsonObject::parse(self.ask(call).await?).map_err(unusable)?;
        let (ids, features) = Features::of_request(&request).map_err(unusable)?;
        let parts = call.api.media_parts(&call.body);
        if !parts.iter().map(|part| part.modality).eq(features.0.iter().map(|feature| &feature.modality)) {
            return Err(unusable(format_args!("it has {} features for {} items", features.0.len(), parts.len())));
        }
        self.admit(ids.len(), &features)?;
        Ok(Rendered { ids, features, request })
    }

    /// One text is replaced by its tokens. A batch is only counted.
    async fn completion(&self, call: &mut Call) -> Result<(), ErrorReply> {
        #[derive(Deserialize)]
        struct Tokens {
            token_ids: Vec<u32>,
        }
        let body = &call.body;
        let given = body.get::<Vec<u32>>("prompt").map(|ids| vec![ids]).or_else(|| body.get::<Vec<Vec<u32>>>("prompt"));
        if let Some(prompts) = given {
            return self.admit(prompts.iter().map(Vec::len).sum(), &Features::default());
        }
        let is_one_text = body.raw("prompt").is_some_and(|prompt| prompt.starts_with(b"\""));
        let count = if is_one_text { Some(1) } else { body.get::<Vec<Box<RawValue>>>("prompt").map(|list| list.len()) };
        let count = count.ok_or_else(|| ErrorReply::BadRequest("`prompt` must be a text or a list".into()))?;
        let prompts: Vec<Tokens> = serde_json::from_slice(&self.ask(call).await?).map_err(unusable)?;
        if prompts.len() != count {
            return Err(unusable(format_args!("it has {} prompts for {count}", prompts.len())));
        }
        self.admit(prompts.iter().map(|prompt| prompt.token_ids.len()).sum(), &Features::default())?;
        if is_one_text {
            call.body.set("prompt", &prompts[0].token_ids);
        }
        Ok(())
    }

    async fn ask(&self, call: &Call) -> Result<bytes::Bytes, ErrorReply> {
        let uri = http::Uri::from_static(call.api.render_path().expect("only generate has no such route"));
        let reply = ask(&self.service, Call { uri, ..call.clone() }.request()).await;
        Ok(reply.map_err(|failure| ErrorReply::of_leg(RENDER, failure))?.into_body())
    }

    fn admit(&self, tokens: usize, Features(features): &Features) -> Result<(), ErrorReply> {
        let placeholders = features.iter().map(|feature| feature.tokens.len()).sum();
        let counts =
            [("tokens", tokens, self.max_tokens), ("placeholder tokens", placeholders, self.max_placeholder_tokens)];
        match counts.into_iter().find(|&(_, count, limit)| count > limit) {
            Some((what, count, limit)) => {
                Err(ErrorReply::BadRequest(format!("{count} {what} are above the limit of {limit}")))
            }
            None => Ok(()),
        }
    }
}

fn require_object(holder: &JsonObject, name: &str) -> Result<(), ErrorReply> {
    match holder.raw(name) {
        Some(value) if !value.starts_with(b"{") && *value != "null" => {
            Err(ErrorReply::BadRequest(format!("`{name}` must be an object")))
        }
        _ => Ok(()),
    }
}

fn unusable(cause: impl std::fmt::Display) -> ErrorReply {
    ErrorReply::Internal(format!("the reply of {RENDER} cannot be used: {cause}"))
}
