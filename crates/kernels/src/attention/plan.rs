//! Which queries are computed together. It changes the speed and no result.

use std::ops::Range;

use super::{Queries, TASK_QUERIES, WINDOW};
use crate::heads::Heads;
use crate::kv::KvShape;

/// Some of the queries that one sequence has for a KV head.
pub(super) struct Member<'a> {
    pub(super) sequence: Queries<'a>,
    /// The sequence's first row in the batch.
    pub(super) first_row: usize,
    /// Query `i` is of token `i / sharing`, and of the head `i % sharing` among those that share a KV head.
    queries: Range<usize>,
}

/// At most [`TASK_QUERIES`] queries. They take the slots of tiles in order.
pub(super) struct Crew<'a> {
    members: Vec<Member<'a>>,
    /// Whole windows of tokens that precede every query and are in the same blocks for every member.
    shared: usize,
}

impl<'a> Crew<'a> {
    fn len(&self) -> usize {
        self.members.iter().map(|member| member.queries.len()).sum()
    }

    #[inline(always)]
    pub(super) fn queries(&self) -> impl Iterator<Item = (&Member<'a>, usize)> {
        self.members.iter().flat_map(|member| member.queries.clone().map(move |query| (member, query)))
    }

    /// The blocks, the slots that read them, and the tokens that they read: first the shared ones, then each member's.
    #[inline(always)]
    pub(super) fn stretches(
        &self,
        sharing: usize,
        heads: &Heads,
    ) -> impl Iterator<Item = (&'a [u32], Range<usize>, Range<usize>)> {
        let own = self.members.iter().scan(0, move |slot, Member { sequence, queries, .. }| {
            *slot += queries.len();
            let start = self.shared.max(heads.horizon(sequence.positions[queries.start / sharing] as usize));
            let end = sequence.positions[(queries.end - 1) / sharing] as usize + 1;
            Some((sequence.blocks, *slot - queries.len()..*slot, start..end))
        });
        [(self.members[0].sequence.blocks, 0..self.len(), 0..self.shared)].into_iter().chain(own)
    }

    /// What `shared` would be with `member` in the crew.
    fn shared_with(&self, member: &Member<'_>, heads: &Heads, shape: KvShape) -> usize {
        let blocks = self.members[0].sequence.blocks.iter().zip(member.sequence.blocks);
        let tokens = blocks.take_while(|(ours, theirs)| ours == theirs).count() * shape.block_size;
        self.shared.min(member.before(heads, shape)).min(tokens / WINDOW * WINDOW)
    }
}

impl Member<'_> {
    /// The tokens in whole windows before its first query, or none if a sliding window hides some from its last.
    fn before(&self, heads: &Heads, shape: KvShape) -> usize {
        let position = |query: usize| self.sequence.positions[query / heads.sharing(shape)] as usize;
        if heads.horizon(position(self.queries.end - 1)) > 0 {
            0
        } else {
            position(self.queries.start) / WINDOW * WINDOW
        }
    }
}

/// Cuts long runs of queries into crews, and joins short ones that have most of their context in common.
pub(super) fn crews<'a>(batch: &[Queries<'a>], heads: &Heads, shape: KvShape, threads: usize) -> Vec<Crew<'a>> {
    let (sharing, mut members, mut first_row) = (heads.sharing(shape), Vec::new(), 0);
    for &sequence in batch {
        assert!(sequence.positions.is_sorted(), "positions ascend");
        let count = sequence.positions.len() * sharing;
        let member = |first: usize| Member { sequence, first_row, queries: first..count.min(first + TASK_QUERIES) };
        members.extend((0..count).step_by(TASK_QUERIES).map(member));
        first_row += sequence.positions.len();
    }
    members.sort_by_key(|member| member.sequence.blocks);

    // Joining must leave every thread enough tasks.
    let most = (first_row * sharing * shape.heads).div_ceil(3 * threads).min(TASK_QUERIES);
    let mut crews: Vec<Crew<'_>> = Vec::new();
    for member in members {
        if let Some(crew) = crews.last_mut().filter(|crew| crew.len() + member.queries.len() <= most)
            && let shared = crew.shared_with(&member, heads, shape)
            && shared > 0
            && (crew.members.len() == 1 || 2 * shared > crew.shared)
        {
            crew.shared = shared;
            crew.members.push(member);
        } else {
            crews.push(Crew { shared: member.before(heads, shape), members: vec![member] });
        }
    }
    crews
}
