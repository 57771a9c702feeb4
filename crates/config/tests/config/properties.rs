use kvloom_config::PickerConfig;
use kvloom_route::{Ending, Role, RoutingRequest};

use crate::{HEAD, Pool, address, with_media};

const STAGED: &str = "
schedulingProfiles:
- {name: encode, plugins: [pluginRef: encode-filter]}
- {name: prefill, plugins: [pluginRef: prefill-filter, pluginRef: token-load-scorer]}
- {name: decode, plugins: [pluginRef: decode-filter, pluginRef: kvloom-cost-scorer]}
plugins:
- {type: disagg-profile-handler, parameters: {deciders: {prefill: p, encode: e}}}
- {type: prefix-based-pd-decider, name: p, parameters: {nonCachedTokens: 100}}
- {type: always-disagg-multimodal-decider, name: e}
- type: burst-prefix-cache-producer
- type: encode-filter
- type: prefill-filter
- type: decode-filter
- type: token-load-scorer
- type: kvloom-cost-scorer
";
const DETECTOR: &str =
    "- {type: concurrency-detector, name: d, parameters: {concurrencyMode: hybrid, maxConcurrency: 4}}
flowControl: {saturationDetector: {pluginRef: d}, enableEviction: true, maxRequests: 8, defaultRequestTTL: 1s}
";
const ROLES: [&str; 4] = ["decode", "prefill", "both", "encode"];

#[test]
fn whatever_happens_every_request_gives_back_what_it_took() {
    let bodies = [STAGED, "plugins:\n- type: kvloom-profile-handler\n"];
    for seed in 0..40 {
        let (mut rng, gate) = (fastrand::Rng::with_seed(seed), seed % 4 < 2);
        let text = format!("{HEAD}{}{DETECTOR}featureGates: [flowControl={gate}]", bodies[seed as usize % 2]);
        let (mut pool, mut open) = (Pool::of(PickerConfig::compile(&text).unwrap(), &ROLES), Vec::new());
        for _ in 0..300 {
            let (request, pod) = (rng.choice(0..open.len()), rng.usize(..pool.ids.len()));
            match (rng.u8(..16), request) {
                (0, _) => pool.add(ROLES[rng.usize(..4)]),
                (1, _) => pool.scheduler.remove(pool.now, pool.ids[pod]),
                (2..4, Some(request)) => pool.scheduler.first_token(pool.now, open[request]),
                (4, Some(request)) => pool.scheduler.served_by(pool.now, open[request], &address(pod)),
                (5..10, Some(request)) => {
                    let ending = [Ending::Served(None), Ending::Abandoned, Ending::Failed][rng.usize(..3)];
                    pool.scheduler.finish(pool.now, open.swap_remove(request), ending);
                }
                _ => {
                    let request = with_media(rng.u32(..3)..rng.u32(..900), &["a"][..rng.usize(..2)]);
                    let priority = rng.i64(-1..2);
                    open.push(pool.submit(RoutingRequest {
                        priority,
                        sheddable: priority < 0,
                        only_if_cached: rng.u8(..8) == 0,
                        ..request
                    }));
                }
            }
            for (id, outcome) in pool.after(rng.f64() / 20.0) {
                assert!(open.contains(&id), "seed {seed}");
                let is_present =
                    |leg: &kvloom_route::Placement| pool.scheduler.status(pool.now, leg.endpoint).is_some();
                assert!(
                    outcome.iter().all(|told| [&told.decode].into_iter().chain(&told.prefill).all(is_present)),
                    "seed {seed}"
                );
            }
        }
        open.into_iter().for_each(|id| pool.finish(id));
        assert_eq!((pool.after(10.0), pool.scheduler.next_wake(pool.now)), (vec![], None), "seed {seed}");
        for stage in [Role::Encode, Role::Prefill, Role::Decode] {
            assert_eq!(pool.scheduler.saturation(pool.now, stage).unwrap_or(0.0), 0.0, "seed {seed}");
        }
    }
}
