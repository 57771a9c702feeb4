//! From what engines publish to what an index can use.

use std::collections::HashSet;

use kvloom_api::kv_events::{Event, Removed, Stored};
use kvloom_route::{CacheEvent, GroupKind, Scope, StoredBlocks, Tier};

/// The kinds of layer that keep all of a prefix.
const WHOLE_PREFIX: [&str; 3] = ["full_attention", "mla_attention", "sink_full_attention"];
const MAX_GROUPS: usize = 1024;

#[derive(Default)]
pub(super) struct Translator {
    /// The groups of layers of other kinds. A removal names its group, but not the kind.
    partial_groups: HashSet<Option<u32>>,
}

impl Translator {
    pub(super) fn translate(&mut self, event: Event) -> Option<CacheEvent> {
        match event {
            Event::Stored(stored) => {
                let other_kind = stored.attention_kind.as_deref().is_some_and(|kind| !WHOLE_PREFIX.contains(&kind));
                if other_kind && self.partial_groups.len() < MAX_GROUPS {
                    self.partial_groups.insert(stored.group);
                }
                if self.partial_groups.contains(&stored.group) { group_blocks(stored) } else { blocks(stored) }
            }
            Event::Removed(Removed { hashes, medium, group }) if self.partial_groups.contains(&group) => {
                Some(CacheEvent::RemovedFromGroup { group: group?, hashes, tier: tier(medium.as_deref()) })
            }
            Event::Removed(removed) => Some(CacheEvent::Removed(removed.hashes, tier(removed.medium.as_deref()))),
            Event::Cleared => Some(CacheEvent::Cleared),
        }
    }
}

/// A group whose needs are not known is taken to need nothing.
fn group_blocks(stored: Stored) -> Option<CacheEvent> {
    let kind = match stored.attention_kind.as_deref()? {
        "mamba" => GroupKind::Recurrent,
        "sliding_window" | "sliding_window_mla" => {
            GroupKind::Sliding { window: stored.sliding_window?, block_tokens: stored.block_size }
        }
        _ => return None,
    };
    Some(CacheEvent::StoredInGroup {
        group: stored.group?,
        kind,
        tier: tier(stored.medium.as_deref()),
        hashes: stored.hashes,
    })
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
    match medium {
        None => Tier::Device,
        Some(medium) if medium.eq_ignore_ascii_case("gpu") => Tier::Device,
        // SGLang's is `CPU_PINNED`.
        Some(medium) if medium.get(..3).is_some_and(|start| start.eq_ignore_ascii_case("cpu")) => Tier::Offloaded,
        Some(_) => Tier::Storage,
    }
}
