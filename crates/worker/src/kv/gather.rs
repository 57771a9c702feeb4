//! Bringing a request's KV into the cache before it runs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvloom_engine::{Chain, DiskTier, Import};

use super::handshake::wants_lease;
use super::peer::Peer;
use super::pull::Source;
use crate::State;
use crate::plan::Plan;
use crate::submit::engine_request;

/// How long a request waits for room in a full pool before it gives up on fetching, and how often it looks.
const ROOM_WAIT: Duration = Duration::from_secs(10);
const ROOM_POLL: Duration = Duration::from_millis(5);

/// Fetches what the cache lacks from the prefill worker, from disk and from a peer. Returns whether the request may run,
/// which it may not if less of it is then cached than its `cache_hit_threshold` asks.
pub(crate) async fn gather(state: &State, plan: &Plan, mut source: Option<Source>) -> bool {
    let (request, disk) = (&plan.request, state.options.disk.as_ref());
    let threshold = request.cache_hit_threshold.unwrap_or(0.0);
    let mut peer = Peer::named_in(request);
    let has_nowhere_to_look = source.is_none() && peer.is_none() && disk.is_none();
    // Scoring a prompt computes all of it anyway.
    if request.options.prompt_logprobs.is_some() || (has_nowhere_to_look && threshold == 0.0) {
        return threshold == 0.0;
    }
    // An urgent request gets room sooner from the scheduler, which preempts for it.
    let patience = if request.options.priority < 0 { Duration::ZERO } else { ROOM_WAIT };
    let (info, mut cached, mut total) = (state.engine.info(), 0, 0);
    for prompt in &plan.prompts {
        let sequence = engine_request(state, plan, prompt, 0);
        if let Some(source) = &mut source
            && let chain = Arc::new(sequence.repaired_chain(info).unwrap_or_else(|| sequence.chain(info)))
            && let Some(mut import) = room_for(state, &chain, state.engine.store().handover(&chain), patience).await
        {
            source.pull(state, &mut import).await;
        }
        let mut fetch = async |chain: Chain| {
            let chain = Arc::new(chain);
            if let Some(disk) = disk {
                load(state, disk, &chain, patience).await;
            }
            if let Some(holder) = &mut peer {
                // A prefill leg cannot resume beyond the checkpoint that it has to hand over.
                let cut = || Arc::new(chain.resuming_after(state.engine.store().handover(&chain)));
                let wanted = if wants_lease(request, disk.is_some()) { cut() } else { chain.clone() };
                if holder.pull(state, &wanted, patience).await.is_err() {
                    peer = None;
                }
            }
            reusable_tokens(state, &chain)
        };
        let resumed = fetch(sequence.chain(info)).await;
        cached += resumed;
        for chain in Vec::from_iter(sequence.span_chains(resumed, info)) {
            cached += fetch(chain).await;
        }
        total += sequence.prompt.len();
    }
    cached as f64 >= threshold * total as f64
}

/// The tokens of `chain` that need no computing.
pub(super) fn reusable_tokens(state: &State, chain: &Chain) -> usize {
    tokens_in(chain, state.engine.store().matched(chain))
}

/// The tokens in the first `blocks` blocks of `chain`. A span's start token does not count.
pub(super) fn tokens_in(chain: &Chain, blocks: usize) -> usize {
    (blocks * chain.block_size()).min(chain.tokens().len().saturating_sub(1))
}

/// An import of what resuming after `blocks` blocks takes, unless the cache reaches that far already.
pub(super) async fn room_for(state: &State, chain: &Arc<Chain>, blocks: usize, patience: Duration) -> Option<Import> {
    let store = Some(state.engine.store()).filter(|store| store.matched(chain) < blocks)?;
    let wait = async {
        loop {
            match store.import(chain, blocks) {
                Some(import) => return import,
                None => tokio::time::sleep(ROOM_POLL).await,
            }
        }
    };
    tokio::time::timeout(patience, wait).await.ok()
}

async fn load(state: &State, disk: &Arc<DiskTier>, chain: &Arc<Chain>, patience: Duration) {
    let (store, folder, wanted) = (state.engine.store().clone(), disk.clone(), chain.clone());
    let blocks = tokio::task::spawn_blocking(move || store.reachable(&wanted, |name| folder.has(name))).await;
    let Some(mut import) = room_for(state, chain, blocks.unwrap_or(0), patience).await else { return };
    let (disk, before, began) = (disk.clone(), reusable_tokens(state, chain), Instant::now());
    let loaded = tokio::task::spawn_blocking(move || disk.load(&mut import)).await;
    state.metrics.kv.loads.note(reusable_tokens(state, chain).saturating_sub(before), began.elapsed());
    state.metrics.kv.loaded_blocks.inc_by(loaded.unwrap_or(0) as u64);
}
