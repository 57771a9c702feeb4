use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use kvloom_engine::{DiskTier, KvFormat};

use crate::fake::{Rig, greedy};

const BLOCK: usize = 4;
const FILE_BYTES: u64 = 64 + 8 * BLOCK as u64;

/// A new engine, with nothing in memory, over a folder.
struct Restarted {
    rig: Rig,
    disk: DiskTier,
}

impl Restarted {
    fn new(root: &Path, model: u64, files: u64) -> Self {
        let (rig, format) =
            (Rig::new(BLOCK, 100, 64, 8), KvFormat { model, dtype: "bf16", int8_kv: false, block_size: BLOCK });
        Self { disk: DiskTier::open(root, files * FILE_BYTES, format, rig.store.block_bytes()).unwrap(), rig }
    }

    fn save(&mut self, prompt: &[u32]) -> usize {
        self.disk.save(&self.rig.export(prompt)).unwrap()
    }

    /// The blocks that came from disk. The reply must be that of a cold engine.
    fn serve(&mut self, prompt: &[u32]) -> usize {
        let loaded = self.disk.load(&mut self.rig.import(prompt).unwrap());
        let request = greedy(prompt.to_vec(), 3);
        let (found, cold) = (self.rig.serve(request.clone()), Rig::new(BLOCK, 100, 64, 8).serve(request));
        assert_eq!((found.visible, found.cached_tokens), (cold.visible, loaded * BLOCK));
        loaded
    }
}

fn block_files(root: &Path) -> Vec<PathBuf> {
    let folders = fs::read_dir(root).unwrap().filter_map(|entry| fs::read_dir(entry.unwrap().path()).ok());
    let mut files: Vec<_> = folders.flatten().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

#[test]
fn blocks_survive_a_restart_for_the_same_model_only() {
    let root = tempfile::tempdir().unwrap();
    let engine = |model| Restarted::new(root.path(), model, 100);
    assert_eq!([engine(1).save(&[5; 18]), engine(1).save(&[5; 21])], [4, 1]);
    assert_eq!([engine(1).serve(&[5; 30]), engine(1).serve(&[5; 16]), engine(2).serve(&[5; 30])], [5, 3, 0]);
}

#[test]
fn a_file_of_the_first_format_is_read() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("kvloom-v1.model-0000000000000abc.bf16.block-4");
    let hash = "a262a21127cfa9bf97a918727f1e86ae4839a6c60d78187e90e14f8219555140";
    let header =
        hex::decode(["4b564c4f4f4d0100c75c8b75f2176b00", hash, "76a539d47f13a53078bdf02240c687b0"].concat()).unwrap();
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join(format!("{hash}.kv")), [header, vec![7; 32]].concat()).unwrap();
    let Restarted { rig, disk } = Restarted::new(root.path(), 0xabc, 100);
    assert_eq!(disk.load(&mut rig.import(&[1, 2, 3, 4, 5]).unwrap()), 1);
}

#[test]
fn any_damage_costs_a_recompute_and_is_mended() {
    for seed in 0..100 {
        let (root, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(seed));
        let engine = |model| Restarted::new(root.path(), model, 100);
        engine(1).save(&[5; 17]);
        engine(2).save(&[5; 17]);
        let files = block_files(root.path());
        let victim = rng.usize(..4);
        let (mut bytes, at) = (fs::read(&files[victim]).unwrap(), rng.usize(..FILE_BYTES as usize));
        match seed % 4 {
            0 => bytes.truncate(at),
            1 => bytes[at] ^= 1 << rng.u8(..8),
            2 => bytes = fs::read(&files[(victim + 1) % 4]).unwrap(),
            _ => bytes = fs::read(&files[victim + 4]).unwrap(),
        }
        fs::write(&files[victim], bytes).unwrap();
        fs::write(root.path().join("kvloom-usage"), [0xff; 9]).unwrap();
        assert!(engine(1).serve(&[5; 17]) < 4, "seed {seed}");
        engine(1).save(&[5; 17]);
        assert_eq!(engine(1).serve(&[5; 17]), 4, "seed {seed}");
    }
}

#[test]
fn eviction_takes_the_tails_of_the_least_recently_used() {
    let root = tempfile::tempdir().unwrap();
    let engine = || Restarted::new(root.path(), 1, 7);
    for prompt in [&[1; 13][..], &[2; 13], &[1; 13], &[3; 13]] {
        engine().save(prompt);
    }
    assert_eq!([1, 3].map(|token| engine().serve(&[token; 13])), [3, 3]);
    assert!(engine().serve(&[2; 13]) <= 1);
    engine().save(&[4; 90]);
    assert_eq!(engine().serve(&[4; 90]), 7);
}

#[test]
fn writers_together_stay_within_the_limit_and_leave_other_files_alone() {
    let root = tempfile::tempdir().unwrap();
    fs::write(root.path().join("notes.kv"), [0; 10_000]).unwrap();
    std::thread::scope(|scope| {
        for writer in 0..4 {
            let mut engine = Restarted::new(root.path(), u64::from(writer % 2), 20);
            scope.spawn(move || {
                // A file may be evicted while it is being written, which fails that one prompt.
                (0..30).for_each(|prompt| drop(engine.disk.save(&engine.rig.export(&[100 * writer + prompt; 20]))));
            });
        }
    });
    assert!((10..=20).contains(&block_files(root.path()).len()));
    assert!(root.path().join("notes.kv").exists());
}
