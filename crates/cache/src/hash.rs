//! Names for prefixes.

use sha2::{Digest, Sha256};

/// Names a salt and all the tokens up to the end of a block. It is SHA-256 because a collision would serve one prompt
/// another's KV.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockHash([u8; 32]);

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
    root: BlockHash,
    tokens: Vec<u32>,
    hashes: Vec<BlockHash>,
}

impl Chain {
    pub fn new(block_size: usize, salt: Option<&str>, tokens: Vec<u32>) -> Self {
        let mut chain = Self { block_size, root: BlockHash::root(salt), tokens, hashes: Vec::new() };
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

    fn hash_full_blocks(&mut self) {
        for block in self.tokens[self.hashes.len() * self.block_size..].chunks_exact(self.block_size) {
            self.hashes.push(self.hashes.last().unwrap_or(&self.root).child(block));
        }
    }
}
