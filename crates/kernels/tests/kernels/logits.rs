use fastrand::Rng;
use kvloom_kernels::{Isa, reference};

use crate::{assert_close, random};

#[test]
fn vocabulary_passes_match_the_reference() {
    for (isa, len) in Isa::available().into_iter().flat_map(|isa| [1, 15, 16, 100, 5003].map(|len| (isa, len))) {
        let mut logits = random(&mut Rng::with_seed(len as u64), len, 30.0);
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        assert_eq!(Some(isa.argmax(&logits)), logits.iter().position(|&logit| logit == largest));
        assert_close(isa, &[isa.log_sum_exp(&logits)], &[reference::log_sum_exp(&logits)], 1e-6);

        let expected: Vec<f32> = logits.iter().map(|logit| ((logit - largest) / 0.7).exp()).collect();
        isa.relative_probabilities(&mut logits, 0.7);
        assert_close(isa, &logits, &expected, 1e-6);
    }
}

#[test]
fn the_likeliest_token_weighs_exactly_one_and_a_banned_one_nothing() {
    for isa in Isa::available() {
        let mut logits = [3.5, f32::NEG_INFINITY, 3.5];
        isa.relative_probabilities(&mut logits, 1.3);
        assert_eq!(logits, [1.0, 0.0, 1.0], "{isa}");
    }
}

#[test]
fn a_path_is_chosen_by_name() {
    assert_eq!("auto".parse::<Isa>().unwrap(), Isa::best());
    assert_eq!("portable".parse::<Isa>().unwrap().name(), "portable");
    assert!("mmx".parse::<Isa>().unwrap_err().to_string().contains("no `mmx` kernels; choose from auto, "));
}
