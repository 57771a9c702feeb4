//! Sends a sequence's KV to its request's reader, as each part of it is ready.

use std::sync::Arc;

use kvloom_cache::Chain;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::config::EngineInfo;
use crate::export::{Exported, Exports};
use crate::request::Request;
use crate::store::{Export, KvStore};
use crate::strand::Strand;

pub(crate) struct Exporter {
    wanted: Exports,
    repaired: Option<Chain>,
    /// The blocks before the checkpoint that another engine goes on from, if it needs one.
    checkpoint: Option<usize>,
    /// The blocks of the prompt, once they have been sent.
    sent: Option<usize>,
    block_size: usize,
    sender: UnboundedSender<Exported>,
}

impl Exporter {
    pub(crate) fn new(request: &Request, info: &EngineInfo) -> Option<(Self, UnboundedReceiver<Exported>)> {
        let wanted = Some(request.exports).filter(|wanted| wanted.reusable || wanted.prompt)?;
        let (sender, receiver) = unbounded_channel();
        let repaired = wanted.prompt.then(|| request.repaired_chain(info)).flatten();
        let checkpoint = info.handover_checkpoint(request.prompt.len()).filter(|_| wanted.prompt && repaired.is_none());
        Some((Self { wanted, repaired, checkpoint, sent: None, block_size: info.block_size, sender }, receiver))
    }

    /// The tokens that the prompt may take from the cache. It must not skip the checkpoint that it hands over.
    pub(crate) fn reusable(&self) -> usize {
        self.checkpoint.filter(|_| self.sent.is_none()).map_or(usize::MAX, |blocks| blocks * self.block_size)
    }

    /// Whether it has yet to send a copy of the whole prompt, sliding blocks and all.
    pub(crate) fn needs_whole(&self) -> bool {
        self.repaired.is_some() && self.sent.is_none()
    }

    pub(crate) fn span(&self, store: &Arc<KvStore>, span: &Strand) {
        if self.wanted.reusable {
            self.send(Exported::Reusable(Export::new(store, &span.table, span.chain.hashes(), true)));
        }
    }

    /// Only the first call counts.
    pub(crate) fn prompt(&mut self, store: &Arc<KvStore>, prompt: &Strand, len: usize) {
        if self.sent.is_some() {
            return;
        }
        if self.wanted.prompt {
            let hashes = self.repaired.as_ref().map_or(prompt.chain.within(len.min(self.reusable())), Chain::hashes);
            self.send(Exported::Prompt(Export::new(store, &prompt.table, hashes, false)));
        }
        self.blocks(store, prompt, len);
    }

    /// The last to go, if the strand has computed a block that was not sent with its prompt.
    pub(crate) fn end(mut self, store: &Arc<KvStore>, strand: &Strand) {
        if strand.final_within(strand.computed).len() > self.sent.unwrap_or(0) {
            self.blocks(store, strand, strand.computed);
        }
    }

    fn blocks(&mut self, store: &Arc<KvStore>, strand: &Strand, tokens: usize) {
        let hashes = strand.final_within(tokens);
        self.sent = Some(hashes.len());
        if self.wanted.reusable {
            self.send(Exported::Reusable(Export::new(store, &strand.table, hashes, true)));
        }
    }

    fn send(&self, exported: Exported) {
        // If nobody listens any more, the export is dropped and its blocks are free.
        _ = self.sender.send(exported);
    }
}
