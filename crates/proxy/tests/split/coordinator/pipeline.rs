use kvloom_api::ApiType::{self, Chat, Completions, Generate, Messages, Responses};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use super::Rig;
use crate::encode::{holding, image};
use crate::rig::{Reply, blocks, body, chat, merged, offer, post};
use crate::worker::soon;

const ETP: &str = "ec_transfer_params";
const KTP: &str = "kv_transfer_params";
const IDS: [u32; 8] = [1, 7, 7, 2, 8, 8, 8, 3];

fn nixl() -> Value {
    json!({"kv_connector": "kv-nixl", "ec_connector": "ec-nixl"})
}

fn outline(hashes: &[&str], places: &[(u64, u64)]) -> Value {
    let places: Vec<_> = places.iter().map(|(offset, length)| json!({"offset": offset, "length": length})).collect();
    json!({"mm_hashes": {"image": hashes}, "mm_placeholders": {"image": places}})
}

fn with_data(outline: Value, data: Value) -> Value {
    merged(outline, json!({"kwargs_data": {"image": data}}))
}

fn both() -> Value {
    outline(&["a", "b"], &[(1, 2), (4, 3)])
}

fn pictures(api: ApiType) -> [Value; 2] {
    ["data:image/png;base64,AA", "data:image/png;base64,BB"].map(|url| image(api, url))
}

/// Sends two images, and answers the render step.
async fn rendered(rig: &mut Rig, api: ApiType, features: Value) -> Reply {
    let fields = json!({"model": "m", "cache_salt": "s", "min_tokens": 5});
    let reply = rig.send(api, merged(holding(api, &pictures(api)), fields));
    let render = rig.render.next().await;
    assert_eq!(render.head.uri.path(), api.render_path().unwrap());
    render.answer(json!({"token_ids": IDS, "features": features, "sampling_params": {"n": 3}}));
    reply
}

#[tokio::test]
async fn a_conversation_keeps_its_api_through_every_step() {
    let mut rig = Rig::new(nixl(), json!(["render", ["encode", {"max_parallel": 1}], "prefill", "decode"])).await;
    for api in [Chat, Responses, Messages] {
        let reply = rendered(&mut rig, api, both()).await;
        let limit = if api == Responses { "max_output_tokens" } else { "max_tokens" };
        for (picture, (hash, ids)) in pictures(api).into_iter().zip([("a", vec![1, 7, 7]), ("b", vec![1, 8, 8, 8])]) {
            let leg = rig.leg("encode", api).await;
            let tokens = json!({"token_ids": ids, "features": outline(&[hash], &[(1, ids.len() as u64 - 1)])});
            let expected =
                merged(holding(api, &[picture]), json!({"model": "m", "cache_salt": "s", "tokens": tokens, limit: 1}));
            assert_eq!((merged(leg.json(), expected), leg.header("x-request-id")), (leg.json(), vec!["id-1".into()]));
            assert!(rig.gateway.is_uncalled());
            leg.answer(json!({ETP: {hash: {"at": hash}, "none": null}}));
        }
        let (prefill, tokens) = (rig.leg("prefill", api).await, json!({"token_ids": IDS, "features": both()}));
        let body = prefill.json();
        assert_eq!(
            [&body["tokens"], &body[limit], &body[ETP]],
            [&tokens, &json!(1), &json!({"a": {"at": "a"}, "b": {"at": "b"}})]
        );
        assert!(body[KTP]["do_remote_decode"] == true && body.get("min_tokens").is_none());
        prefill.answer(offer());

        let decode = rig.leg("decode", api).await;
        let named = |(part, hash)| if api == Chat { merged(part, json!({"uuid": hash})) } else { part };
        let parts: Vec<_> = pictures(api).into_iter().zip(["a", "b"]).map(named).collect();
        let fields = json!({"model": "m", "cache_salt": "s", "min_tokens": 5, "tokens": tokens, KTP: blocks()});
        assert_eq!(decode.json(), merged(holding(api, &parts), fields));
        decode.answer(json!({"the": "answer"}));
        assert_eq!(reply.json().await, json!({"the": "answer"}));
    }
}

#[tokio::test]
async fn in_the_generate_format_only_decode_speaks_the_clients_api() {
    let pipeline = merged(nixl(), json!({"use_openai_format": false}));
    let mut rig = Rig::new(pipeline, json!(["render", "encode", "prefill", "decode"])).await;
    let twins = outline(&["a", "a"], &[(1, 2), (4, 2)]);
    let reply = rendered(&mut rig, Chat, with_data(twins.clone(), json!(["A", ""]))).await;
    let common = json!({"model": "m", "cache_salt": "s", "stream": false});

    let leg = rig.leg("encode", Generate).await;
    let alone = with_data(outline(&["a"], &[(1, 2)]), json!(["A"]));
    let own = json!({"token_ids": [1, 7, 7], "features": alone, "sampling_params": {"max_tokens": 1}});
    assert_eq!(leg.json(), merged(own, common.clone()));
    leg.answer(json!({ETP: {"a": 1}}));

    let leg = rig.leg("prefill", Generate).await;
    let params = json!({KTP: leg.params(), ETP: {"a": 1}});
    let sampling = json!({"max_tokens": 1, "extra_args": params});
    let own = json!({"request_id": "id-1", "token_ids": IDS, "features": with_data(twins, json!(["A", null])), "sampling_params": sampling});
    assert_eq!(leg.json(), merged(merged(own, common), params));
    leg.answer(merged(offer(), json!({"usage": {"prompt_tokens": 8, "prompt_tokens_details": {"cached_tokens": 2}}})));

    let leg = rig.leg("decode", Chat).await;
    assert_eq!((leg.params(), leg.json().get("sampling_params")), (blocks(), None));
    leg.answer(json!({"usage": {"prompt_tokens": 8, "prompt_tokens_details": {"cached_tokens": 7}}}));
    assert_eq!(reply.json().await["usage"]["prompt_tokens_details"]["cached_tokens"], 2);
}

#[tokio::test]
async fn each_kv_connector_tells_each_leg_its_role() {
    let role = |prefill: bool| json!({"do_remote_decode": prefill, "do_remote_prefill": !prefill});
    let hosted = json!({"bootstrap_host": "p"});
    let cases = [
        ("kv-shared-storage", json!({}), role(false)),
        (
            "kv-nixl",
            json!({KTP: {"remote_block_ids": [[1]], "do_remote_decode": true}}),
            merged(role(false), json!({"remote_block_ids": [[1]]})),
        ),
        ("kv-nixl", json!({KTP: "no object"}), Value::Null),
        ("kv-sglang", json!({KTP: hosted}), merged(role(false), hosted)),
    ];
    for (connector, answer, told) in cases {
        let mut rig = Rig::new(json!({"kv_connector": connector}), json!(["encode", "prefill", "decode"])).await;
        let _reply = rig.send(Generate, body(Generate, json!({KTP: {"remote_host": "the client's"}, ETP: {"h": 1}})));
        let prefill = rig.leg("prefill", Generate).await;
        let first = prefill.json();
        assert_eq!((merged(prefill.params(), role(true)), first.get(ETP)), (prefill.params(), None));
        prefill.answer(answer);
        let second = rig.leg("decode", Generate).await.json();
        assert_eq!([&second[KTP], &second["sampling_params"]["extra_args"][KTP]], [&told; 2], "{connector}");
        assert_eq!(
            (&second["bootstrap_room"], first["bootstrap_room"].is_u64()),
            (&first["bootstrap_room"], connector == "kv-sglang")
        );
    }
}

#[tokio::test]
async fn with_a_bootstrap_host_sglangs_legs_go_at_once_as_the_sidecars_do() {
    let pipeline = json!({"kv_connector": "kv-sglang", "sglang_bootstrap_host": "p"});
    let mut rig = Rig::new(pipeline, json!(["prefill", "decode"])).await;
    let _reply = rig.send(Chat, chat(json!({"max_tokens": 9})));
    let (one, other) = (rig.gateway.next().await, rig.gateway.next().await);
    let room = json!({"bootstrap_host": "p", "bootstrap_port": 8998, "bootstrap_room": one.json()["bootstrap_room"], "max_tokens": 9});
    assert_eq!([one.json(), other.json()], [chat(room.clone()), chat(room)]);
    assert_ne!(one.header("epp-profile"), other.header("epp-profile"));
}

#[tokio::test]
async fn a_text_prompt_becomes_tokens_and_a_batch_goes_to_decode_whole() {
    let mut rig = Rig::new(nixl(), json!([["render", {"max_total_tokens": 3}], "prefill", "decode"])).await;
    for prompt in [json!("Hi"), json!([4, 5, 6])] {
        let _reply = rig.send(Completions, json!({"prompt": prompt, "cache_salt": "s"}));
        if prompt.is_string() {
            rig.render.next().await.answer(json!([{"token_ids": [4, 5, 6]}]));
        }
        let prefill = rig.leg("prefill", Completions).await;
        let own = json!({"prompt": [4, 5, 6], "cache_salt": "s"});
        assert_eq!(
            prefill.json(),
            merged(own.clone(), json!({"request_id": "id-1", "max_tokens": 1, "stream": false, KTP: prefill.params()}))
        );
        prefill.answer(offer());
        assert_eq!(rig.leg("decode", Completions).await.json(), merged(own, offer()));
    }
    let _reply = rig.send(Completions, json!({"prompt": ["a", "b"]}));
    rig.render.next().await.answer(json!([{"token_ids": [4]}, {"token_ids": [5]}]));
    assert_eq!(rig.leg("decode", Completions).await.json(), json!({"prompt": ["a", "b"]}));
    assert!(rig.refusal(Completions, json!({"prompt": [[1, 2], [3, 4]]})).await.contains("4 tokens"));
    assert!(rig.refusal(Completions, json!({"prompt": 7})).await.contains("prompt"));
}

#[tokio::test]
async fn a_generate_request_that_does_not_add_up_is_400() {
    let rig = Rig::new(nixl(), json!([["render", {"max_total_placeholder_tokens": 2}], "decode"])).await;
    let cases = [
        (json!({"token_ids": []}), "empty"),
        (json!({"token_ids": [-1]}), "-1"),
        (json!({"features": outline(&["a"], &[(2, 2)])}), "beyond the prompt"),
        (json!({"features": outline(&["a"], &[(u64::MAX, 2)])}), "beyond the prompt"),
        (json!({"features": outline(&["a", "b"], &[(0, u64::MAX), (1, u64::MAX)])}), "beyond the prompt"),
        (json!({"features": outline(&["a", "b"], &[(0, 2), (1, 1)])}), "overlap"),
        (json!({"features": outline(&["a", "b"], &[(0, 1)])}), "equal length"),
        (json!({"features": with_data(outline(&["a"], &[(0, 1)]), json!([]))}), "equal length"),
        (json!({"features": outline(&["a"], &[(0, 3)])}), "3 placeholder tokens"),
        (json!({"sampling_params": 1}), "sampling_params"),
        (json!({"sampling_params": {"extra_args": []}}), "extra_args"),
    ];
    for (fields, cause) in cases {
        let found = rig.refusal(Generate, body(Generate, fields)).await;
        assert!(found.contains(cause), "{found}");
    }
    assert!(rig.render.is_uncalled());
}

#[tokio::test]
async fn conditional_decode_goes_on_after_a_412_alone() {
    let mut rig = Rig::new(nixl(), json!(["conditional-decode", "prefill", "decode"])).await;
    for status in [200, 500, 412] {
        let reply = rig.send(Chat, chat(json!({})));
        let leg = rig.leg("decode", Chat).await;
        assert_eq!((leg.header("prefer"), leg.json()), (vec!["if-available".into()], chat(json!({}))));
        leg.refuse(status);
        if status != 412 {
            assert_eq!(reply.text().await, (status, "the worker's own words".into()));
            continue;
        }
        rig.leg("prefill", Chat).await.answer(offer());
        assert_eq!(rig.leg("decode", Chat).await.header("prefer"), [""; 0]);
    }
}

#[tokio::test]
async fn the_clients_bytes_and_headers_arrive_but_not_its_stage_or_a_malformed_id() {
    let mut rig = Rig::new(nixl(), json!(["render", "prefill", "decode"])).await;
    let kept =
        r#""tools": [{"zone":1.0,"amount":123456789012345678901234567890}], "messages":[ {"content":"\u00e9"} ]"#;
    let headers = [("epp-profile", "decode"), ("x-request-id", "no <id>"), ("x-own", "1"), ("x-own", "2")];
    let reply = post(rig.proxy, Chat.path(), &headers, format!("{{{kept}}}"));
    let render = rig.render.next().await;
    let id = render.header("x-request-id");
    assert!(id[0].len() == 36 && render.header("epp-profile").is_empty());
    render.answer(json!({"token_ids": [1]}));
    let prefill = rig.leg("prefill", Chat).await;
    assert_eq!((prefill.header("x-own"), prefill.header("x-request-id")), (vec!["1".into()], id.clone()));
    assert!(str::from_utf8(&prefill.body).unwrap().contains(kept));
    prefill.refuse(500);
    assert_eq!(reply.text().await, (502, format!("internal error (request_id: {})\n", id[0])));
}

#[tokio::test]
async fn errors_are_llm_ds_and_a_failed_encoder_cancels_its_siblings() {
    let mut rig = Rig::new(nixl(), json!(["render", "encode", "prefill", "decode"])).await;
    let internal = (502, "internal error (request_id: id-1)\n".to_owned());
    assert_eq!(rig.send(Chat, "null").text().await, (400, "invalid JSON body\n".into()));
    assert_eq!(rig.send(Chat, " ".repeat(3 << 20)).text().await, (413, "request body too large\n".into()));
    assert_eq!(rendered(&mut rig, Chat, outline(&["a"], &[(1, 2)])).await.text().await, internal);

    let rejected = (422, "encode rejected the request: HTTP 422 (request_id: id-1)\n".to_owned());
    for (status, expected) in [(422, rejected), (503, internal.clone()), (202, internal.clone())] {
        let reply = rendered(&mut rig, Chat, both()).await;
        let (sibling, failing) = (rig.leg("encode", Chat).await, rig.leg("encode", Chat).await);
        failing.refuse(status);
        sibling.cancelled().await;
        assert_eq!(reply.text().await, expected);
    }
    let reply = rendered(&mut rig, Chat, both()).await;
    for place in 0..2 {
        rig.leg("encode", Chat).await.answer(json!({ETP: {"a": place}}));
    }
    assert_eq!(reply.text().await, internal);

    let reply = rig.send(Generate, body(Generate, json!({})));
    let kv_port = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = kv_port.local_addr().unwrap().port();
    let lease = json!({"kvloom_lease": "ab", "remote_host": "127.0.0.1", "remote_port": port});
    rig.leg("prefill", Generate).await.answer(json!({KTP: merged(blocks(), lease)}));
    drop(rig.leg("decode", Generate).await);
    assert_eq!(reply.text().await, (502, String::new()));
    let mut opening = [0; 6];
    soon(async { kv_port.accept().await.unwrap().0.read_exact(&mut opening).await.unwrap() }).await;
    assert!(opening == *b"\0\0\0\x02ab" && rig.gateway.is_uncalled());
}
