//! Times the precise index on the events that a trace makes 64 workers publish.
//!
//!     cargo run --release --example precise_index -- conversation_trace.jsonl

mod mooncake;

use std::error::Error;
use std::hint::black_box;
use std::time::{Duration, Instant};

use kvloom_route::{CacheEvent, PreciseIndex, PrefixMatch, Scope, StoredBlocks, Tier, TokenPrompt};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::mooncake::{BLOCK_TOKENS, Cache};

const WORKERS: usize = 64;
const CACHE_TOKENS: u64 = 512_000;
/// A block of the trace is this many of a worker's, which have 16 tokens.
const PARTS: u64 = BLOCK_TOKENS / 16;

fn hashes(id: u64) -> impl DoubleEndedIterator<Item = u64> {
    (0..PARTS).map(move |part| xxh3_64_with_seed(&id.to_le_bytes(), part))
}

fn tokens(ids: &[u64]) -> Vec<u32> {
    ids.iter().flat_map(|id| (0..BLOCK_TOKENS).map(move |position| (id * BLOCK_TOKENS + position) as u32)).collect()
}

fn stored(ids: &[u64], known: usize) -> CacheEvent {
    CacheEvent::Stored(StoredBlocks {
        parent: ids[..known].last().and_then(|&id| hashes(id).next_back()),
        scope: Scope::new(None, None),
        hashes: ids[known..].iter().flat_map(|&id| hashes(id)).collect(),
        tokens: tokens(&ids[known..]),
        tier: Tier::Device,
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut workers: Vec<_> = (0..WORKERS).map(|_| (Cache::new(CACHE_TOKENS), PreciseIndex::default())).collect();
    let (mut stores, mut removals, mut time, mut outputs) = (0, 0, Duration::ZERO, 0);
    let trace = mooncake::read()?;
    for request in &trace {
        let (cache, index) = &mut workers[xxh3_64(request.conversation()) as usize % WORKERS];
        let (known, evicted) = (cache.matched(request), cache.insert(request));
        let removed = CacheEvent::Removed(evicted.iter().flat_map(|&id| hashes(id).rev()).collect(), Tier::Device);
        let events = [removed, stored(&request.hash_ids, known)];
        let began = Instant::now();
        events.iter().for_each(|event| index.apply(event));
        time += began.elapsed();
        stores += (request.hash_ids.len() - known) as u64 * PARTS;
        removals += evicted.len() as u64 * PARTS;
        outputs += request.input_length + request.output_length;
    }
    let rate = (stores + removals) as f64 / time.as_secs_f64() / 1e6;
    let seconds = trace.last().map_or(0, |request| request.timestamp) / 1000;
    println!("{outputs} tokens in {seconds} s of traffic: {stores} blocks stored and {removals} removed in {time:?}");
    println!("{rate:.1} million block operations a second");

    // As a conversation grows, with a fork at each turn, so that it lies in many runs.
    let ids: Vec<_> = (1 << 22..).take(100_000_usize.div_ceil(BLOCK_TOKENS as usize)).collect();
    for (_, index) in &mut workers {
        for known in (0..ids.len()).step_by(10) {
            index.apply(&stored(&[&ids[..known], &[(1 << 21) + known as u64]].concat(), known));
            index.apply(&stored(&ids[..ids.len().min(known + 10)], known));
        }
    }
    let (prompt, began) = (TokenPrompt::new(Scope::new(None, None), tokens(&ids)), Instant::now());
    let matched = workers[0].1.lookup(0.0, &prompt, PrefixMatch::default()).matched;
    println!("hashing a prompt, of which {matched} tokens are cached: {:?}", began.elapsed());
    for holders in [1, WORKERS] {
        let began = Instant::now();
        for (_, index) in workers[..holders].iter().cycle().take(1000 * holders) {
            assert_eq!(index.lookup(0.0, black_box(&prompt), PrefixMatch::default()).matched, matched);
        }
        println!("matching it on {holders} of the workers: {:?}", began.elapsed() / 1000);
    }
    Ok(())
}
