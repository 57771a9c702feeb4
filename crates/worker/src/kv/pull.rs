//! The decode side of a transfer.

use std::io;

use kvloom_engine::Import;

use super::handshake::Offer;
use super::wire::Wire;
use crate::State;

/// A prefill worker's lease, which dropping this ends: even a request that is refused, or needs no block, frees it.
pub(crate) struct Source {
    offer: Offer,
    wire: Option<Wire>,
    dialled: bool,
}

impl Source {
    pub(crate) fn new(offer: Offer) -> Self {
        Self { offer, wire: None, dialled: false }
    }

    /// Adds to `import` those of its missing blocks that the lease has. After a failure it does nothing.
    pub(super) async fn pull(&mut self, state: &State, import: &mut Import) {
        let before = import.missing().len();
        if let Err(error) = self.try_pull(state, import).await {
            let Offer { remote_host, remote_port, .. } = &self.offer;
            tracing::warn!("cannot pull KV from {remote_host:?} port {remote_port}, so computing it: {error}");
            state.metrics.kv.failed_pulls.inc();
        }
        state.metrics.kv.pulled_blocks.inc_by((before - import.missing().len()) as u64);
    }

    async fn try_pull(&mut self, state: &State, import: &mut Import) -> io::Result<()> {
        if !std::mem::replace(&mut self.dialled, true) {
            let mut wire = claim(&self.offer).await?;
            wire.greet(state.engine.kv_format()).await.map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
                    io::Error::other("the lease has ended")
                }
                _ => error,
            })?;
            self.wire = Some(wire);
        }
        let Some(mut wire) = self.wire.take() else { return Ok(()) };
        wire.send_hashes(import.missing()).await?;
        let mut block = Vec::new();
        for _ in 0..wire.receive_count(import.missing().len()).await? {
            block.resize(import.block_bytes(), 0);
            wire.receive(&mut block).await?;
            import.add(&block).map_err(|_| io::Error::other("a block's values are not finite"))?;
        }
        self.wire = Some(wire);
        Ok(())
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        if !self.dialled {
            let offer = self.offer.clone();
            tokio::spawn(async move { claim(&offer).await.map(drop) });
        }
    }
}

/// Ties the lease to a new connection.
async fn claim(offer: &Offer) -> io::Result<Wire> {
    let mut wire = Wire::connect(&offer.remote_host, offer.remote_port).await?;
    wire.send_text(&offer.kvloom_lease).await?;
    Ok(wire)
}
