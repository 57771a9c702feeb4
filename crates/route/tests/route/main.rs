mod blame;
mod homes;
mod index;
mod learning;
mod placement;
mod precise;
mod properties;
mod queue;
mod ranks;
mod spans;

use std::sync::Arc;

use kvloom_route::{
    CacheSize, Demand, Ending, EndpointId, Placement, Policy, PrefixMatch, Prompt, PromptBuilder, PromptKind,
    RequestId, Role, Router, RouterConfig, Seconds, Status, Tokens, Verdict,
};

const ROOMY: Tokens = 1 << 20;

/// A router, its decode endpoints and its clock.
struct Fleet {
    router: Router,
    ids: Vec<EndpointId>,
    now: Seconds,
}

impl Fleet {
    fn new(policy: Policy, workers: usize, capacity: Tokens) -> Self {
        let mut fleet = Self::with(RouterConfig { policy, ..RouterConfig::default() }, workers);
        for &id in &fleet.ids {
            fleet.router.set_cache_size(id, CacheSize::new(capacity, 1));
        }
        fleet
    }

    fn with(config: RouterConfig, workers: usize) -> Self {
        let mut router = Router::new(config);
        let ids: Vec<_> = (0..workers).map(|_| router.add(Role::Decode)).collect();
        ids.iter().for_each(|&id| _ = router.set_up(0.0, id, true));
        Self { router, ids, now: 0.0 }
    }

    fn set_up(&mut self, worker: usize, up: bool) {
        self.router.set_up(self.now, self.ids[worker], up);
    }

    fn status(&self, worker: usize) -> Status {
        self.router.status(self.now, self.ids[worker]).unwrap()
    }

    fn prefix_match(&self, worker: usize, prompt: &Prompt) -> PrefixMatch {
        let quotes = self.router.explain(self.now, Arc::new(streamed(prompt)), Role::Decode).unwrap().quotes;
        quotes.iter().find(|quote| quote.endpoint == self.ids[worker]).unwrap().prefix
    }

    fn submit(&mut self, demand: Demand) -> RequestId {
        self.router.submit(self.now, Arc::new(demand), Role::Decode, &[])
    }

    fn verdicts(&mut self) -> Vec<(RequestId, Verdict)> {
        std::iter::from_fn(|| self.router.poll(self.now)).collect()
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
        self.router.finish(self.now, id, Ending::Served(None));
        placement
    }
}

fn streamed(prompt: &Prompt) -> Demand {
    Demand { prompt: prompt.clone(), streamed: true, ..Demand::default() }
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
