//! Working ahead: computing, while the engine has nothing else to do, prompts that clients are expected to send, and then
//! documents that they are expected to cite.
//!
//! Such work is no sequence. It samples nothing, counts as no load, and gives up its blocks to the cache as soon as a
//! request arrives, so the most that it costs anyone is the rest of one short step.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvloom_cache::{CacheGroup, Demand};
use kvloom_model::Backend;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::checkpoints::Checkpoints;
use crate::config::EngineInfo;
use crate::export::Exported;
use crate::exporter::Exporter;
use crate::request::{Request, SubmitError};
use crate::sequence::check;
use crate::spans::span_chain;
use crate::store::KvStore;
use crate::strand::Strand;

/// The tokens in a step. It takes little longer than one of decoding, which reads all the weights too.
const STEP_TOKENS: usize = 16;
/// The most prompts that wait. Beyond that the oldest is dropped.
const MOST_WAITING: usize = 64;
/// After this long without a step, a prompt's client has come back already, or its start has left the cache.
const PATIENCE: Duration = Duration::from_secs(60);

/// The most tokens of documents that wait, however long that takes. Beyond that the oldest is dropped.
const MOST_DOCUMENT_TOKENS: usize = 4 << 20;

/// The start of a prompt that a client is expected to send, or a span, ready for [`crate::Scheduler::expect`].
pub struct Expected {
    /// A prompt's whole blocks, or a span's closed chain.
    strand: Strand,
    exporter: Option<Exporter>,
    /// When it arrived, or last had a step.
    waiting_since: Instant,
}

impl Expected {
    /// Takes the tokens, the salt, the spans and the exports of `request`, which must have no images. Spans are not
    /// repaired ahead, so the work is dropped unless the cache has passed them. The channel closes when the work ends.
    pub fn new(
        mut request: Request,
        info: &EngineInfo,
        now: Instant,
    ) -> Result<(Self, Option<UnboundedReceiver<Exported>>), SubmitError> {
        let len = request.prompt.len() / info.block_size * info.block_size;
        request.spans.iter().try_for_each(|spans| spans.check(request.prompt.len(), info))?;
        let strand = Strand::new(request.chain(info).prefix(len), Checkpoints::new(&info.cache, len));
        request.prompt.truncate(len);
        Self::of(strand, &Request { spans: None, ..request }, info, now)
    }

    /// As [`Self::new`], for all the tokens of `request` as one span.
    pub fn span(
        request: Request,
        info: &EngineInfo,
        now: Instant,
    ) -> Result<(Self, Option<UnboundedReceiver<Exported>>), SubmitError> {
        if info.cache.has(CacheGroup::Recurrent) {
            return Err(SubmitError::RecurrentSpans);
        }
        Self::of(Strand::new(span_chain(&request.prompt, request.salt.as_deref(), info), None), &request, info, now)
    }

    fn of(
        strand: Strand,
        request: &Request,
        info: &EngineInfo,
        now: Instant,
    ) -> Result<(Self, Option<UnboundedReceiver<Exported>>), SubmitError> {
        check(request, info)?;
        let (exporter, exports) = Exporter::new(request, info).unzip();
        Ok((Self { strand, exporter, waiting_since: now }, exports))
    }

    fn is_span(&self) -> bool {
        self.strand.chain.is_whole()
    }

    /// Returns how many tokens it computed. With none, it has nothing left to do, or no room.
    fn step(&mut self, info: &EngineInfo, store: &KvStore, backend: &mut dyn Backend) -> usize {
        let (strand, budget) = (&mut self.strand, STEP_TOKENS.min(info.max_num_batched_tokens));
        let (len, mut trie) = (strand.len(), store.trie());
        let demand = Demand { step: budget, whole: strand.chain.is_whole(), ..Demand::up_to(len) };
        let has_room = strand.reserve(&mut trie, len, demand).is_some();
        if !has_room || !(strand.chain.repairs_end()..len).contains(&strand.computed) {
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

/// What is expected, oldest first. Only the first prompt, or else the first document, may hold blocks.
#[derive(Default)]
pub(crate) struct Ahead {
    prompts: VecDeque<Expected>,
    documents: VecDeque<Expected>,
    document_tokens: usize,
}

impl Ahead {
    pub(crate) fn len(&self) -> usize {
        self.prompts.len() + self.documents.len()
    }

    pub(crate) fn add(&mut self, expected: Expected, store: &KvStore) {
        if self.prompts.is_empty() || self.prompts.len() == MOST_WAITING {
            self.give_way(store);
        }
        if expected.is_span() {
            self.document_tokens += expected.strand.len();
            self.documents.push_back(expected);
        } else {
            self.prompts.push_back(expected);
        }
        if self.prompts.len() > MOST_WAITING {
            self.prompts.pop_front();
        }
        while self.document_tokens > MOST_DOCUMENT_TOKENS {
            self.pop_document();
        }
    }

    fn pop_document(&mut self) -> Option<Expected> {
        self.documents.pop_front().inspect(|document| self.document_tokens -= document.strand.len())
    }

    pub(crate) fn give_way(&mut self, store: &KvStore) {
        self.prompts.front_mut().or(self.documents.front_mut()).into_iter().for_each(|first| first.release(store));
    }

    pub(crate) fn clear(&mut self, store: &KvStore) {
        self.give_way(store);
        *self = Self::default();
    }

    /// Gives the first in line a step, or ends it. Returns how many tokens that computed.
    pub(crate) fn step(
        &mut self,
        info: &EngineInfo,
        store: &Arc<KvStore>,
        backend: &mut dyn Backend,
        now: Instant,
    ) -> usize {
        let Some(mut first) = self.prompts.pop_front().or_else(|| self.pop_document()) else { return 0 };
        let is_stale = !first.is_span() && now.saturating_duration_since(first.waiting_since) > PATIENCE;
        let may_run = !is_stale && store.begin_idle_work();
        let tokens = if may_run { first.step(info, store, backend) } else { 0 };
        if tokens == 0 || first.strand.computed == first.strand.len() {
            first.end(store);
        } else if first.is_span() {
            self.document_tokens += first.strand.len();
            self.documents.push_front(first);
        } else {
            self.prompts.push_front(Expected { waiting_since: now, ..first });
        }
        tokens
    }
}
