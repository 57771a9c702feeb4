//! A scheduler on its own thread.

use std::mem::take;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use kvloom_model::{Backend, Model};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;

use crate::ahead::Expected;
use crate::config::{EngineConfig, EngineInfo, StartError};
use crate::cores::Cores;
use crate::export::Exported;
use crate::format::KvFormat;
use crate::request::{Generation, Request, SubmitError};
use crate::scheduler::{Scheduler, Stats};
use crate::sequence::Sequence;
use crate::store::KvStore;

/// The most sequences that may wait for their turn.
const MAX_WAITING: usize = 16_384;
/// How often an engine looks again while transfers hold the blocks that it needs, or another model its idle time.
const STARVED_PAUSE: Duration = Duration::from_millis(2);

/// A handle to a running engine. The engine stops when the last one is dropped.
#[derive(Clone)]
pub struct Engine {
    info: EngineInfo,
    format: KvFormat,
    store: Arc<KvStore>,
    desk: Arc<CloseOnDrop>,
}

/// Where the handles and the engine's thread meet.
#[derive(Default)]
struct Desk {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The sequences of each request. They count as waiting.
    arrivals: Vec<Vec<Sequence>>,
    expected: Vec<Expected>,
    /// The callers that wait for a reset of the cache.
    resets: Vec<oneshot::Sender<bool>>,
    stats: Stats,
    closed: bool,
}

impl State {
    fn waiting(&self) -> usize {
        self.stats.waiting + self.arrivals.iter().map(Vec::len).sum::<usize>()
    }
}

/// The handles share one and the thread has one, so each side sees the other go, even by a panic.
struct CloseOnDrop(Arc<Desk>);

impl Engine {
    /// Runs on a back end that `model` makes for it.
    pub fn start(model: Arc<dyn Model>, config: &EngineConfig) -> Result<Self, StartError> {
        let (info, model_info) = (config.resolve(&*model)?, model.info());
        let format = KvFormat::of(&model_info, info.block_size);
        let backend =
            model.backend(config.threads, info.block_size, info.cache_bytes).map_err(StartError::Resources)?;
        let store = KvStore::new(&info, backend.memory());
        let drafter = config.draft.as_ref().map(|draft| draft.start(&info, config.threads)).transpose();
        let scheduler =
            Scheduler::new(info, model_info.isa, store.clone()).with_drafter(drafter.map_err(StartError::Resources)?);
        let desk = Arc::new(Desk::default());
        let theirs = CloseOnDrop(Arc::clone(&desk));
        let (thread, cores) = (thread::Builder::new().name("kvloom-engine".into()), config.cores.clone());
        let spawned = thread.spawn(move || theirs.run(scheduler, backend, &cores));
        spawned.map_err(StartError::Resources)?;
        Ok(Self { info, format, store, desk: Arc::new(CloseOnDrop(desk)) })
    }

    pub fn info(&self) -> &EngineInfo {
        &self.info
    }

    pub fn kv_format(&self) -> &KvFormat {
        &self.format
    }

    pub fn store(&self) -> &Arc<KvStore> {
        &self.store
    }

    /// The figures already count every event that a [`Generation`] has seen.
    pub fn stats(&self) -> Stats {
        let (blocks, state) = (self.store.counts(), self.desk.lock());
        let (waiting, expected) = (state.waiting(), state.stats.expected + state.expected.len());
        Stats { waiting, expected, active_blocks: blocks.active, cached_blocks: blocks.cached, ..state.stats }
    }

    pub fn is_alive(&self) -> bool {
        !self.desk.lock().closed
    }

    /// Queues all the sequences of one client request together and in order, or none of them.
    pub fn submit(&self, requests: Vec<Request>) -> Result<Vec<Generation>, SubmitError> {
        let now = Instant::now();
        let checked = requests.into_iter().map(|request| Sequence::new(request, &self.info, now));
        let (sequences, generations): (Vec<_>, Vec<_>) = checked.collect::<Result<_, _>>()?;
        let mut state = self.desk.lock();
        if state.closed {
            return Err(SubmitError::Stopped);
        }
        if state.waiting() + sequences.len() > MAX_WAITING {
            return Err(SubmitError::Overloaded);
        }
        state.arrivals.push(sequences);
        drop(state);
        self.desk.0.changed.notify_one();
        Ok(generations)
    }

    /// Computes the whole blocks of a prompt in idle time, if there is any soon. See [`Expected::new`].
    pub fn work_ahead(&self, request: Request) -> Result<Option<UnboundedReceiver<Exported>>, SubmitError> {
        self.expect(Expected::new(request, &self.info, Instant::now())?)
    }

    /// Computes a span in idle time, whenever there is some. See [`Expected::span`].
    pub fn warm_span(&self, request: Request) -> Result<Option<UnboundedReceiver<Exported>>, SubmitError> {
        self.expect(Expected::span(request, &self.info, Instant::now())?)
    }

    fn expect<T>(&self, (expected, exports): (Expected, T)) -> Result<T, SubmitError> {
        let mut state = self.desk.lock();
        if state.closed {
            return Err(SubmitError::Stopped);
        }
        state.expected.push(expected);
        drop(state);
        self.desk.0.changed.notify_one();
        Ok(exports)
    }

    /// Has [`Scheduler::reset_cache`] run before the next step. It gives false if the engine has stopped.
    pub async fn reset_cache(&self) -> bool {
        let (caller, is_empty) = oneshot::channel();
        {
            let mut state = self.desk.lock();
            if state.closed {
                return false;
            }
            state.resets.push(caller);
        }
        self.desk.0.changed.notify_one();
        is_empty.await.unwrap_or(false)
    }
}

impl CloseOnDrop {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(self, mut scheduler: Scheduler, mut backend: Box<dyn Backend>, cores: &Cores) {
        loop {
            let nothing_to_do = |state: &mut State| {
                scheduler.is_idle()
                    && state.arrivals.is_empty()
                    && state.expected.is_empty()
                    && state.resets.is_empty()
                    && !state.closed
            };
            let mut state =
                self.0.changed.wait_while(self.lock(), nothing_to_do).unwrap_or_else(PoisonError::into_inner);
            if state.closed {
                return;
            }
            take(&mut state.arrivals).into_iter().for_each(|sequences| scheduler.add(sequences));
            take(&mut state.expected).into_iter().for_each(|prompt| scheduler.expect(prompt));
            take(&mut state.resets).into_iter().for_each(|caller| _ = caller.send(scheduler.reset_cache()));
            state.stats = scheduler.stats();
            drop(state);
            let turn = if scheduler.has_sequences() { Some(cores.take()) } else { cores.take_if_idle() };
            let ran = turn.is_some_and(|_turn| scheduler.step(&mut *backend, Instant::now()));
            self.lock().stats = scheduler.stats();
            scheduler.send_events();
            if !ran && !scheduler.is_idle() {
                thread::sleep(STARVED_PAUSE);
            }
        }
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        let mut state = self.lock();
        state.closed = true;
        state.arrivals.clear();
        state.expected.clear();
        state.resets.clear();
        self.0.changed.notify_one();
    }
}
