#!/usr/bin/env python3
"""Writes cases for `kvloom compare` from a file in SQuAD's format, such as XQuAD's English one.

A question's documents are its own paragraph and others of the same article, which are the likeliest to mislead, filled
up from other articles and shuffled. With --follow-ups, another question on them has been answered first.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

SYSTEM = "Answer the question from the documents, in a few words."


def case(articles: list[list[Any]], article: list[Any], args: argparse.Namespace, rng: random.Random) -> dict[str, Any]:
    own, *others = rng.sample(article, len(article))
    others += [rng.choice(other) for other in rng.sample(articles, len(articles)) if other is not article]
    paragraphs = [own]
    while len(paragraphs) < 3 or sum(len(paragraph["context"]) for paragraph in paragraphs) < args.characters:
        paragraphs.append(others.pop(0))
    asked = rng.choice(paragraphs[1:])["qas"][0]
    rng.shuffle(paragraphs)
    question = rng.choice(own["qas"])
    return {
        "system": SYSTEM,
        "documents": [paragraph["context"] for paragraph in paragraphs],
        "earlier": [[asked["question"], asked["answers"][0]["text"]]] if args.follow_ups else [],
        "question": question["question"],
        "answers": [answer["text"] for answer in question["answers"]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("squad", type=Path)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--articles", type=int, nargs=2, default=[12, 48], metavar=("FIRST", "END"))
    parser.add_argument("--characters", type=int, default=4000, help="the least in a case's three or more documents")
    parser.add_argument("--follow-ups", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    data = json.loads(args.squad.read_text(encoding="utf-8"))["data"]
    articles, rng = [article["paragraphs"] for article in data[slice(*args.articles)]], random.Random(args.seed)
    cases: dict[str, dict[str, Any]] = {}
    for number in range(100 * args.cases):
        made = case(articles, articles[number % len(articles)], args, rng)
        if len(cases) < args.cases:
            cases.setdefault(made["question"], made)
    print(*map(json.dumps, cases.values()), sep="\n")


if __name__ == "__main__":
    main()
