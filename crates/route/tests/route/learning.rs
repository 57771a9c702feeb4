//! What the router works out from replies alone.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};

use fastrand::Rng;
use kvloom_route::{
    Ending, Miss, MissReason, Policy, PolicyConfig, Prompt, PromptKind, RoutingRequest, Seconds, Tokens, Usage,
};

use crate::{Fleet, ROOMY, streamed};

fn document(number: u64, tokens: Tokens) -> Prompt {
    Prompt::from_keys(PromptKind::Completion, (0..tokens / 100).map(|block| number << 32 | block), 100)
}

#[derive(Clone, Copy, PartialEq)]
enum Prompts {
    OneAtATime,
    AllAtOnce,
}

struct Race {
    fleet: Fleet,
    mean_first_token: Seconds,
    /// The share of the second half of the requests that were held.
    held: f64,
}

/// Unrelated prompts of mixed lengths, at nine tenths of what workers of these speeds can compute one at a time.
/// Attention slows a long one by a quarter.
fn race(policy: Policy, rates: &[f64], prompts: Prompts, seed: u64) -> Race {
    const REQUESTS: u64 = 1000;
    let (mut fleet, mut rng) = (Fleet::new(policy, rates.len(), ROOMY), Rng::with_seed(seed));
    let (mut free, mut waiting, mut first_tokens) = (vec![0.0; rates.len()], HashMap::new(), BinaryHeap::new());
    let (mut arrival, mut sent, mut total, mut held) = (0.0, 0, 0.0, 0);
    while sent < REQUESTS || !first_tokens.is_empty() {
        // The bits of positive floats sort as the floats do.
        let first_token = first_tokens.peek().map(|Reverse((time, _))| f64::from_bits(*time));
        let next = [(sent < REQUESTS).then_some(arrival), first_token, fleet.scheduler.next_wake(fleet.now)];
        fleet.now = next.into_iter().flatten().min_by(f64::total_cmp).unwrap();
        if first_token == Some(fleet.now) {
            let Reverse((_, id)) = first_tokens.pop().unwrap();
            fleet.scheduler.first_token(fleet.now, id);
            fleet.scheduler.finish(fleet.now, id, Ending::Served(None));
        } else if arrival == fleet.now {
            let tokens = if rng.u8(..10) == 0 { 20_000 } else { 1000 };
            waiting.insert(fleet.submit(streamed(&document(sent, tokens))), (arrival, tokens));
            (sent, arrival) = (sent + 1, arrival - rng.f64().ln() * 3410.0 / (0.9 * rates.iter().sum::<f64>()));
        }
        for (id, verdict) in fleet.verdicts() {
            let ((arrived, tokens), worker) = (waiting.remove(&id).unwrap(), verdict.unwrap().endpoint.index());
            let start = if prompts == Prompts::OneAtATime { fleet.now.max(free[worker]) } else { fleet.now };
            free[worker] = start + 0.002 + tokens as f64 * (1.0 + tokens as f64 / 80_000.0) / rates[worker];
            first_tokens.push(Reverse((free[worker].to_bits(), id)));
            total += free[worker] - arrived;
            held += u64::from(sent > REQUESTS / 2 && fleet.now > arrived);
        }
    }
    assert!(waiting.is_empty(), "seed {seed}: requests are held while every worker idles");
    Race { fleet, mean_first_token: total / REQUESTS as f64, held: held as f64 / (REQUESTS / 2) as f64 }
}

#[test]
fn each_workers_speed_is_learned() {
    for seed in 0..5 {
        let rates = [3000.0, 10_000.0, 40_000.0];
        let Race { fleet, .. } = race(Policy::Cost, &rates, Prompts::OneAtATime, seed);
        for (worker, rate) in rates.into_iter().enumerate() {
            let learned = fleet.status(worker).prefill_rate.unwrap();
            assert!((0.8..1.25).contains(&(learned / rate)), "seed {seed}: {learned} for {rate}");
        }
    }
}

/// A worker on a CPU: 600 prompt tokens a second and 20 ms for each later token, with timings that are off by a tenth.
#[test]
fn a_few_short_unstreamed_requests_teach_no_absurd_speed() {
    for seed in 0..200 {
        let (mut fleet, mut rng) = (Fleet::new(Policy::Cost, 1, ROOMY), Rng::with_seed(seed));
        let longest = [4, 16, 64, 256][seed as usize % 4];
        for number in 0..3 {
            let (prompt, output) = (rng.u64(10..30), rng.u64(longest / 2..=longest));
            let id = fleet.submit(RoutingRequest {
                prompt: Prompt::from_keys(PromptKind::Completion, [number], prompt),
                ..Default::default()
            });
            fleet.now += (0.02 * output as f64 + prompt as f64 / 600.0) * (0.9 + 0.2 * rng.f64());
            fleet.scheduler.finish(fleet.now, id, Ending::Served(Some(Usage { prompt, cached: Some(0), output })));
            let learned = fleet.status(0).prefill_rate.unwrap();
            let most = if longest > 4 { 10_000.0 } else { 60_000.0 };
            assert!((100.0..most).contains(&learned), "seed {seed}: {learned} tokens a second");
        }
    }
}

#[test]
fn pricing_work_beats_counting_requests() {
    for seed in 0..5 {
        let [cost, least_load] = [Policy::Cost, Policy::LeastLoad]
            .map(|policy| race(policy, &[10_000.0; 4], Prompts::OneAtATime, seed).mean_first_token);
        assert!(cost * 1.3 < least_load, "seed {seed}: {cost} against {least_load}");
    }
}

#[test]
fn requests_are_held_only_for_workers_that_would_make_them_wait() {
    for seed in 0..5 {
        let held = |prompts| race(Policy::Cost, &[10_000.0; 2], prompts, seed).held;
        assert!(held(Prompts::OneAtATime) > 0.3 && held(Prompts::AllAtOnce) < 0.02, "seed {seed}");
    }
}

/// As when a worker's batch is full, and each request waits for a reply to end.
#[test]
fn a_flood_waits_in_the_router_when_a_workers_pace_does_not_depend_on_the_prompt() {
    const TURN: Seconds = 0.02;
    for seed in 0..10 {
        let (mut fleet, mut rng) = (Fleet::new(Policy::Cost, 1, ROOMY), Rng::with_seed(seed));
        let (mut at_worker, mut free) = (VecDeque::new(), 0.0);
        for tick in 0..5000 {
            fleet.now += TURN / 10.0;
            if let Some((_, id)) = at_worker.pop_front_if(|(end, _)| *end <= fleet.now) {
                fleet.scheduler.first_token(fleet.now, id);
                fleet.scheduler.finish(fleet.now, id, Ending::Served(None));
            }
            fleet.submit(streamed(&document(tick, rng.u64(100..=200 + 100 * seed))));
            for (id, _) in fleet.verdicts().into_iter().filter(|(_, verdict)| verdict.is_ok()) {
                free = fleet.now.max(free) + TURN;
                at_worker.push_back((free, id));
            }
            assert!(tick < 2500 || (1..40).contains(&at_worker.len()), "seed {seed}: {} there", at_worker.len());
        }
    }
}

/// The miss as it was predicted, and as a usage of `cached` tokens confirms it.
fn serve(fleet: &mut Fleet, prompt: &Prompt, cached: Tokens) -> [Option<MissReason>; 2] {
    let (id, placement) = fleet.start(prompt);
    let usage = Usage { prompt: prompt.tokens(), cached: Some(cached), output: 1 };
    [Some(placement.miss), fleet.scheduler.finish(fleet.now, id, Ending::Served(Some(usage)))]
        .map(|miss| Miss::reason(miss.unwrap()))
}

#[test]
fn each_miss_has_its_reason() {
    use MissReason::{Evicted, New, RoutedAway, StaleIndex};
    let [a, b] = [0, 1].map(|number| document(number, 1000));
    let mut fleet = Fleet::new(Policy::Cost, 1, 1000);
    assert_eq!(serve(&mut fleet, &a, 0), [Some(New); 2]);
    assert_eq!(serve(&mut fleet, &a, 992), [None; 2]);
    assert_eq!(serve(&mut fleet, &a, 0), [None, Some(StaleIndex)]);
    assert_eq!(serve(&mut fleet, &b, 0), [Some(New); 2]);
    assert_eq!(serve(&mut fleet, &a, 0), [Some(Evicted); 2]);

    let mut fleet = Fleet::new(Policy::RoundRobin, 2, 1000);
    serve(&mut fleet, &a, 0);
    assert_eq!(serve(&mut fleet, &a, 0), [Some(RoutedAway); 2]);
}

#[test]
fn a_miss_drops_what_is_older_too() {
    let mut fleet = Fleet::new(Policy::Cost, 1, ROOMY);
    let prompts = [0, 1, 2].map(|number| document(number, 1000));
    prompts.iter().for_each(|prompt| _ = serve(&mut fleet, prompt, 0));
    serve(&mut fleet, &prompts[1], 0);
    assert_eq!(prompts.map(|prompt| fleet.prefix_match(0, &prompt).matched), [0, 1000, 1000]);
}

#[test]
fn the_size_of_a_silent_workers_cache_is_found_out() {
    for (seed, held) in [(0, 10), (1, 50), (2, 150)] {
        let (mut fleet, mut rng, mut recent) =
            (Fleet::with(PolicyConfig::default(), 1), Rng::with_seed(seed), Vec::new());
        for _ in 0..3000 {
            let number = rng.u64(..3 * held as u64);
            serve(&mut fleet, &document(number, 10_000), if recent.contains(&number) { 10_000 } else { 0 });
            recent.retain(|&other| other != number);
            recent.insert(0, number);
            recent.truncate(held);
        }
        let share = fleet.status(0).cache_capacity as f64 / (held * 10_000) as f64;
        assert!((0.8..1.25).contains(&share), "{held} documents: {share}");
    }
}

#[test]
fn a_router_that_restarts_finds_a_warm_prefix_again() {
    let mut fleet = Fleet::with(PolicyConfig::default(), 2);
    assert_eq!(serve(&mut fleet, &document(0, 1000), 992)[0], Some(MissReason::New));
    assert_eq!(fleet.run(&document(0, 2000)).prefix.matched, 1000);
}

#[test]
fn failures_rest_a_worker_and_client_errors_do_not() {
    for (ending, rests) in [(Ending::Failed, true), (Ending::Abandoned, false)] {
        let mut fleet = Fleet::new(Policy::RoundRobin, 2, ROOMY);
        for _ in 0..20 {
            let (id, placement) = fleet.start(&Prompt::default());
            fleet.scheduler.finish(
                0.0,
                id,
                if placement.endpoint.index() == 0 { ending } else { Ending::Served(None) },
            );
        }
        let is_used = |fleet: &mut Fleet| (0..2).any(|_| fleet.run(&Prompt::default()).endpoint.index() == 0);
        assert_eq!((fleet.status(0).breaker_open, is_used(&mut fleet)), (rests, !rests));
        fleet.now += 2.0;
        assert!(is_used(&mut fleet));
    }
}
