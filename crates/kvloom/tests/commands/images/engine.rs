//! One worker.

use axum::routing::get;
use kvloom_api::ApiType::{Chat, Generate, Messages};
use serde_json::json;
use tokio::net::TcpListener;

use super::{CONVERSATIONS, ENCODED, answer, data_url, png, refusal, request, showing, start, with};
use crate::support::{self, CHAT, Server, cached_tokens};

const RENDER: &str = "/v1/chat/completions/render";
const LONG: &str =
    "Here is a text that comes before the image, and that is long enough to fill a block or two of the cache.";

#[tokio::test]
async fn every_api_gives_one_answer_whatever_is_cached_and_however_it_is_chunked() {
    let (server, chunked) = (start("engine", &[]), start("engine", &["--max-num-batched-tokens", "7"]));
    let chat = showing(Chat, "Look", &[1, 2, 1]);
    let expected = answer(&server.reply(CHAT, &chat).await);
    assert_eq!(answer(&chunked.reply(CHAT, &chat).await), expected);
    for api in CONVERSATIONS {
        let (tokens, logprobs) = answer(&server.reply(api.path(), &showing(api, "Look", &[1, 2, 1])).await);
        assert!(tokens == expected.0 && (logprobs == expected.1 || api == Messages), "{api:?}");
    }
    let mut rendered = server.reply(RENDER, &chat).await;
    assert_eq!(server.reply("/tokenize", &chat).await["tokens"], rendered["token_ids"]);
    assert_eq!(answer(&server.reply(Generate.path(), &rendered).await), expected);
    rendered["features"]["kwargs_data"].take();
    assert_eq!(answer(&server.reply(Generate.path(), &rendered).await), expected);

    let text = "<|im_start|>User: Look<image><image><image>?<end_of_utterance>\nAssistant:";
    let ids = server.reply("/tokenize", &json!({"prompt": text})).await["tokens"].take();
    let parts = [1, 2, 1].map(|seed| json!({"type": "image_url", "url": data_url(&png(seed))}));
    let raw = with(rendered, json!({"token_ids": ids, "features": null, "content_parts": parts}));
    assert_eq!(answer(&server.reply(Generate.path(), &raw).await), expected);
    assert_eq!((server.metric(ENCODED).await, chunked.metric(ENCODED).await), (2.0, 2.0));
}

#[tokio::test]
async fn the_same_text_with_another_image_reuses_nothing_from_the_image_onward() {
    let (server, fresh) = (start("engine", &[]), start("engine", &[]));
    let (first, second) = (showing(Chat, LONG, &[1]), showing(Chat, LONG, &[2]));
    let (rendered, other) = (server.reply(RENDER, &first).await, server.reply(RENDER, &second).await);
    assert_eq!(rendered["token_ids"], other["token_ids"]);
    let offset = rendered["features"]["mm_placeholders"]["image"][0]["offset"].as_u64().unwrap();

    let replies =
        [server.reply(CHAT, &first).await, server.reply(CHAT, &second).await, server.reply(CHAT, &first).await];
    let all = (replies[0]["usage"]["prompt_tokens"].as_u64().unwrap() - 1) / 16 * 16;
    assert!(offset > 16);
    assert_eq!(replies.each_ref().map(cached_tokens), [0, offset / 16 * 16, all]);
    assert_ne!(answer(&replies[1]), answer(&replies[0]));
    assert_eq!(answer(&replies[1]), answer(&fresh.reply(CHAT, &second).await));

    // Nor does claiming the first image's hash get a client the first image's KV, or plant anything under it.
    let mut forged = other;
    forged["features"]["mm_hashes"] = rendered["features"]["mm_hashes"].clone();
    assert_eq!(answer(&server.reply(Generate.path(), &forged).await), answer(&replies[1]));
}

#[tokio::test]
async fn the_encoder_cache_serves_any_position_within_its_bound_and_its_salt() {
    // An image is 48 tokens of 32 values: 3,072 bytes.
    let server = start("engine", &["--encoder-cache-memory", "7000"]);
    let steps = [
        (1, None, 1.0),
        (1, None, 1.0),
        (2, None, 2.0),
        (1, None, 2.0),
        (3, None, 3.0),
        (1, None, 3.0),
        (2, None, 4.0),
        (2, Some("s"), 5.0),
    ];
    for (step, (seed, salt, encoded)) in steps.into_iter().enumerate() {
        server.reply(CHAT, &with(showing(Chat, &step.to_string(), &[seed]), json!({"cache_salt": salt}))).await;
        assert_eq!(server.metric(ENCODED).await, encoded, "step {step}");
    }
    assert_eq!(server.metric("kvloom_encoder_cache_bytes").await, 6144.0);
}

#[tokio::test]
async fn an_image_whose_kv_is_cached_is_not_encoded() {
    let server = start("engine", &["--encoder-cache-memory", "0"]);
    let mut chat = showing(Chat, "Look", &[1]);
    chat["messages"][0]["content"][2]["text"] = json!(LONG);
    assert_eq!(answer(&server.reply(CHAT, &chat).await), answer(&server.reply(CHAT, &chat).await));
    assert_eq!(server.metric(ENCODED).await, 1.0);
}

#[tokio::test]
async fn spans_keep_their_places_among_images() {
    let server = start("engine", &[]);
    let mut chat = showing(Chat, "before", &[1, 2]);
    for (part, text) in [(0, "before"), (3, "after")] {
        chat["messages"][0]["content"][part] = json!({"type": "text", "text": text, "span": true});
    }
    let rendered = server.reply(RENDER, &chat).await;
    let (ids, places) = (&rendered["token_ids"], &rendered["features"]["mm_placeholders"]["image"]);
    let end = places[1]["offset"].as_u64().unwrap() + places[1]["length"].as_u64().unwrap();
    for (at, word) in [(places[0]["offset"].as_u64().unwrap() - 1, "before"), (end, "after")] {
        assert_eq!(server.reply("/detokenize", &json!({"tokens": [ids[at as usize]]})).await["prompt"], word);
    }
    let repaired = |ratio| with(chat.clone(), json!({"kv_reuse": {"policy": "prophet", "ratio": ratio}}));
    let (whole, exact) = (repaired(1.0), with(chat.clone(), json!({"kv_reuse": {"policy": "exact"}})));
    let whole = server.reply(CHAT, &whole).await;
    assert_eq!(whole["usage"]["prompt_tokens_details"]["recomputed_tokens"], 2);
    assert_eq!(answer(&whole), answer(&server.reply(CHAT, &exact).await));
}

#[tokio::test]
async fn a_bad_image_gets_a_400_that_names_the_cause() {
    let (server, good) = (start("engine", &[]), png(1));
    let huge = b"GIF89a\xff\xff\xff\xff\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;";
    let cases = [
        (data_url(&good[..good.len() / 2]), "truncated"),
        (data_url(b"BM a bitmap"), "format (BMP) is not supported"),
        (data_url(huge), "65535x65535"),
        ("data:image/png;base64,@@".into(), "base64"),
        ("picture.png".into(), "not an http, https or data URL"),
    ];
    for ((url, cause), api) in cases.into_iter().zip(CONVERSATIONS.into_iter().cycle()) {
        let message = refusal(&server, api.path(), &request(api, "Look", &[data_url(&good), url])).await;
        assert!(message.contains("Image 2") && message.contains(cause), "{message}");
    }
    let chat = showing(Chat, "Look", &[9]);
    let rendered = server.reply(RENDER, &chat).await;
    let feature = |name: &str, value| {
        with(
            rendered.clone(),
            json!({"features": with(rendered["features"].clone(), json!({name: {"image": [value]}}))}),
        )
    };
    let cases = [
        (CHAT, showing(Chat, "<image>", &[1]), "<image> 2 times"),
        (CHAT, with(chat.clone(), json!({"mm_processor_kwargs": {"crop": 1}})), "crop"),
        (CHAT, showing(Chat, "Look", &[1; 50]), "maximum context length"),
        (Generate.path(), feature("kwargs_data", json!(null)), "no image of that hash"),
        (Generate.path(), feature("kwargs_data", json!("gqN0")), "not rendered by kvloom"),
        (Generate.path(), feature("mm_placeholders", json!({"offset": 1, "length": 9})), "it needs 48"),
        (Generate.path(), feature("mm_placeholders", json!({"offset": 1, "length": 999})), "beyond the prompt"),
    ];
    for (path, body, cause) in cases {
        let message = refusal(&server, path, &body).await;
        assert!(message.contains(cause), "{message}");
    }
    server.wait_for("kvloom_images_waiting", |images| images == 0.0).await;
    let blind = Server::start(&["engine", support::MODEL, "--threads", "1"]);
    assert!(refusal(&blind, CHAT, &chat).await.contains("takes no images"));
}

/// Serves `png(N)` at `/N`, and returns its URL.
pub(super) async fn gallery() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let file = async |axum::extract::Path(seed)| ([("content-type", "image/png")], png(seed));
    tokio::spawn(async move { axum::serve(listener, axum::Router::new().route("/{seed}", get(file))).await });
    url
}

#[tokio::test]
async fn images_are_fetched_only_from_where_the_operator_allows() {
    let (open, closed, gallery) = (start("engine", &["--allow-loopback-media"]), start("engine", &[]), gallery().await);
    let mixed = request(Chat, "Look", &[format!("{gallery}/1"), data_url(&png(2)), format!("{gallery}/3")]);
    let inline = closed.reply(CHAT, &showing(Chat, "Look", &[1, 2, 3])).await;
    assert_eq!(answer(&open.reply(CHAT, &mixed).await), answer(&inline));
    assert!(refusal(&closed, CHAT, &mixed).await.contains("not public"));
    assert!(refusal(&open, CHAT, &request(Chat, "Look", &[format!("{gallery}/no/such")])).await.contains("404"));
}
