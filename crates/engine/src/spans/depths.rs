//! The policy `auto`: how deep to repair each token.
//!
//! A question looks at different tokens in different layers (RelaxKV, arXiv 2609.33503). A token's KV in one layer is
//! right only once it has been through all before, so repairing it up to a layer costs that many layers, and earns the
//! attention that it gets in them. Each token goes to the depth at which it earns most, less a price for each layer,
//! and the price is the one at which the budget is spent.

use std::ops::Range;

/// The most tokens at the start of a span that are repaired whatever the question. A sentence that a boundary cuts makes
/// sense only in context, and the question cannot attend to what it does not yet understand.
const START_TOKENS: usize = 8;
/// A token early in its span has missed more of its context, so its attention counts for up to this much more. The excess
/// falls by a factor of e in so many tokens.
///
/// Spreading attention to neighbours, squaring it, and taking only late layers or the question's end all measured worse.
const START_EXCESS: f32 = 3.0;
const START_FADE: f32 = 16.0;
/// The base-2 logarithms of the prices that are searched.
const PRICES: Range<f32> = -48.0..4.0;
const HALVINGS: usize = 20;

/// A depth for each token of `spans`, in order: 0, or the last layer to rewrite. Together they are the work of `budget`
/// whole tokens. `attention` has each position's share in each layer. Layer 0 sees no context, and needs no repair.
pub(super) fn choose(spans: &[Range<usize>], budget: usize, attention: &[Vec<f32>]) -> Vec<usize> {
    let (later, starts) = (attention.get(1..).unwrap_or_default(), START_TOKENS.min(budget / (2 * spans.len())));
    let tokens = spans.iter().enumerate().flat_map(|(index, span)| {
        span.clone().zip(0..).map(move |(position, offset)| {
            let weight = 1.0 + START_EXCESS * (-(offset as f32) / START_FADE).exp();
            let earned = |layer: &Vec<f32>| weight * layer.get(position).unwrap_or(&0.0) + (PRICES.start + 1.0).exp2();
            (index == 0 || offset >= starts).then(|| Vec::from_iter(later.iter().map(earned)))
        })
    });
    let tokens = Vec::from_iter(tokens);
    let at = |price: f32| {
        let price = price.exp2();
        Vec::from_iter(
            tokens.iter().map(|token| token.as_ref().map_or(later.len(), |earned| best_depth(earned, price))),
        )
    };
    let (mut prices, total) = (PRICES, budget * later.len());
    for _ in 0..HALVINGS {
        let middle = prices.start.midpoint(prices.end);
        prices = if at(middle).iter().sum::<usize>() > total { middle..prices.end } else { prices.start..middle };
    }
    // What the higher price leaves over goes to the first tokens that the lower would take deeper.
    let mut depths = at(prices.end);
    let mut left = total - depths.iter().sum::<usize>();
    for (depth, deeper) in depths.iter_mut().zip(at(prices.start)) {
        let more = deeper.saturating_sub(*depth).min(left);
        (*depth, left) = (*depth + more, left - more);
    }
    depths
}

fn best_depth(earned: &[f32], price: f32) -> usize {
    let (mut sum, mut best) = (0.0, (0.0, 0));
    for (earned, depth) in earned.iter().zip(1..) {
        sum += earned - price;
        best = if sum >= best.0 { (sum, depth) } else { best };
    }
    best.1
}
