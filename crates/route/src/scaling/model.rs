//! What a fleet of some size would make of the traffic.
//!
//! ```text
//! retention: running tokens + rate × Σ tokens × min(idle time, retention) = size × cache      a hit if idle for less
//! prefill  = rate × prefill time with those hits ÷ size                                       a share of the time
//! decode   = rate × what a reply adds to its steps ÷ size                                     a share of the time
//! pace     = an empty step ÷ (1 − prefill − decode)                                           the time for a token
//! ```
//!
//! A leg is late if its wait and its own prefill pass the first target, or if the prompts that stall its reply leave
//! too little time for its steps. Both are chances, which grow with the shares and with the length of prompts.
//!
//! Agents send their next request only after a reply, so a slow fleet sees less than it would be offered if it were
//! fast. The rate is scaled by the ratio of the time that a turn takes now to the time that it would take.

use super::meter::Demand;
use super::sizer::ScalingGoal;
use super::traffic::{IDLE_CLASSES, Leg, Traffic, idle_time};
use crate::Seconds;

/// The share of the fleet's caches that acts as one cache. The rest goes to copies and to uneven filling.
const POOLED_SHARE: f64 = 0.85;
/// How sharply the chance of a hit falls as the idle time passes the retention.
const SHARPNESS: i32 = 4;
/// The prefill and the requests that wait now should be worked off in this time.
pub(super) const CATCH_UP: Seconds = 120.0;
/// The pace is taken to stop growing at this share of a worker's time, so that the equations always have a solution.
const SATURATION: f64 = 0.97;
/// A batch's cost strays by this share over the length of a reply.
const BATCH_NOISE: f64 = 0.1;
/// A conversation that lasts much longer than this holds back its requests when the fleet is slow. Shorter ones are
/// soon replaced by new ones, which come at their own rate.
const CLOSED_LOOP: Seconds = 120.0;
/// Bounds on the share of later turns, and on the factor by which the rate is scaled.
const MAX_TURN_SHARE: f64 = 0.98;
const RATE_FACTORS: (f64, f64) = (0.5, 8.0);
const ROUNDS: usize = 8;

pub(super) struct Model<'a> {
    demand: &'a Demand,
    traffic: &'a Traffic,
    goal: &'a ScalingGoal,
    /// The prefill of a leg that the workers do now, and that the retention does not explain.
    wasted: Seconds,
}

/// The steady state of a fleet.
#[derive(Clone, Copy, Debug)]
pub(super) struct State {
    size: f64,
    /// The chance of a hit after each class of idle time.
    hits: [f64; IDLE_CLASSES],
    /// The mean prefill of a leg.
    prefill_time: Seconds,
    /// The shares of a worker's time.
    prefill: f64,
    decode: f64,
    /// The most used of a worker's time, memory and slots, with the backlog. At 1, the queue grows.
    pub fullness: f64,
}

impl<'a> Model<'a> {
    pub(super) fn new(demand: &'a Demand, traffic: &'a Traffic, goal: &'a ScalingGoal) -> Self {
        let model = Self { demand, traffic, goal, wasted: 0.0 };
        let expected = model.solve(demand.serving.max(1) as f64, demand.rate.level).prefill_time;
        Self { wasted: (traffic.done_prefill - expected).max(0.0), ..model }
    }

    /// For `size` endpoints, and the legs a second that today's fleet would see.
    pub(super) fn solve(&self, size: f64, seen_rate: f64) -> State {
        let Self { demand: Demand { capacity, held, backlog, .. }, traffic, goal, wasted } = *self;
        let slowest = goal.tpot.max(traffic.step.fixed);
        let (mut pace, mut prefill_time) = (traffic.step.fixed, traffic.least_prefill);
        let mut round = || {
            let duration = capacity.base + prefill_time + traffic.later_tokens * pace;
            let rate = seen_rate * self.rate_factor(duration);
            let running = rate * (traffic.own_tokens * prefill_time + traffic.own_token_steps * pace);
            let retention = self.retention((POOLED_SHARE * size * capacity.cache - running) / rate);
            let hits = std::array::from_fn(|class| 1.0 / (1.0 + (idle_time(class) / retention).powi(SHARPNESS)));
            let missed: Seconds = traffic.idle.iter().zip(hits).map(|(class, hit)| (1.0 - hit) * class.saved).sum();
            prefill_time = prefill_time.midpoint(traffic.least_prefill + missed + wasted);
            let prefill = rate * prefill_time / size;
            let decode = rate * traffic.batch_steps * traffic.step.per_batch / size;
            pace = pace.midpoint(slowest.min(traffic.step.fixed / (1.0 - (prefill + decode).min(SATURATION))));

            let time = prefill + decode + backlog / CATCH_UP / size;
            let requests = (rate + *held as f64 / CATCH_UP) * duration;
            let slots = capacity.max_in_flight.map_or(0.0, |slots| requests / (slots as f64 * size));
            let fullness = time.max(slots).max(running / (capacity.memory * size));
            State { size, hits, prefill_time, prefill, decode, fullness }
        };
        (1..ROUNDS).for_each(|_| _ = round());
        round()
    }

    /// As [`State::fullness`], but of the time that is left once replies have had their steps at the target's pace.
    /// At 1, nearly every reply is late.
    pub(super) fn strain(&self, state: &State) -> f64 {
        let steps = if self.traffic.later_tokens < 1.0 { 0.0 } else { self.traffic.step.fixed / self.goal.tpot };
        state.fullness.max((state.prefill + state.decode) / (1.0 - steps).max(f64::MIN_POSITIVE))
    }

    /// The share of legs that miss a target.
    pub(super) fn late_share(&self, state: &State) -> f64 {
        if state.fullness >= 1.0 {
            return 1.0;
        }
        let outcomes = |leg: &Leg| {
            let (hit, (warm, cold)) = (state.hits[leg.idle_class], leg.prefill.unwrap_or_default());
            [(hit, warm), (1.0 - hit, cold)]
        };
        // The length of the prefill that is under way at a random moment of prefill.
        let (mut sum, mut squares) = (f64::MIN_POSITIVE, f64::MIN_POSITIVE);
        for leg in &self.traffic.legs {
            for (chance, time) in outcomes(leg) {
                (sum, squares) = (sum + leg.share * chance * time, squares + leg.share * chance * time * time);
            }
        }
        let stall = squares / sum;
        let late = |leg: &Leg| {
            let first = leg.prefill.map_or(0.0, |(_, cold)| {
                let ([(hit, warm), _], is_bound) = (outcomes(leg), cold > self.goal.ttft);
                hit * self.late_first(state, stall, warm, is_bound)
                    + (1.0 - hit) * self.late_first(state, stall, cold, false)
            });
            1.0 - (1.0 - first) * (1.0 - self.late_later(state, stall, leg.later_tokens))
        };
        self.traffic.legs.iter().map(|leg| leg.share * late(leg)).sum()
    }

    /// The chance that a prompt of this `prefill` waits too long. One that `is_bound` to its cache has one worker to
    /// wait for. Any other has the best of several, though not of all, since a short wait is cheaper than a miss.
    fn late_first(&self, state: &State, stall: Seconds, prefill: Seconds, is_bound: bool) -> f64 {
        let slack = self.goal.ttft - self.demand.capacity.base - prefill;
        if slack <= 0.0 {
            return 1.0;
        }
        let choices = if is_bound { 1.0 } else { state.size.sqrt().max(1.0) };
        (state.prefill * (-2.0 * slack * (1.0 - state.prefill) / stall).exp()).powf(choices)
    }

    /// The chance that prompts take so much of the time that a reply of so many `tokens` is too slow.
    fn late_later(&self, state: &State, stall: Seconds, tokens: f64) -> f64 {
        if tokens < 1.0 {
            return 0.0;
        }
        let (State { prefill, decode, .. }, allowed) = (*state, tokens * self.goal.tpot);
        let slack = allowed * (1.0 - prefill - decode) - tokens * self.traffic.step.fixed;
        // The router sends each prompt to a worker that has none, which spaces a worker's stalls out. And however long a
        // stall is, it takes no more than the whole of a reply.
        let stall = 1.0 / (1.0 / (stall * (1.0 - prefill).powi(2)) + 2.0 / allowed);
        let variance =
            allowed * prefill * (1.0 - prefill) * stall + (BATCH_NOISE * allowed * (prefill + decode)).powi(2);
        // The logistic curve that is nearest to the normal one.
        1.0 / (1.0 + (1.7 * slack / variance.sqrt().max(1e-9)).exp())
    }

    /// How long idle tokens stay cached, if there is `room` for so many token-seconds for each leg.
    fn retention(&self, room: f64) -> Seconds {
        let Traffic { idle, new_tokens, .. } = self.traffic;
        let (mut room, mut time) = (room.max(1e-9), 0.0);
        let mut kept = new_tokens.max(1.0) + idle.iter().map(|class| class.tokens).sum::<f64>();
        for (class, reused) in idle.iter().enumerate() {
            let needed = kept * (idle_time(class) - time);
            if needed >= room {
                break;
            }
            (room, time, kept) = (room - needed, idle_time(class), kept - reused.tokens);
        }
        time + room / kept
    }

    /// By how much the rate would change if a leg took `duration`.
    fn rate_factor(&self, duration: Seconds) -> f64 {
        let Self { demand, traffic, .. } = *self;
        let share = traffic.turn_share.min(MAX_TURN_SHARE);
        let turn = traffic.pause + duration;
        let lifetime = turn / (1.0 - share);
        let closed = share * lifetime / (lifetime + CLOSED_LOOP);
        let turn_now = traffic.pause + traffic.duration + demand.held as f64 / demand.rate.level.max(1e-9);
        (1.0 + closed * (turn_now / turn.max(1e-9) - 1.0)).clamp(RATE_FACTORS.0, RATE_FACTORS.1)
    }
}
