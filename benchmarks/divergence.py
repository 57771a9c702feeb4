#!/usr/bin/env python3
"""Mean KL divergence of a quantized model from the same server's bf16 one, on natural text.

Both servers must be running, and may be kvloom or llama.cpp. Each is asked for its 20 likeliest tokens after every
prefix of each text; all other tokens count as one.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

from servers import post

ROOT = Path(__file__).parents[1]


def likeliest(url: str, prefix: list[int], llama: bool) -> dict[int, float]:
    if llama:
        reply = post(f"{url}/completion", {"prompt": prefix, "n_predict": 1, "n_probs": 20, "temperature": 0})
        # It leaves out a token that ends inside a character.
        steps = reply.get("completion_probabilities", [])
        return {entry["id"]: math.exp(entry["logprob"]) for step in steps for entry in step["top_logprobs"]}
    body = {"token_ids": prefix, "sampling_params": {"max_tokens": 1, "logprobs": 20, "temperature": 0}}
    step = post(f"{url}/inference/v1/generate", body)["choices"][0]["logprobs"]["content"][0]
    return {entry["token_id"]: math.exp(entry["logprob"]) for entry in step["top_logprobs"]}


def divergence(exact: dict[int, float], other: dict[int, float]) -> float:
    pairs = [(exact[token], other[token]) for token in exact.keys() & other.keys()]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    return sum(p * math.log(p / q) for p, q in pairs if p > 0 and q > 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bf16", help="its URL")
    parser.add_argument("quantized", help="its URL")
    parser.add_argument("--llama", action="store_true", help="the servers are llama.cpp")
    parser.add_argument("--texts", type=int, default=8)
    arguments = parser.parse_args()
    values = []
    for entry in json.loads((ROOT / "examples/rag/library.json").read_text())[: arguments.texts]:
        tokens = post(f"{arguments.bf16}/tokenize", {"content" if arguments.llama else "prompt": entry["text"]})[
            "tokens"
        ]
        for end in range(1, len(tokens)):
            exact, other = (
                likeliest(url, tokens[:end], arguments.llama) for url in (arguments.bf16, arguments.quantized)
            )
            values += [divergence(exact, other)] if exact and other else []
    error = statistics.stdev(values) / math.sqrt(len(values))
    print(f"mean KL {statistics.mean(values):.5f} ± {error:.5f} nats over {len(values)} positions")


if __name__ == "__main__":
    main()
