#![allow(clippy::single_range_in_vec_init, reason = "a list of one span")]

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use fastrand::Rng;
use kvloom_engine::{Expected, Exported, Exports, Prophet, Repair, Request, Sequence, Spans, SubmitError};

use crate::fake::{Layers, Outcome, Rig, greedy};

fn prophet(ratio: f64) -> Prophet {
    Prophet { ratio, min_tokens: 0, gap_threshold: 0, max_runs: 0 }
}

/// Each word is a piece of the prompt, a token for each letter; those in capitals are spans. A reply begins after `>`.
fn request(pieces: &str, repair: Repair) -> Request {
    let (mut prompt, mut ranges) = (Vec::new(), Vec::new());
    for piece in pieces.split(' ') {
        ranges.extend(piece.starts_with(char::is_uppercase).then_some(prompt.len()..prompt.len() + piece.len()));
        prompt.extend(piece.bytes().map(u32::from));
    }
    let replies = (1..=prompt.len()).filter(|&end| prompt[end - 1] == u32::from(b'>')).collect();
    Request {
        spans: (!ranges.is_empty()).then_some(Spans { ranges, replies, repair, imported: false }),
        ..greedy(prompt, 4)
    }
}

/// The runs that `prophet` chooses in one span, by the attention in one layer.
fn runs(prophet: Prophet, attention: &[f32]) -> Vec<Range<usize>> {
    let chosen = Repair::Prophet(prophet).choose(&[0..attention.len()], &[attention.to_vec()]);
    chosen.into_iter().map(|(run, _)| run).collect()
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
    let choose = |gap_threshold, max_runs| runs(Prophet { gap_threshold, max_runs, ..prophet(0.2) }, &attention);
    assert_eq!(choose(0, 0), [2..4, 7..8, 9..10, 20..21]);
    assert_eq!(choose(1, 0), [2..4, 7..10, 20..21]);
    assert_eq!(choose(1, 2), [2..10, 20..21]);
    assert_eq!(choose(usize::MAX, 0), [2..21]);
    // Of two equal holes, the one that gives the shorter run is filled.
    let attention = [1.0, 1.0, 0.0, 1.0, 0.0, 1.0, 0.0, 0.0];
    assert_eq!(runs(Prophet { max_runs: 2, ..prophet(0.5) }, &attention), [0..2, 3..6]);
}

#[test]
fn spans_that_cannot_be_served_are_refused() {
    let info = Rig::new(4, 5, 64, 8).info;
    let error = |ranges: &[Range<usize>]| {
        let spans = Some(Spans { ranges: ranges.to_vec(), replies: Vec::new(), repair: Repair::None, imported: false });
        Sequence::new(Request { spans, ..greedy(0..12, 1) }, &info, Instant::now()).err()
    };
    for ranges in [&[][..], &[3..3], &[0..4, 3..6], &[9..13]] {
        assert_eq!(error(ranges), Some(SubmitError::BadSpans));
    }
    assert_eq!(error(&[0..7]), None);
    assert_eq!(error(&[0..8]), Some(SubmitError::SpanTooLarge { span_tokens: 8, prompt_tokens: 12, pool_tokens: 20 }));
}

#[test]
fn another_engine_carries_on_from_a_repaired_prompt_whose_question_is_shorter_than_a_block() {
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

/// `earlier` with its reply, and then `pieces`.
fn next_turn(earlier: &Request, reply: &[u32], pieces: &str) -> Request {
    let (mut next, start) = (earlier.clone(), earlier.prompt.len() + reply.len());
    let (spans, added) = (next.spans.as_mut().unwrap(), request(&format!("{pieces} X"), Repair::None));
    let Spans { ranges, replies, .. } = added.spans.unwrap();
    spans.ranges.extend(ranges[..ranges.len() - 1].iter().map(|range| start + range.start..start + range.end));
    spans.replies.extend(replies.iter().map(|reply| start + reply));
    next.prompt.extend(reply.iter().chain(&added.prompt[..added.prompt.len() - 1]));
    next
}

#[test]
fn each_later_turn_finds_all_but_a_block_of_the_last_and_gets_the_reply_of_a_cold_engine() {
    for layers in [Layers::DENSE, Layers { window: 7, ..Layers::DENSE }] {
        let mut rig = Rig::of(layers, 4, 200, 16, 8);
        let mut turn = request("sys AAAAAAAAA BBBBBBB what>", Repair::Auto { ratio: 0.3 });
        let mut reply = rig.serve(turn.clone()).tokens();
        for pieces in ["and?>", "see CCCCCCCCCC DDDDD then>", "more>", "EEEEEE why?>"] {
            let computed = turn.prompt.len() + reply.len() - 1;
            turn = next_turn(&turn, &reply, pieces);
            let outcome = rig.serve(turn.clone());
            assert_eq!(outcome.cached_tokens, computed / 4 * 4, "{pieces}");
            assert_eq!(outcome.visible, Rig::of(layers, 16, 30, 200, 1).serve(turn.clone()).visible, "{pieces}");
            reply = outcome.tokens();
        }
    }
}

#[test]
fn repaired_blocks_are_matched_only_with_the_same_spans_question_and_policy() {
    let (pieces, repair) = ("syst AAAAAAAA BBBBBBBB question> more", Repair::SpanAware { gap_length: 8 });
    let cached = |other: Request| {
        let mut rig = Rig::new(4, 100, 64, 8);
        rig.serve(request(pieces, repair));
        rig.serve(other).cached_tokens
    };
    assert_eq!(cached(request("syst AAAAAAAA BBBBBBBB question> else", repair)), 28);
    assert_eq!(cached(request("syst AAAAAAAA BBBBBBBB questioN> more", repair)), 4);
    assert_eq!(cached(request("syst AAAAAAAABBBBBBBB question> more", Repair::Auto { ratio: 1.0 })), 4);
    assert_eq!(cached(request(pieces, Repair::SpanAware { gap_length: 9 })), 4);
    assert_eq!(cached(Request { spans: None, ..request(pieces, repair) }), 4);
}

#[test]
fn a_span_that_was_computed_in_idle_time_is_found() {
    let (mut rig, document) = (Rig::new(4, 100, 64, 8), "A".repeat(70));
    let tokens = greedy(document.bytes().map(u32::from), 1);
    rig.scheduler.expect(Expected::span(tokens, &rig.info, Instant::now()).unwrap().0);
    rig.drain();
    assert_eq!(rig.serve(request(&format!("sys {document} ask"), Repair::None)).cached_tokens, 70);
}

fn random_request(rng: &mut Rng) -> Request {
    let words = ["sys", "system", "q", "ask", "A", "BBBB", "BBBBBBB", "CCCCCCCCC", "bbbb", "DD", "ask>", ">"];
    let pieces: Vec<_> = (0..rng.usize(1..7)).map(|_| rng.choice(words).unwrap()).collect();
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
            rng.usize(if layers.window > 0 { 125..145 } else { 90..110 }) / size,
            rng.usize(1..40),
            rng.usize(1..9),
        );
        let mut running = Vec::new();
        while running.len() < 20 {
            match rng.u8(..20) {
                0..6 => {
                    let again =
                        rng.choice(&running).filter(|_| rng.bool()).map(|(_, earlier): &(_, Request)| earlier.clone());
                    let request = match again {
                        Some(earlier) if earlier.spans.is_some() && earlier.prompt.len() < 30 && rng.bool() => {
                            next_turn(&earlier, &[1, 2, 3], rng.choice(["more>", "DD ask>", "BBBBBBB"]).unwrap())
                        }
                        again => again.unwrap_or_else(|| random_request(&mut rng)),
                    };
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
            assert_eq!(found.visible, expected.visible, "seed {seed}");
            assert!(found.recomputed_tokens <= expected.recomputed_tokens, "seed {seed}");
            assert!(found.cached_tokens + found.recomputed_tokens <= request.prompt.len(), "seed {seed}");
            (hits, repaired) = (hits + found.cached_tokens, repaired + found.recomputed_tokens);
        }
        preemptions += rig.scheduler.stats().preemptions;
    }
    assert!(preemptions > 200 && hits > 5000 && repaired > 5000, "too easy: {preemptions}, {hits}, {repaired}");
}

#[test]
fn auto_repairs_later_starts_and_then_each_token_as_deep_as_it_is_attended_to() {
    let layer = |range: Range<usize>| Vec::from_iter((0..200).map(|at| f32::from(range.contains(&at)) / 100.0));
    let attention = [layer(0..40), layer(50..90), layer(50..78), layer(50..78)];
    let chosen = Repair::Auto { ratio: 0.2 }.choose(&[0..100, 100..200], &attention);
    let depths = [(50..78, 3), (78..90, 1), (100..108, 3)].into_iter();
    assert_eq!(chosen, Vec::from_iter(depths.flat_map(|(run, depth)| run.map(move |at| (at..at + 1, Some(depth))))));
}

#[test]
fn auto_spends_exactly_its_share_of_the_work() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let (layers, ratio) = (rng.usize(2..9), 0.05 + 0.9 * rng.f64());
        let attention =
            Vec::from_iter((0..layers).map(|_| Vec::from_iter((0..90).map(|_| rng.f32().powi(rng.i32(1..99)) / 90.0))));
        let chosen = Repair::Auto { ratio }.choose(&[3..40, 47..90], &attention);
        let work: usize = chosen.iter().map(|(_, depth)| depth.unwrap()).sum();
        assert_eq!(work, (ratio * 80.0) as usize * (layers - 1), "seed {seed}");
    }
}
