//! The production scheduler on a virtual clock, before modelled workers. This is to it what the proxy is: it submits
//! each request, runs the legs of the decision, and reports first tokens, usage and the workers' metrics.

mod agenda;
mod cache;
mod worker;

use std::sync::Arc;

use fastrand::Rng;
use hashbrown::HashMap;
use indicatif::ProgressBar;
use kvloom_route::{
    CacheSize, ConversationId, Decision, Ending, EndpointId, Outcome, Placement, Pod, Prompt, PromptKind, Rejection,
    RequestId, Role, RoutingRequest, Scheduler, SchedulerConfig, Seconds, Tokens, Usage,
};
use slab::Slab;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::agenda::{Agenda, Slot};
use self::cache::Block;
use self::worker::{BLOCK_TOKENS, News, Task, Worker};
use crate::progress;
use crate::run::{Run, Served, Shape};
use crate::speeds::Speeds;
use crate::workload::{Passage, Voice, Workload};

/// The bytes that a token takes in a request's body.
const TOKEN_BYTES: u64 = 4;
/// The pause between two readings of the workers' metrics, for a config that reads them.
const SCRAPE_INTERVAL: Seconds = 0.05;

#[derive(Clone, Copy, Debug)]
pub struct Fleet<'a> {
    pub scheduler: &'a SchedulerConfig,
    /// The workers that decode. There is at least one.
    pub workers: usize,
    pub prefill_workers: usize,
    /// The ranks of each worker. A rank has a cache and a batch of its own.
    pub ranks: usize,
    /// The speeds and the cache of each rank.
    pub speeds: &'a Speeds,
}

enum Event {
    /// A session's turn is due.
    Send(usize, usize),
    /// A flight's current leg reaches its worker.
    Arrive(usize),
    Step(usize),
    Wake,
}

/// A request from its sending to its end.
struct Flight {
    session: usize,
    turn: usize,
    blocks: Vec<Block>,
    record: Served,
    /// The legs that have yet to end, the current one last. Empty until the request is placed.
    legs: Vec<Placement>,
}

struct Simulation<'a> {
    workload: &'a Workload,
    speeds: &'a Speeds,
    now: Seconds,
    agenda: Agenda<Event>,
    rng: Rng,
    scheduler: Scheduler,
    config: &'a SchedulerConfig,
    /// The endpoint of each worker.
    endpoints: Vec<EndpointId>,
    next_scrape: Seconds,
    scheduler_alarm: Option<Slot>,
    /// By endpoint, each with its alarm.
    workers: Vec<(Worker<'a>, Option<Slot>)>,
    flights: Slab<Flight>,
    /// The flights that wait for a decision.
    asking: HashMap<RequestId, usize>,
    sessions_begun: usize,
    run: Run,
    progress: ProgressBar,
}

impl Fleet<'_> {
    /// The same arguments give the same run.
    pub fn simulate(&self, workload: &Workload, seed: u64) -> Run {
        let Self { workers, prefill_workers, ranks, speeds, .. } = *self;
        let (mut scheduler, policy) = (Scheduler::new(self.scheduler.clone(), seed), self.scheduler.name());
        let add = |number| {
            let (name, role) =
                (format!("worker-{number}"), if number < workers * ranks { Role::Decode } else { Role::Prefill });
            let id = scheduler.add(Pod::new(name.clone(), name, role.labels()));
            scheduler.set_cache_size(id, CacheSize::new(speeds.cache_tokens, BLOCK_TOKENS));
            scheduler.set_up(0.0, id, true);
            id
        };
        let endpoints = (0..(workers + prefill_workers) * ranks).map(add).collect();
        let name = match prefill_workers {
            0 => format!("{policy} on {workers}"),
            _ => format!("{policy} on {prefill_workers}P+{workers}D"),
        };
        let mut simulation = Simulation {
            workload,
            speeds,
            now: 0.0,
            agenda: Agenda::new(),
            rng: Rng::with_seed(seed),
            scheduler,
            config: self.scheduler,
            endpoints,
            next_scrape: 0.0,
            scheduler_alarm: None,
            workers: (0..(workers + prefill_workers) * ranks).map(|_| (Worker::new(speeds), None)).collect(),
            flights: Slab::new(),
            asking: HashMap::new(),
            sessions_begun: 0,
            progress: progress::bar(name.clone(), workload.requests()),
            run: Run {
                name,
                shape: Some(Shape { policy, workers, prefill_workers }),
                by_worker: (0..workers * ranks).map(|number| (format!("worker-{number}"), 0)).collect(),
                ..Run::default()
            },
        };
        simulation.play();
        simulation.run
    }
}

impl Simulation<'_> {
    fn play(&mut self) {
        (0..self.workload.concurrency.unwrap_or(1)).for_each(|_| self.begin_session());
        while let Some((time, event)) = self.agenda.pop() {
            self.now = self.now.max(time);
            match event {
                Event::Send(session, turn) => self.send(session, turn),
                Event::Arrive(flight) => self.arrive(flight),
                Event::Step(worker) => self.step(worker),
                Event::Wake => self.poll(),
            }
        }
        debug_assert!(self.flights.is_empty(), "a request was left waiting");
    }

    fn begin_session(&mut self) {
        if let Some(session) = self.workload.sessions.get(self.sessions_begun) {
            let start = if self.workload.concurrency.is_some() { self.now } else { session.start };
            self.agenda.add(start, Event::Send(self.sessions_begun, 0));
            self.sessions_begun += 1;
        }
    }

    fn send(&mut self, session: usize, turn: usize) {
        if turn == 0 && self.workload.concurrency.is_none() {
            self.begin_session();
        }
        let (now, user) = (self.now, &self.workload.sessions[session]);
        let (asked, blocks) = (&user.turns[turn], chain(user.salt, &user.turns[turn].prompt, self.speeds));
        let conversation = user.conversation ^ user.salt;
        let session_header = self.config.runs_profiles().then(|| ("x-session-id".to_owned(), conversation.to_string()));
        let request = Arc::new(RoutingRequest {
            prompt: Prompt::from_blocks(PromptKind::Conversation, blocks.iter().copied(), asked.is_cut),
            conversation: Some(ConversationId::new("", &conversation.to_le_bytes())),
            streamed: true,
            bytes: TOKEN_BYTES * blocks.iter().map(|(_, tokens)| tokens).sum::<Tokens>(),
            headers: session_header.into_iter().collect(),
            max_output: Some(asked.output.into()),
            ..RoutingRequest::default()
        });
        let (prompt, output) = (request.prompt.tokens(), Tokens::from(asked.output));
        if prompt + output > self.speeds.cache_tokens {
            self.run.fail("the prompt and its reply do not fit a worker's cache");
            return self.move_on(session, turn);
        }
        self.scrape();
        let record = Served { due: now, first_token: now, last_token: now, prompt, cached: None, output };
        let flight = self.flights.insert(Flight { session, turn, blocks, record, legs: Vec::new() });
        self.asking.insert(self.scheduler.submit(now, request, &[]), flight);
        self.poll();
    }

    /// Only a config has a saturation detector, and only a config's plugins read the workers' metrics.
    fn scrape(&mut self) {
        if self.config.detector.is_some() && self.now >= self.next_scrape {
            self.next_scrape = self.now + SCRAPE_INTERVAL;
            for (&id, (worker, _)) in self.endpoints.iter().zip(&self.workers) {
                let pod = self.scheduler.pod_mut(id).expect("no worker leaves");
                (pod.readings, pod.read_at) = (worker.readings(), self.now);
            }
        }
    }

    fn poll(&mut self) {
        self.scrape();
        while let Some((request, outcome)) = self.scheduler.poll(self.now) {
            let flight = self.asking.remove(&request).expect("no request is sheddable, so each has one outcome");
            self.hear(flight, outcome);
        }
        self.agenda.reset(&mut self.scheduler_alarm, self.scheduler.next_wake(self.now), Event::Wake);
    }

    fn hear(&mut self, id: usize, outcome: Outcome) {
        match outcome {
            Ok(Decision { decode, prefill, .. }) => {
                self.flights[id].legs = [decode].into_iter().chain(prefill).collect();
                self.agenda.add(self.now + self.speeds.request_s, Event::Arrive(id));
            }
            Err(rejection) => {
                let Flight { session, turn, .. } = self.flights.remove(id);
                match rejection {
                    Rejection::QueueFull { .. } => self.run.fail("the router's queue was full"),
                    other => self.run.fail(&other.to_string()),
                }
                self.move_on(session, turn);
            }
        }
    }

    fn arrive(&mut self, id: usize) {
        let Flight { blocks, record, legs, .. } = &self.flights[id];
        let (number, output) = (legs[legs.len() - 1].endpoint.index(), if legs.len() > 1 { 1 } else { record.output });
        // A reply takes room in the cache too, though no later prompt matches it.
        let blocks = blocks.iter().copied().chain([(self.rng.u64(..), output)]).collect();
        let task = Task { flight: id, blocks, prompt: record.prompt, output, is_imported: record.cached.is_some() };
        let (worker, alarm) = &mut self.workers[number];
        worker.add(self.now, task, &mut self.rng);
        self.agenda.reset(alarm, worker.due(), Event::Step(number));
    }

    fn step(&mut self, number: usize) {
        let (worker, alarm) = &mut self.workers[number];
        let news = worker.advance(self.now, &mut self.rng);
        self.agenda.reset(alarm, worker.due(), Event::Step(number));
        if news.is_empty() {
            return;
        }
        for one in news {
            match one {
                News::FirstToken { flight, cached } => {
                    let Flight { record, legs, .. } = &mut self.flights[flight];
                    // Of a split request, the prefill worker's count stands.
                    (record.first_token, record.cached) = (self.now, record.cached.or(Some(cached)));
                    self.scheduler.first_token(self.now, legs[legs.len() - 1].leg);
                }
                News::Finished { flight } => self.finish_leg(flight),
            }
        }
        self.poll();
    }

    fn finish_leg(&mut self, id: usize) {
        let Flight { blocks, record, legs, .. } = &mut self.flights[id];
        let Served { prompt, cached, output, .. } = *record;
        let served = |output| Ending::Served(Some(Usage { prompt, cached, output }));
        let ended = legs.pop().expect("it was running");
        if let Some(decode) = legs.last() {
            self.scheduler.finish(self.now, ended.leg, served(1));
            let missing = prompt - self.workers[decode.endpoint.index()].0.cache.matched(blocks);
            let delay = self.speeds.request_s + self.speeds.transfer_token_s * missing as f64;
            self.agenda.add(self.now + delay, Event::Arrive(id));
        } else {
            let Flight { session, turn, record, .. } = self.flights.remove(id);
            self.scheduler.finish(self.now, ended.leg, served(output));
            self.run.served.push(Served { last_token: self.now, ..record });
            // A profile without a role filter may give a whole request to a prefill worker.
            self.run.by_worker.get_mut(ended.endpoint.index()).into_iter().for_each(|(_, count)| *count += 1);
            self.move_on(session, turn);
        }
    }

    /// A turn has ended, well or not.
    fn move_on(&mut self, session: usize, turn: usize) {
        self.progress.inc(1);
        self.run.duration = self.now;
        match self.workload.sessions[session].turns.get(turn + 1) {
            Some(next) => _ = self.agenda.add(self.now + next.pause, Event::Send(session, turn + 1)),
            None if self.workload.concurrency.is_some() => self.begin_session(),
            None => {}
        }
    }
}

/// The prompt's blocks, with the tokens that the chat template adds.
fn chain(salt: u64, prompt: &[Passage], speeds: &Speeds) -> Vec<Block> {
    let has_preamble = speeds.preamble_tokens > 0 && prompt[0].voice != Voice::System;
    let (mut blocks, mut key) = (Vec::from_iter(has_preamble.then_some((0, speeds.preamble_tokens.into()))), salt);
    for message in prompt.chunk_by(|a, b| a.voice.role() == b.voice.role()) {
        let mut framing = Tokens::from(speeds.message_tokens);
        for &Passage { id, tokens, .. } in message {
            key = xxh3_64_with_seed(&(u128::from(id) << 32 | u128::from(tokens)).to_le_bytes(), key);
            blocks.push((key, Tokens::from(tokens) + std::mem::take(&mut framing)));
        }
    }
    blocks
}
