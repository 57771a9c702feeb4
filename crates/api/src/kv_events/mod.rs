//! KV events: what vLLM, SGLang and kvloom publish over ZeroMQ as blocks enter and leave their caches.

mod address;
mod decode;
mod encode;
mod frames;

pub use address::{Address, BadAddress};
pub use decode::{DecodeError, MAX_PAYLOAD_BYTES};
pub use frames::{Message, ReplayReply, replay_request, replay_start};

/// The payload of one message.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// Seconds since 1970.
    pub time: f64,
    pub events: Vec<Event>,
    /// The data-parallel rank whose cache this is.
    pub rank: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Stored(Stored),
    Removed(Removed),
    Cleared,
}

/// Consecutive blocks of one sequence. A hash means something only to the engine that made it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stored {
    pub hashes: Vec<u64>,
    pub parent: Option<u64>,
    /// Empty when known blocks are copied to another medium.
    pub tokens: Vec<u32>,
    pub block_size: usize,
    pub medium: Option<String>,
    pub lora_name: Option<String>,
    pub cache_salt: Option<String>,
    /// The first block whose KV depends on more than its tokens, as on an image. It is read, never written.
    pub first_with_media: Option<usize>,
    /// The images in the blocks, block by block. They are written, never read.
    pub images: Vec<ImageInBlock>,
    /// A model that mixes kinds of attention has a cache for each group of layers.
    pub group: Option<u32>,
    pub attention_kind: Option<String>,
    /// The tokens that the group's layers attend to, if they slide.
    pub sliding_window: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageInBlock {
    /// The block's index in its event.
    pub block: usize,
    pub hash: String,
    /// Where the image's tokens start, counted from the start of the block.
    pub offset: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Removed {
    pub hashes: Vec<u64>,
    pub medium: Option<String>,
    pub group: Option<u32>,
}

/// What events call a block whose hash is `digest`: its last eight bytes.
pub fn short_hash(digest: &[u8]) -> u64 {
    digest.iter().fold(0, |hash, &byte| hash << 8 | u64::from(byte))
}
