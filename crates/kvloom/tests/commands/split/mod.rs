//! Requests split between real engines in separate processes, through the sidecar and through the router.

mod faults;
mod gate;
pub(crate) mod identity;
mod vllm;

use kvloom_api::ApiType;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::support::Server;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Face {
    Sidecar,
    Router,
}

const FACES: [Face; 2] = [Face::Sidecar, Face::Router];

/// It splits every request between two loopback ports.
struct Proxy {
    server: Server,
    prefill: u16,
}

impl Proxy {
    fn start(face: Face, connector: &str, prefill: u16, decode: u16) -> Self {
        let arguments = match face {
            Face::Sidecar => format!("sidecar --secure-proxy=false --model-server-port {decode}"),
            Face::Router => {
                format!("route http://127.0.0.1:{decode} --prefill http://127.0.0.1:{prefill} --min-split-tokens 0")
            }
        };
        let arguments = format!("{arguments} --host 127.0.0.1 --kv-connector {connector}");
        Self { server: Server::start(&arguments.split(' ').collect::<Vec<_>>()), prefill }
    }

    /// The router has no use for the header.
    fn post(&self, path: &str, body: &Value) -> RequestBuilder {
        let request = self.server.client.post(format!("{}{path}", self.server.url)).json(body);
        request.header("x-prefiller-host-port", format!("127.0.0.1:{}", self.prefill))
    }
}

/// A greedy request for `length` tokens. Generate has `tokens` for its prompt, and the others `text`.
pub(crate) fn request(api: ApiType, text: &str, tokens: &[u32], length: usize) -> Value {
    let messages = json!([{"role": "user", "content": text}]);
    match api {
        ApiType::Chat => json!({"messages": messages, "max_completion_tokens": length, "temperature": 0}),
        ApiType::Completions => json!({"prompt": text, "max_tokens": length, "temperature": 0}),
        ApiType::Responses => json!({"input": text, "max_output_tokens": length, "temperature": 0}),
        ApiType::Messages => json!({"messages": messages, "max_tokens": length, "temperature": 0}),
        ApiType::Generate => json!({"token_ids": tokens, "sampling_params": {"max_tokens": length, "temperature": 0}}),
    }
}

pub(crate) const STORY: &str = "The ferry to Ostrey leaves at nine and takes two hours. Its captain, Mara Quill, has a grey parrot \
    and drinks only cold tea. The ferry is painted yellow and carries sheep, post and coal. What colour is the ferry?";
