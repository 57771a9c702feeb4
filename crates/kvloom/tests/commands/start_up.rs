use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::support::{CHAT, FILES, MODEL, Server, failure, kvloom};

/// Why `serve` refuses a copy of the model's folder that `damage` has changed.
fn refusal(damage: impl FnOnce(&Path)) -> String {
    let folder = tempfile::tempdir().unwrap();
    for file in [&FILES.config, &FILES.tokenizer, &FILES.weights[0]] {
        std::os::unix::fs::symlink(file, folder.path().join(file.file_name().unwrap())).unwrap();
    }
    damage(folder.path());
    failure(kvloom(&["serve", folder.path().to_str().unwrap(), "--port", "0"]).output().unwrap())
}

fn rewrite(path: &Path, edit: impl FnOnce(Vec<u8>) -> Vec<u8>) {
    let content = fs::read(path).unwrap();
    fs::remove_file(path).unwrap();
    fs::write(path, edit(content)).unwrap();
}

#[test]
fn a_missing_or_truncated_file_is_named() {
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        let missing = refusal(|folder| fs::remove_file(folder.join(name)).unwrap());
        assert!(missing.contains(&format!("has no {name}")), "{missing}");
        let cut = refusal(|folder| rewrite(&folder.join(name), |bytes| bytes[..(bytes.len() / 2).min(1 << 20)].into()));
        assert!(cut.contains(name) && (cut.contains("truncated") || cut.contains("EOF")), "{cut}");
    }
}

#[test]
fn an_unsupported_architecture_is_named() {
    let rename = |config| String::from_utf8(config).unwrap().replace("LlamaForCausalLM", "MambaForCausalLM").into();
    let message = refusal(|folder| rewrite(&folder.join("config.json"), rename));
    assert!(message.contains("MambaForCausalLM"), "{message}");
}

#[test]
fn a_busy_port_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    for command in [["serve", MODEL], ["engine", MODEL], ["route", &format!("http://127.0.0.1:{port}")]] {
        let message = failure(kvloom(&command).args(["--port", &port]).output().unwrap());
        assert!(message.contains(&port) && message.contains("in use"), "{message}");
    }
}

#[test]
fn a_bad_setting_is_named() {
    for [flag, value] in [["--block-size", "24"], ["--max-model-len", "100000"], ["--kv-cache-memory", "1KiB"]] {
        let message = failure(kvloom(&["engine", MODEL, "--port", "0", flag, value]).output().unwrap());
        assert!(message.contains(flag), "{message}");
    }
}

#[tokio::test]
async fn a_cached_model_starts_without_the_hub_and_stops_on_sigterm() {
    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    hub.set_nonblocking(true).unwrap();
    let endpoint = format!("http://{}", hub.local_addr().unwrap());
    let mut server = Server::spawn(kvloom(&["serve", MODEL, "--port", "0"]).env("HF_ENDPOINT", endpoint));
    assert_eq!(server.get("/health").await.status(), 200);
    assert_eq!(hub.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    Command::new("sh").args(["-c", &format!("kill {}", server.child.id())]).status().unwrap();
    assert!(server.child.wait().unwrap().success());
}

/// Copies the config of a tiny checkpoint of `family` into `folder`, with a real tokenizer.
pub(crate) fn copy_tiny(family: &str, folder: &Path, with_weights: bool) {
    let tiny = Path::new(env!("CARGO_MANIFEST_DIR")).join("../model/tests/data/families").join(family);
    fs::create_dir_all(folder).unwrap();
    for name in ["config.json"].into_iter().chain(with_weights.then_some("model.safetensors")) {
        fs::copy(tiny.join(name), folder.join(name)).unwrap();
    }
    fs::copy(&FILES.tokenizer, folder.join("tokenizer.json")).unwrap();
}

#[test]
fn faults_that_need_no_weights_are_found_before_they_are_asked_for() {
    let (home, commit) = (TempDir::new().unwrap(), "a".repeat(40));
    let repo = home.path().join("hf/hub/models--owner--tiny");
    copy_tiny("lfm2", &repo.join("snapshots").join(&commit), false);
    let absent = repo.join(".no_exist").join(&commit);
    fs::create_dir_all(&absent).unwrap();
    for name in ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"] {
        fs::write(absent.join(name), "").unwrap();
    }
    fs::write(home.path().join("bad.jinja"), "{% for").unwrap();
    for (flags, fault) in [
        (&[][..], "model.safetensors"),
        (&["--revision", &commit], "model.safetensors"),
        (&["--revision", "v2"], "config.json"),
        (&["--auto-spans"], "recurrent layers"),
        (&["--block-size", "24"], "--block-size"),
        (&["--max-model-len", "99999999"], "--max-model-len"),
        (&["--chat-template", "bad.jinja"], "the chat template is not valid"),
        (&["--chat-template", "none.jinja"], "none.jinja"),
    ] {
        for command in ["engine", "serve"] {
            let mut command = kvloom(&[command, "owner/tiny", "--port", "0"]);
            command.args(flags).current_dir(&home).env_remove("HF_HUB_CACHE").env("HOME", home.path());
            let message = failure(command.env("HF_HOME", "~/hf").env("HF_HUB_OFFLINE", "1").output().unwrap());
            assert!(message.contains(fault), "{flags:?}: {message}");
        }
    }
}

#[tokio::test]
async fn the_text_half_of_a_multimodal_checkpoint_starts_with_or_without_its_preprocessor() {
    for preprocessor in [None, Some(r#"{"size": {"height": 896, "width": 896}}"#)] {
        let folder = TempDir::new().unwrap();
        copy_tiny("gemma3-multimodal", folder.path(), true);
        preprocessor.inspect(|text| fs::write(folder.path().join("preprocessor_config.json"), text).unwrap());
        let template = folder.path().join("given.jinja");
        fs::write(&template, "{{ messages[0].content + '#' }}").unwrap();
        let server =
            Server::start(&["serve", folder.path().to_str().unwrap(), "--chat-template", template.to_str().unwrap()]);
        let request = json!({"messages": [{"role": "user", "content": "1"}], "max_tokens": 1});
        let reply = server.client.post(format!("{}{CHAT}", server.url)).json(&request).send().await.unwrap();
        let reply: serde_json::Value = reply.json().await.unwrap();
        assert_eq!(reply["usage"]["prompt_tokens"], 2, "{reply}");
    }
}
