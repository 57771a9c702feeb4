//! Other workers that may have an image's embeddings, and pulling from them.

use std::net::IpAddr;
use std::{fmt, io};

use kvloom_api::Request;
use kvloom_engine::{Embeddings, ImageHash};
use serde::Deserialize;
use serde_json::{Value, json};

use super::embeddings::PROTOCOL;
use super::wire::Wire;
use super::{KvChannel, Offer};

/// A side channel that may have an image's embeddings.
#[derive(Deserialize)]
pub(crate) struct Holder {
    peer_host: String,
    peer_port: u16,
}

impl Holder {
    /// One entry of `ec_transfer_params`.
    pub(crate) fn describe(channel: &KvChannel, reached_at: Option<IpAddr>, embeddings: &Embeddings) -> Value {
        let (host, port, bytes) = (channel.host(reached_at), channel.address.port(), embeddings.byte_len());
        json!({"peer_host": host, "peer_port": port, "size_bytes": bytes, "protocol": PROTOCOL})
    }

    /// The encoder, and then the prefill worker, which needed the same embeddings for the prompt's last block. Another
    /// kind of engine's entry names no protocol of ours, and is never dialled.
    pub(crate) fn named_in(request: &Request, hash: &ImageHash) -> Vec<Holder> {
        let entry = request.media.ec_transfer_params.as_ref().and_then(|params| params.get(&hex::encode(hash)));
        let encoder =
            entry.filter(|entry| entry["protocol"] == PROTOCOL).and_then(|entry| Self::deserialize(entry).ok());
        let prefiller =
            Offer::of(request).map(|offer| Self { peer_host: offer.remote_host, peer_port: offer.remote_port });
        encoder.into_iter().chain(prefiller).collect()
    }

    pub(crate) async fn pull(&self, hash: &ImageHash, bytes: usize) -> io::Result<Embeddings> {
        let mut wire = Wire::connect(&self.peer_host, self.peer_port).await?;
        wire.send_text(&format!("{PROTOCOL} {}", hex::encode(hash))).await?;
        if wire.receive_count(bytes).await? != bytes {
            return Err(io::Error::other("it does not have them"));
        }
        let mut content = vec![0; bytes];
        wire.receive(&mut content).await?;
        Embeddings::from_bytes(&content).ok_or_else(|| io::Error::other("their values are not finite"))
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} port {}", self.peer_host, self.peer_port)
    }
}
