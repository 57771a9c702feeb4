//! Each way in which a checkpoint can be unusable gives one line that names the cause.

use std::fs;

use kvloom_model::Isa;
use safetensors::Dtype;
use serde_json::json;

use crate::tiny::{Saved, Tiny};

#[track_caller]
fn refused(saved: &Saved, cause: &str) {
    let message = saved.load(Isa::best()).err().expect("it loaded").to_string();
    assert!(message.contains(cause) && !message.contains('\n'), "{message}");
}

#[test]
fn a_config_that_cannot_be_run_is_refused() {
    for (key, value, cause) in [
        ("architectures", json!(["GPT2LMHeadModel"]), "unsupported architecture \"GPT2LMHeadModel\""),
        ("rope_scaling", json!({"rope_type": "llama3"}), "RoPE scaling (\"llama3\") needs a positive factor"),
        ("rope_scaling", json!({"type": "yarn", "factor": 2}), "RoPE scaling is \"yarn\""),
        ("architectures", json!(["Qwen2ForCausalLM"]), "q_proj.bias is missing"),
        ("hidden_act", json!("gelu"), "activation is \"gelu\""),
        ("attention_bias", json!(true), "biases"),
        ("quantization_config", json!({"bits": 4}), "quantized"),
        ("head_dim", json!(24), "head_dim 24"),
        ("num_key_value_heads", json!(3), "cannot share 3"),
        ("num_attention_heads", json!(0), "num_attention_heads"),
        ("vocab_size", json!("many"), "vocab_size"),
        ("num_hidden_layers", json!(4_000_000_000_u32), "model.layers.2.self_attn.q_proj.weight is missing"),
        ("intermediate_size", json!(64), "gate_proj.weight has shape [70, 48], not [64, 48]"),
    ] {
        let mut tiny = Tiny::new();
        tiny.config[key] = value;
        refused(&tiny.save(), cause);
    }
}

#[test]
fn integer_weights_are_refused() {
    refused(&Tiny { dtype: Dtype::I32, ..Tiny::new() }.save(), "is I32");
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let saved = Tiny::new().save();
    let whole = fs::read(&saved.shards[1]).unwrap();
    for len in [0, 5, 8, 100, whole.len() / 2, whole.len() - 1] {
        fs::write(&saved.shards[1], &whole[..len]).unwrap();
        refused(&saved, &format!("shard-1.safetensors is truncated: it has {len} bytes"));
    }
}

#[test]
fn a_missing_or_foreign_file_is_named() {
    let saved = Tiny::new().save();
    fs::write(&saved.shards[0], "version https://git-lfs.github.com/spec/v1\n").unwrap();
    refused(&saved, "shard-0.safetensors is invalid: it is not a safetensors file");
    fs::remove_file(&saved.shards[0]).unwrap();
    refused(&saved, "shard-0.safetensors: No such file");
    fs::write(&saved.config, "{\"architectures\": [").unwrap();
    refused(&saved, "config.json is invalid");
}

#[test]
fn a_config_saved_on_windows_reads_like_a_clean_one() {
    let saved = Tiny::new().save();
    let text = fs::read_to_string(&saved.config).unwrap().replace('\n', "\r\n");
    fs::write(&saved.config, format!("\u{feff}{text}\r\n\r\n")).unwrap();
    assert_eq!(saved.load(Isa::best()).unwrap().config().intermediate_size, 70);
}
