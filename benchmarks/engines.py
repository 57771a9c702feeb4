#!/usr/bin/env python3
"""Races OpenAI-compatible engines on the same work, one at a time. Every figure is a rate, so more is better.

Each engine is NAME='COMMAND', with {port} in the command. It is started afresh in every round, and sent greedy
completions of random token ids, timed here. A cell is the best of the rounds.
"""

import argparse
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from servers import get, healthy, post


class Client:
    def __init__(self, url: str, seed: int) -> None:
        self.url, self.rng, self.model = url, random.Random(seed), get(f"{url}/v1/models")["data"][0]["id"]

    def text(self, tokens: int) -> list[int]:
        return self.rng.choices(range(1000, 30000), k=tokens)

    def complete(self, prompt: list[int], tokens: int) -> None:
        settings = {"model": self.model, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        usage = post(f"{self.url}/v1/completions", {"prompt": prompt, **settings})["usage"]
        if [usage["prompt_tokens"], usage["completion_tokens"]] != [len(prompt), tokens]:
            raise SystemExit(f"{self.url} did other work than {len(prompt)} tokens in and {tokens} out: {usage}")

    def time(self, tokens: int, *prompts: list[int]) -> float:
        """The seconds until all `prompts`, sent at once, have replies of `tokens` tokens."""
        began = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(self.complete, prompts, [tokens] * len(prompts)))
        return time.perf_counter() - began


def burst(client: Client) -> float:
    shared = client.text(2000)
    return 8 / client.time(1, *(shared + client.text(16) for _ in range(8)))


def at_depth(client: Client) -> float:
    """What a cached prompt costs before its first token is timed apart, and left out."""
    context = client.text(4000)
    _, start, whole = (client.time(tokens, context + client.text(1)) for tokens in [1, 1, 65])
    return 64 / (whole - start)


ROWS: dict[str, Callable[[Client], float]] = {
    "prefill512": lambda client: 512 / client.time(1, client.text(512)),
    "prefill2048": lambda client: 2048 / client.time(1, client.text(2048)),
    "decode1": lambda client: 128 / client.time(128, client.text(8)),
    "decode8": lambda client: 8 * 64 / client.time(64, *(client.text(8) for _ in range(8))),
    "burst": burst,
    "depth": at_depth,
}


def race(command: str, rows: list[str], seed: int) -> dict[str, float]:
    began = time.perf_counter()
    with healthy(command) as (url, pid):
        client = Client(url, seed)
        client.time(1, client.text(8))
        rates = {"starts/min": 60 / (time.perf_counter() - began)}
        client.time(8, client.text(128))
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        print(f"{pages / 256:.0f} MiB resident after 144 tokens: {command}", flush=True)
        return rates | {row: ROWS[row](client) for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+", metavar="NAME=COMMAND")
    parser.add_argument("--rows", type=lambda rows: rows.split(","), default=list(ROWS), help=",".join(ROWS))
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    engines = dict(engine.split("=", 1) for engine in args.engines)
    rounds = [
        {name: race(command, args.rows, seed) for name, command in engines.items()} for seed in range(args.rounds)
    ]
    columns = ["starts/min", *args.rows]
    print(" " * 20, *(f"{column:>12}" for column in columns))
    for name in engines:
        print(f"{name:20}", *(f"{max(rates[name][column] for rates in rounds):12.2f}" for column in columns))


if __name__ == "__main__":
    main()
