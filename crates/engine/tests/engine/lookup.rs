//! Guessing changes the number of steps and nothing else.

use fastrand::Rng;
use kvloom_engine::{Lookup, Request, Sampling};

use crate::fake::{Outcome, Rig, greedy};

fn guessing(mut rig: Rig, least_match: usize) -> Rig {
    rig.info.lookup = Some(Lookup { least_match, full_match: 4, ..Lookup::default() });
    rig
}

fn random_request(rng: &mut Rng) -> Request {
    let sampling = Sampling {
        temperature: [0.0, 0.7][rng.usize(..2)],
        frequency_penalty: [0.0, 0.1][rng.usize(..2)],
        logit_bias: vec![(0, 3.0), (1, 2.5)],
        seed: Some(rng.u64(..3)),
        ..Sampling::default()
    };
    let prompt: Vec<_> = (0..rng.usize(1..12)).map(|_| rng.u32(..2)).collect();
    Request { sampling, stop_tokens: vec![5], min_tokens: rng.usize(..20), ..greedy(prompt, rng.usize(20..36)) }
}

#[test]
fn guesses_change_no_token_logprob_or_cached_block() {
    let (mut guessed, mut right, mut preemptions) = (0, 0, 0);
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let requests: Vec<_> = (0..rng.usize(1..6)).map(|_| random_request(&mut rng)).collect();
        let mut rig = guessing(Rig::new(4, rng.usize(13..40), rng.usize(2..30), 8), rng.usize(1..4));
        let generations: Vec<_> = requests.iter().map(|request| rig.add(request.clone())).collect();
        rig.drain();
        for (request, generation) in requests.into_iter().zip(generations) {
            let alone = |request: &Request| Rig::new(4, 13, 64, 1).serve(request.clone());
            let expected = alone(&request);
            assert_eq!(Outcome::of(generation).visible, expected.visible, "seed {seed}");
            let next_turn = greedy(request.prompt.into_iter().chain(expected.tokens()), 2);
            assert_eq!(rig.serve(next_turn.clone()).visible, alone(&next_turn).visible, "seed {seed}");
        }
        let stats = rig.scheduler.stats();
        (guessed, right) = (guessed + stats.guessed_tokens, right + stats.right_guesses);
        preemptions += stats.preemptions;
    }
    assert!(right > 200 && guessed > right + 200 && preemptions > 5, "{guessed} {right} {preemptions}");
}

#[test]
fn a_reply_that_repeats_itself_takes_few_steps_and_is_cached() {
    let mut rig = guessing(Rig::new(4, 40, 64, 1), 3);
    rig.fake.fixed = Some(vec![0.0, 1.0]);
    assert_eq!(rig.serve(greedy([1; 8], 49)).tokens(), [1; 49]);
    assert_eq!(rig.scheduler.stats().steps, 5);
    assert_eq!(rig.serve(greedy([1; 57], 1)).cached_tokens, 56);
}
