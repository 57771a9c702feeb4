#!/usr/bin/env python3
"""Time to first token in a tool loop whose calls are long, on each of some servers in turn."""

import argparse
import json
import random
import statistics
import time
from typing import Any, NamedTuple

from servers import WORDS, running_template, send

TOPICS = "looms rivers markets wool bridges bread lighthouses bees trains orchards clocks harbours".split()
CONTENT = {"type": "string", "minLength": 400, "maxLength": 500}
PARAMETERS = {
    "type": "object",
    "properties": {"path": {"type": "string", "maxLength": 30}, "content": CONTENT},
    "required": ["path", "content"],
    "additionalProperties": False,
}
TOOL = {"name": "write_file", "description": "Writes text to a file.", "parameters": PARAMETERS}


class Step(NamedTuple):
    first_token_seconds: float
    computed_tokens: int
    call_tokens: int


def request(topic: str) -> str:
    return f"Write one paragraph about {topic} to {topic}.txt."


def call(url: str, messages: list[dict[str, Any]]) -> tuple[Step, dict[str, Any]]:
    """Streams one forced call. The first event with a choice marks the first token."""
    body = {
        "model": "model",
        "messages": messages,
        "tools": [{"type": "function", "function": TOOL}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
        "max_tokens": 600,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    began, first, arguments, call_id = time.perf_counter(), 0.0, "", ""
    with send(f"{url}/v1/chat/completions", body) as response:
        for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            for choice in event["choices"]:
                first = first or time.perf_counter() - began
                for delta in choice["delta"].get("tool_calls") or []:
                    call_id = delta.get("id") or call_id
                    arguments += delta["function"].get("arguments") or ""
    if not json.loads(arguments or "{}").get("content"):
        raise SystemExit(f"{url} made no whole call: {arguments!r}")
    usage = event["usage"]
    computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    made = {"id": call_id, "type": "function", "function": {"name": TOOL["name"], "arguments": arguments}}
    return Step(first, computed, usage["completion_tokens"]), made


def loop(url: str, steps: int, result_words: int) -> list[Step]:
    """Each result is sent as soon as its call has ended, so the server has no idle time."""
    rng, measured = random.Random(0), []
    messages: list[dict[str, Any]] = [{"role": "user", "content": request(TOPICS[0])}]
    for number in range(1, steps + 1):
        step, made = call(url, messages)
        measured.append(step)
        log = " ".join(rng.choices(WORDS, k=result_words))
        result = f"Saved. {log}\n{request(TOPICS[number % len(TOPICS)])}"
        messages.append({"role": "assistant", "content": None, "tool_calls": [made]})
        messages.append({"role": "tool", "tool_call_id": made["id"], "content": result})
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="NAME=COMMAND", help="serves a model named `model` on {port}")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--result-words", type=int, default=0, help="the words that a tool prints, beyond one line")
    arguments = parser.parse_args()
    print("From the second step on: mean first token (ms), prompt tokens computed, tokens in a call")
    for name, command in (server.split("=", 1) for server in arguments.servers):
        with running_template(command, []) as url:
            later = loop(url, arguments.steps, arguments.result_words)[1:]
        seconds, computed, generated = (statistics.mean(column) for column in zip(*later, strict=True))
        print(f"{name:20} {seconds * 1000:8.0f} {computed:8.1f} {generated:8.1f}", flush=True)


if __name__ == "__main__":
    main()
