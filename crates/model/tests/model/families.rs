//! Tiny seeded checkpoints that transformers wrote, against the logits that it computed from them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kvloom_model::{Arithmetic, CpuModel, Isa, ModelConfig, Precision};
use serde::Deserialize;

use crate::Runner;

#[derive(Deserialize)]
struct Expected {
    tokens: Vec<u32>,
    last_logits: Vec<f32>,
}

fn folder(family: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/families").join(family)
}

fn config(family: &str) -> ModelConfig {
    ModelConfig::read(&folder(family).join("config.json")).unwrap()
}

#[test]
fn every_family_agrees_with_transformers() {
    for family in ["llama3", "linear", "mistral", "qwen2", "qwen3"] {
        let expected: Expected =
            serde_json::from_slice(&fs::read(folder(family).join("expected.json")).unwrap()).unwrap();
        let files = fs::read_dir(folder(family)).unwrap().map(|entry| entry.unwrap().path());
        let shards: Vec<_> = files.filter(|path| path.extension().unwrap() == "safetensors").collect();
        for isa in Isa::available() {
            for (precision, limit) in [(Precision::Bf16, 0.03), (Precision::Int8, 0.08)] {
                let model =
                    Arc::new(CpuModel::load(config(family), &shards, Arithmetic { isa, precision }, 1).unwrap());
                let found = Runner::new(&model, 2, expected.tokens.len()).prefill(&expected.tokens, 8).concat();
                assert_eq!(found.len(), expected.last_logits.len());
                let error: f32 = found.iter().zip(&expected.last_logits).map(|(a, b)| (a - b).abs()).sum();
                let mean = error / found.len() as f32;
                assert!(mean < limit, "{family} on {isa} in {precision:?} is off by {mean}");
            }
        }
    }
}

#[test]
fn a_sliding_window_bounds_the_context() {
    assert_eq!([config("mistral").max_positions, config("qwen2").max_positions], [300, 512]);
}
