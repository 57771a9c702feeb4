//! Replays a trace over data-parallel ranks, and times a placement.
//!
//!     cargo run --release --example ranks -- conversation_trace.jsonl

mod mooncake;

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use kvloom_route::{AffinityCandidate, AffinityConfig, AffinityTable, ConversationId, Tokens};

use crate::mooncake::{BLOCK_TOKENS, Cache, Request};

fn main() -> Result<(), Box<dyn Error>> {
    time_placements();
    let trace = mooncake::read()?;
    println!("\nranks  window   placement    excess of pinned  busiest / mean  hit rate");
    for (ranks, window) in [(8, 1_000_000), (64, 1_000_000), (8, 250_000), (64, 250_000)] {
        for (name, token_aware) in [("round-robin", false), ("token-aware", true)] {
            let Outcome { excess, busiest, hit_rate } = replay(&trace, ranks, window, token_aware);
            let (excess, hit_rate) = (100.0 * excess, 100.0 * hit_rate);
            println!("{ranks:5}  {window:7}  {name}  {excess:15.1}%  {busiest:14.2}  {hit_rate:7.2}%");
        }
    }
    Ok(())
}

struct Outcome {
    /// Of the fullest rank's pinned tokens over the mean, averaged over time.
    excess: f64,
    /// The most tokens that a rank computed, over the mean.
    busiest: f64,
    hit_rate: f64,
}

/// Requests run one at a time, each rank's cache holds one window, and the first fifth of the trace is warm-up.
fn replay(trace: &[Request], ranks: usize, window: Tokens, token_aware: bool) -> Outcome {
    let mut homes = AffinityTable::new(AffinityConfig { token_aware, ..AffinityConfig::default() }, None);
    homes.set_size(ranks, window * ranks as Tokens);
    let mut caches: Vec<_> = (0..ranks).map(|_| Cache::new(window)).collect();
    let (mut computed, mut prompts, mut excess, mut time) = (vec![0; ranks], 0, 0.0, 0.0);
    for (number, request) in trace.iter().enumerate() {
        let cached = |cache: &Cache| (cache.matched(request) as Tokens * BLOCK_TOKENS).min(request.input_length);
        let seat = |(place, cache)| AffinityCandidate { place, requests: 0, cached: cached(cache) };
        let seats: Vec<_> = caches.iter().enumerate().map(seat).collect();
        let conversation = ConversationId::new("", request.conversation());
        let pick = homes.choose(conversation, &seats).expect("there are ranks");
        let charge = homes.record(Some(conversation), request.input_length, pick);
        homes.finish(charge, Some(request.output_length));
        caches[pick.seat.place].insert(request);
        if number >= trace.len() / 5 {
            computed[pick.seat.place] += request.input_length - pick.seat.cached;
            prompts += request.input_length;
            let span = trace.get(number + 1).map_or(0, |next| next.timestamp.saturating_sub(request.timestamp)) as f64;
            excess += span * (most_over_mean((0..ranks).map(|rank| homes.pinned(rank)).collect()) - 1.0);
            time += span;
        }
    }
    let hit_rate = 1.0 - computed.iter().sum::<Tokens>() as f64 / prompts as f64;
    Outcome { excess: excess / time, busiest: most_over_mean(computed), hit_rate }
}

fn most_over_mean(tokens: Vec<Tokens>) -> f64 {
    tokens.iter().max().map_or(0.0, |&most| most as f64) * tokens.len() as f64 / tokens.iter().sum::<Tokens>() as f64
}

/// A placement is hashing the name, choosing, and entering the request and its end in the accounts.
fn time_placements() {
    const RANKS: usize = 64;
    const ROUND: u64 = 1 << 20;
    let config = AffinityConfig { token_aware: true, ..AffinityConfig::default() };
    let (mut homes, mut rng) = (AffinityTable::new(config, Some(128)), fastrand::Rng::with_seed(1));
    homes.set_size(RANKS, 1_000_000 * RANKS as Tokens);
    let seats: Vec<_> =
        (0..RANKS).map(|place| AffinityCandidate { place, requests: rng.u64(..64), cached: 512 }).collect();
    let mut names = 0_u64;
    for returning in [false, false, false, true] {
        let began = Instant::now();
        for _ in 0..ROUND {
            names += u64::from(!returning);
            let name = names - if returning { rng.u64(..config.max_conversations as u64) } else { 0 };
            let conversation = ConversationId::new("", &name.to_le_bytes());
            let pick = homes.choose(conversation, black_box(&seats)).expect("there are ranks");
            let charge = homes.record(Some(conversation), rng.u64(600..20_000), pick);
            homes.finish(charge, Some(300));
        }
        let (each, kind) = (began.elapsed() / ROUND as u32, if returning { "later turn" } else { "new conversation" });
        println!("{kind}: {each:?}; {names} names seen, {} kept, {}", homes.conversations(), resident_memory());
    }
}

fn resident_memory() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let size = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    format!("resident memory {}", size.map_or("unknown", str::trim))
}
