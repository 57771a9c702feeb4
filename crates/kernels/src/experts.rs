//! Mixtures of experts: choosing each row's experts, grouping the rows by expert, and adding up what they give.
//!
//! All the experts of a layer then run as two calls of [`Cpu::matmul_groups`], in prefill and in decode alike.

use std::ops::Range;

use crate::Cpu;
use crate::activation::sigmoid;
use crate::rows::{OperandWriter, Operands, RowKernel, Rows};
use crate::simd::{Kernel, Simd};
use crate::tile::{PANEL, TILE_ROWS};

/// How a row's scores become weights on a few experts.
pub struct TopK {
    pub experts: usize,
    /// The experts that each row uses.
    pub chosen: usize,
    /// Whether the softmax runs over the chosen experts alone, or over all.
    pub renormalise: bool,
    /// A factor on each expert's weight.
    pub scales: Option<Vec<f32>>,
}

impl TopK {
    /// The most rows that `rows` rows become, once they are grouped by expert.
    pub fn grouped_rows(&self, rows: usize) -> usize {
        rows * self.chosen + self.experts * (TILE_ROWS - 1)
    }
}

/// One row's use of one expert.
#[derive(Clone, Copy)]
struct Pick {
    expert: usize,
    weight: f32,
    /// Where it is among the grouped rows.
    slot: usize,
}

/// Which rows of a batch go to which experts.
pub struct Routing {
    /// For each row, `chosen` picks, the best first. That is the order in which their outputs are added.
    picks: Vec<Pick>,
    chosen: usize,
    /// The experts that have rows, and the grouped rows of each.
    experts: Vec<usize>,
    groups: Vec<Range<usize>>,
}

impl Routing {
    /// Each of the first `count` rows of `scores` starts with a score for each expert. A tie goes to the first.
    pub fn new(scores: &Rows, count: usize, rule: &TopK) -> Self {
        let (mut picks, mut sizes) = (Vec::with_capacity(count * rule.chosen), vec![0; rule.experts]);
        let mut order: Vec<usize> = (0..rule.experts).collect();
        for scores in (0..count).map(|row| &scores.row(row)[..rule.experts]) {
            let better = |a: &usize, b: &usize| scores[*b].total_cmp(&scores[*a]).then(a.cmp(b));
            order.select_nth_unstable_by(rule.chosen - 1, better);
            order[..rule.chosen].sort_unstable_by(better);
            let best = &order[..rule.chosen];
            let odds = |expert: usize| (scores[expert] - scores[best[0]]).exp();
            let total: f32 =
                if rule.renormalise { best.iter().copied().map(odds).sum() } else { (0..rule.experts).map(odds).sum() };
            for &expert in best {
                let scale = rule.scales.as_ref().map_or(1.0, |scales| scales[expert]);
                picks.push(Pick { expert, weight: odds(expert) / total * scale, slot: sizes[expert] });
                sizes[expert] += 1;
            }
        }
        let experts: Vec<_> = (0..rule.experts).filter(|&expert| sizes[expert] > 0).collect();
        let (mut groups, mut starts, mut next) = (Vec::new(), vec![0; rule.experts], 0);
        for &expert in &experts {
            starts[expert] = next;
            groups.push(next..next + sizes[expert]);
            next += sizes[expert].next_multiple_of(TILE_ROWS);
        }
        picks.iter_mut().for_each(|pick| pick.slot += starts[pick.expert]);
        Self { picks, chosen: rule.chosen, experts, groups }
    }

    /// The experts that have rows, in the order of their groups.
    pub fn experts(&self) -> &[usize] {
        &self.experts
    }

    fn rows(&self) -> usize {
        self.picks.len() / self.chosen
    }

    fn picks(&self, row: usize) -> &[Pick] {
        &self.picks[row * self.chosen..][..self.chosen]
    }
}

impl Cpu {
    /// Makes `out` a group for each of the routing's experts, with a copy of each row of `input` that chose it.
    pub fn group_by_expert(&mut self, input: &Operands, routing: &Routing, out: &mut Operands) {
        let (isa, rows) = (self.isa, routing.rows());
        assert_eq!(input.end(), rows);
        let out = out.rewrite_groups(&routing.groups, input.columns);
        self.pool.run(rows.div_ceil(TILE_ROWS), &|tile| {
            isa.run(Scatter { input, routing, rows: tile * TILE_ROWS..rows.min((tile + 1) * TILE_ROWS), out });
        });
    }

    /// Adds to each row of `into` the weighted sum of its experts' `outputs`, which are grouped as their inputs were.
    pub fn add_experts(&mut self, outputs: &Rows, routing: &Routing, into: &mut Rows) {
        assert_eq!(outputs.columns(), into.columns());
        self.map_rows(into, routing.rows(), &AddExperts { outputs, routing });
    }

    /// Adds the first `count` rows of `input` to those of `into`, each times the sigmoid of its last column of `gates`.
    pub fn add_gated(&mut self, input: &Rows, count: usize, gates: &Rows, into: &mut Rows) {
        assert_eq!(input.columns(), into.columns());
        self.map_rows(into, count, &AddGated { input, gates });
    }
}

struct Scatter<'a> {
    input: &'a Operands,
    routing: &'a Routing,
    rows: Range<usize>,
    out: OperandWriter,
}

impl Kernel for Scatter<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        for row in self.rows {
            for pick in self.routing.picks(row) {
                for column in (0..self.input.columns).step_by(PANEL) {
                    let (from, to) = (self.input.at::<S::Operand>(row, column), self.out.at(pick.slot, column));
                    // SAFETY: both sides have these rows and are as wide, and no other pick has the slot.
                    unsafe { std::ptr::copy_nonoverlapping(from, to, PANEL) };
                }
            }
        }
    }
}

#[inline(always)]
fn add_scaled(into: &mut [f32], values: &[f32], weight: f32) {
    for (sum, value) in into.iter_mut().zip(values) {
        *sum += weight * value;
    }
}

struct AddExperts<'a> {
    outputs: &'a Rows,
    routing: &'a Routing,
}

impl RowKernel for AddExperts<'_> {
    #[inline(always)]
    fn apply<S: Simd>(&self, _: S, row: usize, values: &mut [f32]) {
        for pick in self.routing.picks(row) {
            add_scaled(values, self.outputs.row(pick.slot), pick.weight);
        }
    }
}

struct AddGated<'a> {
    input: &'a Rows,
    gates: &'a Rows,
}

impl RowKernel for AddGated<'_> {
    #[inline(always)]
    fn apply<S: Simd>(&self, _: S, row: usize, values: &mut [f32]) {
        add_scaled(values, self.input.row(row), sigmoid(self.gates.row(row)[self.gates.columns() - 1]));
    }
}
