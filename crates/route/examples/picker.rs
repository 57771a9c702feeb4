//! Times an endpoint picker's choice among 1,000 endpoints, with kvloom's policy and with llm-d's default scorers.
//!
//! Every endpoint holds the system prompt and some conversations, half of the requests are second turns, and 500 are
//! in flight. The time is from a request's submission to its decision, with the accounts and the index brought up to date.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use kvloom_route::profiles::{Handler, Profile, Scorer};
use kvloom_route::{
    Ending, Labels, Pod, PromptBuilder, PromptKind, RoutingRequest, Scheduler, SchedulerConfig, Selector, Subset,
};

const ENDPOINTS: u32 = 1000;
const IN_FLIGHT: usize = 500;
const WARM_UP: u32 = 5000;
const CONVERSATIONS: u32 = 7000;

/// A system prompt of 1,000 tokens, and turns of 500.
fn request(conversation: u32, turns: u32) -> RoutingRequest {
    let mut builder = PromptBuilder::new(PromptKind::Conversation, "model", "");
    (0..1000).for_each(|token| builder.token(token));
    for _ in 0..turns {
        builder.end_message();
        (0..500).for_each(|token| builder.token(conversation * 500 + token));
    }
    builder.end_message();
    RoutingRequest {
        prompt: builder.finish(),
        model: Some("model".into()),
        streamed: true,
        ..RoutingRequest::default()
    }
}

/// In microseconds, in order.
fn times(config: SchedulerConfig) -> Vec<f64> {
    let (mut scheduler, mut rng) = (Scheduler::new(config, 0), fastrand::Rng::with_seed(0));
    let address = |number: u32| format!("10.0.0.1:{}", number % ENDPOINTS);
    for number in 0..ENDPOINTS {
        let id = scheduler.add(Pod::new(number.to_string(), address(number), Labels::new()));
        scheduler.set_up(0.0, id, true);
        let readings = &mut scheduler.pod_mut(id).expect("it has just been added").readings;
        (readings.waiting, readings.kv_usage) = (rng.u8(..4).into(), rng.f64() / 2.0);
    }
    let (mut running, mut times, mut now) = (VecDeque::new(), Vec::new(), 0.0);
    for conversation in 0..CONVERSATIONS {
        let is_timed = conversation >= WARM_UP;
        let first = RoutingRequest {
            subset: (!is_timed).then(|| Subset::new([&*address(conversation)])),
            ..request(conversation, 1)
        };
        for request in [first].into_iter().chain(is_timed.then(|| request(rng.u32(..WARM_UP), 2))) {
            let started = Instant::now();
            let id = scheduler.submit(now, Arc::new(request), &[]);
            assert!(matches!(scheduler.poll(now), Some((_, Ok(_)))));
            times.extend(is_timed.then(|| started.elapsed().as_secs_f64() * 1e6));
            now += 0.1;
            scheduler.first_token(now, id);
            running.push_back(id);
            running
                .drain(..running.len().saturating_sub(IN_FLIGHT))
                .for_each(|id| _ = scheduler.finish(now, id, Ending::Served(None)));
        }
    }
    times.sort_by(f64::total_cmp);
    times
}

fn main() {
    let scorers = vec![(Scorer::Queue, 2.0), (Scorer::KvUsage, 2.0), (Scorer::Prefix(Default::default()), 3.0)];
    let scored = SchedulerConfig {
        selector: Selector::Profiles(Handler::Single),
        profiles: vec![Profile { scorers, ..Profile::default() }],
        ..SchedulerConfig::default()
    };
    for (name, config) in [("kvloom's policy", SchedulerConfig::default()), ("llm-d's default scorers", scored)] {
        let times = times(config);
        println!(
            "{name}: median {:.0} µs, 90th percentile {:.0} µs",
            times[times.len() / 2],
            times[times.len() * 9 / 10]
        );
    }
}
