//! The token after which a span is computed.

use std::fs;
use std::os::unix::fs::symlink;

use kvloom_prompt::ModelFiles;
use serde_json::{Value, json};

use crate::support::{CHAT, MODEL, Server};

/// The logprobs after an unrepaired span, with the real model's weights taken for a `family` of this start token.
async fn logprobs((family, architecture): (&str, &str), start_token: u32) -> Value {
    let (files, folder) = (ModelFiles::fetch(MODEL).unwrap(), tempfile::tempdir().unwrap());
    for name in ["model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        symlink(files.config.with_file_name(name), folder.path().join(name)).unwrap();
    }
    let mut config: Value = serde_json::from_slice(&fs::read(&files.config).unwrap()).unwrap();
    (config["model_type"], config["architectures"]) = (json!(family), json!([architecture]));
    config["bos_token_id"] = json!(start_token);
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();

    let server = Server::start(&["engine", folder.path().to_str().unwrap()]);
    let content =
        json!([{"type": "text", "text": "Rome is in Italy. ", "span": true}, {"type": "text", "text": "Where is it?"}]);
    let body = json!({
        "messages": [{"role": "user", "content": content}], "kv_reuse": {"policy": "none"},
        "temperature": 0, "max_tokens": 2, "logprobs": true,
    });
    server.reply(CHAT, &body).await["choices"][0]["logprobs"].take()
}

/// The template starts with token 1.
#[tokio::test]
async fn it_is_the_templates_first_token_but_for_the_families_whose_stored_spans_have_the_start_token() {
    let (granite, llama) = (("granite", "GraniteForCausalLM"), ("llama", "LlamaForCausalLM"));
    assert_eq!(logprobs(granite, 0).await, logprobs(granite, 1).await);
    assert_ne!(logprobs(llama, 0).await, logprobs(llama, 1).await);
}
