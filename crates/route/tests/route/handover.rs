use kvloom_route::{
    CacheSize, EndpointId, Label, Pod, Policy, Prompt, PromptBuilder, PromptKind, ReplicaId, Role, Tokens,
};

use crate::{Fleet, ROOMY, chat, completion};

fn pulling(workers: usize, capacity: Tokens) -> Fleet {
    let mut fleet = Fleet::new(Policy::Cost, 0, capacity);
    for worker in 0..workers {
        let id = fleet.scheduler.add(Pod::new(format!("worker {worker}"), String::new(), Role::Decode.labels()));
        fleet.scheduler.set_up(0.0, id, true);
        fleet.scheduler.set_cache_size(id, CacheSize::new(capacity, 1));
        fleet.scheduler.set_kv_format(id, Some("format"));
        fleet.ids.push(id);
    }
    fleet
}

/// As it comes back from a worker.
fn label(prompt: &Prompt) -> Label {
    Label::parse(&Label::of(prompt).unwrap().to_string())
}

fn turns(user: usize, count: usize) -> Prompt {
    chat(&Vec::from_iter((0..count).map(|turn| format!("user {user} says {turn} ").repeat(100))))
}

/// Hands chains of `tokens` from the first worker to the others, until they take no more.
fn shares(fleet: &Fleet, tokens: Tokens) -> Vec<Tokens> {
    let mut handover = fleet.scheduler.begin_handover(fleet.ids[0]).unwrap();
    let heirs = Vec::from_iter(std::iter::from_fn(|| fleet.scheduler.choose_heir(&mut handover, tokens, None)));
    fleet.ids.iter().map(|id| tokens * heirs.iter().filter(|&heir| heir == id).count() as Tokens).collect()
}

#[test]
fn each_conversation_follows_its_prefix_to_the_last_heir_after_the_source_has_gone() {
    for seed in 0..20 {
        let (mut fleet, mut rng) = (pulling(6, ROOMY), fastrand::Rng::with_seed(seed));
        let mut homes = Vec::from_iter((0..30).map(|user| fleet.run(&turns(user, 1 + user % 4)).endpoint));
        for source in fleet.ids[..3].iter().copied() {
            let mut handover = fleet.scheduler.begin_handover(source).unwrap();
            fleet.scheduler.remove(0.0, source);
            for (user, home) in homes.iter_mut().enumerate().filter(|(_, home)| **home == source) {
                *home = fleet.scheduler.choose_heir(&mut handover, rng.u64(1..5000), None).unwrap();
                fleet.scheduler.handed_over(0.0, &[(label(&turns(user, 1 + user % 4)), *home)]);
            }
        }
        for (user, home) in homes.into_iter().enumerate() {
            let placement = fleet.run(&turns(user, 3 + user % 4));
            assert_eq!((placement.endpoint, placement.prefix.matched), (home, turns(user, 1 + user % 4).tokens()));
        }
    }
}

#[test]
fn a_document_is_found_at_its_heir_in_any_position() {
    let rag = |question: &str, documents: [&str; 2]| {
        let mut builder = PromptBuilder::new(PromptKind::Conversation, "model", "");
        builder.text(question);
        documents.iter().for_each(|document| builder.span(document.repeat(2000).as_bytes()));
        builder.finish()
    };
    let mut fleet = pulling(3, ROOMY);
    fleet.scheduler.handed_over(0.0, &[(label(&rag("why", ["ab", "cd"])), fleet.ids[2])]);
    let placement = fleet.run(&rag("how", ["ef", "ab"]));
    assert_eq!((placement.endpoint, placement.prefix.spans), (fleet.ids[2], 1000));
}

#[test]
fn a_move_is_forgotten_when_its_heir_restarts_or_after_an_hour() {
    let mut fleet = pulling(3, ROOMY);
    fleet.scheduler.handed_over(0.0, &[(label(&turns(0, 1)), fleet.ids[1]), (label(&turns(1, 1)), fleet.ids[2])]);
    fleet.scheduler.clear_cache(fleet.ids[1]);
    assert_eq!(fleet.run(&turns(0, 3)).prefix.matched, 0);
    fleet.now = 3601.0;
    assert_eq!(fleet.run(&turns(1, 3)).prefix.matched, 0);
}

#[test]
fn heirs_fill_their_free_room_or_else_give_up_a_fair_share() {
    let mut fleet = pulling(4, 8000);
    fleet.scheduler.set_kv_format(fleet.ids[3], Some("another"));
    assert_eq!(shares(&fleet, 1000), [0, 8000, 8000, 0]);

    let mut fleet = pulling(4, 8000);
    (0..40).for_each(|nth| _ = fleet.run(&completion(nth * 2000..(nth + 1) * 2000)));
    assert_eq!(shares(&fleet, 1000), [0, 2000, 2000, 2000]);
}

#[test]
fn an_heir_that_keeps_failing_is_passed_over() {
    let fleet = pulling(3, ROOMY);
    let mut handover = fleet.scheduler.begin_handover(fleet.ids[0]).unwrap();
    let pull = |_| {
        let heir = fleet.scheduler.choose_heir(&mut handover, 100, None).unwrap();
        if heir == fleet.ids[1] {
            handover.failed(heir, 100)
        } else {
            handover.pulled(heir)
        }
        heir
    };
    let heirs: Vec<EndpointId> = (0..20).map(pull).collect();
    assert_eq!(heirs.iter().filter(|&&heir| heir == fleet.ids[1]).count(), 3);
}

#[test]
fn a_new_worker_is_warmed_by_those_that_hold_something() {
    let mut fleet = pulling(3, 8000);
    assert_eq!(fleet.scheduler.donors(fleet.ids[2]), []);
    let holder = fleet.run(&turns(0, 1)).endpoint;
    let new = *fleet.ids.iter().find(|&&id| id != holder).unwrap();
    assert_eq!(fleet.scheduler.donors(new), [(holder, 2000)]);
}

#[test]
fn running_and_new_replicas_learn_of_a_move() {
    let [mut first, mut running, mut new] = [(); 3].map(|()| pulling(3, ROOMY));
    let heir = first.ids[2];
    first.scheduler.share();
    first.scheduler.handed_over(0.0, &[(label(&turns(0, 1)), heir)]);
    running.scheduler.apply_updates(0.0, ReplicaId(1), &first.scheduler.take_updates());
    new.scheduler.apply_updates(0.0, ReplicaId(1), &first.scheduler.recap_homes(0.0));
    for replica in [&mut running, &mut new] {
        let placement = replica.run(&turns(0, 3));
        assert_eq!((placement.endpoint, placement.prefix.matched), (heir, turns(0, 1).tokens()));
    }
}
