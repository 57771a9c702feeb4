#![allow(clippy::single_range_in_vec_init, reason = "a list of one span")]

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use fastrand::Rng;
use kvloom_engine::{Exported, Exports, Prophet, Repair, Request, Sequence, Spans, SubmitError};

use crate::fake::{Layers, Outcome, Rig, greedy};

fn prophet(ratio: f64) -> Prophet {
    Prophet { ratio, min_tokens: 0, gap_threshold: 0, max_runs: 0 }
}

/// Each word is a piece of the prompt, a token for each letter; those in capitals are spans.
fn request(pieces: &str, repair: Repair) -> Request {
    let (mut prompt, mut ranges) = (Vec::new(), Vec::new());
    for piece in pieces.split(' ') {
        ranges.extend(piece.starts_with(char::is_uppercase).then_some(prompt.len()..prompt.len() + piece.len()));
        prompt.extend(piece.bytes().map(u32::from));
    }
    Request { spans: (!ranges.is_empty()).then_some(Spans { ranges, repair, imported: false }), ..greedy(prompt, 4) }
}

fn alone(request: &Request) -> Outcome {
    Rig::new(16, 30, 200, 1).serve(request.clone())
}

#[test]
fn each_span_is_found_alone_in_any_order_and_only_under_its_salt() {
    let mut rig = Rig::new(4, 100, 64, 8);
    let mut usage = |pieces, salt: Option<&str>| {
        let before = rig.scheduler.stats().prefill_tokens_computed;
        let outcome = rig.serve(Request { salt: salt.map(Into::into), ..request(pieces, Repair::None) });
        (outcome.cached_tokens, rig.scheduler.stats().prefill_tokens_computed - before)
    };
    assert_eq!(usage("hello AAAAA BB ask", None), (0, 15));
    assert_eq!(usage("hello CCC BB and AAAAA BB ask", None), (4 + 2 + 5 + 2, 10));
    assert_eq!(usage("AAAAA ask", Some("other")), (0, 8));
    assert_eq!(usage("helloAAAAABBask", None), (4, 11));
}

#[test]
fn repaired_tokens_are_counted_and_are_not_cached_ones() {
    let mut rig = Rig::new(4, 100, 64, 8);
    rig.serve(request("AAAAAAAAAAAAAAAAAA BB q", Repair::None));
    for (repair, recomputed) in [
        (Repair::SpanAware { gap_length: 3 }, 5),
        (Repair::Prophet(prophet(0.18)), 4),
        (Repair::Prophet(Prophet { min_tokens: 9, ..prophet(0.0) }), 9),
        (Repair::Auto { ratio: 0.18 }, 3),
    ] {
        let outcome = rig.serve(request("a BB AAAAAAAAAAAAAAAAAA ask", repair));
        assert_eq!((outcome.cached_tokens, outcome.recomputed_tokens), (20 - recomputed, recomputed), "{repair:?}");
    }
}

#[test]
fn full_repair_is_exact_and_no_repair_is_plain_reuse() {
    for pieces in ["sys AAAAAA and BBB AAAAAA ask", "AAAAAA BBB", "A"] {
        let reply = |repair| alone(&request(pieces, repair)).visible;
        let exact = alone(&Request { spans: None, ..request(pieces, Repair::None) }).visible;
        for by_ratio in [|ratio| Repair::Prophet(prophet(ratio)), |ratio| Repair::Auto { ratio }] {
            assert_eq!((reply(by_ratio(1.0)), reply(by_ratio(0.0))), (exact.clone(), reply(Repair::None)));
        }
        assert!(pieces == "A" || reply(Repair::None) != exact);
    }
}

#[test]
fn prophet_joins_its_tokens_into_runs() {
    let attention: Vec<_> = (0..25).map(|token| f32::from([2, 3, 7, 9, 20].contains(&token))).collect();
    let choose = |gap_threshold, max_runs| {
        Repair::Prophet(Prophet { gap_threshold, max_runs, ..prophet(0.2) }).choose(&[0..25], &attention)
    };
    assert_eq!(choose(0, 0), [2..4, 7..8, 9..10, 20..21]);
    assert_eq!(choose(1, 0), [2..4, 7..10, 20..21]);
    assert_eq!(choose(1, 2), [2..10, 20..21]);
    assert_eq!(choose(usize::MAX, 0), [2..21]);
    // Of two equal holes, the one that gives the shorter run is filled.
    let attention = [1.0, 1.0, 0.0, 1.0, 0.0, 1.0, 0.0, 0.0];
    assert_eq!(Repair::Prophet(Prophet { max_runs: 2, ..prophet(0.5) }).choose(&[0..8], &attention), [0..2, 3..6]);
}

#[test]
fn spans_that_cannot_be_served_are_refused() {
    let info = Rig::new(4, 5, 64, 8).info;
    let error = |ranges: &[Range<usize>]| {
        let spans = Some(Spans { ranges: ranges.to_vec(), repair: Repair::None, imported: false });
        Sequence::new(Request { spans, ..greedy(0..12, 1) }, &info, Instant::now()).err()
    };
    for ranges in [&[][..], &[3..3], &[0..4, 3..6], &[9..13]] {
        assert_eq!(error(ranges), Some(SubmitError::BadSpans));
    }
    assert_eq!(error(&[0..7]), None);
    assert_eq!(error(&[0..8]), Some(SubmitError::SpanTooLarge { span_tokens: 8, prompt_tokens: 12, pool_tokens: 20 }));
}

#[test]
fn another_engine_carries_on_from_a_repaired_prompt_which_no_other_request_sees() {
    let request = request("hello AAAAAAAAA BBBBB q", Repair::Auto { ratio: 0.3 });
    let (mut prefill, mut decode) = (Rig::new(4, 100, 64, 8), Rig::new(4, 100, 64, 8));
    let mut leg = prefill.add(Request { exports: Exports { reusable: false, prompt: true }, ..request.clone() });
    (0..10).for_each(|_| prefill.step());
    let Ok(Exported::Prompt(export)) = leg.take_exports().unwrap().try_recv() else { panic!("no export") };
    let chain = Arc::new(request.repaired_chain(&decode.info).unwrap());
    let mut import = decode.store.import(&chain, decode.store.handover(&chain)).unwrap();
    let mut block = Vec::new();
    for index in 0..import.missing().len() {
        export.read(index, &mut block);
        import.add(&block).unwrap();
    }
    drop(import);

    let spans = request.spans.clone().map(|spans| Spans { imported: true, ..spans });
    assert_eq!(decode.serve(Request { spans, ..request.clone() }).visible, alone(&request).visible);
    assert_eq!(decode.scheduler.stats().prefill_tokens_computed, 1);
    assert_eq!(decode.serve(request).cached_tokens, 4);
}

fn random_request(rng: &mut Rng) -> Request {
    let words = ["sys", "system", "q", "ask", "A", "BBBB", "BBBBBBB", "CCCCCCCCC", "bbbb", "DD"];
    let pieces: Vec<_> = (0..rng.usize(1..6)).map(|_| rng.choice(words).unwrap()).collect();
    let repair = match rng.u8(..4) {
        0 => Repair::None,
        1 => Repair::SpanAware { gap_length: rng.usize(..4) },
        2 => Repair::Prophet(Prophet { gap_threshold: rng.usize(..3), max_runs: rng.usize(..3), ..prophet(rng.f64()) }),
        _ => Repair::Auto { ratio: rng.f64() },
    };
    let request = Request { max_tokens: Some(rng.usize(1..30)), ..request(&pieces.join(" "), repair) };
    if rng.u8(..4) == 0 { Request { spans: None, ..request } } else { request }
}

#[test]
fn no_traffic_budget_pool_cancellation_or_failure_changes_a_reply_or_leaks_a_block() {
    check_random_traffic(Layers::DENSE);
}

#[test]
fn spans_are_as_sound_on_sliding_layers() {
    check_random_traffic(Layers { window: 7, ..Layers::DENSE });
    check_random_traffic(Layers { full: false, window: 12, state_tokens: 0 });
}

#[test]
fn spans_on_a_recurrent_model_are_refused() {
    let info = Rig::of(Layers { state_tokens: 9, ..Layers::DENSE }, 4, 20, 64, 8).info;
    let refused = Sequence::new(request("a BBB ask", Repair::None), &info, Instant::now());
    assert_eq!(refused.err(), Some(SubmitError::RecurrentSpans));
}

fn check_random_traffic(layers: Layers) {
    let (mut preemptions, mut hits, mut repaired) = (0, 0, 0);
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let size = rng.usize(1..6);
        let mut rig = Rig::of(
            layers,
            size,
            rng.usize(if layers.window > 0 { 110..130 } else { 80..100 }) / size,
            rng.usize(1..40),
            rng.usize(1..9),
        );
        let mut running = Vec::new();
        while running.len() < 20 {
            match rng.u8(..20) {
                0..6 => {
                    let request = random_request(&mut rng);
                    running.push((Some(rig.add(request.clone())), request));
                }
                6 => drop(rng.choice(running.iter_mut()).map(|(generation, _)| generation.take())),
                7 => rig.fake.fail_next = rng.u8(..4) == 0,
                _ => rig.step(),
            }
        }
        rig.drain();
        for (generation, request) in running {
            let Some(found) = generation.map(Outcome::of).filter(|found| !found.failed) else { continue };
            let expected = Rig::of(layers, 16, 30, 200, 1).serve(request.clone());
            assert_eq!(
                (found.visible, found.recomputed_tokens),
                (expected.visible, expected.recomputed_tokens),
                "seed {seed}"
            );
            assert!(found.cached_tokens + found.recomputed_tokens <= request.prompt.len(), "seed {seed}");
            (hits, repaired) = (hits + found.cached_tokens, repaired + found.recomputed_tokens);
        }
        preemptions += rig.scheduler.stats().preemptions;
    }
    assert!(preemptions > 300 && hits > 5000 && repaired > 5000, "too easy: {preemptions}, {hits}, {repaired}");
}

#[test]
fn auto_repairs_later_starts_within_half_its_budget_and_then_follows_attention() {
    let attention: Vec<_> = (0..200).map(|position| if (50..90).contains(&position) { 1.0 } else { 0.0 }).collect();
    assert_eq!(Repair::Auto { ratio: 0.2 }.choose(&[0..100, 100..200], &attention), [50..82, 100..108]);
    assert_eq!(Repair::Auto { ratio: 0.05 }.choose(&[0..100, 100..200], &attention), [50..58, 100..102]);
}
