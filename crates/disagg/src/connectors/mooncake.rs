//! `mooncake`: the workers pair up by a transfer id, and the decode worker is told which engine will have the KV.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum_core::response::Response;
use bytes::Bytes;
use http::{Request, Uri};
use kvloom_api::DATA_PARALLEL_RANK;
use lru::LruCache;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::RemoteStage;
use crate::prefill::Legs;
use crate::{Address, Call, Failure, LegFailure, Link, reply};

const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
const REMEMBERED_WORKERS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// A worker that restarts between requests has new engine ids, and no failure need show it.
const REMEMBERED_FOR: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Mooncake {
    bootstrap_port: u16,
    known: Mutex<LruCache<Address, (Instant, Engines)>>,
}

/// Invariant: not empty.
type Engines = Arc<[Engine]>;

#[derive(Debug)]
struct Engine {
    rank: u32,
    id: String,
}

#[derive(Serialize)]
struct ToPrefill<'a> {
    #[serde(flatten)]
    role: RemoteStage,
    transfer_id: &'a str,
}

#[derive(Serialize)]
struct ToDecode<'a> {
    #[serde(flatten)]
    role: RemoteStage,
    transfer_id: &'a str,
    remote_bootstrap_addr: String,
    remote_engine_id: &'a str,
}

impl Mooncake {
    pub(crate) fn new(bootstrap_port: u16) -> Self {
        Self { bootstrap_port, known: Mutex::new(LruCache::new(REMEMBERED_WORKERS)) }
    }

    pub(crate) async fn split(
        &self,
        call: Call,
        prefiller: Arc<dyn Link>,
        decoder: &dyn Link,
    ) -> Result<Response, Failure> {
        let address = prefiller.address();
        let engines = self.engines(&*prefiller).await.map_err(LegFailure::Bootstrap)?;
        // A link to one rank sends its prefill leg there, whatever the leg's header says.
        let engine = match prefiller.rank() {
            Some(rank) => engines.iter().find(|engine| engine.rank as usize == rank),
            None => fastrand::choice(engines.iter()),
        };
        let Some(engine) = engine else {
            self.known.lock().pop(&address);
            return Err(LegFailure::Bootstrap("it does not list the chosen rank".into()).into());
        };
        let legs = legs(call, engine, &address.with_port(self.bootstrap_port));
        let outcome = legs.concurrently(prefiller, decoder).await;
        if !outcome.as_ref().is_ok_and(|reply| !reply.status().is_server_error()) {
            self.known.lock().pop(&address);
        }
        outcome
    }

    async fn engines(&self, prefiller: &dyn Link) -> Result<Engines, String> {
        let address = prefiller.address();
        if let Some((_, engines)) =
            self.known.lock().get(&address).filter(|(asked, _)| asked.elapsed() < REMEMBERED_FOR)
        {
            return Ok(engines.clone());
        }
        let engines = tokio::time::timeout(QUERY_TIMEOUT, query(prefiller, self.bootstrap_port)).await;
        let engines = engines.map_err(|_| "no answer in time")??;
        self.known.lock().put(address, (Instant::now(), engines.clone()));
        Ok(engines)
    }
}

fn legs(call: Call, engine: &Engine, bootstrap: &Address) -> Legs {
    let transfer_id = &format!("xfer-{}", Uuid::new_v4());
    let mut prefill = call.capped().with_transfer(ToPrefill { role: RemoteStage::PREFILL, transfer_id });
    prefill.headers.insert(DATA_PARALLEL_RANK, engine.rank.into());
    let remote_bootstrap_addr = format!("http://{bootstrap}");
    let to_decode =
        ToDecode { role: RemoteStage::DECODE, transfer_id, remote_bootstrap_addr, remote_engine_id: &engine.id };
    Legs { prefill, decode: call.with_transfer(to_decode) }
}

async fn query(prefiller: &dyn Link, port: u16) -> Result<Engines, String> {
    #[derive(Deserialize)]
    struct Entry {
        engine_id: Option<String>,
    }

    let mut request = Request::new(Bytes::new());
    *request.uri_mut() = Uri::from_static("/query");
    let reply = async { reply::whole(prefiller.send_to_port(port, request).await?).await };
    let reply = reply.await.map_err(|error| error.to_string())?;
    if !reply.status().is_success() {
        return Err(format!("it answered {}", reply.status()));
    }
    let ranks: HashMap<u32, Entry> = serde_json::from_slice(reply.body()).map_err(|error| error.to_string())?;
    let engines: Engines =
        ranks.into_iter().filter_map(|(rank, entry)| Some(Engine { rank, id: entry.engine_id? })).collect();
    if engines.is_empty() { Err("it lists none".into()) } else { Ok(engines) }
}
