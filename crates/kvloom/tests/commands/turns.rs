//! No turn of a conversation is computed twice.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::hybrids;
use crate::support::{CHAT, MODEL, Server, cached_tokens};

const BLOCK: u64 = 16;
const AHEAD: &str = "kvloom_tokens_computed_ahead_total";

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

/// Asks for a call on one API, and adds it and a result to `history`. Returns the prompt's tokens, those of them that
/// were cached, and the reply's.
async fn call(engine: &Server, path: &str, history: &mut Vec<Value>, seed: u64) -> [u64; 3] {
    let text = json!({"type": "string", "minLength": 30, "maxLength": 60});
    let properties = json!({"path": {"enum": ["a.py", "b.md"]}, "content": text, "append": {"type": "boolean"}});
    let schema = json!({"properties": properties, "required": ["path", "content"], "additionalProperties": false});
    let body = json!({
        "messages": history, "input": history, "max_tokens": 200, "seed": seed, "temperature": 0.7, "cache_salt": path,
        "tools": [{"type": "function", "name": "write_file", "parameters": schema}],
        "tool_choice": {"type": "function", "name": "write_file"},
    });
    let mut reply = engine.reply(path, &body).await;
    let usage = reply["usage"].take();
    match path {
        CHAT => {
            let mut message = reply["choices"][0]["message"].take();
            // Some clients spell the arguments anew.
            let arguments = &mut message["tool_calls"][0]["function"]["arguments"];
            *arguments = format!("{:#}", arguments.as_str().unwrap().parse::<Value>().unwrap()).into();
            let result = json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Done."});
            history.extend([message, result]);
            [&usage["prompt_tokens"], &usage["prompt_tokens_details"]["cached_tokens"], &usage["completion_tokens"]]
                .map(count)
        }
        "/v1/responses" => {
            let call = reply["output"][0].take();
            let result = json!({"type": "function_call_output", "call_id": call["call_id"], "output": "Done."});
            history.extend([call, result]);
            [&usage["input_tokens"], &usage["input_tokens_details"]["cached_tokens"], &usage["output_tokens"]]
                .map(count)
        }
        _ => {
            let result = json!({"type": "tool_result", "tool_use_id": reply["content"][0]["id"], "content": "Done."});
            history.extend([
                json!({"role": "assistant", "content": reply["content"]}),
                json!({"role": "user", "content": [result]}),
            ]);
            let [new, cached, output] =
                ["input_tokens", "cache_read_input_tokens", "output_tokens"].map(|name| count(&usage[name]));
            [new + cached, cached, output]
        }
    }
}

#[tokio::test]
async fn a_forced_call_comes_back_in_the_tokens_in_which_it_was_generated() {
    let engine = Server::start(&["engine", MODEL, "--threads", "1"]);
    let converse = async |path: &str, seed: u64| {
        let (mut history, mut known) =
            (vec![json!({"role": "user", "content": "Write a script that adds numbers."})], 0);
        for turn in 0..3 {
            let [prompt, cached, reply] = call(&engine, path, &mut history, seed + turn).await;
            assert!(cached + BLOCK >= known, "{path}: {cached} of {known} tokens were cached in {history:?}");
            known = prompt + reply;
        }
    };
    tokio::join!(converse(CHAT, 0), converse("/v1/responses", 10), converse("/v1/messages", 20));
    assert_eq!(engine.metric(AHEAD).await, 0.0);
}

/// It opens a reply's reasoning, and drops that of earlier replies.
const STRIPS_REASONING: &str =
    "{% for m in messages %}{{ m.role[0] }}{{ m.content.split('</think>')[-1] }}</s>{% endfor %}a<think>";

/// A tiny model whose 40 tokens are markers, letters and digits.
fn reasoner(family: &str) -> TempDir {
    let markers = ["<think>", "</think>", "</s>"].map(String::from);
    let spellings = markers.iter().cloned().chain(('a'..='z').chain('0'..='9').chain(['\n']).map(String::from));
    let vocab: Value = spellings.zip(0..).map(|(token, id)| (token, json!(id))).collect();
    let added = markers.each_ref().map(|token| {
        json!({
            "id": vocab[token], "content": token, "special": token == "</s>",
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let (decoder, model) = (json!({"type": "ByteFallback"}), json!({"type": "BPE", "vocab": vocab, "merges": []}));
    let tokenizer = json!({"version": "1.0", "added_tokens": added, "decoder": decoder, "model": model});
    let folder = hybrids::model(family);
    fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.path().join("chat_template.jinja"), STRIPS_REASONING).unwrap();
    folder
}

/// Has the model reason for 20 tokens, and answer in `answer` more.
fn ask(messages: &[Value], answer: u64) -> Value {
    json!({
        "messages": messages, "thinking_token_budget": 20, "max_tokens": 22 + answer, "seed": 1, "logprobs": true,
        "cache_salt": "s", "logit_bias": {"0": -100, "1": -100, "2": -100, "39": -100},
    })
}

fn user(content: &str) -> Value {
    json!({"role": "user", "content": content})
}

#[tokio::test]
async fn a_reply_whose_reasoning_is_stripped_is_computed_again_before_the_client_returns() {
    for family in ["qwen3"].into_iter().chain(hybrids::FAMILIES) {
        let model = reasoner(family);
        let (engine, cold) =
            (hybrids::start("engine", &model, &["--data-parallel-size", "2"]), hybrids::start("engine", &model, &[]));
        let on_second_rank = async |body: &Value| -> Value {
            engine.post_with(CHAT, &[("x-data-parallel-rank", "1")], body).await.json().await.unwrap()
        };
        let mut messages = vec![user(&"hello".repeat(20))];
        let mut reply = on_second_rank(&ask(&messages, 100)).await;
        for _ in 0..2 {
            messages.extend([reply["choices"][0]["message"].take(), user("more")]);
            assert_eq!(messages[messages.len() - 2]["reasoning"].as_str().unwrap().len(), 20);
            let (body, new_tokens) = (ask(&messages, 100), "more".len() as u64 + 3);
            engine.wait_for(AHEAD, |tokens| tokens >= (messages.len() / 2 * 96) as f64).await;
            engine.wait_for("kvloom_prompts_expected", |prompts| prompts == 0.0).await;
            reply = on_second_rank(&body).await;
            assert!(
                count(&reply["usage"]["prompt_tokens"]) - cached_tokens(&reply) < new_tokens + BLOCK,
                "{family}: {reply}"
            );
            let mut unshared = body;
            unshared["cache_salt"] = messages.len().to_string().into();
            assert_eq!(reply["choices"], cold.reply(CHAT, &unshared).await["choices"], "{family}");
        }
        assert_eq!(engine.metric("vllm:generation_tokens_total").await, 3.0 * 122.0);
    }
}

#[tokio::test]
async fn a_reply_is_on_disk_when_it_ends_however_it_ends() {
    for family in ["qwen3"].into_iter().chain(hybrids::FAMILIES) {
        let (model, folder) = (reasoner(family), tempfile::tempdir().unwrap());
        let [first, second] =
            [(); 2].map(|()| hybrids::start("engine", &model, &["--kv-cache-dir", folder.path().to_str().unwrap()]));
        let body = |prompt: &str, fields: Value| {
            let mut body = json!({"prompt": prompt, "max_tokens": 100, "seed": 1, "logit_bias": {"2": -100}});
            body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            body
        };
        let stop_string = json!({"stop": ["a", "b", "c", "d"], "min_tokens": 60, "max_tokens": 1000, "include_stop_str_in_output": true});
        for (prompt, fields) in [("one".repeat(9), json!({})), ("two".repeat(9), stop_string)] {
            let reply = first.reply("/v1/completions", &body(&prompt, fields)).await;
            let next = format!("{prompt}{}z", reply["choices"][0]["text"].as_str().unwrap());
            let cached = cached_tokens(&second.reply("/v1/completions", &body(&next, json!({"max_tokens": 1}))).await);
            // The engine runs on past a stop string until it hears of it, so the last checkpoint may lie beyond it.
            let slack = if reply["choices"][0]["finish_reason"] == "stop" && family != "qwen3" { 64 } else { BLOCK };
            assert!(
                cached + slack >= count(&reply["usage"]["total_tokens"]) && cached > 27,
                "{family}: {cached} of {reply}"
            );
        }
    }
}

#[tokio::test]
async fn a_stop_string_ends_the_answer_and_not_the_reasoning() {
    let model = reasoner("qwen3");
    let (engine, mut body) = (hybrids::start("engine", &model, &[]), ask(&[user("hi")], 300));
    let whole = engine.reply(CHAT, &body).await["choices"][0]["message"].take();
    let [reasoning, text] = ["reasoning", "content"].map(|field| whole[field].as_str().unwrap());
    let stop = reasoning.chars().find(|&c| text.find(c).is_some_and(|at| at > 0)).unwrap();
    body["stop"] = json!(stop);
    let stopped = engine.reply(CHAT, &body).await["choices"][0]["message"].take();
    assert_eq!([&stopped["reasoning"], &stopped["content"]], [reasoning, text.split(stop).next().unwrap()]);
}

#[tokio::test]
async fn a_structured_output_follows_reasoning_that_leaves_it_room() {
    let model = reasoner("qwen3");
    let engine = hybrids::start("engine", &model, &[]);
    let body = json!({
        "messages": [user("hi")], "guided_choice": ["yes", "no"], "max_tokens": 30, "seed": 1, "return_token_ids": true,
        "logit_bias": {"0": -100, "1": -100, "39": -100},
    });
    let choice = engine.reply(CHAT, &body).await["choices"][0].take();
    assert_eq!(
        (choice["message"]["reasoning"].as_str().unwrap().len(), &choice["finish_reason"]),
        (15, &json!("stop"))
    );
    assert!(["yes", "no"].contains(&choice["message"]["content"].as_str().unwrap()), "{choice}");
    let rendered = engine.reply("/v1/chat/completions/render", &body).await;
    assert_eq!(engine.reply("/inference/v1/generate", &rendered).await["choices"][0]["token_ids"], choice["token_ids"]);
}
