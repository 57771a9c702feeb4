use serde_json::{Value, json};

use crate::{ANSWER, QUESTION, RESPONSES, SHARED, types};

#[tokio::test]
async fn a_stream_builds_up_the_whole_response() {
    let fields = json!({
        "max_output_tokens": null, "request_id": "7", "top_p": 0.7, "return_token_ids": true,
        "include": ["message.output_text.logprobs"], "top_logprobs": 1,
    });
    let (reply, events) = (SHARED.reply(RESPONSES, fields.clone()).await, SHARED.events(RESPONSES, fields).await);
    let part = &reply["output"][0]["content"][0];
    assert_eq!(json!([reply["status"], reply["top_p"], part["text"]]), json!(["completed", 0.7, ANSWER]));
    assert_eq!(json!([reply["token_ids"][0], part["logprobs"][0]["top_logprobs"][0]["token"]]), json!([504, "The"]));

    let expected = "created in_progress output_item.added content_part.added output_text.delta output_text.done \
                    content_part.done output_item.done completed";
    assert_eq!(types(&events).join(" ").replace("response.", ""), expected);
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    assert_eq!(events.iter().filter_map(|event| event["delta"].as_str()).collect::<String>(), ANSWER);
    let last = &events.last().unwrap()["response"];
    assert_eq!((&last["output"], &last["token_ids"]), (&reply["output"], &reply["token_ids"]));
    let usage = &last["usage"];
    assert_eq!(json!([usage["input_tokens"], usage["output_tokens"], usage["total_tokens"]]), json!([37, 8, 45]));
    assert_eq!(usage["input_tokens_details"]["cached_tokens"], 32);
}

#[tokio::test]
async fn a_response_cut_at_the_limit_is_incomplete_and_can_be_continued() {
    let check = |response: &Value| {
        assert_eq!(json!([response["status"], response["output"][0]["status"]]), json!(["incomplete", "incomplete"]));
        assert_eq!(response["incomplete_details"], json!({"reason": "max_output_tokens"}));
    };
    let reply = SHARED.reply(RESPONSES, json!({})).await;
    check(&reply);
    check(&SHARED.events(RESPONSES, json!({})).await.last().unwrap()["response"]);

    let input = json!([{"role": "user", "content": QUESTION}, reply["output"][0]]);
    let rest = SHARED.reply(RESPONSES, json!({"input": input})).await;
    assert_eq!(rest["output"][0]["content"][0]["text"], " is Paris.");
}
