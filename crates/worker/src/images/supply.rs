//! Getting a request's embeddings from the cheapest place that has them: the cache, another worker, the disk, or the
//! encoder. Whatever fails before the last costs an encode and nothing more.

use std::sync::Arc;

use futures_util::future::try_join_all;
use kvloom_api::ApiError;
use kvloom_engine::{Embeddings, EncodeError};
use serde_json::{Map, Value};
use tokio::task::spawn_blocking;

use super::file::ImageFile;
use super::{Blame, PlannedImage, Vision};
use crate::State;
use crate::generate::Arrival;
use crate::kv::Holder;
use crate::plan::Plan;
use crate::submit::engine_request;

/// What the embeddings are for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// This worker's engine, as far as it lacks their KV.
    Prompt,
    /// Another worker. The prompt is never run, so its tokens do not matter.
    Others,
}

/// The first failure, or a client that hangs up, cancels the work on all the images.
pub(crate) async fn supply(state: &State, plan: &Plan, need: Need) -> Result<(), ApiError> {
    let (prompt, param) = (&plan.prompts[0], plan.request.prompt_param);
    if prompt.images.is_empty() {
        return Ok(());
    }
    let (vision, info) = (state.vision(param)?, state.engine.info());
    let reuses = need == Need::Prompt && plan.request.options.prompt_logprobs.is_none();
    let matched = || state.engine.store().matched(&engine_request(state, plan, prompt, 0).chain(info));
    let cached = if reuses { matched() * info.block_size } else { 0 };
    let (mut wanted, blame) = (Vec::new(), Blame { param, images: prompt.images.len() });
    for (index, planned) in prompt.images.iter().enumerate() {
        let positions = planned.image.positions();
        let tiles = planned.file.as_ref().map(|file| file.grid.tiles());
        let rows = tiles.map_or(positions.len(), |tiles| tiles * vision.encoder.config().tokens_per_tile());
        if need == Need::Prompt && rows != positions.len() {
            let fault = format!("its placeholder has {} image tokens, and it needs {rows}", positions.len());
            return Err(blame.on(index, fault));
        }
        if rows == 0 {
            return Err(blame.on(index, "it has no `kwargs_data`, and its placeholder has no image tokens"));
        }
        // Without a file, the engine could not make up for KV that is evicted later.
        if tiles.is_none() || positions.last().is_none_or(|&last| last as usize >= cached) {
            let bytes = rows * vision.encoder.config().output_size * size_of::<u16>();
            wanted.push(Wanted { state, vision, plan, blame, index, planned, bytes }.provide(need));
        }
    }
    try_join_all(wanted).await.map(drop)
}

/// The `ec_transfer_params` of a reply: where another worker finds those of the images that are cached here.
pub(crate) fn offers(state: &State, plan: &Plan, arrival: Arrival) -> Option<Map<String, Value>> {
    let (channel, encoder) = (state.options.channel.as_ref()?, &state.options.vision.as_ref()?.encoder);
    let offer = |planned: &PlannedImage| {
        let hash = &planned.image.key().hash;
        Some((hex::encode(hash), Holder::describe(channel, arrival.reached_at, &encoder.cached(hash)?)))
    };
    Some(plan.prompts[0].images.iter().filter_map(offer).collect::<Map<_, _>>()).filter(|offers| !offers.is_empty())
}

struct Wanted<'a> {
    state: &'a State,
    vision: &'a Vision,
    plan: &'a Plan,
    blame: Blame<'a>,
    index: usize,
    planned: &'a PlannedImage,
    /// The size of its embeddings.
    bytes: usize,
}

impl Wanted<'_> {
    async fn provide(self, need: Need) -> Result<(), ApiError> {
        let (encoder, hash, metrics) =
            (&self.vision.encoder, self.planned.image.key().hash, &self.state.metrics.images);
        let cached = encoder.cached(&hash).filter(|cached| cached.byte_len() == self.bytes);
        metrics.queries.inc();
        metrics.hits.inc_by(cached.is_some().into());
        let (embeddings, is_new) = match cached {
            Some(cached) => (cached, false),
            None => match self.fetch().await {
                Some(fetched) => {
                    encoder.adopt(hash, fetched.clone());
                    (fetched, false)
                }
                None => (self.encode().await?, true),
            },
        };
        if let Some(disk) = self.state.options.disk.clone().filter(|_| is_new || need == Need::Others) {
            let embeddings = embeddings.clone();
            if let Ok(Err(error)) = spawn_blocking(move || disk.save_image(hash, &embeddings)).await {
                tracing::warn!("cannot store an image's embeddings in --kv-cache-dir: {error}");
            }
        }
        self.planned.image.provide(embeddings);
        Ok(())
    }

    async fn fetch(&self) -> Option<Embeddings> {
        let (hash, bytes, metrics) = (self.planned.image.key().hash, self.bytes, &self.state.metrics.images);
        for holder in Holder::named_in(&self.plan.request, &hash) {
            match holder.pull(&hash, bytes).await {
                Ok(embeddings) => {
                    metrics.pulled.inc();
                    return Some(embeddings);
                }
                Err(error) => {
                    metrics.failed_pulls.inc();
                    tracing::warn!("cannot pull an image's embeddings from {holder}: {error}");
                }
            }
        }
        let disk = self.state.options.disk.clone()?;
        spawn_blocking(move || disk.load_image(hash, bytes)).await.ok()?.inspect(|_| _ = metrics.loaded.inc())
    }

    async fn encode(&self) -> Result<Embeddings, ApiError> {
        let encoder = &self.vision.encoder;
        let unknown = "it has no `kwargs_data`, and no image of that hash and size is cached";
        let file = self.planned.file.as_ref().ok_or_else(|| self.refusal(unknown))?;
        // A damaged file must not wait for its turn to be found out.
        if encoder.stats().waiting > 0 {
            self.check(file.clone()).await?;
        }
        encoder.encode(file.hash, file.clone()).finished().await.map_err(|error| match error {
            EncodeError::BadImage(fault) => self.refusal(&fault),
            EncodeError::Unavailable => ApiError::internal(format!("Image {}: {error}.", self.index + 1)),
        })
    }

    async fn check(&self, file: Arc<ImageFile>) -> Result<(), ApiError> {
        let permit = self.vision.checking.clone().acquire_owned().await;
        let checked = spawn_blocking(move || {
            let _permit = permit;
            file.check()
        });
        checked
            .await
            .map_err(|error| ApiError::internal(error.to_string()))?
            .map_err(|fault| self.refusal(&fault.to_string()))
    }

    fn refusal(&self, fault: &str) -> ApiError {
        self.blame.on(self.index, fault)
    }
}
