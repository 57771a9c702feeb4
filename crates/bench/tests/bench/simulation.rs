use kvloom_bench::planning::Goal;
use kvloom_bench::workload::{Kind, Synthetic};
use kvloom_route::{AffinityConfig, Policy, QueueSize};

use crate::*;

#[test]
fn a_request_takes_its_prefill_and_then_a_step_a_token() {
    let run = simulate(fleet(1, &speeds()), &trace(&[row(0, &[1, 2], 101)]));
    assert_near(run.ttft_mean_s, 1.024 + 0.02);
    assert_near(run.tpot_mean_s, 0.01);
}

#[test]
fn a_prefix_hits_until_it_is_evicted() {
    let rows = trace(&[row(0, &[1, 2], 1), row(10, &[3, 4], 1), row(20, &[1, 2, 5, 6], 1)]);
    let hit_rate = |cache_tokens| simulate(fleet(1, &Speeds { cache_tokens, ..speeds() }), &rows).hit_rate;
    assert_eq!(hit_rate(4000), Some(0.25));
    let rows = trace(&[row(0, &[1, 2], 1), row(10, &[3, 4], 1), row(20, &[1, 2], 1)]);
    assert_eq!(simulate(fleet(1, &Speeds { cache_tokens: 1600, ..speeds() }), &rows).hit_rate, Some(1.0 / 6.0));
}

#[test]
fn a_long_prompt_stalls_running_replies_unless_a_prefill_worker_takes_it() {
    let (speeds, rows) = (speeds(), trace(&[row(0, &[1], 201), row(1, &[2, 3, 4, 5], 1)]));
    assert_near(simulate(fleet(1, &speeds), &rows).tpot_mean_s, 0.01 + 2.048 / 200.0);
    assert_near(simulate(Fleet { prefill_workers: 1, ..fleet(1, &speeds) }, &rows).tpot_mean_s, 0.01);
}

#[test]
fn the_chat_template_adds_tokens_and_its_preamble_is_shared() {
    let speeds = Speeds { message_tokens: 8, preamble_tokens: 32, ..speeds() };
    let run = simulate(fleet(1, &speeds), &trace(&[row(0, &[1, 2], 1), row(10, &[3], 1)]));
    assert_eq!((run.prompt_tokens, run.hit_rate), (1616, Some(32.0 / 1616.0)));
}

#[test]
fn moving_kv_takes_its_time() {
    let speeds = Speeds { transfer_token_s: 0.002, ..speeds() };
    let run = simulate(Fleet { prefill_workers: 1, ..fleet(1, &speeds) }, &trace(&[row(0, &[1, 2], 1)]));
    assert_near(run.ttft_mean_s, 3.0 * 1.024 + 0.03);
}

#[test]
fn any_fleet_ends_every_request_and_repeats_its_run() {
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (kind, rate) = (Kind::ALL[rng.usize(..3)], 10_f64.powf(rng.f64() * 3.0));
        let shape = Synthetic { kind, rate, requests: 120, ..Synthetic::default() };
        let workload = shape.generate(seed).unwrap().in_closed_loop(rng.bool().then(|| rng.usize(1..40)));
        let policy = PolicyConfig {
            policy: Policy::ALL[rng.usize(..8) % 5 * usize::from(rng.bool())],
            queue_limit: QueueSize { requests: rng.usize(..100), bytes: 1 << 20 },
            max_in_flight: rng.bool().then(|| rng.u64(1..4)),
            affinity: (rng.u8(..4) == 0).then(AffinityConfig::default),
            ..PolicyConfig::default()
        };
        let speeds = Speeds { cache_tokens: rng.u64(800..8000), ..speeds() };
        let (workers, prefill_workers, ranks) = ([1, 3, 70][rng.usize(..3)], rng.usize(..3), rng.usize(1..3));
        let routers =
            Routers { replicas: [1, 1, 3][rng.usize(..3)], share_delay: rng.bool().then(|| rng.f64() / 10.0) };
        let fleet = Fleet { scheduler: &policy.into(), workers, prefill_workers, ranks, speeds: &speeds, routers };
        assert_eq!(simulate(fleet, &workload).requests, 120, "seed {seed}");
        assert_eq!(fleet.simulate(&workload, seed), fleet.simulate(&workload, seed), "seed {seed}");
    }
}

#[test]
fn a_plan_is_the_smallest_fleet_that_meets_the_goal() {
    let workload =
        Synthetic { requests: 400, rate: 5.0, input_tokens: 1000, ..Synthetic::default() }.generate(0).unwrap();
    let (speeds, goal) = (speeds(), Goal { targets: TARGETS, attainment: 0.9, max_workers: 32 });
    let plan = goal.plan(&[fleet(1, &speeds)], &workload, 0).unwrap();
    let found: Vec<_> = plan.runs.iter().map(|run| run.summary(TARGETS)).collect();
    assert!(found.len() == 2 && found.iter().all(|run| run.attainment >= 0.9));
    let shapes =
        |is_split| found.iter().filter_map(|run| run.shape).find(|shape| (shape.prefill_workers > 0) == is_split);
    assert!(simulate(fleet(shapes(false).unwrap().workers - 1, &speeds), &workload).attainment < 0.9);
    assert!(shapes(true).is_some_and(|shape| shape.prefill_workers > shape.workers));

    let error = Goal { max_workers: 2, ..goal }.plan(&[fleet(1, &speeds)], &workload, 0).unwrap_err();
    assert!(error.to_string().starts_with("no fleet of up to 2 workers"));
}
