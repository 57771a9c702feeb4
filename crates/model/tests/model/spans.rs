//! What span reuse asks of a back end: attention scores, and KV moved to new positions.

use std::sync::Arc;

use kvloom_model::{Attended, Blocks, CacheGroup, Chunk, CpuModel, Isa, Model, ModelConfig, Place};
use kvloom_prompt::ModelFiles;
use serde::Deserialize;
use serde_json::json;

use crate::families::Family;
use crate::tiny::{Tiny, tokens};
use crate::{BLOCK, Runner};

#[derive(Deserialize)]
struct Reference {
    model: String,
    tokens: Vec<u32>,
    shares: Vec<f32>,
}

fn shares(model: &Arc<CpuModel>, threads: usize, tokens: &[u32], context: usize, step: usize) -> Vec<f32> {
    let (mut runner, received) = (Runner::new(model, threads, tokens.len()), Attended::new(context));
    let positions: Vec<u32> = (0..tokens.len() as u32).collect();
    for (tokens, positions) in tokens.chunks(step).zip(positions.chunks(step)) {
        let chunk = Chunk {
            tokens,
            positions,
            blocks: Blocks { full: &runner.blocks, sliding: &runner.blocks },
            recurrence: Default::default(),
            logit_rows: 0,
            received: Some(&received),
            depths: &[],
            overrides: None,
        };
        runner.backend.forward(&[chunk], &|_, _| {}).unwrap();
    }
    let mut layers = received.into_shares();
    layers.retain(|layer| layer.iter().any(|&share| share > 0.0));
    (0..context).map(|token| layers.iter().map(|layer| layer[token]).sum::<f32>() / layers.len() as f32).collect()
}

#[test]
fn a_token_rewrites_its_kv_up_to_its_depth_and_the_others_are_not_disturbed() {
    let (model, old, new) =
        (Family::named("llama3").load(Isa::best()), [7; 48], Vec::from_iter((0..48).map(|at| at % 37)));
    let positions = Vec::from_iter(0..48);
    // The blocks after running `new` over the KV of `old`, with the middle block's tokens at one depth.
    let blocks = |depth: Option<u16>| {
        let mut runner = Runner::new(&model, 2, 48);
        runner.prefill(&old, 0);
        let depths = Vec::from_iter((0..32).map(|at| depth.filter(|_| at >= 16).unwrap_or(u16::MAX)));
        let blocks = Blocks { full: &runner.blocks, sliding: &[] };
        let (recurrence, received, overrides) = Default::default();
        let chunk = Chunk {
            tokens: &new,
            positions: &positions,
            blocks,
            recurrence,
            logit_rows: 1,
            received,
            depths: &depths,
            overrides,
        };
        runner.backend.forward(&[chunk], &|row, _| assert_eq!(row.position, 47)).unwrap();
        kv_by_layer(&runner)
    };
    let mut untouched = Runner::new(&model, 1, 48);
    untouched.prefill(&old, 0);
    let (whole, mut expected) = (blocks(None), blocks(None));
    expected[1][1] = kv_by_layer(&untouched)[1][1].clone();
    assert!(blocks(Some(0)) == expected && blocks(Some(1)) == whole && whole != expected);
}

/// The bytes of each block of a model of two layers.
fn kv_by_layer(runner: &Runner) -> Vec<Vec<Vec<u8>>> {
    let memory = runner.backend.memory();
    let read = |&block: &u32| {
        let mut bytes = vec![0; memory.content_bytes(CacheGroup::Full)];
        memory.read(CacheGroup::Full, block, &mut bytes);
        bytes.chunks(bytes.len() / 2).map(<[u8]>::to_vec).collect()
    };
    runner.blocks.iter().map(read).collect()
}

#[test]
fn attention_shares_agree_with_transformers() {
    let reference: Reference = serde_json::from_str(include_str!("../data/attention.json")).unwrap();
    let files = ModelFiles::fetch(&reference.model).unwrap();
    for isa in Isa::available_for_floats() {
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

#[test]
fn every_attention_only_family_reports_shares_that_do_not_depend_on_chunks() {
    let tokens: Vec<u32> = (0..150).map(|position| position * position % 37).collect();
    for (name, model) in Family::all().iter().map(|family| (family.name(), family.load(Isa::best()))) {
        if !model.cache_shape(BLOCK).has(CacheGroup::Recurrent) {
            let whole = shares(&model, 1, &tokens, 120, 512);
            assert!(whole == shares(&model, 3, &tokens, 120, 7), "{name}");
            assert!((whole.iter().sum::<f32>() - 1.0).abs() < 1e-3, "{name}");
        }
    }
}

#[test]
fn tokens_behind_every_window_receive_no_attention() {
    let shares = shares(&Family::named("mistral-sliding").load(Isa::best()), 1, &[5; 200], 120, 512);
    assert_eq!(shares.iter().position(|&share| share > 0.0), Some(120 + 1 - 70));
}

/// Where every layer's window is one token, a token's KV depends only on the token and its position.
#[test]
fn moved_keys_turn_as_each_layer_turns_them() {
    let tokens: Vec<u32> = (0..32).collect();
    let slide = |layers| json!({"sliding_window": 1, "layer_types": vec!["sliding_attention"; layers]});
    // A full layer that comes last changes no KV.
    let gemma = json!({"sliding_window": 1, "num_hidden_layers": 2});
    for (name, changes) in [("smollm3", slide(3)), ("phi3", slide(2)), ("gpt-oss", slide(2)), ("gemma3", gemma)] {
        let family = Family::named(name);
        let model = family.load_as(family.edited(&changes).unwrap(), Isa::best());
        let mut runner = Runner::new(&model, 1, 96);
        runner.prefill(&[&tokens[..], &tokens].concat(), 0);
        let blocks = Blocks { full: &runner.blocks, sliding: &runner.blocks };
        let spare = [0, 0, 0, 1];
        let target = Place { blocks: Blocks { full: &spare, sliding: &spare }, position: 32 };
        runner.backend.relocate(Place { blocks, position: 0 }, target, 32);
        let memory = runner.backend.memory();
        let widen = |bits| match name {
            "gpt-oss" => half::f16::from_le_bytes(bits).to_f32(),
            _ => half::bf16::from_le_bytes(bits).to_f32(),
        };
        for group in [CacheGroup::Full, CacheGroup::Sliding] {
            let [moved, computed] = [spare[3], runner.blocks[3]].map(|block| {
                let mut bytes = vec![0; memory.content_bytes(group)];
                memory.read(group, block, &mut bytes);
                bytes.as_chunks().0.iter().map(|&bits| widen(bits)).collect::<Vec<_>>()
            });
            let worst = moved.iter().zip(computed).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            assert!(worst < 0.07, "{name} is off by {worst} in {group:?}");
        }
    }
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
            Place { blocks: Blocks { full: &from, sliding: &from }, position: source },
            Place { blocks: Blocks { full: &runner.blocks, sliding: &runner.blocks }, position: target },
            37,
        );
        let rest: Vec<u32> = (0..target as u32).chain(target as u32 + 37..60).collect();
        let found = runner.forward(&rest.iter().map(|&at| tokens[at as usize]).collect::<Vec<_>>(), &rest, 1).concat();
        let worst = found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap();
        assert!(if source == target { worst == 0.0 } else { worst < 0.05 }, "{source} to {target} is off by {worst}");
    }
}
