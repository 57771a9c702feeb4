//! Times an endpoint picker's choice among 1,000 endpoints, with kvloom's policy and with llm-d's default scorers.
//!
//! Every endpoint holds the system prompt and some conversations, half of the requests are second turns, and 500 are
//! in flight. The time is from a job's submission to its decision, with the accounts and the index brought up to date.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use kvloom_route::profiles::{Handler, Job, Labels, Plan, Profile, Scheduler, Scorer, Subset};
use kvloom_route::{Demand, Ending, PromptBuilder, PromptKind};

const ENDPOINTS: u32 = 1000;
const IN_FLIGHT: usize = 500;
const WARM_UP: u32 = 5000;
const CONVERSATIONS: u32 = 7000;

/// A system prompt of 1,000 tokens, and turns of 500.
fn job(conversation: u32, turns: u32) -> Job {
    let mut builder = PromptBuilder::new(PromptKind::Conversation, "model", "");
    (0..1000).for_each(|token| builder.token(token));
    for _ in 0..turns {
        builder.end_message();
        (0..500).for_each(|token| builder.token(conversation * 500 + token));
    }
    builder.end_message();
    let demand = Demand { prompt: builder.finish(), model: Some("model".into()), streamed: true, ..Demand::default() };
    Job { demand: Arc::new(demand), ..Job::default() }
}

/// In microseconds, in order.
fn times(plan: Plan) -> Vec<f64> {
    let (mut scheduler, mut rng) = (Scheduler::new(plan, 0), fastrand::Rng::with_seed(0));
    let address = |number: u32| format!("10.0.0.1:{}", number % ENDPOINTS);
    for number in 0..ENDPOINTS {
        let id = scheduler.add(0.0, number.to_string(), address(number), Labels::new());
        let readings = &mut scheduler.pod_mut(id).expect("it has just been added").readings;
        (readings.waiting, readings.kv_usage) = (rng.u8(..4).into(), rng.f64() / 2.0);
    }
    let (mut running, mut times, mut now) = (VecDeque::new(), Vec::new(), 0.0);
    for conversation in 0..CONVERSATIONS {
        let is_timed = conversation >= WARM_UP;
        let first = Job { subset: (!is_timed).then(|| Subset::new([&*address(conversation)])), ..job(conversation, 1) };
        for job in [first].into_iter().chain(is_timed.then(|| job(rng.u32(..WARM_UP), 2))) {
            let started = Instant::now();
            let id = scheduler.submit(now, job);
            assert!(matches!(scheduler.poll(now), Some((_, Ok(_)))));
            times.extend(is_timed.then(|| started.elapsed().as_secs_f64() * 1e6));
            now += 0.1;
            scheduler.first_token(now, id);
            running.push_back(id);
            running
                .drain(..running.len().saturating_sub(IN_FLIGHT))
                .for_each(|id| scheduler.finish(now, id, Ending::Served(None)));
        }
    }
    times.sort_by(f64::total_cmp);
    times
}

fn main() {
    let scorers = vec![(Scorer::Queue, 2.0), (Scorer::KvUsage, 2.0), (Scorer::Prefix(Default::default()), 3.0)];
    let scored =
        Plan { handler: Handler::Single, profiles: vec![Profile { scorers, ..Profile::default() }], ..Plan::default() };
    for (name, plan) in [("kvloom's policy", Plan::default()), ("llm-d's default scorers", scored)] {
        let times = times(plan);
        println!(
            "{name}: median {:.0} µs, 90th percentile {:.0} µs",
            times[times.len() / 2],
            times[times.len() * 9 / 10]
        );
    }
}
