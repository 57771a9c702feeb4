//! `--config` and `kvloom check`.

use std::process::Output;

use tempfile::NamedTempFile;

use crate::support::{MODEL, Server, failure, kvloom};

pub(crate) fn saved(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(file.path(), text).unwrap();
    file
}

/// The file's path is the last argument.
pub(crate) fn run(arguments: &[&str], text: &str) -> Output {
    let file = saved(text);
    kvloom(arguments).arg(file.path()).output().unwrap()
}

async fn status(server: &Server, path: &str, key: &str) -> u16 {
    server.client.get(format!("{}{path}", server.url)).bearer_auth(key).send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn a_value_is_taken_as_typed() {
    let file = saved("\u{feff}api-key: [012345, no, 1.50, 0x1F, 12e4567, 1_000]\r\nadmin_key: 007\r\nworkers: []\r\n");
    let router = Server::start(&["route", "--config", file.path().to_str().unwrap()]);
    for key in ["012345", "no", "1.50", "0x1F", "12e4567", "1_000"] {
        assert_eq!(status(&router, "/metrics", key).await, 200, "{key}");
    }
    for key in ["12345.0", "12345", "false", "1.5", "31", "1000"] {
        assert_eq!(status(&router, "/metrics", key).await, 401, "{key}");
    }
    assert_eq!(status(&router, "/kvloom/workers", "007").await, 200);
}

#[tokio::test]
async fn an_engine_takes_a_file_which_may_hold_what_a_flag_requires() {
    let folder = tempfile::tempdir().unwrap();
    let file = saved(&format!(
        "model: {MODEL}\napi-key: off\nserved-model-name: 3.10\nkv-cache-dir: {}\nauto-spans: ''\n\
         speculative-config: {{method: ngram}}\nallow-loopback-media: no",
        folder.path().display()
    ));
    let engine = Server::start(&["engine", "--kv-cache-dir-size=1GiB", "--config", file.path().to_str().unwrap()]);
    let models = engine.client.get(format!("{}/v1/models", engine.url)).bearer_auth("off").send().await.unwrap();
    assert_eq!(models.json::<serde_json::Value>().await.unwrap()["data"][0]["id"], "3.10");
}

#[test]
fn an_empty_value_is_refused_on_every_command() {
    for command in ["serve", "route", "engine"] {
        for value in ["", "~", "null", "''", "' '", "[]", "[a, '']", "\n- a\n-"] {
            let message = failure(run(&[command, "--config"], &format!("api-key: {value}\nport: bad")));
            assert!(message.contains("`api-key` is empty"), "{value:?}: {message}");
        }
    }
    let message = failure(run(
        &["sidecar", "--configuration-file"],
        "enable-ssrf-protection:\ndata-parallel-size: 2\nport: 65535",
    ));
    assert!(message.contains("`enable-ssrf-protection` is empty"), "{message}");
    let steps = "[{type: replace-media-urls, params: {allowed_domains: }}, {type: decode, params: }]";
    let file = format!("gateway: {{address: 'http://127.0.0.1:1'}}\npipeline: {{steps: {steps}}}");
    let message = failure(run(&["coordinator", "--host=:", "--config"], &file));
    assert!(message.contains("`allowed_domains` is empty"), "{message}");
}

#[test]
fn an_empty_key_is_refused_from_a_flag_and_from_the_environment() {
    for (command, flag, variable) in [
        ("serve", "--api-key", "KVLOOM_API_KEY"),
        ("route", "--api-key", "KVLOOM_API_KEY"),
        ("route", "--admin-key", "KVLOOM_ADMIN_KEY"),
        ("route", "--worker-api-key", "KVLOOM_WORKER_API_KEY"),
        ("engine", "--api-key", "KVLOOM_ENGINE_API_KEY"),
    ] {
        // With this argument, a command that took the key would fail too, and not run on.
        let arguments = [command, "--host=:"];
        for output in [kvloom(&arguments).args([flag, ""]).output(), kvloom(&arguments).env(variable, "").output()] {
            let output = output.unwrap();
            let message = String::from_utf8(output.stderr).unwrap();
            assert!(output.status.code() == Some(2) && message.contains(flag), "{message}");
        }
    }
}

#[test]
fn check_tells_which_command_a_file_is_for() {
    let resolved = |text| String::from_utf8(run(&["check"], text).stdout).unwrap();
    assert_eq!(
        resolved("model: a/b\nworkers: 2\napi-key: secret"),
        "kvloom serve\n  a/b\n  --workers=2\n  --api-key=(hidden)\n"
    );
    assert!(resolved("workers: ['http://127.0.0.1:1']\npolicy: cost").starts_with("kvloom route\n"));
    assert!(resolved("port: 8123\nsecure-proxy: false").contains("8123"));
    for (text, command, cause) in [
        ("workers: 2\npolicy: fastest", "serve", "fastest"),
        ("workers: ['http://127.0.0.1:1']\npolicy: fastest", "route", "fastest"),
        ("model: a/b\nthread: 2", "serve", "`thread` is not a setting"),
        ("model: a/b\napi-key:", "serve", "`api-key` is empty"),
        ("model: a/b\nkv-cache-dir-size: 1GiB", "serve", "--kv-cache-dir"),
        ("secure-proxy: false\nprot: 1", "sidecar", "`prot`"),
    ] {
        let message = failure(run(&["check"], text));
        assert!(message.contains(&format!("`kvloom {command}`")) && message.contains(cause), "{message}");
    }
}
