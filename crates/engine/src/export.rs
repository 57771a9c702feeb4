//! Handing a request's KV to whoever stores or transfers it.

use std::sync::Arc;

use kvloom_cache::{BlockHash, Chain};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::config::EngineInfo;
use crate::request::Request;
use crate::store::{Export, KvStore};
use crate::strand::Strand;

/// Which [`Exported`] a request wants.
#[derive(Clone, Copy, Debug, Default)]
pub struct Exports {
    pub reusable: bool,
    pub prompt: bool,
}

pub enum Exported {
    /// KV that other requests could use: the prompt's exact blocks, or a span.
    Reusable(Export),
    /// What another engine needs to carry on with this very request.
    Prompt(Export),
}

pub(crate) struct Exporter {
    wanted: Exports,
    repaired: Option<Chain>,
    sender: UnboundedSender<Exported>,
}

impl Exporter {
    pub(crate) fn new(request: &Request, info: &EngineInfo) -> Option<(Self, UnboundedReceiver<Exported>)> {
        let wanted = Some(request.exports).filter(|wanted| wanted.reusable || wanted.prompt)?;
        let (sender, receiver) = unbounded_channel();
        let repaired = wanted.prompt.then(|| request.repaired_chain(info)).flatten();
        Some((Self { wanted, repaired, sender }, receiver))
    }

    pub(crate) fn span(&self, store: &Arc<KvStore>, span: &Strand) {
        if self.wanted.reusable {
            self.send(Exported::Reusable, store, span, span.chain.hashes());
        }
    }

    /// The last to go.
    pub(crate) fn prompt(self, store: &Arc<KvStore>, prompt: &Strand, len: usize) {
        let exact = prompt.chain.within(len);
        if self.wanted.prompt {
            self.send(Exported::Prompt, store, prompt, self.repaired.as_ref().map_or(exact, Chain::hashes));
        }
        if self.wanted.reusable {
            self.send(Exported::Reusable, store, prompt, exact);
        }
    }

    fn send(&self, kind: fn(Export) -> Exported, store: &Arc<KvStore>, strand: &Strand, hashes: &[BlockHash]) {
        // If nobody listens any more, the export is dropped and its blocks are free.
        _ = self.sender.send(kind(Export::new(store, &strand.table, hashes)));
    }
}
