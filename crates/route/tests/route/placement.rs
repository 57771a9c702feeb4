use kvloom_route::{Placement, Policy, Prompt, RequestId};

use crate::{Fleet, ROOMY, chat, completion};

fn fleet(workers: usize) -> Fleet {
    Fleet::new(Policy::Cost, workers, ROOMY)
}

/// The workers chosen when each request ends before the next begins.
fn one_by_one(fleet: &mut Fleet, prompts: impl IntoIterator<Item = Prompt>) -> Vec<usize> {
    prompts.into_iter().map(|prompt| fleet.run(&prompt).endpoint.index()).collect()
}

fn together(fleet: &mut Fleet, prompts: impl IntoIterator<Item = Prompt>) -> Vec<(RequestId, Placement)> {
    prompts.into_iter().map(|prompt| fleet.start(&prompt)).collect()
}

fn workers(running: &[(RequestId, Placement)]) -> Vec<usize> {
    running.iter().map(|(_, placement)| placement.endpoint.index()).collect()
}

fn shares<const N: usize>(chosen: &[usize]) -> [usize; N] {
    std::array::from_fn(|worker| chosen.iter().filter(|&&choice| choice == worker).count())
}

fn system(tokens: usize) -> String {
    "sys ".repeat(tokens)
}

/// The request for a conversation's turn, counted from 0. Each message is a token or two.
fn turn(system: &str, conversation: usize, turn: usize) -> Prompt {
    let history = (0..=2 * turn).map(|message| format!("{conversation}:{message}"));
    chat(&std::iter::once(system.to_owned()).chain(history).collect::<Vec<_>>())
}

fn shared_then_own(shared: u32, own: u32, request: u32) -> Prompt {
    completion((0..shared).chain((0..own).map(|position| 1_000_000 + request * own + position)))
}

#[test]
fn unrelated_conversations_spread_over_an_idle_fleet() {
    for (system_tokens, expected) in [(0, [8, 8]), (30, [8, 8]), (500, [8, 8]), (2000, [10, 6])] {
        let prompts = (0..16).map(|conversation| turn(&system(system_tokens), conversation, 0));
        assert_eq!(shares(&one_by_one(&mut fleet(2), prompts)), expected, "{system_tokens} shared tokens");
    }
}

#[test]
fn completions_behind_one_template_spread() {
    let prompts = (0..16).map(|request| shared_then_own(30, 20, request));
    assert_eq!(shares(&one_by_one(&mut fleet(4), prompts)), [4, 4, 4, 4]);
}

#[test]
fn a_few_questions_about_a_long_document_do_not_copy_it() {
    let prompts = (0..10).map(|question| turn(&system(20_000), question, 0));
    assert_eq!(shares(&one_by_one(&mut fleet(2), prompts)), [10, 0]);
}

#[test]
fn turns_return_to_their_worker_under_a_shared_system_prompt() {
    for system_tokens in [0, 30, 2000] {
        let (mut fleet, system) = (fleet(3), system(system_tokens));
        let homes = one_by_one(&mut fleet, (0..12).map(|conversation| turn(&system, conversation, 0)));
        assert!(!shares::<3>(&homes).contains(&0), "{homes:?}");
        for number in 1..5 {
            let mut chosen = one_by_one(&mut fleet, (0..12).rev().map(|id| turn(&system, id, number)));
            chosen.reverse();
            assert_eq!(chosen, homes);
        }
    }
}

#[test]
fn growing_token_arrays_return_to_their_worker() {
    let prompts = [5, 14, 31, 90, 700, 5000].map(|length| completion(0..length));
    assert_eq!(one_by_one(&mut fleet(2), prompts), [0; 6]);
}

#[test]
fn a_repeated_prompt_returns_to_its_worker() {
    let prompts = [0, 1, 0, 0].map(|number| turn("", 0, number));
    assert_eq!(one_by_one(&mut fleet(2), prompts), [0; 4]);
}

#[test]
fn old_conversations_do_not_steer_new_ones() {
    let prompts = (0..4).flat_map(|number| [turn("", 0, number), turn("", number + 1, 0)]);
    assert_eq!(one_by_one(&mut fleet(2), prompts), [0, 1, 0, 0, 0, 1, 0, 0]);
}

#[test]
fn a_short_conversation_leaves_only_a_crowded_worker() {
    for (others, expected) in [(1, 0), (4, 0), (10, 1)] {
        let mut fleet = Fleet::new(Policy::Cost, 2, ROOMY);
        fleet.set_up(1, false);
        one_by_one(&mut fleet, [turn("", 0, 0)]);
        let _running = together(&mut fleet, (1..=others).map(|conversation| turn("", conversation, 0)));
        fleet.set_up(1, true);
        assert_eq!(one_by_one(&mut fleet, [turn("", 0, 1)]), [expected], "beside {others} others");
    }
}

#[test]
fn queued_prefill_counts_until_the_first_token() {
    let mut fleet = fleet(2);
    let running = together(&mut fleet, [completion(0..4000), turn("", 0, 0), turn("", 1, 0)]);
    assert_eq!(workers(&running), [0, 1, 1]);
    assert_eq!(one_by_one(&mut fleet, [turn("", 2, 0)]), [1]);
    fleet.scheduler.first_token(0.0, running[0].0);
    assert_eq!(one_by_one(&mut fleet, [turn("", 3, 0)]), [0]);
}

#[test]
fn concurrent_chats_under_one_system_prompt_load_every_worker() {
    for system_tokens in [100, 2000, 6000] {
        let running = together(&mut fleet(4), (0..64).map(|id| turn(&system(system_tokens), id, 0)));
        let shares = shares::<4>(&workers(&running));
        assert!(shares.iter().all(|&share| share >= 12), "{system_tokens} shared tokens: {shares:?}");
    }
}

#[test]
fn a_small_burst_computes_its_long_prefix_once() {
    let running = together(&mut fleet(2), (0..8).map(|request| shared_then_own(1600, 11, request)));
    assert_eq!(shares(&workers(&running)), [8, 0]);
}

#[test]
fn a_large_burst_spreads_even_if_its_prompts_are_identical() {
    for own in [0, 11] {
        let running = together(&mut fleet(4), (0..64).map(|request| shared_then_own(1600, own, request)));
        let shares = shares::<4>(&workers(&running));
        assert!(shares.iter().all(|&share| share >= 8), "{own} own tokens: {shares:?}");
    }
}

#[test]
fn health_reports_leave_load_alone() {
    let mut fleet = Fleet::new(Policy::Cost, 2, ROOMY);
    fleet.set_up(1, false);
    let _running = together(&mut fleet, vec![Prompt::default(); 10]);
    for up in [true, false, true] {
        (0..2).for_each(|worker| fleet.set_up(worker, up));
    }
    assert_eq!(fleet.status(0).load.requests, 10);
    assert_eq!(one_by_one(&mut fleet, vec![Prompt::default(); 3]), [1; 3]);
}

#[test]
fn round_robin_ignores_caches_and_skips_workers_that_are_down() {
    let mut fleet = Fleet::new(Policy::RoundRobin, 3, ROOMY);
    assert_eq!(one_by_one(&mut fleet, vec![completion(0..100); 4]), [0, 1, 2, 0]);
    fleet.set_up(1, false);
    assert_eq!(one_by_one(&mut fleet, vec![completion(0..100); 4]), [2, 0, 2, 0]);
}

#[test]
fn a_fleet_too_large_to_price_whole_still_spreads_conversations_and_finds_them_again() {
    let mut fleet = Fleet::new(Policy::Cost, 300, ROOMY);
    let opening = |user: usize| vec!["system ".repeat(100), format!("{user} ").repeat(300)];
    let homes: Vec<_> = (0..300).map(|user| fleet.run(&chat(&opening(user))).endpoint).collect();
    assert!(std::collections::BTreeSet::from_iter(&homes).len() > 250);
    fleet.set_up(homes[0].index(), false);
    for (user, &home) in homes.iter().enumerate() {
        let next = fleet.run(&chat(&[opening(user), vec!["and then?".to_owned()]].concat()));
        assert_eq!(next.endpoint == home, home != homes[0], "user {user}");
    }
}
