//! Names for prefixes.

use sha2::{Digest, Sha256};

use crate::observer::Stored;

/// Names a salt and all the tokens up to the end of a block. It is SHA-256 because a collision would serve one prompt
/// another's KV.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockHash(pub [u8; 32]);

/// The first byte of each hashed message, so that no salt can be spelled like a block.
#[repr(u8)]
enum Domain {
    Unsalted,
    Salted,
    Block,
}

impl BlockHash {
    fn root(salt: Option<&str>) -> Self {
        let domain = if salt.is_some() { Domain::Salted } else { Domain::Unsalted };
        Self(Sha256::new().chain_update([domain as u8]).chain_update(salt.unwrap_or_default()).finalize().into())
    }

    fn child(&self, tokens: &[u32]) -> Self {
        let hasher = Sha256::new().chain_update([Domain::Block as u8]).chain_update(self.0);
        Self(hasher.chain_update(bytemuck::cast_slice(tokens)).finalize().into())
    }
}

/// A sequence's tokens and the hash of each of its full blocks.
#[derive(Clone, Debug)]
pub struct Chain {
    block_size: usize,
    salt: Option<String>,
    tokens: Vec<u32>,
    hashes: Vec<BlockHash>,
}

impl Chain {
    pub fn new(block_size: usize, salt: Option<&str>, tokens: Vec<u32>) -> Self {
        let mut chain = Self { block_size, salt: salt.map(Into::into), tokens, hashes: Vec::new() };
        chain.hash_full_blocks();
        chain
    }

    pub fn push(&mut self, token: u32) {
        self.tokens.push(token);
        self.hash_full_blocks();
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn hashes(&self) -> &[BlockHash] {
        &self.hashes
    }

    /// The blocks that a prompt of these tokens can take from a cache. Its last token must be computed, for logits.
    pub fn reusable(&self) -> &[BlockHash] {
        &self.hashes[..self.tokens.len().saturating_sub(1) / self.block_size]
    }

    pub(crate) fn describe(&self, index: usize) -> Stored<'_> {
        Stored {
            hash: self.hashes[index],
            parent: index.checked_sub(1).map(|parent| self.hashes[parent]),
            tokens: &self.tokens[index * self.block_size..][..self.block_size],
            salt: self.salt.as_deref().filter(|_| index == 0),
        }
    }

    fn hash_full_blocks(&mut self) {
        for block in self.tokens[self.hashes.len() * self.block_size..].chunks_exact(self.block_size) {
            let parent = self.hashes.last().copied().unwrap_or_else(|| BlockHash::root(self.salt.as_deref()));
            self.hashes.push(parent.child(block));
        }
    }
}
