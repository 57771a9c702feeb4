//! Two real vLLM servers, which move KV over NIXL. `docs/reference/disaggregation.md` says how to run this.

use std::net::TcpListener;
use std::process::Command;
use std::time::{Duration, Instant};

use kvloom_api::ApiType;
use reqwest::Client;
use serde_json::{Value, json};

use super::{FACES, Proxy, STORY, request};
use crate::support::{FILES, MODEL, Server};
use crate::transfer::with;

/// Prompt tokens whose KV a server got from another.
const PULLED: &str = "vllm:external_prefix_cache_hits_total";

struct Vllm(Server);

impl Vllm {
    fn start(role: &str, core: usize) -> Self {
        let program = std::env::var("KVLOOM_VLLM").expect("KVLOOM_VLLM names the `vllm` program");
        let free = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [port, inner_port, nixl_port] = free.map(|listener| listener.local_addr().unwrap().port().to_string());
        let transfer = json!({"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu",
            "kv_load_failure_policy": "fail"});
        let flags = "--host 127.0.0.1 --dtype bfloat16 --enforce-eager --max-model-len 2048 --block-size 32 \
            --kv-cache-memory-bytes 200000000 --enable-scale-out --enable-prompt-tokens-details";
        let child = Command::new(program)
            .arg("serve")
            .arg(FILES.config.parent().unwrap())
            .args(["--served-model-name", MODEL, "--port", &port, "--kv-transfer-config", &transfer.to_string()])
            .args(flags.split(' '))
            .envs([("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "lo"), ("GLOO_SOCKET_IFNAME", "lo")])
            .envs([("VLLM_HOST_IP", "127.0.0.1"), ("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1")])
            .envs([("VLLM_PORT", inner_port), ("VLLM_NIXL_SIDE_CHANNEL_PORT", nixl_port)])
            .envs([("VLLM_NO_USAGE_STATS", "1"), ("HF_HUB_OFFLINE", "1")])
            .env("VLLM_CPU_OMP_THREADS_BIND", core.to_string())
            .spawn()
            .unwrap();
        let client = Client::builder().no_proxy().build().unwrap();
        Self(Server { child, url: format!("http://127.0.0.1:{port}"), client, log: None })
    }

    async fn ready(&mut self) {
        let (Server { child, url, client, .. }, began) = (&mut self.0, Instant::now());
        while !client.get(format!("{url}/health")).send().await.is_ok_and(|reply| reply.status() == 200) {
            assert!(child.try_wait().unwrap().is_none() && began.elapsed().as_secs() < 1200, "vLLM did not start");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

/// Killed outright, vLLM leaves its engine's processes running.
impl Drop for Vllm {
    fn drop(&mut self) {
        if let Ok(None) = self.0.child.try_wait() {
            _ = Command::new("sh").args(["-c", &format!("kill {}", self.0.child.id())]).status();
            _ = self.0.child.wait();
        }
    }
}

/// What was generated, from a whole reply or from a stream.
fn output(api: ApiType, reply: &str) -> String {
    let places = match api {
        ApiType::Chat => ["/choices/0/message/content", "/choices/0/delta/content"],
        ApiType::Completions => ["/choices/0/text"; 2],
        ApiType::Responses => ["/output/0/content/0/text", "/delta"],
        ApiType::Messages => ["/content/0/text", "/delta/text"],
        ApiType::Generate => ["/choices/0/token_ids"; 2],
    };
    let objects = reply.lines().filter_map(|line| serde_json::from_str::<Value>(line.trim_start_matches("data:")).ok());
    let pieces = objects.filter_map(|object| places.iter().find_map(|place| object.pointer(place)).cloned());
    let text = |piece: Value| match piece {
        Value::Array(tokens) => tokens.iter().map(|token| format!("{token} ")).collect(),
        piece => piece.as_str().unwrap_or_default().to_owned(),
    };
    pieces.map(text).collect()
}

#[tokio::test]
#[ignore = "needs KVLOOM_VLLM"]
async fn two_servers_answer_as_one_does() {
    let mut servers = [Vllm::start("kv_producer", 0), Vllm::start("kv_consumer", 1)];
    for server in &mut servers {
        server.ready().await;
    }
    let [Vllm(prefill), Vllm(decode)] = &servers;
    let (mut number, mut faults) = (0, Vec::new());
    for face in FACES {
        let proxy = Proxy::start(face, "nixlv2", prefill.port(), decode.port());
        for (api, stream) in ApiType::ALL.into_iter().flat_map(|api| [(api, false), (api, true)]) {
            // No block of this prompt is cached anywhere.
            number += 1;
            // vLLM rounds differently when a prompt comes in other pieces, so the answer must be beyond doubt.
            let text = format!("Note {number}. {STORY}\nWhat is the capital of France?\nAnswer: The capital");
            let tokens = prefill.reply("/tokenize", &json!({"model": MODEL, "prompt": text})).await["tokens"].take();
            let tokens: Vec<u32> = serde_json::from_value(tokens).unwrap();
            let body = with(request(api, &text, &tokens, 3), "model", json!(MODEL));

            let before = decode.metric(PULLED).await;
            let reply = proxy.post(api.path(), &with(body.clone(), "stream", json!(stream))).send().await.unwrap();
            let reply = reply.text().await.unwrap();
            let (split, pulled) = (output(api, &reply), decode.metric(PULLED).await - before);
            let single = output(api, &prefill.reply(api.path(), &body).await.to_string());
            let counts = ["\"cached_tokens\":", "\"cache_read_input_tokens\":"];
            let claims_a_hit = counts.iter().flat_map(|key| reply.split(key).skip(1)).any(|n| !n.starts_with('0'));

            let case = format!("{face:?}, {api:?}, stream {stream}: pulled {pulled}, {split:?} and alone {single:?}");
            println!("{case}");
            if split != single || split.is_empty() || pulled < (tokens.len() - 1) as f64 || claims_a_hit {
                faults.push(format!("{case}\n{reply}"));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    prefill.wait_for("vllm:kv_cache_usage_perc", |used| used == 0.0).await;
}
