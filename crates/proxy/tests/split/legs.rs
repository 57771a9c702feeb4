//! What each worker is sent, for every API and every connector.

use kvloom_api::ApiType::{self, Chat, Completions, Generate, Messages, Responses};
use kvloom_disagg::{Config, Connector};
use serde_json::{Value, json};

use crate::moriio::write_mode;
use crate::rig::*;
use crate::worker::Leg;

/// A client's limits, and what must stand in their place on the prefill leg.
fn limits(api: ApiType) -> (Value, Value) {
    match api {
        Chat => (
            json!({"max_completion_tokens": 200, "min_tokens": 5}),
            json!({"max_tokens": 1, "max_completion_tokens": 1}),
        ),
        Completions | Messages => (json!({"max_tokens": 200, "min_tokens": 5}), json!({"max_tokens": 1})),
        Responses => {
            (json!({"max_output_tokens": 200, "min_tokens": 5}), json!({"max_output_tokens": 1, "store": false}))
        }
        Generate => (
            json!({"sampling_params": {"max_tokens": 200, "min_tokens": 5}}),
            json!({"sampling_params": {"max_tokens": 1}}),
        ),
    }
}

/// The body, less the fields of its connector's handshake, which must all be there.
fn without_handshake(leg: &Leg, api: ApiType, connector: Connector) -> Value {
    let mut body = leg.json();
    let fields: &[&str] = match connector {
        Connector::NixlV2 | Connector::Mooncake | Connector::Offloading => &["kv_transfer_params"],
        Connector::SharedStorage => &["cache_hit_threshold"],
        Connector::Sglang => &["bootstrap_host", "bootstrap_port", "bootstrap_room"],
    };
    let object = body.as_object_mut().unwrap();
    fields.iter().for_each(|&field| drop(object.remove(field).expect(field)));
    if api == Generate && fields == ["kv_transfer_params"] {
        let sampling = object["sampling_params"].as_object_mut().unwrap();
        assert_eq!(sampling.remove("extra_args").unwrap(), json!({"kv_transfer_params": leg.params()}));
        if sampling.is_empty() {
            object.remove("sampling_params");
        }
    }
    body
}

async fn check_limits(connector: Connector, mut rig: Rig) {
    for api in ApiType::ALL {
        let (asked, cap) = limits(api);
        let streamed = merged(asked, json!({"stream": true, "stream_options": {"include_usage": true}}));
        for sent in [body(api, streamed), body(api, json!({}))] {
            let (reply, case) = (rig.send(api, &sent), format!("{:?}, {connector}, {sent}", rig.face));
            let capped = merged(body(api, cap.clone()), json!({"stream": false}));
            let prefill = rig.prefill.next().await;
            let expected = if connector == Connector::Sglang { &sent } else { &capped };
            assert_eq!(&without_handshake(&prefill, api, connector), expected, "{case}");
            assert_eq!(prefill.head.uri, api.path());
            prefill.answer(offer());

            let decode = rig.decode.next().await;
            assert_eq!(without_handshake(&decode, api, connector), sent, "{case}");
            assert_eq!(decode.head.uri, api.path());
            decode.answer(json!({"from": "decode"}));
            assert_eq!(reply.json().await, json!({"from": "decode"}));
        }
    }
}

#[tokio::test]
async fn prefill_is_capped_on_its_apis_own_fields_and_decode_gets_the_clients() {
    for (connector, rig) in Rig::all().await {
        check_limits(connector, rig).await;
    }
}

#[tokio::test]
async fn the_same_holds_in_write_mode_in_turn_and_at_once() {
    for wait in [None, Some(600_000)] {
        check_limits(Connector::NixlV2, Rig::new(Face::Sidecar, write_mode(wait)).await).await;
    }
}

#[tokio::test]
async fn sampling_params_that_are_no_object_are_replaced_by_the_cap() {
    let mut rig = Rig::new(Face::Sidecar, using(Connector::SharedStorage)).await;
    for params in [json!(null), json!([1]), json!("x")] {
        let _reply = rig.send(Generate, body(Generate, json!({"sampling_params": params})));
        let prefill = rig.prefill.next().await;
        assert_eq!(prefill.json()["sampling_params"], json!({"max_tokens": 1}));
        prefill.answer(json!({}));
        assert_eq!(rig.decode.next().await.json()["sampling_params"], params);
    }
}

#[tokio::test]
async fn other_fields_headers_and_the_query_reach_both_workers_as_written() {
    let kept = r#""return_token_ids":true, "n" : 4,"seed":18446744073709551617,"top_p":1.50e-1,
        "tools":[{"properties":{"zone":{"title":"\u00e9\/"},"amount":{}}}]"#;
    let headers = [("authorization", "Bearer key"), ("traceparent", "00-ab-cd-01"), ("x-request-id", "mine")];
    for (_, mut rig) in Rig::all().await {
        for api in ApiType::ALL {
            let target = format!("{}?b=%20&a", api.path());
            let reply = rig.send_with(
                &target,
                &headers,
                body(api, json!({})).to_string().replacen('{', &format!("{{{kept},"), 1),
            );
            for worker in [&mut rig.prefill, &mut rig.decode] {
                let leg = worker.next().await;
                assert!(str::from_utf8(&leg.body).unwrap().contains(kept), "{:?}", leg.body);
                assert_eq!(leg.head.uri, *target);
                headers.iter().for_each(|&(name, value)| assert_eq!(leg.header(name)[0], value));
                assert!(leg.header(PREFILLER).is_empty());
                leg.answer(offer());
            }
            reply.json().await;
        }
    }
}

#[tokio::test]
async fn one_prompt_in_a_list_is_split_and_several_go_to_decode_whole() {
    for face in FACES {
        let mut rig = Rig::new(face, Config::default()).await;
        for prompt in [json!([5, 6, 7]), json!(["a"]), json!([[5, 6]])] {
            let reply = rig.send(Completions, json!({"prompt": prompt}));
            let decode = rig.prefilled(offer()).await;
            assert_eq!(decode.json(), merged(json!({"prompt": prompt}), offer()));
            decode.answer(json!({}));
            reply.json().await;
        }
        let stored = (Responses, json!({"input": "Hi", "previous_response_id": "resp_1"}));
        for (api, sent) in [(Completions, json!({"prompt": ["a", "b"]})), stored] {
            let reply = rig.send(api, &sent);
            let decode = rig.decode.next().await;
            assert_eq!(decode.json(), sent);
            decode.answer(json!({}));
            assert!(!reply.head().await.headers().contains_key("x-kvloom-prefill"));
            assert!(rig.prefill.is_uncalled());
        }
    }
}

#[tokio::test]
async fn a_large_body_is_forwarded_whole_and_one_above_the_limit_is_413() {
    let image = |bytes: usize| format!(r#"{{"messages":[],"image":"{}"}}"#, "A".repeat(bytes));
    for face in FACES {
        let mut rig = Rig::new(face, Config::default()).await;
        let reply = rig.send(Chat, image(17 << 19));
        for worker in [&mut rig.prefill, &mut rig.decode] {
            let leg = worker.next().await;
            assert_eq!(leg.json()["image"].as_str().unwrap().len(), 17 << 19);
            leg.answer(offer());
        }
        reply.json().await;
        assert_eq!(rig.send(Chat, image(16 << 20)).text().await.0, 413);
    }
}

#[tokio::test]
async fn a_body_that_is_no_object_is_400() {
    for (_, rig) in Rig::all().await {
        for api in ApiType::ALL {
            for sent in ["null", "[]", "7", "\"text\"", "", "{", "{\"a\":1} x", "{\"a\":}"] {
                match rig.face {
                    Face::Sidecar => assert_eq!(rig.send(api, sent).error().await, (400, "BadRequestError".into())),
                    Face::Router => assert_eq!(rig.send(api, sent).text().await.0, 400),
                }
            }
        }
        assert!(rig.prefill.is_uncalled() && rig.decode.is_uncalled());
    }
}
