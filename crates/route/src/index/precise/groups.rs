//! What a worker holds for its sliding and recurrent layers, without which the blocks of its other layers are no hit.
//!
//! These groups' events skip blocks and may come before those of full attention, so only their hashes are kept. A prefix
//! has the same hash in every group.

use hashbrown::HashMap;

use super::tree::{MAX_BLOCKS, Tier};

const MAX_GROUPS: usize = 64;

/// What a group of layers needs to resume after a prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupKind {
    /// The blocks that hold the `window - 1` tokens before the prefix ends.
    Sliding { window: usize, block_tokens: usize },
    /// The state at its end.
    Recurrent,
}

#[derive(Debug)]
struct Group {
    id: u32,
    kind: GroupKind,
    /// For each hash, a bit for each tier that holds it.
    held: HashMap<u64, u8>,
}

#[derive(Debug, Default)]
pub(super) struct Groups(Vec<Group>);

impl Groups {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn store(&mut self, id: u32, kind: GroupKind, hashes: &[u64], tier: Tier) {
        if self.0.len() < MAX_GROUPS && self.0.iter().all(|group| group.id != id) {
            self.0.push(Group { id, kind, held: HashMap::new() });
        }
        let Some(Group { held, .. }) = self.0.iter_mut().find(|group| group.id == id) else { return };
        if held.len() + hashes.len() > MAX_BLOCKS {
            held.clear();
        }
        hashes.iter().for_each(|&hash| *held.entry(hash).or_default() |= 1 << tier as u8);
    }

    pub(super) fn remove(&mut self, id: u32, hashes: &[u64], tier: Tier) {
        let Some(Group { held, .. }) = self.0.iter_mut().find(|group| group.id == id) else { return };
        for hash in hashes {
            if let Some(tiers) = held.get_mut(hash) {
                *tiers &= !(1 << tier as u8);
                if *tiers == 0 {
                    held.remove(hash);
                }
            }
        }
    }

    /// The most blocks of `path` after which every group can resume. A block whose hash is unknown is taken to be held.
    pub(super) fn resumable(&self, path: &[Option<u64>], block_tokens: usize) -> usize {
        let mut blocks = path.len();
        while let Some(fewer) = self.0.iter().find_map(|group| group.shortfall(&path[..blocks], block_tokens)) {
            blocks = fewer;
        }
        blocks
    }
}

impl Group {
    /// `None` if the group can resume after all of `path`, and otherwise the most blocks after which it still might.
    fn shortfall(&self, path: &[Option<u64>], path_block_tokens: usize) -> Option<usize> {
        // One of the group's blocks covers `stride` of the path's, and has the hash of the last.
        let (stride, needed) = match self.kind {
            GroupKind::Recurrent => (1, 1),
            GroupKind::Sliding { window, block_tokens } => {
                let stride = (block_tokens / path_block_tokens).max(1);
                (stride, window.saturating_sub(1).div_ceil(stride * path_block_tokens))
            }
        };
        if !path.len().is_multiple_of(stride) {
            return Some(path.len() / stride * stride);
        }
        let mut ends = (0..path.len()).rev().step_by(stride).take(needed);
        ends.find(|&end| path[end].is_some_and(|hash| !self.held.contains_key(&hash))).map(|end| end + 1 - stride)
    }
}
