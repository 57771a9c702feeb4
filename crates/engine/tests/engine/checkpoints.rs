//! Reuse on models with sliding and recurrent layers.

use std::sync::Arc;

use fastrand::Rng;
use kvloom_engine::{Chain, DiskTier, Exported, Exports, KvFormat, Lookup, Request};

use crate::fake::{Layers, Outcome, Rig, greedy};
use crate::scheduling::random_request;

/// A state as heavy as 1,536 tokens of KV, as Qwen3.5-0.8B has.
pub(crate) const RECURRENT: Layers = Layers { state_tokens: 1536, ..Layers::DENSE };
const SLIDING: Layers = Layers { window: 128, ..Layers::DENSE };
const MODELS: [Layers; 5] = [
    RECURRENT,
    SLIDING,
    Layers { full: false, ..SLIDING },
    Layers { full: false, ..RECURRENT },
    Layers { window: 100, state_tokens: 10, full: true },
];

fn text(seed: u64, len: usize) -> Vec<u32> {
    let mut rng = Rng::with_seed(seed);
    (0..len).map(|_| rng.u32(8..600)).collect()
}

fn roomy(layers: Layers) -> Rig {
    Rig::of(layers, 16, 20_000, 512, 16)
}

fn cold(layers: Layers, request: &Request) -> Outcome {
    roomy(layers).serve(request.clone())
}

/// Serves `known` and `new` tokens, and returns how many of the known ones were computed again.
fn recomputed(rig: &mut Rig, known: &[u32], new: &[u32]) -> usize {
    known.len().saturating_sub(rig.serve(greedy([known, new].concat(), 1)).cached_tokens)
}

#[test]
fn a_next_turn_computes_at_most_64_tokens_again_however_the_reply_comes_back() {
    for (seed, layers) in (0..30).zip(MODELS.into_iter().cycle()) {
        let (mut rng, mut rig, mut history) = (Rng::with_seed(seed), roomy(layers), Vec::new());
        for turn in 0..3 {
            let known = history.len();
            history.extend(text(100 * seed + turn, rng.usize(1..400)));
            let (prompt_len, outcome) = (history.len(), rig.serve(greedy(history.clone(), rng.usize(1..200))));
            assert!(known.saturating_sub(outcome.cached_tokens) <= 64, "seed {seed}, turn {turn}");
            history.extend(outcome.tokens());
            // The template may rewrite the generation prompt, or the tokenizer cut the reply otherwise.
            history.truncate(
                [history.len(), rng.usize(prompt_len.saturating_sub(16).max(known)..history.len())][rng.usize(..2)],
            );
        }
    }
}

#[test]
fn a_shared_prefix_costs_the_second_request_at_most_512_tokens_and_later_ones_64() {
    for layers in MODELS {
        for len in [17, 100, 511, 527, 528, 1023, 1100] {
            let (mut rig, prefix) = (roomy(layers), text(0, len));
            let found = [1, 2, 3, 4].map(|seed| recomputed(&mut rig, &prefix, &text(seed, 100)));
            assert!(found[1] <= 512 && found[2].max(found[3]) <= 64, "{layers:?} at {len}: {found:?}");
        }
    }
}

#[test]
fn a_burst_computes_its_prefix_once_at_any_budget() {
    for (layers, budget) in MODELS.into_iter().flat_map(|layers| [7, 100, 512, 8192].map(|budget| (layers, budget))) {
        let mut rig = Rig::of(layers, 16, 20_000, budget, 16);
        let requests: Vec<_> = (1..=8).map(|seed| greedy([text(0, 720), text(seed, 90)].concat(), 2)).collect();
        let generations: Vec<_> = requests.iter().map(|request| rig.add(request.clone())).collect();
        rig.drain();
        assert_eq!(rig.scheduler.stats().prefill_tokens_computed, 720 + 8 * 90, "{layers:?}, budget {budget}");
        assert_eq!(Outcome::of(generations.into_iter().last().unwrap()).visible, cold(layers, &requests[7]).visible);
    }
}

#[test]
fn a_sliding_layer_holds_only_its_window() {
    let mut rig = Rig::of(SLIDING, 16, 100, 64, 1);
    assert!(rig.info.num_blocks < 60, "the whole context's KV would need 100");
    let request = greedy(text(0, 1500), 100);
    assert_eq!(rig.serve(request.clone()).visible, cold(SLIDING, &request).visible);
}

#[test]
fn no_budget_pool_guess_cancellation_or_failure_changes_a_reply_or_leaks_a_block() {
    let (mut preemptions, mut hits, mut guesses) = (0, 0, 0);
    for seed in 0..400 {
        let mut rng = Rng::with_seed(seed);
        let (window, state_tokens) = (rng.usize(1..20), rng.usize(1..30));
        let (window, state_tokens) = [(window, 0), (0, state_tokens), (window, state_tokens)][rng.usize(..3)];
        let (layers, size) = (Layers { full: rng.u8(..4) > 0, window, state_tokens }, rng.usize(1..6));
        let mut rig = Rig::of(layers, size, rng.usize(40..120) / size, rng.usize(1..40), rng.usize(1..9));
        rig.info.lookup = rng.bool().then_some(Lookup { least_match: 1, full_match: 2, tokens: 4 });
        let (mut requests, mut generations) = (Vec::new(), Vec::new());
        while requests.len() < 15 {
            match rng.u8(..20) {
                0..6 => {
                    let mut request = random_request(&mut rng, &requests, rig.info.max_model_len);
                    request.prompt_logprobs = (rng.u8(..8) == 0).then_some(2);
                    request.priority = rng.i64(-1..2);
                    request.exports = Exports { reusable: rng.bool(), prompt: rng.bool() };
                    let mut choices = rig.add_together(vec![request.clone(); rng.usize(1..3)]);
                    choices.iter_mut().for_each(|choice| drop(choice.take_exports()));
                    generations.push(choices);
                    request.exports = Exports::default();
                    requests.push((request.clone(), Rig::of(layers, 200, 1, 200, 1).serve(request)));
                }
                6 => drop(rng.choice(generations.iter_mut()).map(Vec::pop)),
                7 => rig.fake.fail_next = rng.u8(..4) == 0,
                _ => rig.step(),
            }
        }
        rig.drain();
        for ((_, expected), choices) in requests.iter().zip(generations) {
            for found in choices.into_iter().map(Outcome::of) {
                let len = if found.failed { found.visible.len() } else { expected.visible.len() };
                assert_eq!(found.visible, expected.visible[..len], "seed {seed}");
            }
        }
        let stats = rig.scheduler.stats();
        (preemptions, hits, guesses) =
            (preemptions + stats.preemptions, hits + stats.prefix_cache_hits, guesses + stats.right_guesses);
    }
    assert!(preemptions > 300 && hits > 10_000 && guesses > 300, "too easy: {preemptions}, {hits}, {guesses}");
}

#[test]
fn a_decode_worker_goes_on_from_a_checkpoint_that_it_pulls() {
    for layers in MODELS {
        let (mut prefill, mut decode, mut block) = (roomy(layers), roomy(layers), Vec::new());
        // The later prompts find checkpoints of the earlier ones, past the place at which they are handed over.
        for len in [5, 320, 700, 705, 705, 730] {
            let request = greedy(text(0, len), 3);
            let (export, mut import) = (prefill.export(&request.prompt), decode.import(&request.prompt).unwrap());
            while let Some(name) = import.missing().first() {
                export
                    .read(export.hashes().iter().position(|found| found == name).expect("it is exported"), &mut block);
                import.add(&block).unwrap();
            }
            drop(import);
            let found = decode.serve(request.clone());
            assert_eq!(found.visible, cold(layers, &request).visible);
            assert!(len - found.cached_tokens <= 32, "{layers:?} at {len}");
        }
    }
}

/// An engine that has just started, over a folder.
fn restarted(layers: Layers, root: &tempfile::TempDir) -> (Rig, DiskTier) {
    let (rig, format) = (roomy(layers), KvFormat { model: 1, dtype: "bf16", int8_kv: false, block_size: 16 });
    let disk = DiskTier::open(root.path(), 1 << 30, format, rig.store.block_bytes()).unwrap();
    (rig, disk)
}

fn save(layers: Layers, root: &tempfile::TempDir, prompt: Vec<u32>) {
    let (mut rig, disk) = restarted(layers, root);
    let mut generation = rig.add(Request { exports: Exports { reusable: true, prompt: false }, ..greedy(prompt, 1) });
    (0..5).for_each(|_| rig.step());
    let Ok(Exported::Reusable(export)) = generation.take_exports().unwrap().try_recv() else { panic!("no export") };
    disk.save(&export).unwrap();
}

/// The tokens of `prompt` that came from disk. The reply must be that of a cold engine.
fn load(layers: Layers, root: &tempfile::TempDir, prompt: Vec<u32>) -> usize {
    let (mut rig, disk) = restarted(layers, root);
    let chain = Arc::new(Chain::new(16, None, prompt.clone()));
    let blocks = rig.store.reachable(&chain, |name| disk.has(name));
    disk.load(&mut rig.store.import(&chain, blocks).unwrap());
    let (found, cold) = (rig.serve(greedy(prompt.clone(), 3)), cold(layers, &greedy(prompt, 3)));
    assert_eq!((found.visible, found.cached_tokens), (cold.visible, 16 * blocks));
    found.cached_tokens
}

#[test]
fn checkpoints_survive_a_restart() {
    for layers in MODELS {
        let root = tempfile::tempdir().unwrap();
        save(layers, &root, text(0, 900));
        assert!(load(layers, &root, text(0, 1000)) >= 900 - 32, "{layers:?}");
        assert!(load(layers, &root, [text(0, 600), text(1, 50)].concat()) >= 512, "{layers:?}");
    }
}

#[test]
fn blocks_stored_before_a_model_slid_are_read_within_its_window_and_no_further() {
    let (root, all_slide) = (tempfile::tempdir().unwrap(), Layers { full: false, ..SLIDING });
    save(Layers::DENSE, &root, text(0, 200));
    assert_eq!(load(all_slide, &root, text(0, 300)), 128);
}

#[test]
fn a_burst_whose_first_request_is_a_step_ahead_computes_under_64_tokens_twice() {
    for len in [100, 496, 900] {
        let mut rig = roomy(RECURRENT);
        let request = |seed| greedy([text(0, len), text(seed, 100)].concat(), 2);
        let _first = rig.add(request(1));
        rig.step();
        let _rest: Vec<_> = (2..=8).map(|seed| rig.add(request(seed))).collect();
        rig.drain();
        let once = len / 16 * 16 + 8 * (100 + len % 16);
        assert!(rig.scheduler.stats().prefill_tokens_computed < once as u64 + 64, "at {len}");
    }
}
