//! The source's side of a pull from its cache: memory first, then disk.
//!
//! The peer names a chain by its salt and tokens, and gets only blocks of that chain. Blocks are held from eviction
//! only while they are being sent.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use kvloom_engine::{BlockHash, Chain};
use tokio::task::spawn_blocking;

use super::handover::Record;
use super::tickets::Tickets;
use super::wire::{PULL_PATIENCE, Pace, Wire, WireChain};
use crate::State;

pub(super) const PROTOCOL: &str = "kvloom-pull/1";
/// How long the peer may be silent while no block is held for it. It may be waiting for room in its own pool.
const IDLE_PATIENCE: Duration = Duration::from_secs(15);

/// The ticket in a connection's first text, if that opens a pull.
pub(super) fn ticket_in(opening: &str) -> Option<&str> {
    opening.strip_prefix(PROTOCOL).map(str::trim_start)
}

/// The blocks of `chain` after which this rank could have a peer resume. It looks at the disk, so it blocks.
pub(super) fn depth(state: &State, chain: &Chain) -> usize {
    state.engine.store().exportable(chain, |name| state.options.disk.as_ref().is_some_and(|disk| disk.has(name)))
}

pub(super) async fn serve(mut wire: Wire, ticket: &str, tickets: &Tickets) -> io::Result<()> {
    let Some((permit, _serving)) = tickets.admit(ticket) else { return Ok(()) };
    let ranks: Arc<[_]> = permit.ranks.iter().filter_map(Weak::upgrade).collect();
    let Some(format) = ranks.first().map(|first| first.engine.kv_format().clone()) else { return Ok(()) };
    wire.greet(&format).await?;
    wire.send_json(&permit.offer.as_deref().map(Record::to_wire)).await?;
    loop {
        wire.patience = IDLE_PATIENCE;
        let (chain, ranks, block_size) = (wire.receive_json::<WireChain>().await?, ranks.clone(), format.block_size);
        let look_up = move || {
            let chain = chain.hashed(block_size);
            let depths = ranks.iter().map(|state| (state.clone(), depth(state, &chain)));
            (depths.max_by_key(|&(_, blocks)| blocks).expect("there is a rank"), chain)
        };
        let ((state, blocks), chain) = spawn_blocking(look_up).await?;
        wire.send_count(blocks).await?;
        let wanted = wire.receive_hashes().await?;
        if !wanted.is_empty() {
            wire.patience = PULL_PATIENCE;
            send_blocks(&mut wire, &state, &chain, blocks, wanted).await?;
        }
    }
}

/// Fails, which closes the connection, at the first block that is gone or that resuming after `blocks` does not take.
async fn send_blocks(
    wire: &mut Wire,
    state: &State,
    chain: &Chain,
    blocks: usize,
    wanted: Vec<BlockHash>,
) -> io::Result<()> {
    let store = state.engine.store();
    let (mut sizes, export): (HashMap<_, _>, _) = (store.needed(chain, blocks).collect(), store.export(chain, blocks));
    let in_memory: HashMap<_, _> = export.hashes().iter().copied().zip(0..).collect();
    let (mut block, mut pace) = (Vec::new(), Pace::start());
    for hash in wanted {
        let bytes = sizes.remove(&hash).ok_or(io::ErrorKind::PermissionDenied)?;
        if let Some(&index) = in_memory.get(&hash) {
            export.read(index, &mut block);
        } else {
            let disk = state.options.disk.clone().ok_or(io::ErrorKind::NotFound)?;
            block.resize(bytes, 0);
            let read = move || disk.read(hash, &mut block).then_some(block);
            block = spawn_blocking(read).await?.ok_or(io::ErrorKind::NotFound)?;
        }
        state.metrics.kv.served_blocks.inc();
        wire.send(&block).await?;
        pace.moved(bytes)?;
    }
    Ok(())
}
