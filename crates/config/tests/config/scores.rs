//! Each scorer and filter on a case worked by hand.

use kvloom_route::{Rejection, RoutingRequest};

use crate::{Pool, only_on, prompt, with_header, with_media};

const LOADS: [(f64, f64); 3] = [(0.0, 0.9), (2.0, 0.5), (8.0, 0.25)];

#[track_caller]
fn three(plugins: &str) -> Pool {
    Pool::new(&format!("plugins: [{plugins}]"), &["", "", ""]).with_load(&LOADS)
}

#[test]
fn scorers_of_readings() {
    for (plugin, expected) in [
        ("type: queue-scorer", [1.0, 0.75, 0.0]),
        ("type: running-requests-size-scorer", [1.0, 0.75, 0.0]),
        ("type: kv-cache-utilization-scorer", [0.1, 0.5, 0.75]),
        ("{type: load-aware-scorer, parameters: {threshold: 4}}", [0.5, 0.25, 0.0]),
        ("type: latency-scorer", [0.3667, 0.4167, 0.25]),
    ] {
        assert_eq!(three(plugin).scores(prompt([])), expected, "{plugin}");
    }
    assert_eq!(Pool::new("plugins: [type: queue-scorer]", &["", ""]).scores(prompt([])), [1.0, 1.0]);
}

#[test]
fn weights_are_summed_and_not_normalised() {
    let config = "plugins: [type: queue-scorer, type: kv-cache-utilization-scorer]\nschedulingProfiles: [{name: p, plugins: \
        [{pluginRef: queue-scorer, weight: 2}, {pluginRef: kv-cache-utilization-scorer, weight: 3}]}]";
    let mut pool = Pool::new(config, &["", "", ""]).with_load(&LOADS);
    assert_eq!(pool.scores(prompt([])), [2.3, 3.0, 2.25]);
    assert_eq!(pool.pick(prompt([])), 1);
}

/// Pod 0 holds all of the prompt `0..500`, pod 1 two of its eight blocks, and pod 2 less than a block.
fn warm(plugins: &str) -> Pool {
    let mut pool = three(plugins);
    for (pod, shared) in [(0, 500), (1, 150), (2, 40)] {
        pool.run(only_on(pod, prompt(0..shared))).unwrap();
    }
    pool
}

#[test]
fn a_prefix_scores_its_share_of_whole_blocks() {
    assert_eq!(warm("type: prefix-cache-scorer").scores(prompt(0..500)), [1.0, 0.25, 0.0]);
    let by_length = "{type: prefix-cache-scorer, parameters: {matchLengthWeight: 0.5, matchLengthScaleTokens: 256}}";
    assert_eq!(warm(by_length).scores(prompt(0..500)), [1.0, 0.25, 0.0]);
    let capped =
        "type: prefix-cache-scorer, {type: approx-prefix-cache-producer, parameters: {maxPrefixTokensToMatch: 256}}";
    assert_eq!(warm(capped).scores(prompt(0..500)), [1.0, 0.5, 0.0]);
    assert_eq!(warm(&by_length.replace("256", "512")).scores(prompt(0..500)), [0.9768, 0.1563, 0.0]);
}

#[test]
fn tokens_count_until_the_first_token_or_with_their_output_until_the_end() {
    let scorer = "{type: token-load-scorer, parameters: {queueThresholdTokens: 1000}}";
    let with_output =
        format!("{scorer}, {{type: inflight-load-producer, parameters: {{addEstimatedOutputTokens: true}}}}");
    for (plugins, before, after) in [(scorer, 0.7, 0.9), (&with_output, 0.4, 0.4)] {
        let mut pool = three(plugins);
        let (id, _) = pool.start(only_on(0, prompt(0..200)));
        assert_eq!(pool.scores(prompt(1000..1100)), [before, 0.9, 0.9]);
        pool.scheduler.first_token(0.0, id);
        assert_eq!(pool.scores(prompt(2000..2100)), [after, 0.9, 0.9]);
        pool.finish(id);
        assert_eq!(pool.scores(prompt(3000..3100)), [0.9; 3]);
    }
}

#[test]
fn active_requests() {
    let mut pool = three("{type: active-request-scorer, parameters: {idleThreshold: 1, maxBusyScore: 0.5}}");
    [0, 1, 1, 2, 2, 2, 2].into_iter().for_each(|pod| _ = pool.start(only_on(pod, prompt([]))));
    assert_eq!(pool.scores(prompt([])), [1.0, 0.25, 0.0]);
}

#[test]
fn adapters() {
    let mut pool = Pool::new("plugins: [type: lora-affinity-scorer]", &[""; 4]);
    for (pod, (running, waiting, most)) in
        [("m", "x", 2), ("x", "y", 3), ("x", "m", 2), ("x", "y", 2)].into_iter().enumerate()
    {
        let readings = &mut pool.pod(pod).readings;
        (readings.running_adapters, readings.waiting_adapters) = (vec![running.into()], vec![waiting.into()]);
        readings.max_adapters = most;
    }
    assert_eq!(pool.scores(prompt([])), [1.0, 0.8, 0.6, 0.0]);
}

#[test]
fn cold_requests_go_round_and_warm_ones_are_left_alone() {
    let mut pool = three("type: no-hit-lru-scorer");
    assert_eq!(pool.scores(prompt(0..100)), [1.0, 0.5, 0.0]);
    assert_eq!(pool.scores(prompt(100..200)), [0.0, 1.0, 0.5]);
    assert_eq!(pool.scores(prompt(0..100)), [0.5; 3]);
    assert_eq!(pool.scores(prompt(200..300)), [0.5, 0.0, 1.0]);
}

#[test]
fn a_session_returns_by_its_token_or_its_id() {
    let mut pool = three("type: session-affinity-scorer");
    let token = pool.run(only_on(1, prompt([]))).unwrap().reply_headers;
    assert_eq!(token, [("x-session-token".to_owned(), "bnMvcG9kLTE=".to_owned())]);
    assert_eq!(pool.scores(with_header("x-session-token", &token[0].1)), [0.0, 1.0, 0.0]);
    assert_eq!(pool.scores(with_header("x-session-token", "?")), [0.0; 3]);

    let mut pool = three("{type: session-affinity-filter, parameters: {strategy: session_id}}");
    pool.run(only_on(2, with_header("x-session-id", "s"))).unwrap();
    assert_eq!(pool.kept(with_header("x-session-id", "s")), [2]);
    pool.now = 301.0;
    assert_eq!(pool.kept(with_header("x-session-id", "s")), [0, 1, 2]);
}

#[test]
fn attributes() {
    let pool = |plugin: String| {
        let mut pool = three(&plugin);
        pool.pod(0).attributes.insert("gpu".into(), 0.95);
        pool.pod(1).attributes.insert("gpu".into(), 0.2);
        pool
    };
    let scorer = |algorithm| {
        format!("{{type: endpoint-attribute-scorer, parameters: {{attributeKey: gpu, algorithm: {algorithm}}}}}")
    };
    let fixed = "{type: linear_lower_is_better, normalization: {fixedRange: {min: 0, max: 1}}}";
    assert_eq!(pool(scorer(fixed)).scores(prompt([])), [0.05, 0.8, 0.0]);
    assert_eq!(pool(scorer("{type: linear_higher_is_better}")).scores(prompt([])), [1.0, 0.0, 0.0]);
    let filter = |value, more| {
        let algorithm = format!("{{type: threshold, threshold: {{operator: LessThanOrEqual, value: {value}}}}}");
        pool(format!(
            "{{type: endpoint-attribute-filter, parameters: {{attribute: gpu, algorithm: {algorithm}, {more}}}}}"
        ))
    };
    assert_eq!(filter(0.9, "").kept(prompt([])), [1, 2]);
    assert_eq!(filter(0.1, "onMissing: Fail").run(prompt([])), Err(Rejection::Filtered));
    assert_eq!(filter(0.1, "onMissing: Fail, fallbackOnEmpty: true").kept(prompt([])), [0, 1, 2]);
}

#[test]
fn media_scores_the_share_that_a_pod_has_seen() {
    let mut pool = three("type: mm-embeddings-cache-scorer");
    pool.run(only_on(0, with_media(0..9, &["a", "b"]))).unwrap();
    pool.run(only_on(1, with_media(0..9, &["b", "c"]))).unwrap();
    assert_eq!(pool.scores(with_media(20..29, &["a", "b"])), [1.0, 0.5, 0.0]);
    assert_eq!(pool.scores(prompt(0..9)), [0.0; 3]);
}

#[test]
fn labels() {
    let pods = ["tier=a llm-d.ai/context-length-range=0-1000", "tier=b llm-d.ai/context-length-range=1500-9000", ""];
    let pool = |plugin: &str| Pool::new(&format!("plugins: [{plugin}]"), &pods);
    assert_eq!(pool("type: context-length-aware").scores(prompt(0..500)), [0.8505, 0.15, 0.5]);
    assert_eq!(pool("{type: context-length-aware, parameters: {enableFiltering: true}}").kept(prompt(0..500)), [0, 2]);
    assert_eq!(
        pool("{type: by-label, parameters: {label: tier, validValues: [b], allowsNoLabel: true}}").kept(prompt([])),
        [1, 2]
    );
    let selector =
        "{type: label-selector-filter, parameters: {matchExpressions: [{key: tier, operator: NotIn, values: [b]}]}}";
    assert_eq!(pool(selector).kept(prompt([])), [0, 2]);
    let affinity = "{type: header-label-affinity-scorer, parameters: {headerName: X-Tier, labelKey: tier}}";
    assert_eq!(pool(affinity).scores(with_header("x-tier", "b")), [0.0, 1.0, 0.0]);
    let named = with_header("test-epp-endpoint-selection", "10.0.0.2, 10.0.0.0:8000,10.0.0.1:1");
    assert_eq!(pool("type: header-based-testing-filter").kept(named), [0, 2]);
}

#[test]
fn roles() {
    let roles = ["", "decode", "prefill", "both", "encode", "encode-prefill", "encode-prefill-decode", "other"];
    let kept = |stage: &str| Pool::new(&format!("plugins: [type: {stage}-filter]"), &roles).kept(prompt([]));
    assert_eq!([kept("decode"), kept("prefill"), kept("encode")], [vec![0, 1, 3, 6], vec![2, 3, 5, 6], vec![4, 5, 6]]);
}

#[test]
fn prefix_affinity_yields_to_a_long_wait() {
    let mut pool =
        warm("{type: prefix-cache-affinity-filter, parameters: {maxTTFTPenaltyMs: 1000, peakPrefillThroughput: 100}}");
    assert_eq!(pool.kept(prompt(0..500)), [0]);
    assert_eq!(pool.kept(prompt(900..1400)), [0, 1, 2]);
    _ = pool.start(only_on(0, prompt(2000..2099)));
    assert_eq!(pool.kept(prompt(0..500)), [0]);
    _ = pool.start(only_on(0, prompt(3000..3002)));
    assert_eq!(pool.kept(prompt(0..500)), [0, 1, 2]);
}

#[test]
fn filters_of_load() {
    let limits = "{type: utilization-filter, parameters: {conditions: [{metric: waiting-queue, maxValue: 2}]}}";
    assert_eq!(three(limits).kept(prompt([])), [0, 1]);
    let detector = "plugins: []\nschedulingProfiles: [{name: p, plugins: [pluginRef: utilization-detector]}]";
    assert_eq!(Pool::new(detector, &[""; 3]).with_load(&LOADS).kept(prompt([])), [1]);
    assert_eq!(Pool::new(detector, &[""; 2]).with_load(&[(9.0, 0.0); 2]).kept(prompt([])), [0, 1]);
}

#[test]
fn pickers() {
    let shares = |picker: &str| {
        let (mut pool, mut counts) = (three(&format!("type: queue-scorer, type: {picker}-picker")), [0.0_f64; 3]);
        (0..4000).for_each(|_| counts[pool.pick(prompt([]))] += 1.0);
        counts.map(|count| (count / 400.0).round())
    };
    assert_eq!(
        [shares("max-score"), shares("random"), shares("weighted-random")],
        [[10.0, 0.0, 0.0], [3.0; 3], [6.0, 4.0, 0.0]]
    );
    let mut pool =
        three("type: kv-cache-utilization-scorer, {type: max-score-picker, parameters: {maxNumOfEndpoints: 2}}");
    let decision = pool.run(prompt([])).unwrap();
    assert_eq!((decision.decode.endpoint, decision.fallbacks), (pool.ids[2], vec![pool.ids[1]]));
}

#[test]
fn objectives_are_judged_by_learned_speeds() {
    let mut pool = three(
        "{type: slo-headroom-tier-filter, parameters: {epsilonExploreNeg: 0}}, type: latency-scorer, type: latency-slo-admitter",
    );
    for round in 0..40 {
        for (pod, seconds) in [(0, 0.1), (1, 1.0), (2, 10.0)] {
            let (id, _) = pool.start(only_on(pod, prompt(round * 1000..round * 1000 + 1000)));
            pool.now += seconds;
            pool.scheduler.first_token(pool.now, id);
            pool.finish(id);
        }
    }
    let wanting =
        |seconds, from: u32| RoutingRequest { first_token_target: Some(seconds), ..prompt(from..from + 1000) };
    // The least headroom wins, which keeps the fast pod free for tighter objectives.
    assert_eq!(pool.scored(wanting(4.0, 100_000)), [(0, 0.01), (1, 1.0)]);
    assert_eq!(pool.pick(wanting(0.001, 200_000)), 0);
    (0..3).for_each(|pod| _ = pool.start(only_on(pod, prompt([]))));
    assert_eq!(
        pool.run(RoutingRequest { priority: -1, sheddable: true, ..wanting(0.001, 300_000) }),
        Err(Rejection::Shed)
    );
    pool = pool.with_load(&[(0.0, 0.1); 3]);
    assert_eq!(
        pool.run(RoutingRequest { priority: -1, sheddable: true, ..wanting(0.001, 300_000) }),
        Err(Rejection::Denied)
    );
    assert!(pool.run(RoutingRequest { priority: -1, sheddable: true, ..wanting(4.0, 300_000) }).is_ok());
}

#[test]
fn the_cost_scorer_prefers_the_cache() {
    let scores = warm("type: kvloom-cost-scorer").scores(prompt(0..600));
    assert!(scores[0] == 1.0 && scores[1] < 0.5 && scores[2] < scores[1], "{scores:?}");
}
