use kvloom_engine::{Event, Finish, Logprobs, Request, Sampling};

use crate::fake::{Outcome, Rig, greedy};

const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];

fn generate(probabilities: &[f32], request: Request) -> Outcome {
    let mut rig = Rig::new(16, 16, 64, 1);
    rig.fake.fixed = Some(probabilities.iter().map(|probability| probability.ln() + 5.0).collect());
    rig.serve(request)
}

fn sample(probabilities: &[f32], sampling: Sampling, count: usize) -> Vec<u32> {
    generate(probabilities, Request { sampling, logprobs: None, ..greedy([3], count) }).tokens()
}

#[track_caller]
fn check_distribution(probabilities: &[f32], sampling: Sampling, expected: &[f32]) {
    let draws: Vec<u32> = (0..40)
        .flat_map(|seed| sample(probabilities, Sampling { seed: Some(seed), ..sampling.clone() }, 100))
        .collect();
    for (token, weight) in (0..).zip(expected) {
        let share = draws.iter().filter(|&&drawn| drawn == token).count() as f32 / draws.len() as f32;
        let expected = weight / expected.iter().sum::<f32>();
        assert!(
            (share - expected).abs() < 0.025 && (share == 0.0) == (expected == 0.0),
            "token {token}: {share}, not {expected}"
        );
    }
}

#[test]
fn draws_follow_the_filtered_distribution() {
    let plain = Sampling::default;
    for (sampling, expected) in [
        (plain(), PROBABILITIES),
        (Sampling { temperature: 0.5, ..plain() }, [0.01, 0.16, 0.04, 0.09]),
        (Sampling { temperature: 1e-30, ..plain() }, [0.0, 1.0, 0.0, 0.0]),
        (Sampling { top_k: 2, ..plain() }, [0.0, 0.4, 0.0, 0.3]),
        (Sampling { top_k: usize::MAX, ..plain() }, PROBABILITIES),
        (Sampling { top_p: 0.75, ..plain() }, [0.0, 0.4, 0.2, 0.3]),
        (Sampling { top_p: 1e-9, ..plain() }, [0.0, 1.0, 0.0, 0.0]),
        (Sampling { top_k: 3, top_p: 0.75, ..plain() }, [0.0, 0.4, 0.0, 0.3]),
        (Sampling { min_p: 0.4, ..plain() }, [0.0, 0.4, 0.2, 0.3]),
        (Sampling { min_p: 1.0, ..plain() }, [0.0, 1.0, 0.0, 0.0]),
        (Sampling { logit_bias: vec![(0, 4.0_f32.ln()), (1, -100.0)], ..plain() }, [0.4, 0.0, 0.2, 0.3]),
    ] {
        check_distribution(&PROBABILITIES, sampling, &expected);
    }
}

#[test]
fn draws_reach_every_part_of_the_vocabulary() {
    let mut probabilities = vec![0.0; 600];
    [0, 255, 256, 599]
        .into_iter()
        .zip(PROBABILITIES)
        .for_each(|(token, probability)| probabilities[token] = probability);
    check_distribution(&probabilities, Sampling::default(), &probabilities);
}

#[test]
fn a_seed_repeats_its_draws_and_no_seed_does_not() {
    let draws = |seed| sample(&PROBABILITIES, Sampling { seed, ..Sampling::default() }, 60);
    assert_eq!(draws(Some(7)), draws(Some(7)));
    assert_ne!(draws(Some(7))[1..], draws(Some(8))[..59]);
    assert_ne!(draws(None), draws(None));
}

#[test]
fn penalties_count_what_vllm_counts() {
    let greedy = || Sampling { temperature: 0.0, ..Sampling::default() };
    // The prompt is token 3: only the repetition penalty sees it.
    for (sampling, expected) in [
        (Sampling { presence_penalty: 2.0, ..greedy() }, [1, 3, 2, 0, 1, 1]),
        (Sampling { frequency_penalty: 0.5, ..greedy() }, [1, 3, 1, 2, 3, 1]),
        (Sampling { repetition_penalty: 2.0, ..greedy() }, [1, 2, 0, 1, 1, 1]),
    ] {
        assert_eq!(sample(&PROBABILITIES, sampling, 6), expected);
    }
}

#[test]
fn a_stop_token_waits_for_min_tokens_and_logprobs_stay_raw() {
    let outcome = generate(&PROBABILITIES, Request { stop_tokens: vec![1], min_tokens: 2, ..greedy([0], 9) });
    assert_eq!(outcome.tokens(), [3, 3, 1]);
    assert!(matches!(outcome.visible[3], Event::Token { finish: Some(Finish::Stop), .. }));
    let Event::Token { logprobs: Some(Logprobs { logprob, rank, top }), .. } = &outcome.visible[1] else { panic!() };
    let percent = |logprob: f32| (logprob.exp() * 100.0).round() as u32;
    assert_eq!((percent(*logprob), *rank), (30, 2));
    assert_eq!(
        top.iter().map(|&(token, logprob)| (token, percent(logprob))).collect::<Vec<_>>(),
        [(1, 40), (3, 30), (2, 20)]
    );
}
