//! One request's way from its spans to a repaired prompt. For each turn that the cache does not have:
//!
//! 1. *Gather*: each span in turn is matched or computed, copied into the request's blocks, and let go.
//! 2. *Score*, if the policy asks: the tokens outside spans run over the copies, and their attention is summed.
//! 3. *Repair*: the chosen tokens run, with those outside spans again, and the blocks are published as they are passed.
//!
//! Preemption loses the copies, so the turn starts over.

use std::collections::VecDeque;
use std::ops::Range;

use kvloom_cache::{BlockTrie, Chain, Demand};
use kvloom_model::{Attended, Backend};

use super::{ANCHOR_TOKENS, Repair, Turn};
use crate::config::EngineInfo;
use crate::request::Request;
use crate::strand::Strand;

pub(crate) struct Fusion {
    ranges: Vec<Range<usize>>,
    chains: Vec<Chain>,
    repair: Repair,
    turns: Vec<Turn>,
    /// The whole prompt, as another engine may have repaired it.
    repaired: Option<Chain>,
    /// The turn that is under way.
    current: Option<Turn>,
    /// What has yet to be copied in.
    pieces: VecDeque<Piece>,
    /// How many of the first pieces hold blocks.
    in_hand: usize,
    /// For each prompt position, the last layer that the current pass computes for it: 0 if it is passed over.
    depths: Vec<u16>,
    /// The model's last layer, once a scoring pass has shown it.
    last_layer: u16,
    /// Present until the scoring pass has ended.
    received: Option<Attended>,
    /// For each prompt position, whether it was computed as part of a span for this request.
    built: Vec<bool>,
    /// For each prompt position, the depth to which it was computed where it stands.
    reached: Vec<u16>,
}

const EVERY_LAYER: u16 = u16::MAX;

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
        let (spans, len) = (request.spans.as_ref()?, request.prompt.len());
        Some(Self {
            ranges: spans.ranges.clone(),
            chains: request.span_chains(0, info).collect(),
            repair: spans.repair,
            turns: spans.turns(len),
            repaired: spans.imported.then(|| request.repaired_chain(info)).flatten(),
            current: None,
            pieces: VecDeque::new(),
            in_hand: 0,
            depths: vec![EVERY_LAYER; len],
            last_layer: EVERY_LAYER,
            received: None,
            built: vec![false; len],
            reached: vec![0; len],
        })
    }

    /// The first turn that a prompt which is computed up to `position` has yet to repair.
    fn next_turn(&self, position: usize) -> Option<&Turn> {
        self.turns.get(self.turns.partition_point(|turn| turn.start < position))
    }

    /// Unless a turn is under way, starts on the first from `position` on, up to which `prompt` is or will be complete.
    pub(crate) fn begin(&mut self, trie: &mut BlockTrie, prompt: &mut Strand, position: usize) {
        let Some(turn) = self.next_turn(position).filter(|_| self.current.is_none()).cloned() else { return };
        let len = self.depths.len();
        let piece = |(chain, range): (&Chain, &Range<usize>)| Piece {
            strand: Strand::new(chain.clone(), None),
            range: range.clone(),
        };
        if let Some(repaired) = self.repaired.as_ref().filter(|chain| is_cached(trie, chain)) {
            self.pieces = [piece((repaired, &(0..len)))].into();
            self.depths[..len - 1].fill(0);
            self.current = Some(Turn { spans: turn.spans.start..self.ranges.len(), question: len - 1..len, ..turn });
        } else {
            let ranges = &self.ranges[turn.spans.clone()];
            self.pieces = self.chains[turn.spans.clone()].iter().zip(ranges).map(piece).collect();
            self.received = self.repair.needs_scores(ranges).then(|| Attended::new(turn.question.start));
            prompt.provisional = self.received.as_ref().map(|_| turn.start);
            self.plan_pass(&turn, &if self.received.is_some() { Vec::new() } else { self.repair.choose(ranges, &[]) });
            self.current = Some(turn);
        }
        // The request's own blocks must not be found by evicting what it is about to copy.
        self.pieces.iter().for_each(|piece| trie.touch(piece.strand.chain.hashes()));
    }

    fn plan_pass(&mut self, turn: &Turn, chosen: &[(Range<usize>, Option<usize>)]) {
        self.ranges[turn.spans.clone()].iter().for_each(|span| self.depths[span.clone()].fill(0));
        for (run, depth) in chosen {
            self.depths[run.clone()].fill(depth.map_or(EVERY_LAYER, |depth| depth as u16));
        }
        self.depths[turn.question.clone()].fill(EVERY_LAYER);
    }

    /// As [`kvloom_model::Chunk::depths`].
    pub(crate) fn depths(&self) -> &[u16] {
        &self.depths[..self.current.as_ref().map_or(0, |turn| turn.question.start)]
    }

    /// The positions of the turn that is under way. The prompt may take none of them from the cache.
    pub(crate) fn current(&self) -> Option<Range<usize>> {
        self.current.as_ref().map(|turn| turn.start..turn.question.end)
    }

    /// The position before which the current pass stops, unless it is the last.
    pub(crate) fn pass_end(&self) -> Option<usize> {
        let turn = self.current.as_ref()?;
        if self.received.is_some() {
            Some(turn.question.end)
        } else {
            self.ranges.get(turn.spans.end).map(|next| next.start)
        }
    }

    pub(crate) fn is_gathering(&self) -> bool {
        !self.pieces.is_empty()
    }

    pub(crate) fn received(&self) -> Option<&Attended> {
        self.received.as_ref()
    }

    /// Whether the current pass computes `position`.
    pub(crate) fn runs(&self, position: usize) -> bool {
        self.depths.get(position) != Some(&0)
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

    /// Notes what the current step computes of `prompt`.
    pub(crate) fn note_step(&mut self, prompt: &Strand) {
        for position in prompt.positions().iter().map(|&position| position as usize) {
            self.reached.get_mut(position).into_iter().for_each(|reached| *reached = self.depths[position]);
        }
    }

    /// If `prompt` has passed the current turn, ends the pass. After scoring, that plans the repair and takes `prompt`
    /// back to where it starts.
    pub(crate) fn end_pass(&mut self, prompt: &mut Strand) {
        let Some(turn) = self.current.take_if(|turn| prompt.computed >= turn.question.end) else { return };
        if let Some(received) = self.received.take() {
            let attention = received.into_shares();
            self.last_layer = attention.len().saturating_sub(1).max(1) as u16;
            self.plan_pass(&turn, &self.repair.choose(&self.ranges[turn.spans.clone()], &attention));
            (prompt.computed, prompt.provisional) = (turn.start, None);
            self.current = Some(turn);
        }
    }

    /// Forgets the current turn and its pieces, whose tables the caller has taken.
    pub(crate) fn abandon(&mut self) {
        self.pieces.clear();
        self.depths.fill(EVERY_LAYER);
        (self.in_hand, self.current, self.received) = (0, None, None);
    }

    /// The prompt tokens that were not computed for this request, and the span tokens that were repaired for it. One
    /// that went through some of the layers counts towards each by its share.
    pub(crate) fn usage(&self) -> (usize, usize) {
        let (whole, layers) =
            (usize::from(self.last_layer), |position: usize| usize::from(self.reached[position].min(self.last_layer)));
        let spared: usize = (0..self.built.len())
            .filter(|&position| !self.built[position])
            .map(|position| whole - layers(position))
            .sum();
        (spared / whole, self.ranges.iter().cloned().flatten().map(layers).sum::<usize>() / whole)
    }
}

fn is_cached(trie: &BlockTrie, chain: &Chain) -> bool {
    trie.resumable(chain.hashes(), true) == chain.hashes().len()
}
