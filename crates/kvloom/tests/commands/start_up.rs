use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use crate::support::{FILES, MODEL, Server, failure, kvloom};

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
