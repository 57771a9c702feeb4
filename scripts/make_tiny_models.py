#!/usr/bin/env python3
"""Have transformers write a tiny seeded checkpoint of each model family, with the logits that it computes in float32.

usage: make_tiny_models.py crates/model/tests/data/families [--variant N] [NAME...]    (needs torch and transformers)

A variant has other seeds and other, odder, shapes, and is saved under the names that transformers uses in memory if N
is even.
"""

import argparse
import copy
import json
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch  # type: ignore[import-not-found]
import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]
from transformers.integrations import mxfp4  # type: ignore[import-not-found]

Json = dict[str, Any]

VOCAB = 40
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@dataclass
class Family:
    """One checkpoint: a model type, and what it changes in SHAPE."""

    name: str
    kind: str
    changes: Json = field(default_factory=dict)
    dtype: Any = torch.bfloat16
    # The model type and settings of the multimodal model that it is the text half of.
    wrapper: tuple[str, Json] | None = None
    # Settings to write over the saved config, as the hub spells them. Those that are None are removed.
    respell: Json = field(default_factory=dict)
    # Quantizes the saved tensors and leaves the model with the values that they then stand for.
    quantize: Callable[[Any, Json], Json] | None = None
    tokens: int = 300
    # The standard deviation of the weights.
    spread: float = 0.18
    shard_size: str = "1GB"


def to_mxfp4(model: Any, tensors: Json) -> Json:
    for name, weights in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, columns, rows = weights.shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(122, 125, blocks.shape[:-1], dtype=torch.uint8)
            weights.copy_(mxfp4.convert_moe_packed_tensors(blocks, scales))
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            del tensors[name]
    return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def to_fp8(model: Any, tensors: Json, block: list[int] | None = None) -> Json:
    for name, weights in model.named_parameters():
        if "vision" not in name and name.endswith("_proj.weight"):
            stored = next(key for key in tensors if "vision" not in key and key.endswith(name[name.find("layers.") :]))
            rows, columns = block or weights.shape
            scales = (1 + torch.rand(-(-weights.shape[0] // rows), -(-weights.shape[1] // columns))) / 200
            spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
            spread = spread[: weights.shape[0], : weights.shape[1]]
            tensors[stored] = (weights / spread).to(torch.float8_e4m3fn)
            tensors[f"{stored}_scale_inv"] = scales if block else scales[0, 0]
            weights.copy_(tensors[stored].float() * spread)
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}


def rope(kind: str, theta: float = 1e4, **settings: Any) -> Json:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


def layers(*types: str) -> Json:
    return {"num_hidden_layers": len(types), "layer_types": list(types)}


LLAMA3 = rope("llama3", 500.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA3["rope_parameters"]["original_max_position_embeddings"] = 64
YARN = {"factor": 32.0, "original_max_position_embeddings": 128}
GRANITE = {"embedding_multiplier": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.15, "logits_scaling": 1.5}
GRANITE_EXPERTS = GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3}
MAMBA = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 12, "mamba_chunk_size": 32}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 12, "linear_value_head_dim": 20}
QWEN3_5 = DELTA | layers(LINEAR, FULL, LINEAR) | {"head_dim": 32}
QWEN3_5_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
GEMMA3 = layers(SLIDING, FULL, SLIDING) | {"head_dim": 16, "sliding_window": 40, "query_pre_attn_scalar": 24}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 50, "vocab_size_per_layer_input": VOCAB}
GPT_OSS = {"head_dim": 16, "sliding_window": 24, "num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
PHI = {"max_position_embeddings": 16384, "partial_rotary_factor": 0.75}
LONG_ROPE: Json = {"short_factor": [1, 1.1, 1.3, 1.6, 2, 2.5], "long_factor": [1.2, 2, 3, 5, 8, 13]}
MINISTRAL = rope("yarn", **YARN, mscale=1.0, mscale_all_dim=0.5, llama_4_scaling_beta=0.4) | {"head_dim": 16}
SHARDED: Json = {"spread": 0.25, "shard_size": "20KB"}

FAMILIES = [
    Family("llama3", "llama", LLAMA3 | {"tie_word_embeddings": True}, **SHARDED),
    Family("linear", "llama", rope("linear", factor=4.0), torch.float32, **SHARDED),
    Family("mistral", "mistral", {"sliding_window": 300}, torch.float16, **SHARDED),
    Family("qwen2", "qwen2", {"tie_word_embeddings": True}, **SHARDED),
    Family("qwen3", "qwen3", {"head_dim": 32}, **SHARDED),
    Family("llama-odd", "llama", {"hidden_size": 42, "head_dim": 10, "attention_bias": True, "mlp_bias": True}),
    Family("mistral-sliding", "mistral", {"sliding_window": 70}),
    Family(
        "qwen2-sliding",
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1} | rope("yarn", **YARN),
        respell={"layer_types": None},
    ),
    Family("smollm3", "smollm3", {"num_hidden_layers": 3, "no_rope_layer_interval": 2}),
    Family("granite", "granite", GRANITE),
    Family("granitemoe", "granitemoe", GRANITE_EXPERTS),
    Family(
        "granite4",
        "granitemoehybrid",
        GRANITE
        | MAMBA
        | layers(FULL, FULL)
        | {"num_local_experts": 0, "shared_intermediate_size": 40, "position_embedding_type": "rope"},
        respell={"layer_types": ["attention", "attention"], "rope_parameters": None, "rope_theta": 300},
    ),
    Family(
        "granite4-mamba",
        "granitemoehybrid",
        GRANITE_EXPERTS
        | MAMBA
        | layers(LINEAR, FULL, LINEAR)
        | {"shared_intermediate_size": 20, "position_embedding_type": "nope", "mamba_proj_bias": True},
        respell={"layer_types": ["mamba", "attention", "mamba"]},
    ),
    Family("qwen3-moe", "qwen3_moe", QWEN_EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    Family(
        "qwen3-moe-fp8",
        "qwen3_moe",
        QWEN_EXPERTS | {"norm_topk_prob": True},
        quantize=lambda model, tensors: to_fp8(model, tensors, [12, 20]),
    ),
    Family(
        "phi3",
        "phi3",
        PHI,
        respell={"rope_parameters": None, "rope_theta": 1e4, "rope_scaling": {"type": "longrope", **LONG_ROPE}},
    ),
    Family(
        "phi3-long",
        "phi3",
        PHI | rope("longrope", **LONG_ROPE) | {"sliding_window": 100, "original_max_position_embeddings": 1024},
        tokens=1100,
    ),
    Family(
        "ministral3",
        "ministral3",
        MINISTRAL,
        wrapper=("mistral3", {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 8, "patch_size": 2}}),
        quantize=to_fp8,
    ),
    Family("gemma3", "gemma3_text", GEMMA3 | {"final_logit_softcapping": 4.0}),
    Family(
        "gemma3-multimodal",
        "gemma3_text",
        GEMMA3,
        wrapper=("gemma3", {"vision_config": VISION | {"image_size": 4, "patch_size": 2}, "mm_tokens_per_image": 4}),
        respell={
            "layer_types": None,
            "rope_parameters": None,
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 100.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    Family(
        "gemma4",
        "gemma4_text",
        GEMMA4
        | layers(SLIDING, FULL, SLIDING, SLIDING, FULL)
        | {"hidden_size_per_layer_input": 12, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    Family(
        "gemma4-moe",
        "gemma4_text",
        GEMMA4
        | layers(SLIDING, FULL)
        | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 4.0, "attention_k_eq_v": True}
        | {"num_key_value_heads": 2, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 3, "moe_intermediate_size": 20},
        wrapper=("gemma4", {}),
        respell={"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1},
    ),
    Family(
        "lfm2",
        "lfm2",
        layers("conv", FULL, "conv") | {"conv_bias": True, "block_multiple_of": 8, "intermediate_size": 50},
        respell={"layer_types": None, "full_attn_idxs": [1], "intermediate_size": None, "block_ff_dim": 50},
    ),
    Family("qwen3.5", "qwen3_5_text", QWEN3_5),
    Family(
        "qwen3.5-moe",
        "qwen3_5_moe_text",
        QWEN3_5 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 28},
        wrapper=("qwen3_5_moe", {"vision_config": QWEN3_5_VISION | {"patch_size": 2, "num_position_embeddings": 4}}),
    ),
    Family("gpt-oss", "gpt_oss", GPT_OSS | rope("yarn", **YARN, truncate=False)),
    Family("gpt-oss-mxfp4", "gpt_oss", GPT_OSS | {"intermediate_size": 64}, quantize=to_mxfp4),
]


def other_shape(family: Family, settings: Json, rng: random.Random) -> Json:
    """Return sizes to put in place of the family's own, where nothing else depends on them."""
    heads = rng.choice([2, 4, 6])
    sizes = {"num_attention_heads": heads, "num_key_value_heads": rng.choice([1, 2])}
    sizes["hidden_size"] = heads * (16 if family.kind == "phi3" else rng.choice([8, 12, 20]))
    if family.quantize is to_mxfp4:
        sizes["hidden_size"] = 96
    else:
        sizes["intermediate_size"] = rng.randrange(17, 70)
    choices = {
        "head_dim": [8, 24, 64, 256],
        "global_head_dim": [24, 512],
        "sliding_window": [1, 5, 16, 129, 257],
        "moe_intermediate_size": [7, 32, 50],
        "hidden_size_per_layer_input": [8, 16, 35],
        "linear_key_head_dim": [8, 32, 35],
        "linear_value_head_dim": [8, 32, 35],
        "mamba_d_state": [4, 16, 35],
        "mamba_n_groups": [1, 4],
    }
    sizes |= {key: rng.choice(values) for key, values in choices.items() if settings.get(key)}
    kernels = {"lfm2": "conv_L_cache", "granitemoehybrid": "mamba_d_conv", "qwen3_5_text": "linear_conv_kernel_dim"}
    if family.kind in kernels:
        sizes[kernels[family.kind]] = rng.choice([2, 3, 5])
    fixed = set(family.respell) | ({"intermediate_size"} if "block_ff_dim" in family.respell else set())
    return {key: size for key, size in sizes.items() if key not in fixed}


def build(family: Family, settings: Json) -> Any:
    config = transformers.AutoConfig.for_model(family.kind, **copy.deepcopy(settings))
    if family.wrapper is None:
        return transformers.AutoModelForCausalLM.from_config(config)
    config = transformers.AutoConfig.for_model(family.wrapper[0], text_config=config, **family.wrapper[1])
    return transformers.AutoModelForImageTextToText.from_config(config)


def seed_weights(model: Any, family: Family) -> None:
    """Gains, biases and scales start out as ones and zeros, which would hide their absence."""
    scalars = [(key, buffer) for key, buffer in model.named_buffers() if key.endswith("layer_scalar")]
    for key, weights in [*model.named_parameters(), *scalars]:
        # Wide matrices get smaller weights, so that every shape has activations of about the same size.
        spread = family.spread * (min(1.0, 64 / weights.shape[-1]) ** 0.5 if weights.dim() > 1 else 1.0)
        values = torch.randn_like(weights) * spread + bool((weights == 1).all())
        if key.endswith("A_log"):
            values = torch.linspace(-5, -1.5, len(weights))
        elif key.endswith("linear_attn.norm.weight"):
            values /= 2
        elif key.endswith("embed_tokens.weight") and family.kind.startswith("qwen3_5"):
            # With a weak residual, the normalised recurrence magnifies rounding until it hides real mistakes.
            values *= 5
        elif key.endswith("sinks"):
            values += 4
        elif key.endswith("q_norm.weight") and family.kind == "gemma4_text":
            values /= len(weights) ** 0.5
        weights.copy_(values.bfloat16())


def write(family: Family, folder: Path, seed: int, variant: int) -> None:
    torch.manual_seed(seed)
    settings = SHAPE | family.changes
    if variant:
        settings |= other_shape(family, settings, random.Random(seed))
    model = build(family, settings)
    tokens = torch.randint(VOCAB, (1, family.tokens))
    seed_weights(model, family)
    shutil.rmtree(folder, ignore_errors=True)
    copy.deepcopy(model).to(family.dtype).save_pretrained(
        folder,
        max_shard_size=family.shard_size,
        save_original_format=variant % 2 == 1 or not variant or family.quantize is not None,
    )
    (folder / "generation_config.json").unlink()

    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text |= family.respell
    for key in [key for key, value in family.respell.items() if value is None]:
        del text[key]
    if family.quantize:
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        config["quantization_config"] = family.quantize(model, tensors)
        safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    if not family.quantize:
        model = type(model).from_pretrained(folder, dtype=torch.float32)

    model.set_experts_implementation("eager")
    logits = model.eval()(input_ids=tokens, use_cache=False).logits[0, -8:].flatten().tolist()
    expected = {"tokens": tokens[0].tolist(), "last_logits": [round(logit, 3) for logit in logits]}
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--variant", type=int, default=0)
    arguments = parser.parse_intermixed_args()
    for index, family in enumerate(FAMILIES):
        if family.name in arguments.names or not arguments.names:
            with torch.no_grad():
                write(family, arguments.folder / family.name, 1000 * arguments.variant + index, arguments.variant)


if __name__ == "__main__":
    main()
