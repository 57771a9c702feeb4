//! What an encoder makes of an image, and the hash that it is kept under.

use std::sync::Arc;

use kvloom_model::bf16;

/// Names everything that an image's embeddings depend on.
pub type ImageHash = [u8; 32];

/// An encoder's output for one image, token by token. Clones share it.
#[derive(Clone, PartialEq)]
pub struct Embeddings(pub(super) Arc<[bf16]>);

impl Embeddings {
    /// Reads what another encoder made. `None` if a value is not finite.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let values: Arc<[bf16]> = bytes.as_chunks().0.iter().copied().map(bf16::from_le_bytes).collect();
        values.iter().all(|value| value.is_finite()).then_some(Self(values))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.iter().flat_map(|value| value.to_le_bytes()).collect()
    }

    pub fn byte_len(&self) -> usize {
        size_of_val(&*self.0)
    }
}
