//! No request has the engine to itself.

use std::time::Duration;

use kvloom_engine::{Event, Generation, Request};

use crate::fake::{Outcome, Rig, greedy};

fn prompt(name: u32, len: usize) -> impl Iterator<Item = u32> {
    std::iter::repeat_n(name, len)
}

fn with_priority(priority: i64, request: Request) -> Request {
    Request { priority, ..request }
}

fn tokens_so_far(generation: &mut Generation) -> usize {
    std::iter::from_fn(|| generation.try_next()).filter(|event| matches!(event, Event::Token { .. })).count()
}

/// Runs `generation` to its first token, with `between` before each step, and returns the steps.
fn steps_to_first_token(rig: &mut Rig, generation: &mut Generation, mut between: impl FnMut(&mut Rig)) -> usize {
    let step = |_: &usize| {
        between(rig);
        rig.step();
        tokens_so_far(generation) > 0
    };
    (1..2000).find(step).expect("it starves")
}

#[test]
fn a_request_with_many_choices_gives_up_a_seat_at_once() {
    for (seats, budget, priority) in [(16, 512, 0), (16, 512, -10), (128, 16, 0)] {
        let mut rig = Rig::new(4, 1000, budget, seats);
        let many = rig.add_together(vec![greedy(0..5, 40); 32]);
        (0..8).for_each(|_| rig.step());
        assert_eq!(rig.scheduler.stats().running, 16);
        let mut one = rig.add(with_priority(priority, greedy([9], 1)));
        assert_eq!(steps_to_first_token(&mut rig, &mut one, |_| ()), 1);
        rig.drain();
        let alone = Rig::new(4, 1000, 512, 1).serve(greedy(0..5, 40));
        assert!(many.into_iter().all(|choice| Outcome::of(choice).visible == alone.visible));
    }
}

#[test]
fn a_request_with_many_choices_gives_up_its_memory_too() {
    let mut rig = Rig::new(4, 40, 512, 128);
    let _many = rig.add_together((0..64).map(|name| greedy(prompt(name, 7), 100)));
    rig.step();
    let mut one = rig.add(greedy(prompt(99, 50), 1));
    assert_eq!(steps_to_first_token(&mut rig, &mut one, |_| ()), 1);
}

#[test]
fn two_requests_with_many_choices_share_the_seats_evenly() {
    let mut rig = Rig::new(4, 1000, 512, 8);
    let mut first = rig.add_together(vec![greedy(0..5, 40); 8]);
    rig.step();
    let mut second = rig.add_together(vec![greedy(1..6, 40); 8]);
    let mut running = |rig: &mut Rig| {
        rig.step();
        [&mut first, &mut second].map(|choices| choices.iter_mut().map(tokens_so_far).sum::<usize>())
    };
    running(&mut rig);
    assert_eq!([running(&mut rig), running(&mut rig)], [[4, 4]; 2]);
    assert_eq!(rig.scheduler.stats().preemptions, 4);
}

#[test]
fn requests_run_in_order_of_priority_and_then_of_arrival() {
    let mut rig = Rig::new(4, 100, 512, 1);
    let mut generations = [3, 0, -2, 0, 1].map(|priority| rig.add(with_priority(priority, greedy([1], 1))));
    let order = [(); 5].map(|()| {
        rig.step();
        generations.iter_mut().position(|generation| tokens_so_far(generation) > 0).unwrap()
    });
    assert_eq!(order, [2, 1, 3, 4, 0]);
}

#[test]
fn an_urgent_request_takes_a_seat_and_an_equal_one_waits() {
    let mut rig = Rig::new(4, 100, 512, 2);
    let _running = [1, 2].map(|name| rig.add(greedy([name], 30)));
    rig.step();
    let (mut equal, mut urgent) = (rig.add(greedy([3], 1)), rig.add(with_priority(-1, greedy([4], 1))));
    assert_eq!(steps_to_first_token(&mut rig, &mut urgent, |_| ()), 1);
    assert_eq!(steps_to_first_token(&mut rig, &mut equal, |_| ()), 29);
}

#[test]
fn a_short_cached_or_urgent_prompt_goes_between_the_chunks_of_a_long_one() {
    let mut rig = Rig::new(16, 1000, 100, 8);
    rig.serve(greedy(prompt(2, 1500), 1));
    let _long = rig.add(greedy(prompt(1, 3000), 1));
    for (request, steps) in [
        (greedy(prompt(3, 20), 1), 1),
        (greedy(prompt(2, 1510), 1), 1),
        (greedy(prompt(4, 250), 1), 5),
        (with_priority(-1, greedy(prompt(5, 3000), 1)), 30),
    ] {
        rig.step();
        let mut generation = rig.add(request);
        assert_eq!(steps_to_first_token(&mut rig, &mut generation, |_| ()), steps);
    }
}

#[test]
fn a_flood_of_short_or_urgent_prompts_starves_no_long_one() {
    for priority in [0, -5] {
        let (mut rig, mut flood) = (Rig::new(16, 1000, 100, 8), Vec::new());
        let mut long = rig.add(greedy(prompt(599, 1000), 1));
        let steps = steps_to_first_token(&mut rig, &mut long, |rig| {
            rig.now += Duration::from_secs(1);
            flood.push(rig.add(with_priority(priority, greedy(prompt(flood.len() as u32, 100), 1))));
        });
        assert!(steps <= 30, "{steps} steps at priority {priority}");
    }
}

#[test]
fn a_prefix_is_computed_once_whoever_goes_first() {
    for budget in [7, 100, 512] {
        let mut rig = Rig::new(16, 1000, budget, 8);
        let _long = rig.add(greedy(prompt(1, 3000), 1));
        rig.step();
        let _others = [(0, 800), (-1, 1600), (5, 2400)]
            .map(|(priority, shared)| rig.add(with_priority(priority, greedy(prompt(1, shared).chain([2; 10]), 1))));
        rig.drain();
        assert_eq!(rig.scheduler.stats().prefill_tokens_computed, 3030, "budget {budget}");
    }
}

#[test]
fn a_short_prompt_overtakes_one_that_waits_for_another_to_compute_its_prefix() {
    let mut rig = Rig::new(16, 1000, 100, 8);
    let _leader = rig.add(greedy(prompt(1, 3000), 1));
    rig.step();
    let _follower = rig.add(with_priority(-10, greedy(prompt(1, 3001), 1)));
    let mut short = rig.add(with_priority(-10, greedy([2], 1)));
    assert_eq!(steps_to_first_token(&mut rig, &mut short, |_| ()), 1);
}

#[test]
fn a_long_wait_behind_equals_earns_no_priority() {
    let mut rig = Rig::new(4, 100, 512, 1);
    let _backlog = [1, 2, 3].map(|name| rig.add(greedy([name], 100)));
    for _ in 0..30 {
        rig.now += Duration::from_secs(1);
        rig.step();
    }
    let mut urgent = rig.add(with_priority(-10, greedy([4], 1)));
    assert_eq!(steps_to_first_token(&mut rig, &mut urgent, |_| ()), 1);
}
