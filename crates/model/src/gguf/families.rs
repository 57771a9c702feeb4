//! For each of llama.cpp's architectures that the decoder runs, the `config.json` that describes the same model.

use serde_json::{Value, json};

use super::metadata::Metadata;
use crate::config::settings::unsupported;
use crate::error::LoadError;

type Settings = Result<Value, LoadError>;

/// An architecture's name, whether [`super::Gguf::adjacent_pairs`], and its settings beyond the common ones.
type Architecture = (&'static str, bool, fn(&Metadata<'_>) -> Settings);

const ARCHITECTURES: [Architecture; 16] = [
    ("llama", true, llama),
    ("mistral3", true, ministral3),
    ("smollm3", true, smollm3),
    ("granite", true, granite),
    ("granitemoe", true, granite),
    ("granitehybrid", true, granite),
    ("qwen2", false, |_| Ok(json!({"model_type": "qwen2", "attention_bias": null}))),
    ("qwen3", false, |_| Ok(json!({"model_type": "qwen3"}))),
    ("qwen3moe", false, |_| Ok(json!({"model_type": "qwen3_moe", "norm_topk_prob": true}))),
    ("qwen35", false, qwen3_5),
    ("qwen35moe", false, qwen3_5),
    ("phi3", false, phi3),
    ("gemma3", false, gemma3),
    ("gemma4", false, gemma4),
    ("lfm2", false, lfm2),
    ("gpt-oss", false, gpt_oss),
];

/// The settings, and [`super::Gguf::adjacent_pairs`].
pub(super) fn describe(file: &Metadata<'_>) -> Result<(Value, bool), LoadError> {
    let Some(&(_, adjacent_pairs, own)) = ARCHITECTURES.iter().find(|known| known.0 == file.architecture) else {
        let (name, known) =
            (file.architecture.chars().take(64).collect::<String>(), ARCHITECTURES.map(|known| known.0));
        return unsupported(format!("its GGUF architecture is {name:?}, not one of {}", known.join(", ")));
    };
    file.check_layers()?;
    let mut settings = with(common(file)?, own(file)?);
    // An absent key has the family's default. A window is the one setting whose default a file never means.
    settings
        .as_object_mut()
        .into_iter()
        .for_each(|all| all.retain(|key, value| !value.is_null() || key == "sliding_window"));
    Ok((settings, adjacent_pairs))
}

/// `object`, with the entries of `changes` in place of its own.
fn with(mut object: Value, changes: Value) -> Value {
    changes.as_object().into_iter().flatten().for_each(|(key, value)| object[key] = value.clone());
    object
}

fn common(file: &Metadata<'_>) -> Settings {
    // A layer without attention lists no heads.
    let heads = |key| (0..file.layers).map(|layer| file.of_layer(key, layer)).find(|heads| heads != 0);
    let Some(embeddings) = file.shape("token_embd.weight") else {
        return Err(LoadError::Mismatch("token_embd.weight is missing".into()));
    };
    Ok(json!({
        "vocab_size": embeddings[0],
        "hidden_size": file.size("embedding_length")?,
        "num_hidden_layers": file.layers,
        "max_position_embeddings": file.size("context_length")?,
        "num_attention_heads": heads("attention.head_count"),
        "num_key_value_heads": heads("attention.head_count_kv"),
        "head_dim": head_dim(file)?,
        "intermediate_size": file.columns("ffn_down.weight"),
        "moe_intermediate_size": file.columns("ffn_down_exps.weight"),
        "num_local_experts": file.get("expert_count"),
        "num_experts_per_tok": file.get("expert_used_count"),
        "rms_norm_eps": file.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope(file)?,
        "sliding_window": file.size("attention.sliding_window").ok(),
        "attention_bias": file.first("attn_output.bias").is_some(),
        "mlp_bias": file.first("ffn_down.bias").is_some(),
        "attention_multiplier": file.get("attention.scale"),
        "embedding_multiplier": file.get("embedding_scale"),
        "residual_multiplier": file.get("residual_scale"),
        "logits_scaling": file.get("logit_scale"),
        "final_logit_softcapping": file.get("final_logit_softcapping").as_f64().filter(|&cap| cap > 0.0),
        "is_causal": file.get("attention.causal"),
        "tie_word_embeddings": file.shape("output.weight").is_none(),
        "bos_token_id": file.start_token(),
    }))
}

fn head_dim(file: &Metadata<'_>) -> Result<usize, LoadError> {
    file.size("attention.key_length")
        .or_else(|_| Ok(file.size("embedding_length")? / file.size("attention.head_count")?))
}

fn rope(file: &Metadata<'_>) -> Settings {
    let (scaling, dim) = (|key: &str| file.get(&format!("rope.scaling.{key}")), head_dim(file)?.max(1));
    // Half a dimension more, so that rounding the share cannot lose one.
    let turning = file.size("rope.dimension_count").ok().filter(|&turning| turning < dim);
    let plain = json!({
        "rope_theta": file.get("rope.freq_base").as_f64().unwrap_or(1e4),
        "partial_rotary_factor": turning.map(|turning| (turning as f64 + 0.5) / dim as f64),
    });
    let factors = |short, long, context: Value, magnitude: Value| {
        json!({
            "rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": magnitude,
            "original_max_position_embeddings": context,
        })
    };
    let scaled = if let Some(short) = file.factors("rope_factors_short.weight")? {
        factors(
            short,
            file.factors("rope_factors_long.weight")?,
            scaling("original_context_length"),
            scaling("attn_factor"),
        )
    } else if let Some(fixed) = file.factors("rope_freqs.weight")? {
        factors(fixed.clone(), Some(fixed), file.get("context_length"), json!(1))
    } else if scaling("type") == "yarn" {
        let weight = scaling("yarn_log_multiplier");
        json!({
            "rope_type": "yarn", "factor": scaling("factor"), "truncate": scaling("yarn_truncate"),
            "original_max_position_embeddings": scaling("original_context_length"),
            "beta_fast": scaling("yarn_beta_fast"), "beta_slow": scaling("yarn_beta_slow"),
            "attention_factor": scaling("yarn_attn_factor"), "mscale": 1, "mscale_all_dim": weight,
        })
    } else if scaling("type") != "none" && scaling("factor").as_f64().is_some_and(|factor| factor > 0.0) {
        json!({"rope_type": "linear", "factor": scaling("factor")})
    } else {
        Value::Null
    };
    Ok(with(plain, scaled))
}

/// `layer_types`, for a model whose layers have full attention or else are of the type `other`.
fn layer_types(file: &Metadata<'_>, other: &str, is_other: impl Fn(usize) -> bool) -> Value {
    (0..file.layers).map(|layer| if is_other(layer) { other } else { "full_attention" }).collect()
}

/// `layer_types`, for a model in which every `period`th layer has full attention unless the file says otherwise.
fn sliding_layers(file: &Metadata<'_>, period: usize) -> Value {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let (flags, period) = (file.flags(PATTERN), file.size(PATTERN).unwrap_or(period));
    let slides = |layer: usize| flags.as_ref().map_or(!(layer + 1).is_multiple_of(period), |flags| flags[layer]);
    layer_types(file, "sliding_attention", |layer| slides(layer) && file.size("attention.sliding_window").is_ok())
}

fn llama(file: &Metadata<'_>) -> Settings {
    match file.size("expert_count") {
        Ok(_) => unsupported("it is a Llama with experts, such as Mixtral"),
        Err(_) => Ok(json!({"model_type": "llama"})),
    }
}

fn ministral3(file: &Metadata<'_>) -> Settings {
    let growth =
        json!({"llama_4_scaling_beta": file.get("attention.temperature_scale").as_f64().filter(|&beta| beta != 0.0)});
    Ok(json!({"model_type": "ministral3", "rope_parameters": with(rope(file)?, growth)}))
}

fn smollm3(file: &Metadata<'_>) -> Settings {
    let rotating =
        file.flags("attention.rope_pattern").map(|flags| flags.into_iter().map(u8::from).collect::<Vec<_>>());
    Ok(json!({"model_type": "smollm3", "no_rope_layers": rotating}))
}

/// The hybrid family describes every Granite but one whose experts have no shared one, or whose MLPs have biases.
fn granite(file: &Metadata<'_>) -> Settings {
    let (experts, shared) = (file.columns("ffn_down_exps.weight"), file.columns("ffn_down_shexp.weight"));
    if !experts.is_null() && shared.is_null() {
        return Ok(json!({"model_type": "granitemoe", "intermediate_size": experts}));
    }
    let dense = file.columns("ffn_down.weight");
    let mamba = match file.first("ssm_in.weight") {
        None => Value::Null,
        Some(_) => json!({
            "mamba_n_heads": file.size("ssm.time_step_rank")?, "mamba_n_groups": file.size("ssm.group_count")?,
            "mamba_d_state": file.size("ssm.state_size")?, "mamba_d_conv": file.size("ssm.conv_kernel")?,
            "mamba_expand": file.size("ssm.inner_size")? / file.size("embedding_length")?,
            "mamba_conv_bias": file.first("ssm_conv1d.bias").is_some(),
            "mamba_proj_bias": file.first("ssm_in.bias").is_some(),
        }),
    };
    let settings = json!({
        "model_type": if file.first("ffn_down.bias").is_some() { "granite" } else { "granitemoehybrid" },
        "position_embedding_type": if file.get("rope.scaling.finetuned") == false { "nope" } else { "rope" },
        "layer_types": layer_types(file, "mamba", |layer| file.has(layer, "ssm_in.weight")),
        "num_local_experts": if experts.is_null() { json!(0) } else { file.get("expert_count") },
        "shared_intermediate_size": if experts.is_null() { &dense } else { &shared },
        "intermediate_size": if experts.is_null() { &dense } else { &experts },
    });
    Ok(with(settings, mamba))
}

fn qwen3_5(file: &Metadata<'_>) -> Settings {
    let heads = file.size("ssm.time_step_rank")?;
    Ok(json!({
        "model_type": if file.architecture == "qwen35" { "qwen3_5_text" } else { "qwen3_5_moe_text" },
        "layer_types": layer_types(file, "linear_attention", |layer| file.has(layer, "ssm_out.weight")),
        "partial_rotary_factor": 1, "shared_expert_intermediate_size": file.columns("ffn_down_shexp.weight"),
        "linear_num_value_heads": heads, "linear_value_head_dim": file.size("ssm.inner_size")? / heads,
        "linear_num_key_heads": file.size("ssm.group_count")?, "linear_key_head_dim": file.size("ssm.state_size")?,
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel")?,
    }))
}

fn phi3(file: &Metadata<'_>) -> Settings {
    let context = file.size("rope.scaling.original_context_length").or_else(|_| file.size("context_length"))?;
    Ok(json!({"model_type": "phi3", "original_max_position_embeddings": context}))
}

/// What Gemma 3 and 4 have in common, with this rotation on the layers that have full attention.
fn gemma(file: &Metadata<'_>, full: &Value) -> Value {
    let sliding = json!({"rope_theta": file.get("rope.freq_base_swa").as_f64().unwrap_or(1e4)});
    json!({
        "layer_types": sliding_layers(file, 6),
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
    })
}

fn gemma3(file: &Metadata<'_>) -> Settings {
    /// The 27B model alone scales its queries by something other than the size of a head, and its file does not say so.
    const LAYERS_OF_27B: usize = 62;
    let scalar = match file.layers {
        LAYERS_OF_27B => file.size("embedding_length")? / file.size("attention.head_count")?,
        _ => head_dim(file)?,
    };
    Ok(with(gemma(file, &rope(file)?), json!({"model_type": "gemma3_text", "query_pre_attn_scalar": scalar})))
}

fn gemma4(file: &Metadata<'_>) -> Settings {
    // The pairs that stand still have an enormous factor.
    let factors = file.factors("rope_freqs.weight")?.unwrap_or(vec![1.0]);
    let share = (factors.iter().filter(|&&factor| factor == 1.0).count() as f64 + 0.25) / factors.len() as f64;
    let theta = file.get("rope.freq_base");
    let common = gemma(
        file,
        &json!({"rope_type": "proportional", "partial_rotary_factor": share.min(1.0), "rope_theta": theta}),
    );
    let full: Vec<_> = (0..file.layers).filter(|&layer| common["layer_types"][layer] == "full_attention").collect();
    let wide = |&layer: &usize| {
        let heads = file.of_layer("attention.head_count_kv", layer);
        (layer.to_string(), json!({"head_dim": file.get("attention.key_length"), "num_key_value_heads": heads}))
    };
    let last_down = file.shape(&format!("blk.{}.ffn_down.weight", file.layers - 1));
    let own = json!({
        "model_type": "gemma4_text",
        "head_dim": file.size("attention.key_length_swa")?,
        "per_layer_config": full.iter().map(wide).collect::<Value>(),
        "attention_k_eq_v": full.iter().any(|&layer| file.has(layer, "attn_k.weight") && !file.has(layer, "attn_v.weight")),
        "num_kv_shared_layers": file.get("attention.shared_kv_layers"),
        "use_double_wide_mlp": last_down != file.first("ffn_down.weight"),
        "enable_moe_block": file.first("ffn_down_exps.weight").is_some(),
        "top_k_experts": file.get("expert_used_count"),
        "hidden_size_per_layer_input": file.size("embedding_length_per_layer_input").unwrap_or(0),
        "vocab_size_per_layer_input": file.shape("per_layer_token_embd.weight").map(|shape| shape[0]),
    });
    Ok(with(common, own))
}

fn lfm2(file: &Metadata<'_>) -> Settings {
    if file.size("attention.sliding_window").is_ok() {
        return unsupported("it is an LFM2 with sliding layers");
    }
    Ok(json!({
        "model_type": "lfm2", "block_auto_adjust_ff_dim": false, "conv_L_cache": file.size("shortconv.l_cache")?,
        "conv_bias": file.first("shortconv.conv.bias").is_some(),
        "layer_types": layer_types(file, "conv", |layer| file.has(layer, "shortconv.conv.weight")),
    }))
}

fn gpt_oss(file: &Metadata<'_>) -> Settings {
    // Files from before the key existed are of the published models, which do not truncate.
    let truncate = json!({"truncate": file.get("rope.scaling.yarn_truncate") == true});
    Ok(json!({
        "model_type": "gpt_oss", "layer_types": sliding_layers(file, 2), "rope_parameters": with(rope(file)?, truncate),
        "intermediate_size": file.columns("ffn_down_exps.weight"),
    }))
}
