//! Commands, flags, config keys, routes, headers and metrics.

use serde_json::{Value, json};

use super::record;
use crate::config_files::run;
use crate::support::{CHAT, COMPLETIONS, MODEL, Server, completion, failure, kvloom, tokens};

/// The paragraphs of `interface.txt`: a heading with a colon, then names.
fn names() -> Vec<(String, Vec<String>)> {
    let text = std::fs::read_to_string(record("interface.txt")).unwrap();
    let paragraphs = text.split("\n\n").map(|paragraph| paragraph.split_once(":\n").unwrap());
    paragraphs.map(|(heading, names)| (heading.into(), names.split_whitespace().map(Into::into).collect())).collect()
}

fn flags() -> impl Iterator<Item = (String, Vec<String>)> {
    names().into_iter().filter_map(|(heading, flags)| Some((heading.strip_prefix("kvloom ")?.into(), flags)))
}

#[test]
fn every_command_takes_its_flags() {
    assert_eq!(flags().count(), 12);
    for (command, flags) in flags() {
        let help = kvloom(&[&command, "--help"]).output().unwrap();
        assert!(help.status.success(), "kvloom {command}");
        let help = String::from_utf8(help.stdout).unwrap();
        let listed: Vec<_> = help.lines().filter_map(|line| line.trim_start().split([' ', '[']).next()).collect();
        // The others may be aliases, or hidden.
        for flag in flags.iter().filter(|flag| !listed.contains(&flag.as_str())) {
            let message = String::from_utf8(kvloom(&[&command, flag, "--help"]).output().unwrap().stderr).unwrap();
            assert!(!message.contains("unexpected argument"), "kvloom {command}: {message}");
        }
    }
}

#[test]
fn every_config_key_is_known() {
    for (command, positional) in [("serve", "model"), ("route", "workers")] {
        let (_, flags) = flags().find(|(name, _)| name == command).unwrap();
        let keys = flags.iter().map(|flag| &flag[2..]).filter(|key| !["config", "help"].contains(key));
        for key in keys.chain([positional]) {
            let message = failure(run(&[command, "--config"], &format!("{key}:\nno-such-key: 1")));
            assert!(message.contains(&format!("`{key}` is empty")), "kvloom {command}: {message}");
        }
    }
    for name in ["serve.yaml", "route.yaml", "sidecar.yaml", "coordinator.yaml", "picker.yaml"] {
        let output = kvloom(&["check"]).arg(record(name)).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

/// Each route that takes a body, with one, and a place in its reply.
fn routes() -> Vec<(&'static str, Value, &'static str)> {
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2});
    let text = json!({"prompt": "Hi", "max_tokens": 2});
    let generate = json!({"token_ids": [1, 2], "sampling_params": {"max_tokens": 2}});
    vec![
        (CHAT, chat.clone(), "/usage/prompt_tokens_details/cached_tokens"),
        (COMPLETIONS, text.clone(), "/choices/0/text"),
        ("/v1/messages", chat.clone(), "/usage/output_tokens"),
        ("/v1/responses", json!({"input": "Hi", "max_output_tokens": 2}), "/usage/output_tokens"),
        ("/inference/v1/generate", generate, "/choices/0/token_ids"),
        ("/v1/chat/completions/render", chat.clone(), "/token_ids"),
        ("/v1/completions/render", text.clone(), "/0/token_ids"),
        ("/v1/messages/count_tokens", chat, "/input_tokens"),
        ("/tokenize", text, "/tokens"),
        ("/detokenize", json!({"tokens": [100]}), "/prompt"),
        ("/kvloom/spans", json!({"spans": ["A document."]}), "/spans/0/was_cached"),
    ]
}

async fn check_worker_routes(server: &Server) {
    for (path, body, place) in routes() {
        let reply = server.reply(path, &body).await;
        assert!(reply.pointer(place).is_some(), "{path}: {reply}");
    }
    for path in ["/health", "/version", "/v1/models", "/metrics"] {
        assert_eq!(server.get(path).await.status(), 200, "{path}");
    }
}

#[tokio::test]
async fn an_engine_keeps_its_routes_and_headers() {
    let engine = Server::start(&["engine", MODEL, "--data-parallel-size=2"]);
    check_worker_routes(&engine).await;
    let body = completion(&tokens(0, 8), 1);
    assert_eq!(engine.on_rank(&[("x-data-parallel-rank", "1")], &body).await.0, 1);
    let release = engine.client.delete(format!("{}/kvloom/leases/0", engine.url)).send().await.unwrap();
    assert_eq!(release.status(), 204);
}

#[tokio::test]
async fn a_router_keeps_its_routes_headers_and_metrics() {
    let server = Server::start(&["serve", MODEL, "--prefill=1", "--min-split-tokens=32", "--admin-key=admin"]);
    check_worker_routes(&server).await;
    for path in ["/", "/kvloom/live"] {
        assert_eq!(server.get(path).await.status(), 200, "{path}");
    }
    let body = completion(&tokens(0, 64), 2);
    assert_eq!(server.post("/kvloom/explain", &body).await.status(), 200);
    let reply = server.post_with(COMPLETIONS, &[("x-request-id", "mine")], &body).await;
    assert_eq!([&reply.headers()["x-request-id"], &reply.headers()["x-kvloom-miss"]], ["mine", "new"]);
    for name in ["x-kvloom-worker", "x-kvloom-prefill", "x-kvloom-rank"] {
        assert!(reply.headers().contains_key(name), "{name}");
    }

    let workers = server.client.get(format!("{}/kvloom/workers", server.url)).header("x-api-key", "admin");
    assert_eq!(workers.send().await.unwrap().status(), 200);
    for path in ["/kvloom/workers", "/kvloom/workers/drain"] {
        assert_eq!(server.post_with(path, &[("authorization", "Bearer admin")], &json!({})).await.status(), 400);
    }

    let page = server.get("/metrics").await.text().await.unwrap();
    let (_, metrics) = names().into_iter().find(|(heading, _)| heading == "metrics").unwrap();
    let lost: Vec<_> = metrics.iter().filter(|name| !page.contains(&format!("# TYPE {name} "))).collect();
    assert!(lost.is_empty(), "{lost:?}");
}
