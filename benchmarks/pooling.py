#!/usr/bin/env python3
"""Texts a second that a model embeds or reranks in kvloom, ONNX Runtime and llama.cpp, and how far their results agree
with those of sentence-transformers.

The texts are the paragraphs of a file in SQuAD's format. The servers get them over HTTP. ONNX Runtime runs in this
process, in fp32, on a graph that its own optimiser has fused, with the texts sorted by length and at its best batch
size. Needs sentence-transformers, onnx and onnxruntime.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np  # type: ignore[import-not-found]
import onnxruntime  # type: ignore[import-not-found]
import sentence_transformers  # type: ignore[import-not-found]
import torch  # type: ignore[import-not-found]
from onnxruntime.transformers import optimizer  # type: ignore[import-not-found]
from servers import healthy, post

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]


def onnx_session(encoder: Any, folder: str) -> Any:
    class Graph(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.encoder = encoder

        def forward(self, *inputs: Any) -> Any:
            return self.encoder(**dict(zip(INPUTS, inputs, strict=True)))[0]

    encoder.set_attn_implementation("eager")
    path, axes = f"{folder}/model.onnx", {name: {0: "batch", 1: "tokens"} for name in INPUTS}
    sample = tuple(torch.tensor([[1, 1, 1], [1, 1, 0]]) for _ in INPUTS)
    torch.onnx.export(Graph().eval(), sample, path, input_names=INPUTS, dynamic_axes=axes, dynamo=False)
    heads, width = encoder.config.num_attention_heads, encoder.config.hidden_size
    optimizer.optimize_model(path, "bert", heads, width).save_model_to_file(path)
    return onnxruntime.InferenceSession(path)


def by_onnx(session: Any, tokenizer: Any, query: str | None, size: int, texts: list[str]) -> Any:
    order, outputs = np.argsort([len(text) for text in texts]), []
    for first in range(0, len(texts), size):
        batch = [texts[index] for index in order[first : first + size]]
        inputs = tokenizer(*([[query] * len(batch)] if query else []), batch, padding=True, return_tensors="np")
        [output] = session.run(None, {name: inputs[name] for name in INPUTS})
        outputs.extend(output[:, 0] if query else (output * inputs["attention_mask"][..., None]).sum(1))
    return np.array(outputs)[np.argsort(order)]


def by_server(url: str, query: str | None, texts: list[str]) -> Any:
    if not query:
        return np.array([entry["embedding"] for entry in post(f"{url}/v1/embeddings", {"input": texts})["data"]])
    results = post(f"{url}/v1/rerank", {"query": query, "documents": texts})["results"]
    return np.array([result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])])


def report(name: str, run: Callable[[list[str]], Any], texts: list[str], expected: Any) -> None:
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        found = run(texts)
        seconds.append(time.perf_counter() - began)
    lengths = np.linalg.norm(found, axis=-1) * np.linalg.norm(expected, axis=-1)
    gap = f", scores within {np.abs(found - expected).max():.3f}" if found.ndim == 1 else ""
    print(f"{name:20}{len(texts) / min(seconds):8.1f}, cosine {((found * expected).sum(-1) / lengths).min():.5f}{gap}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("squad", type=Path)
    parser.add_argument("model", help="one that pools by the mean, or with --rerank a cross-encoder")
    parser.add_argument("servers", nargs="+", metavar="NAME=COMMAND", help="each with {port} in it")
    parser.add_argument("--rerank", action="store_true")
    parser.add_argument("--texts", type=int, default=128)
    args = parser.parse_args()
    paragraphs = [one for article in json.loads(args.squad.read_bytes())["data"] for one in article["paragraphs"]]
    model = (sentence_transformers.CrossEncoder if args.rerank else sentence_transformers.SentenceTransformer)(
        args.model
    )
    texts = [one["context"] for one in paragraphs if len(model.tokenizer.encode(one["context"])) < 256][: args.texts]
    query = paragraphs[0]["qas"][0]["question"] if args.rerank else None
    expected = model.predict([(query, text) for text in texts]) if query else model.encode(texts)
    with tempfile.TemporaryDirectory() as folder:
        session = onnx_session(model.model if query else model[0].auto_model, folder)
    for size in [1, 8]:
        report(f"ONNX Runtime, by {size}", partial(by_onnx, session, model.tokenizer, query, size), texts, expected)
    del session
    for name, command in (server.split("=", 1) for server in args.servers):
        with healthy(command) as (url, _):
            report(name, partial(by_server, url, query), texts, expected)


if __name__ == "__main__":
    main()
