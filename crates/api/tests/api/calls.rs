//! Calls in replies: in pieces, cut off, and in the client's spelling.

use kvloom_api::ApiType::{self, Chat, Messages, Responses};
use kvloom_api::{CallDelta, Finish, Output, has_output};
use serde_json::{Value, json};

use crate::conversations::conversation;
use crate::tools::each;
use crate::{header, parse, whole_and_streamed};

fn tools() -> Value {
    json!({"tools": [
        {"name": "f"},
        {"type": "custom", "name": "c"},
        {"type": "namespace", "name": "n", "tools": [{"name": "g"}]},
        {"type": "shell"},
        {"type": "tool_search", "execution": "client"},
    ]})
}

/// One call, with a stretch for each piece of its arguments.
fn stretches(name: &str, pieces: &[&str], finish: Finish) -> Vec<Output> {
    let mut name = Some(name.to_owned());
    let call = |piece: &&str| CallDelta { index: 0, name: name.take(), arguments: (*piece).into() };
    let calls = pieces.iter().map(call).map(|call| Output { calls: vec![call], ..Output::default() });
    calls.chain([Output { finish: Some(finish), ..Output::default() }]).collect()
}

fn both(api: ApiType, stretches: impl Fn() -> Vec<Output>) -> (Value, Vec<Value>) {
    whole_and_streamed(api, &tools(), stretches)
}

fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

#[test]
fn each_piece_of_a_calls_arguments_is_an_event() {
    let pieces = ["{\"x\"", ": 1", "}"];
    let call = || stretches("f", &pieces, Finish::ToolCalls);
    let (whole, events) = both(Chat, call);
    assert_eq!(whole["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"], pieces.concat());
    assert_eq!(each(&events, "/choices/0/delta/tool_calls/0/function/arguments"), json!(pieces));
    assert_eq!(
        events[1]["choices"][0]["delta"],
        json!({"tool_calls": [{"index": 0, "function": {"arguments": ": 1"}}]})
    );
    let (whole, events) = both(Responses, call);
    assert_eq!(
        (each(&events, "/delta"), &whole["output"]),
        (json!(pieces), &events.last().unwrap()["response"]["output"])
    );
    assert_eq!(each(&events, "/item/arguments"), json!(["", pieces.concat()]));
    let (whole, events) = both(Messages, call);
    assert_eq!(
        (each(&events, "/delta/partial_json"), &whole["content"][0]["input"]),
        (json!(pieces), &json!({"x": 1}))
    );
}

#[test]
fn a_call_that_is_cut_off_says_so() {
    let call = || stretches("f", &["{\"x\": \"a"], Finish::Length);
    let choice = &both(Chat, call).0["choices"][0];
    assert_eq!(json!([choice["finish_reason"], choice["message"]["content"]]), json!(["length", null]));
    let (whole, events) = both(Responses, call);
    assert_eq!([&whole["status"], &whole["output"][0]["status"]], ["incomplete"; 2]);
    assert_eq!(each(&events, "/item/status"), json!(["in_progress", "incomplete"]));
    let (whole, events) = both(Messages, call);
    assert_eq!(json!([whole["stop_reason"], whole["content"][0]["input"]]), json!(["max_tokens", {}]));
    assert_eq!(each(&events, "/delta/stop_reason"), json!(["max_tokens"]));
}

#[test]
fn text_after_a_call_is_a_block_or_an_item_of_its_own() {
    let text = |text: &str| Output { text: text.into(), ..Output::default() };
    let reply = || {
        let mut reply = stretches("f", &["{}"], Finish::ToolCalls);
        reply.insert(1, text("After."));
        reply.insert(0, text("Before."));
        reply
    };
    assert_eq!(each(&both(Messages, reply).1, "/content_block/type"), json!(["text", "tool_use", "text"]));
    let output = both(Responses, reply).1.pop().unwrap()["response"]["output"].take();
    assert_eq!(each(output.as_array().unwrap(), "/id"), json!(["msg_7_0", "fc_7_1", "msg_7_2"]));
}

#[test]
fn a_custom_tools_text_is_the_same_however_it_is_cut() {
    let mut rng = fastrand::Rng::with_seed(0);
    let irregular = [(r#"{"patch": "a"}"#, "a"), (r#"{"x": 1, "input": "a"}"#, "a"), (r#"{"x": 1}"#, r#"{"x": 1}"#)];
    let broken = [(r#"{"input": "cut of"#, "cut of"), (r#"{"input": "\é\ud800 and more"}"#, r"\é\ud800 and more")];
    let regular = (0..200).map(|_| {
        let letters = ["a", "é", r"\n", r"\\", r#"\""#, r"\u00e9", r"\ud83e\uddf5", "}"];
        let string = format!("\"{}\"", (0..6).map(|_| rng.choice(letters).unwrap()).collect::<String>());
        (format!(" {{\"input\" : {string}}}"), serde_json::from_str(&string).unwrap())
    });
    let samples: Vec<(String, String)> =
        regular.chain(irregular.into_iter().chain(broken).map(|(json, text)| (json.into(), text.into()))).collect();
    for (arguments, text) in samples {
        let (mut pieces, mut rest) = (Vec::new(), arguments.as_str());
        while !rest.is_empty() {
            let (piece, after) = rest.split_at(rest.ceil_char_boundary(rng.usize(1..5)));
            pieces.push(piece);
            rest = after;
        }
        let call = || stretches("c", &pieces, Finish::ToolCalls);
        let (whole, events) = both(Responses, call);
        assert_eq!([&whole["output"][0]["input"], &json!(joined(&events, "/delta"))], [&text; 2], "{arguments}");
        let (whole, events) = both(Chat, call);
        assert_eq!(whole["choices"][0]["message"]["tool_calls"][0]["custom"], json!({"name": "c", "input": text}));
        assert_eq!(joined(&events, "/choices/0/delta/tool_calls/0/custom/input"), text);
    }
    let events = both(Responses, || stretches("c", &["{\"input\": \"a", "b", "\"}"], Finish::ToolCalls)).1;
    assert_eq!(each(&events, "/delta"), json!(["a", "b"]));
}

#[test]
fn a_call_has_the_clients_spelling_and_comes_back_as_the_model_wrote_it() {
    for (name, arguments, spelled) in [
        ("n__g", json!({"x": 1}), json!({"type": "function_call", "name": "g", "namespace": "n"})),
        ("c", json!({"input": "a\n"}), json!({"type": "custom_tool_call", "name": "c", "input": "a\n"})),
        ("shell", json!({"commands": ["ls"]}), json!({"type": "shell_call", "action": {"commands": ["ls"]}})),
        ("tool_search", json!({"query": "q"}), json!({"type": "tool_search_call", "execution": "client"})),
    ] {
        let output =
            both(Responses, || stretches(name, &[&arguments.to_string()], Finish::ToolCalls)).0["output"].take();
        spelled.as_object().unwrap().iter().for_each(|(member, value)| assert_eq!(&output[0][member], value));
        let next = conversation(Responses, json!({"input": output}));
        assert_eq!(next.messages[0]["tool_calls"][0]["function"], json!({"name": name, "arguments": arguments}));
    }
}

#[test]
fn pings_are_events_that_a_client_expects_and_show_no_output() {
    let names = |api| {
        let mut reply = parse(api, json!({})).1;
        let mut pings = [reply.ping(&header()), reply.ping(&header())].concat();
        reply.chunks(&header(), Output { text: "a".into(), ..Output::default() });
        pings.extend(reply.ping(&header()));
        assert!(!pings.iter().any(|ping| has_output(ping.data.as_bytes())));
        pings.iter().filter_map(|ping| ping.name).collect::<Vec<_>>()
    };
    assert_eq!(names(Messages), ["ping"; 3]);
    assert_eq!(names(Responses), ["response.created", "response.in_progress", "response.in_progress", "keepalive"]);
}
