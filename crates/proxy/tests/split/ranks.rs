//! Split requests between workers that have data-parallel ranks.

use std::collections::BTreeSet;

use axum::Json;
use axum::routing::get;
use kvloom_api::ApiType::Chat;
use kvloom_disagg::{Config, Connector};
use kvloom_route::Role;
use serde_json::{Value, json};

use crate::rig::*;
use crate::worker::{Worker, free_port, host};

const RANK: &str = "x-data-parallel-rank";

/// Sends requests until both prefill ranks have had one. Each gives its prefill rank and the bodies of its two legs.
async fn legs_of_each_rank(config: Config) -> Vec<(u64, Value, Value)> {
    let (mut prefill, mut decode) = (Worker::start().await, Worker::start().await);
    let router = router_of_ranks(config, 2, &[(Role::Prefill, &prefill), (Role::Decode, &decode)]).await;
    let mut seen = Vec::new();
    for number in 0..12 {
        let sent = json!({"messages": [{"role": "user", "content": number.to_string()}]});
        let reply = post(router, Chat.path(), &[], sent);
        let legs = [prefill.next().await, decode.next().await];
        seen.push((legs[0].header(RANK)[0].parse().unwrap(), legs[0].json(), legs[1].json()));
        legs.into_iter().for_each(|leg| leg.answer(json!({})));
        reply.json().await;
    }
    assert_eq!(BTreeSet::from_iter(seen.iter().map(|(rank, ..)| *rank)), [0, 1].into());
    seen
}

#[tokio::test]
async fn mooncake_names_the_engine_of_the_rank_that_prefills() {
    let engines = async || Json(json!({"0": {"engine_id": "engine-0"}, "1": {"engine_id": "engine-1"}}));
    let bootstrap = host(free_port().await, None, axum::Router::new().route("/query", get(engines)));
    let config = Config { mooncake_bootstrap_port: bootstrap.port(), ..using(Connector::Mooncake) };
    for (rank, _, decode) in legs_of_each_rank(config).await {
        assert_eq!(decode["kv_transfer_params"]["remote_engine_id"], format!("engine-{rank}"));
    }
}

#[tokio::test]
async fn sglang_tells_both_workers_the_rank_that_prefills() {
    for (rank, prefill, decode) in legs_of_each_rank(using(Connector::Sglang)).await {
        assert_eq!([&prefill["disagg_prefill_dp_rank"], &decode["disagg_prefill_dp_rank"]], [rank; 2]);
    }
}

#[tokio::test]
async fn a_clients_rank_is_for_sglangs_decode_worker_alone() {
    for face in FACES {
        let mut rig = Rig::new(face, using(Connector::Sglang)).await;
        let _reply = rig.send_with("/generate", &[(RANK, "1")], json!({"text": "a", "routed_dp_rank": 1}));
        let legs = [rig.prefill.next().await, rig.decode.next().await];
        let ranks = legs.map(|leg| (leg.header(RANK), leg.json()["routed_dp_rank"].take()));
        assert_eq!(ranks, [(vec![], json!(null)), (vec!["1".into()], json!(1))]);
    }
}
