//! Images. The real model is checked against transformers; the plumbing runs on a tiny seeded checkpoint, which has
//! the real tokenizer and template.

mod engine;
mod goldens;
mod stages;
mod tiny;

use std::io::Cursor;

use image::{ImageFormat, Rgb, RgbImage};
use kvloom_api::ApiType;
use kvloom_media::inline::to_base64;
use serde_json::{Value, json};

use crate::support::Server;

const MODEL: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";
const ENCODED: &str = "kvloom_images_encoded_total";
const CONVERSATIONS: [ApiType; 3] = [ApiType::Chat, ApiType::Responses, ApiType::Messages];

/// `command` on the tiny model.
fn start(command: &str, flags: &[&str]) -> Server {
    Server::start(&[&[command, &tiny::FOLDER, "--threads", "1"], flags].concat())
}

/// Noise, which the tiny model takes as two tiles and an overview.
fn png(seed: u64) -> Vec<u8> {
    let (mut rng, mut file) = (fastrand::Rng::with_seed(seed), Cursor::new(Vec::new()));
    RgbImage::from_fn(12, 6, |_, _| Rgb([(); 3].map(|()| rng.u8(..)))).write_to(&mut file, ImageFormat::Png).unwrap();
    file.into_inner()
}

fn data_url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", to_base64(file))
}

/// A greedy request of one message: a text, the images, and a question so short that the prompt's last block has
/// image tokens in it.
fn request(api: ApiType, text: &str, urls: &[String]) -> Value {
    let image = |url: &String| match (api, url.strip_prefix("data:image/png;base64,")) {
        (ApiType::Responses, _) => json!({"type": "input_image", "image_url": url}),
        (ApiType::Messages, None) => json!({"type": "image", "source": {"type": "url", "url": url}}),
        (ApiType::Messages, Some(data)) => {
            json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}})
        }
        _ => json!({"type": "image_url", "image_url": {"url": url}}),
    };
    let words = |text| json!({"type": if api == ApiType::Responses { "input_text" } else { "text" }, "text": text});
    let content: Vec<_> = [words(text)].into_iter().chain(urls.iter().map(image)).chain([words("?")]).collect();
    let messages = json!([{"role": "user", "content": content}]);
    let fields = match api {
        ApiType::Responses => {
            json!({"input": messages, "max_output_tokens": 4, "include": ["message.output_text.logprobs"]})
        }
        ApiType::Messages => json!({"messages": messages, "max_tokens": 4}),
        _ => json!({"messages": messages, "max_tokens": 4, "logprobs": true, "top_logprobs": 2}),
    };
    with(fields, json!({"temperature": 0, "ignore_eos": true, "return_token_ids": true}))
}

/// The same for seeded images.
fn showing(api: ApiType, text: &str, seeds: &[u64]) -> Value {
    request(api, text, &seeds.iter().map(|&seed| data_url(&png(seed))).collect::<Vec<_>>())
}

fn with(mut body: Value, fields: Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

/// A reply's tokens, and its logprobs if its API has any.
fn answer(reply: &Value) -> (Value, Vec<f64>) {
    let tokens = ["/choices/0/token_ids", "/token_ids"].iter().find_map(|place| reply.pointer(place));
    let scored = ["/choices/0/logprobs/content", "/output/0/content/0/logprobs"];
    let scored = scored.iter().filter_map(|place| reply.pointer(place)?.as_array()).flatten();
    let tokens = tokens.filter(|tokens| tokens[3].is_u64()).unwrap_or_else(|| panic!("no tokens in {reply}"));
    (tokens.clone(), scored.map(|token| token["logprob"].as_f64().unwrap()).collect())
}

async fn refusal(server: &Server, path: &str, body: &Value) -> String {
    let response = server.post(path, body).await;
    let (status, text) = (response.status(), response.text().await.unwrap());
    assert_eq!(status, 400, "{text}");
    text
}
