use fastrand::Rng;
use kvloom_route::{Load, Placement, Policy, PromptBuilder, PromptKind};

use crate::{ROOMY, chat, completion, fleet};

fn seeds() -> impl Iterator<Item = (u64, Rng)> {
    (0..50).map(|seed| (seed, Rng::with_seed(seed)))
}

/// Messages of one token from a small alphabet, so that prompts often share prefixes.
fn random_messages(rng: &mut Rng) -> Vec<&'static str> {
    (0..rng.usize(..8)).map(|_| ["a", "b", "c"][rng.usize(..3)]).collect()
}

#[test]
fn keys_do_not_depend_on_how_the_text_is_split() {
    for (seed, mut rng) in seeds() {
        let text: String = (0..rng.usize(..5000)).map(|_| rng.alphanumeric()).collect();
        let [mut whole, mut pieces] = [(); 2].map(|()| PromptBuilder::new(PromptKind::Completion, "model", ""));
        whole.text(&text);
        let mut rest = text.as_str();
        while !rest.is_empty() {
            let (piece, tail) = rest.split_at(rng.usize(..=rest.len().min(400)));
            pieces.text(piece);
            rest = tail;
        }
        assert_eq!(whole.finish(), pieces.finish(), "seed {seed}");
    }
}

#[test]
fn a_match_is_the_shared_prefix_less_at_most_one_block() {
    for (seed, mut rng) in seeds() {
        let bits = rng.u32(1..14);
        let shared = rng.u32(..1 << bits);
        let (mut router, ids) = fleet(Policy::Cost, 1, ROOMY);
        router.place(&completion(0..shared + rng.u32(..100)));
        let prefix = router.prefix_match(ids[0], &completion((0..shared).chain([u32::MAX; 9])));
        let lost = u64::from(shared).checked_sub(prefix.matched).expect("matched more than was shared");
        assert!(lost < u64::from(shared / 8).clamp(4, 64), "seed {seed}: lost {lost} of {shared}");
        assert_eq!(prefix.total, u64::from(shared) + 9);
    }
}

#[test]
fn the_index_agrees_with_a_list_of_recent_prefixes() {
    for (seed, mut rng) in seeds() {
        let capacity = rng.usize(..30);
        let (mut router, ids) = fleet(Policy::Cost, 1, capacity as u64);
        let mut recent: Vec<Vec<&str>> = Vec::new();
        for _ in 0..200 {
            let messages = random_messages(&mut rng);
            let prefixes: Vec<_> = (1..=messages.len()).map(|length| messages[..length].to_vec()).collect();
            let held = prefixes.iter().take_while(|prefix| recent.contains(prefix)).count();
            assert_eq!(router.place(&chat(&messages)).unwrap().prefix.matched, held as u64, "seed {seed}");

            recent.retain(|prefix| !prefixes.contains(prefix));
            recent.splice(..0, prefixes);
            recent.truncate(capacity);
            assert_eq!(router.indexed_tokens(ids[0]), recent.len() as u64, "seed {seed}");
        }
    }
}

#[test]
fn load_is_the_sum_of_live_requests_and_only_healthy_workers_gain_any() {
    for (seed, mut rng) in seeds() {
        let (mut router, ids) = fleet(Policy::ALL[rng.usize(..Policy::ALL.len())], 3, 20);
        let mut live: Vec<(Placement, u64)> = Vec::new();
        for _ in 0..200 {
            let some = rng.usize(..live.len().max(1));
            match rng.u8(..5) {
                0 => _ = router.set_up(ids[rng.usize(..3)], rng.bool()),
                1 if !live.is_empty() => drop(live.swap_remove(some)),
                2 if !live.is_empty() => {
                    live[some].0.in_flight.prefilled();
                    live[some].1 = 0;
                }
                _ => match router.place(&chat(&random_messages(&mut rng))) {
                    Some(placement) => {
                        assert!(router.is_up(placement.endpoint), "seed {seed}");
                        let uncached = placement.prefix.uncached();
                        live.push((placement, uncached));
                    }
                    None => assert!(ids.iter().all(|&id| !router.is_up(id)), "seed {seed}"),
                },
            }
            for &id in &ids {
                let queued = live.iter().filter(|(placement, _)| placement.endpoint == id).map(|&(_, queued)| queued);
                let expected = Load { requests: queued.clone().count() as u64, queued_prefill: queued.sum() };
                assert_eq!(router.load(id), expected, "seed {seed}");
            }
        }
    }
}

#[test]
fn on_an_idle_fleet_every_turn_returns_to_its_worker() {
    for (seed, mut rng) in seeds() {
        let (mut router, _) = fleet(Policy::Cost, rng.usize(2..6), ROOMY);
        let mut conversations = vec![(vec!["s".repeat(rng.usize(..4000))], None); 10];
        for _ in 0..60 {
            let number = rng.usize(..10);
            let (messages, home) = &mut conversations[number];
            messages.push(format!("{number}{}", "x".repeat(rng.usize(..500))));
            let chosen = router.place(&chat(messages)).unwrap().endpoint;
            assert_eq!(chosen, *home.get_or_insert(chosen), "seed {seed}");
        }
    }
}
