#!/usr/bin/env python3
"""Decode speed with and without prompt lookup, on replies that copy from the prompt and on replies that do not."""

import argparse
import json
import statistics
import time
from pathlib import Path

from servers import post, running

TEXTS = [entry["text"] for entry in json.loads((Path(__file__).parents[1] / "examples/rag/library.json").read_text())]
PROMPTS = {
    "copying": [f"{text}\n\nHere is the same text again:\n\n{text[:30]}" for text in TEXTS[:4]],
    "free": ["Once upon a time,", "The history of glass began", "def parse(line):", "To repair a bicycle tyre, first"],
}


def decode(url: str, prompt: str, seed: int | None) -> tuple[str, float]:
    """The reply and its seconds, the prompt being cached. Free text is sampled: greedy text soon repeats itself."""
    body = {"prompt": prompt, "temperature": 0 if seed is None else 0.8, "seed": seed, "ignore_eos": True}
    post(f"{url}/v1/completions", body | {"max_tokens": 1})
    began = time.perf_counter()
    text = post(f"{url}/v1/completions", body | {"max_tokens": 72})["choices"][0]["text"]
    return text, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", nargs="+", help="the command that starts an engine, after --")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    lookup = ["--speculative-config", '{"method": "ngram"}']
    with running(*arguments.engine) as plain, running(*arguments.engine, *lookup) as guessing:
        for name, prompts in PROMPTS.items():
            ratios = []
            for turn, prompt in enumerate(prompts * arguments.rounds):
                urls = [plain, guessing][:: 1 if turn // len(prompts) % 2 else -1]
                replies = {url: decode(url, prompt, turn if name == "free" else None) for url in urls}
                if replies[plain][0] != replies[guessing][0]:
                    raise SystemExit(f"guessing changed the reply to {prompt!r}")
                ratios.append(replies[plain][1] / replies[guessing][1])
            low, middle, high = statistics.quantiles(ratios)
            print(f"{name}: {middle:.2f} times as fast (quartiles {low:.2f}, {high:.2f})")


if __name__ == "__main__":
    main()
