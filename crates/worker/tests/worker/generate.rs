use serde_json::json;

use crate::{CHAT, COMPLETIONS, GENERATE, PROMPT_IDS, SHARED, greedy};

#[tokio::test]
async fn token_ids_come_out_the_same_streamed_or_not() {
    let fields = json!({"sampling_params": greedy(json!({"stop": ".", "logprobs": 2, "n": 2}))});
    let reply = SHARED.reply(GENERATE, fields.clone()).await;
    let choice = &reply["choices"][1];
    assert_eq!(json!([choice["index"], choice["token_ids"], choice["stop_reason"]]), json!([1, [7042, 30], "."]));
    let first = &choice["logprobs"]["content"][0];
    assert_eq!(json!([first["token_id"], first["rank"], first["top_logprobs"][1]["rank"]]), json!([7042, 1, 2]));
    assert_eq!(json!([reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]]), json!([5, 4]));

    let mut fields = fields;
    fields["stream_options"] = json!({"include_usage": true});
    let chunks = SHARED.chunks(GENERATE, fields).await;
    let own: Vec<_> = chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|choice| choice["index"] == 1).collect();
    assert_eq!(
        json!([own[0]["token_ids"], own[1]["token_ids"], own[1]["finish_reason"]]),
        json!([[7042], [30], "stop"])
    );
    assert_eq!(&own[0]["logprobs"]["content"][0], first);
    assert_eq!(chunks.last().unwrap()["usage"], reply["usage"]);
}

#[tokio::test]
async fn text_and_the_prompt_come_back_on_request() {
    let reply = SHARED.reply(GENERATE, json!({"output_mode": "text", "return_token_ids": true})).await;
    assert_eq!(
        json!([reply["choices"][0]["text"], reply["prompt_token_ids"]]),
        json!([" Paris. Paris is", PROMPT_IDS])
    );
}

#[tokio::test]
async fn a_rendered_request_generates_the_tokens_of_its_source() {
    let fields = json!({"temperature": 1.7, "top_k": 40, "seed": 5, "n": 2, "return_token_ids": true});
    for path in [CHAT, COMPLETIONS] {
        let direct = SHARED.reply(path, fields.clone()).await;
        let rendered = SHARED.reply(&format!("{path}/render"), fields.clone()).await;
        let reply = SHARED.reply(GENERATE, if path == CHAT { rendered } else { rendered[0].clone() }).await;
        for index in 0..2 {
            assert_eq!(reply["choices"][index]["token_ids"], direct["choices"][index]["token_ids"]);
        }
    }
}
