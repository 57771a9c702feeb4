use kvloom_route::{CacheSize, Policy, Prompt, PromptBuilder, PromptKind, Tokens};

use crate::{Fleet, ROOMY, chat, completion};

/// Each letter is a message of one token.
fn letters(text: &str) -> Prompt {
    chat(&text.split(' ').collect::<Vec<_>>())
}

#[track_caller]
fn check(capacity: Tokens, sent: &[&str], expected: &[(&str, Tokens)]) {
    let mut fleet = Fleet::new(Policy::Cost, 1, capacity);
    for prompt in sent {
        fleet.run(&letters(prompt));
    }
    let matched = |&(prompt, _)| (prompt, fleet.prefix_match(0, &letters(prompt)).matched);
    assert_eq!(expected.iter().map(matched).collect::<Vec<_>>(), expected);
}

#[test]
fn a_match_is_contiguous_from_the_start() {
    check(ROOMY, &["A B C"], &[("A B C D", 3), ("A B", 2), ("A X C", 1), ("B C", 0)]);
}

#[test]
fn tails_are_evicted_before_heads() {
    check(5, &["A B C D", "X Y Z"], &[("A B C D", 2), ("X Y Z", 3)]);
}

#[test]
fn the_least_recently_sent_is_evicted_first() {
    check(4, &["A B", "C D", "A B", "E F"], &[("A B", 2), ("C D", 0), ("E F", 2)]);
}

#[test]
fn a_prompt_larger_than_the_cache_keeps_its_head() {
    check(2, &["A B C D"], &[("A B C D", 2)]);
}

#[test]
fn models_and_salts_share_nothing() {
    let prompt = |model, salt| {
        let mut builder = PromptBuilder::new(PromptKind::Completion, model, salt);
        builder.text("the same sixteen");
        builder.finish()
    };
    let mut fleet = Fleet::new(Policy::Cost, 1, ROOMY);
    fleet.run(&prompt("ab", "c"));
    for (model, salt, matched) in [("ab", "c", 4), ("ab", "", 0), ("x", "c", 0), ("a", "bc", 0)] {
        assert_eq!(fleet.prefix_match(0, &prompt(model, salt)).matched, matched, "{model} {salt}");
    }
}

#[test]
fn a_worker_that_went_down_holds_nothing() {
    let mut fleet = Fleet::new(Policy::Cost, 1, ROOMY);
    fleet.run(&letters("A B"));
    fleet.set_up(0, true);
    assert_eq!(fleet.prefix_match(0, &letters("A B")).matched, 2);
    fleet.set_up(0, false);
    fleet.set_up(0, true);
    assert_eq!(fleet.prefix_match(0, &letters("A B")).matched, 0);
}

#[test]
fn a_prompt_of_countless_messages_is_counted_but_only_partly_indexed() {
    let mut fleet = Fleet::new(Policy::Cost, 1, ROOMY);
    assert_eq!(fleet.run(&chat(&["a"; 100_000])).prefix.total, 100_000);
    assert!((1..50_000).contains(&fleet.status(0).indexed_tokens));
}

#[test]
fn a_partial_last_block_matches_a_repeat() {
    let mut fleet = Fleet::new(Policy::Cost, 1, ROOMY);
    let matched = [(); 2].map(|()| fleet.run(&completion([5, 6, 7])).prefix.matched);
    assert_eq!(matched, [0, 3]);
}

#[test]
fn a_worker_with_checkpoints_matches_up_to_an_interval_a_known_fork_or_the_end_of_a_prompt() {
    let parting_at = |tokens: u32, own: u32| completion((0..tokens).chain([1_000_000 + own; 300]));
    for (interval, at_a_new_fork) in [(512, 512), (0, 0)] {
        let mut fleet = Fleet::new(Policy::Cost, 1, ROOMY);
        let size = CacheSize { checkpoint_interval: Some(interval), ..CacheSize::new(ROOMY, 16) };
        fleet.scheduler.set_cache_size(fleet.ids[0], size);
        fleet.run(&completion(0..2000));
        let matched = |fleet: &Fleet, prompt| fleet.prefix_match(0, &prompt).matched;
        assert!((1920..=2000).contains(&matched(&fleet, parting_at(2000, 0))));
        assert_eq!(matched(&fleet, parting_at(900, 1)), at_a_new_fork);
        fleet.run(&parting_at(900, 1));
        assert!((820..=900).contains(&matched(&fleet, parting_at(900, 2))));
    }
}
