//! The encoder, the tiling and the fetcher of a model that takes images.

use std::sync::Arc;

use kvloom_engine::Encoder;
use kvloom_media::{Fetcher, Tiling};
use tokio::sync::Semaphore;

/// Images that are decoded at once outside the encoder. Each may take a few hundred megabytes.
const CHECKS_AT_ONCE: usize = 2;

/// What a worker needs to take images.
#[derive(Clone)]
pub struct Vision {
    pub(crate) encoder: Encoder,
    pub(super) tiling: Tiling,
    pub(super) fetcher: Fetcher,
    pub(super) checking: Arc<Semaphore>,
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
}
