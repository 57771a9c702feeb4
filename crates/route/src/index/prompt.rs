//! A prompt as routing sees it: a chain of block keys.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::Tokens;

/// A token id and a pseudo-token of text are the same size, so both take one path.
const TOKEN_BYTES: usize = size_of::<u32>();
/// A block is an eighth of what precedes it, within these bounds: short prompts are told apart after a few
/// tokens, and long ones still cost few keys.
const MIN_BLOCK_TOKENS: Tokens = 4;
const MAX_BLOCK_TOKENS: Tokens = 64;
/// Bounds the time and memory that one request can cost the index. What follows is counted, but never matches.
const MAX_BLOCKS: usize = 1 << 15;
const MAX_SPANS: usize = 1024;
/// A stand-in for an image or a sound, whose size in bytes says little about its size in tokens.
const ATTACHMENT_TOKENS: Tokens = 256;

/// Whether more requests are likely to build on a prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PromptKind {
    #[default]
    Completion,
    Conversation,
}

/// Invariant: `key` covers the root and every byte up to `end`, so equal keys mean equal prefixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    pub key: u64,
    pub end: Tokens,
}

/// Who wrote a message of a conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Author {
    System,
    /// The user, or a tool.
    User,
    Assistant,
}

/// Where the parts of a conversation begin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Turns {
    /// The tokens of the tools and the system prompt. `None` until another message follows them.
    preamble: Option<Tokens>,
    /// The tokens before the last message.
    earlier: Tokens,
    has_reply: bool,
}

/// The keys of one request. The default is the empty prompt, which matches nowhere and is placed by load alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Prompt {
    pub(crate) kind: PromptKind,
    pub(crate) blocks: Vec<Block>,
    /// How many of `blocks` a longer prompt would have too: all but a partial last one.
    pub(crate) whole_blocks: usize,
    /// The documents of the last turn that has any, which a worker caches on their own. Each is a chain of one block.
    pub(crate) spans: Vec<Block>,
    /// The tokens before them. From there to the end of their turn is one of `blocks`.
    pub(crate) spans_start: Tokens,
    pub(crate) tokens: Tokens,
    /// The hash of each image or sound.
    pub(crate) attachments: Vec<u64>,
    pub(super) turns: Turns,
}

impl Prompt {
    /// A prompt that is already hashed: one key for every `block_tokens`, each covering all that precedes it.
    pub fn from_keys(kind: PromptKind, keys: impl IntoIterator<Item = u64>, block_tokens: Tokens) -> Self {
        Self::from_blocks(kind, keys.into_iter().map(|key| (key, block_tokens)), false)
    }

    /// A hashed prompt with each key's own tokens. If it `is_cut`, a longer prompt would have another last key.
    pub fn from_blocks(kind: PromptKind, blocks: impl IntoIterator<Item = (u64, Tokens)>, is_cut: bool) -> Self {
        let mut tokens = 0;
        let block = |(key, length)| {
            tokens += length;
            Block { key, end: tokens }
        };
        let blocks: Vec<_> = blocks.into_iter().map(block).collect();
        Self { kind, whole_blocks: blocks.len().saturating_sub(is_cut.into()), tokens, blocks, ..Self::default() }
    }

    /// The start of a longer prompt, or one of its spans.
    pub(crate) fn of_blocks(blocks: &[Block]) -> Self {
        let tokens = blocks.last().map_or(0, |block| block.end);
        Self { blocks: blocks.to_vec(), whole_blocks: blocks.len(), tokens, ..Self::default() }
    }

    pub fn tokens(&self) -> Tokens {
        self.tokens
    }

    /// Whether its token ids say all that there is to say about its KV.
    pub fn is_plain(&self) -> bool {
        !self.has_spans() && self.attachments.is_empty()
    }

    /// A name for its first `tokens`, or for all of it if it is shorter.
    pub(crate) fn key_at(&self, tokens: Tokens) -> Option<u64> {
        let within = self.blocks.partition_point(|block| block.end <= tokens);
        self.blocks[..within].last().map(|block| block.key)
    }

    /// A name for its tools and its system prompt, if it has any.
    pub(crate) fn preamble_key(&self) -> Option<u64> {
        self.key_at(self.turns.preamble?)
    }

    pub fn has_spans(&self) -> bool {
        !self.spans.is_empty()
    }

    /// The spans that are of use beside a match of the first `matched` tokens.
    pub(crate) fn spans_beyond(&self, matched: Tokens) -> &[Block] {
        if matched > self.spans_start { &[] } else { &self.spans }
    }

    /// Whether this is a later turn that leaves its own conversation at `fork`, from where `branches` earlier prompts
    /// went on in other ways. Conversations part in the ordinary way just after their system prompt or early in it, and
    /// many questions may follow the same examples.
    pub(crate) fn is_rewritten_at(&self, fork: Tokens, branches: u32) -> bool {
        let Turns { preamble: Some(preamble), earlier, has_reply: true } = self.turns else { return false };
        let is_own = 2 * fork > preamble && fork != preamble;
        is_own && !self.has_spans() && (branches == 1 || branches > 1 && fork < earlier)
    }
}

/// Cuts a prompt into blocks. The result does not depend on how the input is split between calls.
#[derive(Debug)]
pub struct PromptBuilder {
    prompt: Prompt,
    root: u64,
    last_key: u64,
    pending: Vec<u8>,
    /// Whether a span has come since the last reply.
    is_in_spans: bool,
}

impl PromptBuilder {
    /// Prompts with different models or salts share no key, as they share no KV.
    pub fn new(kind: PromptKind, model: &str, cache_salt: &str) -> Self {
        let root = xxh3_64_with_seed(cache_salt.as_bytes(), xxh3_64(model.as_bytes()));
        Self {
            prompt: Prompt { kind, blocks: Vec::with_capacity(32), ..Prompt::default() },
            root,
            last_key: root,
            pending: Vec::with_capacity(MAX_BLOCK_TOKENS as usize * TOKEN_BYTES),
            is_in_spans: false,
        }
    }

    pub fn text(&mut self, text: &str) {
        self.bytes(text.as_bytes());
    }

    pub fn token(&mut self, id: u32) {
        self.bytes(&id.to_le_bytes());
    }

    /// Adds content that is not text. All of it goes into one key.
    pub fn attachment(&mut self, content: &[u8]) {
        self.end_message();
        let hash = xxh3_64(content);
        self.prompt.attachments.push(hash);
        self.push_block(&hash.to_le_bytes(), ATTACHMENT_TOKENS);
    }

    /// Adds a document that matches at any position. The rest of its turn steers how a worker repairs it, so from the
    /// turn's first span to its end the prompt matches as a whole or not at all.
    pub fn span(&mut self, content: &[u8]) {
        self.end_message();
        let tokens = content.len().div_ceil(TOKEN_BYTES) as Tokens;
        if tokens == 0 {
            return;
        }
        if !std::mem::replace(&mut self.is_in_spans, true) {
            self.prompt.spans.clear();
            self.prompt.spans_start = self.prompt.tokens;
        }
        let key = link(!self.root, content, tokens);
        self.push_block(&key.to_le_bytes(), tokens);
        if self.prompt.spans.len() < MAX_SPANS {
            self.prompt.spans.push(Block { key, end: tokens });
        }
    }

    /// Notes that a reply begins here.
    pub fn end_turn(&mut self) {
        if self.is_in_spans {
            self.end_message();
            self.is_in_spans = false;
            self.keep_block();
        }
    }

    /// Notes who wrote the message that begins here.
    pub fn begin_message(&mut self, author: Author) {
        if author == Author::Assistant {
            self.end_turn();
        }
        let Prompt { turns, tokens, .. } = &mut self.prompt;
        turns.preamble = turns.preamble.or((author != Author::System).then_some(*tokens));
        turns.earlier = *tokens;
        turns.has_reply |= author == Author::Assistant;
    }

    /// Ends the current block early, so that the next turn of a conversation matches all of this one.
    pub fn end_message(&mut self) {
        if !self.pending.is_empty() {
            let mut pending = std::mem::take(&mut self.pending);
            self.push_block(&pending, pending.len().div_ceil(TOKEN_BYTES) as Tokens);
            pending.clear();
            self.pending = pending;
        }
    }

    pub fn finish(mut self) -> Prompt {
        self.end_turn();
        self.prompt.whole_blocks = self.prompt.blocks.len();
        self.end_message();
        self.prompt
    }

    fn bytes(&mut self, mut bytes: &[u8]) {
        loop {
            let block_tokens = (self.prompt.tokens / 8).clamp(MIN_BLOCK_TOKENS, MAX_BLOCK_TOKENS);
            let missing = block_tokens as usize * TOKEN_BYTES - self.pending.len();
            let Some((head, rest)) = bytes.split_at_checked(missing) else {
                return self.pending.extend_from_slice(bytes);
            };
            if self.pending.is_empty() {
                self.push_block(head, block_tokens);
            } else {
                self.pending.extend_from_slice(head);
                self.end_message();
            }
            bytes = rest;
        }
    }

    fn push_block(&mut self, content: &[u8], tokens: Tokens) {
        self.prompt.tokens += tokens;
        self.last_key = link(self.last_key, content, tokens);
        if !self.is_in_spans {
            self.keep_block();
        }
    }

    fn keep_block(&mut self) {
        if self.prompt.blocks.len() < MAX_BLOCKS {
            self.prompt.blocks.push(Block { key: self.last_key, end: self.prompt.tokens });
        }
    }
}

/// Seeding the hash of a long input is slow, so the chain runs through a second, short one.
fn link(previous: u64, content: &[u8], tokens: Tokens) -> u64 {
    let digest = u128::from(xxh3_64(content)) << 64 | u128::from(tokens);
    xxh3_64_with_seed(&digest.to_le_bytes(), previous)
}
