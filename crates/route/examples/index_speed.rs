//! Times the approximate prefix index on a Mooncake trace.
//!
//! ```sh
//! cargo run --release --example index_speed -- conversation_trace.jsonl
//! ```

use std::error::Error;
use std::hint::black_box;
use std::time::{Duration, Instant};

use kvloom_route::{CacheSize, PrefixIndex, Prompt, PromptKind, Tokens};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64_with_seed;

const WORKERS: usize = 64;
const BLOCK_TOKENS: Tokens = 16;
const TRACE_BLOCK_TOKENS: Tokens = 512;
/// Small enough that most blocks are evicted during the trace.
const CACHE_TOKENS: Tokens = 1 << 18;
const LONG_PROMPT_TOKENS: Tokens = 100_000;
const ROUNDS: usize = 5;

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("give the path of a trace")?;
    let prompts = std::fs::read_to_string(path)?.lines().map(prompt).collect::<Result<Vec<_>, _>>()?;
    let mut rounds: Vec<_> = (0..ROUNDS).map(|_| replay(&prompts)).collect();
    rounds.sort_by_key(|round| round.applying);
    let Round { mut fleet, stored, evicted, applying, matching } = rounds.swap_remove(ROUNDS / 2);
    let rate = |time: Duration| (stored + evicted) as f64 / time.as_secs_f64() / 1e6;
    println!("{} prompts over {WORKERS} workers: {stored} blocks stored, {evicted} evicted", prompts.len());
    println!(
        "{:.0} million of those a second; {:.0} with a match on every worker",
        rate(applying),
        rate(applying + matching)
    );

    let long = |blocks: u64, fork: u64| {
        let keys = (0..blocks).map(|block| key(u64::MAX, block)).chain((fork > 0).then(|| key(fork, u64::MAX)));
        Prompt::from_keys(PromptKind::Conversation, keys, BLOCK_TOKENS)
    };
    let blocks = LONG_PROMPT_TOKENS / BLOCK_TOKENS;
    let whole = long(blocks, 0);
    fleet.iter_mut().for_each(|index| _ = index.insert(&whole));
    println!("a cached prompt of {LONG_PROMPT_TOKENS} tokens:");
    println!("  {:.2?} on one worker, {:.2?} on all", time_match(&fleet[..1], &whole), time_match(&fleet, &whole));
    for turn in (1..20).rev() {
        fleet[0].insert(&long(blocks * turn / 20, turn));
    }
    println!("  {:.2?} on one worker, where other prompts fork from it at 19 places", time_match(&fleet[..1], &whole));
    Ok(())
}

fn key(id: u64, block: u64) -> u64 {
    xxh3_64_with_seed(&block.to_le_bytes(), id)
}

/// A trace's id stands for its block and all before it, as a key does.
fn prompt(row: &str) -> Result<Prompt, Box<dyn Error>> {
    let row: Value = serde_json::from_str(row)?;
    let tokens = row["input_length"].as_u64().ok_or("a row has no input_length")?;
    let ids = row["hash_ids"].as_array().ok_or("a row has no hash_ids")?.iter().filter_map(Value::as_u64);
    let keys = ids.flat_map(|id| (0..TRACE_BLOCK_TOKENS / BLOCK_TOKENS).map(move |block| key(id, block)));
    Ok(Prompt::from_keys(PromptKind::Conversation, keys.take((tokens / BLOCK_TOKENS) as usize), BLOCK_TOKENS))
}

#[derive(Default)]
struct Round {
    fleet: Vec<PrefixIndex>,
    stored: u64,
    evicted: u64,
    applying: Duration,
    matching: Duration,
}

/// A prompt goes to a worker that holds a tenth of it, or else to the next in turn.
fn replay(prompts: &[Prompt]) -> Round {
    let mut round = Round::default();
    round.fleet.resize_with(WORKERS, PrefixIndex::default);
    round.fleet.iter_mut().for_each(|index| index.set_size(CacheSize::new(CACHE_TOKENS, BLOCK_TOKENS)));
    for (turn, prompt) in prompts.iter().enumerate() {
        let began = Instant::now();
        let matched: [_; WORKERS] = std::array::from_fn(|worker| round.fleet[worker].lookup(prompt).matched);
        let best = (0..WORKERS).max_by_key(|&worker| matched[worker]);
        let worker =
            best.filter(|&best| matched[best] > TRACE_BLOCK_TOKENS.max(prompt.tokens() / 10)).unwrap_or(turn % WORKERS);
        round.matching += began.elapsed();

        let began = Instant::now();
        round.fleet[worker].insert(prompt);
        round.applying += began.elapsed();
        round.stored += (prompt.tokens() - matched[worker]) / BLOCK_TOKENS;
    }
    round.evicted = round.stored - round.fleet.iter().map(PrefixIndex::tokens).sum::<Tokens>() / BLOCK_TOKENS;
    round
}

fn time_match(fleet: &[PrefixIndex], prompt: &Prompt) -> Duration {
    const REPEATS: u32 = 1000;
    let began = Instant::now();
    for _ in 0..REPEATS {
        fleet.iter().for_each(|index| assert_eq!(index.lookup(black_box(prompt)).matched, prompt.tokens()));
    }
    began.elapsed() / REPEATS
}
