//! Prompts that are pulled from another worker, or loaded from a slower tier.

use std::sync::Arc;

use fastrand::Rng;
use kvloom_route::{
    CacheSize, Decision, Ending, MissReason, Pod, Policy, PolicyConfig, Prompt, PromptKind, Pulls, ReplicaId,
    RequestId, Role, RoutingRequest, Scheduler, SchedulerConfig, Seconds, Subset, TierSize, Tokens, TransferTotals,
    Transferred, Usage,
};

use crate::{Fleet, ROOMY, streamed};

const BLOCK: Tokens = 100;
/// The time to compute a token, which is also what the scheduler assumes at first.
const PREFILL: Seconds = 1e-4;

/// The first `blocks` of a conversation.
fn turn(conversation: u64, blocks: u64) -> Prompt {
    Prompt::from_keys(PromptKind::Conversation, (0..blocks).map(|block| conversation << 32 | block), BLOCK)
}

fn only_on(worker: usize, prompt: &Prompt) -> RoutingRequest {
    RoutingRequest { subset: Some(Subset::new([format!("worker-{worker}:80").as_str()])), ..streamed(prompt) }
}

fn fleet(config: impl Into<SchedulerConfig>, formats: &[Option<&str>]) -> Fleet {
    let mut fleet = Fleet { scheduler: Scheduler::new(config.into(), 0), ids: Vec::new(), now: 0.0 };
    formats.iter().for_each(|&format| fleet.join(Role::Decode, format));
    fleet
}

/// Workers of one format, under the default policy.
fn pullers(workers: usize) -> Fleet {
    fleet(PolicyConfig::default(), &vec![Some("a"); workers])
}

impl Fleet {
    fn join(&mut self, role: Role, format: Option<&str>) {
        let address = format!("worker-{}:80", self.ids.len());
        let id = self.scheduler.add(Pod::new(address.clone(), address, role.labels()));
        self.scheduler.set_cache_size(id, CacheSize::new(ROOMY, 1));
        self.scheduler.set_kv_format(id, format);
        self.scheduler.set_up(self.now, id, true);
        self.ids.push(id);
    }

    #[track_caller]
    fn decide(&mut self, request: RoutingRequest) -> (RequestId, Decision) {
        self.submit(request);
        let (id, outcome) = self.scheduler.poll(self.now).expect("it is placed at once");
        (id, outcome.unwrap())
    }

    /// Serves a request that has no usage, in no time.
    #[track_caller]
    fn serve(&mut self, request: RoutingRequest) -> Decision {
        let (id, decision) = self.decide(request);
        self.scheduler.finish(self.now, id, Ending::Served(None));
        decision
    }

    /// Worker 0 computes a new conversation, and worker 1 is given its next turn. If that pulls, it takes `pull` for a
    /// token, or with `None` gets nothing. Returns whether it was told to pull.
    fn move_one(&mut self, conversation: u64, pull: Option<Seconds>, meter: &mut Option<Transferred>) -> bool {
        self.now += 100.0;
        self.serve(only_on(0, &turn(conversation, 40)));
        let (id, Decision { decode, .. }) = self.decide(only_on(1, &turn(conversation, 41)));
        let arrived = pull.map_or(0, |_| decode.prefix.pulled);
        let pull_time = pull.unwrap_or(0.0) * arrived as f64;
        self.now += pull_time + PREFILL * (decode.prefix.total - arrived) as f64;
        self.scheduler.first_token(self.now, id);
        let usage = Usage { prompt: decode.prefix.total, cached: Some(arrived), output: 1 };
        self.scheduler.finish(self.now, id, Ending::Served(Some(usage).filter(|_| meter.is_none())));
        if let Some(pulled) = meter {
            (pulled.tokens, pulled.seconds) = (pulled.tokens + arrived as f64, pulled.seconds + pull_time);
            self.scheduler.report_transfers(self.ids[1], TransferTotals { pulled: *pulled, ..Default::default() });
        }
        decode.source.is_some()
    }
}

#[test]
fn a_worker_pulls_only_from_one_of_its_format() {
    for (pulls, formats, is_pulled) in [
        (Pulls::ByFormat, [Some("a"), Some("a")], true),
        (Pulls::ByFormat, [Some("a"), Some("b")], false),
        (Pulls::ByFormat, [None, None], false),
        (Pulls::All, [None, None], true),
        (Pulls::All, [Some("a"), None], false),
        (Pulls::Off, [Some("a"), Some("a")], false),
    ] {
        let mut fleet = fleet(SchedulerConfig { pulls, ..SchedulerConfig::default() }, &formats);
        fleet.serve(only_on(0, &turn(0, 40)));
        let Decision { decode, source, .. } = fleet.serve(only_on(1, &turn(0, 50)));
        let expected = if is_pulled { (Some(fleet.ids[0]), 4000, "pulled") } else { (None, 0, "new") };
        assert_eq!((source, decode.prefix.pulled, decode.miss.name()), expected, "{pulls:?} {formats:?}");
    }
}

#[test]
fn a_draining_worker_is_a_source_until_it_is_down_in_a_fleet_of_any_size() {
    for (workers, policy) in [(3, Policy::Cost), (3, Policy::RoundRobin), (200, Policy::Cost)] {
        let mut fleet = fleet(PolicyConfig { policy, ..PolicyConfig::default() }, &vec![Some("a"); workers]);
        (0..2).for_each(|conversation| _ = fleet.serve(only_on(1, &turn(conversation, 40))));
        fleet.scheduler.set_draining(0.0, fleet.ids[1], true);
        let [explained, _] = fleet.scheduler.explain(0.0, Arc::new(streamed(&turn(0, 41)))).unwrap();
        let pull = Some((fleet.ids[1], 4000));
        assert!(explained.quotes.iter().all(|quote| (quote.prefix.matched, quote.pull) == (0, pull)));
        assert_eq!(fleet.serve(streamed(&turn(0, 41))).source, Some(fleet.ids[1]));
        fleet.set_up(1, false);
        assert_eq!(fleet.serve(streamed(&turn(1, 41))).source, None);
    }
}

#[test]
fn only_what_the_holder_has_computed_is_pulled() {
    let mut fleet = pullers(4);
    fleet.serve(only_on(0, &turn(0, 10)));
    let (id, _) = fleet.decide(only_on(0, &turn(0, 40)));
    let (abandoned, early) = fleet.decide(only_on(1, &turn(0, 41)));
    fleet.scheduler.finish(0.0, abandoned, Ending::Abandoned);
    fleet.scheduler.first_token(0.0, id);
    let late = fleet.serve(only_on(2, &turn(0, 41)));
    assert_eq!([early, late].map(|decision| decision.decode.prefix.pulled), [1000, 4000]);
}

#[test]
fn of_a_split_request_the_prefill_leg_pulls_and_a_short_rest_is_not_split() {
    let mut fleet = pullers(2);
    (0..2).for_each(|conversation| _ = fleet.serve(only_on(0, &turn(conversation, 40))));
    fleet.join(Role::Prefill, Some("a"));
    fleet.scheduler.set_draining(0.0, fleet.ids[0], true);
    let pulled = |Decision { decode, prefill, source, .. }| {
        (decode.prefix.pulled, prefill.map(|leg| leg.prefix.pulled), source.map(|source| source.index()))
    };
    assert_eq!(pulled(fleet.serve(streamed(&turn(0, 41)))), (4000, None, Some(0)));
    assert_eq!(pulled(fleet.serve(streamed(&turn(1, 80)))), (0, Some(4000), Some(0)));
}

#[test]
fn usage_tells_a_pull_from_one_that_failed() {
    for (cached, reason) in [(3984, MissReason::Pulled), (0, MissReason::PullFailed)] {
        let mut fleet = pullers(2);
        fleet.serve(only_on(0, &turn(0, 40)));
        let (id, _) = fleet.decide(only_on(1, &turn(0, 90)));
        let usage = Usage { prompt: 9000, cached: Some(cached), output: 1 };
        let miss = fleet.scheduler.finish(0.0, id, Ending::Served(Some(usage))).unwrap();
        assert_eq!((miss.reason(), miss.tokens(reason), miss.tokens(MissReason::New)), (Some(reason), 4000, 5000));
    }
}

/// The worker either has counters and its replies no usage, or the other way round.
#[test]
fn pulls_that_are_slow_or_fail_give_way_to_probes_and_return_when_the_link_does() {
    for bad in [Some(4.0 * PREFILL), None] {
        for mut meter in [Some(Transferred::default()), None] {
            let (mut fleet, mut conversations) = (pullers(2), 0..);
            for number in 0..10 {
                let (id, _) = fleet.decide(only_on(1, &turn(9000 + number, 1 + 5 * number)));
                fleet.now += PREFILL * (BLOCK * (1 + 5 * number)) as f64;
                fleet.scheduler.first_token(fleet.now, id);
                fleet.scheduler.finish(fleet.now, id, Ending::Served(None));
            }
            let mut pulls_of = |count, pull| {
                conversations.by_ref().take(count).filter(|&number| fleet.move_one(number, pull, &mut meter)).count()
            };
            let good = Some(PREFILL / 20.0);
            let counts = [(20, good), (40, bad), (68, bad), (60, good), (20, good)].map(|(n, pull)| pulls_of(n, pull));
            assert!(matches!(counts, [20, _, 3..=5, _, 20]), "{bad:?}, {meter:?}: {counts:?}");
        }
    }
}

#[test]
fn a_new_worker_takes_its_share_by_pulling() {
    for seed in 0..10 {
        let (mut fleet, mut rng) = (pullers(3), Rng::with_seed(seed));
        let mut users = Vec::from_iter((0..48).map(|_| (rng.u64(20..200), None)));
        let mut computed_twice = 0;
        for round in 0..8 {
            if round == 4 {
                fleet.join(Role::Decode, Some("a"));
            }
            for (number, (blocks, running)) in users.iter_mut().enumerate() {
                running.take().inspect(|&id| _ = fleet.scheduler.finish(fleet.now, id, Ending::Served(None)));
                *blocks += 2;
                let (id, Decision { decode, .. }) = fleet.decide(streamed(&turn(number as u64, *blocks)));
                computed_twice += if round > 0 { decode.prefix.uncached() - 2 * BLOCK } else { 0 };
                fleet.now += PREFILL * decode.prefix.uncached() as f64;
                fleet.scheduler.first_token(fleet.now, id);
                (*running, fleet.now) = (Some(id), fleet.now + 0.1);
            }
        }
        let loads = Vec::from_iter((0..4).map(|worker| fleet.status(worker).load.requests));
        assert!(loads[3] >= 8 && computed_twice == 0, "seed {seed}: {loads:?}, {computed_twice}");
    }
}

/// Conversation 0 waits behind an older, cold one, for a worker that takes one request at a time.
#[test]
fn a_prompt_that_can_be_fetched_quickly_is_warm() {
    for (is_tiered, fetch, is_warm) in [(false, 0.1, true), (false, 0.9, false), (true, 0.1, true), (true, 0.9, false)]
    {
        let mut fleet = fleet(PolicyConfig { max_in_flight: Some(1), ..PolicyConfig::default() }, &[Some("a"); 2]);
        let timed = Transferred { tokens: 1e6, seconds: 1e6 * fetch * PREFILL };
        fleet.scheduler.report_transfers(fleet.ids[1], TransferTotals { pulled: timed, loaded: timed });
        fleet.scheduler.set_cache_size(fleet.ids[1], CacheSize::new(10_000, 1));
        fleet.scheduler.set_tier(fleet.ids[1], is_tiered.then_some(TierSize { tokens: ROOMY, persists: false }));
        fleet.serve(only_on(is_tiered.into(), &turn(0, 80)));
        fleet.scheduler.set_draining(0.0, fleet.ids[0], true);
        let (running, _) = fleet.decide(streamed(&turn(1, 100)));
        let cold = fleet.submit(streamed(&turn(2, 10)));
        fleet.now += 100.0;
        let returning = fleet.submit(streamed(&turn(0, 81)));
        fleet.scheduler.finish(fleet.now, running, Ending::Served(None));
        assert_eq!(fleet.verdicts()[0].0, if is_warm { returning } else { cold }, "{is_tiered}, {fetch}");
    }
}

#[test]
fn the_index_agrees_with_a_list_of_recent_prefixes_in_each_tier() {
    for seed in 0..30 {
        let (mut fleet, mut rng) = (pullers(1), Rng::with_seed(seed));
        let (memory, tier, persists) = (rng.usize(1..20), rng.usize(20..60), rng.bool());
        fleet.scheduler.set_cache_size(fleet.ids[0], CacheSize::new(memory as Tokens * BLOCK, 1));
        fleet.scheduler.set_tier(fleet.ids[0], Some(TierSize { tokens: tier as Tokens * BLOCK, persists }));
        let mut lists = [(memory, Vec::new()), (tier, Vec::new())];
        for _ in 0..200 {
            if rng.u8(..50) == 0 {
                fleet.scheduler.clear_cache(fleet.ids[0]);
                lists.iter_mut().take(if persists { 1 } else { 2 }).for_each(|(_, list)| list.clear());
            }
            let (conversation, length) = (rng.u64(..12), rng.u64(1..10));
            let blocks = Vec::from_iter((0..length).map(|block| (conversation, block)));
            let [in_memory, anywhere] = lists.each_mut().map(|(capacity, list)| {
                let held = blocks.iter().take_while(|block| list.contains(*block)).count();
                list.retain(|block| !blocks.contains(block));
                list.splice(..0, blocks.clone());
                list.truncate(*capacity);
                held as Tokens * BLOCK
            });
            let placement = fleet.run(&turn(conversation, length));
            assert_eq!((placement.prefix.matched, placement.prefix.offloaded), (anywhere, anywhere - in_memory));
            assert_eq!(placement.miss.name() == "loaded", anywhere > in_memory, "seed {seed}");
        }
    }
}

#[test]
fn memory_is_cheaper_than_a_slower_tier_and_that_than_computing() {
    let mut fleet = fleet(PolicyConfig::default(), &[None; 3]);
    fleet.scheduler.set_tier(fleet.ids[1], Some(TierSize { tokens: 2 * ROOMY, persists: true }));
    [1, 2].into_iter().for_each(|worker| _ = fleet.serve(only_on(worker, &turn(0, 40))));
    fleet.scheduler.clear_cache(fleet.ids[1]);
    let [decode, _] = fleet.scheduler.explain(0.0, Arc::new(streamed(&turn(0, 41)))).unwrap();
    assert!(decode.quotes.is_sorted_by(|a, b| a.cost > b.cost && a.first_token > b.first_token), "{decode:?}");
}

#[test]
fn a_replica_counts_the_pulls_of_its_peers() {
    let [mut first, mut second] = [(); 2].map(|()| pullers(3));
    first.scheduler.share();
    first.serve(only_on(0, &turn(0, 40)));
    first.serve(only_on(0, &turn(1, 40)));
    first.scheduler.set_draining(0.0, first.ids[0], true);
    let time = |fleet: &Fleet| {
        fleet.scheduler.explain(0.0, Arc::new(only_on(2, &turn(1, 41)))).unwrap()[0].quotes[0].first_token
    };
    let on_idle_link = time(&first);
    first.decide(only_on(1, &turn(0, 41)));
    second.scheduler.apply_updates(0.0, ReplicaId(0), &first.scheduler.take_updates());
    assert!(time(&first) > on_idle_link && time(&second) == time(&first));
    assert_eq!(second.status(1).load.queued_prefill, BLOCK);
}
