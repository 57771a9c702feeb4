//! One request's way from its spans to a repaired prompt.
//!
//! 1. *Gather*: each span in turn is matched or computed, copied into the request's blocks, and let go.
//! 2. *Score*, if the policy asks: the tokens outside spans run over the copies, and their attention is summed.
//! 3. *Repair*: the chosen tokens run, with those outside spans again, and the last one gives the first logits.
//!
//! Preemption loses the copies, so it starts over.

use std::collections::VecDeque;
use std::ops::Range;

use kvloom_cache::{BlockTrie, Chain, Demand};
use kvloom_model::{Backend, Received};

use super::{ANCHOR_TOKENS, Repair};
use crate::config::EngineInfo;
use crate::request::Request;
use crate::strand::Strand;

pub(crate) struct Fusion {
    ranges: Vec<Range<usize>>,
    chains: Vec<Chain>,
    repair: Repair,
    repaired: Option<Chain>,
    /// What has yet to be copied in.
    pieces: VecDeque<Piece>,
    /// How many of the first pieces hold blocks.
    in_hand: usize,
    /// For each prompt position, whether the current pass computes it.
    runs: Vec<bool>,
    /// Present until the scoring pass has ended.
    received: Option<Received>,
    /// For each prompt position, whether it was computed as part of a span for this request.
    built: Vec<bool>,
}

/// Cached KV, and the positions of the prompt that its last tokens go to.
struct Piece {
    strand: Strand,
    range: Range<usize>,
}

impl Piece {
    /// Where the prompt's `position` is in the strand.
    fn source(&self, position: usize) -> usize {
        position + self.strand.len() - self.range.end
    }
}

impl Fusion {
    pub(crate) fn new(request: &Request, info: &EngineInfo) -> Option<Self> {
        let spans = request.spans.as_ref()?;
        Some(Self {
            ranges: spans.ranges.clone(),
            chains: request.span_chains(info).collect(),
            repair: spans.repair,
            repaired: spans.imported.then(|| request.repaired_chain(info)).flatten(),
            pieces: VecDeque::new(),
            in_hand: 0,
            runs: Vec::new(),
            received: None,
            built: vec![false; request.prompt.len()],
        })
    }

    /// Starts from nothing. Call it while the request holds no blocks.
    pub(crate) fn begin(&mut self, trie: &mut BlockTrie) {
        let len = self.built.len();
        let piece = |(chain, range): (&Chain, Range<usize>)| Piece { strand: Strand::new(chain.clone(), None), range };
        if let Some(repaired) = self.repaired.as_ref().filter(|chain| is_cached(trie, chain)) {
            self.pieces = [piece((repaired, 0..len))].into();
            (self.runs, self.received) = ((1..=len).map(|count| count == len).collect(), None);
        } else {
            self.pieces = self.chains.iter().zip(self.ranges.clone()).map(piece).collect();
            let scored = self.repair.needs_scores(&self.ranges);
            self.received = scored.then(|| Received::new(self.query_start()));
            self.plan_pass(&if scored { Vec::new() } else { self.repair.choose(&self.ranges, &[]) });
        }
        // The request's own blocks must not be found by evicting what it is about to copy.
        self.pieces.iter().for_each(|piece| trie.touch(piece.strand.chain.hashes()));
    }

    /// What follows the last span is the question. With nothing there, the last token stands in for it.
    fn query_start(&self) -> usize {
        self.ranges[self.ranges.len() - 1].end.min(self.built.len() - 1)
    }

    fn plan_pass(&mut self, chosen: &[Range<usize>]) {
        let query_start = self.query_start();
        self.runs = vec![true; self.built.len()];
        self.ranges.iter().for_each(|span| self.runs[span.start..span.end.min(query_start)].fill(false));
        chosen.iter().for_each(|run| self.runs[run.clone()].fill(true));
    }

    pub(crate) fn is_gathering(&self) -> bool {
        !self.pieces.is_empty()
    }

    pub(crate) fn received(&self) -> Option<&Received> {
        self.received.as_ref()
    }

    /// Whether the current pass computes `position`.
    pub(crate) fn runs(&self, position: usize) -> bool {
        self.runs.get(position).copied().unwrap_or(self.received.is_none())
    }

    /// The tokens from position `start` on that lie in cached spans.
    pub(crate) fn cached_from(&self, trie: &BlockTrie, start: usize) -> usize {
        let cached = self.ranges.iter().zip(&self.chains).filter(|(_, chain)| is_cached(trie, chain));
        cached.map(|(range, _)| range.end.saturating_sub(range.start.max(start))).sum()
    }

    /// Whether each piece would find blocks. A request that started without would only be preempted half-way.
    pub(crate) fn has_room(&self, trie: &BlockTrie) -> bool {
        let blocks = trie.counts();
        self.pieces.iter().all(|piece| piece.strand.chain.hashes().len() <= blocks.free + blocks.cached)
    }

    /// Gets blocks for the piece at `index`, or for as much of it as is cached by now. False if the pool is short.
    pub(crate) fn reserve(&mut self, trie: &mut BlockTrie, index: usize) -> bool {
        let Some(Piece { strand, .. }) = self.pieces.get_mut(index) else { return false };
        let reserved =
            strand.reserve(trie, strand.len(), Demand { whole: true, ..Demand::up_to(strand.len()) }).is_some();
        self.in_hand = self.in_hand.max(index + usize::from(reserved));
        reserved
    }

    /// Puts as many pieces in the current step as the budget and the pool allow. Returns the tokens that it computes.
    pub(crate) fn schedule(&mut self, trie: &mut BlockTrie, budget: usize) -> usize {
        let (mut index, mut used) = (0, 0);
        while used < budget && self.reserve(trie, index) {
            let Piece { strand, range } = &mut self.pieces[index];
            used += strand.schedule(trie, (strand.computed..strand.len()).take(budget - used));
            let place = |source: usize| (range.end + source).saturating_sub(strand.len()).max(range.start);
            self.built[place(strand.computed)..place(strand.end())].fill(true);
            index += 1;
        }
        used
    }

    pub(crate) fn strands(&self) -> impl Iterator<Item = &Strand> {
        self.pieces.iter().take(self.in_hand).map(|piece| &piece.strand)
    }

    pub(crate) fn strands_mut(&mut self) -> impl Iterator<Item = &mut Strand> {
        self.pieces.iter_mut().take(self.in_hand).map(|piece| &mut piece.strand)
    }

    /// Prompt tokens among the pieces' share of the current step.
    pub(crate) fn scheduled(&self) -> usize {
        self.strands().map(|strand| strand.scheduled_in(ANCHOR_TOKENS..usize::MAX)).sum()
    }

    /// Copies the first piece into `prompt` and gives it up, if it is complete.
    pub(crate) fn place_next(&mut self, backend: &mut dyn Backend, prompt: &Strand) -> Option<Strand> {
        let piece = self.pieces.pop_front_if(|piece| piece.strand.computed == piece.strand.len())?;
        self.in_hand -= 1;
        // What the prompt has already is in shared blocks.
        let start = piece.range.start.max(prompt.computed);
        backend.relocate(piece.strand.place(piece.source(start)), prompt.place(start), piece.range.end - start);
        Some(piece.strand)
    }

    /// If the scoring pass has ended, plans the repair and takes `prompt` back to where that starts.
    pub(crate) fn choose(&mut self, prompt: &mut Strand) {
        if let Some(received) = self.received.take_if(|_| prompt.computed >= self.built.len()) {
            let chosen = self.repair.choose(&self.ranges, &received.shares());
            prompt.computed = chosen.first().map_or(usize::MAX, |run| run.start).min(self.query_start());
            self.plan_pass(&chosen);
        }
    }

    /// Forgets the pieces, whose tables the caller has taken.
    pub(crate) fn abandon(&mut self) {
        self.pieces.clear();
        self.in_hand = 0;
    }

    /// From position `start` on: the prompt tokens that were never computed for this request, and the span tokens that
    /// were repaired.
    pub(crate) fn usage(&self, start: usize) -> (usize, usize) {
        let cached = (start..self.runs.len()).filter(|&position| !self.runs[position] && !self.built[position]);
        let repaired = self.ranges.iter().cloned().flatten().filter(|&position| self.runs[position]);
        (cached.count(), repaired.count())
    }
}

fn is_cached(trie: &BlockTrie, chain: &Chain) -> bool {
    trie.resumable(chain.hashes(), true) == chain.hashes().len()
}
