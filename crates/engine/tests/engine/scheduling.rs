use std::collections::HashSet;
use std::time::Instant;

use fastrand::Rng;
use kvloom_engine::{Request, Sampling, Sequence, SubmitError, TokenField};

use crate::fake::{Outcome, Rig, VOCAB, greedy};

fn burst(rig: &mut Rig, requests: u32, shared: u32, own: usize) -> Vec<kvloom_engine::Generation> {
    let prompt = |request| (0..shared).map(|position| position % 500).chain(vec![500 + request; own]);
    (0..requests).map(|request| rig.add(greedy(prompt(request), 2))).collect()
}

#[test]
fn a_burst_reuses_blocks_in_the_step_that_fills_them() {
    let mut rig = Rig::new(16, 100, 100, 8);
    let _generations = burst(&mut rig, 4, 160, 10);
    rig.step();
    assert_eq!(rig.fake.last_batch.pop(), Some(0..100));
    rig.step();
    assert_eq!(rig.fake.last_batch, [100..170, 160..170, 160..170, 160..170]);
}

#[test]
fn a_burst_computes_its_prefix_once_at_any_budget() {
    for budget in [1, 7, 16, 100, 512, 1611, 1612, 8192] {
        let mut rig = Rig::new(16, 200, budget, 8);
        let generations = burst(&mut rig, 8, 1600, 11);
        rig.drain();
        let computed: usize =
            generations.into_iter().map(|generation| 1611 - Outcome::of(generation).cached_tokens).sum();
        assert_eq!((computed, rig.scheduler.stats().prefill_tokens_computed), (1688, 1688), "budget {budget}");
    }
}

#[test]
fn a_cancelled_prefill_stops_and_its_finished_blocks_are_inherited() {
    let mut rig = Rig::new(16, 100, 100, 8);
    let mut generations = burst(&mut rig, 2, 400, 5);
    rig.step();
    rig.step();
    drop(generations.remove(0));
    rig.drain();
    assert_eq!(Outcome::of(generations.remove(0)).cached_tokens, 192);
    assert_eq!(rig.scheduler.stats().prefill_tokens_computed, 200 + 405 - 192);
}

#[test]
fn the_last_token_is_always_computed() {
    let mut rig = Rig::new(64, 10, 512, 8);
    let cached = [129, 128, 129].map(|len| rig.serve(greedy(0..len, 1)).cached_tokens);
    assert_eq!(cached, [0, 64, 128]);
}

#[test]
fn the_next_turn_reuses_the_reply() {
    let mut rig = Rig::new(4, 20, 512, 8);
    let reply = rig.serve(greedy(0..6, 11)).tokens();
    assert_eq!(rig.serve(greedy((0..6).chain(reply).chain([1]), 1)).cached_tokens, 16);
}

#[test]
fn only_the_same_salt_hits() {
    let mut rig = Rig::new(4, 20, 512, 8);
    let mut cached =
        |salt: Option<&str>| rig.serve(Request { salt: salt.map(Into::into), ..greedy(0..9, 1) }).cached_tokens;
    assert_eq!([Some("a"), Some("b"), None, Some("a"), None].map(&mut cached), [0, 0, 0, 8, 8]);
}

#[test]
fn a_request_that_cannot_run_is_refused() {
    let info = Rig::new(4, 5, 512, 8).info;
    let error = |request| Sequence::new(request, &info, Instant::now()).err();
    let too_long =
        |prompt_tokens, max_tokens| Some(SubmitError::TooLong { prompt_tokens, max_tokens, max_model_len: 20 });
    let unknown = |field| Some(SubmitError::UnknownToken { id: 600, vocab_size: VOCAB, field });
    let biased = Sampling { logit_bias: vec![(600, 1.0)], ..Sampling::default() };
    assert_eq!(error(greedy(0..15, 5)), None);
    assert_eq!(error(greedy(0..15, 6)), too_long(15, Some(6)));
    assert_eq!(error(greedy(0..15, usize::MAX)), too_long(15, Some(usize::MAX)));
    assert_eq!(error(Request { max_tokens: None, ..greedy(0..20, 1) }), too_long(20, None));
    assert_eq!(error(greedy([], 1)), Some(SubmitError::EmptyPrompt));
    assert_eq!(error(greedy([600], 1)), unknown(TokenField::Prompt));
    assert_eq!(error(Request { stop_tokens: vec![600], ..greedy([1], 1) }), unknown(TokenField::StopTokens));
    assert_eq!(error(Request { sampling: biased, ..greedy([1], 1) }), unknown(TokenField::LogitBias));
}

/// A request that often shares a prefix with an earlier one, or continues its reply.
pub(crate) fn random_request(rng: &mut Rng, earlier: &[(Request, Outcome)], limit: usize) -> Request {
    let mut prompt = rng
        .choice(earlier)
        .map_or(Vec::new(), |(request, outcome)| [request.prompt.clone(), outcome.tokens()].concat());
    prompt.truncate(rng.usize(..limit));
    prompt.extend((0..rng.usize(usize::from(prompt.is_empty())..12)).map(|_| rng.u32(..3)));
    prompt.truncate(limit - 1);
    let max_tokens = rng.usize(1..=20.min(limit - prompt.len()));
    let sampling = Sampling {
        temperature: f32::from(rng.bool()),
        seed: Some(rng.u64(..3)),
        presence_penalty: 0.5,
        ..Sampling::default()
    };
    Request { sampling, salt: (rng.u8(..6) == 0).then(|| "tenant".into()), ..greedy(prompt, max_tokens) }
}

fn alone(request: &Request) -> Outcome {
    Rig::new(200, 1, 200, 1).serve(request.clone())
}

#[test]
fn no_budget_pool_cancellation_or_failure_changes_a_reply_or_leaks_a_block() {
    let (mut preemptions, mut hits, mut failures) = (0, 0, 0);
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let mut rig = Rig::new(rng.usize(1..6), rng.usize(6..24), rng.usize(1..40), rng.usize(1..9));
        let (mut requests, mut generations) = (Vec::new(), Vec::new());
        while requests.len() < 20 {
            match rng.u8(..20) {
                0..8 => {
                    let mut request = random_request(&mut rng, &requests, rig.info.max_model_len);
                    request.prompt_logprobs = (rng.u8(..8) == 0).then_some(2);
                    generations.push(Some(rig.add(request.clone())));
                    requests.push((request.clone(), alone(&request)));
                }
                8 => drop(rng.choice(generations.iter_mut()).map(Option::take)),
                9 => rig.fake.fail_next = rng.bool(),
                _ => rig.step(),
            }
            let stats = rig.scheduler.stats();
            assert!(stats.active_blocks + stats.cached_blocks <= rig.info.num_blocks, "seed {seed}");
        }
        rig.drain();
        for ((request, expected), generation) in requests.iter().zip(generations) {
            let Some(found) = generation.map(Outcome::of) else { continue };
            let len = if found.failed { found.visible.len() } else { expected.visible.len() };
            assert_eq!(found.visible, expected.visible[..len], "seed {seed}");
            assert!(found.cached_tokens < request.prompt.len(), "seed {seed}");
            failures += usize::from(found.failed);
        }
        preemptions += rig.scheduler.stats().preemptions;
        hits += rig.scheduler.stats().prefix_cache_hits;
    }
    assert!(preemptions > 300 && hits > 3000 && failures > 100, "too easy: {preemptions}, {hits}, {failures}");
}

#[test]
fn without_eviction_each_distinct_block_is_computed_at_most_once() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let size = rng.usize(1..9);
        let mut rig = Rig::new(size, 2000, rng.usize(1..100), rng.usize(1..20));
        let (mut requests, mut generations, mut blocks, mut tails) = (Vec::new(), Vec::new(), HashSet::new(), 0);
        for _ in 0..15 {
            let request = random_request(&mut rng, &requests, 80);
            let matchable = (request.prompt.len() - 1) / size;
            blocks.extend((1..=matchable).map(|count| (request.salt.clone(), request.prompt[..count * size].to_vec())));
            tails += request.prompt.len() - matchable * size;
            generations.push(rig.add(request.clone()));
            requests.push((request.clone(), alone(&request)));
            (0..rng.usize(..3)).for_each(|_| rig.step());
        }
        rig.drain();
        let outcomes = requests.iter().zip(generations.into_iter().map(Outcome::of));
        let computed: usize =
            outcomes.map(|((request, _), outcome)| request.prompt.len() - outcome.cached_tokens).sum();
        assert_eq!(computed as u64, rig.scheduler.stats().prefill_tokens_computed, "seed {seed}");
        assert!(computed <= size * blocks.len() + tails, "seed {seed}");
    }
}

#[test]
fn the_oldest_request_advances_in_every_step_of_a_full_pool() {
    let mut rig = Rig::new(4, 10, 64, 8);
    let mut oldest = rig.add(greedy(0..4, 36));
    let _younger: Vec<_> = (1..6).map(|first| rig.add(greedy(first..first + 4, 30))).collect();
    for step in 0..36 {
        rig.step();
        assert!(std::iter::from_fn(|| oldest.try_next()).count() > 0, "step {step}");
    }
    assert!(rig.scheduler.stats().preemptions >= 5);
}
