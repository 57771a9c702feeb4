//! What becomes of a request's KV once it is computed: prompts and replies are stored on disk, and prompts leased.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use kvloom_api::Usage;
use kvloom_engine::{DiskTier, Export, Exported, Exports};
use serde_json::{Map, Value};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinHandle;

use super::handshake;
use super::lease::Grant;
use crate::State;
use crate::plan::{Plan, PlannedPrompt};

/// The longest that the end of a reply waits for the disk.
const DISK_WAIT: Duration = Duration::from_secs(10);

/// What a request's prompts are kept for.
#[derive(Clone, Copy)]
pub(crate) struct Keeping {
    on_disk: bool,
    /// How many of the first prompts.
    leased: usize,
}

impl Keeping {
    pub(crate) fn of(state: &State, plan: &Plan) -> Self {
        let on_disk = state.options.disk.is_some();
        if state.options.channel.is_none() || !handshake::wants_lease(&plan.request, on_disk) {
            return Self { on_disk, leased: 0 };
        }
        // The leased prompts of a batch must leave its longest sequence room to run.
        let info = state.engine.info();
        let held = |prompt: &PlannedPrompt, tokens: usize| {
            // With spans, a prompt holds the KV of sliding layers for all its tokens.
            info.blocks_for(tokens).max(if prompt.spans.is_empty() { 0 } else { tokens.div_ceil(info.block_size) })
        };
        let longest = plan.prompts.iter().map(|prompt| held(prompt, most_tokens_held(prompt))).max().unwrap_or(0);
        let room = info.num_blocks.saturating_sub(longest);
        let blocks = plan.prompts.iter().map(|prompt| held(prompt, prompt.info.token_ids.len()));
        let left = blocks.scan(room, |room, blocks| room.checked_sub(blocks).map(|left| *room = left));
        let alone = plan.prompts.len() == 1;
        Self { on_disk, leased: if alone { 1 } else { left.count() } }
    }

    pub(crate) fn exports(self, prompt: usize) -> Exports {
        Exports { reusable: self.on_disk, prompt: prompt < self.leased }
    }
}

/// A span's source is held beside its copy.
fn most_tokens_held(prompt: &PlannedPrompt) -> usize {
    prompt.info.token_ids.len() * if prompt.spans.is_empty() { 1 } else { 2 } + prompt.max_tokens
}

/// The work of keeping, which runs beside the generation. If this is dropped, storing goes on and the lease ends.
pub(crate) struct Keeper {
    state: Arc<State>,
    task: JoinHandle<Option<Grant>>,
    reached_at: Option<IpAddr>,
}

impl Keeper {
    /// `prompts` has the exports of each prompt that is kept, and its length.
    pub(crate) fn start(
        state: &Arc<State>,
        prompts: Vec<(UnboundedReceiver<Exported>, usize)>,
        reached_at: Option<IpAddr>,
    ) -> Option<Self> {
        (!prompts.is_empty()).then(|| Self {
            state: state.clone(),
            task: tokio::spawn(keep(state.clone(), prompts)),
            reached_at,
        })
    }

    /// Waits until the prompts and replies are on disk, so that whoever hears the end of the reply finds them there. Returns the
    /// reply's `kv_transfer_params`.
    pub(crate) async fn finish(self, usage: Usage) -> Option<Map<String, Value>> {
        let grant = tokio::time::timeout(DISK_WAIT, self.task).await.ok()?.ok()??;
        let channel = self.state.options.channel.as_ref()?;
        Some(handshake::offer(grant, channel.host(self.reached_at), channel.address.port(), usage))
    }
}

async fn keep(state: Arc<State>, prompts: Vec<(UnboundedReceiver<Exported>, usize)>) -> Option<Grant> {
    let mut grant = None;
    // Prompts end in any order, and an export that is left unread holds blocks that another prompt may need.
    let mut exports = stream::select_all(prompts.into_iter().map(|(mut exports, tokens)| {
        stream::poll_fn(move |context| exports.poll_recv(context)).map(move |exported| (exported, tokens))
    }));
    while let Some((exported, tokens)) = exports.next().await {
        match exported {
            Exported::Reusable(export) => store(&state, state.options.disk.clone()?, export).await,
            Exported::Prompt(export) => {
                let leases = &state.options.channel.as_ref()?.leases;
                grant
                    .get_or_insert_with(|| leases.grant(state.engine.clone(), state.metrics.clone()))
                    .add(export, tokens);
            }
        }
    }
    grant
}

async fn store(state: &State, disk: Arc<DiskTier>, blocks: Export) {
    match tokio::task::spawn_blocking(move || disk.save(&blocks)).await.unwrap_or_else(|panic| Err(panic.into())) {
        Ok(blocks) => _ = state.metrics.kv.stored_blocks.inc_by(blocks as u64),
        Err(error) => {
            // A full disk fails every request, so only the 1st, 2nd, 4th… failure is logged.
            let failures = state.metrics.kv.failed_stores.inc() + 1;
            if failures.is_power_of_two() {
                tracing::warn!(failures, "cannot store KV in --kv-cache-dir: {error}");
            }
        }
    }
}
