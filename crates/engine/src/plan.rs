//! Choosing one step's work, with every shared block computed exactly once.
//!
//! Every decoding sequence gets a token, and prompts share the rest of the budget in order of rank. Each prompt is
//! matched against the trie just before its turn, and its blocks are published as soon as they are *scheduled*, so a
//! later one in the same step already reuses them. A prompt that would repeat what another is computing gives its turn
//! to that one instead.

use std::time::Instant;

use kvloom_cache::BlockTrie;

use crate::config::EngineInfo;
use crate::lookup::SPARE_ROWS;
use crate::sequence::Sequence;

/// The most steps in a row for which short prompts keep a long one waiting.
const OVERTAKING_STEPS: usize = 4;

/// What a step does, and what choosing it did.
#[derive(Default)]
pub(crate) struct Plan {
    /// The sequences that have a turn, in the order of the batch.
    pub(crate) turns: Vec<usize>,
    pub(crate) preemptions: usize,
    pub(crate) prefill_tokens: usize,
    pub(crate) guesses: usize,
    /// The tokens that short prompts have been charged since the first prompt in line last had a turn.
    pub(crate) overtaken: usize,
}

/// Sequences are named by their index, which is their rank.
pub(crate) struct Planner<'a> {
    info: &'a EngineInfo,
    trie: &'a mut BlockTrie,
    now: Instant,
    sequences: &'a mut [Sequence],
    /// Those that hold blocks, ascending.
    seated: Vec<usize>,
    plan: Plan,
}

impl<'a> Planner<'a> {
    pub(crate) fn new(
        info: &'a EngineInfo,
        trie: &'a mut BlockTrie,
        sequences: &'a mut [Sequence],
        now: Instant,
    ) -> Self {
        let seated = (0..sequences.len()).filter(|&index| sequences[index].is_seated()).collect();
        Self { info, trie, now, sequences, seated, plan: Plan::default() }
    }

    /// `overtaken` is that of the last plan.
    pub(crate) fn plan(mut self, overtaken: usize) -> Plan {
        self.keep_seats();
        let budget = self.info.max_num_batched_tokens;
        self.prefill(if overtaken < budget { self.short_prompts() } else { Vec::new() });
        if self.plan.turns.is_empty() {
            self.prefill(0..self.sequences.len());
        } else {
            self.plan.overtaken = overtaken + self.plan.prefill_tokens.max(budget.div_ceil(OVERTAKING_STEPS));
        }
        self.decode();
        self.plan
    }

    /// Gives each running sequence blocks for its next step, at the cost of the last in rank if it must.
    fn keep_seats(&mut self) {
        let mut next = 0;
        while let Some(&index) = self.seated.get(next) {
            if self.sequences[index].reserve(self.trie, self.info, self.now) {
                next += 1;
            } else {
                self.preempt(self.seated[self.seated.len() - 1]);
            }
        }
    }

    /// Nothing is copied: the victim's complete blocks stay cached, and it matches whatever survives when it resumes.
    fn preempt(&mut self, victim: usize) {
        self.sequences[victim].release(self.trie);
        self.seated.retain(|&index| index != victim);
        self.plan.preemptions += 1;
    }

    /// The tokens that prompts may still take.
    fn budget(&self) -> usize {
        let decoding = self.seated.iter().filter(|&&index| self.is_decoding(index)).count();
        self.info.max_num_batched_tokens.saturating_sub(self.plan.prefill_tokens + decoding)
    }

    fn is_decoding(&self, index: usize) -> bool {
        self.sequences[index].is_decoding() && !self.plan.turns.contains(&index)
    }

    /// If the first prompt in line is under way and needs several more steps: those of its priority that have less than
    /// half as much left to compute, the shortest first.
    fn short_prompts(&self) -> Vec<usize> {
        let mut prompts = self.sequences.iter().enumerate().filter(|(_, sequence)| !sequence.is_decoding());
        let is_under_way = |&(index, first): &(usize, &Sequence)| first.is_seated() || self.leader(index).is_some();
        let Some((_, first)) = prompts.next().filter(is_under_way) else { return Vec::new() };
        let Some(long) = Some(first.remaining(self.trie)).filter(|&tokens| tokens > self.budget()) else {
            return Vec::new();
        };
        let peers = prompts.take_while(|(_, sequence)| sequence.rank.priority == first.rank.priority);
        let mut short: Vec<_> = peers.map(|(index, sequence)| (sequence.remaining(self.trie), index)).collect();
        short.retain(|&(tokens, _)| 2 * tokens < long);
        short.sort_unstable();
        short.into_iter().map(|(_, index)| index).collect()
    }

    /// Gives prompts their turns in `order`. Once one finds no seat, no other is admitted, or long ones could starve.
    fn prefill(&mut self, order: impl IntoIterator<Item = usize>) {
        // Those that wait for another to compute their prefix will need seats too.
        let mut admissions = self.info.max_num_seqs;
        for index in order {
            let waiting = !self.sequences[index].is_seated();
            if self.sequences[index].is_decoding() || (waiting && admissions == 0) {
                continue;
            }
            if self.plan.prefill_tokens > 0 && self.budget() == 0 {
                break;
            }
            let seated = self.give_turn(index);
            admissions = if seated { admissions - usize::from(waiting) } else { 0 };
        }
    }

    /// Schedules a prompt's next chunk, or that of the prompt which it waits for. False if it finds no seat.
    fn give_turn(&mut self, index: usize) -> bool {
        if self.plan.turns.contains(&index) {
            return true;
        }
        if let Some(leader) = self.leader(index) {
            self.give_turn(leader);
            if self.leader(index).is_some() || self.budget() == 0 {
                return true;
            }
        }
        if !self.seat(index) {
            return false;
        }
        if self.leader(index).is_none() && self.budget() > 0 && !self.sequences[index].is_decoding() {
            self.find_forks(index);
            let budget = self.budget();
            self.plan.prefill_tokens += self.sequences[index].schedule(self.trie, budget);
            self.plan.turns.push(index);
        }
        true
    }

    /// The running prompt that is furthest along on what this one would compute next.
    fn leader(&self, index: usize) -> Option<usize> {
        let (prefix, position) = self.sequences[index].next_work(self.trie);
        let others = self.seated.iter().copied().filter(|&other| other != index && !self.is_decoding(other));
        others
            .filter(|&other| self.sequences[other].strand().leads(prefix, position))
            .max_by_key(|&other| self.sequences[other].strand().end())
    }

    /// Finds a seat and blocks for a sequence, displacing running ones if its rank allows.
    fn seat(&mut self, index: usize) -> bool {
        let Err(place) = self.seated.binary_search(&index) else {
            return self.sequences[index].reserve(self.trie, self.info, self.now);
        };
        let seats = self.info.max_num_seqs.min(self.info.max_num_batched_tokens);
        while self.seated.len() >= seats || !self.sequences[index].reserve(self.trie, self.info, self.now) {
            let victim = self.seated.iter().rfind(|victim| !self.plan.turns.contains(victim));
            match victim.filter(|&&victim| self.sequences[index].rank.displaces(self.sequences[victim].rank)) {
                Some(&victim) => self.preempt(victim),
                None => return false,
            }
        }
        self.seated.insert(place, index);
        true
    }

    /// Has a prompt make a checkpoint wherever one that is yet to be computed leaves it.
    fn find_forks(&mut self, index: usize) {
        if self.info.cache.checkpoint_bytes() > 0 {
            let others = self.sequences.iter().enumerate().filter(|&(other, _)| other != index);
            let forks: Vec<_> = others.filter_map(|(_, other)| other.fork_from(&self.sequences[index])).collect();
            forks.into_iter().for_each(|blocks| self.sequences[index].add_fork(blocks));
        }
    }

    /// Schedules every decoding sequence, and fills the step's spare rows with their guesses.
    fn decode(&mut self) {
        let left = self.info.max_num_batched_tokens - self.plan.prefill_tokens;
        let decoding: Vec<_> =
            self.seated.iter().copied().filter(|&index| self.is_decoding(index)).take(left).collect();
        let mut spare =
            (left - decoding.len()).min(SPARE_ROWS.saturating_sub(self.plan.prefill_tokens + decoding.len()));
        for &index in &decoding {
            self.sequences[index].schedule(self.trie, 1);
            let guesses = self.sequences[index].guess(self.trie, spare);
            spare -= guesses;
            self.plan.guesses += guesses;
        }
        self.plan.turns.extend(decoding);
    }
}
