//! One engine reading another's cache while both run.

use std::sync::Arc;

use fastrand::Rng;
use kvloom_engine::{Chain, Request};

use crate::fake::{Layers, Outcome, Rig};
use crate::scheduling::random_request;

const MODELS: [Layers; 5] = [
    Layers::DENSE,
    Layers { state_tokens: 6, ..Layers::DENSE },
    Layers { window: 9, ..Layers::DENSE },
    Layers { full: false, window: 9, state_tokens: 0 },
    Layers { full: true, window: 5, state_tokens: 3 },
];

/// Pulls what `source` has of the request's prompt, now and then breaking off. Returns the blocks that moved.
fn pull(source: &mut Rig, puller: &mut Rig, request: &Request, rng: &mut Rng) -> usize {
    let chain = Arc::new(request.chain(&puller.info));
    let asked = Chain::from_recipe(source.info.block_size, chain.recipe());
    let blocks = source.store.exportable(&asked, |_| false);
    let Some(mut import) = puller.store.import(&chain, blocks) else { return 0 };
    let (export, wanted, mut block) = (source.store.export(&asked, blocks), import.missing().len(), Vec::new());
    assert!(source.store.needed(&asked, blocks).all(|(name, _)| export.hashes().contains(&name)));
    while let Some(name) = import.missing().first().filter(|_| rng.u8(..40) > 0) {
        export.read(export.hashes().iter().position(|hash| hash == name).unwrap(), &mut block);
        import.add(&block).unwrap();
        (0..rng.usize(..2)).for_each(|_| source.step());
        (0..rng.usize(..2)).for_each(|_| puller.step());
    }
    assert!(!import.missing().is_empty() || puller.store.matched(&chain) >= blocks);
    wanted - import.missing().len()
}

#[test]
fn a_pull_that_ends_anywhere_changes_no_reply_and_leaks_no_block() {
    for layers in MODELS {
        let mut pulled = 0;
        for seed in 0..60 {
            let mut rng = Rng::with_seed(seed);
            let size = rng.usize(1..6);
            let [mut source, mut puller] = [(); 2].map(|()| Rig::of(layers, size, 90 / size, rng.usize(1..30), 4));
            let (mut earlier, mut replies) = (Vec::new(), Vec::new());
            for _ in 0..12 {
                let request = random_request(&mut rng, &earlier, source.info.max_model_len);
                replies.push((source.add(request.clone()), earlier.len()));
                (0..rng.usize(..30)).for_each(|_| source.step());
                pulled += pull(&mut source, &mut puller, &request, &mut rng);
                replies.push((puller.add(request.clone()), earlier.len()));
                (0..rng.usize(..30)).for_each(|_| puller.step());
                earlier.push((request.clone(), Rig::of(layers, 100, 1, 100, 1).serve(request)));
            }
            source.drain();
            puller.drain();
            for (generation, index) in replies {
                assert_eq!(Outcome::of(generation).visible, earlier[index].1.visible, "seed {seed}");
            }
        }
        assert!(pulled > 300, "too easy: {pulled}");
    }
}
