//! Where a request's token ids come from: the renderer that a config names, or else one of the workers.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;
use kvloom_api::ApiType;
use kvloom_route::{Role, RoutingRequest, TokenPrompt};

use super::with_field;
use crate::{Fleet, Member, models};

/// The least busy of this many workers is asked.
const SAMPLE: usize = 8;

impl Fleet {
    /// Gives a request its token ids, if they can be had. Without them, it is left to the approximate index.
    pub(super) async fn tokenize(&self, api: ApiType, headers: &HeaderMap, body: &Bytes, request: &mut RoutingRequest) {
        let mut headers = headers.clone();
        self.config.authorize(&mut headers);
        request.tokens = self.tokens(api, &headers, body, request.model.as_deref()).await;
        match &request.tokens {
            Some(prompt) => request.bytes += prompt.tokens() * size_of::<u32>() as u64,
            None => _ = self.metrics.untokenized.inc(),
        }
    }

    async fn tokens(
        &self,
        api: ApiType,
        headers: &HeaderMap,
        body: &Bytes,
        model: Option<&str>,
    ) -> Option<Arc<TokenPrompt>> {
        let worker = self.config.events.as_ref().and_then(|_| self.tokenizing_worker(model));
        let entries = worker.as_ref().map(|member| member.models.borrow().clone()).unwrap_or_default();
        // A renderer knows the base model alone, and an adapter's name is part of its blocks' keys.
        let is_adapter = models::adapter(&entries, model, None).is_some();
        let Some(renderer) = self.renderer.as_ref().filter(|_| !is_adapter) else {
            return self.tokenizer.tokens(&worker?.upstream, &entries, api, headers, body).await;
        };
        let body = match self.config.data.renderer.as_ref()?.model.as_deref().filter(|&name| Some(name) != model) {
            Some(name) => with_field(body, "model", name).ok()?,
            None => body.clone(),
        };
        self.tokenizer.tokens(renderer, &[], api, headers, &body).await
    }

    fn tokenizing_worker(&self, model: Option<&str>) -> Option<Arc<Member>> {
        let (state, now) = (self.lock(), self.now());
        let start = fastrand::usize(..=state.members.len());
        let members = state.members.values().skip(start).chain(state.members.values().take(start));
        let suited = members
            .filter(|one| one.role == Some(Role::Decode) && model.and_then(|name| one.lists(name)) != Some(false));
        let able = suited.filter_map(|one| {
            Some((one, state.scheduler.status(now, one.id).filter(|own| own.up && !own.breaker_open)?))
        });
        able.take(SAMPLE).min_by_key(|(_, status)| status.load.requests).map(|(member, _)| member.clone())
    }
}
