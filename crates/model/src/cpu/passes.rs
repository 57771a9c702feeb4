//! Cutting a batch into passes, and what each cache group needs to know of one.

use std::borrow::Cow;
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
    /// Those of its tokens that still have work left.
    pub(super) positions: Cow<'a, [u32]>,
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
        self.pieces.push(Piece { index, chunk, positions: chunk.positions.into(), rows });
    }

    pub(super) fn rows(&self) -> usize {
        self.pieces.last().map_or(0, |piece| piece.rows.end)
    }

    pub(super) fn tokens(&self) -> impl Iterator<Item = u32> {
        self.pieces.iter().flat_map(|piece| piece.chunk.tokens).copied()
    }

    pub(super) fn positions(&self) -> impl Iterator<Item = u32> {
        self.pieces.iter().flat_map(|piece| &*piece.positions).copied()
    }

    pub(super) fn queries(&self, group: CacheGroup) -> Vec<Queries<'_>> {
        self.pieces
            .iter()
            .map(|piece| Queries { positions: &piece.positions, blocks: piece.chunk.blocks.of(group) })
            .collect()
    }

    /// Drops the rows that need no logits, and returns where the others were. Nothing can be stored after that.
    pub(super) fn keep_logit_rows(&mut self) -> Vec<usize> {
        (self.slots, self.runs) = Default::default();
        self.keep(|piece, index| index + piece.chunk.logit_rows >= piece.rows.len())
    }

    /// Drops the rows whose last KV is that of `layer`, and returns where the others were. `None` if there are none.
    pub(super) fn keep_deeper_than(&mut self, layer: usize) -> Option<Vec<usize>> {
        let goes_on = |piece: &Piece<'_>, index: usize| {
            piece.chunk.depths.get(piece.positions[index] as usize).is_none_or(|&depth| usize::from(depth) > layer)
        };
        let has_last = |piece: &Piece<'_>| {
            !piece.chunk.depths.is_empty() && (0..piece.rows.len()).any(|index| !goes_on(piece, index))
        };
        self.pieces.iter().any(has_last).then(|| self.keep(goes_on))
    }

    /// `stays` is given a piece and an index among its rows.
    fn keep(&mut self, stays: impl Fn(&Piece<'_>, usize) -> bool) -> Vec<usize> {
        let mut kept = Vec::new();
        for piece in &mut self.pieces {
            let indexes = Vec::from_iter((0..piece.rows.len()).filter(|&index| stays(piece, index)));
            kept.extend(indexes.iter().map(|index| piece.rows.start + index));
            piece.positions = indexes.iter().map(|&index| piece.positions[index]).collect();
            piece.rows = kept.len() - indexes.len()..kept.len();
        }
        for slots in self.slots.0.iter_mut().filter(|slots| !slots.is_empty()) {
            *slots = kept.iter().map(|&row| slots[row]).collect();
        }
        kept
    }

    /// The name of each row.
    pub(super) fn names(&self) -> Vec<LogitsRow> {
        let pieces = self.pieces.iter();
        pieces
            .flat_map(|piece| piece.positions.iter().map(|&position| LogitsRow { chunk: piece.index, position }))
            .collect()
    }
}
