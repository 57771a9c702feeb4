//! Each way in which a checkpoint can be unusable gives one line that names the cause.

use std::fs;

use kvloom_model::Isa;
use safetensors::Dtype;
use serde_json::json;

use crate::families::Family;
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
        ("rope_scaling", json!({"type": "dynamic", "factor": 2}), "RoPE scaling is \"dynamic\""),
        ("rope_scaling", json!({"type": "spiral"}), "RoPE scaling is \"spiral\""),
        ("architectures", json!(["Qwen2ForCausalLM"]), "q_proj.bias is missing"),
        ("hidden_act", json!("gelu"), "activation is \"gelu\""),
        ("attention_bias", json!(true), "q_proj.bias is missing"),
        ("quantization_config", json!({"bits": 4}), "quantized"),
        ("head_dim", json!(528), "head_dim 528"),
        ("head_dim", json!(15), "head_dim 15"),
        ("num_key_value_heads", json!(3), "cannot share 3"),
        ("num_attention_heads", json!(0), "num_attention_heads"),
        ("vocab_size", json!("many"), "vocab_size"),
        ("num_hidden_layers", json!(4_000_000_000_u32), "num_hidden_layers is 4000000000"),
        ("num_hidden_layers", json!(4000), "model.layers.2.self_attn.q_proj.weight is missing"),
        ("intermediate_size", json!(64), "gate_proj.weight has shape [70, 48], not [64, 48]"),
    ] {
        let mut tiny = Tiny::new();
        tiny.config[key] = value;
        refused(&tiny.save(), cause);
    }
}

#[test]
fn a_setting_that_would_change_the_result_is_refused_by_name() {
    let rope = |key: &str| json!({"rope_parameters": {"rope_type": "yarn", "factor": 2, key: 0.5}});
    for (name, changes, cause) in [
        ("llama3", json!({"layer_types": ["full_attention", "sliding_attention"]}), "layer type \"sliding_attention\""),
        ("llama3", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("llama3", json!({"rope_interleaved": true}), "rope_interleaved"),
        ("llama3", json!({"rope_parameters": {"full_attention": {"rope_theta": 5}}}), "full_attention"),
        ("llama3", json!({"quantization_config": {"quant_method": "awq"}}), "quantized by \"awq\""),
        ("mistral", rope("llama_4_scaling_beta"), "llama_4_scaling_beta"),
        ("mistral", json!({"mlp_bias": true}), "mlp_bias"),
        ("qwen3", rope("extrapolation_factor"), "extrapolation_factor"),
        ("qwen3", json!({"final_logit_softcapping": 30}), "final_logit_softcapping"),
        ("qwen3-moe", json!({"num_experts_per_tok": 7}), "only 6 experts"),
        ("smollm3", json!({"no_rope_layers": [1]}), "no_rope_layers"),
        ("granite4", json!({"position_embedding_type": "alibi"}), "position_embedding_type is \"alibi\""),
        ("granite4", json!({"normalization_function": "layernorm"}), "normalization_function"),
        ("granite4-mamba", json!({"mamba_n_groups": 3}), "cannot share 3"),
        ("granite4-mamba", json!({"mamba_d_head": 5}), "mamba_d_head"),
        ("phi3", json!({"partial_rotary_factor": 0.5}), "must each have 4 numbers"),
        ("gemma3", json!({"attn_logit_softcapping": 50}), "attn_logit_softcapping"),
        ("gemma3", json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        ("gemma3", json!({"hidden_activation": "relu"}), "activation is \"relu\""),
        ("gemma3", json!({"layer_types": ["full_attention"]}), "lists 1 of 3 layers"),
        ("gemma4", json!({"use_bidirectional_attention": "all"}), "use_bidirectional_attention"),
        ("gemma4", json!({"num_kv_shared_layers": 4}), "num_kv_shared_layers"),
        ("gemma4", json!({"per_layer_config": {"1": {"skip": ["mlp"]}}}), "skip"),
        ("gemma4", json!({"per_layer_config": {"0": {"head_dim": 32}}}), "per_layer_config"),
        ("gemma4", json!({"vocab_size_per_layer_input": 8}), "vocab_size_per_layer_input"),
        ("gemma4-moe", json!({"text_config": {"model_type": "gemma3n_text"}}), "architecture \"gemma3n_text\""),
        ("lfm2", json!({"layer_types": ["conv", "mamba", "conv"]}), "layer type \"mamba\""),
        ("qwen3.5", json!({"layer_types": ["full_attention", "sparse", "conv"]}), "layer type \"sparse\""),
        ("qwen3.5", json!({"attn_output_gate": false}), "attn_output_gate"),
        ("gpt-oss", json!({"hidden_act": "gelu_new"}), "hidden_act"),
    ] {
        let message = Family::named(name).edited(&changes).expect_err(cause).to_string();
        assert!(message.contains(cause) && !message.contains('\n'), "{name}: {message}");
    }
}

#[test]
fn a_model_without_a_start_token_loads() {
    for (token, start) in [(json!(-1), 1), (json!(null), 1), (json!(7), 7), (json!(1000), 39)] {
        assert_eq!(Family::named("qwen3").edited(&json!({"bos_token_id": token})).unwrap().start_token, start);
    }
}

#[test]
fn a_stored_head_overrules_tied_embeddings_only_if_it_differs() {
    let digest = |tiny: &Tiny| tiny.save().load(Isa::best()).unwrap().digest();
    let mut tiny = Tiny::new();
    let untied = digest(&tiny);
    tiny.config["tie_word_embeddings"] = json!(true);
    assert_eq!(digest(&tiny), untied);
    tiny.tensors.insert("lm_head.weight".into(), tiny.tensors["model.embed_tokens.weight"].clone());
    let copied = digest(&tiny);
    tiny.tensors.remove("lm_head.weight");
    assert_eq!(digest(&tiny), copied);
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
    assert_eq!(saved.load(Isa::best()).unwrap().config().hidden_size, 48);
}
