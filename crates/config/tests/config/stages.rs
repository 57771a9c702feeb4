//! Profile handlers, deciders, and the default policy.

use std::sync::Arc;

use kvloom_config::PickerConfig;
use kvloom_route::{CacheEvent, Rejection, RoutingRequest, Scope, StoredBlocks, Subset, Tier, TokenPrompt};

use crate::{Pool, address, only_on, prompt, with_header, with_media};

const PROFILES: &str = "schedulingProfiles:
- {name: encode, plugins: [pluginRef: encode-filter]}
- {name: prefill, plugins: [pluginRef: prefill-filter, pluginRef: topology-affinity-filter]}
- {name: decode, plugins: [pluginRef: decode-filter, pluginRef: prefix-cache-scorer]}
plugins:
- type: encode-filter
- type: prefill-filter
- type: decode-filter
- type: topology-affinity-filter
- type: prefix-cache-scorer
- type: always-disagg-multimodal-decider
- {type: prefix-based-pd-decider, parameters: {nonCachedTokens: 100}}
";
const SPLITTER: &str = "{type: disagg-profile-handler, parameters: {deciders: \
    {prefill: prefix-based-pd-decider, encode: always-disagg-multimodal-decider}}}";
const PODS: [&str; 3] = ["decode", "prefill", "encode"];

#[track_caller]
fn staged(handler: &str, pods: &[&str]) -> Pool {
    Pool::new(&format!("{PROFILES}- {handler}"), pods)
}

/// The pods that decode, prefill and encode.
#[track_caller]
fn stages(pool: &mut Pool, request: RoutingRequest) -> (usize, Option<usize>, Option<usize>) {
    let decision = pool.run(request).unwrap();
    let number = |leg: &kvloom_route::Placement| leg.endpoint.index();
    (number(&decision.decode), decision.prefill.as_ref().map(number), decision.encode.first().map(number))
}

#[test]
fn a_request_is_split_when_its_decoder_lacks_enough_of_it() {
    let flat = "{type: disagg-profile-handler, parameters: {deciderPluginName: prefix-based-pd-decider}}";
    for handler in [SPLITTER, flat, "type: pd-profile-handler"] {
        let pool = &mut staged(handler, &PODS);
        assert_eq!(stages(pool, prompt(0..99)), (0, None, None));
        assert_eq!(stages(pool, prompt(1000..1500)), (0, Some(1), None));
        assert_eq!(stages(pool, prompt(1000..1520)), (0, None, None));
    }
    assert_eq!(stages(&mut staged(SPLITTER, &PODS), with_media(0..10, &["a"])), (0, Some(1), Some(2)));
    assert_eq!(stages(&mut staged(SPLITTER, &["decode"]), with_media(0..10, &["a"])), (0, None, None));
    assert_eq!(stages(&mut staged("type: disagg-profile-handler", &PODS), prompt(0..500)), (0, None, None));
    let first = "{type: disagg-profile-handler, parameters: {stageOrder: prefill-first}}";
    assert_eq!(stages(&mut staged(first, &PODS), prompt(0..5)), (0, Some(1), None));
    assert_eq!(staged(SPLITTER, &["prefill"]).run(prompt(0..5)), Err(Rejection::Filtered));
}

#[test]
fn the_decider_reads_the_precise_index_too() {
    let mut pool = staged(&format!("{SPLITTER}\n- type: precise-prefix-cache-producer"), &PODS);
    let (scope, ids) = (Scope::new(None, None), Vec::from_iter(0..512));
    let stored = StoredBlocks { parent: None, scope, hashes: (1..=32).collect(), tokens: ids, tier: Tier::Device };
    pool.scheduler.apply_events(pool.ids[0], &[CacheEvent::Cleared, CacheEvent::Stored(stored)]);
    let tokenized = |ids: std::ops::Range<u32>| {
        let tokens = Some(Arc::new(TokenPrompt::new(scope, ids.clone().collect())));
        RoutingRequest { tokens, ..prompt(ids) }
    };
    assert_eq!(stages(&mut pool, tokenized(0..560)), (0, None, None));
    assert_eq!(stages(&mut pool, tokenized(1..560)), (0, Some(1), None));
}

#[test]
fn prefill_runs_beside_its_decoder() {
    let pods =
        ["decode kubernetes.io/hostname=b", "prefill kubernetes.io/hostname=a", "prefill kubernetes.io/hostname=b"];
    let pool = &mut staged(SPLITTER, &pods);
    assert!((1..20).all(|round| stages(pool, prompt(round * 1000..round * 1000 + 200)) == (0, Some(2), None)));
}

#[test]
fn a_header_chooses_the_profile() {
    let mut pool = staged("type: header-profile-handler", &PODS);
    assert_eq!(
        ["decode", "prefill", "encode", ""].map(|name| pool.pick(with_header("epp-profile", name))),
        [0, 1, 2, 0]
    );
    assert_eq!(pool.run(with_header("epp-profile", "other")), Err(Rejection::UnknownProfile));
}

#[test]
fn a_better_cached_peer_is_named_as_the_source() {
    let mut pool =
        Pool::new("plugins: [type: p2p-source-producer, type: queue-scorer]", &["", ""]).with_load(&[(5.0, 0.0)]);
    assert_eq!(pool.run(only_on(0, prompt(0..500))).unwrap().source, None);
    assert_eq!(pool.run(prompt(0..500)).unwrap().source, Some(pool.ids[0]));
}

#[test]
fn a_named_source_shows_as_a_pull_and_the_default_policy_names_one_too() {
    for other in ["queue-scorer", "kvloom-profile-handler"] {
        let config = format!("plugins: [type: p2p-source-producer, type: {other}]");
        let mut pool = Pool::new(&config, &["", ""]).with_load(&[(5.0, 0.0)]);
        pool.run(only_on(0, prompt(0..500))).unwrap();
        let request = if other == "queue-scorer" { prompt(0..500) } else { only_on(1, prompt(0..500)) };
        let decision = pool.run(request).unwrap();
        assert_eq!((decision.source, decision.decode.miss.name()), (Some(pool.ids[0]), "pulled"));
    }
}

/// The shape of llm-d's guide to tiered caches.
#[test]
fn each_tier_has_its_own_producer_and_scorer() {
    let config = "plugins:
- {type: approx-prefix-cache-producer, name: cpu, parameters: {autoTune: false, lruCapacityPerServer: 30}}
- {type: approx-prefix-cache-producer, name: gpu}
- {type: prefix-cache-scorer, name: on-gpu, parameters: {prefixMatchInfoProducerName: gpu}}
- {type: prefix-cache-scorer, name: on-cpu, parameters: {prefixMatchInfoProducerName: cpu}}
schedulingProfiles: [{name: default, plugins: [{pluginRef: on-gpu, weight: 2}, pluginRef: on-cpu]}]";
    for (later_prompts, score) in [(0, 3.0), (2, 1.0), (3, 0.0)] {
        let mut pool = Pool::new(config, &[""]);
        pool.scheduler.set_cache_size(pool.ids[0], kvloom_route::CacheSize::new(640, 16));
        (0..=later_prompts).for_each(|number| _ = pool.run(prompt(1000 * number..1000 * number + 640)));
        assert_eq!(pool.scores(prompt(0..640)), [score]);
    }
}

#[test]
fn load_and_prefix_move_to_the_fallback_that_served() {
    let mut pool = Pool::new("plugins: [type: prefix-cache-scorer, type: active-request-scorer]", &["", ""]);
    let (id, _) = pool.start(only_on(0, prompt(0..500)));
    pool.scheduler.served_by(0.0, id, &address(1));
    assert_eq!(pool.scores(prompt([])), [1.0, 0.0]);
    pool.finish(id);
    assert_eq!(pool.scores(prompt(0..500)), [1.0, 2.0]);
}

#[test]
fn a_burst_is_held_and_each_prompt_goes_to_one_pod() {
    let places = |parameters: &str| {
        let scorer = "{type: prefix-cache-scorer, parameters: {prefixMatchInfoProducerName: b}}";
        let config =
            format!("plugins: [{scorer}, {{type: burst-prefix-cache-producer, name: b, parameters: {parameters}}}]");
        let mut pool = Pool::new(&config, &[""; 4]);
        [0, 1000, 0, 1000, 0, 0].into_iter().for_each(|from| _ = pool.submit(prompt(from..from + 300)));
        assert_eq!((pool.after(0.099), pool.scheduler.next_wake(0.099)), (vec![], Some(0.1)));
        Vec::from_iter(pool.after(0.002).into_iter().map(|(_, outcome)| outcome.unwrap().decode.endpoint.index()))
    };
    assert_eq!(places("{}"), [0, 1, 0, 1, 0, 0]);
    assert_eq!(places("{maxPerReplica: 2}"), [0, 2, 0, 2, 1, 1]);
}

#[test]
fn with_no_config_the_router_places_and_splits() {
    let pool = &mut Pool::of(PickerConfig::default(), &["", "decode", "prefill", "encode"]);
    let (decoder, prefiller, _) = stages(pool, prompt(0..1000));
    assert!(decoder < 2 && prefiller == Some(2));
    assert_eq!(stages(pool, prompt(0..1100)), (decoder, None, None));
    assert_eq!(stages(pool, only_on(1 - decoder, prompt(0..1100))), (1 - decoder, None, None));
}

#[test]
fn subsets_and_conditional_requests_are_obeyed_by_profiles_and_by_the_policy() {
    for mut pool in
        [Pool::new("plugins: [type: prefix-cache-scorer]", &["", ""]), Pool::of(PickerConfig::default(), &["", ""])]
    {
        let within = |list| RoutingRequest { subset: Some(Subset::new([list])), ..prompt([]) };
        assert_eq!(["10.0.0.1", "10.9.9.9:1, 10.0.0.0:8000"].map(|list| pool.pick(within(list))), [1, 0]);
        assert!(["", "10.0.0.1:1"].into_iter().all(|list| pool.run(within(list)) == Err(Rejection::NoEndpoint)));
        let conditional = || RoutingRequest { only_if_cached: true, ..prompt(0..200) };
        assert!((0..2).all(|_| pool.run(conditional()) == Err(Rejection::NotCached)));
        assert_eq!(pool.pick(prompt(0..200)), pool.pick(conditional()));
    }
}
