use fastrand::Rng;
use kvloom_route::{Ending, Load, Placement, Policy, PromptBuilder, PromptKind, RequestId};

use crate::{Fleet, ROOMY, chat, completion, streamed};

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
        let mut fleet = Fleet::new(Policy::Cost, 1, ROOMY);
        fleet.run(&completion(0..shared + rng.u32(..100)));
        let prefix = fleet.prefix_match(0, &completion((0..shared).chain([u32::MAX; 9])));
        let lost = u64::from(shared).checked_sub(prefix.matched).expect("matched more than was shared");
        assert!(lost < u64::from(shared / 8).clamp(4, 64), "seed {seed}: lost {lost} of {shared}");
        assert_eq!(prefix.total, u64::from(shared) + 9);
    }
}

#[test]
fn the_index_agrees_with_a_list_of_recent_prefixes() {
    for (seed, mut rng) in seeds() {
        let capacity = rng.usize(..30);
        let mut fleet = Fleet::new(Policy::Cost, 1, capacity as u64);
        let mut recent: Vec<Vec<&str>> = Vec::new();
        for _ in 0..200 {
            let messages = random_messages(&mut rng);
            let prefixes: Vec<_> = (1..=messages.len()).map(|length| messages[..length].to_vec()).collect();
            let held = prefixes.iter().take_while(|prefix| recent.contains(prefix)).count();
            assert_eq!(fleet.run(&chat(&messages)).prefix.matched, held as u64, "seed {seed}");

            recent.retain(|prefix| !prefixes.contains(prefix));
            recent.splice(..0, prefixes);
            recent.truncate(capacity);
            assert_eq!(fleet.status(0).indexed_tokens, recent.len() as u64, "seed {seed}");
        }
    }
}

#[test]
fn load_is_the_sum_of_live_requests_and_only_healthy_workers_gain_any() {
    for (seed, mut rng) in seeds() {
        let mut fleet = Fleet::new(Policy::ALL[rng.usize(..Policy::ALL.len())], 3, 20);
        let mut held: Vec<RequestId> = Vec::new();
        // With whether its prompt is yet to be computed.
        let mut live: Vec<(RequestId, Placement, bool)> = Vec::new();
        for _ in 0..300 {
            fleet.now += rng.f64() / 100.0;
            let some = rng.usize(..live.len().max(1));
            let ending = [Ending::Served(None), Ending::Abandoned, Ending::Failed][rng.usize(..3)];
            match rng.u8(..8) {
                0 => fleet.set_up(rng.usize(..3), rng.bool()),
                1 | 2 if !live.is_empty() => _ = fleet.scheduler.finish(fleet.now, live.swap_remove(some).0, ending),
                3 if !held.is_empty() => _ = fleet.scheduler.finish(fleet.now, held.remove(0), Ending::Abandoned),
                4 if !live.is_empty() => {
                    fleet.scheduler.first_token(fleet.now, live[some].0);
                    live[some].2 = false;
                }
                _ => held.push(fleet.submit(streamed(&chat(&random_messages(&mut rng))))),
            }
            for (id, verdict) in fleet.verdicts() {
                held.remove(held.iter().position(|&waiting| waiting == id).expect("one verdict for each request"));
                match verdict {
                    Ok(placement) => {
                        assert!(fleet.status(placement.endpoint.index()).up, "seed {seed}");
                        live.push((id, placement, placement.prefix.total > 0));
                    }
                    Err(_) => assert!((0..3).all(|worker| !fleet.status(worker).up), "seed {seed}"),
                }
            }
            assert_eq!(fleet.scheduler.queue_size().requests, held.len(), "seed {seed}");
            for worker in 0..3 {
                let mut expected = Load::default();
                for &(_, Placement { prefix, .. }, prefilling) in
                    live.iter().filter(|(_, at, _)| at.endpoint.index() == worker)
                {
                    expected.requests += 1;
                    expected.context += prefix.total;
                    expected.prefilling += u64::from(prefilling);
                    expected.queued_prefill += u64::from(prefilling) * prefix.uncached();
                }
                assert_eq!(fleet.status(worker).load, expected, "seed {seed}");
            }
        }
    }
}

#[test]
fn on_an_idle_fleet_every_turn_returns_to_its_worker() {
    for (seed, mut rng) in seeds() {
        let mut fleet = Fleet::new(Policy::Cost, rng.usize(2..6), ROOMY);
        let mut conversations = vec![(vec!["s".repeat(rng.usize(..4000))], None); 10];
        for _ in 0..60 {
            let number = rng.usize(..10);
            let (messages, home) = &mut conversations[number];
            messages.push(format!("{number}{}", "x".repeat(rng.usize(..500))));
            let chosen = fleet.run(&chat(messages)).endpoint;
            assert_eq!(chosen, *home.get_or_insert(chosen), "seed {seed}");
        }
    }
}
