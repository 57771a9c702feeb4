//! Ends every wait on a worker: after a long silence, or sooner if its health checks show that it has failed.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http_body::{Frame, SizeHint};
use humantime::format_duration;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;
use tokio::time::{Instant, Sleep, sleep};

use crate::upstream::SendError;

const FROZEN: &str = "it has stopped answering";

/// How long a worker may send nothing. `Duration::MAX` is no limit.
#[derive(Clone, Copy, Debug)]
pub struct ReplyTimeouts {
    /// The limit from a request to its reply's first byte of body. It covers a prefill, and all of an unstreamed reply.
    pub first_byte: Duration,
    /// The limit from one byte of the body to the next. It is never taken to be longer than `first_byte`.
    pub stall: Duration,
}

impl ReplyTimeouts {
    pub const NONE: Self = Self { first_byte: Duration::MAX, stall: Duration::MAX };
}

impl Default for ReplyTimeouts {
    fn default() -> Self {
        Self { first_byte: Duration::from_secs(3600), stall: Duration::from_secs(600) }
    }
}

/// Which of a failed worker's exchanges to end.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cut {
    /// Replies that have begun end if they have been silent for this long.
    pub silent_for: Duration,
    /// Whether those that have not begun end too. A worker that is shutting down may yet answer them.
    pub unanswered: bool,
}

/// What the exchanges with one worker share.
#[derive(Debug)]
pub struct Lifeline {
    cuts: Arc<Notify>,
    last_cut: Mutex<Cut>,
    epoch: Instant,
    /// Microseconds from `epoch` to the last bytes of a good reply to a client's request, or 0.
    last_delivery: AtomicU64,
}

impl Lifeline {
    pub fn new() -> Arc<Self> {
        let (cuts, last_cut, last_delivery) = Default::default();
        Arc::new(Self { cuts, last_cut, epoch: Instant::now(), last_delivery })
    }

    pub fn cut(&self, cut: Cut) {
        *self.last_cut.lock() = cut;
        self.cuts.notify_waiters();
    }

    /// Whether the worker has sent any of a good reply to a client's request since `then`.
    pub fn has_delivered_since(&self, then: Instant) -> bool {
        self.last_delivery.load(Relaxed) > self.micros(then)
    }

    fn micros(&self, time: Instant) -> u64 {
        time.duration_since(self.epoch).as_micros() as u64
    }

    /// Runs `exchange`, and then its reply's body, under `timeouts` and the cuts. `is_work` is false for a probe, whose
    /// reply is no delivery.
    pub async fn hold(
        self: &Arc<Self>,
        timeouts: ReplyTimeouts,
        is_work: bool,
        exchange: impl Future<Output = Result<Response, SendError>>,
    ) -> Result<Response, SendError> {
        let mut wait = Wait {
            lifeline: self.clone(),
            timeouts,
            cut: Box::pin(self.cuts.clone().notified_owned()),
            timer: Box::pin(sleep(timeouts.first_byte)),
            has_new_bytes: false,
            silent_since: None,
        };
        let reply = tokio::select! {
            biased;
            sent = exchange => sent?,
            cause = std::future::poll_fn(|cx| wait.poll_end(cx)) => return Err(SendError::Failed(cause)),
        };
        let delivers = is_work && reply.status().is_success();
        Ok(reply.map(|body| Body::new(HeldBody { body, wait, delivers })))
    }
}

/// One exchange's wait for its next bytes.
struct Wait {
    lifeline: Arc<Lifeline>,
    timeouts: ReplyTimeouts,
    cut: Pin<Box<OwnedNotified>>,
    timer: Pin<Box<Sleep>>,
    has_new_bytes: bool,
    /// `None` until the reply's body has begun.
    silent_since: Option<Instant>,
}

impl Wait {
    fn limit(&self) -> Duration {
        let ReplyTimeouts { first_byte, stall } = self.timeouts;
        if self.silent_since.is_some() { stall.min(first_byte) } else { first_byte }
    }

    /// Resolves with the reason to wait no longer.
    fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<String> {
        // The silence starts when more bytes are asked for, so that a slow client does not count against the worker.
        if std::mem::take(&mut self.has_new_bytes) {
            let now = *self.silent_since.insert(Instant::now());
            now.checked_add(self.limit()).inspect(|&deadline| self.timer.as_mut().reset(deadline));
        }
        if self.timer.as_mut().poll(cx).is_ready() {
            return Poll::Ready(format!("it timed out after sending nothing for {}", format_duration(self.limit())));
        }
        loop {
            ready!(self.cut.as_mut().poll(cx));
            self.cut.set(self.lifeline.cuts.clone().notified_owned());
            let cut = *self.lifeline.last_cut.lock();
            if self.silent_since.map_or(cut.unanswered, |since| since.elapsed() >= cut.silent_for) {
                return Poll::Ready(FROZEN.to_owned());
            }
        }
    }
}

struct HeldBody {
    body: Body,
    wait: Wait,
    /// Whether its bytes show that the worker is alive.
    delivers: bool,
}

impl http_body::Body for HeldBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) else {
            return self.wait.poll_end(cx).map(|cause| Some(Err(axum::Error::new(cause))));
        };
        self.wait.has_new_bytes = true;
        if self.delivers && matches!(frame, Some(Ok(_))) {
            self.wait.lifeline.last_delivery.store(self.wait.lifeline.micros(Instant::now()), Relaxed);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
