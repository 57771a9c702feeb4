use kvloom_cache::{BlockCounts, BlockTable, BlockTrie, CacheShape, Chain, Demand, ImageKey};

fn with_blocks(blocks: usize) -> BlockTrie {
    BlockTrie::new(CacheShape::full(1, 1), blocks, Box::new(|_, _| unreachable!("one group keeps its memory")))
}

/// A chain with one block for each letter.
fn chain(salt: Option<&str>, letters: &str) -> Chain {
    Chain::new(1, salt, letters.bytes().map(u32::from).collect())
}

/// Schedules all of `letters`, of which the last must be computed.
fn schedule(trie: &mut BlockTrie, letters: &str) -> Option<BlockTable> {
    let (chain, mut table) = (chain(None, letters), BlockTable::default());
    trie.reserve(&mut table, &chain.hashes()[..letters.len() - 1], Demand::up_to(letters.len()))?;
    trie.publish(&mut table, &chain, letters.len());
    Some(table)
}

fn serve(trie: &mut BlockTrie, letters: &str) {
    let mut table = schedule(trie, letters).unwrap();
    trie.settle(&mut table);
    trie.release(&mut table);
}

fn matched(trie: &BlockTrie, letters: &str) -> usize {
    trie.matched(chain(None, letters).hashes())
}

#[track_caller]
fn check(blocks: usize, served: &[&str], matches: &[(&str, usize)]) {
    let mut trie = with_blocks(blocks);
    served.iter().for_each(|letters| serve(&mut trie, letters));
    let found: Vec<_> = matches.iter().map(|&(letters, _)| (letters, matched(&trie, letters))).collect();
    assert_eq!(found, matches);
}

#[test]
fn a_match_is_a_prefix() {
    check(9, &["abc", "abd"], &[("abc", 3), ("abde", 3), ("ax", 1), ("bc", 0), ("xbc", 0)]);
}

#[test]
fn tails_are_evicted_before_heads() {
    check(5, &["abcd", "xyz"], &[("abcd", 2), ("xyz", 3)]);
}

#[test]
fn reuse_keeps_a_prefix_alive() {
    check(6, &["ab", "cd", "abe", "xyz"], &[("abe", 3), ("cd", 0)]);
}

#[test]
fn salts_share_nothing() {
    let roots = [None, Some(""), Some("a"), Some("b")].map(|salt| chain(salt, "a").hashes()[0]);
    assert_eq!(std::collections::HashSet::from(roots).len(), roots.len());
}

#[test]
fn a_block_computed_twice_is_kept_once() {
    let mut trie = with_blocks(9);
    let mut tables = [schedule(&mut trie, "ab").unwrap(), schedule(&mut trie, "ab").unwrap()];
    assert_ne!(tables[0].full(), tables[1].full());
    tables.iter_mut().for_each(|table| trie.settle(table));
    assert_eq!(tables[0].full(), tables[1].full());
    assert_eq!(trie.counts(), BlockCounts { free: 7, active: 2, cached: 0 });
}

#[test]
fn a_failed_reservation_changes_nothing() {
    let mut trie = with_blocks(4);
    serve(&mut trie, "xy");
    serve(&mut trie, "ab");
    assert!(schedule(&mut trie, "xyzzy").is_none());
    assert_eq!(trie.counts(), BlockCounts { free: 0, active: 0, cached: 4 });
    serve(&mut trie, "q");
    assert_eq!([matched(&trie, "xy"), matched(&trie, "ab")], [1, 2]);
}

#[test]
fn a_table_jumps_ahead_when_another_has_got_further() {
    let (mut trie, mut slow, letters) = (with_blocks(8), BlockTable::default(), chain(None, "abcd"));
    assert_eq!(trie.reserve(&mut slow, &letters.hashes()[..3], Demand::up_to(4)), Some(0));
    serve(&mut trie, "abcx");
    assert_eq!(trie.reserve(&mut slow, &letters.hashes()[..3], Demand::up_to(4)), Some(3));
    assert_eq!(trie.counts(), BlockCounts { free: 3, active: 4, cached: 1 });
}

#[test]
fn a_failed_step_leaves_only_what_was_there_before() {
    let mut trie = with_blocks(9);
    serve(&mut trie, "a");
    let tables = ["abc", "abcd", "abc"].map(|letters| schedule(&mut trie, letters).unwrap());
    assert_eq!(matched(&trie, "abcd"), 4);
    trie.withdraw(tables.into());
    assert_eq!(matched(&trie, "abcd"), 1);
    assert_eq!(trie.counts(), BlockCounts { free: 8, active: 0, cached: 1 });
}

#[test]
fn an_image_is_part_of_every_hash_from_its_first_block_on() {
    let hashes = |images: &[(u8, usize)]| {
        let keys = images.iter().map(|&(hash, start)| ImageKey { hash: [hash; 32], tokens: start..start + 3 });
        let mut chain = Chain::new(4, None, vec![7; 19]).with_images(keys.collect());
        chain.push(7);
        chain.hashes().to_vec()
    };
    let shared = |a, b| hashes(a).iter().zip(hashes(b)).filter(|(a, b)| *a == b).count();
    assert_eq!(shared(&[(1, 7)], &[(1, 7)]), 5);
    assert_eq!(shared(&[(1, 7)], &[(2, 7)]), 1);
    assert_eq!(shared(&[(1, 7)], &[]), 1);
    assert_eq!(shared(&[(1, 8)], &[(1, 9)]), 2);
    assert_eq!(shared(&[(1, 0), (2, 16)], &[(1, 0), (3, 16)]), 4);
}

#[test]
fn a_block_is_not_read_for_a_peer_before_its_step_has_ended() {
    let (mut trie, asked) = (with_blocks(9), chain(None, "abcd"));
    let readable = |trie: &mut BlockTrie| {
        let pins = trie.pin_filled(asked.hashes(), false);
        let count = pins.as_slice().len();
        trie.unpin(pins);
        count
    };
    serve(&mut trie, "ab");
    let mut table = schedule(&mut trie, "abcd").unwrap();
    assert_eq!((matched(&trie, "abcd"), readable(&mut trie)), (4, 2));
    trie.settle(&mut table);
    assert_eq!(readable(&mut trie), 4);
}

#[test]
fn reading_a_prefix_for_a_peer_keeps_it_only_while_that_lasts() {
    let mut trie = with_blocks(6);
    ["ab", "cd", "ef"].iter().for_each(|letters| serve(&mut trie, letters));
    let pins = trie.pin_filled(chain(None, "ab").hashes(), false);
    serve(&mut trie, "gh");
    assert_eq!(["ab", "cd"].map(|letters| matched(&trie, letters)), [2, 0]);
    trie.unpin(pins);
    serve(&mut trie, "i");
    assert_eq!(["ab", "ef"].map(|letters| matched(&trie, letters)), [1, 2]);
}
