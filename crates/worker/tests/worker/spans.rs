use axum::http::Request;
use kvloom_api::AutoSpans;
use kvloom_worker::{Metrics, WorkerOptions};
use serde_json::{Value, json};

use crate::{CHAT, COMPLETIONS, GENERATE, MESSAGES, MODEL, RESPONSES, SHARED, Server, json_of, merge};

const OTTER: &str = "The otter's code is 4417.\n\n";
const HERON: &str = "The heron's code is 9052.\n\n";
const ASK: &str = "What is the heron's code? Please give only the four digits, and nothing else.";

fn messages(documents: &[&str]) -> Value {
    let spans = documents.iter().map(|text| json!({"type": "text", "text": text, "span": true}));
    json!([{"role": "user", "content": spans.chain([json!({"type": "text", "text": ASK})]).collect::<Vec<_>>()}])
}

fn chat(documents: &[&str], kv_reuse: Value) -> Value {
    json!({"messages": messages(documents), "kv_reuse": kv_reuse, "logprobs": true, "max_tokens": 2, "return_token_ids": true})
}

fn details(reply: &Value) -> [u64; 2] {
    ["cached_tokens", "recomputed_tokens"].map(|key| reply["usage"]["prompt_tokens_details"][key].as_u64().unwrap())
}

async fn call(server: &Server, path: &str, body: Value) -> Value {
    json_of(server.send(Request::post(path).body(body.to_string().into()).unwrap()).await).await
}

async fn warm(server: &Server, documents: &[&str]) -> u64 {
    let reply = call(server, "/kvloom/spans", json!({"spans": documents})).await;
    reply["spans"].as_array().unwrap().iter().map(|span| span["tokens"].as_u64().unwrap()).sum()
}

#[tokio::test]
async fn a_reply_is_the_same_warm_or_cold_and_ratios_reach_exact_and_none() {
    let (cold, server) = (Server::new(), Server::new());
    let tokens = warm(&server, &[HERON, OTTER]).await;
    let again = call(&server, "/kvloom/spans", json!({"spans": [HERON, "New."]})).await;
    assert_eq!([&again["spans"][0]["was_cached"], &again["spans"][1]["was_cached"]], [true, false]);

    let request = chat(&[OTTER, "", HERON], Value::Null);
    let (first, second) = (cold.reply(CHAT, request.clone()).await, server.reply(CHAT, request).await);
    assert_eq!(first["choices"], second["choices"]);
    assert_eq!([details(&first), details(&second)], [[0, tokens / 5], [tokens - tokens / 5, tokens / 5]]);

    let choice = async |kv_reuse| server.choice(CHAT, chat(&[OTTER, HERON], kv_reuse)).await;
    let (none, exact) = (choice(json!({"policy": "none"})).await, choice(json!({"policy": "exact"})).await);
    assert_ne!(none, exact);
    assert_eq!(choice(json!({"policy": "prophet", "ratio": 1})).await, exact);
    assert_eq!(choice(json!({"ratio": 0})).await, none);
}

#[tokio::test]
async fn every_api_marks_the_same_spans() {
    let server = Server::new();
    let (tokens, none) = (warm(&server, &[OTTER, HERON]).await, json!({"policy": "none"}));
    let request = chat(&[HERON, OTTER, HERON], none.clone());
    let expected = server.reply(CHAT, request.clone()).await;
    assert_eq!(details(&expected), [tokens + warm(&server, &[HERON]).await, 0]);
    let cached = (expected["usage"]["prompt_tokens"].as_u64().unwrap() - 1) / 16 * 16;

    let rendered = call(&server, "/v1/chat/completions/render", merge(request, json!({"temperature": 0}))).await;
    let generated = call(&server, GENERATE, rendered.clone()).await;
    assert_eq!(generated["choices"][0]["token_ids"], expected["choices"][0]["token_ids"]);
    let offsets = json!({"span_starts": rendered["span_starts"], "cross_span_starts": rendered["cross_span_starts"]});
    let conversation = messages(&[HERON, OTTER, HERON]);
    for (path, body) in [
        (COMPLETIONS, json!({"prompt": rendered["token_ids"], "max_tokens": 1, "vllm_xargs": offsets})),
        (
            GENERATE,
            json!({"token_ids": rendered["token_ids"], "sampling_params": {"max_tokens": 1, "extra_args": offsets}}),
        ),
        (RESPONSES, json!({"input": conversation, "max_output_tokens": 1})),
        (MESSAGES, json!({"messages": conversation, "max_tokens": 1})),
    ] {
        assert_eq!(details(&call(&server, path, merge(body, json!({"kv_reuse": none}))).await), [cached, 0], "{path}");
    }
}

#[tokio::test]
async fn documents_are_found_only_where_the_operator_asks() {
    let auto_spans = Some(AutoSpans::new(r".\n\n"));
    let finder = Server::with(WorkerOptions { auto_spans, ..WorkerOptions::new(MODEL) }, &Metrics::default(), 0);
    let document =
        |text: &str| json!({"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": text}});
    let blocks =
        json!([{"role": "user", "content": [document(OTTER), document(HERON), {"type": "text", "text": ASK}]}]);
    let text = format!("Notes.\n\n{OTTER}{HERON}{ASK}");
    for (server, finds) in [(&finder, true), (&Server::new(), false)] {
        let tokens = warm(server, &[OTTER, HERON]).await;
        for (salt, path, body) in [
            (1, COMPLETIONS, json!({"prompt": text})),
            (2, CHAT, json!({"messages": [{"role": "user", "content": text}]})),
            (3, MESSAGES, json!({"messages": blocks})),
        ] {
            let fields = json!({"max_tokens": 1, "kv_reuse": {"ratio": 1}, "cache_salt": salt.to_string()});
            assert_eq!(
                details(&call(server, path, merge(body, fields)).await),
                [0, if finds { tokens } else { 0 }],
                "{path}"
            );
        }
    }
}

#[tokio::test]
async fn bad_spans_and_settings_are_named() {
    for (fields, cause) in [
        (json!({"span_starts": [2, 2]}), "`span_starts` must ascend"),
        (json!({"span_starts": [-1]}), "span_starts.0"),
        (json!({"span_starts": [5]}), "outside the prompt of 5 tokens"),
        (json!({"span_starts": [1], "cross_span_starts": [6]}), "outside the prompt of 5 tokens"),
        (json!({"span_starts": [1, 3], "cross_span_starts": [3]}), "overlaps the start"),
        (json!({"span_starts": [2], "cross_span_starts": [1]}), "ends no span"),
        (json!({"span_starts": [0], "cross_span_starts": [1, 2]}), "ends no span"),
        (json!({"span_starts": [0], "prompt": "text"}), "token ids"),
        (json!({"span_starts": [0], "prompt_logprobs": 1}), "`exact`"),
        (json!({"kv_reuse": {"policy": "best"}}), "one of exact, auto, prophet, span_aware, none"),
        (json!({"kv_reuse": {"ratio": 1.5}}), "`kv_reuse.ratio` must be from 0 to 1"),
        (json!({"kv_reuse": {"ration": 0.5}}), "no setting \"ration\""),
    ] {
        let response = SHARED.post(COMPLETIONS, merge(json!({"prompt": [5, 6, 7, 8, 9]}), fields)).await;
        assert_eq!(response.status(), 400, "{cause}");
        let error = json_of(response).await;
        assert!(error["error"]["message"].as_str().unwrap().contains(cause), "{error}");
    }
    let no_question = json!({"prompt": [5, 6, 7, 8, 9], "span_starts": [1], "kv_reuse": {"policy": "none"}});
    assert_eq!(details(&SHARED.reply(COMPLETIONS, no_question).await)[1], 1);
}

#[tokio::test]
async fn later_turns_find_the_conversation_whether_spans_are_marked_or_found() {
    let long = |document: &str| document.trim().to_owned() + &" Everybody understands everything.".repeat(6) + "\n\n";
    let (otter, heron) = (long(OTTER), long(HERON));
    let found = |first: &str, second: &str| json!([{"role": "user", "content": format!("{first}{second}{ASK}")}]);
    let options = WorkerOptions { auto_spans: Some(AutoSpans::new("\n\n")), ..WorkerOptions::new(MODEL) };
    for turns in [
        [messages(&[OTTER, HERON]), messages(&[]), messages(&[HERON])],
        [found(&otter, &heron), found("", ""), found(&heron, &otter)],
    ] {
        let server = Server::with(options.clone(), &Metrics::default(), 0);
        let (mut history, mut computed) = (Vec::new(), 0);
        for (number, turn) in turns.iter().enumerate() {
            history.push(turn[0].clone());
            let request = json!({"messages": history, "max_tokens": 8, "logprobs": true});
            let reply = server.reply(CHAT, request.clone()).await;
            let [cached, repaired] = details(&reply);
            assert!(cached + 16 >= computed && (repaired > 0) == (number != 1), "{computed}, {}", reply["usage"]);
            assert_eq!(
                reply["choices"][0],
                server.choice(CHAT, merge(request, json!({"cache_salt": number.to_string()}))).await
            );
            history.push(json!({"role": "assistant", "content": reply["choices"][0]["message"]["content"]}));
            computed = reply["usage"]["total_tokens"].as_u64().unwrap();
        }
    }
}
