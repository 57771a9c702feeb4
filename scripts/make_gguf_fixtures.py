#!/usr/bin/env python3
"""Writes the GGUF fixtures with llama.cpp's own code, so that the tests hold kvloom to its conventions.

usage: make_gguf_fixtures.py LLAMA_CPP_CHECKOUT

Each tiny checkpoint that GGUF can describe is converted, without a vocabulary. Each quantized type gets a row of
seeded bytes, and the values that llama.cpp reads from them. Needs the packages that llama.cpp's converter needs.
"""

import importlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np  # type: ignore[import-not-found]

ROOT = Path(__file__).parents[1]
FAMILIES = ROOT / "crates/model/tests/data/families"
CONVERTED = ROOT / "crates/model/tests/data/gguf"
BLOCKS = ROOT / "crates/kernels/tests/data/blocks.json"
NAMES = """gemma3 gemma4 gemma4-moe gpt-oss gpt-oss-mxfp4 granite granite4 granite4-mamba granitemoe lfm2 linear
llama-odd llama3 ministral3 phi3 phi3-long qwen2 qwen3 qwen3-moe-fp8 qwen3.5 qwen3.5-moe smollm3""".split()
# The places of the f16 scales in a block of each type.
SCALES = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q8_0": [0],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    "MXFP4": [],
}


def convert(name: str, gguf: Any, conversion: Any) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(FAMILIES / name, Path(scratch) / name))
        config = json.loads((folder / "config.json").read_text())
        if config["model_type"] == "granitemoehybrid":
            # The converter knows only the names that the published checkpoints have.
            names = {"full_attention": "attention", "linear_attention": "mamba"}
            config["layer_types"] = [names.get(kind, kind) for kind in config["layer_types"]]
            if not config["num_local_experts"]:
                config["num_experts_per_tok"] = 0
            (folder / "config.json").write_text(json.dumps(config))
        # Gemma's converter cuts the embeddings to the size of this vocabulary.
        size = config.get("text_config", config)["vocab_size"]
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * size}, "added_tokens": []}))
        kind = conversion.get_model_class(config["architectures"][0])
        kind.no_mtp = True
        model = kind(folder, gguf.LlamaFileType.MOSTLY_BF16, CONVERTED / f"{name}.gguf")
        model = getattr(model, "impl", model)
        model.set_vocab = lambda: None
        # It takes a side of 1 out of every tensor of LFM2's convolutions, whose published ones have no bias.
        for bias in [name for name in model.model_tensors if name.endswith("conv.conv.bias")]:
            model.model_tensors[bias] = lambda read=model.model_tensors[bias]: read().unsqueeze(1)
        model.write()


def block_row(name: str, gguf: Any) -> dict[str, Any]:
    kind, rng = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (256 // columns, size), dtype=np.uint8)
    for place in SCALES[name]:
        # Small whole numbers keep the file short.
        blocks[:, place : place + 2] = rng.choice([-3, 1, 2, 5], (len(blocks), 1)).astype(np.float16).view(np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = rng.integers(128, 132, len(blocks))
    values = gguf.dequantize(blocks.reshape(1, -1), kind).ravel()
    return {"bytes": blocks.ravel().tolist(), "values": [int(value) for value in values]}


def main() -> None:
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    gguf, conversion = importlib.import_module("gguf"), importlib.import_module("conversion")
    rows = (f"{json.dumps(name)}:{json.dumps(block_row(name, gguf), separators=(',', ':'))}" for name in SCALES)
    BLOCKS.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    for name in NAMES:
        convert(name, gguf, conversion)


if __name__ == "__main__":
    main()
