//! What span reuse asks of a back end: attention scores, and KV moved to new positions.

use std::sync::Arc;

use kvloom_model::{Backend, Blocks, Chunk, CpuModel, Isa, ModelConfig, Place, Received};
use kvloom_prompt::ModelFiles;
use serde::Deserialize;

use crate::Runner;
use crate::tiny::{Tiny, tokens};

#[derive(Deserialize)]
struct Reference {
    model: String,
    tokens: Vec<u32>,
    shares: Vec<f32>,
}

fn shares(model: &Arc<CpuModel>, threads: usize, tokens: &[u32], context: usize, step: usize) -> Vec<f32> {
    let (mut runner, received) = (Runner::new(model, threads, tokens.len()), Received::new(context));
    let positions: Vec<u32> = (0..tokens.len() as u32).collect();
    for (tokens, positions) in tokens.chunks(step).zip(positions.chunks(step)) {
        let chunk = Chunk {
            tokens,
            positions,
            blocks: Blocks { full: &runner.blocks, sliding: &[] },
            recurrence: Default::default(),
            logit_rows: 0,
            received: Some(&received),
            overrides: None,
        };
        runner.backend.forward(&[chunk], &|_, _| {}).unwrap();
    }
    received.shares()
}

#[test]
fn attention_shares_agree_with_transformers() {
    let reference: Reference = serde_json::from_str(include_str!("../data/attention.json")).unwrap();
    let files = ModelFiles::fetch(&reference.model).unwrap();
    for isa in Isa::available() {
        let model =
            Arc::new(CpuModel::load(ModelConfig::read(&files.config).unwrap(), &files.weights, isa, 2).unwrap());
        let found = shares(&model, 2, &reference.tokens, reference.shares.len(), 512);
        let errors = found.iter().zip(&reference.shares).map(|(found, expected)| (found / expected - 1.0).abs());
        let worst = errors.max_by(f32::total_cmp).unwrap();
        println!("{isa}: off by {worst}");
        assert!(worst < 0.05, "{isa} is off by {worst}");
    }
}

#[test]
fn attention_shares_do_not_depend_on_chunks_or_threads() {
    let (model, tokens) = (Tiny::new().save().load(Isa::best()).unwrap(), tokens(7, 330));
    assert_eq!(shares(&model, 1, &tokens, 301, 512), shares(&model, 3, &tokens, 301, 7));
}

/// With one layer, a token's KV depends only on the token and its position, so a copy must match computing in place.
#[test]
fn moved_kv_is_what_would_have_been_computed_there() {
    let mut tiny = Tiny::new();
    tiny.config["num_hidden_layers"] = 1.into();
    let (model, tokens) = (tiny.save().load(Isa::best()).unwrap(), tokens(8, 60));
    let expected = Runner::new(&model, 1, 60).prefill(&tokens, 1).concat();
    for (source, target) in [(3, 21), (30, 0), (9, 9)] {
        let mut runner = Runner::new(&model, 2, 160);
        runner.prefill(&[&vec![0; source][..], &tokens[target..target + 37]].concat(), 0);
        let from = runner.blocks.clone();
        runner.blocks.reverse();
        runner.backend.relocate(
            Place { blocks: Blocks { full: &from, sliding: &[] }, position: source },
            Place { blocks: Blocks { full: &runner.blocks, sliding: &[] }, position: target },
            37,
        );
        let rest: Vec<u32> = (0..target as u32).chain(target as u32 + 37..60).collect();
        let found = runner.forward(&rest.iter().map(|&at| tokens[at as usize]).collect::<Vec<_>>(), &rest, 1).concat();
        let worst = found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap();
        assert!(if source == target { worst == 0.0 } else { worst < 0.05 }, "{source} to {target} is off by {worst}");
    }
}
