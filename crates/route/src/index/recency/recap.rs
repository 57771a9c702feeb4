//! Hands the runs of one replica's list to another's.

use serde::{Deserialize, Serialize};

use super::{Entry, Recency, Run};
use crate::Tokens;
use crate::index::packed::{PackedBlocks, narrow};
use crate::index::prompt::Block;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PackedRun {
    start: u32,
    blocks: PackedBlocks,
    branches: Vec<u32>,
}

impl PackedRun {
    pub(crate) fn bytes(&self) -> usize {
        self.blocks.bytes() + self.branches.len()
    }
}

impl<Note: Default + Copy> Recency<Note> {
    /// The runs that are held, newest first.
    pub(crate) fn recap(&self) -> Vec<PackedRun> {
        let pack = |run: &Run<Note>| {
            let blocks = run.live().iter().map(|entry| Block { key: entry.key, end: entry.end.into() });
            let branches = run.live().iter().map(|entry| entry.branches).collect();
            PackedRun { start: narrow(run.start), blocks: PackedBlocks::new(run.start, blocks), branches }
        };
        self.order.range(self.horizon..).rev().map(|(_, key)| pack(&self.runs[key])).collect()
    }

    /// Adds what is news in a recap, as older than all that the list has, until the list is full.
    pub(crate) fn adopt(&mut self, runs: &[PackedRun], note: Note) {
        let mut serial = self.order.first_key_value().map_or(self.next, |(&oldest, _)| oldest);
        for run in runs {
            // Whatever is older than an evicted run is evicted too.
            if self.all_tokens > self.recent_tokens || self.recent_tokens >= self.capacity || serial == 0 {
                break;
            }
            let blocks = run.blocks.unpack(run.start.into());
            let start = self.lookup(&blocks).1.tokens.max(run.start.into());
            let is_news = |(block, _): &(&Block, _)| block.end > start && block.end <= Tokens::from(u32::MAX);
            let entry = |(block, &branches): (&Block, _)| Entry { key: block.key, end: narrow(block.end), branches };
            let entries = Vec::from_iter(blocks.iter().zip(&run.branches).filter(is_news).map(entry));
            if !entries.is_empty() {
                serial -= 1;
                self.horizon = serial;
                self.put(Run { serial, note, entries, first: 0, start });
            }
        }
        self.trim();
    }
}
