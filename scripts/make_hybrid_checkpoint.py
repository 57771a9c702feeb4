#!/usr/bin/env python3
"""Write a checkpoint with Qwen3.5-0.8B's shape and seeded weights (1.5 GB), for measuring speed. It has no tokenizer.

usage: make_hybrid_checkpoint.py FOLDER    (needs torch and transformers)
"""

import sys

import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]

SHAPE = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
}


def main() -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **SHAPE)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])


if __name__ == "__main__":
    main()
