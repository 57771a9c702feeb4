//! The production scheduler on a virtual clock, before modelled workers. This is to it what the proxy is: it submits
//! each request, runs the legs of the decision, and reports first tokens, usage and the workers' metrics.

mod agenda;
mod autoscaler;
mod cache;
mod fetches;
mod links;
mod replica;
mod scaling;
mod worker;

use std::sync::Arc;

use fastrand::Rng;
use hashbrown::HashSet;
use indicatif::ProgressBar;
use kvloom_route::{
    ConversationId, Decision, Ending, Outcome, Placement, Prompt, PromptKind, Rejection, ReplicaId, RoutingRequest,
    SchedulerConfig, Seconds, Tokens, Update, Usage,
};
use slab::Slab;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::agenda::{Agenda, Slot};
pub use self::autoscaler::{Autoscaler, Signal, UnknownSignal};
use self::cache::Block;
use self::fetches::Fetches;
use self::replica::Replica;
use self::scaling::Scaling;
use self::worker::{News, Task, Worker};
use crate::progress;
use crate::run::{Run, Served, Shape};
use crate::speeds::Speeds;
use crate::workload::{Passage, RETRY_PAUSE, Session, Voice, Workload};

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
    pub routers: Routers,
}

/// The replicas of the router. Each request goes to one of them at random.
#[derive(Clone, Copy, Debug)]
pub struct Routers {
    /// There is at least one.
    pub replicas: usize,
    /// How long one replica's updates take to reach the others. `None` if they share nothing.
    pub share_delay: Option<Seconds>,
}

impl Default for Routers {
    fn default() -> Self {
        Self { replicas: 1, share_delay: None }
    }
}

enum Event {
    /// A session's turn is due.
    Send(Session, usize),
    /// A flight that was refused is submitted again.
    Retry(usize),
    /// A flight's current leg reaches its worker.
    Arrive(usize),
    Step(usize),
    /// A load or a pull may have ended.
    Fetched,
    /// A replica's scheduler may have a request to release.
    Wake(usize),
    /// A replica's updates reach the others.
    Share(usize, Vec<Update>),
    /// Workers may start or leave, and the autoscaler may decide.
    Scale,
}

/// A request from its sending to its end.
struct Flight {
    session: Session,
    turn: usize,
    request: Arc<RoutingRequest>,
    replica: usize,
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
    replicas: Vec<Replica>,
    share_delay: Option<Seconds>,
    config: &'a SchedulerConfig,
    next_scrape: Seconds,
    /// By endpoint, each with its alarm.
    workers: Vec<(Worker<'a>, Option<Slot>)>,
    scaling: Option<Scaling<'a>>,
    flights: Slab<Flight>,
    fetches: Fetches,
    sessions_begun: usize,
    /// The agents that have finished a step in the measured time.
    agents_served: HashSet<u64>,
    run: Run,
    progress: ProgressBar,
}

impl Fleet<'_> {
    /// The same arguments give the same run.
    pub fn simulate(&self, workload: &Workload, seed: u64) -> Run {
        self.run(workload, None, seed)
    }

    /// The fleet starts at its own size, within the autoscaler's bounds. A role that it lacks is not added.
    pub fn autoscale(&self, workload: &Workload, scaler: Autoscaler, seed: u64) -> Run {
        let bounded = |count: usize| if count == 0 { 0 } else { count.clamp(scaler.min_workers, scaler.max_workers) };
        let fleet = Self { workers: bounded(self.workers), prefill_workers: bounded(self.prefill_workers), ..*self };
        fleet.run(workload, Some(scaler), seed)
    }

    fn run(&self, workload: &Workload, scaler: Option<Autoscaler>, seed: u64) -> Run {
        let Self { workers, prefill_workers, ranks, speeds, routers, .. } = *self;
        let (policy, share_delay) = (self.scheduler.name(), routers.share_delay.filter(|_| routers.replicas > 1));
        let name = match (scaler, prefill_workers) {
            (Some(Autoscaler { signal, .. }), _) => format!("{policy} by {signal}"),
            (None, 0) => format!("{policy} on {workers}"),
            _ => format!("{policy} on {prefill_workers}P+{workers}D"),
        };
        let mut simulation = Simulation {
            workload,
            speeds,
            now: 0.0,
            agenda: Agenda::new(),
            rng: Rng::with_seed(seed),
            replicas: (0..routers.replicas)
                .map(|number| Replica::new(self, number, seed, share_delay.is_some()))
                .collect(),
            share_delay,
            config: self.scheduler,
            next_scrape: 0.0,
            workers: (0..(workers + prefill_workers) * ranks).map(|_| (Worker::new(speeds), None)).collect(),
            scaling: scaler.map(|scaler| Scaling::new(*self, scaler)),
            flights: Slab::new(),
            fetches: Fetches::default(),
            sessions_begun: 0,
            agents_served: HashSet::new(),
            progress: progress::bar(name.clone(), workload.length()),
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
        self.scale();
        let window = self.workload.agents.as_ref().map(|agents| &agents.window);
        while let Some((time, event)) = self.agenda.pop().filter(|(time, _)| window.is_none_or(|open| *time < open.end))
        {
            self.now = self.now.max(time);
            match event {
                Event::Send(session, turn) => self.send(session, turn),
                Event::Retry(flight) => self.submit(flight),
                Event::Arrive(flight) => self.arrive(flight),
                Event::Step(worker) => self.step(worker),
                Event::Fetched => self.end_fetches(),
                Event::Wake(replica) => self.poll(replica),
                Event::Share(from, updates) => self.share(from, &updates),
                Event::Scale => self.scale(),
            }
        }
        if let Some(window) = window {
            let waiting = self.flights.iter().filter(|(_, flight)| flight.record.cached.is_none());
            let unserved = self.workload.sessions.len() - self.agents_served.len();
            self.run.stop(window, waiting.map(|(_, flight)| flight.record.due), unserved);
        }
        debug_assert!(window.is_some() || self.flights.is_empty(), "a request was left waiting");
    }

    fn begin_session(&mut self) {
        if let Some(session) = self.workload.sessions.get(self.sessions_begun) {
            let is_timed = self.workload.concurrency.is_none() || self.workload.agents.is_some();
            self.schedule(if is_timed { session.start } else { self.now }, session.clone(), session.first_turn);
            self.sessions_begun += 1;
        }
    }

    /// The turn is sent once its pause has passed since `time`.
    fn schedule(&mut self, time: Seconds, session: Session, turn: usize) {
        let ready = time + session.turns[turn].pause;
        let due = self.workload.agents.as_ref().map_or(ready, |agents| agents.due(&session, ready));
        self.agenda.add(due, Event::Send(session, turn));
    }

    fn send(&mut self, session: Session, turn: usize) {
        if turn == 0 && self.workload.concurrency.is_none() {
            self.begin_session();
        }
        let (now, user) = (self.now, &session);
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
            return self.fail(session, turn, "the prompt and its reply do not fit a worker's cache");
        }
        let record = Served { due: now, first_token: now, last_token: now, prompt, cached: None, output };
        let flight =
            self.flights.insert(Flight { session, turn, request, replica: 0, blocks, record, legs: Vec::new() });
        self.submit(flight);
    }

    fn submit(&mut self, id: usize) {
        self.scrape();
        let number = if self.replicas.len() > 1 { self.rng.usize(..self.replicas.len()) } else { 0 };
        let (flight, replica) = (&mut self.flights[id], &mut self.replicas[number]);
        flight.replica = number;
        replica.asking.insert(replica.scheduler.submit(self.now, flight.request.clone(), &[]), id);
        self.poll(number);
    }

    /// Only a config has a saturation detector, and only a config's plugins read the workers' metrics.
    fn scrape(&mut self) {
        if self.config.detector.is_some() && self.now >= self.next_scrape {
            self.next_scrape = self.now + SCRAPE_INTERVAL;
            for replica in &mut self.replicas {
                replica.read(self.now, self.workers.iter().map(|(worker, _)| worker.readings()));
            }
        }
    }

    fn poll(&mut self, number: usize) {
        self.scrape();
        while let Some((flight, outcome)) = self.replicas[number].poll(self.now) {
            self.hear(flight, outcome);
        }
        let Replica { scheduler, alarm, .. } = &mut self.replicas[number];
        self.agenda.reset(alarm, scheduler.next_wake(self.now), Event::Wake(number));
        if let Some((delay, updates)) = self.share_delay.map(|delay| (delay, scheduler.take_updates()))
            && !updates.is_empty()
        {
            self.agenda.add(self.now + delay, Event::Share(number, updates));
        }
    }

    fn share(&mut self, from: usize, updates: &[Update]) {
        for number in (0..self.replicas.len()).filter(|&number| number != from) {
            self.replicas[number].scheduler.apply_updates(self.now, ReplicaId(from as u64), updates);
            self.poll(number);
        }
    }

    fn hear(&mut self, id: usize, outcome: Outcome) {
        match outcome {
            Ok(Decision { decode, prefill, .. }) => {
                self.flights[id].legs = [decode].into_iter().chain(prefill).collect();
                self.agenda.add(self.now + self.speeds.request_s, Event::Arrive(id));
            }
            Err(Rejection::QueueFull { .. }) if self.workload.agents.is_some() => {
                self.agenda.add(self.now + RETRY_PAUSE, Event::Retry(id));
            }
            Err(rejection) => {
                let Flight { session, turn, .. } = self.flights.remove(id);
                match rejection {
                    Rejection::QueueFull { .. } => self.fail(session, turn, "the router's queue was full"),
                    other => self.fail(session, turn, &other.to_string()),
                }
            }
        }
    }

    fn arrive(&mut self, id: usize) {
        let Flight { blocks, record, legs, .. } = &self.flights[id];
        let (number, output) = (legs[legs.len() - 1].endpoint.index(), if legs.len() > 1 { 1 } else { record.output });
        let (offer, is_imported) = (self.offer(&legs[legs.len() - 1], blocks), record.cached.is_some());
        // A reply takes room in the cache too, though no later prompt matches it.
        let blocks = blocks.iter().copied().chain([(self.rng.u64(..), output)]).collect();
        let task = Task { flight: id, blocks, prompt: record.prompt, output, is_imported, offer };
        let (worker, alarm) = &mut self.workers[number];
        worker.add(self.now, task, &mut self.rng);
        self.agenda.reset(alarm, worker.due(), Event::Step(number));
        self.start_fetches(number);
    }

    fn step(&mut self, number: usize) {
        let (worker, alarm) = &mut self.workers[number];
        let news = worker.advance(self.now, &mut self.rng);
        self.agenda.reset(alarm, worker.due(), Event::Step(number));
        self.start_fetches(number);
        if news.is_empty() {
            return;
        }
        for one in news {
            match one {
                News::FirstToken { flight, cached } => {
                    let Flight { record, legs, replica, .. } = &mut self.flights[flight];
                    // Of a split request, the prefill worker's count stands.
                    (record.first_token, record.cached) = (self.now, record.cached.or(Some(cached)));
                    self.replicas[*replica].scheduler.first_token(self.now, legs[legs.len() - 1].leg);
                }
                News::Finished { flight } => self.finish_leg(flight),
            }
        }
        (0..self.replicas.len()).for_each(|replica| self.poll(replica));
    }

    fn finish_leg(&mut self, id: usize) {
        let Flight { blocks, record, legs, replica, .. } = &mut self.flights[id];
        let scheduler = &mut self.replicas[*replica].scheduler;
        let Served { prompt, cached, output, .. } = *record;
        let served = |output| Ending::Served(Some(Usage { prompt, cached, output }));
        let ended = legs.pop().expect("it was running");
        if let Some(decode) = legs.last() {
            scheduler.finish(self.now, ended.leg, served(1));
            let missing = prompt - self.workers[decode.endpoint.index()].0.cache.matched(blocks);
            let delay = self.speeds.request_s + self.speeds.transfer_token_s * missing as f64;
            self.agenda.add(self.now + delay, Event::Arrive(id));
        } else {
            let Flight { session, turn, record, .. } = self.flights.remove(id);
            scheduler.finish(self.now, ended.leg, served(output));
            if self.is_measured() {
                self.run.served.push(Served { last_token: self.now, ..record });
                self.agents_served.extend(self.workload.agents.as_ref().map(|_| session.conversation));
                // A profile without a role filter may give a whole request to a prefill worker.
                self.run.by_worker.get_mut(ended.endpoint.index()).into_iter().for_each(|(_, count)| *count += 1);
            }
            self.move_on(self.now, session, turn);
        }
    }

    fn is_measured(&self) -> bool {
        self.workload.agents.as_ref().is_none_or(|agents| agents.window.contains(&self.now))
    }

    fn fail(&mut self, session: Session, turn: usize, cause: &str) {
        if self.is_measured() {
            self.run.fail(cause);
        }
        self.move_on(self.now + self.workload.agents.as_ref().map_or(0.0, |_| RETRY_PAUSE), session, turn);
    }

    /// A turn has ended, well or not, and its user goes on at `time`.
    fn move_on(&mut self, time: Seconds, session: Session, turn: usize) {
        match self.workload.agents {
            Some(_) => self.progress.set_position(self.now as u64),
            None => self.progress.inc(1),
        }
        self.run.duration = self.now;
        match &self.workload.agents {
            _ if turn + 1 < session.turns.len() => self.schedule(time, session, turn + 1),
            Some(agents) => self.schedule(time, agents.after(&session), 0),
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
