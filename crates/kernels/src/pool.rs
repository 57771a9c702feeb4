//! A fork-join pool for jobs that last microseconds.
//!
//! Each thread starts on its own contiguous range of tasks, so that it streams through memory, and then steals from
//! the ends of the others'. A job waits only for the helpers that joined it, so one that the system has descheduled
//! holds nobody up. Threads are not pinned: several engines may share a machine.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io};

/// A waiting thread spins this many times before it starts to offer its core to others.
const SPINS: u32 = 500;
/// A helper with no job for this long sleeps. It is longer than the pause between two steps of an engine.
const PATIENCE: Duration = Duration::from_millis(1);

/// `Board::state` is the job's number × `JOB`, plus `OPEN` while helpers may join, plus the helpers inside.
const JOB: u64 = 1 << 32;
const OPEN: u64 = 1 << 31;

type Task<'a> = dyn Fn(usize) + Sync + 'a;

/// Runs one job at a time on the calling thread and its helpers.
pub struct Pool {
    board: Arc<Board>,
    helpers: Vec<JoinHandle<()>>,
}

#[repr(align(128))]
struct Board {
    state: AtomicU64,
    /// Written only while no job is open and no helper is inside.
    task: UnsafeCell<&'static Task<'static>>,
    ranges: Box<[TaskRange]>,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

// SAFETY: `state` orders every access to `task`.
unsafe impl Sync for Board {}
// SAFETY: the task is `Sync`, so a reference to it may move between threads.
unsafe impl Send for Board {}

/// The tasks that a thread has left: the first in the high half, the end in the low half.
#[repr(align(128))]
struct TaskRange(AtomicU64);

impl TaskRange {
    fn take(&self, own: bool) -> Option<usize> {
        let shrink = |range: u64| (range >> 32 < range % JOB).then(|| if own { range + JOB } else { range - 1 });
        let range = self.0.fetch_update(Relaxed, Relaxed, shrink).ok()?;
        Some(if own { range >> 32 } else { range % JOB - 1 } as usize)
    }
}

impl Pool {
    /// The cores that this process may use, after its affinity mask and its cgroup's CPU quota.
    pub fn default_threads() -> usize {
        thread::available_parallelism().map_or(1, usize::from)
    }

    /// A pool of `threads` threads, the caller's included.
    pub fn new(threads: usize) -> io::Result<Self> {
        let board = Arc::new(Board {
            state: AtomicU64::new(0),
            task: UnsafeCell::new(&|_| {}),
            ranges: (0..threads.max(1)).map(|_| TaskRange(AtomicU64::new(0))).collect(),
            sleepers: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        });
        let mut pool = Self { board, helpers: Vec::new() };
        for index in 1..threads {
            let board = Arc::clone(&pool.board);
            pool.helpers.push(thread::Builder::new().name("kvloom-compute".into()).spawn(move || board.help(index))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.board.ranges.len()
    }

    /// Calls `task` once with each of `0..tasks`, and returns when all have ended. Panics if a task did.
    pub fn run(&mut self, tasks: usize, task: &Task<'_>) {
        if tasks <= 1 || self.helpers.is_empty() {
            return (0..tasks).for_each(task);
        }
        let board = &*self.board;
        let (tasks, threads) = (u64::from(u32::try_from(tasks).expect("too many tasks")), self.threads() as u64);
        for (index, range) in (0..).zip(&board.ranges) {
            let start = |index: u64| (index * tasks).div_ceil(threads);
            range.0.store(start(index) << 32 | start(index + 1), Relaxed);
        }
        // SAFETY: no helper is inside between jobs, and none still is when this returns, so the borrow is long enough.
        unsafe { *board.task.get() = std::mem::transmute::<&Task<'_>, &'static Task<'static>>(task) };
        board.state.fetch_add(JOB | OPEN, SeqCst);
        if board.sleepers.load(SeqCst) > 0 {
            self.wake();
        }
        board.work(0, task);
        board.state.fetch_and(!OPEN, AcqRel);
        while !spin_until(|| board.state.load(Acquire).is_multiple_of(JOB)) {}
        if board.panicked.load(Relaxed) {
            board.panicked.store(false, Relaxed);
            panic!("a task of the thread pool panicked");
        }
    }

    fn wake(&self) {
        self.helpers.iter().for_each(|helper| helper.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, SeqCst);
        self.board.state.fetch_add(JOB, SeqCst);
        self.wake();
        for helper in self.helpers.drain(..) {
            // Helpers catch their tasks' panics, so there is no error to see.
            let _ = helper.join();
        }
    }
}

impl Board {
    fn help(&self, index: usize) {
        let mut seen = 0;
        while !self.closed.load(SeqCst) {
            let posted = || self.state.load(SeqCst) / JOB != seen;
            if !spin_until(posted) {
                self.sleepers.fetch_add(1, SeqCst);
                while !posted() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
            let joined = self.state.fetch_update(Acquire, Acquire, |state| (state & OPEN != 0).then_some(state + 1));
            let (Ok(state) | Err(state)) = joined;
            seen = state / JOB;
            if joined.is_ok() {
                // SAFETY: this helper is inside, so the task is alive and nobody replaces it.
                self.work(index, unsafe { *self.task.get() });
                self.state.fetch_sub(1, Release);
            }
        }
    }

    fn work(&self, index: usize, task: &Task<'_>) {
        let drain = || {
            for owner in (index..self.ranges.len()).chain(0..index) {
                while let Some(next) = self.ranges[owner].take(owner == index) {
                    task(next);
                }
            }
        };
        if catch_unwind(AssertUnwindSafe(drain)).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

/// Waits without sleeping. Returns false if patience ran out first.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        hint::spin_loop();
    }
    let began = Instant::now();
    while !ready() {
        if began.elapsed() > PATIENCE {
            return false;
        }
        thread::yield_now();
    }
    true
}
