use kvloom_bench::simulation::{Autoscaler, Signal};
use kvloom_bench::workload::{AgentOptions, Kind, Synthetic, Wave};
use kvloom_route::{Policy, ScalingGoal};

use crate::agents::{recordings, replay};
use crate::*;

fn autoscaler(signal: Signal) -> Autoscaler {
    Autoscaler { signal, goal: ScalingGoal::default(), min_workers: 1, max_workers: 64, scale_down_window: 60.0 }
}

fn scale(fleet: Fleet, workload: &Workload, scaler: Autoscaler) -> Summary {
    fleet.autoscale(workload, scaler, 0).summary(TARGETS)
}

/// What kvloom asks for, on average, of a fleet that keeps its size.
fn asked_of(fleet: Fleet, workload: &Workload) -> f64 {
    let fixed = Autoscaler { min_workers: fleet.workers, max_workers: fleet.workers, ..autoscaler(Signal::Kvloom) };
    scale(fleet, workload, fixed).workers_needed_mean.unwrap()
}

fn smallest(speeds: &Speeds, workload: &Workload) -> usize {
    let sizes = Vec::from_iter(1..=32);
    sizes[sizes.partition_point(|&workers| simulate(fleet(workers, speeds), workload).attainment < 0.9)]
}

/// Agents whose conversations fill about ten caches, and who would keep few workers busy if they all hit.
fn agents() -> (Speeds, Workload) {
    let options = AgentOptions { agents: Some(48), warmup: 300.0, duration: 300.0, ..AgentOptions::default() };
    let speeds = Speeds { cache_tokens: 20_000, prefill_token_s: 0.002, ..speeds() };
    (speeds, replay(&recordings(0), options).unwrap())
}

#[test]
fn a_wave_keeps_a_share_of_the_requests_that_rises_and_falls() {
    let requests = |count, period| {
        let steady = Synthetic { requests: count, rate: 100.0, ..Synthetic::default() }.generate(0).unwrap();
        steady.in_waves(Wave { swing: 5.0, period }, 0).unwrap().requests() as f64 / count as f64
    };
    assert_near(Some(requests(10_000, 50.0)), 0.6);
    assert_near(Some(requests(10_000, 1e6)), 0.2);
}

#[test]
fn a_worker_costs_from_when_it_is_asked_for_and_serves_only_when_it_has_started() {
    let (speeds, shape) = (speeds(), Synthetic { requests: 600, rate: 2.0, input_tokens: 800, ..Synthetic::default() });
    let run = |startup| {
        let goal = ScalingGoal { startup, ..ScalingGoal::default() };
        let scaler = Autoscaler { goal, max_workers: 4, ..autoscaler(Signal::InFlight(0.01)) };
        scale(fleet(1, &speeds), &shape.generate(0).unwrap(), scaler)
    };
    let (quick, never) = (run(10.0), run(10_000.0));
    assert!(quick.attainment > 0.8 && quick.requests_by_worker.len() == 4, "{quick:?}");
    assert!(never.attainment < 0.1 && never.requests_by_worker.len() == 1, "{never:?}");
    assert_near(never.worker_hours, 4.0 * never.duration_s / 3600.0);
}

#[test]
fn the_need_is_about_the_same_on_either_side_of_the_cache_cliff_and_behind_replicas() {
    let (speeds, workload) = agents();
    let right = smallest(&speeds, &workload);
    let replicas = Routers { replicas: 3, share_delay: Some(0.001) };
    for (workers, routers) in [(right / 3, Routers::default()), (3 * right, Routers::default()), (right, replicas)] {
        let asked = asked_of(Fleet { routers, ..fleet(workers, &speeds) }, &workload);
        assert!((0.85..1.5).contains(&(asked / right as f64)), "{asked} asked of {workers}, and {right} is right");
    }
    let roomy = Speeds { cache_tokens: 1_000_000, ..speeds.clone() };
    assert!(asked_of(fleet(right, &roomy), &workload) < 0.8 * asked_of(fleet(right, &speeds), &workload));
}

#[test]
fn kvloom_follows_a_wave_on_fewer_worker_hours_than_the_peaks_fleet_and_no_queue_length_does_as_well() {
    let (speeds, wave) = (speeds(), Wave { swing: 5.0, period: 3600.0 });
    let shape = Synthetic { kind: Kind::MultiTurn, rate: 3.0, input_tokens: 2000, ..Synthetic::default() };
    let peak = smallest(&speeds, &Synthetic { requests: 1500, ..shape }.generate(1).unwrap());
    let workload = Synthetic { requests: 10_800, ..shape }.generate(1).unwrap().in_waves(wave, 1).unwrap();
    let run = |signal| scale(fleet(peak / 3, &speeds), &workload, autoscaler(signal));
    let kvloom = run(Signal::Kvloom);
    assert!(kvloom.attainment >= 0.9 && kvloom.worker_hours < Some(0.8 * peak as f64), "{peak}: {kvloom:?}");
    for queue in [0.03, 0.3].map(Signal::Queue).map(run) {
        assert!(queue.attainment < kvloom.attainment || queue.worker_hours > kvloom.worker_hours, "{queue:?}");
    }
}

#[test]
fn any_autoscaled_fleet_answers_every_request_within_its_bounds_and_repeats_its_run() {
    for seed in 0..30 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let shape = Synthetic { kind: Kind::ALL[rng.usize(..3)], requests: 300, ..Synthetic::default() };
        let workload = shape.generate(seed).unwrap().in_waves(Wave { swing: 5.0, period: 100.0 }, seed).unwrap();
        let policy = PolicyConfig { policy: Policy::ALL[rng.usize(..5) * rng.usize(..2)], ..PolicyConfig::default() };
        let routers = Routers { replicas: rng.usize(1..3), share_delay: rng.bool().then_some(0.01) };
        let (scheduler, speeds, prefill_workers) = (policy.into(), speeds(), rng.usize(..3));
        let plain = fleet(rng.usize(1..9), &speeds);
        let fleet = Fleet { scheduler: &scheduler, prefill_workers, ranks: rng.usize(1..3), routers, ..plain };
        let scaler = Autoscaler {
            goal: ScalingGoal { startup: 30.0 * rng.f64(), ..ScalingGoal::default() },
            max_workers: 6,
            scale_down_window: 30.0 * rng.f64(),
            ..autoscaler([Signal::Kvloom, Signal::Queue(0.01), Signal::InFlight(0.2)][rng.usize(..3)])
        };
        let run = fleet.autoscale(&workload, scaler, seed);
        let summary = run.summary(TARGETS);
        assert_eq!((summary.requests, summary.errors), (workload.requests() as u64, 0), "seed {seed}");
        let mean = 3600.0 * summary.worker_hours.unwrap() / summary.duration_s;
        assert!((0.99..=12.1).contains(&mean), "seed {seed}: {mean}");
        assert_eq!(run, fleet.autoscale(&workload, scaler, seed), "seed {seed}");
    }
}
