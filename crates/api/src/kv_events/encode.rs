//! Writes batches as vLLM 0.32 does: each event a map, tagged by `type`.

use serde::Serialize;

use super::{Batch, Event, Stored};

/// vLLM's own decoder needs the fields that are not skipped, even when they are nil.
#[derive(Serialize)]
#[serde(tag = "type")]
enum Wire<'a> {
    BlockStored {
        block_hashes: &'a [u64],
        parent_block_hash: Option<u64>,
        token_ids: &'a [u32],
        block_size: usize,
        lora_id: (),
        medium: Option<&'a str>,
        lora_name: Option<&'a str>,
        extra_keys: Vec<Option<Vec<Key<'a>>>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        group_idx: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        kv_cache_spec_kind: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        kv_cache_spec_sliding_window: Option<usize>,
    },
    BlockRemoved {
        block_hashes: &'a [u64],
        medium: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        group_idx: Option<u32>,
    },
    AllBlocksCleared,
}

impl Batch {
    pub fn encode(&self) -> Vec<u8> {
        let events: Vec<_> = self.events.iter().map(wire).collect();
        rmp_serde::to_vec_named(&(self.time, events, self.rank)).expect("every length is known")
    }
}

fn wire(event: &Event) -> Wire<'_> {
    match event {
        Event::Stored(stored) => Wire::BlockStored {
            block_hashes: &stored.hashes,
            parent_block_hash: stored.parent,
            token_ids: &stored.tokens,
            block_size: stored.block_size,
            lora_id: (),
            medium: stored.medium.as_deref(),
            lora_name: stored.lora_name.as_deref(),
            extra_keys: (0..stored.hashes.len()).map(|block| extra_keys(stored, block)).collect(),
            group_idx: stored.group,
            kv_cache_spec_kind: stored.attention_kind.as_deref(),
            kv_cache_spec_sliding_window: stored.sliding_window,
        },
        Event::Removed(removed) => Wire::BlockRemoved {
            block_hashes: &removed.hashes,
            medium: removed.medium.as_deref(),
            group_idx: removed.group,
        },
        Event::Cleared => Wire::AllBlocksCleared,
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum Key<'a> {
    Text(&'a str),
    Image(&'a str, i64),
}

fn extra_keys(stored: &Stored, block: usize) -> Option<Vec<Key<'_>>> {
    let salt = stored.cache_salt.as_deref().filter(|_| block == 0).map(Key::Text);
    let images = stored.images.iter().filter(|image| image.block == block);
    let images = images.map(|image| Key::Image(&image.hash, image.offset));
    let keys: Vec<_> = stored.lora_name.as_deref().map(Key::Text).into_iter().chain(images).chain(salt).collect();
    (!keys.is_empty()).then_some(keys)
}
