//! Searches the model for the smallest fleet that meets the targets, and holds the model against what happens.

use super::meter::{Demand, Sample};
use super::model::{CATCH_UP, Model};
use super::traffic::{Traffic, idle_time};
use crate::{Role, Seconds, Tokens};

/// The share of the permitted late requests that the model may plan for. The rest is for what it cannot foresee.
const PLANNED: f64 = 0.9;
/// If even a fleet without limit would leave more late than that, the plan is within this share of its best.
const NEAR_BEST: f64 = 0.25;
/// The most of a worker's time, memory or slots that is planned for, whatever the targets allow.
const MAX_FULLNESS: f64 = 0.9;
/// Few requests are late until the strain is almost 1, and then all are. So a fleet that does better than the model says
/// is not shrunk past this strain.
const MAX_STRAIN: f64 = 0.85;
/// Where no reply has told its length, a token is taken to last half of its target, and at least this long.
const FASTEST_GUESS: Seconds = 1e-4;
/// The trend may add at most this share to the rate.
const MAX_GROWTH: f64 = 0.5;
/// Until it has watched the traffic for this long, the sizer does not ask for fewer workers than there are.
const SETTLING: Seconds = 120.0;
/// The search ends within this factor of the answer, and at this size.
const PRECISION: f64 = 1.005;
const MAX_SIZE: f64 = 100_000.0;

/// Bounds on what an endpoint counts for in the model.
const EFFICIENCIES: (f64, f64) = (0.4, 1.6);
/// The efficiency's logarithm moves by the error in the late share, up to `MAX_ERROR`, in `LEARNING_TIME`. A late
/// share is believed only as far as there was a leg for each second.
const MAX_ERROR: f64 = 0.15;
const LEARNING_TIME: Seconds = 75.0;
/// The time constant with which it returns to 1 while nothing is learned.
const FORGETTING_TIME: Seconds = 7200.0;
/// A predicted late share that counts as an overload. Its late requests teach nothing, until they have had time to end.
const OVERLOAD: f64 = 0.3;
const RECOVERY: Seconds = 90.0;

/// What the operator wants of a fleet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScalingGoal {
    /// The time to the first token, and the mean time for each later one, within which a request is good.
    pub ttft: Seconds,
    pub tpot: Seconds,
    /// The share of requests that should be good.
    pub attainment: f64,
    /// From asking for a worker to its first request. A rising load is sized for that far ahead.
    pub startup: Seconds,
}

impl Default for ScalingGoal {
    fn default() -> Self {
        Self { ttft: 5.0, tpot: 0.1, attainment: 0.9, startup: 120.0 }
    }
}

impl ScalingGoal {
    /// A split request's first token is its prefill leg's to answer for, but for the time that it was held before.
    fn is_missed_by(&self, sample: &Sample) -> bool {
        let writing = sample.later_tokens.map_or(Seconds::INFINITY, |tokens| tokens as f64 * self.tpot);
        match sample.first_token {
            Some(first_token) => {
                let wait = sample.held + sample.cached.map_or(0.0, |_| first_token);
                wait > self.ttft || sample.later_tokens != Some(0) && sample.writing() > writing
            }
            None => sample.held + sample.duration > self.ttft + writing,
        }
    }
}

/// What one role needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Need {
    pub role: Role,
    endpoints: f64,
    /// The tokens of the conversations that are running, waiting or between two turns.
    pub working_set: Tokens,
}

impl Need {
    /// For workers that each have so many endpoints, one for each rank. It is at least 1.
    pub fn workers(&self, ranks: f64) -> usize {
        ((self.endpoints / ranks - 1e-9).ceil() as usize).max(1)
    }
}

/// Turns a scheduler's [`Demand`] into [`Need`]s. It learns between calls, which may come at any interval.
#[derive(Debug)]
pub struct Sizer {
    goal: ScalingGoal,
    /// When it was first called.
    started: Option<Seconds>,
    calibrations: [Calibration; 3],
}

/// How the model of one role has fared.
#[derive(Clone, Copy, Debug)]
struct Calibration {
    /// How many of the model's endpoints a real one is worth.
    efficiency: f64,
    reviewed: Seconds,
    overloaded: Seconds,
}

impl Sizer {
    pub fn new(goal: ScalingGoal) -> Self {
        let never = Seconds::NEG_INFINITY;
        Self {
            goal,
            started: None,
            calibrations: [Calibration { efficiency: 1.0, reviewed: never, overloaded: never }; 3],
        }
    }

    /// The roles that have traffic share the permitted late requests equally.
    pub fn review(&mut self, demands: &[Demand]) -> Vec<Need> {
        let busy_roles = demands.iter().filter(|demand| demand.rate.watched.is_some()).count().max(1);
        let permitted = PLANNED * (1.0 - self.goal.attainment) / busy_roles as f64;
        demands.iter().map(|demand| self.need(demand, permitted)).collect()
    }

    fn need(&mut self, demand: &Demand, permitted: f64) -> Need {
        let Demand { role, now, rate, serving, running, held, .. } = *demand;
        let (started, present) = (*self.started.get_or_insert(now), running as f64 + held as f64);
        let traffic = Traffic::of(demand, FASTEST_GUESS.max(self.goal.tpot / 2.0)).filter(|_| rate.level > 0.0);
        let is_known = traffic.is_some() || present == 0.0;
        let least = if is_known && rate.watched.unwrap_or(now - started) >= SETTLING { 0.0 } else { serving as f64 };
        let Some(traffic) = traffic else {
            return Need { role, endpoints: least.max(demand.backlog / CATCH_UP).min(MAX_SIZE), working_set: 0 };
        };

        let (model, calibration) = (Model::new(demand, &traffic, &self.goal), &mut self.calibrations[role as usize]);
        calibration.learn(demand, &model, &self.goal);
        let growth = (rate.trend * self.goal.startup).clamp(0.0, MAX_GROWTH * rate.level);
        let planned = plan(&model, rate.level + growth, permitted);
        let safe = smallest(|size| model.strain(&model.solve(size, rate.level + growth)) <= MAX_STRAIN);
        let size = (planned / calibration.efficiency).max(planned.min(safe));
        let idle: f64 = traffic.idle.iter().enumerate().map(|(class, idle)| idle.tokens * idle_time(class)).sum();
        Need {
            role,
            endpoints: size.max(least),
            working_set: (present * traffic.own_tokens + rate.level * idle) as Tokens,
        }
    }
}

/// The size at which the model leaves few enough legs late.
fn plan(model: &Model, rate: f64, permitted: f64) -> f64 {
    let best = model.late_share(&model.solve(100.0 * MAX_SIZE, rate));
    let aim = permitted.max(best + NEAR_BEST * permitted.max(0.001));
    smallest(|size| {
        let state = model.solve(size, rate);
        state.fullness <= MAX_FULLNESS && model.late_share(&state) <= aim
    })
}

/// By bisection. A larger fleet is taken to do no worse.
fn smallest(is_enough: impl Fn(f64) -> bool) -> f64 {
    let (mut failed, mut passed) = (EFFICIENCIES.0, MAX_SIZE);
    while passed > failed * PRECISION {
        let size = (failed * passed).sqrt();
        if is_enough(size) {
            passed = size;
        } else {
            failed = size;
        }
    }
    passed
}

impl Calibration {
    /// Compares the legs that have ended since the last review with what the model says of today's fleet.
    fn learn(&mut self, demand: &Demand, model: &Model, goal: &ScalingGoal) {
        let Demand { now, rate, serving, .. } = *demand;
        let reviewed = std::mem::replace(&mut self.reviewed, now);
        let (mut legs, mut late) = (0.0, 0.0);
        for sample in demand.samples.iter().rev().take_while(|sample| sample.ended > reviewed) {
            legs += sample.weight;
            late += if goal.is_missed_by(sample) { sample.weight } else { 0.0 };
        }
        let predicted = model.late_share(&model.solve(self.efficiency * serving.max(1) as f64, rate.level));
        if predicted > OVERLOAD || serving == 0 || rate.watched.is_none_or(|watched| watched < SETTLING) {
            self.overloaded = now;
        }
        let error = if legs > 0.0 { late / legs - predicted } else { 0.0 };
        let error = error.clamp(-MAX_ERROR, if now < self.overloaded + RECOVERY { 0.0 } else { MAX_ERROR });
        let passed = now - reviewed;
        let learned = self.efficiency.ln() * (-passed / FORGETTING_TIME).exp()
            - error * passed.min(legs).min(LEARNING_TIME) / LEARNING_TIME;
        self.efficiency = learned.exp().clamp(EFFICIENCIES.0, EFFICIENCIES.1);
    }
}
