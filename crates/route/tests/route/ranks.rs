//! Conversations and ranks, as an engine and as a router place them.

use kvloom_route::{
    AffinityConfig, CacheSize, ConversationId, Ending, PolicyConfig, Prompt, RankPlacement, RankRequest, Ranks,
    RanksConfig, RoutingRequest,
};

use crate::{Fleet, ROOMY, chat, completion, streamed};

const AFFINITY: AffinityConfig = AffinityConfig { token_aware: true, window: None, max_conversations: 100 };

fn engine(ranks: usize, affinity: Option<AffinityConfig>) -> Ranks {
    Ranks::new(RanksConfig { ranks, cache: CacheSize::new(ROOMY, 16), max_requests: 8, affinity })
}

fn id(name: &str) -> Option<ConversationId> {
    (!name.is_empty()).then(|| ConversationId::new("", name.as_bytes()))
}

/// Nothing is computed, so all that the ranks know is what they were sent.
fn start(ranks: &mut Ranks, prompt: &Prompt) -> RankPlacement {
    ranks.place(RankRequest { prompt, conversation: None, rank: None, cached: &[0; 4] })
}

fn router(ranks: usize) -> Fleet {
    let mut fleet = Fleet::with(PolicyConfig { affinity: Some(AFFINITY), ..PolicyConfig::default() }, ranks);
    (0..ranks).for_each(|rank| fleet.scheduler.set_rank(fleet.ids[rank], rank));
    fleet
}

fn route(fleet: &mut Fleet, name: &str, rank: Option<usize>, prompt: &Prompt) -> usize {
    let request = fleet.submit(RoutingRequest { conversation: id(name), rank, ..streamed(prompt) });
    let placement = fleet.verdicts()[0].1.unwrap();
    fleet.scheduler.finish(fleet.now, request, Ending::Served(None));
    placement.endpoint.index()
}

/// Each turn is a conversation's name, the rank that it asks for, its length, and the rank that it must get.
#[track_caller]
fn check(turns: &[(&str, Option<usize>, u32, usize)], pinned: [u64; 2]) {
    let (mut ranks, mut fleet) = (engine(2, Some(AFFINITY)), router(2));
    for (&(name, rank, tokens, expected), first) in turns.iter().zip((0..).step_by(10_000)) {
        let prompt = completion(first..first + tokens);
        let mut stay = ranks.place(RankRequest { prompt: &prompt, conversation: id(name), rank, cached: &[0; 2] });
        assert_eq!([stay.rank(), route(&mut fleet, name, rank, &prompt)], [expected; 2], "{name} of {tokens}");
        ranks.first_token(&mut stay);
        ranks.finish(stay, 1);
    }
    assert_eq!([[0, 1].map(|rank| ranks.pinned(rank)), [0, 1].map(|rank| fleet.status(rank).pinned)], [pinned; 2]);
}

#[test]
fn an_explicit_first_turn_binds_and_counts() {
    check(&[("a", Some(1), 900, 1), ("b", None, 50, 0), ("c", None, 50, 0), ("a", None, 950, 1)], [100, 950]);
}

#[test]
fn a_home_beats_a_requested_rank() {
    check(&[("a", None, 100, 0), ("a", Some(1), 200, 0)], [200, 0]);
}

#[test]
fn a_request_with_no_conversation_gets_its_rank_and_pins_nothing() {
    check(&[("", Some(1), 100, 1), ("", Some(1), 100, 1), ("", Some(0), 100, 0)], [0, 0]);
}

#[test]
fn a_conversation_leaves_a_worker_that_goes_down_or_drains_and_stays_away() {
    let (mut fleet, prompt) = (router(3), completion(0..100));
    assert_eq!(route(&mut fleet, "a", None, &prompt), 0);
    fleet.set_up(0, false);
    assert_eq!(route(&mut fleet, "a", None, &prompt), 1);
    fleet.scheduler.set_draining(0.0, fleet.ids[1], true);
    assert_eq!(route(&mut fleet, "a", None, &prompt), 2);
    fleet.set_up(0, true);
    fleet.scheduler.set_draining(0.0, fleet.ids[1], false);
    assert_eq!(route(&mut fleet, "a", None, &prompt), 2);
    assert_eq!([0, 1, 2].map(|worker| fleet.status(worker).pinned), [0, 0, 100]);
}

#[test]
fn unnamed_turns_follow_their_prefix_and_unrelated_ones_spread() {
    let mut ranks = engine(4, None);
    let mut conversations: Vec<_> = (0..4).map(|_| vec!["You are a helpful assistant.".to_owned()]).collect();
    let mut caches = [[0; 4]; 4];
    for turn in 0..5 {
        // In another order each time, so that taking turns would not pass.
        for number in (0..4).map(|number| (number + turn) % 4) {
            conversations[number].push(format!("{number} asks question {turn}"));
            let prompt = chat(&conversations[number]);
            let stay =
                ranks.place(RankRequest { prompt: &prompt, conversation: None, rank: None, cached: &caches[number] });
            caches[number][stay.rank()] = prompt.tokens() / 16 * 16;
            assert_eq!(stay.rank(), number, "turn {turn}");
            ranks.finish(stay, 0);
        }
    }
}

#[test]
fn an_unnamed_burst_spreads_by_tokens() {
    let mut ranks = engine(2, Some(AFFINITY));
    let prompts = [0..4000, 5000..5500, 6000..6500, 7000..7500].map(completion);
    assert_eq!(prompts.map(|prompt| start(&mut ranks, &prompt).rank()), [0, 1, 1, 1]);
}

#[test]
fn what_a_cache_holds_beats_what_it_was_sent() {
    let (mut ranks, prompt) = (engine(2, None), completion(0..1000));
    let stay = start(&mut ranks, &prompt);
    ranks.finish(stay, 1);
    let moved = ranks.place(RankRequest { prompt: &prompt, conversation: None, rank: None, cached: &[0, 500] });
    assert_eq!([stay.rank(), moved.rank()], [0, 1]);
}
