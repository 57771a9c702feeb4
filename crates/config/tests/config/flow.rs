//! Admission and flow control.

use kvloom_route::{Ending, Rejection, RequestId, RoutingRequest, Usage};

use crate::{Pool, at_priority, prompt};

/// One pod that takes one request at a time.
#[track_caller]
fn gated(settings: &str) -> Pool {
    let config = format!(
        "featureGates: [flowControl]
plugins:
- {{type: concurrency-detector, parameters: {{maxConcurrency: 1}}}}
- type: round-robin-fairness-policy
- type: program-aware-fairness
- type: slo-deadline-ordering-policy
flowControl: {{saturationDetector: {{pluginRef: concurrency-detector}}, {settings}}}"
    );
    Pool::new(&config, &[""])
}

/// The order in which `requests` run, if they all come while another does.
fn order(pool: &mut Pool, requests: impl IntoIterator<Item = RoutingRequest>) -> Vec<usize> {
    let (mut running, _) = pool.start(prompt([]));
    let ids: Vec<RequestId> = requests.into_iter().map(|request| pool.submit(request)).collect();
    let mut order = Vec::new();
    while order.len() < ids.len() {
        assert_eq!(pool.after(0.01), []);
        pool.finish(running);
        [(running, _)] = pool.after(0.01).try_into().unwrap();
        order.extend(ids.iter().position(|&id| id == running));
    }
    order
}

fn of(flow: &str) -> RoutingRequest {
    RoutingRequest { tenant: flow.into(), ..prompt([]) }
}

#[test]
fn priority_comes_first_and_then_fairness() {
    assert_eq!(order(&mut gated(""), [-1, 0, 5, 0].map(at_priority)), [2, 1, 3, 0]);
    let flows = || ["a", "a", "a", "b", "c"].map(of);
    assert_eq!(order(&mut gated(""), flows()), [0, 1, 2, 3, 4]);
    assert_eq!(
        order(&mut gated("defaultPriorityBand: {fairnessPolicyRef: round-robin-fairness-policy}"), flows()),
        [0, 3, 4, 1, 2]
    );
    let wanting =
        [None, Some(9.0), Some(1.0)].map(|first_token_target| RoutingRequest { first_token_target, ..prompt([]) });
    assert_eq!(
        order(&mut gated("priorityBands: [{priority: 0, orderingPolicyRef: slo-deadline-ordering-policy}]"), wanting),
        [2, 1, 0]
    );
}

#[test]
fn the_program_that_has_been_served_least_goes_first() {
    let mut pool = gated("defaultPriorityBand: {fairnessPolicyRef: program-aware-fairness}");
    for (flow, prompt, output) in [("a", 100, 100), ("b", 250, 0)] {
        let (id, _) = pool.start(of(flow));
        pool.scheduler.finish(0.0, id, Ending::Served(Some(Usage { prompt, cached: None, output })));
    }
    assert_eq!(order(&mut pool, ["a", "b", "c"].map(of)), [2, 1, 0]);
}

#[test]
fn a_full_queue_refuses_the_newcomer() {
    for limit in ["maxRequests: 2", "maxBytes: 0.25k", "defaultPriorityBand: {maxRequests: '2'}"] {
        let mut pool = gated(limit);
        _ = pool.start(prompt([]));
        let waiting = [pool.submit(prompt([])), pool.submit(prompt([]))];
        assert_eq!(pool.run(prompt([])), Err(Rejection::QueueFull { retry_after: 0.0 }), "{limit}");
        pool.finish(waiting[0]);
        pool.submit(prompt([]));
        assert_eq!(pool.outcomes(), [], "{limit}");
    }
}

#[test]
fn waiting_ends_and_its_clock_restarts_when_the_pool_empties_or_fills() {
    let mut pool = gated("defaultRequestTTL: 1s, noEndpointRequestTTL: 1m");
    _ = pool.start(prompt([]));
    let id = pool.submit(prompt([]));
    assert_eq!((pool.after(0.9), pool.after(0.2)), (vec![], vec![(id, Err(Rejection::Expired))]));
    let id = pool.submit(prompt([]));
    pool.now += 0.9;
    pool.scheduler.remove(pool.now, pool.ids[0]);
    assert_eq!((pool.after(59.5), pool.after(1.0)), (vec![], vec![(id, Err(Rejection::NoEndpoint))]));
    let id = pool.submit(prompt([]));
    assert_eq!(pool.after(30.0), []);
    pool.add("");
    assert!(matches!(pool.after(0.01)[..], [(placed, Ok(_))] if placed == id));
}

#[test]
fn a_sheddable_request_is_evicted_for_a_better_one() {
    let mut pool = gated("enableEviction: true");
    let (sheddable, _) = pool.start(at_priority(-1));
    let better = pool.submit(at_priority(0));
    assert_eq!(pool.outcomes(), [(sheddable, Err(Rejection::Evicted))]);
    assert!(matches!(pool.after(0.01)[..], [(placed, Ok(_))] if placed == better));
}

#[test]
fn lower_bands_stop_at_lower_ceilings() {
    // Of 20 cycles at this saturation, how many let the lower of two bands through.
    let let_through = |policy: &str, kv_usage: f64| {
        let config = format!(
            "featureGates: [flowControl]\nplugins: [{{name: c, {policy}}}]\n\
             flowControl: {{usageLimitPolicyPluginRef: c, priorityBands: [priority: 1]}}"
        );
        let mut pool = Pool::new(&config, &[""]).with_load(&[(0.0, 0.8 * kv_usage)]);
        (0..20).for_each(|_| _ = pool.submit(at_priority(0)));
        pool.outcomes().len()
    };
    assert_eq!([0.4, 0.8, 1.0].map(|load| let_through("type: soft-reflective-ceiling-policy", load)), [20, 5, 0]);
    let holdback = "type: priority-holdback-policy, parameters: {minCeiling: 0.5}";
    assert_eq!([0.4, 0.6].map(|load| let_through(holdback, load)), [20, 0]);
    let fixed = "type: static-usage-limit-policy, parameters: {threshold: 0.7}";
    assert_eq!([0.6, 0.8].map(|load| let_through(fixed, load)), [20, 0]);
}

#[test]
fn without_flow_control_only_sheddable_requests_are_refused() {
    let mut pool = Pool::new("plugins: []", &["", ""]).with_load(&[(9.0, 0.0), (0.0, 0.08)]);
    assert!(pool.run(at_priority(-1)).is_ok());
    pool.pod(1).read_at = -0.3;
    assert_eq!(pool.run(at_priority(-1)), Err(Rejection::Shed));
    assert!(pool.run(at_priority(0)).is_ok());
}

#[test]
fn the_probabilistic_admitter_denies_by_a_power_of_the_saturation() {
    let mut pool = Pool::new("plugins: [type: probabilistic-admitter]", &[""]).with_load(&[(0.0, 0.2)]);
    let denied = (0..4000).filter(|_| pool.run(at_priority(-1)) == Err(Rejection::Denied)).count();
    // 300 × 0.25⁵ is 0.293.
    assert!((1080..1260).contains(&denied), "{denied}");
    assert!((0..100).all(|_| pool.run(at_priority(0)).is_ok()));
}
