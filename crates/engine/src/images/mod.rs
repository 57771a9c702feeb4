//! Images: turning them into embeddings, and putting those in a prompt.

mod cache;
mod embeddings;
mod encoder;

use std::fmt;
use std::sync::{Arc, OnceLock};

use kvloom_cache::ImageKey;
use kvloom_model::{ForwardError, Overrides, bf16};

pub use self::embeddings::{Embeddings, ImageHash};
pub use self::encoder::{EncodeError, Encoder, EncoderStats, Encoding, Picture};

/// An image in a prompt.
#[derive(Clone)]
pub struct Image {
    key: ImageKey,
    /// The positions that take its embeddings, ascending.
    positions: Arc<[u32]>,
    supply: Arc<Supply>,
}

struct Supply {
    embeddings: OnceLock<Result<Embeddings, EncodeError>>,
    encoder: Encoder,
    picture: Option<Arc<dyn Picture>>,
}

impl Image {
    /// Each of the encoder's image tokens in `key`'s part of `prompt` takes the next of the image's embeddings.
    ///
    /// An image whose KV is cached needs no embeddings. If none have been [provided](Self::provide) and that KV is
    /// evicted after all, the engine waits while `picture` is encoded.
    pub fn new(key: ImageKey, prompt: &[u32], encoder: Encoder, picture: Option<Arc<dyn Picture>>) -> Self {
        let takes_one = |&position: &usize| prompt[position] == encoder.config().image_token;
        let positions = key.tokens.clone().filter(takes_one).map(|position| position as u32).collect();
        Self { key, positions, supply: Arc::new(Supply { embeddings: OnceLock::new(), encoder, picture }) }
    }

    pub fn key(&self) -> &ImageKey {
        &self.key
    }

    pub fn picture(&self) -> Option<&Arc<dyn Picture>> {
        self.supply.picture.as_ref()
    }

    /// The positions that take an embedding each.
    pub fn positions(&self) -> &[u32] {
        &self.positions
    }

    /// There must be one embedding for each of [`Self::positions`]. Every clone gets them.
    pub fn provide(&self, embeddings: Embeddings) {
        _ = self.supply.embeddings.set(Ok(embeddings));
    }

    fn row(&self, row: usize) -> Result<&[bf16], ForwardError> {
        let Supply { embeddings, encoder, picture } = &*self.supply;
        let encode = || encoder.encode(self.key.hash, picture.clone().ok_or(EncodeError::Unavailable)?).wait();
        let embeddings = embeddings.get_or_init(encode).as_ref().map_err(|error| ForwardError(error.to_string()))?;
        let width = encoder.config().output_size;
        embeddings.0.chunks_exact(width).nth(row).ok_or_else(|| ForwardError("an image has too few embeddings".into()))
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.key.fmt(f)
    }
}

/// A prompt's images, ascending and disjoint.
#[derive(Clone, Debug, Default)]
pub struct Images(pub Vec<Image>);

impl Images {
    pub(crate) fn keys(&self) -> Vec<ImageKey> {
        self.0.iter().map(|image| image.key.clone()).collect()
    }

    pub(crate) fn overrides(&self) -> Option<&dyn Overrides> {
        (!self.0.is_empty()).then_some(self)
    }
}

impl Overrides for Images {
    fn at(&self, position: u32) -> Result<Option<&[bf16]>, ForwardError> {
        let image = self.0.get(self.0.partition_point(|image| image.key.tokens.end <= position as usize));
        image.and_then(|image| Some(image.row(image.positions.binary_search(&position).ok()?))).transpose()
    }
}
