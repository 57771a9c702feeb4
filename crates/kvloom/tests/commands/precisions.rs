//! The flags that trade bits for speed and memory, on a real model.

use serde_json::{Value, json};

use crate::support::{CHAT, MODEL, Server, failure, kvloom};

async fn answer(server: &Server) -> Value {
    let messages = json!([{"role": "user", "content": "What is the capital of France? Then count to ten."}]);
    let body = json!({"messages": messages, "temperature": 0, "max_tokens": 32, "logprobs": true, "top_logprobs": 2});
    server.reply(CHAT, &body).await["choices"][0].take()
}

async fn blocks(server: &Server) -> usize {
    let page = server.get("/metrics").await.text().await.unwrap();
    page.split_once("num_gpu_blocks=\"").unwrap().1.split('"').next().unwrap().parse().unwrap()
}

#[tokio::test]
async fn int4_is_converted_once_and_a_draft_changes_none_of_its_tokens_or_logprobs() {
    let cache = tempfile::tempdir().unwrap();
    let int4 = ["engine", MODEL, "--quantization", "int4", "--weight-cache-dir", cache.path().to_str().unwrap()];
    let first = Server::start(&int4);
    let expected = answer(&first).await;
    assert!(expected["message"]["content"].as_str().unwrap().contains("Paris"), "{expected}");
    let written = || {
        std::fs::read_dir(cache.path())
            .unwrap()
            .map(|file| file.unwrap().metadata().unwrap().modified().unwrap())
            .collect::<Vec<_>>()
    };
    let before = written();
    let second = Server::start(&[&int4[..], &["--speculative-config", &json!({"model": MODEL}).to_string()]].concat());
    assert_eq!(answer(&second).await, expected);
    assert!(second.metric("vllm:spec_decode_num_draft_tokens_total").await > 0.0);
    assert_eq!((before.len(), written()), (1, before));
}

#[tokio::test]
async fn an_int8_cache_holds_nearly_twice_the_blocks_and_reuses_them_exactly() {
    let start = |dtype| Server::start(&["engine", MODEL, "--kv-cache-memory", "256MiB", "--kv-cache-dtype", dtype]);
    let (plain, small) = (start("auto"), start("int8"));
    assert!(blocks(&small).await as f64 > 1.9 * blocks(&plain).await as f64);
    let cold = answer(&small).await;
    assert!(cold["message"]["content"].as_str().unwrap().contains("Paris") && cold != answer(&plain).await, "{cold}");
    assert_eq!(answer(&small).await, cold);
    assert!(small.metric("vllm:prefix_cache_hits_total").await >= 32.0);
}

#[test]
fn a_model_that_cannot_fit_is_refused_before_its_weights_are_looked_for() {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "llama", "vocab_size": 1000, "hidden_size": 65536, "intermediate_size": 1 << 20,
        "num_hidden_layers": 1000, "num_attention_heads": 512,
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let message = failure(kvloom(&["serve", folder.path().to_str().unwrap(), "--port", "0"]).output().unwrap());
    assert!(message.contains("does not fit in memory: its weights take 406.3 TiB"), "{message}");
    assert!(message.contains("--quantization int4"), "{message}");
}

#[test]
fn a_draft_that_cannot_be_used_is_named() {
    let folder = tempfile::tempdir().unwrap();
    crate::start_up::copy_tiny("granite", folder.path(), true);
    let tokenizer =
        json!({"decoder": {"type": "ByteFallback"}, "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}});
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    for (config, cause) in [
        (json!({"model": folder.path()}), "it has another tokenizer"),
        (json!({"model": "absent.gguf"}), "the draft model of --speculative-config cannot be used: absent.gguf"),
        (json!({"method": "draft_model"}), "give either a draft model"),
        (json!({"method": "eagle", "model": MODEL}), "unknown variant `eagle`"),
        (json!({"model": MODEL, "quantization": "awq"}), "`awq` is not"),
    ] {
        let output =
            kvloom(&["engine", MODEL, "--port", "0", "--speculative-config", &config.to_string()]).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && message.contains(cause), "{message}");
    }
}
