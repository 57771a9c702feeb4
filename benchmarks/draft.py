#!/usr/bin/env python3
"""The time of one stream with and without a draft model: on chat, and on text that no draft can guess."""

import argparse
import json
import statistics
import time
from typing import Any

from servers import post, running

QUESTIONS = [
    "Why is the sky blue?",
    "Give me some advice for my first job interview.",
    "Write a short story about a lighthouse keeper.",
    "What are the differences between a cat and a dog as pets?",
    "Explain how a hash table works.",
    "Plan a weekend in Lisbon for me.",
    "Write a polite email that asks my landlord to fix the heating.",
    "What caused the French Revolution?",
]
# At a temperature of 2 the reply is noise.
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy chat": {"temperature": 0},
    "chat at 0.7": {"temperature": 0.7, "top_p": 0.9},
    "noise": {"temperature": 2, "ignore_eos": True},
}


def answer(url: str, question: str, settings: dict[str, Any]) -> tuple[str, float]:
    """The reply and its seconds, from the request to the last token."""
    began = time.perf_counter()
    reply = post(f"{url}/v1/chat/completions", {"messages": [{"role": "user", "content": question}], **settings})
    return reply["choices"][0]["message"]["content"], time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("draft", help="the draft model")
    parser.add_argument("engine", nargs="+", help="the command that starts an engine, after --")
    parser.add_argument("--questions", type=int, default=len(QUESTIONS))
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--cases", nargs="+", choices=SAMPLING, default=list(SAMPLING))
    arguments = parser.parse_args()
    flags = ["--speculative-config", json.dumps({"model": arguments.draft})]
    with running(*arguments.engine) as plain, running(*arguments.engine, *flags) as guessing:
        for url in [plain, guessing]:
            answer(url, "Hello!", {"max_tokens": 8})
        for case in arguments.cases:
            ratios = []
            for turn, question in enumerate(QUESTIONS[: arguments.questions]):
                settings = SAMPLING[case] | {"seed": turn, "max_tokens": arguments.max_tokens}
                replies = {url: answer(url, question, settings) for url in [plain, guessing][:: 1 if turn % 2 else -1]}
                if replies[plain][0] != replies[guessing][0]:
                    raise SystemExit(f"the draft changed the reply to {question!r}")
                ratios.append(replies[plain][1] / replies[guessing][1])
            print(f"{case}: {statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
