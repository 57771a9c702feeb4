//! Publishes what enters and leaves an engine's cache, as vLLM does.
//!
//! The engine's thread only writes `notes`. A task numbers them into batches, sends each on the `live` socket, and
//! keeps the latest for `replay`.

mod live;
mod notes;
mod replay;
mod socket;

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use kvloom_api::kv_events::{Address, Batch, Message};
use kvloom_engine::Engine;

use self::live::Live;
use self::notes::{NoteTaker, Notebook};
use self::replay::History;
pub use self::socket::EventError;

/// The blocks of one step are noted one by one, and should leave as one event.
const GATHER: Duration = Duration::from_millis(1);

#[derive(Clone, Debug)]
pub struct EventOptions {
    pub endpoint: Address,
    pub replay_endpoint: Option<Address>,
    pub topic: String,
    /// Batches kept for replay.
    pub buffer_steps: usize,
    /// Events that may wait to be sent.
    pub max_queue_size: usize,
}

/// Starts to publish an engine's events, at the endpoints of its `rank`. Call it before the engine's first request.
pub async fn publish_events(engine: &Engine, options: &EventOptions, rank: usize) -> Result<(), EventError> {
    let live = Live::open(options.endpoint.for_rank(rank)?).await?;
    let history = match &options.replay_endpoint {
        Some(address) => Some(History::serve(&address.for_rank(rank)?, options.buffer_steps).await?),
        None => None,
    };
    let notebook = Arc::new(Notebook::new(options.max_queue_size));
    engine.store().observe(Box::new(NoteTaker { notebook: notebook.clone(), shape: engine.info().cache }));
    let topic = Bytes::from(options.topic.clone());
    tokio::spawn(async move {
        for sequence in 0.. {
            notebook.written().await;
            tokio::time::sleep(GATHER).await;
            let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
            let batch = Batch { time, events: notebook.take(), rank: rank.try_into().ok() };
            let message = Message { topic: topic.clone(), sequence, payload: batch.encode().into() };
            // A subscriber that has seen a batch must find it in a replay.
            history.iter().for_each(|history| history.push(message.clone()));
            live.send(message);
        }
    });
    Ok(())
}
