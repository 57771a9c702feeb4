#!/usr/bin/env python3
"""How much sooner the first token comes when an engine pulls a prompt's KV from a peer. Needs Linux."""

import argparse
import contextlib
import json
import os
import random
import statistics
import tempfile
import time
from dataclasses import dataclass
from typing import Any

from servers import running, send

# In an idle fleet the default policy would send a prompt back to its holder. This config places it at random instead.
SCATTERING = {
    "apiVersion": "llm-d.ai/v1",
    "kind": "EndpointPickerConfig",
    "plugins": [{"type": "p2p-source-producer"}, {"type": "random-picker"}],
}


@dataclass
class Reply:
    worker: str
    first_token: float
    cached_tokens: int
    choices: list[Any]


def ask(url: str, prompt: list[int]) -> Reply:
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 2}
    sent = time.perf_counter()
    with send(f"{url}/v1/completions", body | {"stream": True, "stream_options": {"include_usage": True}}) as response:
        events = [
            (time.perf_counter() - sent, json.loads(line[6:])) for line in response if line.startswith(b"data: {")
        ]
        worker = response.headers["x-kvloom-worker"]
    cached = events[-1][1]["usage"]["prompt_tokens_details"]["cached_tokens"]
    return Reply(worker, events[0][0], cached, [event["choices"] for _, event in events])


def computed_and_pulled(url: str, tokens: int) -> tuple[Reply, Reply]:
    """Sends a new prompt, and then sends it again until it lands on the other engine."""
    prompt = random.choices(range(1000, 30_000), k=tokens)
    computed = ask(url, prompt)
    while (pulled := ask(url, prompt)).worker == computed.worker:
        pass
    if computed.cached_tokens or pulled.cached_tokens < tokens - 32:
        raise SystemExit(f"{computed.cached_tokens} tokens were cached at first, and {pulled.cached_tokens} pulled")
    if pulled.choices != computed.choices:
        raise SystemExit("the pulled request's tokens or logprobs differ from the cold one's")
    return computed, pulled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kvloom", help="a release build")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000, help="in each prompt")
    parser.add_argument("--pairs", type=int, default=8, help="of first-token times")
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2 or args.pairs < 1 or args.tokens < 128:
        parser.error("needs at least two cores, one pair and 128 tokens")

    with contextlib.ExitStack() as servers:
        config = servers.enter_context(tempfile.NamedTemporaryFile("w"))
        json.dump(SCATTERING, config)
        config.flush()
        engine = [args.kvloom, "engine", args.model, "--threads", "1"]
        engines = [servers.enter_context(running("taskset", "-c", str(core), *engine)) for core in cores[:2]]
        router = servers.enter_context(running(args.kvloom, "route", *engines, "--picker-config", config.name))
        pairs = [computed_and_pulled(router, args.tokens) for _ in range(args.pairs)]

    computed, pulled = ([pair[side].first_token for pair in pairs] for side in (0, 1))
    ratios = [slow / fast for slow, fast in zip(computed, pulled, strict=True)]
    print(f"first token: computed {statistics.median(computed):.3f} s, pulled {statistics.median(pulled):.3f} s")
    spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
    print(f"{statistics.median(ratios):.1f}x sooner (median of {args.pairs} pairs; {spread})")


if __name__ == "__main__":
    main()
