//! Where a request's token ids come from: a config's renderer, or else one of the pool's own workers.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;
use kvloom_api::ApiType;
use kvloom_config::DataLayer;
use kvloom_fleet::discovery::with_model;
use kvloom_fleet::events::Tokenizer;
use kvloom_net::{BaseUrl, Dialer, Trust, Upstream};
use kvloom_route::TokenPrompt;
use kvloom_route::profiles::Stage;
use serde_json::Value;

use crate::PickerError;
use crate::members::{Member, Members};

pub(crate) struct Tokens {
    tokenizer: Tokenizer,
    /// And what it calls the model.
    renderer: Option<(Upstream, Option<String>)>,
    /// The way to the workers, if the index is precise.
    workers: Option<Dialer>,
}

impl Tokens {
    pub(crate) fn new(data: &DataLayer) -> Result<Self, PickerError> {
        let failed = |error: kvloom_net::TlsRootsError| PickerError(error.to_string());
        let mut renderer = None;
        if let Some(given) = &data.renderer {
            match given.url.parse::<BaseUrl>() {
                Ok(url) => {
                    renderer = Upstream::network(&[url]).map_err(failed)?.pop().map(|own| (own, given.model.clone()))
                }
                Err(error) => tracing::warn!("doing without the token-producer at {:?}: {error}", given.url),
            }
        }
        let workers =
            data.events.as_ref().map(|_| Dialer::new(Trust::Nobody, usize::MAX)).transpose().map_err(failed)?;
        Ok(Self { tokenizer: Tokenizer::default(), renderer, workers })
    }

    /// With `None`, the request is left to the approximate index.
    pub(crate) async fn of(
        &self,
        members: &Members,
        api: ApiType,
        headers: &HeaderMap,
        body: &Bytes,
        model: Option<&str>,
    ) -> Option<Arc<TokenPrompt>> {
        let is_named = |entry: &Value| model.is_some_and(|model| entry["id"] == model);
        let serves = |member: &Member| {
            let models = member.models.borrow();
            Stage::Decode.is_taken_by(&member.endpoint.labels) && (models.is_empty() || models.iter().any(is_named))
        };
        let worker = self.workers.as_ref().and_then(|dialer| Some((dialer, members.any(serves)?)));
        let models = worker.as_ref().map(|(_, member)| member.models.borrow().clone()).unwrap_or_default();
        // A renderer knows the base model alone, and an adapter's name is part of its blocks' keys.
        let is_adapter = models.iter().any(|entry| is_named(entry) && entry["parent"].is_string());
        if let Some((renderer, name)) = self.renderer.as_ref().filter(|_| !is_adapter) {
            let body = match name.as_deref().filter(|&name| Some(name) != model) {
                Some(name) => with_model(body.clone(), name).ok()?,
                None => body.clone(),
            };
            return self.tokenizer.tokens(renderer, &[], api, headers, &body).await;
        }
        let (dialer, member) = worker?;
        self.tokenizer.tokens(&dialer.upstream(member.url.clone()), &models, api, headers, body).await
    }
}
