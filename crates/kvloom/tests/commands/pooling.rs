//! Embeddings and reranking on real weights, and several models in one server.

use std::sync::LazyLock;

use kvloom_prompt::ModelFiles;
use serde_json::{Value, json};

use crate::support::{CHAT, MODEL, Server, cached_tokens, failure, kvloom};

const EMBEDDER: &str = "sentence-transformers/all-MiniLM-L6-v2";
const RERANKER: &str = "cross-encoder/ms-marco-MiniLM-L6-v2";
const EMBED: &str = "/v1/embeddings";
const RERANK: &str = "/v1/rerank";

/// What sentence-transformers gives. The last text is longer than either model takes. Reading it downloads the models once.
static REFERENCE: LazyLock<Value> = LazyLock::new(|| {
    [EMBEDDER, RERANKER].into_iter().for_each(|model| drop(ModelFiles::fetch(model).unwrap()));
    drop(Server::start(&["serve", EMBEDDER, RERANKER]));
    serde_json::from_str(include_str!("../data/pooling.json")).unwrap()
});

fn start(arguments: &[&str]) -> Server {
    LazyLock::force(&REFERENCE);
    Server::start(arguments)
}

fn numbers(list: &Value) -> Vec<f64> {
    serde_json::from_value(list.clone()).unwrap()
}

#[tokio::test]
async fn embeddings_agree_with_sentence_transformers_in_any_batch() {
    let server = start(&["engine", EMBEDDER]);
    let many = Vec::from_iter(REFERENCE["texts"].as_array().unwrap().iter().cycle().take(40));
    let reply = server.reply(EMBED, &json!({"input": many, "truncate_prompt_tokens": -1})).await;
    for index in 0..40 {
        let (found, expected) =
            (numbers(&reply["data"][index]["embedding"]), numbers(&REFERENCE["embeddings"][index % 4]));
        let cosine: f64 = found.iter().zip(expected).map(|(found, expected)| found * expected).sum();
        assert!((cosine - 1.0).abs() < 0.001 && reply["data"][index]["index"] == index, "{index}: {cosine}");
    }
    for input in [json!("The ferry leaves at nine."), json!([101, 1996, 7115, 3727, 2012, 3157, 1012, 102])] {
        let alone = server.reply(EMBED, &json!({"input": input, "model": EMBEDDER})).await;
        assert_eq!((&alone["data"][0], &alone["usage"]["prompt_tokens"]), (&reply["data"][0], &json!(8)));
    }
    assert_eq!(server.metric("kvloom_pooling_inputs_total").await, 42.0);
}

#[tokio::test]
async fn documents_are_ranked_by_the_scores_of_sentence_transformers() {
    let (server, texts, scores) = (start(&["serve", RERANKER]), &REFERENCE["texts"], numbers(&REFERENCE["scores"]));
    let mut body = json!({"query": REFERENCE["query"], "documents": texts, "truncate_prompt_tokens": -1});
    let results = server.reply(RERANK, &body).await["results"].as_array().unwrap().clone();
    assert!(results.len() == 4 && results.is_sorted_by_key(|result| -result["relevance_score"].as_f64().unwrap()));
    for result in &results {
        let index = result["index"].as_u64().unwrap() as usize;
        assert!((result["relevance_score"].as_f64().unwrap() - scores[index]).abs() < 0.1, "{result}: {scores:?}");
        assert_eq!(result["document"]["text"], texts[index]);
    }
    (body["top_n"], body["documents"][0]) = (json!(1), json!({"text": texts[0]}));
    assert_eq!(server.reply("/v2/rerank", &body).await["results"], json!(results[..1]));
}

#[tokio::test]
async fn each_route_goes_to_the_first_model_that_serves_it_and_bad_requests_are_named() {
    let server = start(&["serve", EMBEDDER, MODEL, RERANKER, "--workers", "2"]);
    let body = json!({"input": "a", "query": "b", "documents": ["c"], "messages": [{"role": "user", "content": "d"}], "max_tokens": 1});
    for (path, model) in [(CHAT, MODEL), (EMBED, EMBEDDER), (RERANK, RERANKER)].repeat(3) {
        assert_eq!(server.reply(path, &body).await["model"], model);
    }
    for (path, key, value, status, cause) in [
        (
            CHAT,
            "model",
            json!(EMBEDDER),
            400,
            "makes embeddings, and /v1/chat/completions needs one that generates text",
        ),
        (EMBED, "model", json!(MODEL), 400, "generates text, and /v1/embeddings needs one that makes embeddings"),
        (RERANK, "model", json!(EMBEDDER), 400, "needs one that reranks"),
        (EMBED, "model", json!("other"), 404, "other"),
        (EMBED, "input", json!([]), 400, "`input` must not be empty"),
        (EMBED, "input", json!(["a", REFERENCE["texts"][3]]), 400, "256 tokens, but `input.1` has 602 tokens"),
        (EMBED, "input", json!("a ".repeat(1 << 20)), 400, "2097152 bytes"),
        (EMBED, "input", json!([50_000]), 400, "50000"),
        (EMBED, "dimensions", json!(64), 400, "384 dimensions"),
        (EMBED, "encoding_format", json!("hex"), 400, "encoding_format"),
        (RERANK, "documents", json!([]), 400, "`documents` must not be empty"),
        (RERANK, "documents", json!([REFERENCE["texts"][3]]), 400, "with the query"),
    ] {
        let mut body = body.clone();
        body[key] = value;
        let response = server.post(path, &body).await;
        let (found, text) = (response.status(), response.text().await.unwrap());
        assert!(found == status && text.contains(cause), "{cause}: {found} {text}");
    }
}

#[tokio::test]
async fn what_is_embedded_or_ranked_highly_is_found_as_a_span() {
    let server = start(&["serve", MODEL, EMBEDDER, RERANKER, "--warm-spans", "--auto-spans", r"\n\n"]);
    let [ferry, market, bridge] =
        ["ferry", "market", "bridge"].map(|name| format!("The {name} opens at six every day.").repeat(5));
    let mut tokens = 0;
    for text in [&ferry, &market] {
        tokens += server.reply("/tokenize", &json!({"prompt": text})).await["count"].as_u64().unwrap();
    }
    server.reply(EMBED, &json!({"input": [ferry, "When?"]})).await;
    server
        .reply(RERANK, &json!({"query": "When does the market open?", "documents": [bridge, market], "top_n": 1}))
        .await;
    server.wait_for("kvloom_tokens_computed_ahead_total", |computed| computed == (tokens + 2) as f64).await;
    let content = format!("Context:\n{market}\n\n{bridge}\n\n{ferry}\nQuestion: When?");
    let body =
        json!({"messages": [{"role": "user", "content": content}], "max_tokens": 1, "kv_reuse": {"policy": "none"}});
    assert_eq!(cached_tokens(&server.reply(CHAT, &body).await), tokens);
}

#[test]
fn models_that_cannot_be_served_together_are_named() {
    for (arguments, cause) in [
        ([MODEL, MODEL], "named twice"),
        ([MODEL, "--warm-spans"], "--warm-spans needs"),
        ([MODEL, "./absent"], "cannot load ./absent"),
    ] {
        let message = failure(kvloom(&["serve", "--port", "0"]).args(arguments).output().unwrap());
        assert!(message.contains(cause), "{message}");
    }
}
