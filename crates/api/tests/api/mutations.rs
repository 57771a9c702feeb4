use crate::claims;

/// Each file of `tests/corpus`, as it is and with a few bytes changed, cut or copied.
#[test]
fn the_parsers_claims_hold_near_the_corpus() {
    let mut tried = 0;
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/corpus")).unwrap() {
        let (original, mut rng) = (std::fs::read(entry.unwrap().path()).unwrap(), fastrand::Rng::with_seed(0));
        for round in 0..1000 {
            let mut bytes = original.clone();
            for _ in 0..round % 4 {
                let (at, from) = (rng.usize(..bytes.len()), rng.usize(..original.len()));
                let replacement = match rng.u8(..4) {
                    0 => vec![rng.u8(..)],
                    1 => vec![*rng.choice(b"\"\\{}[],:\r\n0-").unwrap(); rng.usize(1..3)],
                    2 => original[from..].iter().take(rng.usize(..24)).copied().collect(),
                    _ => Vec::new(),
                };
                bytes.splice(at..at + rng.usize(..2), replacement);
            }
            claims::ALL.iter().for_each(|claim| claim(&bytes));
            tried += 1;
        }
    }
    assert!(tried >= 6000);
}
