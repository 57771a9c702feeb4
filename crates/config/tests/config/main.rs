//! Configs are tested by what they do: each is compiled, and its scheduler is given pods and requests.

mod flow;
mod loading;
mod properties;
mod scores;
mod stages;

use std::sync::Arc;

use kvloom_config::PickerConfig;
use kvloom_route::profiles::{Decision, Job, JobId, Outcome, Pod, Scheduler};
use kvloom_route::{Demand, Ending, EndpointId, PromptBuilder, PromptKind, Seconds};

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
        config.plan.emit_scores = true;
        let mut pool = Self { scheduler: Scheduler::new(config.plan, 1), ids: Vec::new(), now: 0.0 };
        pods.iter().for_each(|labels| pool.add(labels));
        pool
    }

    fn add(&mut self, labels: &str) {
        let labels = labels.split_whitespace().map(|pair| pair.split_once('=').unwrap_or(("llm-d.ai/role", pair)));
        let (labels, number) = (labels.map(|(key, value)| (key.into(), value.into())).collect(), self.ids.len());
        self.ids.push(self.scheduler.add(self.now, format!("ns/pod-{number}"), address(number), labels));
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

    fn submit(&mut self, job: Job) -> JobId {
        self.scheduler.submit(self.now, job)
    }

    fn outcomes(&mut self) -> Vec<(JobId, Outcome)> {
        std::iter::from_fn(|| self.scheduler.poll(self.now)).collect()
    }

    fn after(&mut self, wait: Seconds) -> Vec<(JobId, Outcome)> {
        self.now += wait;
        self.outcomes()
    }

    fn finish(&mut self, id: JobId) {
        self.scheduler.finish(self.now, id, Ending::Served(None));
    }

    /// Of a request that is answered at once, and is left running.
    #[track_caller]
    fn start(&mut self, job: Job) -> (JobId, Outcome) {
        let id = self.submit(job);
        let [(answered, outcome)] = self.outcomes().try_into().unwrap();
        assert_eq!(answered, id);
        (id, outcome)
    }

    /// Of a request that ends as soon as it starts.
    #[track_caller]
    fn run(&mut self, job: Job) -> Outcome {
        let (id, outcome) = self.start(job);
        self.finish(id);
        outcome
    }

    #[track_caller]
    fn pick(&mut self, job: Job) -> usize {
        number(&self.run(job).unwrap().destinations[0])
    }

    /// The candidates that are left after the filters, in order, with their scores.
    #[track_caller]
    fn scored(&mut self, job: Job) -> Vec<(usize, f64)> {
        let Decision { scores, .. } = self.run(job).unwrap();
        let mut scores: Vec<_> =
            scores.iter().map(|(address, score)| (number(address), (score * 1e4).round() / 1e4)).collect();
        scores.sort_by_key(|&(number, _)| number);
        scores
    }

    #[track_caller]
    fn scores(&mut self, job: Job) -> Vec<f64> {
        self.scored(job).into_iter().map(|(_, score)| score).collect()
    }

    #[track_caller]
    fn kept(&mut self, job: Job) -> Vec<usize> {
        self.scored(job).into_iter().map(|(number, _)| number).collect()
    }
}

fn address(number: usize) -> String {
    format!("10.0.0.{number}:8000")
}

fn number(address: &str) -> usize {
    address.split(['.', ':']).nth(3).unwrap().parse().unwrap()
}

/// A streamed request for the model `m`, whose prompt is these tokens.
fn prompt(tokens: impl IntoIterator<Item = u32>) -> Job {
    with_media(tokens, &[])
}

fn with_media(tokens: impl IntoIterator<Item = u32>, media: &[&str]) -> Job {
    let mut builder = PromptBuilder::new(PromptKind::Completion, "m", "");
    tokens.into_iter().for_each(|id| builder.token(id));
    media.iter().for_each(|item| builder.attachment(item.as_bytes()));
    let demand =
        Demand { prompt: builder.finish(), model: Some("m".into()), streamed: true, bytes: 100, ..Demand::default() };
    Job { demand: Arc::new(demand), ..Job::default() }
}

fn only_on(number: usize, job: Job) -> Job {
    Job { subset: Some(kvloom_route::profiles::Subset::new([address(number).as_str()])), ..job }
}

fn with_header(name: &str, value: &str) -> Job {
    Job { headers: vec![(name.into(), value.into())], ..Job::default() }
}

fn at_priority(priority: i32) -> Job {
    Job { priority, ..prompt([]) }
}
