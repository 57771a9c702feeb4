//! A request's images: `download` gets their files, `place` gives them their tokens, and `supply` finds or makes the
//! embeddings of those whose KV is not cached.

mod download;
mod file;
mod place;
mod supply;

use std::fmt::Display;
use std::sync::Arc;

use kvloom_api::ApiError;
use kvloom_engine::Encoder;
use kvloom_media::{Fetcher, Tiling};
use tokio::sync::Semaphore;

pub(crate) use self::download::download;
pub(crate) use self::place::{PlannedImage, place};
pub(crate) use self::supply::{Need, offers, supply};
use crate::State;

/// Images that are decoded at once outside the encoder. Each may take a few hundred megabytes.
const CHECKS_AT_ONCE: usize = 2;

/// What a worker needs to take images.
#[derive(Clone)]
pub struct Vision {
    pub(crate) encoder: Encoder,
    tiling: Tiling,
    fetcher: Fetcher,
    checking: Arc<Semaphore>,
}

#[derive(Debug, thiserror::Error)]
#[error("the model's preprocessor cuts tiles of {0} pixels, but its encoder takes {1}")]
pub struct TileMismatch(usize, usize);

impl Vision {
    pub fn new(encoder: Encoder, tiling: Tiling, fetcher: Fetcher) -> Result<Self, TileMismatch> {
        match (tiling.tile_size() as usize, encoder.config().tile_size) {
            (cut, taken) if cut != taken => Err(TileMismatch(cut, taken)),
            _ => Ok(Self { encoder, tiling, fetcher, checking: Arc::new(Semaphore::new(CHECKS_AT_ONCE)) }),
        }
    }

    fn of<'a>(state: &'a State, param: &str) -> Result<&'a Self, ApiError> {
        let refusal = || format!("The model `{}` takes no images.", state.options.model_name());
        state.options.vision.as_ref().ok_or_else(|| ApiError::bad_value(param, refusal()))
    }
}

/// Words the errors about one request's images.
#[derive(Clone, Copy)]
struct Blame<'a> {
    param: &'a str,
    images: usize,
}

impl Blame<'_> {
    /// A lone image gets no number: a proxy may have taken it from among the client's.
    fn on(self, index: usize, fault: impl Display) -> ApiError {
        let image = if self.images == 1 { "An image".into() } else { format!("Image {}", index + 1) };
        ApiError::bad_value(self.param, format!("{image} cannot be used: {fault}."))
    }
}
