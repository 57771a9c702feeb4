//! Scripted workers that die mid-stream. The `commands` tests kill a real engine.

use serde_json::{Value, json};

use crate::support::*;

const DONE: &str = "data: [DONE]\n\n";

fn event(data: Value) -> String {
    format!("data: {data}\n\n")
}

fn delta(id: &str, delta: Value) -> String {
    event(json!({"id": id, "choices": [{"index": 0, "delta": delta, "finish_reason": null}]}))
}

fn words(id: &str, words: &[&str]) -> String {
    words.iter().map(|word| delta(id, json!({"content": word}))).collect()
}

fn chat(settings: Value) -> Value {
    let mut body = json!({"messages": [{"role": "user", "content": "hi"}], "stream": true, "max_tokens": 10});
    body.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    body
}

struct Outcome {
    stream: String,
    /// What the second worker was asked.
    asked: Vec<Value>,
}

async fn run_on(server: &str, path: &str, request: &Value, first: &[&str], second: &[&str]) -> Outcome {
    let fleet = Fleet::with(Transport::Network, 2, quick_checks()).await;
    fleet.workers[0].scripts.lock().unwrap().push_back(first.iter().map(|&chunk| chunk.into()).collect());
    fleet.workers[1].scripts.lock().unwrap().extend(second.iter().map(|&whole| vec![whole.into()]));
    *fleet.workers[1].models.lock().unwrap() = json!({"data": [{"id": "m", "owned_by": server}]}).to_string();
    fleet.refresh().await;
    let stream = String::from_utf8(body_of(fleet.router.post(path, request.to_string()).await).await.into()).unwrap();
    eventually("no load is left", || [0, 1].map(|worker| fleet.metric("requests_in_flight", worker)) == [0, 0]).await;
    let received = fleet.workers[1].received.lock().unwrap();
    Outcome { stream, asked: received.iter().map(|request| serde_json::from_slice(request.body()).unwrap()).collect() }
}

async fn run(path: &str, request: &Value, first: &[&str], second: &[&str]) -> Outcome {
    run_on("vllm", path, request, first, second).await
}

#[track_caller]
fn check_fails_after(stream: &str, sent: &str) {
    let rest = stream.strip_prefix(sent).expect(stream).strip_suffix(DONE).expect(stream);
    let error: Value = serde_json::from_str(rest.strip_prefix("data: ").unwrap()).unwrap();
    assert_eq!(error["error"]["code"], 502);
}

#[tokio::test]
async fn sglangs_generate_is_replayed_only_if_it_comes_out_the_same() {
    let token = |id: u32| event(json!({"text": id.to_string(), "output_ids": [id], "meta_info": {}}));
    let request = |temperature| json!({"text": "a", "stream": true, "sampling_params": {"temperature": temperature}});
    let (first, whole, other) = (token(1), token(1) + &token(2) + DONE, token(3) + &token(2) + DONE);
    assert_eq!(run("/generate", &request(0), &[&first, DEATH], &[&whole]).await.stream, whole);
    for temperature in [0, 1] {
        check_fails_after(&run("/generate", &request(temperature), &[&first, DEATH], &[&other]).await.stream, &first);
    }
}

#[tokio::test]
async fn a_replayed_response_keeps_the_ids_of_its_items() {
    let events = |id: &str| {
        let item = json!({"id": id, "call_id": format!("call-{id}")});
        let delta = |text| json!({"type": "response.function_call_arguments.delta", "item_id": id, "delta": text});
        [
            json!({"type": "response.output_item.added", "item": item}),
            delta("{"),
            delta("}"),
            json!({"type": "response.output_item.done", "item": item}),
            json!({"type": "response.completed", "response": {"output": [item]}}),
        ]
        .map(event)
    };
    let (request, first) = (json!({"input": "a", "stream": true, "temperature": 0}), events("one"));
    let outcome = run("/v1/responses", &request, &[&first[0], &first[1], DEATH], &[&events("two").concat()]).await;
    assert_eq!(outcome.stream, first.concat());
}

#[tokio::test]
async fn a_greedy_reply_is_the_same_wherever_its_worker_dies() {
    let request = chat(json!({"temperature": 0, "response_format": {"type": "json_object"}}));
    let whole = |id| delta(id, json!({"role": "assistant"})) + &words(id, &["{\"a\"", ":", "1}"]) + DONE;
    let first = whole("one");
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..20 {
        let death = rng.usize(2..first.len());
        let (head, tail) = first[..death].split_at(rng.usize(1..death));
        let outcome = run(CHAT, &request, &[head, tail, DEATH], &[&whole("two")]).await;
        let expected = whole(if first[..death].contains("\n\n") { "one" } else { "two" });
        assert_eq!((outcome.stream, outcome.asked), (expected, vec![request.clone()]), "at byte {death}");
    }
}

#[tokio::test]
async fn a_sampled_chat_continues_from_its_text() {
    let role = |id| delta(id, json!({"role": "assistant"}));
    let usage =
        |id, prompt, output| event(json!({"id": id, "usage": {"prompt_tokens": prompt, "completion_tokens": output}}));
    let sent = role("one") + &words("one", &["A", " b"]);
    let second = role("two") + &words("two", &[" c"]) + &usage("two", 7, 1) + DONE;
    let engine_error = event(json!({"error": {"message": "engine died", "code": 500}})) + DONE;
    for first in [[&*sent, DEATH], [&sent, "data: {\"id"], [&(sent.clone() + &engine_error), DEATH]] {
        let outcome = run(CHAT, &chat(json!({"min_tokens": 5})), &first, &[&second]).await;
        let events: Vec<Value> =
            outcome.stream.lines().filter_map(|line| serde_json::from_str(line.get(6..)?).ok()).collect();
        let deltas: Vec<_> = events.iter().map(|event| &event["choices"][0]["delta"]).collect();
        assert_eq!(
            json!(deltas),
            json!([{"role": "assistant"}, {"content": "A"}, {"content": " b"}, {}, {"content": " c"}, null])
        );
        assert!(events.iter().all(|event| event["id"] == "one") && outcome.stream.ends_with(DONE));
        assert_eq!([&events[5]["usage"]["prompt_tokens"], &events[5]["usage"]["completion_tokens"]], [5, 3]);
        let messages = json!([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "A b"}]);
        let expected = json!({"messages": messages, "max_tokens": 8, "min_tokens": 3, "continue_final_message": true, "add_generation_prompt": false});
        assert_eq!(outcome.asked, [chat(expected)]);
    }
}

#[tokio::test]
async fn completions_and_tokens_continue_from_a_longer_prompt() {
    let chunk = event(json!({"choices": [{"text": " b", "token_ids": [8, 9]}]}));
    for (path, request, expected) in [
        (COMPLETIONS, json!({"prompt": "a"}), json!({"prompt": "a b", "max_tokens": 14})),
        (COMPLETIONS, json!({"prompt": [7], "max_tokens": 3}), json!({"prompt": [7, 8, 9], "max_tokens": 1})),
        (
            "/inference/v1/generate",
            json!({"token_ids": [7], "sampling_params": {"max_tokens": 5, "temperature": 0}}),
            json!({"token_ids": [7, 8, 9], "sampling_params": {"max_tokens": 3, "temperature": 0}}),
        ),
    ] {
        let outcome = run(path, &request, &[&chunk, DEATH], &[DONE]).await;
        assert_eq!((outcome.stream, outcome.asked), (chunk.clone() + DONE, vec![expected]));
    }
}

#[tokio::test]
async fn a_replay_that_differs_is_not_spliced_in() {
    let (sent, other) = (words("one", &["A", " b"]), words("two", &["A", " x", " y"]) + DONE);
    let outcome =
        run(CHAT, &chat(json!({"seed": 1})), &[&sent, DEATH], &[&other, &(words("two", &[" c"]) + DONE)]).await;
    assert_eq!(outcome.stream, words("one", &["A", " b", " c"]) + DONE);

    let structured = chat(json!({"seed": 1, "response_format": {"type": "json_schema"}}));
    check_fails_after(&run(CHAT, &structured, &[&sent, DEATH], &[&other, &other]).await.stream, &sent);
}

#[tokio::test]
async fn what_cannot_be_continued_ends_with_an_error_event() {
    let (text, call) = (words("one", &["{"]), delta("one", json!({"tool_calls": [{"index": 0}]})));
    for (server, settings, sent) in [
        ("vllm", json!({"response_format": {"type": "json_schema"}}), &text),
        ("vllm", json!({"structured_outputs": {"regex": "a+"}}), &text),
        ("vllm", json!({"n": 2}), &text),
        ("vllm", json!({}), &call),
        ("unknown", json!({}), &text),
    ] {
        let outcome = run_on(server, CHAT, &chat(settings), &[sent, DEATH], &[DONE]).await;
        check_fails_after(&outcome.stream, sent);
        assert!(outcome.asked.is_empty());
    }
    for path in ["/v1/messages", "/v1/responses"] {
        let sent = event(json!({"type": "some.delta", "delta": "a"}));
        let Outcome { stream, .. } = run(path, &chat(json!({})), &[&sent, DEATH], &[]).await;
        let error: Value =
            serde_json::from_str(stream.strip_prefix(&(sent + "event: error\ndata: ")).unwrap()).unwrap();
        assert!(error["type"] == "error" && error["error"]["message"].as_str().unwrap().contains("mid-stream"));
    }
}

#[tokio::test]
async fn a_stream_that_ends_well_arrives_as_it_was_however_it_is_cut() {
    let finish = event(json!({"choices": [{"finish_reason": "stop"}]}));
    let refusal = event(json!({"error": {"code": 400}}));
    let mut rng = fastrand::Rng::with_seed(0);
    for stream in [
        format!(": ping\n\n{}data: not json\n\n{DONE}", words("one", &["a", "b"])).replace('\n', "\r\n"),
        words("one", &["a"]) + &finish,
        words("one", &["a"]) + &refusal,
        words("one", &["a"]) + "data: [DONE]",
    ] {
        let mut cuts: Vec<_> = (0..8).map(|_| rng.usize(..stream.len())).chain([0, stream.len()]).collect();
        cuts.sort_unstable();
        let chunks: Vec<_> = cuts.windows(2).map(|cut| &stream[cut[0]..cut[1]]).collect();
        let outcome = run(CHAT, &chat(json!({})), &chunks, &[]).await;
        assert_eq!((outcome.stream, outcome.asked.len()), (stream, 0));
    }
}

#[tokio::test]
async fn an_event_may_be_long_but_not_endless() {
    // In pieces so small that copying what came before at each would take minutes.
    let event = |mebibytes: usize| {
        let filler = std::iter::repeat_n("a".repeat(16 << 10), mebibytes << 6);
        ["data: ".to_owned()].into_iter().chain(filler).chain(["\n\n".to_owned()]).collect()
    };
    let fleet = Fleet::new(1).await;
    fleet.workers[0].scripts.lock().unwrap().extend([event(64), event(129)]);
    assert_eq!(body_of(fleet.router.post(COMPLETIONS, "{}").await).await.len(), (64 << 20) + 8);
    let reply = body_of(fleet.router.post(COMPLETIONS, "{}").await).await;
    assert!(reply.len() < 1000 && str::from_utf8(&reply).unwrap().contains("longer than 134217728 bytes"));
}

#[tokio::test]
async fn workers_may_differ_in_their_pings() {
    let typed = |kinds: &[&str]| kinds.iter().map(|kind| event(json!({"type": kind}))).collect::<String>();
    for (path, ping, [start, end]) in [
        ("/v1/messages", "ping", ["message_start", "message_stop"]),
        ("/v1/responses", "response.in_progress", ["response.created", "response.completed"]),
        ("/v1/responses", "keepalive", ["response.created", "response.completed"]),
    ] {
        let (sent, second) = (typed(&[start, ping, ping, "a"]), typed(&[start, ping, "a", end]));
        let outcome = run(path, &chat(json!({"temperature": 0})), &[&sent, DEATH], &[&second]).await;
        assert_eq!(outcome.stream, sent + &typed(&[end]));
    }
}
