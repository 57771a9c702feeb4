use std::collections::VecDeque;

use kvloom_route::{
    AffinityCandidate, AffinityCharge, AffinityChoice, AffinityConfig, AffinityTable, ConversationId, Tokens,
};

const HARD_CAP: u64 = 4;

fn id(name: &str) -> ConversationId {
    ConversationId::new("", name.as_bytes())
}

fn token_aware(window: Tokens) -> AffinityConfig {
    AffinityConfig { token_aware: true, window: Some(window), ..AffinityConfig::default() }
}

/// Ranks whose caches hold what each conversation last sent them.
struct Group {
    homes: AffinityTable,
    requests: Vec<u64>,
    sent: Vec<(String, usize, Tokens)>,
}

impl Group {
    fn new(ranks: usize, config: AffinityConfig) -> Self {
        let mut homes = AffinityTable::new(config, Some(HARD_CAP));
        homes.set_size(ranks, Tokens::MAX);
        Self { homes, requests: vec![0; ranks], sent: Vec::new() }
    }

    fn start(&mut self, name: &str, tokens: Tokens) -> (usize, AffinityCharge) {
        let seat = |(place, &requests)| {
            let last = self.sent.iter().rfind(|sent| (sent.0.as_str(), sent.1) == (name, place));
            AffinityCandidate { place, requests, cached: last.map_or(0, |sent| sent.2.min(tokens)) }
        };
        let seats: Vec<_> = self.requests.iter().enumerate().map(seat).collect();
        let pick = self.homes.choose(id(name), &seats).unwrap();
        self.sent.push((name.into(), pick.seat.place, tokens));
        (pick.seat.place, self.homes.record(Some(id(name)), tokens, pick))
    }

    /// Each runs to its end before the next. Returns their ranks.
    fn run(&mut self, turns: &[(&str, Tokens)]) -> Vec<usize> {
        let run = |&(name, tokens)| {
            let (rank, charge) = self.start(name, tokens);
            self.homes.finish(charge, Some(1));
            rank
        };
        turns.iter().map(run).collect()
    }

    fn visit(&mut self, place: usize, tokens: Tokens) -> AffinityCharge {
        self.homes.record(
            None,
            tokens,
            AffinityChoice { seat: AffinityCandidate { place, ..AffinityCandidate::default() }, in_turn: false },
        )
    }

    fn pinned(&self) -> Vec<Tokens> {
        (0..self.requests.len()).map(|rank| self.homes.pinned(rank)).collect()
    }
}

#[test]
fn the_worked_example() {
    let mut group = Group::new(2, token_aware(1000));
    assert_eq!((group.run(&[("c1", 600), ("c2", 100), ("c3", 200)]), group.pinned()), (vec![0, 1, 1], vec![600, 300]));
    assert_eq!((group.run(&[("c1", 900)]), group.pinned()), (vec![0], vec![900, 300]));
    group.requests[0] = HARD_CAP;
    assert_eq!((group.run(&[("c1", 950)]), group.pinned()), (vec![1], vec![900, 300]));
    group.requests[0] = 0;
    // Aged by its own rank's writes, c2 would have expired here and left 250. The group has written 1,500 of 2,000.
    assert_eq!((group.run(&[("c4", 50)]), group.pinned()), (vec![1], vec![900, 350]));
    assert_eq!((group.run(&[("c2", 150)]), group.pinned()), (vec![1], vec![900, 400]));
}

#[test]
fn without_the_flag_new_conversations_take_turns_whatever_their_size() {
    let turns = [("a", 9000), ("b", 10), ("a", 9100), ("c", 9000), ("d", 10)];
    assert_eq!(Group::new(2, AffinityConfig::default()).run(&turns), [0, 1, 0, 0, 1]);
    assert_eq!(Group::new(2, token_aware(0)).run(&turns), [0, 1, 0, 1, 1]);
}

#[test]
fn ties_rotate() {
    let mut group = Group::new(3, token_aware(0));
    assert_eq!(group.run(&[("a", 10), ("b", 10), ("c", 20), ("d", 10), ("e", 10), ("f", 5)]), [0, 1, 2, 0, 1, 2]);
}

#[test]
fn a_burst_spreads_by_tokens() {
    let mut group = Group::new(2, token_aware(0));
    let burst = [("a", 1000), ("b", 400), ("c", 400), ("d", 400), ("e", 100)];
    assert_eq!(burst.map(|(name, tokens)| group.start(name, tokens).0), [0, 1, 1, 1, 0]);
}

#[test]
fn a_turn_replaces_its_conversations_length() {
    let mut group = Group::new(1, token_aware(0));
    for tokens in [100, 700, 30] {
        group.run(&[("a", tokens)]);
        assert_eq!(group.pinned(), [tokens]);
    }
}

#[test]
fn a_conversation_expires_just_past_the_window_and_keeps_its_home() {
    let mut group = Group::new(2, token_aware(1000));
    group.run(&[("a", 500), ("b", 70)]);
    for (written, pinned) in [(1930, [500, 70]), (1, [0, 70]), (70, [0, 0])] {
        _ = group.visit(0, written);
        assert_eq!(group.pinned(), pinned);
    }
    assert_eq!((group.run(&[("a", 600)]), group.pinned()), (vec![0], vec![600, 0]));
}

#[test]
fn a_window_of_zero_never_ends() {
    let mut group = Group::new(1, token_aware(0));
    group.run(&[("a", 500)]);
    _ = group.visit(0, 1 << 50);
    assert_eq!(group.pinned(), [500]);
}

#[test]
fn a_forgotten_conversation_is_subtracted_once() {
    let mut group = Group::new(1, AffinityConfig { max_conversations: 2, ..token_aware(1000) });
    group.run(&[("a", 1), ("b", 20), ("a", 1), ("c", 300)]);
    assert_eq!((group.pinned(), group.homes.home(id("b"))), (vec![301], None));
    _ = group.visit(0, 800);
    assert_eq!(group.pinned(), [300]);
    group.run(&[("d", 5)]);
    assert_eq!((group.pinned(), group.homes.home(id("a")), group.homes.conversations()), (vec![305], None, 2));
}

#[test]
fn an_overflow_returns_home() {
    let mut group = Group::new(2, token_aware(0));
    let turn = |requests| {
        group.requests = Vec::from(requests);
        group.run(&[("a", 10)])[0]
    };
    assert_eq!([[0, 0], [3, 0], [4, 0], [0, 0], [4, 4]].map(turn), [0, 0, 1, 0, 0]);
}

#[test]
fn a_new_conversation_avoids_a_crowded_rank_and_a_last_slot() {
    for requests in [vec![2, 0, 0], vec![3, 2]] {
        let mut group = Group::new(requests.len(), token_aware(0));
        (1..requests.len()).for_each(|rank| _ = group.visit(rank, 1000));
        group.requests = requests;
        assert_eq!(group.run(&[("a", 10)]), [1]);
    }
}

#[test]
fn a_request_with_no_home_weighs_while_it_runs() {
    let mut group = Group::new(2, token_aware(0));
    let visit = group.visit(0, 1000);
    assert_eq!(group.run(&[("a", 10), ("b", 10)]), [1, 1]);
    group.homes.finish(visit, Some(1));
    assert_eq!((group.run(&[("c", 10)]), group.pinned()), (vec![0], vec![10, 20]));
}

#[test]
fn a_reply_counts_at_once_and_a_refused_turn_not_at_all() {
    let mut group = Group::new(1, token_aware(0));
    for (tokens, output) in [(100, Some(51)), (1_000_000, None)] {
        let (_, charge) = group.start("a", tokens);
        group.homes.finish(charge, output);
        assert_eq!(group.pinned(), [150]);
    }
}

#[test]
fn a_shared_prefix_weighs_once() {
    let mut group = Group::new(2, token_aware(0));
    group.run(&[("first", 1010), ("other", 1500)]);
    for name in ["a", "b", "c"] {
        group.sent.push((name.into(), 0, 1000));
        assert_eq!(group.run(&[(name, 1010)]), [0]);
    }
    assert_eq!((group.run(&[("new", 10)]), group.pinned()), (vec![0], vec![4050, 1500]));
}

/// Aged by its own rank's writes, the large conversation would never expire, and all else would go to the other rank.
#[test]
fn a_rank_full_of_dead_conversations_is_used_again() {
    let mut group = Group::new(2, token_aware(1000));
    group.run(&[("dead", 5000)]);
    let ranks: Vec<_> = (0..200).flat_map(|name| group.run(&[(&name.to_string(), 100)])).collect();
    assert!((45..=55).contains(&ranks[100..].iter().sum::<usize>()), "{ranks:?}");
}

/// What the rule says, kept in a list: name, home, length, and the writes at its last turn. The oldest is first.
#[derive(Default)]
struct Model {
    conversations: VecDeque<(String, usize, Tokens, Tokens)>,
    written: Tokens,
}

#[test]
fn replicas_agree_caps_hold_and_pinned_is_the_sum_of_live_lengths() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (ranks, window) = (rng.usize(1..6), rng.u64(200..3000));
        let config = AffinityConfig { token_aware: rng.bool(), window: Some(window), max_conversations: 12 };
        let (mut groups, mut model, mut flying) =
            ([(); 2].map(|()| Group::new(ranks, config)), Model::default(), vec![]);
        for _ in 0..300 {
            if flying.len() == ranks * HARD_CAP as usize || !flying.is_empty() && rng.u8(..5) < 2 {
                let started: [(usize, AffinityCharge); 2] = flying.swap_remove(rng.usize(..flying.len()));
                for (group, (rank, charge)) in groups.iter_mut().zip(started) {
                    group.requests[rank] -= 1;
                    group.homes.finish(charge, Some(1));
                }
                continue;
            }
            let (name, tokens) = (rng.u8(..20).to_string(), rng.u64(1..500));
            groups.iter_mut().for_each(|group| group.sent.clear());
            let started = groups.each_mut().map(|group| group.start(&name, tokens));
            let rank = started[0].0;
            assert_eq!(started[1].0, rank, "seed {seed}");
            assert!(groups[0].requests[rank] < HARD_CAP, "seed {seed}");
            let known = model.conversations.iter().position(|known| known.0 == name);
            let home = known.map_or(rank, |known| model.conversations[known].1);
            assert!(rank == home || groups[0].requests[home] == HARD_CAP, "seed {seed}");
            groups.iter_mut().for_each(|group| group.requests[rank] += 1);
            flying.push(started);

            model.written += tokens;
            if rank == home {
                model.conversations.retain(|known| known.0 != name);
                model.conversations.push_back((name, rank, tokens, model.written));
                model.conversations.drain(..model.conversations.len().saturating_sub(config.max_conversations));
            }
            let mut pinned = vec![0; ranks];
            let live = model.conversations.iter().filter(|known| model.written - known.3 <= window * ranks as Tokens);
            live.for_each(|known| pinned[known.1] += known.2);
            assert_eq!((groups[0].pinned(), groups[0].homes.conversations()), (pinned, model.conversations.len()));
        }
    }
}
