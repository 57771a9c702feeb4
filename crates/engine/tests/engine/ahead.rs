//! Working ahead on expected prompts.

use std::time::Duration;

use kvloom_engine::{Expected, Exported, Exports, Request, Stats};

use crate::fake::{Layers, Outcome, Rig, greedy};

const KINDS: [Layers; 4] = [
    Layers::DENSE,
    Layers { window: 24, ..Layers::DENSE },
    Layers { state_tokens: 40, ..Layers::DENSE },
    Layers { full: false, window: 24, state_tokens: 8 },
];

fn rig(layers: Layers) -> Rig {
    Rig::of(layers, 16, 64, 512, 4)
}

fn expect(rig: &mut Rig, request: Request) {
    rig.scheduler.expect(Expected::new(request, &rig.info, rig.now).unwrap().0);
}

#[test]
fn an_expected_prompt_is_cached_to_its_last_block_and_under_its_own_salt() {
    for layers in KINDS {
        let mut rig = rig(layers);
        let salted = |request| Request { salt: Some("a".into()), ..request };
        expect(&mut rig, salted(greedy(0..150, 1)));
        rig.drain();
        expect(&mut rig, salted(greedy(0..150, 1)));
        rig.drain();
        assert_eq!(rig.scheduler.stats().tokens_computed_ahead, 144, "{layers:?}");
        let (warm, cold) = (rig.serve(salted(greedy(0..170, 5))), rig.serve(greedy(0..170, 5)));
        assert_eq!((warm.cached_tokens, cold.cached_tokens), (144, 0), "{layers:?}");
        assert_eq!(warm.visible, cold.visible);
    }
}

#[test]
fn it_runs_in_short_steps_only_while_nothing_else_does_and_counts_as_no_load() {
    for layers in KINDS {
        let mut rig = rig(layers);
        expect(&mut rig, greedy(0..160, 1));
        rig.step();
        rig.step();
        assert_eq!(rig.fake.last_batch.first(), Some(&(16..32)));
        let stats = rig.scheduler.stats();
        assert_eq!(
            stats,
            Stats { expected: 1, tokens_computed_ahead: 32, cached_blocks: stats.cached_blocks, ..Stats::default() }
        );

        let generation = rig.add(greedy(300..340, 3));
        (0..3).for_each(|_| rig.step());
        assert_eq!((Outcome::of(generation).tokens().len(), rig.scheduler.stats().tokens_computed_ahead), (3, 32));
        rig.drain();
        assert_eq!(rig.scheduler.stats().tokens_computed_ahead, 160, "{layers:?} lost work when it gave way");
    }
}

#[test]
fn it_changes_no_token_and_takes_no_room_from_anyone() {
    for seed in 0..40 {
        let (mut rng, layers) = (fastrand::Rng::with_seed(seed), KINDS[seed as usize % KINDS.len()]);
        let new = || Rig::of(layers, 16, 12, [8, 64][seed as usize / 4 % 2], 4);
        let mut busy = new();
        let prompt = |rng: &mut fastrand::Rng| (0..rng.u32(..100)).chain(200..rng.u32(220..280)).collect::<Vec<_>>();
        for _ in 0..8 {
            (0..rng.usize(..3)).for_each(|_| expect(&mut busy, greedy(prompt(&mut rng), 1)));
            busy.fake.fail_next = rng.u8(..8) == 0;
            (0..rng.usize(..12)).for_each(|_| busy.step());
            busy.fake.fail_next = false;
            let request = greedy(prompt(&mut rng), 6);
            let generation = busy.add(request.clone());
            while busy.scheduler.stats().running + busy.scheduler.stats().waiting > 0 {
                assert!(busy.scheduler.step(&mut busy.fake, busy.now), "seed {seed} waits for room");
                busy.scheduler.send_events();
            }
            assert_eq!(Outcome::of(generation).visible, new().serve(request).visible, "seed {seed}");
        }
        busy.drain();
    }
}

#[test]
fn it_gives_way_to_an_import_and_is_dropped_when_stale() {
    let mut rig = Rig::new(16, 12, 64, 4);
    expect(&mut rig, greedy(0..160, 1));
    rig.step();
    let other: Vec<_> = (300..460).collect();
    assert!(rig.import(&other).is_none());
    rig.step();
    assert!(rig.import(&other).is_some());

    expect(&mut rig, greedy(100..260, 1));
    rig.now += Duration::from_secs(61);
    rig.drain();
    assert_eq!(rig.scheduler.stats().tokens_computed_ahead, 16);
}

#[test]
fn replies_and_expected_prompts_are_exported_so_that_another_engine_can_resume_after_them() {
    for layers in KINDS {
        let (mut rig, exports) = (rig(layers), Exports { reusable: true, prompt: false });
        let mut generation = rig.add(Request { exports, ..greedy(0..40, 60) });
        let (expected, of_expected) =
            Expected::new(Request { exports, ..greedy(100..200, 1) }, &rig.info, rig.now).unwrap();
        rig.scheduler.expect(expected);
        while !rig.scheduler.is_idle() {
            rig.step();
        }
        let of_reply = generation.take_exports();
        let turn = (0..40).chain(Outcome::of(generation).tokens()).collect();
        for (mut exports, tokens) in [(of_reply.unwrap(), turn), (of_expected.unwrap(), (100..200).collect())] {
            let Some(Exported::Reusable(last)) = std::iter::from_fn(|| exports.try_recv().ok()).last() else {
                panic!()
            };
            let chain = kvloom_engine::Chain::new(16, None, tokens);
            assert_eq!(self::rig(layers).store.reachable(&chain, |name| last.hashes().contains(name)), 6, "{layers:?}");
        }
    }
}
