#!/usr/bin/env python3
"""What splitting prefill from decode costs in first-token time, and what it saves other streams. Needs Linux."""

import argparse
import contextlib
import itertools
import json
import os
import random
import statistics
import threading
import time
import urllib.request
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

from servers import OPENER, running

LONG_PROMPT = 2000
SHORT_PROMPT = 32


def token_times(url: str, prompt: int, length: int, split: bool) -> Generator[float, None, None]:
    """Streams the answer to a prompt that nobody has cached, and yields the seconds from sending to each token."""
    body = {"prompt": random.choices(range(1000, 30_000), k=prompt), "max_tokens": length}
    data = json.dumps(body | {"temperature": 0, "ignore_eos": True, "stream": True, "return_token_ids": True})
    request = urllib.request.Request(f"{url}/v1/completions", data.encode(), {"content-type": "application/json"})
    sent = time.perf_counter()
    with OPENER.open(request) as reply:
        if ("x-kvloom-prefill" in reply.headers) != split:
            raise SystemExit(f"a prompt of {prompt} tokens was {'not ' * split}split")
        for line in reply:
            if line.startswith(b"data: {"):
                now = time.perf_counter() - sent
                yield from (now for _ in json.loads(line[6:])["choices"][0]["token_ids"])


def first_token(url: str, split: bool) -> float:
    return list(token_times(url, LONG_PROMPT, 2, split))[0]


def compare_first_tokens(whole_url: str, split_url: str, pairs: int) -> None:
    whole: list[float] = []
    split: list[float] = []
    for pair in range(pairs):
        turns = [(whole, whole_url), (split, split_url)]
        for times, url in turns if pair % 2 else reversed(turns):
            times.append(first_token(url, url == split_url))
    low, middle, high = statistics.quantiles(after / before - 1 for before, after in zip(whole, split, strict=True))
    print(f"first token: unsplit {statistics.median(whole):.3f} s, split {statistics.median(split):.3f} s")
    print(f"splitting adds {middle:+.1%} (median of {pairs} pairs; quartiles {low:+.1%}, {high:+.1%})")


def p99_gap(url: str, split: bool, streams: int, prompts: int) -> float:
    """Starts `streams` short requests, and keeps them running while long prompts arrive, each as the last one ends."""
    flowing, done = threading.Barrier(streams + 1, timeout=120), threading.Event()

    def stream() -> list[float]:
        gaps: list[float] = []
        while not done.is_set():
            with contextlib.closing(token_times(url, SHORT_PROMPT, 2000, split=False)) as tokens:
                # A stream placed during a long prompt would avoid its worker, and see nothing of it.
                if not gaps:
                    next(tokens)
                    flowing.wait()
                times = itertools.takewhile(lambda _: not done.is_set(), tokens)
                gaps += (after - before for before, after in itertools.pairwise(times))
        return gaps

    with ThreadPoolExecutor(streams) as pool:
        running_streams = [pool.submit(stream) for _ in range(streams)]
        try:
            flowing.wait()
            began = time.perf_counter()
            waits = [first_token(url, split) for _ in range(prompts)]
        finally:
            done.set()
        seconds = time.perf_counter() - began
    gaps = [gap for finished in running_streams for gap in finished.result()]
    p99 = statistics.quantiles(gaps, n=100)[98]
    print(
        f"{'split' if split else 'unsplit'}: gap median {statistics.median(gaps) * 1000:.0f} ms,"
        f" p99 {p99 * 1000:.0f} ms, longest {max(gaps) * 1000:.0f} ms; streams {len(gaps) / seconds:.0f} tokens/s;"
        f" long prompts' first token {statistics.median(waits):.2f} s"
    )
    return p99


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kvloom", help="a release build")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=12, help="of first-token times; 0 leaves that part out")
    parser.add_argument("--streams", type=int, default=4, help="whose gaps are measured")
    parser.add_argument("--prompts", type=int, default=8, help="long ones that arrive meanwhile; 0 leaves that out")
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2 or args.pairs == 1 or args.streams < 1:
        parser.error("needs at least two cores, two pairs and one stream")

    with contextlib.ExitStack() as servers:
        engine = [args.kvloom, "engine", args.model, "--threads", "1"]
        one, other = (servers.enter_context(running("taskset", "-c", str(core), *engine)) for core in cores[:2])
        # The same engine computes the prompt in both cases, so that a slower core cannot pass for overhead.
        alone, split, both = (
            servers.enter_context(running(args.kvloom, "route", *workers))
            for workers in ([one], [other, "--prefill", one], [one, other])
        )
        if args.pairs > 0:
            first_token(split, split=True)
            compare_first_tokens(alone, split, args.pairs)
        if args.prompts > 0:
            unsplit_gap, split_gap = (p99_gap(url, url == split, args.streams, args.prompts) for url in (both, split))
            print(f"p99 gap, split over unsplit: {split_gap / unsplit_gap:.3f}")


if __name__ == "__main__":
    main()
