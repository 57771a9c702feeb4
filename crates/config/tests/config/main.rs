//! Configs are tested by what they do: each is compiled, and its scheduler is given pods and requests.

mod flow;
mod loading;
mod properties;
mod rollout;
mod scores;
mod stages;

use std::sync::Arc;

use kvloom_config::PickerConfig;
use kvloom_route::{
    Decision, Ending, EndpointId, Outcome, Pod, PromptBuilder, PromptKind, RequestId, RoutingRequest, Scheduler,
    Seconds,
};

const HEAD: &str = "apiVersion: llm-d.ai/v1\nkind: EndpointPickerConfig\n";

/// A scheduler, its pods and its clock. Pod N is at `10.0.0.N:8000`.
struct Pool {
    scheduler: Scheduler,
    ids: Vec<EndpointId>,
    now: Seconds,
}

impl Pool {
    /// Each pod is given by its labels, as `KEY=VALUE` between spaces, where a bare word is a role.
    #[track_caller]
    fn new(config: &str, pods: &[&str]) -> Self {
        Self::of(PickerConfig::compile(&format!("{HEAD}{config}")).unwrap(), pods)
    }

    fn of(mut config: PickerConfig, pods: &[&str]) -> Self {
        (config.scheduler.emit_scores, config.scheduler.behind_sidecar) = (true, true);
        let mut pool = Self { scheduler: Scheduler::new(config.scheduler, 1), ids: Vec::new(), now: 0.0 };
        pods.iter().for_each(|labels| pool.add(labels));
        pool
    }

    fn add(&mut self, labels: &str) {
        let labels = labels.split_whitespace().map(|pair| pair.split_once('=').unwrap_or(("llm-d.ai/role", pair)));
        let (labels, number) = (labels.map(|(key, value)| (key.into(), value.into())).collect(), self.ids.len());
        self.ids.push(self.scheduler.add(Pod::new(format!("ns/pod-{number}"), address(number), labels)));
        self.scheduler.set_up(self.now, self.ids[number], true);
        self.pod(number).read_at = Seconds::INFINITY;
    }

    fn pod(&mut self, number: usize) -> &mut Pod {
        self.scheduler.pod_mut(self.ids[number]).unwrap()
    }

    /// Each pod's waiting requests and KV usage.
    fn with_load(mut self, loads: &[(f64, f64)]) -> Self {
        for (number, &(waiting, kv_usage)) in loads.iter().enumerate() {
            let readings = &mut self.pod(number).readings;
            (readings.waiting, readings.running, readings.kv_usage) = (waiting, waiting, kv_usage);
        }
        self
    }

    fn submit(&mut self, request: RoutingRequest) -> RequestId {
        self.scheduler.submit(self.now, Arc::new(request), &[])
    }

    fn outcomes(&mut self) -> Vec<(RequestId, Outcome)> {
        std::iter::from_fn(|| self.scheduler.poll(self.now)).collect()
    }

    fn after(&mut self, wait: Seconds) -> Vec<(RequestId, Outcome)> {
        self.now += wait;
        self.outcomes()
    }

    fn finish(&mut self, id: RequestId) {
        self.scheduler.finish(self.now, id, Ending::Served(None));
    }

    /// Of a request that is answered at once, and is left running.
    #[track_caller]
    fn start(&mut self, request: RoutingRequest) -> (RequestId, Outcome) {
        let id = self.submit(request);
        let [(answered, outcome)] = self.outcomes().try_into().unwrap();
        assert_eq!(answered, id);
        (id, outcome)
    }

    /// Of a request that ends as soon as it starts.
    #[track_caller]
    fn run(&mut self, request: RoutingRequest) -> Outcome {
        let (id, outcome) = self.start(request);
        self.finish(id);
        outcome
    }

    #[track_caller]
    fn pick(&mut self, request: RoutingRequest) -> usize {
        self.run(request).unwrap().decode.endpoint.index()
    }

    /// The candidates that are left after the filters, in order, with their scores.
    #[track_caller]
    fn scored(&mut self, request: RoutingRequest) -> Vec<(usize, f64)> {
        let Decision { scores, .. } = self.run(request).unwrap();
        let mut scores: Vec<_> = scores.iter().map(|(id, score)| (id.index(), (score * 1e4).round() / 1e4)).collect();
        scores.sort_by_key(|&(number, _)| number);
        scores
    }

    #[track_caller]
    fn scores(&mut self, request: RoutingRequest) -> Vec<f64> {
        self.scored(request).into_iter().map(|(_, score)| score).collect()
    }

    #[track_caller]
    fn kept(&mut self, request: RoutingRequest) -> Vec<usize> {
        self.scored(request).into_iter().map(|(number, _)| number).collect()
    }
}

fn address(number: usize) -> String {
    format!("10.0.0.{number}:8000")
}

/// A streamed request for the model `m`, whose prompt is these tokens.
fn prompt(tokens: impl IntoIterator<Item = u32>) -> RoutingRequest {
    with_media(tokens, &[])
}

fn with_media(tokens: impl IntoIterator<Item = u32>, media: &[&str]) -> RoutingRequest {
    let mut builder = PromptBuilder::new(PromptKind::Completion, "m", "");
    tokens.into_iter().for_each(|id| builder.token(id));
    media.iter().for_each(|item| builder.attachment(item.as_bytes()));
    RoutingRequest {
        prompt: builder.finish(),
        model: Some("m".into()),
        streamed: true,
        bytes: 100,
        ..RoutingRequest::default()
    }
}

fn only_on(number: usize, request: RoutingRequest) -> RoutingRequest {
    RoutingRequest { subset: Some(kvloom_route::Subset::new([address(number).as_str()])), ..request }
}

fn with_header(name: &str, value: &str) -> RoutingRequest {
    RoutingRequest { headers: vec![(name.into(), value.into())], ..RoutingRequest::default() }
}

fn at_priority(priority: i64) -> RoutingRequest {
    RoutingRequest { priority, sheddable: priority < 0, ..prompt([]) }
}
