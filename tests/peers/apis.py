"""One question in each API, and what its answer says, streamed or not."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from email.message import Message
from typing import Any

from programs import MODEL, fetch

Json = dict[str, Any]

CHAT, COMPLETIONS, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
GENERATE = "/generate"
APIS = [CHAT, COMPLETIONS, MESSAGES, RESPONSES]
STORY = "The weaver sat at her loom all day, and passed the shuttle to and fro between the threads of the warp. " * 3
NUMBERS = itertools.count(100)


def new_question() -> str:
    """A text of several blocks that no other begins with, whose answer is beyond doubt."""
    return f"{next(NUMBERS)}. {STORY}\nWhat is the capital of France?\nAnswer: The capital of France is"


def body(path: str, text: str, stream: bool = False, tokens: int = 8, temperature: float = 0) -> Json:
    if path == GENERATE:
        sampling = {"temperature": temperature, "max_new_tokens": tokens}
        return {"text": text, "sampling_params": sampling, "stream": stream}
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    messages = [{"role": "user", "content": text}]
    own: Json = {
        CHAT: {"messages": messages, "max_tokens": tokens, **usage},
        COMPLETIONS: {"prompt": text, "max_tokens": tokens, **usage},
        MESSAGES: {"messages": messages, "max_tokens": tokens},
        RESPONSES: {"input": text, "max_output_tokens": tokens},
    }
    return {"model": MODEL, "temperature": temperature, "stream": stream, **own[path]}


@dataclass
class Answer:
    headers: Message = field(repr=False)
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    has_failed: bool = False

    def read(self, reply: str) -> "Answer":
        lines = [line.removeprefix("data: ") for line in reply.splitlines()]
        for event in (json.loads(line) for line in lines if line.startswith("{")):
            # An event of SGLang's own route has all the text so far.
            self.text = event["text"] if "meta_info" in event else self.text + "".join(texts(event))
            if event.get("error"):
                self.has_failed = True
                continue
            holder = event.get("response") or event.get("message") or event
            self.count(holder.get("usage") or holder.get("meta_info") or {})
        return self

    def count(self, usage: Json) -> None:
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or usage
        read, written = (usage.get(f"cache_{kind}_input_tokens") or 0 for kind in ["read", "creation"])
        self.cached_tokens = details.get("cached_tokens") or read or self.cached_tokens
        total = usage.get("prompt_tokens") or (usage.get("input_tokens") or 0) + read + written
        self.prompt_tokens = total or self.prompt_tokens


def texts(event: Json) -> Iterator[str]:
    for choice in event.get("choices", []):
        yield choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""
    for item in [event, *event.get("output", [])]:
        yield from (part["text"] for part in item.get("content") or [])
    if delta := event.get("delta"):
        yield delta if isinstance(delta, str) else delta.get("text", "")


def ask(url: str, path: str, request: Json, headers: dict[str, str] | None = None) -> Answer:
    reply = fetch(url + path, request, headers)
    assert reply.status == 200, reply.text
    return Answer(reply.headers).read(reply.text)
