//! Bringing a request's KV into the cache before it runs.

use std::sync::Arc;
use std::time::Duration;

use kvloom_engine::{BlockHash, Chain, DiskTier, Import};

use super::pull::Source;
use crate::State;
use crate::plan::Plan;

/// How long a request waits for room in a full pool before it gives up on fetching, and how often it looks.
const ROOM_WAIT: Duration = Duration::from_secs(10);
const ROOM_POLL: Duration = Duration::from_millis(5);

/// Fetches what the cache lacks from the prefill worker and from disk. Returns whether the request may run, which it
/// may not if less of it is then cached than its `cache_hit_threshold` asks.
pub(crate) async fn gather(state: &State, plan: &Plan, mut source: Option<Source>) -> bool {
    let (request, disk) = (&plan.request, state.options.disk.as_ref());
    let threshold = request.cache_hit_threshold.unwrap_or(0.0);
    // Scoring a prompt computes all of it anyway.
    if request.options.prompt_logprobs.is_some() || (source.is_none() && disk.is_none() && threshold == 0.0) {
        return threshold == 0.0;
    }
    let (block_size, mut cached, mut total) = (state.engine.info().block_size, 0, 0);
    for prompt in &plan.prompts {
        let salt = request.options.cache_salt.as_deref();
        let chain = Arc::new(Chain::new(block_size, salt, prompt.info.token_ids.to_vec()));
        if let Some(source) = &mut source
            && let Some(mut import) = room_for(state, &chain, |_| true).await
        {
            source.pull(state, &mut import).await;
        }
        if let Some(disk) = disk
            && let Some(import) = room_for(state, &chain, |first| disk.has(first)).await
        {
            load(state, disk.clone(), import).await;
        }
        cached += state.engine.store().matched(&chain) * block_size;
        total += chain.tokens().len();
    }
    cached as f64 >= threshold * total as f64
}

/// An import, if a block is missing and `available` says that the first such can be had.
async fn room_for(state: &State, chain: &Arc<Chain>, available: impl FnOnce(&BlockHash) -> bool) -> Option<Import> {
    let store = state.engine.store();
    chain.reusable().get(store.matched(chain)).filter(|first| available(first))?;
    let wait = async {
        loop {
            match store.import(chain) {
                Some(import) => return import,
                None => tokio::time::sleep(ROOM_POLL).await,
            }
        }
    };
    tokio::time::timeout(ROOM_WAIT, wait).await.ok()
}

async fn load(state: &State, disk: Arc<DiskTier>, mut import: Import) {
    let loaded = tokio::task::spawn_blocking(move || disk.load(&mut import)).await;
    state.metrics.kv.loaded_blocks.inc_by(loaded.unwrap_or(0) as u64);
}
