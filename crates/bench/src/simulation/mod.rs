//! The production router on a virtual clock, before modelled workers. This is to it what the proxy is: it submits
//! each request, runs the legs that the verdicts call for, and reports first tokens and usage.

mod agenda;
mod cache;
mod worker;

use std::sync::Arc;

use fastrand::Rng;
use hashbrown::HashMap;
use indicatif::ProgressBar;
use kvloom_route::{
    CacheSize, ConversationId, Demand, Ending, Prompt, PromptKind, RequestId, Role, Router, RouterConfig, Seconds,
    Tokens, Usage, Verdict,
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

/// In a request's body.
const TOKEN_BYTES: u64 = 4;

#[derive(Clone, Copy, Debug)]
pub struct Fleet<'a> {
    pub router: RouterConfig,
    /// At least one.
    pub workers: usize,
    pub prefill_workers: usize,
    /// Of each worker. A rank has a cache and a batch of its own.
    pub ranks: usize,
    /// Of each rank.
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
    demand: Arc<Demand>,
    record: Served,
    decode: Leg,
    /// Set from the decision to split until the prompt is computed.
    prefill: Option<Leg>,
}

#[derive(Clone, Copy)]
struct Leg {
    request: RequestId,
    /// Meaningless until it is placed.
    worker: usize,
}

struct Simulation<'a> {
    workload: &'a Workload,
    speeds: &'a Speeds,
    now: Seconds,
    agenda: Agenda<Event>,
    rng: Rng,
    router: Router,
    router_alarm: Option<Slot>,
    /// By endpoint, each with its alarm.
    workers: Vec<(Worker<'a>, Option<Slot>)>,
    flights: Slab<Flight>,
    /// The flights that wait for a verdict.
    asking: HashMap<RequestId, usize>,
    sessions_begun: usize,
    run: Run,
    progress: ProgressBar,
}

impl Fleet<'_> {
    /// The same arguments give the same run.
    pub fn simulate(&self, workload: &Workload, seed: u64) -> Run {
        let Self { workers, prefill_workers, ranks, speeds, .. } = *self;
        let (mut router, policy) = (Router::new(self.router), self.router.policy.name());
        for number in 0..(workers + prefill_workers) * ranks {
            let id = router.add(if number < workers * ranks { Role::Decode } else { Role::Prefill });
            router.set_cache_size(id, CacheSize::new(speeds.cache_tokens, BLOCK_TOKENS));
            router.set_up(0.0, id, true);
        }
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
            router,
            router_alarm: None,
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
                Event::Wake => self.poll_router(),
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
        let demand = Arc::new(Demand {
            prompt: Prompt::from_blocks(PromptKind::Conversation, blocks.iter().copied(), asked.is_cut),
            conversation: Some(ConversationId::new("", &(user.conversation ^ user.salt).to_le_bytes())),
            streamed: true,
            bytes: TOKEN_BYTES * blocks.iter().map(|(_, tokens)| tokens).sum::<Tokens>(),
            ..Demand::default()
        });
        let (prompt, output) = (demand.prompt.tokens(), Tokens::from(asked.output));
        if prompt + output > self.speeds.cache_tokens {
            self.run.fail("the prompt and its reply do not fit a worker's cache");
            return self.move_on(session, turn);
        }
        let decode = Leg { request: self.router.submit(now, demand.clone(), Role::Decode, &[]), worker: 0 };
        let record = Served { due: now, first_token: now, last_token: now, prompt, cached: None, output };
        let flight = self.flights.insert(Flight { session, turn, blocks, demand, record, decode, prefill: None });
        self.asking.insert(decode.request, flight);
        self.poll_router();
    }

    fn poll_router(&mut self) {
        while let Some((request, verdict)) = self.router.poll(self.now) {
            let flight = self.asking.remove(&request).expect("a request has one verdict");
            self.hear(flight, verdict);
        }
        self.agenda.reset(&mut self.router_alarm, self.router.next_wake(self.now), Event::Wake);
    }

    fn hear(&mut self, id: usize, verdict: Verdict) {
        let Ok(placement) = verdict else {
            let Flight { session, turn, decode, prefill, .. } = self.flights.remove(id);
            for leg in prefill.into_iter().chain([decode]) {
                self.router.finish(self.now, leg.request, Ending::Abandoned);
            }
            self.run.fail("the router's queue was full");
            return self.move_on(session, turn);
        };
        let flight = &mut self.flights[id];
        flight.prefill.as_mut().unwrap_or(&mut flight.decode).worker = placement.endpoint.index();
        if placement.split {
            let request = self.router.submit(self.now, flight.demand.clone(), Role::Prefill, &[]);
            flight.prefill = Some(Leg { request, worker: 0 });
            self.asking.insert(request, id);
        } else {
            self.agenda.add(self.now + self.speeds.request_s, Event::Arrive(id));
        }
    }

    fn arrive(&mut self, id: usize) {
        let Flight { blocks, record, decode, prefill, .. } = &self.flights[id];
        let (leg, output) = prefill.map_or((*decode, record.output), |leg| (leg, 1));
        // A reply takes room in the cache too, though no later prompt matches it.
        let blocks = blocks.iter().copied().chain([(self.rng.u64(..), output)]).collect();
        let task = Task { flight: id, blocks, prompt: record.prompt, output, is_imported: record.cached.is_some() };
        let (worker, alarm) = &mut self.workers[leg.worker];
        worker.add(self.now, task, &mut self.rng);
        self.agenda.reset(alarm, worker.due(), Event::Step(leg.worker));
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
                    let Flight { record, decode, prefill, .. } = &mut self.flights[flight];
                    // Of a split request, the prefill worker's count stands.
                    (record.first_token, record.cached) = (self.now, record.cached.or(Some(cached)));
                    self.router.first_token(self.now, prefill.unwrap_or(*decode).request);
                }
                News::Finished { flight } => self.finish_leg(flight),
            }
        }
        self.poll_router();
    }

    fn finish_leg(&mut self, id: usize) {
        let Flight { blocks, record, decode, prefill, .. } = &mut self.flights[id];
        let Served { prompt, cached, output, .. } = *record;
        let served = |output| Ending::Served(Some(Usage { prompt, cached, output }));
        if let Some(prefill) = prefill.take() {
            self.router.finish(self.now, prefill.request, served(1));
            let missing = prompt - self.workers[decode.worker].0.cache.matched(blocks);
            let delay = self.speeds.request_s + self.speeds.transfer_token_s * missing as f64;
            self.agenda.add(self.now + delay, Event::Arrive(id));
        } else {
            let Flight { session, turn, record, decode, .. } = self.flights.remove(id);
            self.router.finish(self.now, decode.request, served(output));
            self.run.served.push(Served { last_token: self.now, ..record });
            self.run.by_worker[decode.worker].1 += 1;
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
