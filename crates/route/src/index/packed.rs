//! A prompt's keys in the form in which replicas exchange them.

use serde::{Deserialize, Serialize};

use crate::index::prompt::Block;
use crate::{Prompt, PromptKind, Tokens};

const BLOCK_BYTES: usize = size_of::<u64>() + size_of::<u32>();

/// A chain of blocks: for each, its key and its length in tokens, little-endian.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PackedBlocks(#[serde(with = "serde_bytes")] Vec<u8>);

impl PackedBlocks {
    /// `start` is the number of tokens before the first block.
    pub(crate) fn new(mut start: Tokens, blocks: impl ExactSizeIterator<Item = Block>) -> Self {
        let mut bytes = vec![0; blocks.len() * BLOCK_BYTES];
        for (packed, Block { key, end }) in bytes.as_chunks_mut::<BLOCK_BYTES>().0.iter_mut().zip(blocks) {
            packed[..8].copy_from_slice(&key.to_le_bytes());
            packed[8..].copy_from_slice(&narrow(end.saturating_sub(start)).to_le_bytes());
            start = end;
        }
        Self(bytes)
    }

    pub(crate) fn unpack(&self, start: Tokens) -> Vec<Block> {
        let mut end = start;
        let block = |&[key @ .., a, b, c, d]: &[u8; BLOCK_BYTES]| {
            end += Tokens::from(u32::from_le_bytes([a, b, c, d]));
            Block { key: u64::from_le_bytes(key), end }
        };
        self.0.as_chunks().0.iter().map(block).collect()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.len()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PackedPrompt {
    is_conversation: bool,
    blocks: PackedBlocks,
    whole_blocks: usize,
    /// Each span's key and tokens.
    spans: Vec<(u64, u32)>,
    tokens: u32,
}

impl PackedPrompt {
    pub(crate) fn new(prompt: &Prompt) -> Self {
        Self {
            is_conversation: prompt.kind == PromptKind::Conversation,
            blocks: PackedBlocks::new(0, prompt.blocks.iter().copied()),
            whole_blocks: prompt.whole_blocks,
            spans: prompt.spans.iter().map(|span| (span.key, narrow(span.end))).collect(),
            tokens: narrow(prompt.tokens),
        }
    }

    pub(crate) fn unpack(&self) -> Prompt {
        let blocks = self.blocks.unpack(0);
        let spans = Vec::from_iter(self.spans.iter().map(|&(key, tokens)| Block { key, end: tokens.into() }));
        let (in_spans, end): (Tokens, _) =
            (spans.iter().map(|span| span.end).sum(), blocks.last().map_or(0, |block| block.end));
        // The block that holds the spans is the last that is long enough, unless they are as short as any other.
        let starts = [0].into_iter().chain(blocks.iter().map(|block| block.end));
        let holder = starts.zip(&blocks).filter(|(start, block)| block.end - start >= in_spans).last();
        let spans_start =
            holder.filter(|_| in_spans > 0).map_or(if in_spans > 0 { end } else { 0 }, |(start, _)| start);
        let in_blocks = end.max(spans_start + in_spans);
        Prompt {
            kind: if self.is_conversation { PromptKind::Conversation } else { PromptKind::Completion },
            whole_blocks: self.whole_blocks.min(blocks.len()),
            tokens: in_blocks.max(self.tokens.into()),
            blocks,
            spans,
            spans_start,
            ..Prompt::default()
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.blocks.bytes() + self.spans.len() * BLOCK_BYTES
    }
}

/// Counts travel in 32 bits, so that no sum of a peer's counts can overflow.
pub(crate) fn narrow(tokens: Tokens) -> u32 {
    tokens.try_into().unwrap_or(u32::MAX)
}
