//! The task that joins a replica to the store, and joins it again after each loss.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use kvloom_route::{ReplicaId, Scheduler};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::entry::{self, Body, Kind};
use super::store::{Connection, Loss, Position, SharedState};
use crate::Fleet;

const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// News is written at once, unless writes have lately come more often than this. Then it gathers into batches.
const WRITE_INTERVAL: Duration = Duration::from_millis(2);
const WRITE_BURST: u32 = 16;
/// With more updates than this in a tick, from all replicas, each read and write is followed by a pause. A round trip
/// costs far more CPU than an update does.
const BUSY_UPDATES: usize = 500;
const BUSY_PAUSE: Duration = Duration::from_millis(8);
/// A checkpoint is due once the entries since the last are this large, and twice as large as that was.
const CHECKPOINT_BYTES: usize = 16 << 20;
/// What an entry counts for beside its own bytes.
const ENTRY_OVERHEAD: usize = 256;
/// The updates that are applied in one hold of the scheduler's lock.
const UPDATES_AT_ONCE: usize = 256;

pub(super) struct Link {
    fleet: Weak<Fleet>,
    store: SharedState,
    id: ReplicaId,
    /// The size of the last checkpoint, and of the other entries since its start.
    checkpoint_bytes: AtomicUsize,
    later_bytes: AtomicUsize,
    /// The updates written and applied since the last tick.
    updates: AtomicUsize,
    is_busy: AtomicBool,
}

impl Link {
    pub(super) fn new(fleet: Weak<Fleet>, store: SharedState) -> Self {
        let (checkpoint_bytes, later_bytes, updates, is_busy) = Default::default();
        Self {
            fleet,
            store,
            id: ReplicaId(uuid::Uuid::new_v4().as_u64_pair().1),
            checkpoint_bytes,
            later_bytes,
            updates,
            is_busy,
        }
    }

    /// Ends with the fleet. `tried` is dropped when the first attempt has caught up or failed.
    pub(super) async fn run(self, tried: oneshot::Sender<()>) {
        let (mut position, mut tried) = ("0".to_owned(), Some(tried));
        loop {
            let Err(loss) = self.share(&mut position, &mut tried).await;
            let Some(fleet) = self.fleet.upgrade() else { return };
            fleet.update(Scheduler::forget_peers);
            let was_up = fleet.sharing.up.set(0) == 1;
            if was_up || tried.is_some() {
                fleet.sharing.losses.inc();
                tracing::warn!("routing alone, without the shared state ({}): {loss}", self.store);
            }
            tried = None;
            drop(fleet);
            if !(was_up && matches!(loss, Loss::Emptied)) {
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    async fn share(
        &self,
        position: &mut Position,
        tried: &mut Option<oneshot::Sender<()>>,
    ) -> Result<Infallible, Loss> {
        let (mut reader, mut writer) = tokio::try_join!(self.store.connect(self.id), self.store.connect(self.id))?;
        writer.open(&entry::encode(self.id, Kind::News, &Body::default())).await?;
        reader.rewind(position).await?;
        let mut first_checks = Vec::new();
        while !self.read(&mut reader, position, false, &mut first_checks).await? {}
        if tried.is_some() {
            join_all(first_checks).await;
        } else {
            // The store may have lost all, and the peers have missed what this replica learned alone.
            self.recap(&mut writer, false).await?;
        }
        self.fleet()?.sharing.up.set(1);
        tracing::info!("sharing state with other replicas ({})", self.store);
        *tried = None;
        let read = async {
            loop {
                if self.read(&mut reader, position, true, &mut Vec::new()).await? {
                    self.pause_if_busy().await?;
                }
            }
        };
        tokio::select! {
            loss = read => loss,
            loss = self.write(&mut writer) => loss,
        }
    }

    /// Applies the next entries, and returns whether they were the last. `first_checks` gains the first health check
    /// of each worker that they add.
    async fn read(
        &self,
        reader: &mut Connection,
        position: &mut Position,
        waits: bool,
        first_checks: &mut Vec<JoinHandle<()>>,
    ) -> Result<bool, Loss> {
        let (entries, are_last) = reader.read(position, waits).await?;
        let fleet = self.fleet()?;
        for bytes in entries {
            let entry = entry::decode(&bytes, self.id);
            self.count(entry.as_ref().map_or(Kind::News, |&(_, kind, _)| kind), bytes.len());
            match entry {
                None => _ = fleet.sharing.malformed.inc(),
                Some((_, _, None)) => {}
                Some((author, _, Some(Body { orders, updates }))) => {
                    first_checks.extend(orders.into_iter().filter_map(|order| fleet.follow_order(order)));
                    self.updates.fetch_add(updates.len(), Relaxed);
                    for updates in updates.chunks(UPDATES_AT_ONCE) {
                        fleet.update(|scheduler, now| scheduler.apply_updates(now, author, updates));
                    }
                }
            }
        }
        Ok(are_last)
    }

    fn count(&self, kind: Kind, bytes: usize) {
        if kind == Kind::CheckpointStart {
            self.checkpoint_bytes.store(0, Relaxed);
            self.later_bytes.store(0, Relaxed);
        }
        let sum = if kind == Kind::News { &self.later_bytes } else { &self.checkpoint_bytes };
        sum.fetch_add(bytes + ENTRY_OVERHEAD, Relaxed);
    }

    async fn write(&self, writer: &mut Connection) -> Result<Infallible, Loss> {
        let (mut next_tick, mut paced_until, mut checkpoint) = (Instant::now(), Instant::now(), None);
        // Replicas differ in this, so that one writes a checkpoint and the others see it in time.
        let patience = 1.0 + fastrand::f64() / 2.0;
        loop {
            let fleet = self.fleet()?;
            _ = timeout_at(next_tick, fleet.sharing.news.notified()).await;
            if Instant::now() >= next_tick {
                next_tick = Instant::now() + Duration::from_secs_f64(Scheduler::TICK);
                fleet.update(Scheduler::tick);
                self.is_busy.store(self.updates.swap(0, Relaxed) > BUSY_UPDATES, Relaxed);
                writer.renew().await?;
                let due = patience * CHECKPOINT_BYTES.max(2 * self.checkpoint_bytes.load(Relaxed)) as f64;
                // Trimming waits for a tick, by when the peers have read what precedes the checkpoint.
                if let Some(start) = checkpoint.take() {
                    writer.trim_before(&start).await?;
                } else if self.later_bytes.load(Relaxed) as f64 > due {
                    checkpoint = Some(self.recap(writer, true).await?);
                }
            }
            if self.write_news(writer).await? {
                self.pause_if_busy().await?;
                let now = Instant::now();
                paced_until = paced_until.max(now) + WRITE_INTERVAL;
                if paced_until > now + WRITE_BURST * WRITE_INTERVAL {
                    sleep_until(paced_until - WRITE_BURST * WRITE_INTERVAL).await;
                }
            }
        }
    }

    /// There is no pause while requests are held, since a free worker then waits for news of whose turn it is.
    async fn pause_if_busy(&self) -> Result<(), Loss> {
        if self.is_busy.load(Relaxed) && !self.fleet()?.peek(|scheduler, _| scheduler.holds_legs()) {
            sleep(BUSY_PAUSE).await;
        }
        Ok(())
    }

    /// Returns whether there was any.
    async fn write_news(&self, writer: &mut Connection) -> Result<bool, Loss> {
        let fleet = self.fleet()?;
        let (orders, updates) = (fleet.orders().take_news(), fleet.peek(|scheduler, _| scheduler.take_updates()));
        self.updates.fetch_add(updates.len(), Relaxed);
        let has_news = !orders.is_empty() || !updates.is_empty();
        if has_news {
            writer.append(&entry::encode(self.id, Kind::News, &Body { orders, updates })).await?;
        }
        Ok(has_news)
    }

    /// Writes all that the replica knows, a worker at a time, with the news in between. Returns where that starts.
    async fn recap(&self, writer: &mut Connection, is_checkpoint: bool) -> Result<Position, Loss> {
        let (first, later) =
            if is_checkpoint { (Kind::CheckpointStart, Kind::CheckpointPart) } else { (Kind::News, Kind::News) };
        let fleet = self.fleet()?;
        let orders = fleet.orders().all();
        let start = writer.append(&entry::encode(self.id, first, &Body { orders, updates: Vec::new() })).await?;
        let endpoints = fleet.members().into_iter();
        let endpoints =
            endpoints.filter_map(|(member, _)| fleet.peek(|scheduler, _| scheduler.recap_endpoint(member.id)));
        for part in endpoints.chain(fleet.peek(|scheduler, now| scheduler.recap_homes(now))) {
            writer.append(&entry::encode(self.id, later, &vec![part].into())).await?;
            self.write_news(writer).await?;
        }
        Ok(start)
    }

    fn fleet(&self) -> Result<Arc<Fleet>, Loss> {
        self.fleet.upgrade().ok_or(Loss::Stopped)
    }
}
