//! GGUF files: tiny checkpoints as llama.cpp's converter writes them, and quantized ones.

#[path = "../../../gguf/tests/gguf/writer.rs"]
mod writer;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use kvloom_gguf::Value;
use kvloom_kernels::{Quant, f16};
use kvloom_model::{Arithmetic, CpuModel, Isa, LoadError, Model, ModelConfig, Precision};
use serde_json::json;

use self::writer::{Writer, text};
use crate::Runner;
use crate::families::{Family, mean_error};

const F32: u32 = 0;

fn converted(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/gguf").join(name)
}

fn load(path: &Path, arithmetic: impl Into<Arithmetic>, context: usize) -> Result<Arc<CpuModel>, LoadError> {
    CpuModel::load(ModelConfig::read(path)?.for_context(Some(context)), &[path.into()], arithmetic, 2).map(Arc::new)
}

fn load_bytes(file: &[u8], arithmetic: impl Into<Arithmetic>) -> Result<Arc<CpuModel>, LoadError> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("m.gguf"), file).unwrap();
    load(&folder.path().join("m.gguf"), arithmetic, 64)
}

fn logits(model: &Arc<CpuModel>) -> Vec<f32> {
    Runner::new(model, 2, 30).prefill(&Vec::from_iter(0..30), 8).concat()
}

#[test]
fn every_family_agrees_with_transformers_after_conversion() {
    let (mut faults, mut count) = (Vec::new(), 0);
    for path in std::fs::read_dir(converted("")).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let (family, expected) = (Family::named(name), Family::named(name).expected());
        // These checkpoints have odd values for settings that GGUF leaves out, since no published model changes them.
        let usual = match name {
            "gemma3" => Some(json!({"query_pre_attn_scalar": 16, "layer_types": vec!["sliding_attention"; 3]})),
            "gpt-oss" | "gpt-oss-mxfp4" => Some(json!({"swiglu_limit": 7})),
            _ => None,
        };
        let error = load(&path, Isa::best(), expected.tokens.len()).map(|model| match usual {
            Some(usual) => {
                mean_error(&logits(&model), &logits(&family.load_as(family.edited(&usual).unwrap(), Isa::best())))
            }
            None => expected.error_of(&model),
        });
        faults.extend((!matches!(error, Ok(..0.03))).then(|| format!("{name}: {error:?}")));
        count += 1;
    }
    assert!(faults.is_empty() && count > 20, "{faults:#?}");
}

/// A Llama of one layer whose matrices have the given types, and the same with their values as F32.
fn quantized(kv_heads: usize, head_dim: usize, types: [(u32, Quant); 8]) -> [Writer; 2] {
    let mut file = Writer::default();
    file.set("general.architecture", text("llama"));
    let sizes = [
        ("block_count", 1),
        ("context_length", 64),
        ("embedding_length", 256),
        ("attention.head_count", 256 / head_dim),
    ];
    for (key, size) in sizes.into_iter().chain([("attention.head_count_kv", kv_heads)]) {
        file.set(&format!("llama.{key}"), Value::Integer(size as i64));
    }
    for norm in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"] {
        file.add(&format!("{norm}.weight"), &[256], F32, 1_f32.to_le_bytes().repeat(256));
    }
    let (mut files, mut rng, keys) = ([file.clone(), file], Rng::with_seed(0), kv_heads * head_dim);
    let names = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
        .map(|name| format!("blk.0.{name}"));
    let matrices = names.into_iter().chain(["token_embd".into()]).zip([256, keys, keys, 256, 256, 256, 256, 40]);
    for ((name, rows), (kind, quant)) in matrices.zip(types) {
        let mut bytes: Vec<_> = (0..rows * quant.file_row_bytes(256)).map(|_| rng.u8(..)).collect();
        for block in bytes.chunks_mut(quant.file_row_bytes(32)) {
            // Scales that give the values a mean near 0 and a spread near 1/16.
            let (at, scales): (_, &[f32]) = match quant {
                Quant::Q4K => (0, &[2.5e-4, 1.9e-3]),
                Quant::Q6K => (208, &[4e-5]),
                Quant::Iq4Xs => (0, &[5e-5]),
                Quant::Q8_0 => (0, &[8e-4]),
                _ => (0, &[0.01]),
            };
            let scales: Vec<_> = scales.iter().flat_map(|&scale| f16::from_f32(scale).to_le_bytes()).collect();
            block[at..][..scales.len()].copy_from_slice(&scales);
        }
        let floats = quant.widen(&bytes, 256).unwrap().into_iter().flat_map(f32::to_le_bytes).collect();
        files[0].add(&format!("{name}.weight"), &[rows, 256], kind, bytes);
        files[1].add(&format!("{name}.weight"), &[rows, 256], F32, floats);
    }
    files
}

const Q4_K: (u32, Quant) = (12, Quant::Q4K);
const MIXED: [(u32, Quant); 8] = [
    Q4_K,
    (2, Quant::Q4_0),
    (14, Quant::Q6K),
    (6, Quant::Q5_0),
    Q4_K,
    (23, Quant::Iq4Xs),
    (8, Quant::Q8_0),
    (14, Quant::Q6K),
];

#[test]
fn quantized_tensors_give_the_logits_of_their_values_whatever_shares_a_panel() {
    // Types that meet between panels, within a panel, and in heads that need padding.
    for (kv_heads, head_dim) in [(2, 64), (1, 16), (1, 8)] {
        let [file, floats] = quantized(kv_heads, head_dim, MIXED);
        let expected = logits(&load_bytes(&floats.bytes(), Isa::best()).unwrap());
        assert!(mean_error(&expected, &vec![0.0; expected.len()]) > 0.5);
        for isa in Isa::available() {
            let error = mean_error(&logits(&load_bytes(&file.bytes(), isa).unwrap()), &expected);
            assert!(error < 0.03, "{isa}, heads of {head_dim}: {error}");
        }
    }
}

#[test]
fn a_split_model_is_the_same_model_and_other_weights_are_another() {
    let (folder, [mut file, _]) = (tempfile::tempdir().unwrap(), quantized(2, 64, MIXED));
    let whole = load_bytes(&file.bytes(), Isa::best()).unwrap();
    let split = load(&file.save_split(folder.path(), "m", 3)[0], Isa::best(), 64).unwrap();
    assert_eq!((split.digest(), split.info().dtype, logits(&split)), (whole.digest(), "gguf", logits(&whole)));
    file.tensors.last_mut().unwrap().bytes[7] ^= 1;
    assert_ne!(load_bytes(&file.bytes(), Isa::best()).unwrap().digest(), whole.digest());
}

#[test]
fn a_file_of_floats_can_be_quantized_and_a_quantized_one_cannot() {
    let (int8, [file, floats]) =
        (Arithmetic { precision: Precision::Int8, ..Isa::best().into() }, quantized(2, 64, MIXED));
    let [exact, rounded] =
        [Isa::best().into(), int8].map(|arithmetic| logits(&load_bytes(&floats.bytes(), arithmetic).unwrap()));
    assert!((1e-4..0.05).contains(&mean_error(&exact, &rounded)));
    assert!(load_bytes(&file.bytes(), int8).err().unwrap().to_string().contains("leave out --quantization"));
}

#[test]
fn what_cannot_be_run_is_refused_by_name() {
    let [file, _] = quantized(2, 64, MIXED);
    let refused = |cause: &str, edit: &dyn Fn(&mut Writer) -> &mut Writer| {
        let message = load_bytes(&edit(&mut file.clone()).bytes(), Isa::best()).err().expect(cause).to_string();
        assert!(message.contains(cause) && !message.contains('\n'), "{message}");
    };
    refused("blk.0.ffn_up.weight is IQ2_XXS", &|file| {
        file.add("blk.0.ffn_up.weight", &[256, 256], 16, vec![0; 256 * 66])
    });
    refused("is type 77", &|file| file.add("blk.0.ffn_up.weight", &[256, 256], 77, Vec::new()));
    refused("architecture is \"rwkv7\"", &|file| file.set("general.architecture", text("rwkv7")));
    refused("llama.block_count is 4000000000", &|file| file.set("llama.block_count", Value::Integer(4_000_000_000)));
    refused("blk.1.attn_q.weight is missing", &|file| file.set("llama.block_count", Value::Integer(2)));
    refused("llama.embedding_length is missing", &|file| file.set("llama.embedding_length", text("wide")));
    refused("Mixtral", &|file| file.set("llama.expert_count", Value::Integer(8)));
    refused("blk.0.attn_q.scale is not implemented", &|file| file.add("blk.0.attn_q.scale", &[1], F32, vec![0; 4]));
    refused("blk.0.ffn_up.weight has shape", &|file| file.add("blk.0.ffn_up.weight", &[8, 256], F32, vec![0; 8192]));
    refused("scale is not finite", &|file| file.add("blk.0.ffn_up.weight", &[256, 256], 2, vec![0xff; 256 * 144]));
}

#[test]
fn no_value_of_any_key_makes_loading_or_running_panic() {
    let values = [0, 1, 3, 1 << 24, u32::MAX.into(), -1].map(Value::Integer);
    let values = [&values[..], &[Value::Float(f64::NAN), text("x"), Value::List([Value::Integer(0)].into())]].concat();
    for name in ["gemma4-moe", "granite4-mamba", "qwen3.5-moe", "phi3", "gpt-oss", "lfm2", "ministral3"] {
        let file = Writer::read(&converted(&format!("{name}.gguf")));
        for (key, _) in file.metadata.iter().filter(|(key, _)| !key.starts_with("general.")) {
            for value in &values {
                match load_bytes(&file.clone().set(key, value.clone()).bytes(), Isa::best()) {
                    Ok(model) => drop(Runner::new(&model, 1, 1).prefill(&[0], 1)),
                    Err(error) => assert!(!error.to_string().contains('\n'), "{name}, {key}: {error}"),
                }
            }
        }
    }
}
