use fastrand::Rng;
use kvloom_route::{
    AffinityConfig, CacheSize, ConversationId, Ending, Load, Pod, Policy, PolicyConfig, Prompt, ReplicaId, RequestId,
    ResponseId, Role, RoutingRequest, Seconds, Update,
};

use crate::{Fleet, chat, completion, streamed};

const SERVED: Ending = Ending::Served(None);

/// A replica that has the workers of these numbers, in this order.
fn replica(config: PolicyConfig, workers: impl IntoIterator<Item = usize>) -> Fleet {
    let mut fleet = Fleet::with(config, 0);
    fleet.scheduler.share();
    for worker in workers {
        let id = fleet.scheduler.add(Pod::new(format!("worker {worker}"), String::new(), Role::Decode.labels()));
        fleet.scheduler.set_up(0.0, id, true);
        fleet.ids.push(id);
    }
    fleet
}

fn replicas<const N: usize>(config: PolicyConfig, workers: usize) -> [Fleet; N] {
    std::array::from_fn(|_| replica(config, 0..workers))
}

fn one_slot() -> PolicyConfig {
    PolicyConfig { max_in_flight: Some(1), ..PolicyConfig::default() }
}

fn hear(fleet: &mut Fleet, from: usize, updates: &[Update]) {
    fleet.scheduler.apply_updates(fleet.now, ReplicaId(from as u64), updates);
}

/// Delivers all updates until there are no more. Returns the requests that this places, each with its replica.
fn settle(all: &mut [Fleet]) -> Vec<(usize, RequestId)> {
    let mut placed = Vec::new();
    loop {
        for (number, fleet) in all.iter_mut().enumerate() {
            placed.extend(fleet.verdicts().into_iter().map(|(id, verdict)| verdict.map(|_| (number, id)).unwrap()));
        }
        let news = Vec::from_iter(all.iter_mut().map(|fleet| fleet.scheduler.take_updates()));
        if news.iter().all(Vec::is_empty) {
            return placed;
        }
        for (from, updates) in news.iter().enumerate().filter(|(_, updates)| !updates.is_empty()) {
            (0..all.len()).filter(|&to| to != from).for_each(|to| hear(&mut all[to], from, updates));
        }
    }
}

fn recap(fleet: &Fleet) -> Vec<Update> {
    let endpoints = fleet.ids.iter().filter_map(|&id| fleet.scheduler.recap_endpoint(id));
    endpoints.chain(fleet.scheduler.recap_homes(fleet.now)).collect()
}

fn document(number: u32, tokens: u32) -> Prompt {
    completion(number << 20..(number << 20) + tokens)
}

fn turn_of(conversation: &str, prompt: &Prompt) -> RoutingRequest {
    RoutingRequest { conversation: Some(ConversationId::new("model", conversation.as_bytes())), ..streamed(prompt) }
}

#[test]
fn a_peers_request_is_indexed_and_counted_on_the_same_worker_however_the_workers_are_listed() {
    let mut all = [replica(PolicyConfig::default(), [0, 1, 2]), replica(PolicyConfig::default(), [2, 1, 0])];
    let prompt = document(1, 1000);
    let (id, placement) = all[0].start(&prompt);
    settle(&mut all);
    let there = 2 - placement.endpoint.index();
    assert_eq!(all[1].prefix_match(there, &prompt).matched, 1000);
    assert_eq!(all[1].status(there).load, Load { requests: 1, context: 1000, prefilling: 1, queued_prefill: 1000 });

    all[0].scheduler.first_token(0.5, id);
    settle(&mut all);
    assert_eq!(all[1].status(there).load, Load { requests: 1, context: 1000, prefilling: 0, queued_prefill: 0 });
    let rate = all[0].status(placement.endpoint.index()).prefill_rate;
    assert!(rate.is_some() && all[1].status(there).prefill_rate == rate);

    all[0].scheduler.finish(1.0, id, SERVED);
    settle(&mut all);
    assert_eq!(all[1].status(there).load, Load::default());
}

#[test]
fn a_free_worker_goes_to_the_best_request_of_all_replicas_and_to_no_other() {
    let mut all = replicas::<3>(one_slot(), 1);
    let (mut running, _) = all[0].start(&document(0, 100));
    settle(&mut all);
    let waiting = [(0, 3000), (1, 1000), (2, 4000), (1, 2000)].map(|(replica, tokens)| {
        let id = all[replica].submit(streamed(&document(tokens, tokens)));
        assert_eq!(settle(&mut all), []);
        (replica, id)
    });
    assert_eq!(all.each_ref().map(|fleet| fleet.scheduler.queue_size().requests), [1, 2, 1]);
    let mut owner = 0;
    for next in [1, 3, 0, 2] {
        all[owner].scheduler.finish(0.0, running, SERVED);
        assert_eq!(settle(&mut all), [waiting[next]]);
        (owner, running) = waiting[next];
    }
}

#[test]
fn tenants_take_turns_across_replicas() {
    let mut all = replicas::<2>(one_slot(), 1);
    let mut running = (0, all[0].start(&document(0, 100)).0);
    let mut tenants = Vec::new();
    for (number, (replica, tenant)) in (1..).zip([(0, "a"), (1, "a"), (0, "a"), (1, "a"), (1, "b"), (1, "b")]) {
        settle(&mut all);
        let request = RoutingRequest { tenant: tenant.to_owned(), ..streamed(&document(number, 100)) };
        tenants.push(((replica, all[replica].submit(request)), tenant));
    }
    settle(&mut all);
    let order = [(); 6].map(|()| {
        all[running.0].scheduler.finish(0.0, running.1, SERVED);
        [running] = settle(&mut all)[..].try_into().unwrap();
        tenants.iter().find(|(request, _)| *request == running).unwrap().1
    });
    assert_eq!(order, ["a", "b", "a", "b", "a", "a"]);
}

#[test]
fn a_silent_peers_requests_hold_a_worker_once_and_briefly() {
    let mut all = replicas::<2>(one_slot(), 1);
    let (running, _) = all[0].start(&document(0, 100));
    settle(&mut all);
    (1..20).for_each(|number| _ = all[1].submit(streamed(&document(number, 100))));
    settle(&mut all);
    let [mine, _] = &mut all;
    let id = mine.submit(streamed(&document(20, 5000)));
    mine.now = 0.01;
    mine.scheduler.finish(mine.now, running, SERVED);
    assert_eq!(mine.verdicts(), []);
    mine.now = mine.scheduler.next_wake(mine.now).unwrap();
    assert!(mine.now < 0.1);
    assert!(matches!(mine.verdicts()[..], [(placed, Ok(_))] if placed == id));
}

#[test]
fn a_peer_that_cannot_reach_a_worker_does_not_keep_others_from_it() {
    let mut all = replicas::<2>(one_slot(), 2);
    all[1].set_up(1, false);
    all[1].start(&document(0, 100));
    (1..50).for_each(|number| _ = all[1].submit(streamed(&document(number, 100))));
    settle(&mut all);
    let id = all[0].submit(streamed(&document(50, 5000)));
    let placed = (1..=20).find_map(|step| {
        all.iter_mut().for_each(|fleet| fleet.now = f64::from(step) / 100.0);
        all.iter_mut().for_each(|fleet| fleet.scheduler.tick(fleet.now));
        settle(&mut all).pop()
    });
    assert_eq!(placed, Some((0, id)));
}

#[test]
fn a_dead_peers_load_expires_and_its_prefixes_stay() {
    let mut all = replicas::<2>(PolicyConfig::default(), 1);
    let prompt = document(1, 1000);
    all[0].start(&prompt);
    settle(&mut all);
    for (now, requests) in [(0.9, 1), (1.1, 0)] {
        all[1].scheduler.tick(now);
        assert_eq!((all[1].status(0).load.requests, all[1].scheduler.peers()), (requests, requests as usize));
    }
    assert_eq!(all[1].prefix_match(0, &prompt).matched, 1000);

    all[0].scheduler.tick(1.2);
    settle(&mut all);
    assert_eq!(all[1].status(0).load, all[0].status(0).load);
}

#[test]
fn a_conversation_has_one_home_even_if_replicas_gave_it_two() {
    let config = PolicyConfig { affinity: Some(AffinityConfig::default()), ..PolicyConfig::default() };
    let mut all = replicas::<3>(config, 3);
    let mut number = 0;
    let mut send = |fleet: &mut Fleet, conversation| {
        number += 1;
        let id = fleet.submit(turn_of(conversation, &document(number, 100)));
        let worker = fleet.verdicts()[0].1.unwrap().endpoint.index();
        fleet.scheduler.finish(0.0, id, SERVED);
        worker
    };
    send(&mut all[0], "other");
    assert_eq!([send(&mut all[0], "split"), send(&mut all[1], "split")], [1, 0]);
    settle(&mut all);
    let home = send(&mut all[0], "split");
    settle(&mut all);
    assert_eq!([send(&mut all[1], "split"), send(&mut all[2], "split")], [home; 2]);

    let mut newcomer = replica(config, 0..3);
    send(&mut newcomer, "third");
    hear(&mut newcomer, 0, &recap(&all[0]));
    assert_eq!([send(&mut newcomer, "other"), send(&mut newcomer, "split")], [0, home]);
}

#[test]
fn a_follow_up_finds_its_stored_response_through_any_replica() {
    let mut all = replicas::<2>(PolicyConfig::default(), 3);
    let stored = [0, 1, 2].map(|number| {
        let ((id, placement), response) = (all[0].start(&document(number, 100)), ResponseId::new(&[number as u8]));
        all[0].scheduler.stored(id, response);
        all[0].scheduler.finish(0.0, id, SERVED);
        (response, placement.endpoint)
    });
    settle(&mut all);
    let mut newcomer = replica(PolicyConfig::default(), 0..3);
    hear(&mut newcomer, 0, &recap(&all[0]));
    for fleet in [&mut all[1], &mut newcomer] {
        for (response, holder) in stored.into_iter().rev() {
            fleet.submit(RoutingRequest { previous_response: Some(response), ..streamed(&document(0, 100)) });
            assert_eq!(fleet.verdicts()[0].1.unwrap().endpoint, holder);
        }
    }
}

#[test]
fn a_replica_that_starts_from_a_recap_matches_and_evicts_like_its_peer() {
    for seed in 0..30 {
        let rng = &mut Rng::with_seed(seed);
        let mut all = replicas::<2>(PolicyConfig::default(), 1);
        let size = CacheSize::new(rng.u64(5..60), 1);
        all.iter_mut().for_each(|fleet| fleet.scheduler.set_cache_size(fleet.ids[0], size));
        let mut prompt = || chat(&Vec::from_iter((0..rng.usize(1..8)).map(|_| ["a", "b", "c"][rng.usize(..3)])));
        (0..seed * 3).for_each(|_| _ = all[0].run(&prompt()));
        let recap = recap(&all[0]);
        // The second must change nothing.
        (0..2).for_each(|_| hear(&mut all[1], 0, &recap));
        for _ in 0..100 {
            let prompt = prompt();
            let [old, new] =
                all.each_mut().map(|fleet| (fleet.run(&prompt).prefix.matched, fleet.status(0).indexed_tokens));
            assert_eq!(old, new, "seed {seed}");
        }
    }
}

#[test]
fn a_recap_teaches_the_speed_and_finds_holders_in_a_large_fleet() {
    let mut all = replicas::<2>(PolicyConfig::default(), 200);
    let homes = Vec::from_iter((0..300).map(|number| {
        let (id, placement) = all[0].start(&document(number, 2000));
        all[0].now += 0.25;
        all[0].scheduler.first_token(all[0].now, id);
        all[0].scheduler.finish(all[0].now, id, SERVED);
        placement.endpoint
    }));
    let recap = recap(&all[0]);
    hear(&mut all[1], 0, &recap);
    let rate = all[0].status(homes[0].index()).prefill_rate;
    assert!(rate.is_some() && all[1].status(homes[0].index()).prefill_rate == rate);
    for number in (0..300).rev() {
        assert_eq!(all[1].run(&document(number, 2100)).endpoint, homes[number as usize]);
    }
}

/// If this fails, the format or the hashing of prompts has changed: raise `Update::VERSION`, and record a new file.
#[test]
fn recorded_updates_of_this_version_are_read() {
    let config = PolicyConfig { affinity: Some(AffinityConfig::default()), ..one_slot() };
    let (prompt, response) = (chat(&["You weave.", &"linen ".repeat(40)]), ResponseId::new(b"resp_1"));
    let recorded = std::fs::read(format!("tests/data/updates-v{}.postcard", Update::VERSION)).unwrap();
    let (news, recap): (Vec<Update>, Vec<Update>) = postcard::from_bytes(&recorded).unwrap();
    let [mut live, mut late] = replicas(config, 2);
    hear(&mut live, 0, &news);
    assert_eq!((live.status(1).load.context, live.scheduler.holds_legs()), (40, true));
    live.scheduler.forget_peers(0.0);
    hear(&mut late, 0, &recap);
    for mut fleet in [live, late] {
        assert_eq!(fleet.prefix_match(1, &prompt).matched, prompt.tokens());
        let follow_up = RoutingRequest { previous_response: Some(response), ..streamed(&document(3, 20)) };
        for request in [follow_up, turn_of("weaver", &document(4, 20))] {
            let id = fleet.submit(request);
            assert_eq!(fleet.verdicts()[0].1.unwrap().endpoint.index(), 1);
            fleet.scheduler.finish(0.0, id, SERVED);
        }
    }
}

/// One replica of the property test, with its requests and the updates that are on their way to it.
struct Node {
    fleet: Fleet,
    name: usize,
    waiting: Vec<RequestId>,
    running: Vec<RequestId>,
    inbox: Vec<(usize, Vec<Update>)>,
}

impl Node {
    fn new(config: PolicyConfig, name: usize, now: Seconds) -> Self {
        let (waiting, running, inbox) = Default::default();
        Self { fleet: Fleet { now, ..replica(config, 0..3) }, name, waiting, running, inbox }
    }

    fn poll(&mut self, seed: u64) {
        for (id, verdict) in self.fleet.verdicts() {
            assert!(verdict.is_ok(), "seed {seed}: {verdict:?}");
            self.waiting.remove(self.waiting.iter().position(|&own| own == id).expect("one verdict, for its own"));
            self.running.push(id);
        }
        assert_eq!(self.fleet.scheduler.queue_size().requests, self.waiting.len(), "seed {seed}");
    }

    fn act(&mut self, rng: &mut Rng) {
        let (fleet, some) = (&mut self.fleet, rng.usize(..self.running.len().max(1)));
        match rng.u8(..12) {
            0..=2 => {
                let messages = Vec::from_iter((0..rng.usize(..6)).map(|_| ["a", "b"][rng.usize(..2)].repeat(400)));
                let request = turn_of(["x", "y", "z"][rng.usize(..3)], &chat(&messages));
                self.waiting.push(fleet.submit(RoutingRequest {
                    streamed: rng.bool(),
                    priority: rng.i64(0..2),
                    ..request
                }));
            }
            3 if !self.running.is_empty() => fleet.scheduler.first_token(fleet.now, self.running[some]),
            4 if !self.running.is_empty() => {
                let ending = [SERVED, Ending::Abandoned][rng.usize(..2)];
                fleet.scheduler.finish(fleet.now, self.running.swap_remove(some), ending);
            }
            5 if !self.waiting.is_empty() => {
                _ = fleet.scheduler.finish(fleet.now, self.waiting.remove(0), Ending::Abandoned)
            }
            6 => fleet.scheduler.tick(fleet.now),
            7 if rng.u8(..8) == 0 => fleet.scheduler.forget_peers(fleet.now),
            _ if !self.inbox.is_empty() => {
                let which = if rng.u8(..4) == 0 { rng.usize(..self.inbox.len()) } else { 0 };
                let (from, updates) =
                    if rng.u8(..8) == 0 { self.inbox[which].clone() } else { self.inbox.remove(which) };
                hear(fleet, from, &updates);
            }
            _ => {}
        }
    }
}

/// Invariant: shared state is soft.
#[test]
fn whatever_becomes_of_updates_every_request_is_placed_and_no_load_is_left() {
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let config = PolicyConfig {
            policy: [Policy::Cost, Policy::Cost, Policy::LeastLoad][rng.usize(..3)],
            max_in_flight: rng.bool().then(|| rng.u64(1..3)),
            affinity: rng.bool().then(AffinityConfig::default),
            ..PolicyConfig::default()
        };
        let mut nodes = [0, 1, 2].map(|name| Node::new(config, name, 0.0));
        let (mut now, loss) = (0.0, rng.f64());
        for step in 3..600 {
            now += rng.f64() / 50.0;
            nodes.iter_mut().for_each(|node| node.fleet.now = now);
            let node = &mut nodes[rng.usize(..3)];
            if rng.u8(..100) == 0 {
                *node = Node::new(config, step, now);
            }
            node.act(rng);
            node.poll(seed);
            let (from, mut news) = (node.name, node.fleet.scheduler.take_updates());
            news.extend(if rng.u8(..30) == 0 { recap(&node.fleet) } else { Vec::new() });
            for other in nodes.iter_mut().filter(|other| other.name != from && !news.is_empty()) {
                other.inbox.extend((rng.f64() > loss).then(|| (from, news.clone())));
            }
        }
        // Now nothing gets through. Within ten seconds, each replica has served all its requests alone.
        for node in &mut nodes {
            for _ in 0..200 {
                let fleet = &mut node.fleet;
                fleet.now += 0.05;
                fleet.scheduler.tick(fleet.now);
                node.running.drain(..).for_each(|id| _ = fleet.scheduler.finish(fleet.now, id, SERVED));
                node.poll(seed);
            }
            assert_eq!(node.waiting, [], "seed {seed}");
            assert!((0..3).all(|worker| node.fleet.status(worker).load == Load::default()), "seed {seed}");
        }
    }
}
