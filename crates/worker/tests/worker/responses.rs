use axum::http::Request;
use serde_json::{Value, json};

use crate::{ANSWER, QUESTION, RESPONSES, SHARED, json_of, merge, types};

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

#[tokio::test]
async fn a_follow_up_has_the_tokens_of_the_whole_conversation() {
    let fields = json!({"max_output_tokens": null, "return_token_ids": true});
    let first = SHARED.events(RESPONSES, fields).await.pop().unwrap()["response"].take();
    let (id, next) = (first["id"].as_str().unwrap(), json!({"role": "user", "content": "And of Italy?"}));
    assert_eq!(json_of(SHARED.get(&format!("{RESPONSES}/{id}")).await).await, first);

    let follow_up = json!({"previous_response_id": id, "input": [next], "return_token_ids": true});
    let second = SHARED.reply(RESPONSES, follow_up).await;
    let whole = json!({"input": [{"role": "user", "content": QUESTION}, first["output"][0], next]});
    assert_eq!(second["prompt_token_ids"], SHARED.reply("/v1/responses/render", whole).await["token_ids"]);
    assert_eq!(json!([second["previous_response_id"], second["store"]]), json!([id, true]));
}

#[tokio::test]
async fn a_stored_response_needs_the_key_the_tenant_and_the_salt_that_made_it() {
    let send = async |method: &str, path: &str, [key, tenant]: [&str; 2], body: Value| {
        let request = Request::builder().method(method).uri(path).header("authorization", key);
        SHARED.send(request.header("x-kvloom-tenant", tenant).body(body.to_string().into()).unwrap()).await
    };
    let (own, body) = (["Bearer a", "1"], json!({"input": "Hi", "max_output_tokens": 1, "cache_salt": "s &"}));
    let id = json_of(send("POST", RESPONSES, own, body.clone()).await).await["id"].take();
    let (plain, follow_up) =
        (format!("{RESPONSES}/{}", id.as_str().unwrap()), merge(body, json!({"previous_response_id": id})));
    let salted = format!("{plain}?cache_salt=s+%26");
    assert_eq!(send("GET", &plain, own, json!({})).await.status(), 404);
    for (sender, status) in [(["Bearer b", "1"], 404), (["Bearer a", "2"], 404), (own, 200), (own, 404)] {
        for (method, path) in [("POST", RESPONSES), ("GET", &salted), ("DELETE", &salted)] {
            assert_eq!(send(method, path, sender, follow_up.clone()).await.status(), status, "{method} {sender:?}");
        }
    }
}
