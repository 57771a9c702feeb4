//! The real model, from the file's bytes on, against transformers in float32, by teacher forcing.

use std::path::Path;

use kvloom_api::ApiType;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{MODEL, data_url, with};
use crate::support::Server;

/// Limits on the absolute error of a logprob. transformers' own bf16 run reaches 0.04, 0.34 and 0.10.
const LIMITS: [(&str, f64); 3] = [("best token", 0.30), ("any of five", 0.80), ("mean", 0.15)];

#[derive(Deserialize)]
struct Case {
    id: String,
    image: String,
    question: String,
    do_image_splitting: bool,
    size: Option<Value>,
    prompt_token_ids: Vec<u32>,
    greedy_token_ids: Vec<u32>,
    top_logprobs: Vec<Vec<(u32, f64)>>,
}

async fn check(folder: &Path) {
    let server = Server::start(&["engine", MODEL]);
    for line in std::fs::read_to_string(folder.join("smolvlm-256m.jsonl")).unwrap().lines() {
        let case: Case = serde_json::from_str(line).unwrap();
        let url = data_url(&std::fs::read(folder.join(&case.image)).unwrap());
        let content =
            json!([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": case.question}]);
        let options = json!({"do_image_splitting": case.do_image_splitting, "size": case.size});
        let chat = json!({"messages": [{"role": "user", "content": content}], "mm_processor_kwargs": options});
        let rendered = server.reply("/v1/chat/completions/render", &chat).await;
        assert_eq!(rendered["token_ids"], json!(case.prompt_token_ids), "{}", case.id);

        let mut errors = Vec::new();
        for (step, golden) in case.top_logprobs.iter().enumerate() {
            let ids = [&case.prompt_token_ids, &case.greedy_token_ids[..step]].concat();
            let sampling = json!({"max_tokens": 1, "temperature": 0, "logprobs": 20});
            let forced = with(rendered.clone(), json!({"token_ids": ids, "sampling_params": sampling}));
            let choice = server.reply(ApiType::Generate.path(), &forced).await["choices"][0].take();
            let top = choice["logprobs"]["content"][0]["top_logprobs"].as_array().unwrap();
            let error = |&(id, logprob): &(u32, f64)| {
                let found = top.iter().find(|entry| entry["token_id"] == id);
                found.map_or(f64::INFINITY, |entry| (entry["logprob"].as_f64().unwrap() - logprob).abs())
            };
            errors.push(golden.iter().map(error).collect::<Vec<_>>());
            let chosen = golden.iter().find(|&&(id, _)| choice["token_ids"][0] == id);
            assert!(chosen.is_some_and(|chosen| golden[0].1 - chosen.1 <= 0.25), "{}, step {step}: {choice}", case.id);
        }
        let all = errors.concat();
        let best = errors.iter().map(|step| step[0]).fold(0.0, f64::max);
        let figures = [best, all.iter().copied().fold(0.0, f64::max), all.iter().sum::<f64>() / all.len() as f64];
        println!("{}: {figures:.3?}", case.id);
        for (error, (name, limit)) in figures.into_iter().zip(LIMITS) {
            assert!(error <= limit, "case {}: {name} is off by {error}", case.id);
        }
    }
}

#[tokio::test]
async fn logprobs_agree_with_transformers() {
    check(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data")).await;
}

#[tokio::test]
#[ignore = "set KVLOOM_GOLDENS to a folder with smolvlm-256m.jsonl and its images"]
async fn logprobs_agree_with_outside_goldens() {
    check(Path::new(&std::env::var_os("KVLOOM_GOLDENS").expect("KVLOOM_GOLDENS is not set"))).await;
}
