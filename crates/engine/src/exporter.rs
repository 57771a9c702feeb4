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
    block_size: usize,
    sender: UnboundedSender<Exported>,
}

impl Exporter {
    pub(crate) fn new(request: &Request, info: &EngineInfo) -> Option<(Self, UnboundedReceiver<Exported>)> {
        let wanted = Some(request.exports).filter(|wanted| wanted.reusable || wanted.prompt)?;
        let (sender, receiver) = unbounded_channel();
        let repaired = wanted.prompt.then(|| request.repaired_chain(info)).flatten();
        let checkpoint =
            info.handover_checkpoint(request.prompt.len()).filter(|_| wanted.prompt && request.spans.is_none());
        Some((Self { wanted, repaired, checkpoint, block_size: info.block_size, sender }, receiver))
    }

    /// The tokens that the prompt may take from the cache. It must not skip the checkpoint that it hands over.
    pub(crate) fn reusable(&self) -> usize {
        self.checkpoint.map_or(usize::MAX, |blocks| blocks * self.block_size)
    }

    pub(crate) fn span(&self, store: &Arc<KvStore>, span: &Strand) {
        if self.wanted.reusable {
            self.send(Exported::Reusable(Export::new(store, &span.table, span.chain.hashes(), true)));
        }
    }

    /// The last to go.
    pub(crate) fn prompt(self, store: &Arc<KvStore>, prompt: &Strand, len: usize) {
        if self.wanted.prompt {
            let hashes = self.repaired.as_ref().map_or(prompt.chain.within(len.min(self.reusable())), Chain::hashes);
            self.send(Exported::Prompt(Export::new(store, &prompt.table, hashes, false)));
        }
        if self.wanted.reusable {
            self.send(Exported::Reusable(Export::new(store, &prompt.table, prompt.chain.within(len), true)));
        }
    }

    fn send(&self, exported: Exported) {
        // If nobody listens any more, the export is dropped and its blocks are free.
        _ = self.sender.send(exported);
    }
}
