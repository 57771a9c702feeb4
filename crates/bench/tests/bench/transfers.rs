use kvloom_bench::speeds::Preset;
use kvloom_bench::transfers::{SlowTier, Transfers};
use kvloom_bench::workload::{AgentOptions, Kind, Synthetic};
use kvloom_route::{Policy, Pulls};

use crate::agents::{recordings, replay};
use crate::*;

fn pulling(pull_token_s: f64, speeds: Speeds) -> Speeds {
    Speeds { transfers: Transfers { pull_token_s: Some(pull_token_s), ..speeds.transfers }, ..speeds }
}

fn tiered(tokens: u64, load_token_s: f64, speeds: Speeds) -> Speeds {
    Speeds { transfers: Transfers { tier: Some(SlowTier { tokens, load_token_s }), ..speeds.transfers }, ..speeds }
}

/// The mean time to the first token, without the longest.
fn mean_but_longest(run: &Summary) -> Option<f64> {
    Some((run.ttft_mean_s? * run.requests as f64 - run.ttft_max_s?) / (run.requests - 1) as f64)
}

#[test]
fn pulls_from_one_worker_share_its_link() {
    let (speeds, blocks) = (pulling(1e-4, speeds()), Vec::from_iter(0..16));
    for pullers in [1, 3] {
        let rows = [vec![row(0, &blocks, 1)], vec![row(20, &blocks, 1); pullers]].concat();
        let policy = PolicyConfig { policy: Policy::RoundRobin, ..PolicyConfig::default() };
        let run = simulate(Fleet { scheduler: &policy.into(), ..fleet(4, &speeds) }, &trace(&rows));
        assert_eq!(run.pulled_tokens, Some(8176 * pullers as u64));
        assert_near(mean_but_longest(&run), pullers as f64 * 0.8176 + 0.026);
    }
}

#[test]
fn a_slower_tier_gives_back_what_memory_has_evicted_at_its_own_speed() {
    let rows = trace(&[row(0, &[1, 2], 1), row(10, &[3, 4], 1), row(20, &[1, 2], 1)]);
    let run = |tokens| simulate(fleet(1, &tiered(tokens, 4e-3, Speeds { cache_tokens: 1100, ..speeds() })), &rows);
    assert_eq!([1100, 4000].map(|tokens| run(tokens).loaded_tokens), [None, Some(1008)]);
    assert_near(run(4000).ttft_max_s, 4.032 + 0.026);
}

/// The larger fleet is one that the router samples.
#[test]
fn fast_links_raise_the_hit_rate_and_slow_ones_are_hardly_used() {
    let speeds = Preset::ALL[0].speeds();
    for (workers, seed) in [(4, 0), (4, 1), (70, 2)] {
        let shape = Synthetic { kind: Kind::MultiTurn, input_tokens: 3000, spread: 0.95, ..Synthetic::default() };
        let shape = Synthetic { requests: 1000.max(30 * workers), rate: 2.5 * workers as f64, ..shape };
        let workload = shape.generate(seed).unwrap();
        let run = |speeds: &Speeds, pulls| {
            let scheduler = &SchedulerConfig { pulls, ..SchedulerConfig::default() };
            simulate(Fleet { scheduler, ..fleet(workers, speeds) }, &workload)
        };
        let [fast, slow] = [0.15, 4.0].map(|share| pulling(share * speeds.prefill_token_s, speeds.clone()));
        let without = run(&speeds, Pulls::ByFormat);
        assert_eq!(run(&fast, Pulls::Off), without);
        let [fast, slow] = [fast, slow].map(|speeds| run(&speeds, Pulls::ByFormat));
        assert!(fast.hit_rate > without.hit_rate && fast.ttft_mean_s < without.ttft_mean_s, "{fast:?}\n{without:?}");
        assert!(slow.pulled_tokens < fast.pulled_tokens.map(|tokens| tokens / 4), "{slow:?}\n{fast:?}");
    }
}

/// Each worker's memory holds about ten sessions, and the agents are three times as many.
#[test]
fn a_slower_tier_keeps_the_agents_that_memory_cannot() {
    let speeds = Speeds { cache_tokens: 30_000, ..speeds() };
    let options = AgentOptions { warmup: 150.0, duration: 300.0, agents: Some(60), ..AgentOptions::default() };
    let workload = replay(&recordings(0), options).unwrap();
    let [without, with] =
        [speeds.clone(), tiered(120_000, 1e-4, speeds)].map(|speeds| simulate(fleet(2, &speeds), &workload));
    let enough = without.steps_per_minute.map(|steps| 1.5 * steps);
    assert!(with.steps_per_minute > enough && with.hit_rate > Some(0.9), "{with:?}\n{without:?}");
}

#[test]
fn any_fleet_that_fetches_ends_every_request_and_repeats_its_run() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (kind, rate) = (Kind::ALL[rng.usize(..3)], 10_f64.powf(rng.f64() * 3.0));
        let workload = Synthetic { kind, rate, requests: 120, ..Synthetic::default() }.generate(seed).unwrap();
        let policy = Policy::ALL[rng.usize(..5) * usize::from(rng.bool())];
        let policy = PolicyConfig { policy, max_in_flight: rng.bool().then(|| rng.u64(1..4)), ..Default::default() };
        let mut speeds = Speeds { cache_tokens: rng.u64(800..8000), ..speeds() };
        let [pull, load] = [(); 2].map(|()| 10_f64.powf(-6.0 + 4.0 * rng.f64()));
        speeds.transfers = Transfers {
            pull_token_s: (rng.u8(..4) > 0).then_some(pull),
            tier: rng.bool().then(|| SlowTier { tokens: rng.u64(1..30_000), load_token_s: load }),
        };
        let routers = Routers { replicas: [1, 3][rng.usize(..2)], share_delay: rng.bool().then(|| rng.f64() / 10.0) };
        let (workers, prefill_workers) = ([2, 3, 70][rng.usize(..3)], rng.usize(..2));
        let fleet = Fleet { scheduler: &policy.into(), prefill_workers, routers, ..fleet(workers, &speeds) };
        assert_eq!(simulate(fleet, &workload).requests, 120, "seed {seed}");
        assert_eq!(fleet.simulate(&workload, seed), fleet.simulate(&workload, seed), "seed {seed}");
    }
}
