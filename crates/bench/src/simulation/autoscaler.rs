//! A model of Kubernetes' HorizontalPodAutoscaler on an external metric, and the metrics that it may follow.

use std::collections::VecDeque;
use std::fmt;
use std::str::FromStr;

use kvloom_route::{ScalingGoal, Seconds};

/// Kubernetes' defaults: how often it decides, the change that it ignores, and the most pods that it adds at once,
/// unless doubling them is more.
pub(super) const SYNC_PERIOD: Seconds = 15.0;
const TOLERANCE: f64 = 0.1;
const MAX_ADDED: usize = 4;
/// A queue's length is averaged over so many readings, one a second.
const AVERAGED: usize = 60;

/// Sizes each role of a simulated fleet.
#[derive(Clone, Copy, Debug)]
pub struct Autoscaler {
    pub signal: Signal,
    /// Its `startup` is also the time that a simulated worker takes to start.
    pub goal: ScalingGoal,
    /// Bounds on each role's workers. Invariant: `1 <= min_workers <= max_workers`.
    pub min_workers: usize,
    pub max_workers: usize,
    /// A role shrinks only to the largest size that was wanted within this time.
    pub scale_down_window: Seconds,
}

/// The metric that an autoscaler follows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Signal {
    /// The routers' `kvloom_router_workers_needed`.
    Kvloom,
    /// A worker for every so many requests that wait, in the routers or in the workers.
    Queue(f64),
    /// A worker for every so many requests that wait or run.
    InFlight(f64),
}

#[derive(Debug, thiserror::Error)]
#[error("it must be kvloom, queue=N or in-flight=N, where N is the requests for each worker, from 0.0001 to 1000000")]
pub struct UnknownSignal;

impl FromStr for Signal {
    type Err = UnknownSignal;

    fn from_str(text: &str) -> Result<Self, UnknownSignal> {
        let threshold = |text: &str| text.parse().ok().filter(|each| (1e-4..=1e6).contains(each)).ok_or(UnknownSignal);
        match text.split_once('=') {
            None if text == "kvloom" => Ok(Self::Kvloom),
            Some(("queue", each)) => threshold(each).map(Self::Queue),
            Some(("in-flight", each)) => threshold(each).map(Self::InFlight),
            _ => Err(UnknownSignal),
        }
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kvloom => write!(f, "kvloom"),
            Self::Queue(each) => write!(f, "queue={each}"),
            Self::InFlight(each) => write!(f, "in-flight={each}"),
        }
    }
}

/// What the autoscaler of one role remembers.
#[derive(Default)]
pub(super) struct Controller {
    /// The latest readings of the signal, in workers.
    readings: VecDeque<f64>,
    /// The sizes that were wanted within the scale-down window, oldest first.
    wanted: VecDeque<(Seconds, usize)>,
}

impl Controller {
    /// Takes in a reading of a signal that is averaged, and returns the mean.
    pub(super) fn average(&mut self, reading: f64) -> f64 {
        self.readings.truncate(AVERAGED - 1);
        self.readings.push_front(reading);
        self.readings.iter().sum::<f64>() / self.readings.len() as f64
    }

    /// The new size of a role that has `current` workers, starting ones included, when the signal asks for `needed`.
    pub(super) fn decide(&mut self, now: Seconds, scaler: &Autoscaler, current: usize, needed: f64) -> usize {
        if self.wanted.is_empty() {
            self.wanted.push_back((now, current));
        }
        let is_near = (needed / current as f64 - 1.0).abs() <= TOLERANCE;
        let wanted = if is_near { current } else { needed.ceil() as usize };
        self.wanted.retain(|&(time, _)| time > now - scaler.scale_down_window);
        self.wanted.push_back((now, wanted));
        let most = self.wanted.iter().map(|&(_, size)| size).max().unwrap_or(wanted);
        let size = current.clamp(wanted, most).min(current + current.max(MAX_ADDED));
        size.clamp(scaler.min_workers, scaler.max_workers)
    }
}
