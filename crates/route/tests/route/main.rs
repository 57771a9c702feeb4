mod blame;
mod handover;
mod homes;
mod index;
mod learning;
mod legs;
mod overload;
mod placement;
mod precise;
mod properties;
mod queue;
mod ranks;
mod replicas;
mod scaling;
mod spans;
mod transfers;

use std::sync::Arc;

use kvloom_route::{
    CacheSize, Ending, EndpointId, Placement, Pod, Policy, PolicyConfig, PrefixMatch, Prompt, PromptBuilder,
    PromptKind, Rejection, RequestId, Role, RoutingRequest, Scheduler, Seconds, Status, Tokens,
};

const ROOMY: Tokens = 1 << 20;

/// A scheduler, its decode endpoints and its clock.
struct Fleet {
    scheduler: Scheduler,
    ids: Vec<EndpointId>,
    now: Seconds,
}

impl Fleet {
    fn new(policy: Policy, workers: usize, capacity: Tokens) -> Self {
        let mut fleet = Self::with(PolicyConfig { policy, ..PolicyConfig::default() }, workers);
        for &id in &fleet.ids {
            fleet.scheduler.set_cache_size(id, CacheSize::new(capacity, 1));
        }
        fleet
    }

    fn with(config: PolicyConfig, workers: usize) -> Self {
        let mut scheduler = Scheduler::new(config.into(), 0);
        let ids: Vec<_> = (0..workers).map(|_| scheduler.add(pod(Role::Decode))).collect();
        ids.iter().for_each(|&id| _ = scheduler.set_up(0.0, id, true));
        Self { scheduler, ids, now: 0.0 }
    }

    fn set_up(&mut self, worker: usize, up: bool) {
        self.scheduler.set_up(self.now, self.ids[worker], up);
    }

    fn status(&self, worker: usize) -> Status {
        self.scheduler.status(self.now, self.ids[worker]).unwrap()
    }

    fn prefix_match(&self, worker: usize, prompt: &Prompt) -> PrefixMatch {
        let [decode, _] = self.scheduler.explain(self.now, Arc::new(streamed(prompt))).unwrap();
        decode.quotes.iter().find(|quote| quote.endpoint == self.ids[worker]).unwrap().prefix
    }

    fn submit(&mut self, request: RoutingRequest) -> RequestId {
        self.scheduler.submit(self.now, Arc::new(request), &[])
    }

    fn verdicts(&mut self) -> Vec<(RequestId, Result<Placement, Rejection>)> {
        std::iter::from_fn(|| self.scheduler.poll(self.now))
            .map(|(id, outcome)| (id, outcome.map(|decision| decision.decode)))
            .collect()
    }

    /// Starts a request that is placed at once.
    #[track_caller]
    fn start(&mut self, prompt: &Prompt) -> (RequestId, Placement) {
        let id = self.submit(streamed(prompt));
        match self.verdicts()[..] {
            [(placed, Ok(placement))] if placed == id => (id, placement),
            ref other => panic!("not placed at once: {other:?}"),
        }
    }

    /// Runs a request from start to end, in no time.
    #[track_caller]
    fn run(&mut self, prompt: &Prompt) -> Placement {
        let (id, placement) = self.start(prompt);
        self.scheduler.finish(self.now, id, Ending::Served(None));
        placement
    }
}

fn pod(role: Role) -> Pod {
    Pod::new(String::new(), String::new(), role.labels())
}

fn streamed(prompt: &Prompt) -> RoutingRequest {
    RoutingRequest { prompt: prompt.clone(), streamed: true, ..RoutingRequest::default() }
}

fn chat(messages: &[impl AsRef<str>]) -> Prompt {
    let mut builder = PromptBuilder::new(PromptKind::Conversation, "model", "");
    for message in messages {
        builder.text(message.as_ref());
        builder.end_message();
    }
    builder.finish()
}

fn completion(ids: impl IntoIterator<Item = u32>) -> Prompt {
    let mut builder = PromptBuilder::new(PromptKind::Completion, "model", "");
    ids.into_iter().for_each(|id| builder.token(id));
    builder.finish()
}
