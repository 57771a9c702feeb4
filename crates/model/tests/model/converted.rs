//! int4 weights on disk.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kvloom_model::{Arithmetic, CpuModel, Isa, ModelConfig, Precision};

use crate::Runner;
use crate::families::Family;
use crate::tiny::{Saved, Tiny};

/// The digest and some logits.
fn run(cache: Option<&Path>, config: ModelConfig, files: &[PathBuf], isa: Isa) -> (u64, Vec<Vec<f32>>) {
    let arithmetic = Arithmetic { precision: Precision::Int4, ..isa.into() };
    let model = Arc::new(CpuModel::load_through(cache, config, files, arithmetic, 2).unwrap());
    (model.digest(), Runner::new(&model, 1, 20).prefill(&Vec::from_iter(0..20), 2))
}

fn run_saved(cache: Option<&Path>, saved: &Saved) -> (u64, Vec<Vec<f32>>) {
    run(cache, ModelConfig::read(&saved.config).unwrap(), &saved.shards, Isa::best())
}

fn only_file(folder: &Path) -> PathBuf {
    let [file] = Vec::from_iter(fs::read_dir(folder).unwrap()).try_into().unwrap();
    file.unwrap().path()
}

#[test]
fn a_second_start_maps_the_file_of_the_first_on_any_kernel_path_and_gives_the_same_bits() {
    for family in Family::all() {
        let cache = tempfile::tempdir().unwrap();
        let run = |cache, isa| run(cache, family.config(), &family.shards(), isa);
        assert_eq!(run(Some(cache.path()), Isa::best()), run(None, Isa::best()));
        let (written, other) = (fs::metadata(only_file(cache.path())).unwrap().ino(), Isa::available().pop().unwrap());
        assert_eq!(run(Some(cache.path()), other), run(None, other), "{}", family.name());
        assert_eq!(fs::metadata(only_file(cache.path())).unwrap().ino(), written, "{}", family.name());
    }
}

#[test]
fn a_file_that_is_damaged_cut_or_of_another_version_is_made_anew() {
    let (saved, cache) = (Tiny::new().save(), tempfile::tempdir().unwrap());
    let expected = run_saved(Some(cache.path()), &saved);
    let (path, whole) = (only_file(cache.path()), fs::read(only_file(cache.path())).unwrap());
    let flips = [0, 8, 16, 24, 32, 5000, whole.len() - 100].map(|at| (at, whole.len()));
    for (at, len) in flips.into_iter().chain([0, 20, 4096, whole.len() - 1].map(|len| (100, len))) {
        let file = File::options().write(true).open(&path).unwrap();
        file.write_all_at(&[!whole[at]], at as u64).and_then(|()| file.set_len(len as u64)).unwrap();
        assert_eq!(run_saved(Some(cache.path()), &saved), expected, "byte {at} of {len}");
        assert!(fs::read(only_file(cache.path())).unwrap() == whole, "byte {at} of {len}");
    }
}

#[test]
fn changed_weights_replace_the_file_and_a_folder_that_cannot_be_written_only_costs_time() {
    let (mut tiny, cache) = (Tiny::new(), tempfile::tempdir().unwrap());
    let saved = tiny.save();
    let before = run_saved(Some(cache.path()), &saved);
    tiny.tensors.get_mut("lm_head.weight").unwrap().1[0] += 1.0;
    let changed = tiny.save();
    for (from, to) in changed.shards.iter().zip(&saved.shards) {
        fs::copy(from, to).unwrap();
        File::open(to).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    let after = run_saved(Some(cache.path()), &saved);
    assert!(after != before && after == run_saved(None, &saved));
    assert_eq!(run_saved(Some(&only_file(cache.path()).join("below")), &saved), after);
}

/// A file of version 1 is mapped as it is, so a change to these bytes needs the next version.
#[test]
fn version_1_has_the_same_bytes_as_ever() {
    let checksums = ["llama3", "qwen3.5-moe"].map(|name| {
        let (family, cache) = (Family::named(name), tempfile::tempdir().unwrap());
        run(Some(cache.path()), family.config(), &family.shards(), Isa::best());
        let file = fs::read(only_file(cache.path())).unwrap();
        assert_eq!(file[..16], *b"kvloom-w\x01\0\0\0\0\0\0\0");
        xxhash_rust::xxh3::xxh3_64(&file[4096..])
    });
    assert_eq!(checksums, [9_226_850_265_120_088_045, 12_300_617_552_485_519_497]);
}
