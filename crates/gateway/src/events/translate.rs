//! From what engines publish to what an index can use.

use std::collections::HashSet;

use kvloom_api::kv_events::{Event, Stored};
use kvloom_route::{CacheEvent, Scope, StoredBlocks, Tier};

/// The kinds of layer that keep all of a prefix. Others, such as a sliding window, drop blocks that are still a hit.
const WHOLE_PREFIX: [&str; 3] = ["full_attention", "mla_attention", "sink_full_attention"];
const MAX_GROUPS: usize = 1024;

#[derive(Default)]
pub(super) struct Translator {
    /// A removal names its group of layers, but not the kind.
    ignored_groups: HashSet<Option<u32>>,
}

impl Translator {
    pub(super) fn translate(&mut self, event: Event) -> Option<CacheEvent> {
        match event {
            Event::Stored(stored) => {
                let other_kind = stored.attention_kind.as_deref().is_some_and(|kind| !WHOLE_PREFIX.contains(&kind));
                if other_kind && self.ignored_groups.len() < MAX_GROUPS {
                    self.ignored_groups.insert(stored.group);
                }
                if self.ignored_groups.contains(&stored.group) { None } else { blocks(stored) }
            }
            Event::Removed(removed) if self.ignored_groups.contains(&removed.group) => None,
            Event::Removed(removed) => Some(CacheEvent::Removed(removed.hashes, tier(removed.medium.as_deref()))),
            Event::Cleared => Some(CacheEvent::Cleared),
        }
    }
}

/// Blocks from the first image on are left out: their tokens do not say what they hold.
fn blocks(stored: Stored) -> Option<CacheEvent> {
    let Stored { mut hashes, parent, mut tokens, block_size, .. } = stored;
    let tier = tier(stored.medium.as_deref());
    if tokens.is_empty() {
        return Some(CacheEvent::Copied(hashes, tier));
    }
    hashes.len().checked_mul(block_size).filter(|&expected| expected == tokens.len())?;
    hashes.truncate(stored.first_with_media.unwrap_or(usize::MAX));
    tokens.truncate(hashes.len() * block_size);
    let scope = Scope::new(stored.lora_name.as_deref(), stored.cache_salt.as_deref());
    Some(CacheEvent::Stored(StoredBlocks { parent, scope, hashes, tokens, tier }))
}

fn tier(medium: Option<&str>) -> Tier {
    if medium.is_none_or(|medium| medium.eq_ignore_ascii_case("gpu")) { Tier::Device } else { Tier::Offloaded }
}
