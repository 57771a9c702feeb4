#!/usr/bin/env python3
"""Have transformers write a tiny seeded checkpoint of each model family, with the logits that it computes in float32.

usage: make_tiny_models.py crates/model/tests/data/families    (needs torch and transformers)
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]

SHAPE = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# A name, the model type, what it changes, and the type of the stored weights.
FAMILIES: list[tuple[str, str, dict[str, Any], Any]] = [
    ("llama3", "llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}, torch.bfloat16),
    ("linear", "llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}, torch.float32),
    ("mistral", "mistral", {"sliding_window": 300}, torch.float16),
    ("qwen2", "qwen2", {"tie_word_embeddings": True}, torch.bfloat16),
    ("qwen3", "qwen3", {"head_dim": 32}, torch.bfloat16),
]


def main() -> None:
    for seed, (name, kind, changes, dtype) in enumerate(FAMILIES):
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(kind, **SHAPE, **changes)
        model = transformers.AutoModelForCausalLM.from_config(config)
        tokens = torch.randint(40, (1, 300))
        with torch.no_grad():
            # Gains and biases start out as ones and zeros, which would hide their absence.
            for key, weights in model.named_parameters():
                weights.copy_((torch.randn_like(weights) * 0.25 + ("norm" in key)).bfloat16())
            logits = model(tokens).logits[0, -8:].flatten().tolist()
        folder = Path(sys.argv[1]) / name
        model.to(dtype).save_pretrained(folder, max_shard_size="20KB")
        (folder / "generation_config.json").unlink()
        expected = {"tokens": tokens[0].tolist(), "last_logits": [round(logit, 3) for logit in logits]}
        (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
