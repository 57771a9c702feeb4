use kvloom_proxy::coordinator::config::Config;
use serde_json::{Value, json};

const LEAST: &str = "gateway:\n  address: http://gateway:80\npipeline:\n  steps:\n    - type: decode\n";

fn resolve(yaml: &str, env: &[(&str, &str)]) -> Result<(Value, Vec<String>), String> {
    let parsed =
        Config::parse(yaml, |name| env.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string()));
    parsed.map(|(config, ignored)| (json!(config), ignored)).map_err(|error| error.to_string())
}

#[test]
fn the_environment_wins_over_the_file_and_that_over_llm_ds_defaults() {
    let yaml = format!("server:\n  listen_addr: ':1'\n  read_timeout: 1m30s\n  shutdown_timeout:\n{LEAST}");
    let env = [
        ("COORDINATOR_SERVER_LISTEN_ADDR", "[::1]:2"),
        ("COORDINATOR_GATEWAY_TIMEOUT", "1.5s"),
        ("COORDINATOR_LOG_LEVEL", "4"),
        ("COORDINATOR_SERVER_SECURE_SERVING", "T"),
        ("COORDINATOR_PIPELINE_EC_CONNECTOR", "ec-nixl"),
        ("COORDINATOR_PIPELINE_KV_CONNECTOR", ""),
        ("SGLANG_BOOTSTRAP_PORT", "9"),
    ];
    let (mut config, _) = resolve(&yaml, &env).unwrap();
    config["pipeline"]["steps"].take();
    let expected = json!({
        "log_level": 4,
        "server": {
            "listen_addr": "[::1]:2", "read_timeout": "1m30s", "write_timeout": "2m", "shutdown_timeout": "25s",
            "client_timeout": "10m", "max_request_body_size": 64, "max_total_body_size": 512,
            "secure_serving": true, "cert_path": "", "tls_min_version": "", "tls_cipher_suites": [],
            "metrics_port": 0, "metrics_cert_dir": "",
        },
        "gateway": {
            "address": "http://gateway:80", "max_idle_conns_per_host": 100, "idle_conn_timeout": "1m30s",
            "timeout": "1s500ms", "stall_timeout": "10m",
        },
        "pipeline": {
            "kv_connector": "kv-shared-storage", "ec_connector": "ec-nixl", "use_openai_format": true,
            "sglang_bootstrap_host": "", "sglang_bootstrap_port": 9, "steps": null,
            "forward_response_headers": ["x-llm-d-disagg-revision"],
        },
    });
    assert_eq!(config, expected);
}

#[test]
fn the_metrics_port_is_llm_ds_in_a_pod_unless_it_is_set() {
    let port = |server: &str, env: &[(&str, &str)]| {
        resolve(&format!("server: {{{server}}}\n{LEAST}"), env).unwrap().0["server"]["metrics_port"].take()
    };
    let (pod, off) = (("KUBERNETES_SERVICE_HOST", "10.96.0.1"), ("COORDINATOR_SERVER_METRICS_PORT", "-1"));
    assert_eq!([port("", &[pod]), port("metrics_port: 0", &[pod]), port("", &[pod, off])], [9090, 0, -1]);
}

#[test]
fn a_file_as_windows_saves_it_and_a_resolved_config_read_the_same() {
    let clean = resolve(LEAST, &[]);
    assert_eq!(resolve(&format!("\u{feff}{}\r\n", LEAST.replace('\n', "\r\n")), &[]), clean);
    assert_eq!(resolve(&clean.clone().unwrap().0.to_string(), &[]), clean);
}

#[test]
fn unknown_keys_are_reported() {
    let (_, ignored) = resolve(&format!("tracing: true\n{LEAST}      params: {{max_paralel: 1}}\n"), &[]).unwrap();
    assert_eq!(ignored, ["tracing", "pipeline.steps[0].params.max_paralel"]);
}

#[test]
fn a_fault_is_named_with_its_place() {
    let first = |step: &str| LEAST.replace("    - type", &format!("    - {step}\n    - type"));
    let cases = [
        (String::new(), "missing field `gateway`"),
        ("a: [".into(), "line 1"),
        (LEAST.replace("http://", ""), "gateway.address: expected http://"),
        (format!("server: {{listen_addr: '8080'}}\n{LEAST}"), "server.listen_addr"),
        (format!("server: {{read_timeout: 30}}\n{LEAST}"), "server.read_timeout: 30 is not a duration"),
        (format!("{LEAST}  kv_connector: nixl\n"), "pipeline.kv_connector: unknown variant `nixl`"),
        (format!("{LEAST}  use_openai_format: false\n"), "a render step must come before it"),
        (LEAST.replace("decode", "prefill"), "one decode step"),
        (first("type: decode"), "must be the last"),
        (first("type: encoder"), "pipeline.steps[0].type"),
        (first("type: render"), "pipeline.steps[0].params: missing field `address`"),
        (first("{type: encode, params: {max_parallel: 0}}"), "pipeline.steps[0].params.max_parallel"),
    ];
    for (yaml, fault) in cases {
        let found = resolve(&yaml, &[]).unwrap_err();
        assert!(found.contains(fault), "{found}");
    }
    assert!(resolve(LEAST, &[("COORDINATOR_LOG_LEVEL", "high")]).unwrap_err().starts_with("COORDINATOR_LOG_LEVEL"));
}
