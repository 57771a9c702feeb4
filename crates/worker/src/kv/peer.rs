//! Pulling from a peer's cache, with a ticket that a router has got from that peer.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvloom_api::Request;
use kvloom_api::kv_routes::{SOURCE_PARAM, Ticket};
use kvloom_engine::Chain;
use serde::Deserialize;

use super::gather::{reusable_tokens, room_for};
use super::handover::WireRecord;
use super::supply::PROTOCOL;
use super::wire::{PULL_PATIENCE, Pace, Wire, WireChain};
use crate::State;

/// A peer, which is dialled only when something is wanted of it.
pub(super) struct Peer {
    host: String,
    port: u16,
    ticket: String,
    wire: Option<Wire>,
}

impl Peer {
    /// `None` if the ticket names no host.
    pub(super) fn new(Ticket { remote_host, remote_port, kvloom_ticket }: Ticket) -> Option<Self> {
        Some(Self { host: remote_host?, port: remote_port, ticket: kvloom_ticket, wire: None })
    }

    /// Another kind of engine's source has no ticket, and is never dialled.
    pub(super) fn named_in(request: &Request) -> Option<Self> {
        Self::new(Ticket::deserialize(request.kv_transfer_params.as_ref()?.get(SOURCE_PARAM)?).ok()?)
    }

    /// What the peer has offered under the ticket.
    pub(super) async fn offer(&mut self, state: &State) -> Result<WireRecord, String> {
        let offer = self.dial(state).await.and_then(|(wire, offer)| {
            self.wire = Some(wire);
            offer.ok_or_else(|| io::Error::other("the ticket is no offer's grant"))
        });
        offer.map_err(|error| self.failure(state, &error))
    }

    /// Brings in what the peer has of `chain` beyond the cache, waiting for room for at most `patience`. The blocks
    /// that arrive before a failure stay cached.
    pub(super) async fn pull(&mut self, state: &State, chain: &Arc<Chain>, patience: Duration) -> Result<(), String> {
        self.try_pull(state, chain, patience).await.map_err(|error| self.failure(state, &error))
    }

    async fn try_pull(&mut self, state: &State, chain: &Arc<Chain>, patience: Duration) -> io::Result<()> {
        let (store, metrics, began) = (state.engine.store(), &state.metrics.kv, Instant::now());
        if store.matched(chain) == chain.reusable().len() {
            return Ok(());
        }
        let mut wire = match self.wire.take() {
            Some(wire) => wire,
            None => self.dial(state).await?.0,
        };
        wire.send_json(&WireChain::of(&chain.resuming_after(chain.reusable().len()))).await?;
        let blocks = wire.receive_count(chain.reusable().len()).await?;
        let asking = began.elapsed();
        match room_for(state, chain, blocks, patience).await {
            Some(mut import) => {
                let (before, began) = (reusable_tokens(state, chain), Instant::now());
                let (mut block, mut pace) = (Vec::new(), Pace::start());
                wire.send_hashes(import.missing()).await?;
                while !import.missing().is_empty() {
                    block.resize(import.block_bytes(), 0);
                    wire.receive(&mut block).await?;
                    import.add(&block).map_err(|_| io::Error::other("a block's values are not finite"))?;
                    metrics.pulled_blocks.inc();
                    pace.moved(block.len())?;
                }
                metrics.pulls.note(reusable_tokens(state, chain).saturating_sub(before), asking + began.elapsed());
            }
            None if store.matched(chain) < blocks => return Err(io::Error::other("this engine has no room")),
            None => wire.send_hashes(&[]).await?,
        }
        self.wire = Some(wire);
        Ok(())
    }

    async fn dial(&self, state: &State) -> io::Result<(Wire, Option<WireRecord>)> {
        let mut wire = Wire::connect_with(PULL_PATIENCE, &self.host, self.port).await?;
        wire.send_text(&format!("{PROTOCOL} {}", self.ticket)).await?;
        wire.greet(state.engine.kv_format()).await?;
        let offer = wire.receive_json().await?;
        Ok((wire, offer))
    }

    /// Counts and logs a failure, and returns its description.
    fn failure(&self, state: &State, error: &io::Error) -> String {
        let cause = match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                "it has stopped, no longer has the blocks, or does not know the ticket".to_owned()
            }
            _ => error.to_string(),
        };
        let message = format!("cannot pull KV from {:?} port {}: {cause}", self.host, self.port);
        tracing::warn!("{message}");
        state.metrics.kv.failed_pulls.inc();
        message
    }
}
