//! More conversations than the caches hold.

use fastrand::Rng;
use kvloom_route::{
    CacheSize, Ending, PolicyConfig, Prompt, PromptKind, QueueSize, Rejection, RequestId, RoutingRequest,
};

use crate::{Fleet, streamed};

const BLOCK: u64 = 100;
const CACHE_BLOCKS: u64 = 1000;

/// The first `blocks` of a conversation.
fn turn(conversation: u64, blocks: u64) -> RoutingRequest {
    streamed(&Prompt::from_keys(PromptKind::Conversation, (0..blocks).map(|block| conversation << 32 | block), BLOCK))
}

/// One worker, with the requests that it runs.
struct Worker {
    fleet: Fleet,
    running: Vec<RequestId>,
}

impl Worker {
    fn new(config: PolicyConfig) -> Self {
        let mut fleet = Fleet::with(config, 1);
        fleet.scheduler.set_cache_size(fleet.ids[0], CacheSize::new(CACHE_BLOCKS * BLOCK, 1));
        Self { fleet, running: Vec::new() }
    }

    /// It takes one request at a time, has one, and holds the first 100 blocks of conversations 0 and 1.
    fn busy(queue_limit: QueueSize) -> Self {
        let mut worker = Self::new(PolicyConfig { max_in_flight: Some(1), queue_limit, ..PolicyConfig::default() });
        (0..2).for_each(|conversation| _ = worker.fleet.run(&turn(conversation, 100).prompt));
        worker.submit(RoutingRequest::default());
        worker
    }

    /// Returns the request, and whether it started at once.
    fn submit(&mut self, request: RoutingRequest) -> (RequestId, bool) {
        let id = self.fleet.submit(request);
        (id, self.started().contains(&id))
    }

    fn started(&mut self) -> Vec<RequestId> {
        let started =
            Vec::from_iter(self.fleet.verdicts().into_iter().map(|(id, verdict)| verdict.map(|_| id).unwrap()));
        self.running.extend(&started);
        started
    }

    /// Ends the oldest running request, and returns those that start.
    fn advance(&mut self) -> Vec<RequestId> {
        self.fleet.scheduler.finish(self.fleet.now, self.running.remove(0), Ending::Served(None));
        self.started()
    }

    /// Conversations that together outgrow the cache take turns, so each comes back evicted.
    fn lose_conversations(&mut self) {
        (0..300).for_each(|number| _ = self.fleet.run(&turn(1000 + number % 12, 100).prompt));
    }
}

fn roomy() -> QueueSize {
    PolicyConfig::default().queue_limit
}

#[test]
fn a_warm_turn_passes_cold_ones_of_any_age_and_tenant_but_not_of_a_higher_priority() {
    for seed in 0..20 {
        let (mut rng, mut worker) = (Rng::with_seed(seed), Worker::busy(roomy()));
        for conversation in 10..rng.u64(11..60) {
            worker.submit(RoutingRequest { tenant: rng.u8(..3).to_string(), ..turn(conversation, rng.u64(20..200)) });
            worker.fleet.now += 100.0 * rng.f64();
        }
        let warm = worker.submit(RoutingRequest { tenant: rng.u8(..4).to_string(), ..turn(0, rng.u64(100..150)) }).0;
        let urgent = worker.submit(RoutingRequest { priority: 1, ..turn(9, 200) }).0;
        assert_eq!([worker.advance(), worker.advance()], [[urgent], [warm]], "seed {seed}");
    }
}

#[test]
fn endless_warm_turns_leave_cold_ones_a_quarter_of_the_tokens() {
    for (seed, new_tenants) in (0..10).zip([false, true].into_iter().cycle()) {
        let (mut rng, mut worker) = (Rng::with_seed(seed), Worker::busy(roomy()));
        let size = rng.u64(20..100);
        let mut cold = Vec::from_iter((10..15).map(|conversation| worker.submit(turn(conversation, size)).0));
        let mut warm_blocks = 0;
        for number in 1.. {
            let tail = (0..10).map(|block| number << 40 | block);
            let prompt = Prompt::from_keys(PromptKind::Conversation, (0..100).chain(tail), BLOCK);
            let tenant = if new_tenants { number.to_string() } else { String::new() };
            worker.submit(RoutingRequest { tenant, ..streamed(&prompt) });
            let started = worker.advance()[0];
            match cold.iter().position(|&id| id == started) {
                Some(position) => _ = cold.remove(position),
                None => warm_blocks += 10,
            }
            assert!(warm_blocks <= 3 * 5 * size + 10, "seed {seed}: cold turns starve");
            if cold.is_empty() {
                break;
            }
        }
        assert!(warm_blocks > 2 * 5 * size, "seed {seed}: {warm_blocks}");
    }
}

#[test]
fn a_tenant_with_warm_turns_and_one_with_cold_ones_share_equally() {
    let mut worker = Worker::busy(roomy());
    let warm = Vec::from_iter((1..200).map(|number: u64| {
        let prompt =
            Prompt::from_keys(PromptKind::Conversation, (0..100).chain((0..20).map(|n| number << 40 | n)), BLOCK);
        worker.submit(RoutingRequest { tenant: "warm".into(), ..streamed(&prompt) }).0
    }));
    (10..200).for_each(|conversation| _ = worker.submit(turn(conversation, 20)));
    let served = (0..200).filter(|_| warm.contains(&worker.advance()[0])).count();
    assert!((100..=105).contains(&served), "{served}");
}

#[test]
fn a_turn_that_is_evicted_while_it_waits_goes_behind_the_warm_ones() {
    let mut worker = Worker::busy(roomy());
    let [lost, kept] = [turn(0, 101), turn(1, 150)].map(|request| worker.submit(request).0);
    worker.submit(RoutingRequest { priority: 1, ..turn(1, 950) });
    assert_eq!([(); 3].map(|()| worker.advance()[0])[1..], [kept, lost]);
}

#[test]
fn a_full_queue_sheds_a_cold_turn_before_a_newer_warm_one() {
    let mut worker = Worker::busy(QueueSize { requests: 2, ..roomy() });
    let ids = [turn(10, 50), turn(11, 50), turn(0, 101)].map(|request| worker.fleet.submit(request));
    assert!(matches!(worker.fleet.verdicts()[..], [(id, Err(Rejection::QueueFull { .. }))] if id == ids[1]));
}

#[test]
fn a_crowded_worker_takes_no_cold_turn_while_conversations_are_being_lost() {
    for is_losing in [false, true] {
        let mut worker = Worker::new(PolicyConfig::default());
        if is_losing {
            worker.lose_conversations();
        }
        assert!(worker.submit(turn(0, 700)).1, "an idle worker takes any");
        let (cold, started) = worker.submit(turn(1, 50));
        assert_eq!(started, !is_losing);
        assert!(worker.submit(turn(2, 2)).1, "a slight prompt is not cold");
        assert_eq!(worker.advance().contains(&cold), is_losing);
    }
}

#[test]
fn a_cold_turn_that_a_crowded_worker_keeps_waiting_is_passed_by_its_own_priority_alone() {
    let mut worker = Worker::new(PolicyConfig::default());
    worker.lose_conversations();
    worker.submit(turn(0, 700));
    let (cold, _) = worker.submit(turn(1, 50));
    let (low, started) = worker.submit(RoutingRequest { priority: -1, ..turn(0, 701) });
    assert!(!started && worker.submit(turn(0, 702)).1);
    assert_eq!([worker.advance(), worker.advance()], [vec![], vec![cold, low]]);
}

#[test]
fn lost_conversations_return_in_order_of_arrival_after_the_shortest() {
    let mut worker = Worker::new(PolicyConfig { max_in_flight: Some(1), ..PolicyConfig::default() });
    worker.lose_conversations();
    worker.submit(RoutingRequest::default());
    let ids = [(0, 300), (1, 100), (2, 200), (3, 100), (4, 10)].map(|(conversation, blocks)| {
        worker.fleet.now += 0.1;
        worker.submit(turn(conversation, blocks)).0
    });
    assert_eq!([(); 5].map(|()| worker.advance()[0]), [4, 0, 1, 2, 3].map(|number| ids[number]));
}

#[test]
fn a_warm_turn_waits_for_a_slot_on_its_own_worker_while_conversations_are_being_lost() {
    for is_losing in [false, true] {
        let mut fleet = Fleet::with(PolicyConfig { max_in_flight: Some(1), ..PolicyConfig::default() }, 2);
        for id in fleet.ids.clone() {
            fleet.scheduler.set_cache_size(id, CacheSize::new(CACHE_BLOCKS * BLOCK, 1));
        }
        let conversations = if is_losing { 40 } else { 4 };
        (0..600).for_each(|number| _ = fleet.run(&turn(1000 + number % conversations, 100).prompt));
        let (running, home) = fleet.start(&turn(0, 100).prompt);
        fleet.submit(turn(0, 101));
        assert_eq!(fleet.verdicts().is_empty(), is_losing);
        fleet.scheduler.finish(fleet.now, running, Ending::Served(None));
        let later = Vec::from_iter(fleet.verdicts().into_iter().map(|(_, placement)| placement.unwrap().endpoint));
        assert_eq!(later, Vec::from_iter(is_losing.then_some(home.endpoint)));
    }
}
