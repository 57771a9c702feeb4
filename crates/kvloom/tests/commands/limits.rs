//! What one request may take of an engine's memory.

use serde_json::{Value, json};

use crate::support::{COMPLETIONS, MODEL, Server};

/// The most that the process has had resident.
fn peak_mib(server: &Server) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "reads /proc")]
async fn a_large_grammar_or_text_takes_little_memory() {
    let server = Server::start(&["engine", MODEL, "--kv-cache-memory=64MiB"]);
    let before = peak_mib(&server);

    let digits = "0123456789".repeat(100_000);
    let reply = server.reply("/tokenize", &json!({"prompt": digits, "return_token_strs": true})).await;
    assert_eq!((&reply["count"], &reply["token_strs"][999_999]), (&json!(1_000_000), &json!("9")));
    assert!(peak_mib(&server) < before + 120, "{} MiB from {before}", peak_mib(&server));

    let names: Value = (0..20_000).map(|n| format!("value-{:x}", n * 7919)).collect();
    let body = json!({"prompt": ["a", "b"], "n": 128, "max_tokens": 1, "guided_json": {"enum": names}});
    assert_eq!(server.reply(COMPLETIONS, &body).await["choices"].as_array().unwrap().len(), 256);
    assert!(peak_mib(&server) < before + 400, "{} MiB from {before}", peak_mib(&server));
}
