use kvloom_route::{Author, Ending, Policy, Prompt, PromptBuilder, PromptKind, Tokens};

use crate::{Fleet, ROOMY};

/// A capital is a span of 100 tokens, and any other letter a message of one. `r` is a reply.
fn prompt(letters: &str) -> Prompt {
    let mut builder = PromptBuilder::new(PromptKind::Conversation, "model", "");
    for letter in letters.split(' ') {
        if letter == letter.to_uppercase() {
            builder.span(letter.repeat(400).as_bytes());
        } else {
            builder.begin_message(if letter == "r" { Author::Assistant } else { Author::User });
            builder.text(letter);
            builder.end_message();
        }
    }
    builder.finish()
}

#[track_caller]
fn check(capacity: Tokens, sent: &[&str], expected: &[(&str, Tokens)]) {
    let mut fleet = Fleet::new(Policy::Cost, 1, capacity);
    sent.iter().for_each(|letters| _ = fleet.run(&prompt(letters)));
    let matched = |&(letters, _)| (letters, fleet.prefix_match(0, &prompt(letters)).matched);
    assert_eq!(expected.iter().map(matched).collect::<Vec<_>>(), expected);
}

#[test]
fn spans_match_in_any_order_and_text_only_before_them() {
    check(ROOMY, &["s A B q"], &[("s B A q", 201), ("x B C", 100), ("s A B x", 201), ("s q", 1), ("C", 0)]);
}

#[test]
fn a_later_turn_matches_through_the_spans_of_the_same_question() {
    check(ROOMY, &["s A B q"], &[("s A B q r x", 202), ("s A B x r x", 201), ("s A B q r B C x", 302)]);
    check(ROOMY, &["s A q", "s A q r x"], &[("s A q r x r y", 104)]);
}

#[test]
fn spans_share_the_cache_with_prefixes() {
    check(401, &["A B", "s", "A C"], &[("s A", 101), ("x B", 0), ("x C", 100)]);
}

#[test]
fn a_request_that_never_ran_leaves_only_the_spans_that_were_there() {
    let mut fleet = Fleet::new(Policy::Cost, 1, ROOMY);
    fleet.run(&prompt("A"));
    let (id, _) = fleet.start(&prompt("s B A C"));
    fleet.scheduler.finish(0.0, id, Ending::Abandoned);
    assert_eq!(fleet.prefix_match(0, &prompt("s A B C")).matched, 100);
}

#[test]
fn a_request_follows_its_documents_and_not_the_system_prompt() {
    let mut fleet = Fleet::new(Policy::Cost, 2, ROOMY);
    let chosen = ["s A B q", "s C D q", "s D E q", "s F B q", "s A E C q"]
        .map(|letters| fleet.run(&prompt(letters)).endpoint.index());
    assert_eq!(chosen, [0, 1, 1, 0, 1]);
}
