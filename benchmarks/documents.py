#!/usr/bin/env python3
"""Counts the tokens that two real engines compute for retrieval traffic, with and without a router that counts spans.

Each question brings a few documents of one topic, in any order. The engines find them by a separator. One router is
told of it, and the other matches prefixes alone.
"""

import argparse
import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from servers import WORDS, chat, running_template, two_engines

SEPARATOR = "@@@"


def questions(args: argparse.Namespace) -> list[str]:
    rng = random.Random(args.seed)
    topics = [[" ".join(rng.choices(WORDS, k=args.words)) for _ in range(args.documents)] for _ in range(args.topics)]
    retrieved = (rng.sample(rng.choice(topics), args.retrieve) for _ in range(args.requests))
    return [SEPARATOR.join(["", *documents, f"What is item {number}?"]) for number, documents in enumerate(retrieved)]


def computed_tokens(args: argparse.Namespace, router_flags: str) -> int:
    flags = f"--auto-spans {SEPARATOR} --kv-cache-memory {args.kv_cache_memory} --max-model-len 512"
    router = f"{args.kvloom} route --port {{port}} {{worker_urls}} {router_flags}"
    total = 0
    with two_engines(args.kvloom, args.model, flags) as engines, running_template(router, engines) as url:
        for question in questions(args):
            with chat(url, {"messages": [{"role": "user", "content": question}], "max_tokens": 1}) as response:
                usage = json.load(response)["usage"]
            total += usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kvloom", help="the binary")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kv-cache-memory", default="48MiB")
    parser.add_argument("--topics", type=int, default=6)
    parser.add_argument("--documents", type=int, default=8, help="in each topic")
    parser.add_argument("--words", type=int, default=50, help="in each document")
    parser.add_argument("--retrieve", type=int, default=4, help="documents for each question")
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with ThreadPoolExecutor() as pool:
        prefixes, spans = pool.map(partial(computed_tokens, args), ["", f"--auto-spans {SEPARATOR}"])
    print(f"computed {prefixes} tokens by prefixes and {spans} by documents: {1 - spans / prefixes:.0%} fewer")


if __name__ == "__main__":
    main()
