//! In the scenarios each letter is a block, and a block's hash follows from the letters up to it.

use std::collections::HashMap;
use std::sync::Arc;

use kvloom_route::{
    CacheEvent, Coverage, Ending, GroupKind, MissReason, Policy, PreciseIndex, PrefixMatch, RoutingRequest, Scope,
    StoredBlocks, Tier, TierSize, TokenPrompt, Tokens, Usage,
};
use xxhash_rust::xxh3::xxh3_64;

use crate::{Fleet, ROOMY, chat, streamed};

const BLOCK: Tokens = 16;

fn ids(letters: &str) -> Vec<u32> {
    letters.bytes().flat_map(|letter| [letter.into(); BLOCK as usize]).collect()
}

/// With one more token, so that every block could be cached.
fn prompt(letters: &str) -> Arc<TokenPrompt> {
    Arc::new(TokenPrompt::new(Scope::new(None, None), [ids(letters), vec![0]].concat()))
}

fn blocks(before: &str, letters: &str) -> StoredBlocks {
    let path = [before, letters].concat();
    StoredBlocks {
        parent: (!before.is_empty()).then(|| xxh3_64(before.as_bytes())),
        scope: Scope::new(None, None),
        hashes: (before.len()..path.len()).map(|last| xxh3_64(&path.as_bytes()[..=last])).collect(),
        tokens: ids(letters),
        tier: Tier::Device,
    }
}

fn stored(before: &str, letters: &str) -> CacheEvent {
    CacheEvent::Stored(blocks(before, letters))
}

/// The last block of `path`.
fn removed(path: &str) -> CacheEvent {
    CacheEvent::Removed(vec![xxh3_64(path.as_bytes())], Tier::Device)
}

fn index(events: &[CacheEvent]) -> PreciseIndex {
    let mut index = PreciseIndex::default();
    [&[CacheEvent::Cleared], events].concat().iter().for_each(|event| index.apply(event));
    index
}

fn matched(index: &PreciseIndex, now: f64, letters: &str) -> Tokens {
    index.lookup(now, &prompt(letters), PrefixMatch::default()).matched / BLOCK
}

#[track_caller]
fn check(events: &[CacheEvent], expected: &[(&str, Tokens)]) {
    let index = index(events);
    assert_eq!(Vec::from_iter(expected.iter().map(|&(letters, _)| (letters, matched(&index, 0.0, letters)))), expected);
}

#[test]
fn a_match_follows_forks() {
    check(&[stored("", "ABCD"), stored("AB", "XY")], &[("ABCD", 4), ("ABXYZ", 4), ("ABXD", 3), ("BC", 0)]);
}

#[test]
fn an_evicted_block_ends_the_match_until_it_is_stored_again() {
    let events = [stored("", "ABC"), removed("AB"), stored("A", "B")];
    check(&events[..2], &[("ABC", 1)]);
    check(&events, &[("ABC", 3)]);
}

#[test]
fn a_hash_that_is_given_to_two_blocks_leaves_neither_after_its_eviction() {
    // The longer one makes the table of hashes grow.
    for others in ["C", "CDEFGHIJKLMNOPQ"] {
        let mut garbled = blocks("", &format!("{others}Z"));
        garbled.hashes[others.len()] = xxh3_64(b"AB");
        let events = [stored("", "XYZWVUTS"), stored("", "AB"), CacheEvent::Stored(garbled), removed("AB")];
        check(&events, &[("AB", 1), (&format!("{others}Z"), others.len() as Tokens), ("XYZW", 4)]);
    }
}

#[test]
fn a_block_is_held_while_any_copy_is() {
    let offload = CacheEvent::Copied(blocks("", "AB").hashes, Tier::Offloaded);
    check(&[stored("", "AB"), stored("A", "B"), removed("AB")], &[("AB", 2)]);
    check(&[stored("", "AB"), offload, removed("AB"), removed("AB")], &[("AB", 2)]);
}

#[test]
fn a_match_is_loaded_from_the_first_block_that_the_device_lacks() {
    let [host, disk] = [Tier::Offloaded, Tier::Storage].map(|tier| CacheEvent::Copied(blocks("", "ABC").hashes, tier));
    let left_host = CacheEvent::Removed(blocks("", "ABC").hashes, Tier::Offloaded);
    let events = [stored("", "ABC"), host, disk, removed("AB"), left_host];
    let loaded = |events| {
        let prefix = index(events).lookup(0.0, &prompt("ABCD"), PrefixMatch::default());
        (prefix.matched / BLOCK, prefix.offloaded / BLOCK)
    };
    assert_eq!([&events[..3], &events[..4], &events].map(loaded), [(3, 0), (3, 2), (3, 2)]);
}

#[test]
fn a_tier_that_publishes_no_events_is_matched_approximately() {
    let mut fleet = Fleet::new(Policy::Cost, 1, ROOMY);
    let (id, text) = (fleet.ids[0], chat(&["warp ".repeat(52)]));
    fleet.scheduler.set_tier(id, Some(TierSize { tokens: 2 * ROOMY, persists: true }));
    fleet.run(&text);
    fleet.scheduler.apply_events(id, &[CacheEvent::Cleared, stored("", "A")]);
    fleet.submit(RoutingRequest { tokens: Some(prompt("ABCD")), ..streamed(&text) });
    let prefix = fleet.verdicts()[0].1.unwrap().prefix;
    assert_eq!((prefix.matched, prefix.offloaded), (65, 49));
}

#[test]
fn a_reported_hit_is_no_second_copy() {
    check(&[stored("", "AB"), stored("", "AB"), removed("AB")], &[("AB", 1)]);
}

#[test]
fn the_last_token_is_never_cached() {
    let whole = TokenPrompt::new(Scope::new(None, None), ids("AB"));
    assert_eq!(index(&[stored("", "AB")]).lookup(0.0, &whole, PrefixMatch::default()).matched, BLOCK);
}

#[test]
fn salts_and_adapters_share_nothing() {
    let scopes = [Scope::new(None, None), Scope::new(Some("x"), None), Scope::new(None, Some("x"))];
    for scope in scopes {
        let index = index(&[CacheEvent::Stored(StoredBlocks { scope, ..blocks("", "A") })]);
        let hit = |other| index.lookup(0.0, &TokenPrompt::new(other, ids("AB")), PrefixMatch::default()).matched > 0;
        assert_eq!(scopes.map(hit), scopes.map(|other| other == scope));
    }
}

#[test]
fn misshapen_stores_change_nothing() {
    let (a, b) = (blocks("", "A"), blocks("A", "BC"));
    let misshapen = [
        StoredBlocks { hashes: Vec::new(), ..b.clone() },
        StoredBlocks { tokens: Vec::new(), ..b.clone() },
        StoredBlocks { tokens: b.tokens[1..].to_vec(), ..b.clone() },
        StoredBlocks { tokens: ids("B"), ..b.clone() },
        StoredBlocks { parent: Some(7), ..b },
    ];
    for event in misshapen {
        check(&[CacheEvent::Stored(a.clone()), CacheEvent::Stored(event)], &[("ABC", 1)]);
    }
}

#[test]
fn a_prompt_counts_from_when_it_is_sent_until_its_events_are_overdue() {
    let (mut index, sent) = (index(&[]), prompt("ABC"));
    index.sent(0.0, &sent);
    assert_eq!(matched(&index, 60.0, "ABX"), 2);
    index.ended(60.0, &sent, true);
    assert_eq!((matched(&index, 60.1, "ABX"), index.coverage(60.1)), (2, Coverage::Complete));
    assert_eq!((matched(&index, 70.0, "ABX"), index.coverage(70.0)), (0, Coverage::Partial));
}

#[test]
fn events_or_a_failure_end_a_promise() {
    let (mut index, [reported, failed]) = (index(&[]), ["AB", "XY"].map(prompt));
    [&reported, &failed].into_iter().for_each(|prompt| index.sent(0.0, prompt));
    [stored("", "AB"), removed("AB")].iter().for_each(|event| index.apply(event));
    index.ended(0.0, &failed, false);
    assert_eq!([matched(&index, 0.0, "AB"), matched(&index, 0.0, "XY")], [1, 0]);
}

#[test]
fn a_chain_that_began_unseen_is_recovered_from_traffic() {
    let mut index = index(&[CacheEvent::Lost]);
    for (path, before) in [("ABCDE", "ABC"), ("AXY", "A")] {
        let sent = prompt(path);
        index.sent(0.0, &sent);
        index.apply(&stored(before, &path[before.len()..]));
        index.ended(0.0, &sent, true);
    }
    assert_eq!(["ABCDE", "ABQ", "AXY"].map(|path| matched(&index, 99.0, path)), [5, 2, 3]);
    ["ABCDE", "ABCD", "ABC"].iter().for_each(|path| index.apply(&removed(path)));
    assert_eq!((["ABCDE", "AXY"].map(|path| matched(&index, 99.0, path)), index.tokens()), ([1, 3], 3 * BLOCK));
}

#[test]
fn the_approximate_match_stands_in_until_the_events_tell_all() {
    let guess = PrefixMatch { matched: 30, total: 40, ..PrefixMatch::default() };
    let lookup = |index: &PreciseIndex| index.lookup(0.0, &prompt("ABCD"), guess);
    let scaled = PrefixMatch { matched: 48, total: 65, ..guess };
    assert_eq!([lookup(&PreciseIndex::default()), lookup(&index(&[CacheEvent::Lost]))], [scaled; 2]);
    let cycled = index(&[CacheEvent::Lost, stored("", "X"), removed("X")]);
    assert_eq!(lookup(&cycled), PrefixMatch { matched: 0, evicted: 48, ..scaled });
}

#[test]
fn the_router_places_and_explains_by_events() {
    let mut fleet = Fleet::new(Policy::Cost, 3, ROOMY);
    fleet.ids.iter().for_each(|&id| fleet.scheduler.apply_events(id, &[CacheEvent::Cleared]));
    fleet.scheduler.apply_events(fleet.ids[2], &[stored("", "ABC")]);
    let id = fleet.submit(RoutingRequest { tokens: Some(prompt("ABCD")), ..streamed(&chat(&["never sent"])) });
    let placement = fleet.verdicts()[0].1.unwrap();
    assert_eq!((placement.endpoint, placement.prefix.matched, placement.prefix.total), (fleet.ids[2], 48, 65));
    let usage = Usage { prompt: 65, cached: Some(16), output: 1 };
    let miss = fleet.scheduler.finish(0.0, id, Ending::Served(Some(usage))).unwrap();
    assert_eq!([MissReason::StaleIndex, MissReason::New].map(|reason| miss.tokens(reason)), [32, 17]);
}

#[test]
fn the_index_equals_the_cache_under_any_order_of_stores_and_removals() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let path = |rng: &mut fastrand::Rng| String::from_iter((0..rng.usize(1..7)).map(|_| rng.char('A'..='B')));
        let (mut index, mut copies) = (index(&[]), HashMap::<String, u32>::new());
        let held = |copies: &HashMap<_, u32>, path: &str| {
            (1..=path.len()).take_while(|&end| copies.get(&path[..end]).is_some_and(|&count| count > 0)).count()
        };
        for _ in 0..300 {
            let (changed, asked) = (path(&mut rng), path(&mut rng));
            if rng.u8(..3) == 0 {
                let known = held(&copies, &changed);
                // At times the last block is computed again, and so held twice.
                let start = if known > 1 { known - rng.usize(..2) } else { known };
                index.apply(&stored(&changed[..start], &changed[start..]));
                for end in start + 1..=changed.len() {
                    let count = copies.entry(changed[..end].into()).or_default();
                    *count = if start == 0 { 1.max(*count) } else { *count + 1 };
                }
            } else {
                let mut evicted = Vec::new();
                for end in rng.usize(1..=changed.len())..=changed.len() {
                    copies.entry(changed[..end].into()).and_modify(|count| *count = count.saturating_sub(1));
                    evicted.push(xxh3_64(&changed.as_bytes()[..end]));
                }
                match rng.u8(..3) {
                    0 => evicted.reverse(),
                    1 => rng.shuffle(&mut evicted),
                    _ => {}
                }
                index.apply(&CacheEvent::Removed(evicted, Tier::Device));
            }
            assert_eq!(matched(&index, 0.0, &asked), held(&copies, &asked) as Tokens, "seed {seed}");
        }
        copies.iter().for_each(|(path, &count)| (0..count).for_each(|_| index.apply(&removed(path))));
        assert_eq!(index.tokens(), 0, "seed {seed}");
    }
}

/// The last block of each of `paths`, in group 1.
fn in_group(kind: GroupKind, paths: &[&str]) -> CacheEvent {
    let hashes = paths.iter().map(|path| xxh3_64(path.as_bytes())).collect();
    CacheEvent::StoredInGroup { group: 1, kind, hashes, tier: Tier::Device }
}

#[test]
fn with_recurrent_layers_a_match_ends_at_a_state_that_is_held() {
    let mut events = vec![in_group(GroupKind::Recurrent, &["AB", "ABCDE"]), stored("", "ABCDEF")];
    check(&events, &[("ABCDEFG", 5), ("ABCDX", 2), ("AX", 0)]);
    events.push(CacheEvent::RemovedFromGroup { group: 1, hashes: vec![xxh3_64(b"ABCDE")], tier: Tier::Device });
    check(&events, &[("ABCDEFG", 2)]);
}

#[test]
fn with_sliding_layers_a_match_ends_where_the_window_is_held() {
    let events =
        |block_tokens, paths| [stored("", "ABCDEFG"), in_group(GroupKind::Sliding { window: 33, block_tokens }, paths)];
    check(&events(16, &["A", "ABCD", "ABCDE", "ABCDEFG"]), &[("ABCDEFG", 5), ("ABCD", 1), ("AX", 1)]);
    check(&events(32, &["AB", "ABCDEF"]), &[("ABCDEFG", 6), ("ABCDE", 2), ("A", 0)]);
}
