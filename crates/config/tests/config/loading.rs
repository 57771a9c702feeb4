use kvloom_config::{Parser, PickerConfig};

use crate::{HEAD, Pool, prompt};

const CLEAN: &str = "apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: prefix-cache-scorer
- type: file-discovery
  parameters:
    path: pods.yaml
- type: concurrency-detector
saturationDetector:
  pluginRef: concurrency-detector
parser:
  pluginRef: openai-parser
dataLayer:
  discovery:
    pluginRef: file-discovery
";

#[track_caller]
fn resolved(text: &str) -> String {
    PickerConfig::compile(text).unwrap().resolved
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let commented = format!("# mine\n---\n{}\n\n", CLEAN.replace('\n', "  # why\n\n"));
    let older = CLEAN.replace("llm-d.ai/", "inference.networking.x-k8s.io/");
    let with_nulls = format!("{CLEAN}featureGates:\nschedulingProfiles:\n");
    for text in [format!("\u{feff}{CLEAN}"), CLEAN.replace('\n', "\r\n"), commented, older, with_nulls] {
        assert_eq!(resolved(&text), resolved(CLEAN));
    }
}

#[test]
fn old_places_move_and_the_result_compiles_to_itself() {
    let config = PickerConfig::compile(CLEAN).unwrap();
    assert_eq!((&config.parsers[..], config.endpoints_file.unwrap().path), (&[Parser::OpenAi][..], "pods.yaml".into()));
    let printed: serde_json::Value = serde_json::from_str(&config.resolved).unwrap();
    assert_eq!(printed["flowControl"]["saturationDetector"]["pluginRef"], "concurrency-detector");
    assert_eq!(printed["schedulingProfiles"][0]["plugins"][1]["pluginRef"], "max-score-picker");
    assert_eq!(resolved(&config.resolved), config.resolved);
}

#[test]
fn a_fault_is_named_with_its_place() {
    // Each body starts on line 3.
    for (body, expected) in [
        ("plugins: []\nplugin: 1", "line 4, plugin: unknown field `plugin`"),
        ("plugins:\n- type: queue-scorer\n- type: nope", "line 5, plugins[1].type: unknown plugin type `nope`"),
        ("plugins:\n- name: a", "line 4, plugins[0]: missing field `type`"),
        ("plugins:\n- type: vertexai-parser", "line 4, plugins[0].type: llm-d's plugin `vertexai-parser` is not built"),
        ("plugins:\n- type: queue-scorer\n- type: queue-scorer", "line 5, plugins[1].name: duplicate plugin name"),
        (
            "plugins:\n- type: prefix-cache-scorer\n  parameters:\n    size: 1",
            "line 6, plugins[0].parameters.size: unknown field",
        ),
        (
            "plugins:\n- type: random-picker\n  parameters:\n    size: 1",
            "line 6, plugins[0].parameters.size: unknown field",
        ),
        (
            "plugins: [{type: random-picker, parameters: {maxNumOfEndpoints: x}}]",
            "parameters.maxNumOfEndpoints: invalid type",
        ),
        ("plugins: [{type: prefix-cache-scorer, parameters: {matchLengthWeight: 2}}]", "it must be from 0 to 1, not 2"),
        ("plugins: [{type: utilization-detector, parameters: {queueDepthThreshold: 0}}]", "it must be above 0"),
        (
            "plugins: [{type: precise-prefix-cache-producer, parameters: {kvEventsConfig: {port: 1}}}]",
            "`kvEventsConfig.port`",
        ),
        (
            "schedulingProfiles:\n- name: a\n  plugins:\n  - pluginRef: gone",
            "line 6, schedulingProfiles[0].plugins[0].pluginRef: no plugin is named `gone`",
        ),
        (
            "plugins: [{type: no-hit-lru-scorer, parameters: {prefixMatchInfoProducerName: p}}]",
            "no plugin is named `p`",
        ),
        (
            "plugins:\n- {type: inflight-load-producer, name: a, parameters: {prefixMatchInfoProducerName: b}}\n\
             - {type: predicted-latency-producer, name: b, parameters: {inFlightLoadProducerName: a}}",
            "line 5, plugins[1].parameters.inFlightLoadProducerName: a cycle: a -> b -> a",
        ),
        (
            "plugins: [type: queue-scorer, {type: disagg-profile-handler, parameters: {deciders: {prefill: queue-scorer}}}]",
            "deciders.prefill: `queue-scorer` is a queue-scorer, not a decider",
        ),
        ("plugins: [type: disagg-profile-handler]", "no scheduling profile is named `decode`"),
        (
            "plugins: [{type: disagg-profile-handler, parameters: {profiles: {decode: default}, decodeProfile: a}}]",
            "`decodeProfile`",
        ),
        ("plugins: [type: random-picker, type: max-score-picker]", "a profile takes one picker"),
        (
            "plugins: [type: single-profile-handler, type: header-profile-handler]",
            "plugins[1]: `header-profile-handler` does the job",
        ),
        ("schedulingProfiles: [name: a, name: b]", "several profiles need a handler"),
        ("schedulingProfiles: [name: a, name: a]", "schedulingProfiles[1].name: empty or duplicate"),
        ("featureGates: [warp]", "line 3, featureGates[0]: unknown feature gate `warp`"),
        ("flowControl: {maxBytes: lots}", "flowControl.maxBytes: \"lots\" is not a quantity"),
        ("flowControl: {defaultRequestTTL: 5}", "flowControl.defaultRequestTTL: 5 is not a duration"),
        ("flowControl: {priorityBands: [priority: 1, priority: 1]}", "duplicate priority 1"),
        ("parser: {pluginRef: openai-parser}", "line 3, parser: unknown field in llm-d.ai/v1"),
        ("dataLayer: {sources: [pluginRef: openai-parser]}", "not a data source"),
        ("dataLayer: {crossReplica: {syncerPluginRef: a}}", "replicas share no state"),
        ("plugins: [", "line"),
    ] {
        let fault = PickerConfig::compile(&format!("{HEAD}{body}")).unwrap_err().to_string();
        assert!(fault.contains(expected), "{fault}");
    }
    let newer = CLEAN.replace("    pluginRef: file-discovery", "    endpoints: {pluginRef: file-discovery}");
    for (text, expected) in [
        (newer, "line 15, dataLayer.discovery.endpoints: unknown field"),
        (CLEAN.replace("v1alpha1", "v2"), "line 1, apiVersion: it must be one of"),
        (CLEAN.replace("pluginRef: concurrency", "pluginRef: a"), "line 10, saturationDetector.pluginRef: no plugin"),
        (format!("\u{feff}{CLEAN}odd: 1").replace('\n', "\r\n"), "line 16, odd: unknown field"),
        ("# nothing\n".to_owned(), "it is empty"),
        ("[".repeat(100_000), "line"),
    ] {
        let fault = PickerConfig::compile(&text).unwrap_err().to_string();
        assert!(fault.contains(expected), "{fault}");
    }
}

#[test]
fn settings_without_effect_and_experimental_plugins_are_reported() {
    let plugins = "plugins: [{type: queue-scorer, parameters: {a: 1}}, type: topology-extractor, \
        {type: precise-prefix-cache-producer, parameters: {tokenProcessorConfig: {hashSeed: '42'}}}]";
    let config = PickerConfig::compile(&format!("{HEAD}{plugins}")).unwrap();
    assert_eq!(config.unused, ["plugins[0].parameters.a", "plugins[2].parameters.tokenProcessorConfig.hashSeed"]);
    assert_eq!(config.experimental, ["topology-extractor"]);
}

#[test]
fn the_longest_suffix_picks_the_route() {
    let parsers = PickerConfig::default().parsers;
    let fields = ["/a/v1/chat/completions", "/v1/completions/", "/v1/models"]
        .map(|path| Some(Parser::route(&parsers, path)?.field));
    assert_eq!(fields, [Some("messages"), Some("prompt"), None]);
}

#[test]
#[ignore = "needs KVLOOM_EPP_CONFIGS, a folder of llm-d's sample configs"]
fn upstream_samples_load_and_route() {
    let files =
        std::fs::read_dir(std::env::var("KVLOOM_EPP_CONFIGS").unwrap()).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = files.filter(|path| path.extension().is_some_and(|end| end == "yaml")).collect();
    assert!(!files.is_empty());
    for path in files {
        let text = std::fs::read_to_string(&path).unwrap();
        let config = PickerConfig::compile(&text).unwrap_or_else(|fault| panic!("{path:?}: {fault}"));
        assert_eq!(resolved(&config.resolved), config.resolved, "{path:?}");
        let mut pool = Pool::of(config, &["decode", "decode", "prefill"]);
        let mut run = |from: u32| {
            let id = pool.submit(prompt(from..from + 1000));
            let [(_, outcome)] = [pool.outcomes(), pool.after(0.2)].concat().try_into().unwrap();
            pool.finish(id);
            outcome.unwrap()
        };
        for from in (0..10).map(|round| round * 1000) {
            let (first, again) = (run(from), run(from));
            assert!(!text.contains("decode-filter") || first.decode.endpoint.index() < 2, "{path:?}");
            assert_eq!(first.prefill.is_some(), text.contains("prefix-based-pd-decider"), "{path:?}");
            if text.contains("pluginRef: prefix-cache-scorer") && !text.contains("burst") {
                assert_eq!((again.decode.endpoint, again.prefill), (first.decode.endpoint, None), "{path:?}");
            }
        }
    }
}
