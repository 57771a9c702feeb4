//! The gauges of the pool and its endpoints, as the scheduler has them now.

use kvloom_api::series::{By, LabelLimit, labels};
use kvloom_route::{Pod, Readings, Role, RoutingRequest, Scheduler, Seconds};

use super::names::{EXTENSION, Level, Names, Twin};
use super::tracked::fairness_id;
use crate::PickerOptions;

type Reading = fn(&Readings) -> f64;

/// An endpoint's namespace, and its name within that.
fn name_of(pod: &Pod) -> (&str, &str) {
    pod.name.split_once('/').unwrap_or(("", &pod.name))
}

/// An endpoint whose metrics are stale is neither ready nor part of any mean.
pub(super) fn describe_load(names: &mut Names, scheduler: &Scheduler, now: Seconds, options: &PickerOptions) {
    let fresh = Vec::from_iter(scheduler.pods().filter(|pod| now - pod.read_at <= options.stale_after.as_secs_f64()));
    let pool = ("name", options.pool_name.as_str());
    let mut set = |name: &str, older: &str, help, value: f64| {
        let gauge = names.twin(name, &format!("inference_pool_{older}"), help, Level::default);
        gauge.record(&labels([pool]), |gauge| _ = gauge.set(value));
    };
    set("ready_endpoints", "ready_pods", "Endpoints whose metrics are fresh", fresh.len() as f64);
    let readings: [(&str, Reading); 3] = [
        ("kv_cache_utilization", |readings| readings.kv_usage),
        ("queue_size", |readings| readings.waiting),
        ("running_requests", |readings| readings.running),
    ];
    for (name, read) in readings {
        let name = format!("average_{name}");
        let sum = fresh.iter().fold(0.0, |sum, pod| sum + read(&pod.readings));
        set(&name, &name, "The mean over the ready endpoints", sum / fresh.len().max(1) as f64);
    }
    let help = "Requests that wait in a worker";
    let Twin(newer, older) =
        names.twin("per_endpoint_queue_size", "inference_pool_per_pod_queue_size", help, Level::default);
    for pod in scheduler.pods() {
        for (family, key) in [(&newer, "model_server_endpoint"), (&older, "model_server_pod")] {
            family.get_or_create(&labels([pool, (key, name_of(pod).1)])).set(pod.readings.waiting);
        }
    }
}

/// An empty pool is full, so that an autoscaler that follows this adds a first pod.
pub(super) fn describe_saturation(names: &mut Names, scheduler: &Scheduler, now: Seconds, pool: &str) {
    let help = "How full the workers are; 1 is full";
    let gauge = names.family_of_both("flow_control_pool_saturation", EXTENSION, help, Level::default);
    let stages = [Role::Prefill, Role::Decode].map(|role| (role.name(), scheduler.saturation(now, role)));
    for (stage, value) in stages.into_iter().chain([("effective", scheduler.pool_saturation(now).or(Some(1.0)))]) {
        value.inspect(|&value| {
            _ = gauge.get_or_create(&labels([("inference_pool", pool), ("stage", stage)])).set(value)
        });
    }
}

/// Only this replica's legs count, so that the series of all replicas add up.
pub(super) fn describe_legs(names: &mut Names, scheduler: &Scheduler, limit: &LabelLimit) {
    let requests: By<Level> = names.family("inflight_requests", "Legs in flight on an endpoint", Level::default);
    let tokens: By<Level> = names.family("inflight_tokens", "Uncached tokens in flight on an endpoint", Level::default);
    let add = |pod, request: &RoutingRequest, counts: [f64; 2]| {
        let ((namespace, name), model) = (name_of(pod), request.model.as_deref().unwrap_or_default());
        let [_, model, flow] = limit.admit([model, model, fairness_id(request)]);
        // With no objective, the priority is the body's, which a client could give any number of values.
        let [priority] = limit.admit([&request.priority.to_string()]);
        let labels = labels([
            ("endpoint_name", name),
            ("namespace", namespace),
            ("producer_name", "inflight-load-producer"),
            ("model_name", &model),
            ("fairness_id", &flow),
            ("priority", &priority),
        ]);
        requests.get_or_create(&labels).inc_by(counts[0]);
        tokens.get_or_create(&labels).inc_by(counts[1]);
    };
    let idle = RoutingRequest::default();
    scheduler.pods().for_each(|pod| add(pod, &idle, [0.0; 2]));
    scheduler.own_legs().for_each(|(pod, request, tokens)| add(pod, request, [1.0, tokens as f64]));
}

pub(super) fn describe_rollout(names: &mut Names, scheduler: &Scheduler) {
    let help = "A revision's share of new requests";
    let shares: By<Level> = names.family("disaggregatedset_revision_gating_share", help, Level::default);
    for (revision, share) in scheduler.revision_shares() {
        shares.get_or_create(&labels([("revision", revision)])).set(share);
    }
}
