use crate::support::*;

/// Sends two requests to an idle pair of workers, where only a match sends the second after the first.
async fn check(path: &str, cases: &[(&str, &str, bool)]) {
    for &(first, second, follows) in cases {
        let fleet = Fleet::new(2).await;
        let workers = [fleet.worker_for(path, first).await, fleet.worker_for(path, second).await];
        assert_eq!(workers[0] == workers[1], follows, "{first} then {second}");
    }
}

#[tokio::test]
async fn a_chat_is_keyed_by_what_it_says_and_not_by_its_spelling() {
    let hi = r#"{"model":"m","messages":[{"role":"user","content":"hé"}]}"#;
    check(
        CHAT,
        &[
            (hi, r#"{ "messages": [{"content": "h\u00e9", "role": "user"}], "seed": 1, "model": "m" }"#, true),
            (hi, r#"{"model":"m","messages":[{"role":"user","content":[{"type":"text","text":"hé"}]}]}"#, true),
            (
                hi,
                r#"{"model":"m","messages":[{"role":"user","content":"hé"},{"role":"assistant","content":null}]}"#,
                true,
            ),
            (hi, r#"{"model":"m","messages":[{"role":"user","content":"ho"}]}"#, false),
            (hi, r#"{"model":"m","messages":[{"role":"system","content":"hé"}]}"#, false),
            (hi, r#"{"model":"n","messages":[{"role":"user","content":"hé"}]}"#, false),
            (hi, r#"{"model":"m","messages":[{"role":"user","content":"hé"}],"cache_salt":"s"}"#, false),
        ],
    )
    .await;
}

#[tokio::test]
async fn sglangs_generate_is_keyed_by_its_prompt_adapter_and_salt() {
    let text = r#"{"text":"hi"}"#;
    check(
        "/generate",
        &[
            (text, r#"{"text":"hi","sampling_params":{"max_new_tokens":1}}"#, true),
            (r#"{"input_ids":[1,2]}"#, r#"{"input_ids": [1, 2]}"#, true),
            (text, r#"{"text":"ho"}"#, false),
            (text, r#"{"text":"hi","lora_path":"sql"}"#, false),
            (text, r#"{"text":"hi","extra_key":"tenant"}"#, false),
        ],
    )
    .await;
}

#[tokio::test]
async fn tools_and_images_are_part_of_the_key() {
    let tools = |tools| format!(r#"{{"messages":[{{"role":"user","content":"hi"}}],"tools":{tools}}}"#);
    let image = |url| format!(r#"{{"messages":[{{"role":"user","content":[{{"image_url":{{"url":"{url}"}}}}]}}]}}"#);
    check(
        CHAT,
        &[
            (&tools(r#"[{"a":1,"b":2}]"#), &tools(r#"[{"a":1,"b":2}]"#), true),
            (&tools(r#"[{"a":1,"b":2}]"#), &tools(r#"[{"b":2,"a":1}]"#), false),
            (&image("data:,a"), &image("data:,a"), true),
            (&image("data:,a"), &image("data:,b"), false),
        ],
    )
    .await;
}

#[tokio::test]
async fn a_billing_block_is_no_part_of_the_key() {
    let body =
        |system| format!(r#"{{"system":[{{"text":"{system}"}}],"messages":[{{"role":"user","content":"hi"}}]}}"#);
    let billing = [body("x-anthropic-billing-header: cch=1"), body("x-anthropic-billing-header: cch=2")];
    check("/v1/messages", &[(&billing[0], &billing[1], true), (&body("cch=1"), &body("cch=2"), false)]).await;
}

#[tokio::test]
async fn every_form_of_prompt_is_routed_by_prefix() {
    check(
        COMPLETIONS,
        &[
            (r#"{"prompt":"Once upon a time there"}"#, r#"{"prompt":"Once upon a time there was"}"#, true),
            (r#"{"prompt":"Once upon a time"}"#, r#"{"prompt":"Twice upon a time"}"#, false),
            (r#"{"prompt":[5,6,7]}"#, r#"{"prompt":[ 5, 6, 7 ]}"#, true),
            (r#"{"prompt":[5,6,7]}"#, r#"{"prompt":[5,6,8]}"#, false),
            (r#"{"prompt":[5,6,7,8,9]}"#, r#"{"prompt":[[5,6,7,8,9,10],[1]]}"#, true),
            (r#"{"prompt":["a","b"]}"#, r#"{"prompt":["a","b"]}"#, true),
            (r#"{"prompt":["a","b"]}"#, r#"{"prompt":["c","d"]}"#, false),
        ],
    )
    .await;
}

#[tokio::test]
async fn metrics_count_what_was_placed_and_matched() {
    let fleet = Fleet::new(2).await;
    for _ in 0..3 {
        fleet.worker_for(COMPLETIONS, r#"{"prompt":[1,2,3,4,5]}"#).await;
    }
    let names = ["requests_total", "prompt_tokens_total", "matched_tokens_total", "indexed_tokens", "worker_up"];
    assert_eq!(names.map(|name| fleet.metric(name, 0)), [3, 15, 10, 5, 1]);
    assert_eq!(names.map(|name| fleet.metric(name, 1)), [0, 0, 0, 0, 1]);
}

#[tokio::test]
async fn a_billing_line_is_dropped_from_a_system_text_in_every_api() {
    let shapes = [
        (CHAT, r#"{"messages":[{"role":"system","content":"TEXT"},{"role":"user","content":"hi"}]}"#),
        (CHAT, r#"{"messages":[{"role":"developer","content":[{"text":"TEXT"}]},{"role":"user","content":"hi"}]}"#),
        ("/v1/messages", r#"{"system":"TEXT","messages":[{"role":"user","content":"hi"}]}"#),
        ("/v1/responses", r#"{"instructions":"TEXT","input":"hi"}"#),
    ];
    let text = |number, rest| format!(r"x-anthropic-billing-header: cch={number}\n{rest}");
    for (path, shape) in shapes {
        let [first, second, other] =
            [text(1, "Be brief."), text(2, "Be brief."), text(1, "Go on.")].map(|text| shape.replace("TEXT", &text));
        check(path, &[(&first, &second, true), (&first, &other, false)]).await;
    }
    let [first, second] =
        [1, 2].map(|number| format!(r#"{{"messages":[{{"role":"user","content":"{}"}}]}}"#, text(number, "hi")));
    let fleet = Fleet::new(1).await;
    fleet.worker_for(CHAT, &first).await;
    assert_eq!(fleet.router.post(CHAT, second).await.headers()["x-kvloom-miss"], "new");
}

/// Each word is a message: the system's, and then the user's and the assistant's in turn.
fn conversation(words: &str) -> String {
    let roles = ["system"].into_iter().chain(["user", "assistant"].into_iter().cycle());
    let message = |(word, role): (&str, &str)| serde_json::json!({"role": role, "content": word.repeat(40)});
    serde_json::json!({"messages": words.split(' ').zip(roles).map(message).collect::<Vec<_>>()}).to_string()
}

#[tokio::test]
async fn a_prompt_that_leaves_its_own_conversation_is_rewritten() {
    let cases = [
        ("S, u1, a1, u2, a2, u3,", "new"),
        ("S, u1, XX, u2, a2, u3,", "rewritten"),
        ("S, u1, a1, XX,", "rewritten"),
        ("S, v1,", "new"),
        ("S, v1, b1, v2,", "new"),
        ("T, u1, a1, u2,", "new"),
        ("S, u1, a1, u2,", "none"),
    ];
    for (prompt, reason) in cases {
        let fleet = Fleet::new(1).await;
        for turn in ["S, u1,", "S, u1, a1, u2,"] {
            fleet.worker_for(CHAT, &conversation(turn)).await;
        }
        assert_eq!(fleet.router.post(CHAT, conversation(prompt)).await.headers()["x-kvloom-miss"], reason, "{prompt}");
    }
}
