//! A trace in Mooncake's format, and a cache to replay it through.

use std::error::Error;

use lru::LruCache;
use serde::Deserialize;

pub(crate) const BLOCK_TOKENS: u64 = 512;

#[derive(Deserialize)]
pub(crate) struct Request {
    pub timestamp: u64,
    pub input_length: u64,
    pub output_length: u64,
    /// One for each block, standing for all that precedes it too.
    pub hash_ids: Vec<u64>,
}

impl Request {
    /// The trace has no names. Its first block is a system prompt, so the first two tell conversations apart.
    pub(crate) fn conversation(&self) -> &[u8] {
        bytemuck::cast_slice(&self.hash_ids[..self.hash_ids.len().min(2)])
    }
}

/// Reads the file that the first argument names.
pub(crate) fn read() -> Result<Vec<Request>, Box<dyn Error>> {
    let text = std::fs::read_to_string(std::env::args().nth(1).ok_or("give the path of a trace")?)?;
    let lines = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter();
    Ok(lines.collect::<Result<_, _>>()?)
}

/// Evicts the block that was used longest ago, and a prompt's tail before its head.
pub(crate) struct Cache {
    blocks: LruCache<u64, ()>,
    capacity: usize,
}

impl Cache {
    pub(crate) fn new(tokens: u64) -> Self {
        Self { blocks: LruCache::unbounded(), capacity: (tokens / BLOCK_TOKENS) as usize }
    }

    /// In blocks.
    pub(crate) fn matched(&self, request: &Request) -> usize {
        request.hash_ids.iter().take_while(|id| self.blocks.contains(id)).count()
    }

    /// Returns what it evicted.
    pub(crate) fn insert(&mut self, request: &Request) -> Vec<u64> {
        request.hash_ids.iter().rev().for_each(|&id| _ = self.blocks.put(id, ()));
        let excess = self.blocks.len().saturating_sub(self.capacity);
        (0..excess).filter_map(|_| self.blocks.pop_lru()).map(|(id, ())| id).collect()
    }
}
