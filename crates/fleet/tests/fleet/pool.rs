//! A fleet that follows a pool.

use std::sync::Arc;

use kvloom_api::kv_events::{Batch, Event, Message, Stored};
use kvloom_fleet::discovery::{Endpoint, Pool};
use kvloom_fleet::events::EventSources;
use kvloom_fleet::{Fleet, FleetConfig};
use tokio::sync::watch;
use zeromq::{PubSocket, Socket, SocketSend};

use crate::PATIENCE;

#[tokio::test]
async fn each_port_of_a_pod_has_the_kv_events_of_its_own_rank() {
    for checks_health in [true, false] {
        let folder = tempfile::tempdir().unwrap();
        let address = format!("ipc://{}/events", folder.path().display());
        let mut second_rank = PubSocket::new();
        second_rank.bind(&format!("{address}_dp1")).await.unwrap();
        let mut pool = Pool::default();
        let workers = [(); 2].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        pool.endpoints.extend(workers.iter().enumerate().map(|(rank, worker)| Endpoint {
            name: format!("default/pod-rank-{rank}"),
            pod: "pod".into(),
            address: worker.local_addr().unwrap(),
            rank,
            labels: Default::default(),
            node: None,
        }));
        let events = EventSources::open(vec![address.parse().unwrap()], Vec::new(), None, 1).await.unwrap();
        let (events, (_discovery, pool)) = (Some(Arc::new(events)), watch::channel(Some(Arc::new(pool))));
        let config = FleetConfig { events, pool: Some(pool), checks_health, ..FleetConfig::default() };
        let fleet = Fleet::start(config, Vec::new()).await.unwrap();

        let reported = || Vec::from_iter(fleet.members().iter().map(|(_, status)| status.reported_tokens));
        let publish = async {
            for sequence in (0..).take_while(|_| reported() == [0, 0]) {
                let stored = Stored { hashes: vec![1], tokens: (0..16).collect(), block_size: 16, ..Stored::default() };
                let payload = Batch { time: 0.0, events: vec![Event::Stored(stored)], rank: None }.encode().into();
                let message = Message { topic: Default::default(), sequence, payload };
                second_rank.send(message.frames().try_into().unwrap()).await.unwrap();
                tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(PATIENCE, publish).await.unwrap();
        assert_eq!(reported(), [0, 16]);
    }
}
