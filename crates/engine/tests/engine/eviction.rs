//! Which checkpoints a full cache keeps, against the usual rule: one every 512 tokens, least recently used first.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use fastrand::Rng;

use crate::checkpoints::RECURRENT;
use crate::fake::{Layers, Rig, greedy};

const INTERVAL: usize = 512;

/// The usual rule. It is given no KV to keep after a sequence's last checkpoint, which can only help it.
struct Baseline {
    /// The prefixes that end with a checkpoint, the least recently used first.
    prefixes: VecDeque<u64>,
    capacity: usize,
}

impl Baseline {
    /// Returns the hits of the prompt, and caches it with its reply.
    fn serve(&mut self, prompt_len: usize, with_reply: &[u32]) -> usize {
        let name = |segments| BuildHasherDefault::<DefaultHasher>::new().hash_one(&with_reply[..segments * INTERVAL]);
        let names: Vec<_> = (1..=with_reply.len() / INTERVAL).map(name).collect();
        let hits =
            names.iter().take((prompt_len - 1) / INTERVAL).take_while(|name| self.prefixes.contains(name)).count();
        self.prefixes.retain(|name| !names.contains(name));
        self.prefixes.extend(names.iter().rev());
        self.prefixes.drain(..self.prefixes.len().saturating_sub(self.capacity));
        hits * INTERVAL
    }
}

/// The hit rates of the engine and of the baseline, when `users` take turns at random in conversations that share a
/// system prompt. With `rewritten`, replies come back changed, as they do when a template strips their reasoning.
fn hit_rates(users: usize, cache_tokens: usize, requests: usize, rewritten: bool) -> [f64; 2] {
    let mut rig =
        Rig::of(Layers { full: false, ..RECURRENT }, 16, (cache_tokens - 3 * RECURRENT.state_tokens) / 16, 512, 8);
    let mut baseline =
        Baseline { prefixes: VecDeque::new(), capacity: cache_tokens / (INTERVAL + RECURRENT.state_tokens) };
    let (mut rng, mut histories) = (Rng::with_seed(users as u64), vec![Vec::new(); users]);
    let (mut hits, mut total) = ([0, 0], 0);
    for _ in 0..requests {
        let history = &mut histories[rng.usize(..users)];
        let mut len = rng.usize(30..400);
        if history.is_empty() || rng.u8(..10) == 0 {
            (*history, len) = ((0..300).collect(), rng.usize(100..2000));
        }
        history.extend((0..len).map(|_| rng.u32(8..600)));
        let (prompt_len, outcome) = (history.len(), rig.serve(greedy(history.clone(), rng.usize(20..200))));
        history.extend(outcome.tokens());
        hits = [hits[0] + outcome.cached_tokens, hits[1] + baseline.serve(prompt_len, history)];
        total += prompt_len;
        if rewritten {
            history[prompt_len - 2..].iter_mut().for_each(|token| *token = rng.u32(8..600));
        }
    }
    hits.map(|hits| hits as f64 / total as f64)
}

#[test]
fn a_full_cache_gives_half_as_many_hits_again_as_regular_checkpoints_under_lru() {
    for rewritten in [false, true] {
        let [ours, baseline] = hit_rates(12, 60_000, 150, rewritten);
        assert!(ours >= 1.5 * baseline && baseline > 0.1, "{ours} against {baseline}");
    }
}

#[test]
#[ignore = "prints the table in docs/benchmarks.md"]
fn hit_rates_by_load() {
    for (rewritten, users) in
        [false, true].into_iter().flat_map(|rewritten| [16, 32, 64].map(|users| (rewritten, users)))
    {
        // 2 GiB of Qwen3.5-0.8B's KV.
        let [ours, baseline] = hit_rates(users, 174_762, 800, rewritten);
        println!("{users} users, rewritten {rewritten}: {ours:.3} against {baseline:.3}, {:.2}x", ours / baseline);
        assert!(ours >= baseline);
    }
}
