//! Names for prefixes.

use std::ops::Range;

use sha2::{Digest, Sha256};

use crate::groups::CacheGroup;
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
    Closed,
    Image,
    Group,
    Repair,
}

/// An image in a prompt. Its tokens are the same for every image of its size, so they do not name it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageKey {
    pub hash: [u8; 32],
    pub tokens: Range<usize>,
}

/// Tokens whose KV is copied from spans and repaired as a whole. Their KV is approximate, and so is all that follows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepairKey {
    /// Covers whatever steers the repair, which includes tokens that come after it.
    pub hash: [u8; 32],
    pub tokens: Range<usize>,
}

impl RepairKey {
    pub fn new(label: &[u8], tokens: Range<usize>) -> Self {
        Self { hash: Sha256::digest(label).into(), tokens }
    }
}

impl BlockHash {
    fn root(salt: Option<&str>) -> Self {
        let domain = if salt.is_some() { Domain::Salted } else { Domain::Unsalted };
        Self(Sha256::new().chain_update([domain as u8]).chain_update(salt.unwrap_or_default()).finalize().into())
    }

    /// What stands in for a block's parent when the block holds some of `image`.
    fn with_image(self, image: &ImageKey) -> Self {
        let hasher = Sha256::new().chain_update([Domain::Image as u8]).chain_update(self.0).chain_update(image.hash);
        Self(hasher.chain_update((image.tokens.start as u64).to_le_bytes()).finalize().into())
    }

    /// What stands in for a block's parent when `repair` starts in the block.
    fn with_repair(self, repair: &RepairKey) -> Self {
        let hasher = Sha256::new().chain_update([Domain::Repair as u8]).chain_update(self.0);
        Self(hasher.chain_update(repair.hash).finalize().into())
    }

    /// The name, on disk and in transfers, of another cache group's block for the same tokens.
    pub fn in_group(self, group: CacheGroup, window: usize) -> Self {
        let hasher = Sha256::new().chain_update([Domain::Group as u8]).chain_update(self.0).chain_update([group as u8]);
        Self(hasher.chain_update((window as u64).to_le_bytes()).finalize().into())
    }

    fn child(&self, tokens: &[u32]) -> Self {
        let hasher = Sha256::new().chain_update([Domain::Block as u8]).chain_update(self.0);
        Self(hasher.chain_update(bytemuck::cast_slice(tokens)).finalize().into())
    }
}

/// A sequence's tokens and the hashes of those of its blocks that others may reuse.
#[derive(Clone, Debug)]
pub struct Chain {
    block_size: usize,
    root: BlockHash,
    kind: Kind,
    tokens: Vec<u32>,
    /// Ascending and disjoint.
    images: Vec<ImageKey>,
    /// Ascending and disjoint.
    repairs: Vec<RepairKey>,
    hashes: Vec<BlockHash>,
}

#[derive(Clone, Debug)]
enum Kind {
    /// Each full block within the first `exact` tokens has a hash.
    Prompt { salt: Option<String>, exact: usize },
    /// Every block has one, a partial last block too.
    Closed { salt: Option<String>, label: Vec<u8> },
}

/// All that a [`Chain`]'s hashes are made from. It cannot be worked out from them, so whoever has it knows the prompt.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub salt: Option<String>,
    /// Present for a closed chain, which ignores `exact`, `images` and `repairs`.
    pub label: Option<Vec<u8>>,
    /// The position from which a prompt's blocks have no hash, or `usize::MAX`.
    pub exact: usize,
    pub tokens: Vec<u32>,
    pub images: Vec<ImageKey>,
    pub repairs: Vec<RepairKey>,
}

impl Chain {
    pub fn new(block_size: usize, salt: Option<&str>, tokens: Vec<u32>) -> Self {
        Self::exact_until(usize::MAX, block_size, salt, tokens)
    }

    /// A sequence whose KV is of no use to others from position `exact` on. Blocks that reach there get no hash, so
    /// nothing can publish or find them.
    pub fn exact_until(exact: usize, block_size: usize, salt: Option<&str>, tokens: Vec<u32>) -> Self {
        let kind = Kind::Prompt { salt: salt.map(Into::into), exact };
        Self::of(block_size, BlockHash::root(salt), kind, tokens)
    }

    /// Tokens that are cached whole and never continued. They share blocks only with closed chains of the same salt
    /// and `label`.
    pub fn closed(label: &[u8], block_size: usize, salt: Option<&str>, tokens: Vec<u32>) -> Self {
        let hasher = Sha256::new().chain_update([Domain::Closed as u8]).chain_update(BlockHash::root(salt).0);
        let root = BlockHash(hasher.chain_update(label).finalize().into());
        let kind = Kind::Closed { salt: salt.map(Into::into), label: label.into() };
        Self::of(block_size, root, kind, tokens)
    }

    fn of(block_size: usize, root: BlockHash, kind: Kind, tokens: Vec<u32>) -> Self {
        Self { block_size, root, kind, tokens, images: Vec::new(), repairs: Vec::new(), hashes: Vec::new() }.hashed()
    }

    pub fn from_recipe(block_size: usize, Recipe { salt, label, exact, tokens, images, repairs }: Recipe) -> Self {
        match label {
            Some(label) => Self::closed(&label, block_size, salt.as_deref(), tokens),
            None => {
                Self::exact_until(exact, block_size, salt.as_deref(), tokens).with_images(images).with_repairs(repairs)
            }
        }
    }

    pub fn recipe(&self) -> Recipe {
        let (salt, label, exact) = match self.kind.clone() {
            Kind::Prompt { salt, exact } => (salt, None, exact),
            Kind::Closed { salt, label } => (salt, Some(label), usize::MAX),
        };
        Recipe {
            salt,
            label,
            exact,
            tokens: self.tokens.clone(),
            images: self.images.clone(),
            repairs: self.repairs.clone(),
        }
    }

    /// The chain of the first `tokens` tokens. A closed chain is of use only whole, and is not cut.
    pub fn prefix(&self, tokens: usize) -> Self {
        let is_prompt = matches!(self.kind, Kind::Prompt { .. });
        let tokens = if is_prompt { tokens.min(self.tokens.len()) } else { self.tokens.len() };
        let (kind, images, hashes) = (self.kind.clone(), self.images.clone(), self.within(tokens).to_vec());
        Self { kind, images, repairs: self.repairs.clone(), hashes, tokens: self.tokens[..tokens].to_vec(), ..*self }
    }

    /// The shortest [`Self::prefix`] of which `blocks` blocks are reusable.
    pub fn resuming_after(&self, blocks: usize) -> Self {
        self.prefix(blocks * self.block_size + 1)
    }

    /// Whether both chains have the same salt and the same first `tokens` tokens.
    pub fn agrees_with(&self, other: &Self, tokens: usize) -> bool {
        let (Some(own), Some(theirs)) = (self.tokens.get(..tokens), other.tokens.get(..tokens)) else { return false };
        let blocks = (tokens / self.block_size).min(self.hashes.len()).min(other.hashes.len());
        self.root == other.root
            && self.hashes[..blocks].last() == other.hashes[..blocks].last()
            && own[blocks * self.block_size..] == theirs[blocks * self.block_size..]
    }

    /// Makes `images`, which must be ascending and disjoint, part of the hashes from the first block of each on.
    pub fn with_images(mut self, images: Vec<ImageKey>) -> Self {
        self.hashes.truncate(images.first().map_or(usize::MAX, |first| first.tokens.start / self.block_size));
        Self { images, ..self }.hashed()
    }

    /// Makes `repairs`, which must be ascending and disjoint, part of the hashes from the first block of each on.
    pub fn with_repairs(mut self, repairs: Vec<RepairKey>) -> Self {
        self.hashes.truncate(repairs.first().map_or(usize::MAX, |first| first.tokens.start / self.block_size));
        Self { repairs, ..self }.hashed()
    }

    /// The position after the last token that is repaired, or 0.
    pub fn repairs_end(&self) -> usize {
        self.repairs.last().map_or(0, |last| last.tokens.end)
    }

    /// The most blocks of `prefix`, some first hashes of this chain, after which computing can go on. `deepest` gives
    /// the most that a cache has. A repair is chosen by looking at all its copies unrepaired, so none resumes half-way.
    pub fn resumable(&self, mut prefix: &[BlockHash], deepest: impl Fn(&[BlockHash]) -> usize) -> usize {
        loop {
            let blocks = deepest(prefix);
            let position = blocks * self.block_size;
            match self.repairs.get(self.repairs.partition_point(|repair| repair.tokens.end <= position)) {
                Some(cut) if cut.tokens.start < position => prefix = &prefix[..cut.tokens.start / self.block_size],
                _ => return blocks,
            }
        }
    }

    pub fn push(&mut self, token: u32) {
        assert!(matches!(self.kind, Kind::Prompt { .. }), "a closed chain cannot grow");
        self.tokens.push(token);
        self.hash_new_blocks();
    }

    pub fn block_size(&self) -> usize {
        self.block_size
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn hashes(&self) -> &[BlockHash] {
        &self.hashes
    }

    /// The hashes of the blocks that lie within the first `tokens` tokens.
    pub fn within(&self, tokens: usize) -> &[BlockHash] {
        if tokens >= self.tokens.len() {
            &self.hashes
        } else {
            &self.hashes[..self.hashes.len().min(tokens / self.block_size)]
        }
    }

    /// The blocks that can be taken from a cache. A prompt's last token must be computed, for logits.
    pub fn reusable(&self) -> &[BlockHash] {
        match self.kind {
            Kind::Prompt { .. } => self.within(self.tokens.len().saturating_sub(1)),
            Kind::Closed { .. } => &self.hashes,
        }
    }

    /// Whether its sliding blocks are all needed, and not only those of the last window.
    pub fn is_whole(&self) -> bool {
        matches!(self.kind, Kind::Closed { .. })
    }

    /// What an observer hears of a block. Only prompts' exact blocks are prefixes that anyone outside could match.
    pub(crate) fn describe(&self, index: usize) -> Option<Stored<'_>> {
        let Kind::Prompt { salt, .. } = &self.kind else { return None };
        let is_exact = self.repairs.first().is_none_or(|first| (index + 1) * self.block_size <= first.tokens.start);
        is_exact.then(|| Stored {
            hash: self.hashes[index],
            parent: index.checked_sub(1).map(|parent| self.hashes[parent]),
            tokens: &self.tokens[index * self.block_size..][..self.block_size],
            salt: salt.as_deref().filter(|_| index == 0),
            position: index * self.block_size,
            images: self.images_in(index),
        })
    }

    fn images_in(&self, block: usize) -> &[ImageKey] {
        let rest = &self.images[self.images.partition_point(|image| image.tokens.end <= block * self.block_size)..];
        &rest[..rest.partition_point(|image| image.tokens.start < (block + 1) * self.block_size)]
    }

    fn repairs_starting_in(&self, block: usize) -> impl Iterator<Item = &RepairKey> {
        let first = self.repairs.partition_point(|repair| repair.tokens.start / self.block_size < block);
        self.repairs[first..].iter().take_while(move |repair| repair.tokens.start / self.block_size == block)
    }

    fn hashed(mut self) -> Self {
        self.hash_new_blocks();
        self
    }

    fn hash_new_blocks(&mut self) {
        let end = match self.kind {
            Kind::Prompt { exact, .. } => self.tokens.len().min(exact) / self.block_size * self.block_size,
            Kind::Closed { .. } => self.tokens.len(),
        };
        for block in self.tokens[end.min(self.hashes.len() * self.block_size)..end].chunks(self.block_size) {
            let parent = *self.hashes.last().unwrap_or(&self.root);
            let parent = self.images_in(self.hashes.len()).iter().fold(parent, BlockHash::with_image);
            let parent = self.repairs_starting_in(self.hashes.len()).fold(parent, BlockHash::with_repair);
            self.hashes.push(parent.child(block));
        }
    }
}
