#!/usr/bin/env python3
"""Races routers before two real engines, with users who each hold a conversation.

Every router gets the same conversations, under a cache salt of its own so that it starts cold.
"""

import argparse
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from servers import WORDS, chat, running_template, two_engines


@dataclass
class Turn:
    pause: float
    text: str
    reply_tokens: int


@dataclass
class Outcome:
    first_token: float
    prompt: int
    cached: int
    output: int


def conversation(rng: random.Random, turns: int, pause: float) -> list[Turn]:
    """Most messages are short, and one in five brings a document."""

    def turn() -> Turn:
        words = rng.randint(250, 600) if rng.random() < 0.2 else rng.randint(10, 60)
        return Turn(rng.expovariate(1 / pause), " ".join(rng.choices(WORDS, k=words)), rng.randint(4, 16))

    return [turn() for _ in range(turns)]


def converse(url: str, salt: str, turns: list[Turn]) -> list[Outcome]:
    messages = [{"role": "system", "content": "You answer questions about weaving, briefly and truthfully."}]
    outcomes = []
    for turn in turns:
        time.sleep(turn.pause)
        messages.append({"role": "user", "content": turn.text})
        options = {"stream": True, "stream_options": {"include_usage": True}, "cache_salt": salt}
        began = time.monotonic()
        with chat(url, {"messages": messages, "max_tokens": turn.reply_tokens, **options}) as response:
            events = [(time.monotonic(), json.loads(line[5:])) for line in response if line.startswith(b"data: {")]
        text = "".join(choice["delta"].get("content") or "" for _, event in events for choice in event["choices"])
        messages.append({"role": "assistant", "content": text})
        usage = events[-1][1]["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        outcomes.append(Outcome(events[0][0] - began, usage["prompt_tokens"], cached, usage["completion_tokens"]))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kvloom", help="the binary")
    parser.add_argument("routers", nargs="+", help="commands with {port}, {worker_urls} and maybe {metrics_port}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--users", type=int, default=8)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--pause", type=float, default=1.0, help="mean seconds before a turn")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    users = [conversation(rng, args.turns, args.pause) for _ in range(args.users)]
    print("  hit  mean s  p90 s  tokens/s  router")
    with two_engines(args.kvloom, args.model, "") as engines:
        # An engine is slow while it first touches its memory, which would count against the first router.
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda engine: converse(engine, "warm-up", [Turn(0, " ".join(WORDS * 50), 8)]), engines))
        for number, router in enumerate(args.routers):
            with running_template(router, engines) as url, ThreadPoolExecutor(len(users)) as pool:
                began = time.monotonic()
                outcomes = [one for user in pool.map(partial(converse, url, f"race{number}"), users) for one in user]
                rate = sum(one.output for one in outcomes) / (time.monotonic() - began)
            hits = sum(one.cached for one in outcomes) / sum(one.prompt for one in outcomes)
            times = [one.first_token for one in outcomes]
            mean, p90 = statistics.fmean(times), statistics.quantiles(times, n=10)[-1]
            print(f"{hits:5.0%} {mean:7.3f} {p90:6.2f} {rate:9.1f}  {router}", flush=True)


if __name__ == "__main__":
    main()
