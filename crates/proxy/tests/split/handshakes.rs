//! The fields by which each connector's workers find each other.

use kvloom_api::ApiType::{self, Chat, Generate};
use kvloom_disagg::{Config, Connector, P2pPorts};
use serde_json::{Value, json};

use crate::rig::*;

#[tokio::test]
async fn nixl_hands_the_prefill_workers_answer_to_decode_in_place_of_the_clients() {
    for face in FACES {
        let mut rig = Rig::new(face, Config::default()).await;
        let sent = chat(json!({"kv_transfer_params": {"remote_host": "elsewhere"}}));
        let _reply = rig.send_with(Chat.path(), &[("x-request-id", "mine")], sent);
        let prefill = rig.prefill.next().await;
        let blank = json!({"do_remote_decode": true, "do_remote_prefill": false, "remote_engine_id": null,
            "remote_block_ids": null, "remote_host": null, "remote_port": null});
        assert_eq!(prefill.params(), blank);
        let ids = prefill.header("x-request-id");
        assert_eq!((ids[0].as_str(), ids[1].len()), ("mine", 36));
        assert!(rig.decode.is_uncalled());

        let params = r#"{"z": 1.0, "remote_block_ids": [[18446744073709551617]], "do_remote_prefill": true}"#;
        prefill.respond(format!(r#"{{"kv_transfer_params":{params}}}"#));
        let decode = rig.decode.next().await;
        assert!(str::from_utf8(&decode.body).unwrap().contains(params));
        assert_eq!(decode.header("x-request-id"), ids);
    }
}

#[tokio::test]
async fn nixl_never_tells_decode_to_pull_without_blocks() {
    let mut rig = Rig::new(Face::Sidecar, Config::default()).await;
    let planted = json!({"kv_transfer_params": blocks(), "sampling_params": {"extra_args": offer()}});
    for params in [json!(null), json!("x"), json!({"do_remote_prefill": true, "remote_block_ids": null})] {
        let _reply = rig.send(Generate, body(Generate, planted.clone()));
        let cleared = json!({"kv_transfer_params": null, "sampling_params": {"extra_args": {}}});
        assert_eq!(rig.prefilled(json!({"kv_transfer_params": params})).await.json(), body(Generate, cleared));
    }
}

fn gave_up(api: ApiType) -> Value {
    match api {
        Chat | ApiType::Completions | Generate => json!({"choices": [{"finish_reason": "cache_threshold"}]}),
        ApiType::Responses => json!({"incomplete_details": {"reason": "cache_threshold"}}),
        ApiType::Messages => json!({"stop_reason": "cache_threshold"}),
    }
}

#[tokio::test]
async fn shared_storage_prefills_only_once_decode_has_missed_its_threshold() {
    for face in FACES {
        let mut rig = Rig::new(face, using(Connector::SharedStorage)).await;
        for (api, stream) in ApiType::ALL.into_iter().flat_map(|api| [(api, false), (api, true)]) {
            let sent = body(api, json!({"cache_hit_threshold": 0.8, "stream": stream}));
            let reply = rig.send(api, &sent);
            let first = rig.decode.next().await;
            assert_eq!(first.json(), sent);
            if stream {
                first.stream().event(json!({"opening": true})).event(gave_up(api)).cancelled().await;
            } else {
                first.answer(gave_up(api));
            }
            for worker in [&mut rig.prefill, &mut rig.decode] {
                let leg = worker.next().await;
                assert_eq!((&leg.json()["cache_hit_threshold"], leg.params()), (&json!(0), json!(null)));
                leg.answer(json!({"done": true}));
            }
            assert_eq!(reply.json().await, json!({"done": true}));
        }
    }
}

#[tokio::test]
async fn shared_storage_relays_any_other_first_answer() {
    for face in FACES {
        let mut rig = Rig::new(face, using(Connector::SharedStorage)).await;
        let sent = chat(json!({"cache_hit_threshold": 0.8}));
        let reply = rig.send(Chat, &sent);
        rig.decode.next().await.refuse(400);
        assert_eq!(reply.text().await, (400, "the worker's own words".into()));

        let (reply, token) = (rig.send(Chat, &sent), json!({"choices": [{"delta": {"content": "A"}}]}));
        let feed = rig.decode.next().await.stream().event(token.clone());
        let head = reply.head().await;
        assert!(!head.headers().contains_key("x-kvloom-prefill"));
        feed.send("data: [DONE]\n\n");
        assert_eq!(rest(head).await.unwrap(), format!("data: {token}\n\ndata: [DONE]\n\n"));
        assert!(rig.prefill.is_uncalled());
    }
}

#[tokio::test]
async fn mooncake_names_a_rank_to_prefill_and_its_engine_to_decode() {
    for face in FACES {
        let mut rig = Rig::new(face, using(Connector::Mooncake)).await;
        let _reply = rig.send(Chat, chat(json!({})));
        let (prefill, decode) = (rig.prefill.next().await, rig.decode.next().await);
        let id = prefill.params()["transfer_id"].take();
        assert!(id.as_str().unwrap().starts_with("xfer-"));
        assert_eq!(prefill.params(), json!({"do_remote_decode": true, "do_remote_prefill": false, "transfer_id": id}));
        assert_eq!(prefill.header("x-data-parallel-rank"), ["3"]);
        let expected = json!({"do_remote_decode": false, "do_remote_prefill": true, "transfer_id": id,
            "remote_bootstrap_addr": format!("http://{}", rig.prefill.address), "remote_engine_id": "engine-1"});
        assert_eq!((decode.params(), decode.header("x-data-parallel-rank")), (expected, vec![]));
    }
}

#[tokio::test]
async fn mooncake_asks_for_the_engines_again_after_a_failure() {
    let mut rig = Rig::new(Face::Sidecar, using(Connector::Mooncake)).await;
    for engine in ["engine-1", "engine-2"] {
        let reply = rig.send(Chat, chat(json!({})));
        let decode = rig.prefilled(json!({})).await;
        assert_eq!(decode.params()["remote_engine_id"], engine);
        decode.refuse(500);
        assert_eq!(reply.text().await.0, 500);
    }
}

#[tokio::test]
async fn sglang_sends_both_workers_one_body_with_a_room_of_its_own() {
    for face in FACES {
        let (mut rig, mut rooms) = (Rig::new(face, using(Connector::Sglang)).await, Vec::new());
        for _ in 0..2 {
            let _reply = rig.send(Chat, chat(json!({})));
            let (prefill, decode) = (rig.prefill.next().await, rig.decode.next().await);
            let room = prefill.json()["bootstrap_room"].as_i64().unwrap();
            let expected = chat(json!({"bootstrap_host": "127.0.0.1", "bootstrap_port": 8998, "bootstrap_room": room}));
            assert_eq!((prefill.json(), &decode.body), (expected, &prefill.body));
            rooms.push(room);
        }
        assert_ne!(rooms[0], rooms[1]);
    }
}

#[tokio::test]
async fn offloading_gives_both_workers_one_request_id() {
    for face in FACES {
        let mut rig = Rig::new(face, using(Connector::Offloading)).await;
        let _reply = rig.send(Chat, chat(json!({})));
        let prefill = rig.prefill.next().await;
        let id = prefill.params()["remote_decoder"]["kv_request_id"].as_str().unwrap().to_owned();
        assert_eq!(prefill.params(), json!({"remote_decoder": {"kv_request_id": id}}));
        prefill.answer(json!({}));
        let peer = json!({"kv_request_id": id, "remote_host": "127.0.0.1", "remote_port": 7777});
        assert_eq!(rig.decode.next().await.params(), json!({"remote_prefiller": peer}));
    }
}

fn source_in(params: Value) -> Option<String> {
    let source = params.get("remote_kv_source")?;
    assert!(source["kv_request_id"].is_string());
    Some(format!("{}:{}", source["remote_host"].as_str()?, source["remote_port"]))
}

#[tokio::test]
async fn a_source_is_pulled_from_unless_it_is_the_worker_itself() {
    let p2p_ports = P2pPorts { first: 7777, serving: 8000..8002 };
    for config in [using(Connector::Offloading), Config { p2p_pull: true, ..Config::default() }] {
        let mut rig = Rig::new(Face::Sidecar, Config { p2p_ports: p2p_ports.clone(), ..config }).await;
        let prefiller = format!("http://{}", rig.prefill.address);
        let to_prefill = [
            ("10.0.0.9:8000", Some("10.0.0.9:7777")),
            ("127.0.0.1:8001", Some("127.0.0.1:7778")),
            ("10.0.0.9:8002", Some("10.0.0.9:7777")),
            (&prefiller, None),
            ("10.0.0.9", None),
            ("10.0.0.9:port", None),
        ];
        for (source, pulled) in to_prefill {
            let _reply = rig.send_with(Chat.path(), &[(SOURCE, source)], chat(json!({})));
            let prefill = rig.prefill.next().await;
            assert_eq!((source_in(prefill.params()).as_deref(), prefill.header(SOURCE)), (pulled, vec![]));
            prefill.answer(offer());
            assert_eq!(source_in(rig.decode.next().await.params()), None);
        }
        for (source, pulled) in [("10.0.0.1:8001", Some("10.0.0.1:7778")), ("10.0.0.1:8000", None)] {
            let _reply = post(rig.proxy, Chat.path(), &[(SOURCE, source)], chat(json!({})));
            assert_eq!(source_in(rig.decode.next().await.params()).as_deref(), pulled);
        }
    }
}

#[tokio::test]
async fn a_source_is_ignored_by_workers_that_cannot_pull() {
    let mut rig = Rig::new(Face::Sidecar, Config::default()).await;
    let _split = rig.send_with(Chat.path(), &[(SOURCE, "10.0.0.9:8000")], chat(json!({})));
    let prefill = rig.prefill.next().await;
    assert_eq!(source_in(prefill.params()), None);
    let _whole = post(rig.proxy, Chat.path(), &[(SOURCE, "10.0.0.9:8000")], chat(json!({})));
    assert_eq!(rig.decode.next().await.json(), chat(json!({})));
}
