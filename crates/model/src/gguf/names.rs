//! What a GGUF file calls the tensors that the loader asks for.

/// A module or a tensor outside the layers, or else within one, and what may be stored for it, the likeliest first.
const NAMES: [(&str, &[&str]); 56] = [
    ("model.embed_tokens", &["token_embd"]),
    ("model.norm", &["output_norm", "token_embd_norm"]),
    ("lm_head", &["output"]),
    ("model.embed_tokens_per_layer", &["per_layer_token_embd"]),
    ("model.per_layer_model_projection", &["per_layer_model_proj"]),
    ("model.per_layer_projection_norm", &["per_layer_proj_norm"]),
    ("input_layernorm", &["attn_norm"]),
    ("post_attention_layernorm", &["post_attention_norm", "ffn_norm"]),
    ("pre_feedforward_layernorm", &["ffn_norm"]),
    ("post_feedforward_layernorm", &["post_ffw_norm"]),
    ("pre_feedforward_layernorm_2", &["pre_ffw_norm_2"]),
    ("post_feedforward_layernorm_1", &["post_ffw_norm_1"]),
    ("post_feedforward_layernorm_2", &["post_ffw_norm_2"]),
    ("per_layer_input_gate", &["inp_gate"]),
    ("per_layer_projection", &["proj"]),
    ("post_per_layer_input_norm", &["post_norm"]),
    ("layer_scalar", &["layer_output_scale.weight"]),
    ("self_attn.q_proj", &["attn_q"]),
    ("self_attn.k_proj", &["attn_k"]),
    ("self_attn.v_proj", &["attn_v"]),
    ("self_attn.qkv_proj", &["attn_qkv"]),
    ("self_attn.o_proj", &["attn_output"]),
    ("self_attn.q_norm", &["attn_q_norm"]),
    ("self_attn.k_norm", &["attn_k_norm"]),
    ("self_attn.sinks", &["attn_sinks.weight"]),
    ("conv.in_proj", &["shortconv.in_proj"]),
    ("conv.conv", &["shortconv.conv"]),
    ("conv.out_proj", &["shortconv.out_proj"]),
    ("linear_attn.in_proj_qkv", &["attn_qkv"]),
    ("linear_attn.in_proj_z", &["attn_gate"]),
    ("linear_attn.in_proj_qkv_z", &["attn_qkv_gate"]),
    ("linear_attn.in_proj_b", &["ssm_beta"]),
    ("linear_attn.in_proj_a", &["ssm_alpha"]),
    ("linear_attn.in_proj_b_a", &["ssm_beta_alpha"]),
    ("ssm.in_proj", &["ssm_in"]),
    ("ssm.conv1d", &["ssm_conv1d"]),
    ("ssm.A", &["ssm_a"]),
    ("ssm.D", &["ssm_d"]),
    ("ssm.dt_bias", &["ssm_dt.bias"]),
    ("ssm.norm", &["ssm_norm"]),
    ("ssm.out_proj", &["ssm_out"]),
    ("mlp.gate_proj", &["ffn_gate"]),
    ("mlp.up_proj", &["ffn_up"]),
    ("mlp.gate_up_proj", &["ffn_up"]),
    ("mlp.down_proj", &["ffn_down"]),
    ("mlp.gate", &["ffn_gate_inp"]),
    ("router.scale", &["ffn_gate_inp.scale"]),
    ("router.per_expert_scale", &["ffn_down_exps.scale"]),
    ("mlp.experts.gate_proj", &["ffn_gate_exps.weight"]),
    ("mlp.experts.up_proj", &["ffn_up_exps.weight"]),
    ("mlp.experts.gate_up_proj", &["ffn_gate_up_exps.weight"]),
    ("mlp.experts.down_proj", &["ffn_down_exps.weight"]),
    ("mlp.shared_expert_gate", &["ffn_gate_inp_shexp"]),
    ("mlp.shared_expert.gate_proj", &["ffn_gate_shexp"]),
    ("mlp.shared_expert.up_proj", &["ffn_up_shexp"]),
    ("mlp.shared_expert.down_proj", &["ffn_down_shexp"]),
];

/// The names under which a file may store the tensor that the loader calls `name`.
pub(crate) fn candidates(name: &str) -> Vec<String> {
    let layer = name.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.'));
    let (prefix, own) = layer.map_or((String::new(), name), |(layer, own)| (format!("blk.{layer}."), own));
    let find = |own: &str| {
        // The two kinds of recurrence share their names.
        let shared = own.replace("linear_attn.", "ssm.").replace("mamba.", "ssm.");
        NAMES.iter().find(|(known, _)| *known == own || *known == shared).map(|(_, stored)| stored.iter())
    };
    if let Some(stored) = find(own) {
        return stored.map(|stored| format!("{prefix}{stored}")).collect();
    }
    if let Some(stored) = own.strip_suffix("_bias").and_then(find) {
        return stored.map(|stored| format!("{prefix}{}", stored.replace(".weight", ".bias"))).collect();
    }
    let Some((module, part)) = own.rsplit_once('.') else { return Vec::new() };
    find(module).into_iter().flatten().map(|stored| format!("{prefix}{stored}.{part}")).collect()
}

/// Whether a decoder of `layers` layers gives the right results without a stored tensor that it has not asked for.
pub(crate) fn is_spare(stored: &str, layers: usize) -> bool {
    match stored.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) {
        // Later layers predict further tokens. A layer that uses another's KV may still have its own projections.
        Some((layer, own)) => {
            layer.parse().is_ok_and(|layer: usize| layer >= layers)
                || ["attn_k.weight", "attn_v.weight", "attn_k_norm.weight"].contains(&own)
        }
        // These went into the settings.
        None => stored.starts_with("rope_"),
    }
}
