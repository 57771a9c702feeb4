//! The chains that one turn of a conversation has left in the cache, or one prefix that many share.

use std::sync::OnceLock;

use kvloom_engine::{BlockHash, Chain, EngineInfo, KvStore};
use serde::{Deserialize, Serialize};

use crate::kv::gather::tokens_in;
use crate::kv::wire::WireChain;

/// It names chains and holds no blocks, so any of them may have been evicted.
pub(crate) struct Record {
    /// The router's name for it.
    pub(super) label: Option<String>,
    /// The prompt and the reply.
    pub(super) line: Chain,
    pub(super) prompt_tokens: usize,
    pub(super) spans: Vec<Chain>,
    /// The likely starts of the next prompt, if the reply comes back in other tokens. Each ends in one token of padding.
    /// They are worked out just after the reply ends.
    rewritten: OnceLock<Vec<Chain>>,
    /// Whether it is a prefix or a span of several conversations.
    pub(super) is_shared: bool,
}

/// A record as it is sent to the engine that pulls it.
#[derive(Deserialize, Serialize)]
pub(in crate::kv) struct WireRecord {
    line: WireChain,
    prompt_tokens: usize,
    spans: Vec<WireChain>,
    rewritten: Vec<WireChain>,
    shared: bool,
}

impl Record {
    pub(super) fn new(label: Option<String>, prompt: Chain, spans: Vec<Chain>) -> Self {
        let prompt_tokens = prompt.tokens().len();
        Self { label, line: prompt, prompt_tokens, spans, rewritten: OnceLock::new(), is_shared: false }
    }

    /// Notes the prompts that are being computed ahead for the conversation's next turn.
    pub(crate) fn expect(&self, requests: &[kvloom_engine::Request], info: &EngineInfo) {
        // A chain's last token is never reusable, and these prompts' last tokens are.
        let padded = |request: &kvloom_engine::Request| {
            let mut chain = request.chain(info);
            chain.push(0);
            chain
        };
        self.rewritten.get_or_init(|| requests.iter().map(padded).collect());
    }

    pub(super) fn rewritten(&self) -> &[Chain] {
        self.rewritten.get().map_or(&[], Vec::as_slice)
    }

    /// The tokens that it keeps in memory.
    pub(super) fn weight(&self) -> usize {
        [&self.line].into_iter().chain(&self.spans).chain(self.rewritten()).map(|chain| chain.tokens().len()).sum()
    }

    /// The tokens that a next turn could reuse, if each chain is cached for `depth` blocks.
    pub(super) fn reusable_tokens(&self, depth: impl Fn(&Chain) -> usize) -> usize {
        let tokens = |chain: &Chain| tokens_in(chain, depth(chain));
        let prefix = self.rewritten().iter().map(tokens).fold(tokens(&self.line), usize::max);
        let spans = self.spans.iter().filter(|_| self.is_shared || prefix < self.line.repairs_end());
        prefix + spans.map(tokens).sum::<usize>()
    }

    /// The start of the prompt up to its last checkpoint, from which a next turn resumes if it changes the reply.
    pub(super) fn prompt(&self, store: &KvStore) -> Chain {
        self.line.resuming_after(store.handover(&self.line.prefix(self.prompt_tokens)))
    }

    /// What another engine pulls to take the record over, in order.
    pub(super) fn chains(&self, store: &KvStore) -> Vec<Chain> {
        let whole = [&self.line].into_iter().chain(self.rewritten()).chain(&self.spans);
        [self.prompt(store)].into_iter().chain(whole.cloned()).collect()
    }

    /// Whether this is `earlier` again, or a later turn of its conversation.
    pub(super) fn replaces(&self, earlier: &Self) -> bool {
        if self.is_shared || earlier.is_shared {
            return self.is_shared == earlier.is_shared && self.last_hash() == earlier.last_hash();
        }
        // The token before the padding may merge with what the client adds.
        let is_rewritten = |chain: &Chain| self.line.agrees_with(chain, chain.tokens().len().saturating_sub(2));
        let is_longer = self.prompt_tokens > earlier.prompt_tokens;
        self.line
            .agrees_with(&earlier.line, if is_longer { earlier.prompt_tokens } else { earlier.line.tokens().len() })
            || (is_longer && earlier.rewritten().iter().any(is_rewritten))
    }

    fn last_hash(&self) -> Option<&BlockHash> {
        self.spans.last().unwrap_or(&self.line).reusable().last()
    }

    pub(in crate::kv) fn to_wire(&self) -> WireRecord {
        WireRecord {
            line: WireChain::of(&self.line),
            prompt_tokens: self.prompt_tokens,
            spans: self.spans.iter().map(WireChain::of).collect(),
            rewritten: self.rewritten().iter().map(WireChain::of).collect(),
            shared: self.is_shared,
        }
    }

    /// Takes time in proportion to the tokens.
    pub(super) fn from_wire(wire: WireRecord, label: Option<String>, block_size: usize) -> Self {
        let hashed = |chains: Vec<WireChain>| chains.into_iter().map(|chain| chain.hashed(block_size)).collect();
        Self {
            label,
            line: wire.line.hashed(block_size),
            prompt_tokens: wire.prompt_tokens,
            spans: hashed(wire.spans),
            rewritten: OnceLock::from(hashed(wire.rewritten)),
            is_shared: wire.shared,
        }
    }

    /// A prefix, or else a span, that several conversations have.
    pub(super) fn shared(prefix: Chain, span: Option<Chain>) -> Self {
        Self { is_shared: true, ..Self::new(None, prefix, Vec::from_iter(span)) }
    }
}
