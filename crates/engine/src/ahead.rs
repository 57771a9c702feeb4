//! Working ahead: computing, while the engine has nothing else to do, prompts that clients are expected to send.
//!
//! Such work is no sequence. It samples nothing, counts as no load, and gives up its blocks to the cache as soon as a
//! request arrives, so the most that it costs anyone is the rest of one short step.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvloom_cache::Demand;
use kvloom_model::Backend;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::checkpoints::Checkpoints;
use crate::config::EngineInfo;
use crate::export::Exported;
use crate::exporter::Exporter;
use crate::request::{Request, SubmitError};
use crate::sequence::check;
use crate::store::KvStore;
use crate::strand::Strand;

/// The tokens in a step. It takes little longer than one of decoding, which reads all the weights too.
const STEP_TOKENS: usize = 16;
/// The most prompts that wait. Beyond that the oldest is dropped.
const MOST_WAITING: usize = 64;
/// After this long without a step, a prompt's client has come back already, or its start has left the cache.
const PATIENCE: Duration = Duration::from_secs(60);

/// The start of a prompt that a client is expected to send, ready for [`crate::Scheduler::expect`].
pub struct Expected {
    /// Whole blocks.
    strand: Strand,
    exporter: Option<Exporter>,
    /// When it arrived, or last had a step.
    waiting_since: Instant,
}

impl Expected {
    /// Takes the tokens, the salt and the exports of `request`, which must have no spans or images. The channel closes
    /// when the work ends or is dropped.
    pub fn new(
        mut request: Request,
        info: &EngineInfo,
        now: Instant,
    ) -> Result<(Self, Option<UnboundedReceiver<Exported>>), SubmitError> {
        request.prompt.truncate(request.prompt.len() / info.block_size * info.block_size);
        check(&request, info)?;
        let (exporter, exports) = Exporter::new(&request, info).unzip();
        let strand = Strand::new(request.chain(info), Checkpoints::new(&info.cache, request.prompt.len()));
        Ok((Self { strand, exporter, waiting_since: now }, exports))
    }

    /// Returns how many tokens it computed. With none, it has nothing left to do, or no room.
    fn step(&mut self, info: &EngineInfo, store: &KvStore, backend: &mut dyn Backend) -> usize {
        let (strand, budget) = (&mut self.strand, STEP_TOKENS.min(info.max_num_batched_tokens));
        let (len, mut trie) = (strand.len(), store.trie());
        let demand = Demand { step: budget, ..Demand::up_to(len) };
        if strand.reserve(&mut trie, len, demand).is_none() || strand.computed == len {
            return 0;
        }
        let tokens = strand.schedule(&mut trie, (strand.computed..len).take(budget));
        drop(trie);
        if let Err(error) = backend.forward(strand.chunk(usize::MAX).as_slice(), &|_, _| {}) {
            tracing::error!("a forward pass failed: {error}");
            store.trie().withdraw(vec![strand.take_table()]);
            return 0;
        }
        let mut trie = store.trie();
        strand.settle(&mut trie);
        strand.advance(&mut trie);
        tokens
    }

    /// Leaves in the cache what it takes to go on from here.
    fn release(&mut self, store: &KvStore) {
        let mut trie = store.trie();
        self.strand.checkpoint_end(&mut trie);
        trie.release(&mut self.strand.take_table());
        drop(trie);
        store.end_idle_work();
    }

    fn end(mut self, store: &Arc<KvStore>) {
        self.strand.checkpoint_end(&mut store.trie());
        self.exporter.take().into_iter().for_each(|exporter| exporter.end(store, &self.strand));
        self.release(store);
    }
}

/// The expected prompts, oldest first. Only the first may hold blocks.
#[derive(Default)]
pub(crate) struct Ahead(VecDeque<Expected>);

impl Ahead {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn add(&mut self, expected: Expected, store: &KvStore) {
        if self.0.len() == MOST_WAITING {
            self.give_way(store);
            self.0.pop_front();
        }
        self.0.push_back(expected);
    }

    pub(crate) fn give_way(&mut self, store: &KvStore) {
        self.0.front_mut().into_iter().for_each(|first| first.release(store));
    }

    /// Gives the oldest prompt a step, or ends it. Returns how many tokens that computed.
    pub(crate) fn step(
        &mut self,
        info: &EngineInfo,
        store: &Arc<KvStore>,
        backend: &mut dyn Backend,
        now: Instant,
    ) -> usize {
        let Some(mut first) = self.0.pop_front() else { return 0 };
        let is_stale = now.saturating_duration_since(first.waiting_since) > PATIENCE;
        let may_run = !is_stale && store.begin_idle_work();
        let tokens = if may_run { first.step(info, store, backend) } else { 0 };
        if tokens == 0 || first.strand.computed == first.strand.len() {
            first.end(store);
        } else {
            self.0.push_front(Expected { waiting_since: now, ..first });
        }
        tokens
    }
}
