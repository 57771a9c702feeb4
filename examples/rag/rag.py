#!/usr/bin/env python3
"""Answer questions from a small library, reusing each document's KV wherever it lands in the prompt.

The library is fiction; its texts and answers are model-written and model-labelled. Start `kvloom serve` first.
"""

import argparse
import json
import random
import re
import time
import urllib.request
from pathlib import Path
from typing import Any

LIBRARY = json.loads(Path(__file__).with_name("library.json").read_text())
SYSTEM = "Answer the question using only the documents. Reply with one short sentence."
RETRIEVED = 8


def post(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def retrieve(question: str) -> list[str]:
    """The documents that share most words with the question, in an order of their own for each question."""
    words = set(re.findall(r"\w{4,}", question.lower()))
    texts = sorted((entry["text"] for entry in LIBRARY), key=lambda text: -sum(word in text.lower() for word in words))
    return random.Random(question).sample(texts[:RETRIEVED], RETRIEVED)


def span(document: str) -> str:
    """Nothing is put between spans, so each brings its own separator."""
    return f"{document}\n\n"


def ask(url: str, question: str) -> None:
    parts: list[dict[str, Any]] = [{"type": "text", "text": span(text), "span": True} for text in retrieve(question)]
    parts.append({"type": "text", "text": f"Question: {question}"})
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": parts}]
    began = time.monotonic()
    reply = post(f"{url}/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 40})
    usage = reply["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    print(f"{question}\n  {reply['choices'][0]['message']['content']}")
    print(f"  [{cached} of {usage['prompt_tokens']} prompt tokens reused, {time.monotonic() - began:.1f} s]")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=[entry["questions"][0]["question"] for entry in LIBRARY[::3]])
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--cases", action="store_true", help="print every question as a case for `kvloom compare`")
    arguments = parser.parse_args()
    if arguments.cases:
        for case in (case for entry in LIBRARY for case in entry["questions"]):
            print(json.dumps({"system": SYSTEM, "documents": retrieve(case["question"]), **case}))
        return
    post(f"{arguments.url}/kvloom/spans", {"spans": [span(entry["text"]) for entry in LIBRARY]})
    for question in arguments.questions:
        ask(arguments.url, question)


if __name__ == "__main__":
    main()
