//! MoRIIO's write mode, which only the sidecar offers.

use std::time::Duration;

use kvloom_api::ApiType::Chat;
use kvloom_disagg::{Config, MoriioConfig, MoriioHosts, MoriioPorts};
use serde_json::{Value, json};

use crate::rig::*;
use crate::worker::Leg;

pub(crate) fn write_mode(parallel_wait_ms: Option<u64>) -> Config {
    let hosts = |first: &str| vec![first.to_owned(), "10.0.0.2".to_owned()];
    let moriio = MoriioConfig {
        hosts: MoriioHosts { local: "localhost".into(), prefill: hosts("10.0.1.1"), decode: hosts("10.0.0.1") },
        prefill_ports: MoriioPorts { notify: 11, handshake: 12 },
        decode_ports: MoriioPorts { notify: 21, handshake: 22 },
        tp_size: 2.try_into().unwrap(),
        dp_size: 8.try_into().unwrap(),
        dp_size_local: 4.try_into().ok(),
        parallel_wait: parallel_wait_ms.map(Duration::from_millis),
    };
    Config { moriio: Some(moriio), ..Config::default() }
}

fn rank(leg: &Leg) -> u32 {
    leg.header("x-data-parallel-rank")[0].parse().unwrap()
}

/// What both legs carry. The body's rank must be the header's.
fn common(leg: &Leg) -> Value {
    json!({"transfer_id": format!("tx{}", leg.header("x-request-id").last().unwrap()), "remote_dp_rank": rank(leg),
        "remote_dp_rank_override": true, "remote_dp_size": 8, "remote_dp_size_local": 4})
}

#[tokio::test]
async fn at_once_each_worker_is_told_of_the_other() {
    let mut rig = Rig::new(Face::Sidecar, write_mode(Some(600_000))).await;
    let _reply = rig.send_with(Chat.path(), &[("x-request-id", "mine")], chat(json!({})));
    let (prefill, decode) = (rig.prefill.next().await, rig.decode.next().await);
    assert_eq!(common(&prefill), common(&decode));
    assert_eq!(prefill.header("x-request-id").iter().map(String::len).collect::<Vec<_>>(), [36]);
    let to_prefill = json!({"do_remote_decode": true, "do_remote_prefill": false, "remote_engine_id": null,
        "remote_block_ids": null, "remote_host": "127.0.0.1", "remote_port": null, "remote_notify_port": 21,
        "remote_handshake_port": 22, "tp_size": 2, "remote_hosts": ["10.0.0.1", "10.0.0.2"]});
    assert_eq!(prefill.params(), merged(common(&prefill), to_prefill));
    let to_decode = json!({"do_remote_decode": false, "do_remote_prefill": true, "remote_engine_id": "127.0.0.1:12",
        "remote_block_ids": [], "remote_host": "127.0.0.1", "remote_port": 12, "remote_notify_port": 11,
        "remote_handshake_port": 12, "tp_size": 2, "remote_hosts": ["10.0.1.1", "10.0.0.2"]});
    assert_eq!(decode.params(), merged(common(&decode), to_decode));
}

#[tokio::test]
async fn in_turn_decode_follows_the_rank_that_prefill_names_if_it_is_one() {
    let mut rig = Rig::new(Face::Sidecar, write_mode(None)).await;
    let named = [(json!(0), Some(0)), (json!(7), Some(7))];
    for (named, followed) in
        named.into_iter().chain([json!(8), json!(-1), json!(1.5), json!("2")].map(|bad| (bad, None)))
    {
        let _reply = rig.send(Chat, chat(json!({})));
        let prefill = rig.prefill.next().await;
        let hashed = rank(&prefill);
        prefill.answer(json!({"kv_transfer_params": {"remote_dp_rank": named, "remote_notify_port": 99}}));
        let decode = rig.decode.next().await;
        assert_eq!(rank(&decode), followed.unwrap_or(hashed));
        let filled =
            json!({"remote_notify_port": 99, "remote_handshake_port": 22, "remote_hosts": ["10.0.1.1", "10.0.0.2"]});
        assert_eq!(decode.params(), merged(common(&decode), filled));
    }
}

#[tokio::test]
async fn at_once_a_prefill_error_beats_a_decode_answer() {
    let mut rig = Rig::new(Face::Sidecar, write_mode(Some(600_000))).await;
    let reply = rig.send(Chat, chat(json!({"stream": true})));
    let feed = rig.decode.next().await.stream().event(json!({"token": 1}));
    rig.prefill.next().await.refuse(500);
    assert_eq!(reply.text().await, (500, "the worker's own words".into()));
    feed.cancelled().await;
}

#[tokio::test]
async fn at_once_two_silent_workers_give_504() {
    let rig = Rig::new(Face::Sidecar, write_mode(Some(50))).await;
    let expected = json!({"error": "The prefill worker did not answer in time."});
    assert_eq!(rig.send(Chat, chat(json!({}))).text().await, (504, expected.to_string()));
}
