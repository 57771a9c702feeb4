//! Finding the prefixes and spans that several conversations have in common.

use std::cmp::Reverse;
use std::collections::HashMap;

use kvloom_engine::{BlockHash, Chain, FORK_TOKENS};

use super::Record;

/// A place where conversations part, or a span.
pub(super) struct Popular<'a> {
    /// The hash of its last block.
    pub(super) name: BlockHash,
    /// One of the records that have it.
    record: &'a Record,
    span: Option<&'a Chain>,
    blocks: usize,
    users: usize,
}

impl Popular<'_> {
    pub(super) fn to_record(&self) -> Record {
        let prefix_blocks = if self.span.is_some() { 0 } else { self.blocks };
        Record::shared(self.record.line.resuming_after(prefix_blocks), self.span.cloned())
    }
}

/// Ordered by length times conversations, the largest first. Takes time in proportion to the records' blocks.
pub(super) fn find<'a>(records: &[&'a Record]) -> Vec<Popular<'a>> {
    let mut users = HashMap::<_, usize>::new();
    for record in records {
        for hash in record.line.reusable().iter().chain(record.spans.iter().filter_map(|span| span.hashes().last())) {
            // A shared record stands for the conversations that made it so on another engine.
            *users.entry(hash).or_default() += if record.is_shared { 2 } else { 1 };
        }
    }
    let mut found = HashMap::new();
    for &record in records {
        let mut add = |name: &BlockHash, span, blocks| {
            found.entry(*name).or_insert(Popular { name: *name, record, span, blocks, users: users[name] });
        };
        let hashes = record.line.reusable();
        for (index, hash) in hashes.iter().enumerate().take_while(|&(_, hash)| users[hash] > 1) {
            let is_fork = hashes.get(index + 1).is_none_or(|next| users[next] < users[hash]);
            if is_fork && (index + 1) * record.line.block_size() >= FORK_TOKENS {
                add(hash, None, index + 1);
            }
        }
        for span in &record.spans {
            if let Some(last) = span.hashes().last().filter(|&last| users[last] > 1) {
                add(last, Some(span), span.hashes().len());
            }
        }
    }
    let mut found = Vec::from_iter(found.into_values());
    found.sort_unstable_by_key(|popular| (Reverse(popular.blocks * popular.users), popular.name.0));
    found
}
