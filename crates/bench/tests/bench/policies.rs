use kvloom_bench::speeds::Preset;
use kvloom_bench::workload::{Kind, Synthetic};
use kvloom_route::Policy;

use crate::*;

/// The larger fleet is one that the router samples.
#[test]
fn the_default_keeps_conversations_cached_and_is_no_slower_than_its_rivals() {
    let speeds = Preset::ALL[0].speeds();
    for workers in [4, 80] {
        let shape = Synthetic { kind: Kind::MultiTurn, input_tokens: 4000, spread: 0.95, ..Synthetic::default() };
        let shape = Synthetic { requests: 600.max(40 * workers), rate: 2.0 * workers as f64, ..shape };
        let workload = shape.generate(0).unwrap();
        let run = |policy| {
            let policy = PolicyConfig { policy, ..PolicyConfig::default() };
            simulate(Fleet { scheduler: &policy.into(), ..fleet(workers, &speeds) }, &workload)
        };
        let default = run(Policy::Cost);
        assert!(default.hit_rate > Some(0.55), "{default:?}");
        for rival in [Policy::RoundRobin, Policy::Weighted, Policy::LMetric].map(run) {
            assert!(default.ttft_mean_s <= rival.ttft_mean_s, "{default:?}\n{rival:?}");
        }
    }
}
