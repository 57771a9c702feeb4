use std::collections::BTreeSet;

use fastrand::Rng;
use kvloom_route::{Ending, Policy, PolicyConfig, Prompt, PromptKind, QueueSize, Rejection, RequestId, RoutingRequest};

use crate::{Fleet, streamed};

/// One worker that takes one request at a time, and has one.
struct Line {
    fleet: Fleet,
    running: RequestId,
    prompts: u64,
}

impl Line {
    fn new(queue_limit: QueueSize) -> Self {
        let config = PolicyConfig { policy: Policy::Cost, queue_limit, max_in_flight: Some(1), ..Default::default() };
        let mut fleet = Fleet::with(config, 1);
        Self { running: fleet.start(&Prompt::default()).0, fleet, prompts: 0 }
    }

    fn roomy() -> Self {
        Self::new(PolicyConfig::default().queue_limit)
    }

    fn join(&mut self, tokens: u64, request: RoutingRequest) -> RequestId {
        self.prompts += 1;
        let prompt = Prompt::from_keys(PromptKind::Completion, [self.prompts], tokens);
        self.fleet.submit(RoutingRequest { prompt, ..request })
    }

    /// Ends the running request, and returns the one that takes its place.
    fn advance(&mut self) -> RequestId {
        self.fleet.scheduler.finish(self.fleet.now, self.running, Ending::Abandoned);
        let [(id, Ok(_))] = self.fleet.verdicts()[..] else { panic!("one request should start") };
        self.running = id;
        id
    }
}

fn from(tenant: u64) -> RoutingRequest {
    RoutingRequest { tenant: tenant.to_string(), ..streamed(&Prompt::default()) }
}

#[test]
fn priority_goes_first_and_then_the_cheapest() {
    let mut line = Line::roomy();
    let ids = [(900, 0), (100, 0), (5000, 1), (10, -1), (500, 0)]
        .map(|(tokens, priority)| line.join(tokens, RoutingRequest { priority, ..from(0) }));
    assert_eq!([(); 5].map(|()| line.advance()), [2, 1, 4, 0, 3].map(|number| ids[number]));
}

#[test]
fn a_long_prompt_is_not_starved_by_short_ones() {
    let mut line = Line::roomy();
    let long = line.join(10_000, from(0));
    let overtaken = (0..1000).position(|_| {
        line.fleet.now += 0.1;
        line.join(100, from(0));
        line.advance() == long
    });
    assert!(overtaken.is_some_and(|times| times > 0), "{overtaken:?}");
}

#[test]
fn tenants_share_by_tokens_whatever_the_size_and_number_of_their_requests() {
    for seed in 0..20 {
        let (mut rng, mut line) = (Rng::with_seed(seed), Line::roomy());
        let sizes = [rng.u64(1000..2000), rng.u64(2000..8000), rng.u64(8000..16_000)];
        let mut owners = Vec::new();
        for (tenant, size) in sizes.into_iter().enumerate() {
            owners.extend((0..rng.usize(200..400)).map(|_| (line.join(size, from(tenant as u64)), tenant)));
        }
        let mut served = [0; 3];
        for _ in 0..200 {
            let id = line.advance();
            let (_, tenant) = *owners.iter().find(|(owned, _)| *owned == id).unwrap();
            served[tenant] += sizes[tenant];
            let (least, most) = (served.iter().min().unwrap(), served.iter().max().unwrap());
            assert!(most - least <= sizes[2] + most / 15, "seed {seed}: {served:?}");
        }
    }
}

#[test]
fn a_full_queue_sheds_the_last_priority_and_then_the_greediest_tenant() {
    let mut line = Line::new(QueueSize { requests: 3, bytes: u64::MAX });
    let low = line.join(10, RoutingRequest { priority: -1, ..from(0) });
    let greedy = [(); 2].map(|()| line.join(10, from(1)));
    assert_eq!(line.fleet.verdicts(), []);
    for (tenant, shed) in [(2, low), (3, greedy[1])] {
        line.join(10, from(tenant));
        assert!(matches!(line.fleet.verdicts()[..], [(id, Err(Rejection::QueueFull { .. }))] if id == shed));
    }
}

#[test]
fn a_limit_on_time_counts_the_held_prompts_work() {
    // Until a reply has been timed, a worker is taken to compute 10,000 tokens a second.
    for (tokens, kept) in [(100, 98), (1000, 9), (50_000, 1)] {
        let config = PolicyConfig { max_in_flight: Some(1), max_queue_time: Some(0.99), ..Default::default() };
        let mut fleet = Fleet::with(config, 1);
        let mut line = Line { running: fleet.start(&Prompt::default()).0, fleet, prompts: 0 };
        let ids = [(); 200].map(|()| line.join(tokens, from(0)));
        let shed: BTreeSet<_> = line.fleet.verdicts().into_iter().map(|(id, _)| id).collect();
        assert_eq!(Vec::from_iter(shed), ids[kept..], "prompts of {tokens} tokens");
    }
}

#[test]
fn the_queue_keeps_its_bounds_and_gives_each_request_one_verdict() {
    for seed in 0..50 {
        let mut rng = Rng::with_seed(seed);
        let limit = QueueSize { requests: rng.usize(..12), bytes: rng.u64(..5000) };
        let (mut line, mut held) = (Line::new(limit), BTreeSet::new());
        for _ in 0..300 {
            line.fleet.now += rng.f64();
            let leaver = rng.choice(&held).copied();
            match (rng.u8(..5), leaver) {
                (0, _) => _ = line.fleet.scheduler.finish(line.fleet.now, line.running, Ending::Served(None)),
                (1, Some((id, bytes))) => {
                    line.fleet.scheduler.finish(line.fleet.now, id, Ending::Abandoned);
                    held.remove(&(id, bytes));
                }
                _ => {
                    let (bytes, priority) = (rng.u64(..1000), rng.i64(-1..2));
                    held.insert((
                        line.join(rng.u64(1..9000), RoutingRequest { bytes, priority, ..from(rng.u64(..3)) }),
                        bytes,
                    ));
                }
            }
            for (id, verdict) in line.fleet.verdicts() {
                assert_eq!(held.iter().filter(|(waiting, _)| *waiting == id).count(), 1, "seed {seed}");
                held.retain(|(waiting, _)| *waiting != id);
                line.running = verdict.map_or(line.running, |_| id);
            }
            let size = line.fleet.scheduler.queue_size();
            assert_eq!(size, QueueSize { requests: held.len(), bytes: held.iter().map(|(_, bytes)| bytes).sum() });
            assert!(size.requests <= limit.requests && size.bytes <= limit.bytes, "seed {seed}");
            assert!(held.is_empty() || line.fleet.status(0).load.requests == 1, "seed {seed}: the worker idles");
        }
    }
}

#[test]
fn held_requests_are_refused_when_their_last_worker_goes() {
    let mut line = Line::roomy();
    let id = line.join(10, from(0));
    line.fleet.set_up(0, false);
    assert_eq!(line.fleet.verdicts(), [(id, Err(Rejection::NoEndpoint))]);
}

#[test]
fn a_short_or_urgent_prompt_is_not_held_for_a_worker_that_interleaves() {
    for interleaves in [false, true] {
        let mut fleet = Fleet::new(Policy::Cost, 1, crate::ROOMY);
        let mut prompts = 0..;
        let mut starts = |fleet: &mut Fleet, tokens, priority| {
            let prompt = Prompt::from_keys(PromptKind::Completion, prompts.next(), tokens);
            let id = fleet.submit(RoutingRequest { priority, ..streamed(&prompt) });
            (id, !fleet.verdicts().is_empty())
        };
        // Prompts that take a second each, one after another, show that the worker has no room beside one.
        for _ in 0..8 {
            let (first, second) = (starts(&mut fleet, 1000, 0).0, starts(&mut fleet, 1000, 0).0);
            for id in [first, second] {
                fleet.now += 1.0;
                fleet.scheduler.first_token(fleet.now, id);
                fleet.scheduler.finish(fleet.now, id, Ending::Served(None));
                fleet.verdicts();
            }
        }
        if interleaves {
            fleet.scheduler.set_interleaving(fleet.ids[0]);
        }
        assert!(starts(&mut fleet, 10_000, 0).1);
        let (short, started) = starts(&mut fleet, 3000, 0);
        assert_eq!(started, interleaves);
        let (held, started) = starts(&mut fleet, 3000, 0);
        assert!(!started, "the two together are over half of the long one");
        assert!(!starts(&mut fleet, 10, -1).1);
        let (urgent, started) = starts(&mut fleet, 20_000, 1);
        assert_eq!(started, interleaves);
        [urgent, short].into_iter().for_each(|id| _ = fleet.scheduler.finish(fleet.now, id, Ending::Abandoned));
        assert_eq!(fleet.verdicts().iter().any(|&(id, _)| id == held), interleaves);
    }
}
