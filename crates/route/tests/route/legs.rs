//! One request's encode, prefill and decode legs.

use std::sync::Arc;

use kvloom_route::{Decision, Ending, EndpointId, PolicyConfig, RequestId, Role, RoutingRequest};

use crate::{Fleet, completion, pod, streamed};

/// Worker 0 decodes, 1 and 2 prefill, and 3 and 4 encode.
fn fleet(max_in_flight: Option<u64>) -> Fleet {
    let mut fleet = Fleet::with(PolicyConfig { max_in_flight, ..PolicyConfig::default() }, 1);
    for role in [Role::Prefill, Role::Prefill, Role::Encode, Role::Encode] {
        fleet.ids.push(fleet.scheduler.add(pod(role)));
        fleet.set_up(fleet.ids.len() - 1, true);
    }
    fleet
}

fn with_images(images: u32) -> RoutingRequest {
    RoutingRequest {
        media: (0..images).map(|image| completion([image; 256])).collect(),
        ..streamed(&completion(0..1000))
    }
}

#[track_caller]
fn decided(fleet: &mut Fleet) -> (RequestId, Decision) {
    let (id, outcome) = fleet.scheduler.poll(fleet.now).unwrap();
    (id, outcome.unwrap())
}

fn loads(fleet: &Fleet) -> [u64; 5] {
    std::array::from_fn(|worker| fleet.status(worker).load.requests)
}

#[test]
fn one_decision_has_every_leg_and_the_requests_end_frees_them_all() {
    let mut fleet = fleet(Some(1));
    fleet.submit(with_images(3));
    let (id, decision) = decided(&mut fleet);
    assert_eq!((decision.prefill.unwrap().endpoint.index(), decision.encode.len()), (1, 3));
    assert_eq!(loads(&fleet).map(|load| load.min(1)), [1, 1, 0, 1, 1]);
    fleet.scheduler.finish(0.0, id, Ending::Abandoned);
    assert_eq!(loads(&fleet), [0; 5]);
}

#[test]
fn a_prompt_joins_its_workers_backlog_when_its_images_are_encoded() {
    let mut fleet = fleet(None);
    fleet.submit(with_images(2));
    for leg in decided(&mut fleet).1.encode {
        assert_eq!(fleet.status(1).load.queued_prefill, 0);
        fleet.scheduler.finish(0.0, leg.leg, Ending::Served(None));
    }
    assert_eq!([0, 1].map(|worker| fleet.status(worker).load.queued_prefill), [0, 1000]);
}

#[test]
fn a_failed_prefill_leg_moves_to_another_worker_and_then_to_the_decode_worker() {
    let mut fleet = fleet(None);
    let id = fleet.submit(with_images(0));
    for expected in [1, 2] {
        let failed = decided(&mut fleet).1.prefill.unwrap().endpoint;
        assert_eq!(failed.index(), expected);
        assert!(fleet.scheduler.retry(0.0, id, Role::Prefill, &[failed]));
    }
    assert_eq!(decided(&mut fleet).1.prefill, None);
    assert_eq!((loads(&fleet), fleet.status(0).load.queued_prefill), ([1, 0, 0, 0, 0], 1000));
}

#[test]
fn whatever_happens_each_request_has_one_outcome_at_a_time_and_leaves_no_load() {
    for seed in 0..100 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut fleet, mut waiting, mut running) = (fleet(Some(rng.u64(1..4))), Vec::new(), Vec::<Decision>::new());
        for _ in 0..200 {
            let some: EndpointId = fleet.ids[rng.usize(..5)];
            match (rng.u8(..8), rng.choice(0..running.len())) {
                (0, _) => fleet.set_up(some.index(), rng.u8(..3) > 0),
                (1, Some(one)) => _ = fleet.scheduler.finish(0.0, running.swap_remove(one).decode.leg, Ending::Failed),
                (2, Some(one)) => {
                    let id = running.swap_remove(one).decode.leg;
                    fleet.scheduler.retry(0.0, id, [Role::Prefill, Role::Encode][rng.usize(..2)], &[some]);
                    waiting.push(id);
                }
                (3, Some(one)) => {
                    let Decision { prefill, encode, .. } = &running[one];
                    prefill
                        .iter()
                        .chain(encode)
                        .for_each(|leg| _ = fleet.scheduler.finish(0.0, leg.leg, Ending::Served(None)));
                }
                (4, _) if !waiting.is_empty() => _ = fleet.scheduler.finish(0.0, waiting.remove(0), Ending::Abandoned),
                _ => {
                    let request =
                        RoutingRequest { prompt: completion([rng.u32(..); 500]), ..with_images(rng.u32(..3)) };
                    waiting.push(fleet.scheduler.submit(0.0, Arc::new(request), &[]));
                }
            }
            while let Some((id, outcome)) = fleet.scheduler.poll(0.0) {
                waiting.remove(waiting.iter().position(|&one| one == id).unwrap());
                running.extend(outcome);
            }
            assert_eq!(fleet.scheduler.queue_size().requests, waiting.len(), "seed {seed}");
        }
        for id in running.iter().map(|decision| decision.decode.leg).chain(waiting) {
            fleet.scheduler.finish(0.0, id, Ending::Abandoned);
        }
        assert_eq!((loads(&fleet), fleet.scheduler.queue_size().requests), ([0; 5], 0), "seed {seed}");
    }
}
