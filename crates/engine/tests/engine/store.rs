use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use kvloom_engine::{BlockHash, CacheGroup, Observer, Stored};

use crate::fake::{Outcome, Rig, greedy};

#[test]
fn an_export_keeps_its_blocks_and_the_next_request_waits_for_them() {
    let mut rig = Rig::new(4, 5, 64, 8);
    let export = rig.export(&[7; 14]);
    let mut next = rig.add(greedy(0..15, 1));
    rig.step();
    assert_eq!((rig.store.counts().active, next.try_next()), (3, None));
    drop(export);
    rig.drain();
    assert_eq!(Outcome::of(next).tokens().len(), 1);
}

#[test]
fn an_import_needs_room_and_asks_only_for_what_is_missing() {
    let mut rig = Rig::new(4, 5, 64, 8);
    let export = rig.export(&[7; 12]);
    assert!(rig.import(&[8; 13]).is_none());
    assert_eq!([12, 13, 17].map(|len| rig.import(&vec![7; len]).unwrap().missing().len()), [0, 0, 1]);
    drop(export);
    assert_eq!(rig.import(&[8; 13]).unwrap().missing().len(), 3);
}

/// The blocks that a trie says that it has.
#[derive(Clone, Default)]
struct Mirror(Arc<Mutex<HashSet<(CacheGroup, BlockHash)>>>);

impl Observer for Mirror {
    fn stored(&mut self, group: CacheGroup, block: Stored<'_>) {
        assert!(self.0.lock().unwrap().insert((group, block.hash)));
    }

    fn removed(&mut self, group: CacheGroup, hash: BlockHash) {
        assert!(self.0.lock().unwrap().remove(&(group, hash)));
    }
}

#[test]
fn imports_between_steps_change_no_reply_and_leak_no_block() {
    let mut hits = 0;
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let size = rng.usize(1..6);
        let (mut prefill, mut decode) = (Rig::new(size, 500, 64, 8), Rig::new(size, 60 / size, rng.usize(1..30), 4));
        let mirror = Mirror::default();
        decode.store.observe(Box::new(mirror.clone()));
        let (mut replies, mut block) = (Vec::new(), Vec::new());
        for _ in 0..10 {
            let prompt: Vec<u32> = (0..rng.usize(1..40)).map(|_| u32::from(rng.u8(..12) == 0)).collect();
            let (request, export) = (greedy(prompt.clone(), 6), prefill.export(&prompt));
            let mut import = decode.import(&prompt);
            let early = rng.bool().then(|| decode.add(request.clone()));
            while let Some(import) = import.as_mut().filter(|import| !import.missing().is_empty() && rng.u8(..20) > 0) {
                export.read(export.hashes().iter().position(|hash| *hash == import.missing()[0]).unwrap(), &mut block);
                import.add(&block).unwrap();
                (0..rng.usize(..2)).for_each(|_| decode.step());
            }
            drop((import, export));
            replies.push((early.unwrap_or_else(|| decode.add(request.clone())), prefill.serve(request)));
        }
        decode.drain();
        for (generation, expected) in replies {
            let found = Outcome::of(generation);
            assert_eq!(found.visible, expected.visible, "seed {seed}");
            hits += found.cached_tokens;
        }
        assert_eq!(mirror.0.lock().unwrap().len(), decode.store.counts().cached, "seed {seed}");
    }
    assert!(hits > 10_000, "too easy: {hits}");
}
