//! Which span tokens are recomputed in their real context.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;

use super::depths;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Repair {
    None,
    /// The start of each span.
    SpanAware {
        gap_length: usize,
    },
    /// The tokens that the question attends to most.
    Prophet(Prophet),
    /// This share of the work of computing the spans, spent on each token for as many layers as the question attends to it.
    Auto {
        ratio: f64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prophet {
    pub ratio: f64,
    pub min_tokens: usize,
    /// Holes up to this long between chosen tokens are filled.
    pub gap_threshold: usize,
    /// The smallest holes are then filled until there are this many runs; 0 is no limit.
    pub max_runs: usize,
}

fn span_tokens(spans: &[Range<usize>]) -> usize {
    spans.iter().map(Range::len).sum()
}

impl Repair {
    /// How many tokens are chosen by score, for the policies that do so.
    fn budget(&self, spans: &[Range<usize>]) -> Option<usize> {
        let tokens = span_tokens(spans);
        match *self {
            Self::None | Self::SpanAware { .. } => None,
            Self::Prophet(Prophet { ratio, min_tokens, .. }) => {
                Some(((ratio * tokens as f64).round() as usize).max(min_tokens).min(tokens))
            }
            Self::Auto { ratio } => Some((ratio * tokens as f64) as usize),
        }
    }

    /// All or nothing needs no scores.
    pub(crate) fn needs_scores(&self, spans: &[Range<usize>]) -> bool {
        self.budget(spans).is_some_and(|budget| (1..span_tokens(spans)).contains(&budget))
    }

    /// Ascending, disjoint runs of positions, each with the last layer to repair in it, or `None` for all. `attention`
    /// has, for each layer, each position's share of the question's attention.
    pub fn choose(&self, spans: &[Range<usize>], attention: &[Vec<f32>]) -> Vec<(Range<usize>, Option<usize>)> {
        let (budget, positions) = (self.budget(spans).unwrap_or(0), spans.iter().cloned().flatten());
        let whole = match *self {
            Self::None => Vec::new(),
            Self::SpanAware { gap_length } => {
                let start = |span: &Range<usize>| span.start..span.start + span.len().min(gap_length);
                spans.iter().map(start).filter(|run| !run.is_empty()).collect()
            }
            Self::Prophet(Prophet { gap_threshold, max_runs, .. }) => {
                let score = |position: usize| attention.iter().filter_map(|layer| layer.get(position)).sum();
                let scored = positions.map(|position| (position, score(position)));
                limit_runs(runs(&best(scored.collect(), budget), gap_threshold), max_runs)
            }
            Self::Auto { .. } if self.needs_scores(spans) => {
                let chosen = positions.zip(depths::choose(spans, budget, attention)).filter(|&(_, depth)| depth > 0);
                return chosen.map(|(position, depth)| (position..position + 1, Some(depth))).collect();
            }
            Self::Auto { .. } => spans.iter().filter(|_| budget > 0).cloned().collect(),
        };
        whole.into_iter().map(|run| (run, None)).collect()
    }
}

/// The `count` positions of highest score, ascending. Earlier ones win ties.
fn best(mut scored: Vec<(usize, f32)>, count: usize) -> Vec<usize> {
    scored.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    let mut positions: Vec<_> = scored.into_iter().take(count).map(|(position, _)| position).collect();
    positions.sort_unstable();
    positions
}

/// Joins positions that are at most `hole` apart.
fn runs(positions: &[usize], hole: usize) -> Vec<Range<usize>> {
    positions.chunk_by(|a, b| b - a - 1 <= hole).map(|run| run[0]..run[run.len() - 1] + 1).collect()
}

/// Fills the smallest hole until `most` runs are left. Ties go to the shortest result, then to the leftmost.
fn limit_runs(runs: Vec<Range<usize>>, most: usize) -> Vec<Range<usize>> {
    let key = |left: &Range<usize>, right: &Range<usize>| {
        Reverse((right.start - left.end, right.end - left.start, right.start))
    };
    let mut holes: BinaryHeap<_> = runs.windows(2).map(|pair| key(&pair[0], &pair[1])).collect();
    let mut ends: BTreeMap<usize, usize> = runs.into_iter().map(|run| (run.start, run.end)).collect();
    while most > 0
        && ends.len() > most
        && let Some(popped @ Reverse((.., start))) = holes.pop()
    {
        let (&left, &left_end) = ends.range(..start).next_back().expect("a hole has a run on each side");
        let current = key(&(left..left_end), &(start..ends[&start]));
        // A run only grows, so a stale key is too favourable and can be put right when it comes up.
        if current == popped {
            let end = ends.remove(&start).expect("it was just read");
            ends.insert(left, end);
        } else {
            holes.push(current);
        }
    }
    ends.into_iter().map(|(start, end)| start..end).collect()
}
