//! Images' embeddings on the side channel. They need no lease: they are served from the encoder's cache, to whoever
//! knows their hash, and one that has been evicted is encoded again.

use std::io;

use kvloom_engine::{Embeddings, Encoder, ImageHash};

use super::wire::Wire;

pub(super) const PROTOCOL: &str = "kvloom-ec/1";

/// The image that a connection's first text asks for, if it asks for one.
pub(super) fn asked_for(opening: &str) -> Option<ImageHash> {
    hex::decode(opening.strip_prefix(PROTOCOL)?.trim_start()).ok()?.try_into().ok()
}

pub(super) async fn serve(mut wire: Wire, hash: ImageHash, encoders: &[Encoder]) -> io::Result<()> {
    let held = encoders.iter().find_map(|encoder| encoder.cached(&hash));
    let content = held.as_ref().map(Embeddings::to_bytes).unwrap_or_default();
    wire.send_count(content.len()).await?;
    wire.send(&content).await
}
