//! Real engines that pull KV from each other's caches.

mod faces;
mod faults;
mod guards;
mod handover;
mod identity;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::hybrids::start;
use crate::support::{COMPLETIONS, Server};
use crate::transfer::with;

const DENSE: &str = "qwen3";
const TICKETS: &str = "/kvloom/kv/tickets";
const SOURCE: &str = "x-kv-cache-source-host-port";
const PULLED: &str = "kvloom_kv_pulled_tokens_total";
const FAILED: &str = "kvloom_kv_pulls_failed_total";

fn engine(model: &TempDir) -> Server {
    start("engine", model, &[])
}

async fn ticket(source: &Server) -> Value {
    source.reply(TICKETS, &json!({})).await
}

/// The reply to a completion that names the source of `ticket`, as a router would have it.
async fn pulling(puller: &Server, ticket: Value, body: &Value) -> Value {
    puller.reply(COMPLETIONS, &with(body.clone(), "kv_transfer_params", json!({"remote_kv_source": ticket}))).await
}

fn salted(body: &Value, salt: &str) -> Value {
    with(body.clone(), "cache_salt", json!(salt))
}

pub(crate) fn sidecar(before: &Server, flags: &[&str]) -> Server {
    let port = format!("--model-server-port={}", before.port());
    Server::start(&[&["sidecar", "--host=127.0.0.1", "--secure-proxy=false", &port], flags].concat())
}

fn address(server: &Server) -> String {
    format!("127.0.0.1:{}", server.port())
}
