use std::path::Path;
use std::{env, fs};

use bytes::Bytes;
use kvloom_api::kv_events::{
    Address, Batch, DecodeError, Event, MAX_PAYLOAD_BYTES, Message, Removed, ReplayReply, Stored, replay_request,
};
use serde_json::{Value, json};

fn pack(value: &Value) -> Vec<u8> {
    rmp_serde::to_vec(value).unwrap()
}

fn read(events: Value) -> (Vec<Event>, usize) {
    let (batch, skipped) = Batch::decode(&pack(&json!([1.5, events]))).unwrap();
    (batch.events, skipped)
}

fn plain() -> Stored {
    Stored { hashes: vec![1, u64::MAX], tokens: vec![5, 6, 7, 8], block_size: 2, ..Stored::default() }
}

fn text(text: &str) -> Option<String> {
    Some(text.into())
}

#[test]
fn a_store_is_read_in_every_dialect() {
    let array = |more: Value| {
        let start = json!(["BlockStored", [1, -1], null, [5, 6, 7, 8], 2]);
        Value::from([start, more].map(|part| part.as_array().unwrap().clone()).concat())
    };
    let map = json!({"block_size": 2, "token_ids": [5, 6, 7, 8], "new": {"a": [1]}, "cache_salt": "s",
        "block_hashes": [1, u64::MAX], "type": "BlockStored"});
    let full = json!([3, "CPU", "sql", [["sql", "sql"], ["sql"]], 2, "mla_attention", null, "more"]);
    let (medium, lora_name, attention_kind) = (text("CPU"), text("sql"), text("mla_attention"));
    for (event, stored) in [
        (array(json!([])), plain()),
        (json!(["BlockStored", [1, -1], null, [[5, 6], [6, 7], [7, 8], [8, 9]], 2]), plain()),
        (map, Stored { cache_salt: text("s"), ..plain() }),
        (array(json!([null, null, {"cache_salt": "s"}])), Stored { cache_salt: text("s"), ..plain() }),
        (array(json!([null, null, null, [null, [["image", 1]]]])), Stored { first_with_media: Some(1), ..plain() }),
        (array(full), Stored { medium, lora_name, cache_salt: text("sql"), group: Some(2), attention_kind, ..plain() }),
    ] {
        assert_eq!(read(json!([event])), (vec![Event::Stored(stored)], 0), "{event}");
    }
}

#[test]
fn a_digest_is_known_by_its_last_eight_bytes() {
    let mut payload = pack(&json!([0, [["BlockRemoved", [null]]]]));
    payload.pop();
    rmp::encode::write_bin(&mut payload, &(1..=32).collect::<Vec<u8>>()).unwrap();
    let removed = Removed { hashes: vec![0x191a_1b1c_1d1e_1f20], ..Removed::default() };
    assert_eq!(Batch::decode(&payload).unwrap().0.events, [Event::Removed(removed)]);
}

#[test]
fn a_bad_event_spares_its_batch() {
    let bad = json!([["BlockMoved", [1]], 7, [], {}, ["BlockRemoved"], ["BlockStored", [1], null, [-1], 1]]);
    for bad in bad.as_array().unwrap() {
        assert_eq!(read(json!([bad, ["AllBlocksCleared"]])), (vec![Event::Cleared], 1), "{bad}");
    }
}

#[test]
fn size_and_depth_are_bounded() {
    let large = MAX_PAYLOAD_BYTES + 1;
    assert_eq!(Batch::decode(&vec![0; large]), Err(DecodeError::TooLarge(large)));
    let deep = [&[0x92, 0][..], &[0x91; 100_000], &[0]].concat();
    let (endless_array, endless_text) = ([0x92, 0, 0xdd, 255, 255, 255, 255], [0x92, 0, 0xdb, 255, 255, 255, 255]);
    for payload in [&deep[..], &endless_array, &endless_text, &[]] {
        assert_eq!(Batch::decode(payload), Err(DecodeError::Shape));
    }
}

#[test]
fn what_is_written_is_read_back_and_no_damage_panics() {
    let salted = Stored { cache_salt: text("s"), lora_name: text("sql"), ..plain() };
    let child = Stored { parent: Some(9), group: Some(0), attention_kind: text("full_attention"), ..plain() };
    let removed = Removed { hashes: vec![9], medium: text("GPU"), group: Some(0) };
    let events = vec![Event::Stored(salted), Event::Stored(child), Event::Removed(removed), Event::Cleared];
    let batch = Batch { time: 1.5, events, rank: Some(3) };
    let payload = batch.encode();
    assert_eq!(Batch::decode(&payload), Ok((batch, 0)));

    let mut rng = fastrand::Rng::with_seed(0);
    for at in 0..payload.len() - 1 {
        assert_eq!(Batch::decode(&payload[..at]), Err(DecodeError::Shape));
        let mut damaged = payload.clone();
        damaged[at] = rng.u8(..);
        assert!(Batch::decode(&damaged).map_or(0, |(batch, _)| batch.events.len()) <= 4);
    }
}

#[test]
fn a_replay_may_lack_topics() {
    let message = Message { topic: Bytes::new(), sequence: 4, payload: "x".into() };
    for reply in [ReplayReply::Message(message), ReplayReply::End] {
        let frames = reply.frames();
        assert_eq!(ReplayReply::from_frames(&frames), Some(reply.clone()));
        assert_eq!(ReplayReply::from_frames(&frames[1..]), Some(reply));
    }
}

#[test]
fn addresses_bind_and_count_ranks_as_in_vllm() {
    for (given, binds, third) in [
        ("tcp://*:5557", true, "tcp://0.0.0.0:5559"),
        ("tcp://[::]:0", true, "tcp://[::]:0"),
        ("tcp://router:5557", false, "tcp://router:5559"),
        ("ipc:///run/kv", true, "ipc:///run/kv_dp2"),
    ] {
        let address: Address = given.parse().unwrap();
        assert_eq!((address.is_for_binding(), address.for_rank(2).unwrap().to_string()), (binds, third.into()));
    }
    assert!("tcp://*:65535".parse::<Address>().unwrap().for_rank(1).is_err());
    for bad in ["5557", "tcp://host", "tcp://host:99999", "inproc://a", "ipc://*"] {
        assert!(bad.parse::<Address>().is_err(), "{bad}");
    }
}

/// The lines of a capture, each with its frames.
fn captured(file: &str) -> Vec<(Value, Vec<Bytes>)> {
    let folder = env::var("KVLOOM_VLLM_WIRE").expect("KVLOOM_VLLM_WIRE names the folder of captures");
    let line = |line: &str| {
        let line: Value = serde_json::from_str(line).unwrap();
        let frame = |hex: &Value| hex::decode(hex.as_str().unwrap()).unwrap().into();
        let frames = line["frames_hex"].as_array().unwrap().iter().map(frame).collect();
        (line, frames)
    };
    fs::read_to_string(Path::new(&folder).join(file)).unwrap().lines().map(line).collect()
}

#[test]
#[ignore = "needs captures from vLLM in KVLOOM_VLLM_WIRE"]
fn vllms_messages_are_read_and_written_back_byte_for_byte() {
    let live = captured("kv-events.jsonl");
    assert!(!live.is_empty());
    for (line, frames) in live {
        let message = Message::from_frames(&frames).unwrap();
        let (batch, skipped) = Batch::decode(&message.payload).unwrap();
        assert_eq!((json!(message.sequence), skipped), (line["seq"].clone(), 0));
        assert_eq!(Message { payload: batch.encode().into(), ..message }.frames(), frames);
    }
    let replay = captured("kv-events-replay.jsonl");
    assert_eq!(replay[0].1, replay_request(4));
    for (line, frames) in &replay[1..] {
        let reply = ReplayReply::from_frames(frames).unwrap();
        assert_eq!((reply == ReplayReply::End, &reply.frames()), (line["seq"] == -1, frames));
    }
}
