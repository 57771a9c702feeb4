//! Real weights against transformers in float32, by teacher forcing, on every kernel path.

use std::path::Path;
use std::sync::Arc;

use kvloom_kernels::reference::log_sum_exp;
use kvloom_model::{CpuModel, Isa, ModelConfig, Pool};
use kvloom_prompt::ModelFiles;
use serde::Deserialize;

use crate::Runner;

/// Limits on the absolute error of a logprob. transformers' own bf16 run reaches 0.19, 0.57, 0.11 and 0.13.
const LIMITS: [(&str, f32); 4] = [("best token", 0.30), ("any of five", 0.80), ("mean", 0.15), ("regret", 0.25)];

#[derive(Deserialize)]
struct Case {
    id: String,
    model: String,
    prompt_token_ids: Vec<u32>,
    greedy_token_ids: Vec<u32>,
    top_logprobs: Vec<Vec<(usize, f32)>>,
}

/// The figures that [`LIMITS`] names.
fn errors(model: &Arc<CpuModel>, case: &Case) -> [f32; 4] {
    let steps = case.greedy_token_ids.len();
    let tokens = [&case.prompt_token_ids, &case.greedy_token_ids[..steps - 1]].concat();
    let rows = Runner::new(model, Pool::default_threads(), tokens.len()).prefill(&tokens, steps);
    let [mut best, mut any, mut sum, mut regret] = [0.0_f32; 4];
    for (logits, golden) in rows.iter().zip(&case.top_logprobs) {
        let (total, choice) = (log_sum_exp(logits), model.isa().argmax(logits));
        let errors: Vec<f32> = golden.iter().map(|&(token, logprob)| (logits[token] - total - logprob).abs()).collect();
        best = best.max(errors[0]);
        any = errors.iter().copied().fold(any, f32::max);
        sum += errors.iter().sum::<f32>() / errors.len() as f32;
        let chosen = golden.iter().find(|&&(token, _)| token == choice);
        regret = regret.max(chosen.map_or(f32::INFINITY, |&(_, logprob)| golden[0].1 - logprob));
    }
    [best, any, sum / steps as f32, regret]
}

fn check(path: &Path, isas: &[Isa]) {
    let text = std::fs::read_to_string(path).unwrap();
    let cases: Vec<Case> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let files = ModelFiles::fetch(&cases[0].model).unwrap();
    for &isa in isas {
        let model =
            Arc::new(CpuModel::load(ModelConfig::read(&files.config).unwrap(), &files.weights, isa, 2).unwrap());
        let mut worst = [0.0_f32; 4];
        for case in &cases {
            for ((error, (name, limit)), worst) in errors(&model, case).into_iter().zip(LIMITS).zip(&mut worst) {
                assert!(error <= limit, "{isa}, case {}: {name} is off by {error}", case.id);
                *worst = worst.max(error);
            }
        }
        println!("{}, {} cases, {isa}: {worst:.3?}", cases[0].model, cases.len());
    }
}

#[test]
fn logprobs_agree_with_transformers() {
    check(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/smollm2-135m.jsonl"), &Isa::available_for_floats());
}

#[test]
#[ignore = "downloads 10 GB of weights"]
fn larger_models_agree_with_transformers() {
    for name in ["granite-4.0-350m.jsonl", "granite-3.1-1b-a400m.jsonl", "smollm3-3b.jsonl"] {
        check(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name), &[Isa::best()]);
    }
}

#[test]
#[ignore = "set KVLOOM_GOLDENS to a folder of smollm2-*.jsonl files"]
fn logprobs_agree_with_outside_goldens() {
    let folder = std::env::var_os("KVLOOM_GOLDENS").expect("KVLOOM_GOLDENS is not set");
    for name in ["smollm2-135m.jsonl", "smollm2-360m.jsonl"] {
        check(&Path::new(&folder).join(name), &Isa::available_for_floats());
    }
}
