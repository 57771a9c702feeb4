//! Cutting a batch into passes, and what each cache group needs to know of one.

use std::ops::Range;

use kvloom_cache::{CacheGroup, CacheShape, PerGroup};
use kvloom_kernels::{Queries, Run, Slot};

use crate::backend::{Chunk, LogitsRow, Recurrence};

/// The most tokens in one pass. A larger batch runs as several, which keeps activations in the CPU's caches and makes
/// their memory independent of the step budget.
pub(super) const PASS_ROWS: usize = 576;

/// The part of a chunk that falls in one pass.
pub(super) struct Piece<'a> {
    /// The whole chunk's index in the batch.
    index: usize,
    pub(super) chunk: Chunk<'a>,
    /// Where its tokens are among the pass's rows.
    pub(super) rows: Range<usize>,
}

/// Tokens that go through the layers together, a row for each.
#[derive(Default)]
pub(super) struct Pass<'a> {
    pub(super) pieces: Vec<Piece<'a>>,
    /// For each attention group, where each row's KV goes.
    pub(super) slots: PerGroup<Vec<Slot>>,
    /// Each piece's way through the recurrent layers, if there are any.
    pub(super) runs: Vec<Run>,
}

/// Cuts a batch, in order, into the fewest passes of about equal size.
pub(super) fn passes<'a>(batch: &[Chunk<'a>], shape: &CacheShape) -> Vec<Pass<'a>> {
    let total: usize = batch.iter().map(|chunk| chunk.tokens.len()).sum();
    let mut passes: Vec<Pass<'_>> = (0..total.div_ceil(PASS_ROWS)).map(|_| Pass::default()).collect();
    let (size, mut row) = (total.div_ceil(passes.len().max(1)), 0);
    for (index, &(mut rest)) in batch.iter().enumerate() {
        assert!(rest.tokens.len() == rest.positions.len() && rest.logit_rows <= rest.tokens.len());
        while !rest.tokens.is_empty() {
            let count = rest.tokens.len().min(size - row % size);
            let logit_rows = rest.logit_rows.saturating_sub(rest.tokens.len() - count);
            let chunk =
                Chunk { tokens: &rest.tokens[..count], positions: &rest.positions[..count], logit_rows, ..rest };
            // The rest starts from the running state, and makes the snapshots that lie beyond this piece.
            let (snapshots, end) = (rest.recurrence.snapshots, rest.positions[count - 1] as usize + 1);
            let later = &snapshots[snapshots.partition_point(|snapshot| snapshot.tokens <= end)..];
            rest = Chunk {
                tokens: &rest.tokens[count..],
                positions: &rest.positions[count..],
                logit_rows: rest.logit_rows - logit_rows,
                recurrence: Recurrence { from: snapshots.last().map(|last| last.block), snapshots: later },
                ..rest
            };
            passes[row / size].push(index, chunk, shape);
            row += count;
        }
    }
    passes
}

impl<'a> Pass<'a> {
    fn push(&mut self, index: usize, chunk: Chunk<'a>, shape: &CacheShape) {
        let rows = self.rows()..self.rows() + chunk.tokens.len();
        for group in [CacheGroup::Full, CacheGroup::Sliding].into_iter().filter(|&group| shape.has(group)) {
            let slot = |&position: &u32| Slot::of(chunk.blocks.of(group), shape.block_size, position as usize);
            self.slots[group].extend(chunk.positions.iter().map(slot));
        }
        if shape.has(CacheGroup::Recurrent) {
            let (first, Recurrence { from, snapshots }) = (chunk.positions[0] as usize, chunk.recurrence);
            let (last, others) = snapshots.split_last().expect("a chunk says where its state goes");
            assert_eq!(chunk.positions[rows.len() - 1] as usize + 1, first + rows.len(), "a recurrence skips no token");
            let within = others.iter().take_while(|snapshot| snapshot.tokens <= first + rows.len());
            let snapshots = within.map(|snapshot| (rows.start + snapshot.tokens - first, snapshot.block)).collect();
            self.runs.push(Run { rows: rows.clone(), from, to: last.block, snapshots });
        }
        self.pieces.push(Piece { index, chunk, rows });
    }

    pub(super) fn rows(&self) -> usize {
        self.pieces.last().map_or(0, |piece| piece.rows.end)
    }

    pub(super) fn tokens(&self) -> impl Iterator<Item = u32> {
        self.pieces.iter().flat_map(|piece| piece.chunk.tokens).copied()
    }

    pub(super) fn positions(&self) -> impl Iterator<Item = u32> {
        self.pieces.iter().flat_map(|piece| piece.chunk.positions).copied()
    }

    pub(super) fn queries(&self, group: CacheGroup) -> Vec<Queries<'a>> {
        let queries = |chunk: Chunk<'a>| Queries { positions: chunk.positions, blocks: chunk.blocks.of(group) };
        self.pieces.iter().map(|piece| queries(piece.chunk)).collect()
    }

    /// Drops the rows that need no logits, and returns where the others were. Nothing can be stored after that.
    pub(super) fn keep_logit_rows(&mut self) -> Vec<usize> {
        let mut kept = Vec::new();
        for Piece { chunk, rows, .. } in &mut self.pieces {
            let dropped = rows.len() - chunk.logit_rows;
            kept.extend(rows.clone().skip(dropped));
            (chunk.tokens, chunk.positions) = (&chunk.tokens[dropped..], &chunk.positions[dropped..]);
            *rows = kept.len() - chunk.logit_rows..kept.len();
        }
        (self.slots, self.runs) = Default::default();
        kept
    }

    /// The name of each row.
    pub(super) fn names(&self) -> Vec<LogitsRow> {
        let names = |&Piece { index, chunk, .. }: &Piece<'a>| {
            chunk.positions.iter().map(move |&position| LogitsRow { chunk: index, position })
        };
        self.pieces.iter().flat_map(names).collect()
    }
}
