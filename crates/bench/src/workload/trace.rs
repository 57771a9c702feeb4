//! Traces in Mooncake's format: a JSON object for each request.

use std::path::Path;

use anyhow::ensure;
use serde::Deserialize;

use super::{MAX_TOKENS, Passage, Session, Turn, Voice, Workload};
use crate::json_lines::{self, Whole, whole};

/// Past this, a millisecond is lost in rounding.
const MAX_TIMESTAMP: f64 = 1e15;

#[derive(Clone, Copy, Debug)]
pub struct TraceOptions {
    /// What one of the `hash_ids` stands for.
    pub block_tokens: u32,
    /// Divides the times.
    pub speedup: f64,
    /// Divides the lengths.
    pub shrink: u32,
    /// Keeps only so many of the earliest.
    pub requests: Option<usize>,
}

impl Default for TraceOptions {
    fn default() -> Self {
        Self { block_tokens: 512, speedup: 1.0, shrink: 1, requests: None }
    }
}

#[derive(Deserialize)]
struct Row {
    /// In milliseconds.
    timestamp: f64,
    #[serde(deserialize_with = "whole")]
    input_length: u32,
    #[serde(deserialize_with = "whole")]
    output_length: u32,
    /// Without them, the prompt shares nothing.
    hash_ids: Option<Vec<Whole<u64>>>,
}

impl Workload {
    /// The order of the rows makes no difference.
    pub fn read_trace(path: &Path, options: TraceOptions) -> anyhow::Result<Self> {
        let convert = |row: Row| Ok((row.timestamp, row.hash_ids.is_none(), row.into_turn(options)?));
        let mut rows = json_lines::read(path, &["hash_ids"], convert)?;
        rows.sort_unstable_by(|(time, a_unshared, a), (other_time, b_unshared, b)| {
            time.total_cmp(other_time).then_with(|| {
                (&a.prompt, a.output, a.is_cut, a_unshared).cmp(&(&b.prompt, b.output, b.is_cut, b_unshared))
            })
        });
        rows.truncate(options.requests.unwrap_or(usize::MAX));
        let (first, mut unused_ids) = (rows.first().map_or(0.0, |&(time, ..)| time), fastrand::Rng::with_seed(0));
        let session = |(time, is_unshared, mut turn): (f64, bool, Turn)| {
            if is_unshared {
                turn.prompt.iter_mut().for_each(|passage| passage.id = unused_ids.u64(..));
            }
            Session {
                start: (time - first) / 1000.0 / options.speedup,
                salt: 0,
                // A trace names no conversations. Its first block is often a system prompt, so the second tells them apart.
                conversation: turn.prompt.get(1).unwrap_or(&turn.prompt[0]).id,
                first_turn: 0,
                turns: [turn].into(),
            }
        };
        Ok(Self { sessions: rows.into_iter().map(session).collect(), concurrency: None, agents: None })
    }
}

impl Row {
    fn into_turn(self, TraceOptions { block_tokens, shrink, .. }: TraceOptions) -> anyhow::Result<Turn> {
        let Self { timestamp, input_length, output_length, hash_ids } = self;
        ensure!((0.0..=MAX_TIMESTAMP).contains(&timestamp), "`timestamp` must be from 0 to {MAX_TIMESTAMP:e}");
        ensure!((1..=MAX_TOKENS).contains(&input_length), "`input_length` must be from 1 to {MAX_TOKENS}");
        ensure!(output_length <= MAX_TOKENS, "`output_length` must be at most {MAX_TOKENS}");
        let blocks = input_length.div_ceil(block_tokens);
        let hash_ids = hash_ids.unwrap_or_else(|| vec![Whole(0); blocks as usize]);
        let ids = hash_ids.len();
        ensure!(
            ids == blocks as usize,
            "{input_length} tokens in blocks of {block_tokens} (--trace-block-tokens) need {blocks} `hash_ids`, not {ids}"
        );
        let passage = |(block, Whole(id)): (u32, Whole<u64>)| {
            let tokens = block_tokens.min(input_length - block * block_tokens).div_ceil(shrink);
            Passage { id, tokens, voice: Voice::User }
        };
        Ok(Turn {
            pause: 0.0,
            prompt: (0..).zip(hash_ids).map(passage).collect(),
            is_cut: input_length % block_tokens > 0,
            output: output_length.div_ceil(shrink).max(1),
        })
    }
}
