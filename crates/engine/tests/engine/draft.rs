//! A draft model changes the number of steps and nothing else, and stands down when it does not pay.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvloom_engine::{DraftInfo, Drafter, Request, Sampling, Scheduler};
use kvloom_model::{Backend, BlockMemory, Chunk, ForwardError, Isa, LogitsSink, Place};

use crate::fake::{Fake, Layers, Outcome, Rig, VOCAB, greedy};

/// The microseconds that a pass takes: for its first row, and for each further one.
const LARGE: [u64; 2] = [25_000, 500];
const SMALL: [u64; 2] = [3000, 250];

/// What a test can see and change of a draft.
#[derive(Default)]
struct Controls {
    micros: AtomicU64,
    is_wrong: AtomicBool,
    /// The tokens of each of its passes.
    passes: Mutex<Vec<usize>>,
}

/// A back end that takes time on the test's clock. As a draft it is the engine's own model, unless it is made wrong.
struct Timed {
    fake: Fake,
    cost: [u64; 2],
    controls: Arc<Controls>,
    is_draft: bool,
}

impl Backend for Timed {
    fn forward(&mut self, batch: &[Chunk<'_>], sink: &LogitsSink<'_>) -> Result<(), ForwardError> {
        let rows: usize = batch.iter().map(|chunk| chunk.tokens.len()).sum();
        self.controls.micros.fetch_add(self.cost[0] + (rows as u64 - 1) * self.cost[1], Relaxed);
        self.controls.passes.lock().unwrap().extend(self.is_draft.then_some(rows));
        let is_wrong = self.is_draft && self.controls.is_wrong.load(Relaxed);
        self.fake.forward(batch, &|row, logits| {
            logits[100] = if is_wrong { 50.0 } else { logits[100] };
            sink(row, logits);
        })
    }

    fn relocate(&mut self, from: Place<'_>, to: Place<'_>, tokens: usize) {
        self.fake.relocate(from, to, tokens);
    }

    fn memory(&self) -> Arc<dyn BlockMemory> {
        self.fake.memory()
    }
}

struct Drafting {
    rig: Rig,
    backend: Timed,
    controls: Arc<Controls>,
}

impl Drafting {
    /// The draft has `blocks` blocks, and a pass of it has this `cost`.
    fn new(mut rig: Rig, layers: Layers, blocks: usize, cost: [u64; 2]) -> Self {
        let (controls, start, size) = (Arc::<Controls>::default(), Instant::now(), rig.info.block_size);
        let roomy = || Rig::of(layers, size, 100_000, 100_000, 8).fake;
        let info = DraftInfo { cache: layers.shape(size), blocks, context: 4000, vocab_size: VOCAB, tokens: 5 };
        let draft = Timed { fake: roomy(), cost, controls: controls.clone(), is_draft: true };
        let clock = controls.clone();
        let clock = Box::new(move || start + Duration::from_micros(clock.micros.load(Relaxed)));
        let drafter = Drafter::new(Box::new(draft), info, Isa::best(), clock);
        rig.scheduler = Scheduler::new(rig.info, Isa::best(), rig.store.clone()).with_drafter(Some(drafter));
        let backend = Timed {
            fake: std::mem::replace(&mut rig.fake, roomy()),
            cost: LARGE,
            controls: controls.clone(),
            is_draft: false,
        };
        Self { rig, backend, controls }
    }

    fn dense(cost: [u64; 2]) -> Self {
        Self::new(Rig::new(16, 250, 512, 16), Layers::DENSE, 500, cost)
    }

    fn serve(&mut self, requests: &[Request]) -> Vec<Outcome> {
        let generations: Vec<_> = requests.iter().map(|request| self.rig.add(request.clone())).collect();
        while !self.rig.scheduler.is_idle() {
            self.rig.scheduler.step(&mut self.backend, self.rig.now);
            self.rig.scheduler.send_events();
        }
        generations.into_iter().map(Outcome::of).collect()
    }

    /// The time that a reply takes, as a multiple of its time without a draft.
    fn time(&mut self, seed: u32, prompt: u64, tokens: u64) -> f64 {
        let before = self.controls.micros.load(Relaxed);
        self.serve(&[greedy(vec![seed; prompt as usize], tokens as usize)]);
        (self.controls.micros.load(Relaxed) - before) as f64 / (tokens * LARGE[0] + (prompt - 1) * LARGE[1]) as f64
    }

    /// The most tokens that the draft has read in a pass since the last call.
    fn most_read(&self) -> usize {
        self.controls.passes.lock().unwrap().drain(..).max().unwrap_or(0)
    }
}

#[test]
fn a_draft_changes_no_token_or_logprob_whatever_its_layers_and_room() {
    let kinds = [Layers::DENSE, Layers { window: 6, ..Layers::DENSE }, Layers { state_tokens: 9, ..Layers::DENSE }];
    for layers in kinds {
        let (mut guessed, mut right) = (0, 0);
        for seed in 0..30 {
            let mut rng = Rng::with_seed(seed);
            let rig = Rig::of(layers, 4, rng.usize(16..60), rng.usize(2..40), 12);
            let mut drafting = Drafting::new(rig, layers, rng.usize(4..80), SMALL);
            for _ in 0..3 {
                let count = rng.usize(1..11);
                let mut request = |_| {
                    let sampling =
                        Sampling { temperature: [0.0, 0.3][rng.usize(..2)], seed: Some(seed), ..Sampling::default() };
                    let prompt: Vec<_> = (0..rng.usize(1..20)).map(|_| rng.u32(..2)).collect();
                    Request { sampling, ..greedy(prompt, rng.usize(1..40)) }
                };
                let requests: Vec<_> = (0..count).map(&mut request).collect();
                for (request, outcome) in requests.iter().zip(drafting.serve(&requests)) {
                    let alone = Rig::of(layers, 4, 16, 64, 1).serve(request.clone());
                    assert_eq!(outcome.visible, alone.visible, "{layers:?}, seed {seed}");
                }
            }
            let stats = drafting.rig.scheduler.stats();
            (guessed, right) = (guessed + stats.guessed_tokens, right + stats.right_guesses);
        }
        assert!(right > 500 && guessed > right + 100, "{layers:?}: {right} of {guessed}");
    }
}

#[test]
fn a_draft_that_is_always_right_stays_so_through_every_kind_of_layer() {
    for layers in [Layers::DENSE, Layers { window: 6, state_tokens: 9, full: true }] {
        let mut drafting = Drafting::new(Rig::of(layers, 4, 200, 512, 4), layers, 200, SMALL);
        assert!(drafting.time(1, 300, 200) < 0.5);
        let stats = drafting.rig.scheduler.stats();
        assert_eq!(stats.right_guesses, stats.guessed_tokens);
    }
}

#[test]
fn a_draft_stands_down_while_it_is_wrong_and_comes_back() {
    let mut drafting = Drafting::dense(SMALL);
    assert!(drafting.time(1, 20, 200) < 0.5);
    drafting.controls.is_wrong.store(true, Relaxed);
    assert!(drafting.time(2, 20, 200) < 1.07);
    let times = [drafting.time(3, 20, 200), drafting.time(4, 3000, 100)];
    assert!(times[0] < 1.035 && times[1] < 1.05, "{times:?}");
    drafting.controls.is_wrong.store(false, Relaxed);
    assert!(drafting.time(5, 20, 600) < 0.7);
}

#[test]
fn a_draft_that_is_no_faster_than_its_model_costs_little() {
    assert!(Drafting::dense(LARGE).time(1, 20, 300) < 1.04);
}

#[test]
fn the_next_turn_is_read_from_where_the_last_ended_unless_its_salt_differs() {
    let mut drafting = Drafting::dense(SMALL);
    let reply = drafting.serve(&[greedy(0..200, 30)]).remove(0).tokens();
    assert!(drafting.most_read() > 200);
    let next = greedy((0..200).chain(reply).chain(0..10), 30);
    drafting.serve(std::slice::from_ref(&next));
    assert!((10..20).contains(&drafting.most_read()));
    drafting.serve(&[Request { salt: Some("other".into()), ..next }]);
    assert!(drafting.most_read() > 200);
}

#[test]
fn a_busy_engine_and_a_short_reply_to_a_long_prompt_do_not_run_the_draft() {
    let mut drafting = Drafting::dense(SMALL);
    drafting.serve(&Vec::from_iter((0..9).map(|seed| greedy([seed; 5], 30))));
    assert_eq!(drafting.most_read(), 0);
    drafting.time(1, 20, 50);
    drafting.most_read();
    drafting.time(2, 3000, 4);
    assert_eq!(drafting.most_read(), 0);
}
