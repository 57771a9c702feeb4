use fastrand::Rng;
use kvloom_route::{Need, ReplicaId, ScalingGoal, Sizer, Usage};

use crate::*;

/// The time that the workers of these tests take for a token of prefill.
const PER_TOKEN: Seconds = 1e-4;

/// A prompt of so many blocks of 64 tokens: first those of a system prompt, and then a conversation's own.
fn prompt(shared: u64, conversation: u64, own: u64) -> Prompt {
    Prompt::from_keys(
        PromptKind::Conversation,
        (0..shared).chain((0..own).map(|block| (conversation + 1) << 32 | shared << 16 | block)),
        64,
    )
}

fn need(fleet: &mut Fleet) -> Need {
    Sizer::new(ScalingGoal::default()).review(&fleet.scheduler.demand(fleet.now))[0]
}

fn worths(fleet: &Fleet) -> Vec<Tokens> {
    fleet.ids.iter().map(|&id| fleet.scheduler.cache_worth(fleet.now, id)).collect()
}

/// Serves a request in the time that its uncached tokens take, and then lets the rest of `gap` pass.
fn serve(fleet: &mut Fleet, prompt: &Prompt, gap: Seconds) {
    let (sent, (id, Placement { prefix, .. })) = (fleet.now, fleet.start(prompt));
    fleet.now += PER_TOKEN * prefix.uncached() as f64;
    fleet.scheduler.first_token(fleet.now, id);
    let usage = Usage { prompt: prefix.total, cached: Some(prefix.matched), output: 1 };
    fleet.scheduler.finish(fleet.now, id, Ending::Served(Some(usage)));
    fleet.now = fleet.now.max(sent + gap);
}

#[test]
fn a_cache_is_worth_its_conversations_latest_turns_without_what_they_share() {
    let mut fleet = Fleet::new(Policy::RoundRobin, 2, ROOMY);
    fleet.run(&prompt(0, 0, 100));
    assert_eq!(worths(&fleet), [6400, 0]);
    fleet.run(&prompt(0, 0, 110));
    assert_eq!(worths(&fleet), [0, 7040]);
    fleet.now = 120.0;
    assert_eq!(worths(&fleet), [0, 3520]);
    fleet.set_up(1, false);
    assert_eq!(worths(&fleet), [0, 0]);

    (1..4).for_each(|conversation| _ = fleet.run(&prompt(64, conversation, 10)));
    let before = worths(&fleet)[0];
    fleet.run(&prompt(64, 4, 10));
    assert_eq!(worths(&fleet)[0] - before, 640);
}

#[test]
fn a_fleet_keeps_its_size_until_it_has_been_watched_and_an_idle_one_then_needs_one_worker() {
    let (mut fleet, mut sizer) = (Fleet::new(Policy::Cost, 6, ROOMY), Sizer::new(ScalingGoal::default()));
    let mut workers_at = |fleet: &mut Fleet, now| {
        fleet.now = now;
        sizer.review(&fleet.scheduler.demand(now))[0].workers(1.0)
    };
    assert_eq!([0.0, 100.0, 200.0].map(|now| workers_at(&mut fleet, now)), [6, 6, 1]);
    // A standby that becomes the leader has watched nothing yet.
    serve(&mut fleet, &prompt(0, 0, 10), 0.0);
    assert_eq!([210.0, 400.0].map(|now| workers_at(&mut fleet, now)), [6, 1]);
}

#[test]
fn the_working_set_is_that_of_the_conversations_that_come_back_however_small_the_caches_are() {
    for capacity in [50_000, ROOMY] {
        let mut fleet = Fleet::new(Policy::Cost, 1, capacity);
        for turn in 0..600 {
            serve(&mut fleet, &prompt(0, turn % 30, 100 + turn / 30), 1.0);
        }
        let share = need(&mut fleet).working_set as f64 / (30.0 * 64.0 * 115.0);
        assert!((0.8..1.2).contains(&share), "{share} in a cache of {capacity}");
    }
}

#[test]
fn requests_that_wait_or_are_shed_count_as_demand() {
    let needed = |queue_limit, extra: u64| {
        let mut config = PolicyConfig { max_in_flight: Some(1), ..PolicyConfig::default() };
        config.queue_limit.requests = queue_limit;
        let mut fleet = Fleet::with(config, 1);
        (0..300).for_each(|number| serve(&mut fleet, &prompt(0, number, 64), 1.0));
        fleet.start(&prompt(0, 300, 64));
        for number in 0..extra {
            fleet.now += 0.1;
            fleet.submit(streamed(&prompt(0, 1000 + number, 64)));
            fleet.verdicts();
        }
        need(&mut fleet).workers(1.0)
    };
    // Ten requests a second take 4 s of prefill a second.
    let (quiet, shed, queued) = (needed(0, 0), needed(0, 600), needed(1000, 600));
    assert!(quiet == 1 && shed > 4 && queued >= shed, "{quiet}, {shed}, {queued}");
}

#[test]
fn requests_that_workers_refuse_are_no_demand() {
    let mut fleet = Fleet::new(Policy::Cost, 1, ROOMY);
    for number in 0..300 {
        serve(&mut fleet, &prompt(0, number, 64), 1.0);
        for _ in 0..10 {
            let (id, _) = fleet.start(&prompt(0, number, 64));
            fleet.scheduler.finish(fleet.now, id, Ending::Abandoned);
        }
    }
    assert_eq!(need(&mut fleet).workers(1.0), 1);
}

#[test]
fn a_stream_without_usage_is_as_long_as_its_events() {
    let needed = |events| {
        let mut fleet = Fleet::new(Policy::LeastLoad, 1, ROOMY);
        let mut running = std::collections::VecDeque::new();
        for number in 0..1200 {
            let (id, _) = fleet.start(&prompt(0, number, 1));
            fleet.scheduler.first_token(fleet.now + 0.001, id);
            running.push_back(id);
            fleet.now += 0.25;
            // Each reply takes ten seconds.
            if let Some(id) = running.pop_front_if(|_| number >= 40) {
                fleet.scheduler.count_events(id, events);
                fleet.scheduler.finish(fleet.now, id, Ending::Served(None));
            }
        }
        need(&mut fleet).workers(1.0)
    };
    assert!(needed(500) == 1 && needed(90) > 1);
}

#[test]
fn a_replica_that_gets_no_requests_knows_the_same_need_and_worths_as_its_peer() {
    let [mut busy, mut idle] = [(); 2].map(|()| Fleet::new(Policy::Cost, 1, 50_000));
    busy.scheduler.share();
    let mut rng = Rng::with_seed(0);
    for turn in 0..600 {
        let (id, Placement { prefix, .. }) = busy.start(&prompt(8, rng.u64(..30), 400 + turn));
        idle.scheduler.apply_updates(busy.now, ReplicaId(0), &busy.scheduler.take_updates());
        busy.now += PER_TOKEN * prefix.uncached() as f64;
        busy.scheduler.first_token(busy.now, id);
        busy.scheduler.finish(busy.now, id, Ending::Served(None));
        idle.scheduler.apply_updates(busy.now, ReplicaId(0), &busy.scheduler.take_updates());
    }
    idle.now = busy.now;
    let [own, heard] = [&mut busy, &mut idle].map(|fleet| need(fleet).workers(1.0));
    assert!(own > 1 && own.abs_diff(heard) <= 1, "{own} and {heard}");
    assert!(worths(&busy)[0].abs_diff(worths(&idle)[0]) < worths(&busy)[0] / 10);
}

#[test]
fn any_history_gives_a_bounded_answer() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let mut pick = |values: [f64; 3]| values[rng.usize(..3)];
        let (ttft, tpot) = (pick([0.0, 5.0, 86_400.0]), pick([0.0, 0.1, 86_400.0]));
        let goal =
            ScalingGoal { ttft, tpot, attainment: pick([0.01, 0.9, 1.0]), startup: pick([0.0, 120.0, 86_400.0]) };
        let (mut fleet, mut sizer) = (Fleet::new(Policy::Cost, 2, 1 << rng.u32(..24)), Sizer::new(goal));
        let mut open = Vec::new();
        for _ in 0..100 {
            fleet.now += [0.0, 0.001, 1.0, 1000.0][rng.usize(..4) % rng.usize(1..5)];
            let id = rng.choice(open.iter().copied());
            match (rng.u8(..6), id) {
                (0, Some(id)) => fleet.scheduler.first_token(fleet.now, id),
                (1 | 2, Some(id)) => {
                    let mut count = || [0, 1, 500, u64::MAX][rng.usize(..4)];
                    let usage = Usage { prompt: count(), cached: Some(count()), output: count() };
                    let endings = [Ending::Served(Some(usage)), Ending::Served(None), Ending::Abandoned];
                    fleet.scheduler.finish(fleet.now, id, endings[rng.usize(..3)]);
                    open.retain(|&other| other != id);
                }
                (3, _) => {
                    let [need] = sizer.review(&fleet.scheduler.demand(fleet.now))[..] else { panic!("seed {seed}") };
                    assert!((1..=250_000).contains(&need.workers(1.0)), "seed {seed}: {need:?}");
                }
                _ => open.push(fleet.submit(streamed(&prompt(rng.u64(..4), rng.u64(..4), rng.u64(..100))))),
            }
            fleet.verdicts();
        }
    }
}
