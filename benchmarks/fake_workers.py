#!/usr/bin/env python3
"""Fake vLLM workers, for racing routers. Prints their URLs on one line, and serves until it is killed.

A word is a token. Each worker has an LRU prefix cache, and one first-come queue that prefills the uncached tokens of
one prompt at a time. Decoding takes a fixed time a token and slows nothing else, and a stream carries only the first
token and the last. Workers also serve vLLM's health, model list, metrics and tokenizer, but no KV events.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import json
import re
import subprocess
import sys
import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

BLOCK_TOKENS = 16
CHAT = "/v1/chat/completions"
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
END_OF_CHUNKS = b"0\r\n\r\n"
TOKEN_IDS: defaultdict[str, int] = defaultdict(itertools.count().__next__)


async def read_message(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    """The head and the body of an HTTP request or reply. A chunked body keeps its framing."""
    head = await reader.readuntil(b"\r\n\r\n")
    if b"chunked" in head:
        return head, await reader.readuntil(b"\r\n" + END_OF_CHUNKS)
    length = re.search(rb"content-length: (\d+)", head.lower())
    return head, await reader.readexactly(int(length[1]) if length else 0)


def whole(content: str | dict[str, Any], status: str = "200 OK") -> bytes:
    kind, text = ("text/plain", content) if isinstance(content, str) else ("application/json", json.dumps(content))
    return f"HTTP/1.1 {status}\r\ncontent-type: {kind}\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode()


def chunk(*events: str) -> bytes:
    data = "".join(f"data: {event}\n\n" for event in events).encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


def completion(kind: str, choices: list[dict[str, Any]], **rest: object) -> dict[str, Any]:
    return {"id": "chat", "object": kind, "created": 0, "model": "model", "choices": choices, **rest}


def token_event(finish_reason: str | None) -> str:
    choice = {"index": 0, "delta": {"content": " the"}, "finish_reason": finish_reason}
    return json.dumps(completion("chat.completion.chunk", [choice]))


def unstreamed(prompt_tokens: int) -> bytes:
    choice = {"index": 0, "message": {"role": "assistant", "content": " the"}, "finish_reason": "length"}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 1, "total_tokens": prompt_tokens + 1}
    return whole(completion("chat.completion", [choice], usage=usage))


def words(request: dict[str, Any]) -> list[str]:
    return " ".join(message["content"] for message in request.get("messages", [])).split()


@functools.lru_cache(maxsize=64)
def tokenized(body: bytes, field: str) -> bytes:
    """Cached, because vllm-router asks every worker for each prompt's tokens."""
    ids = list(map(TOKEN_IDS.__getitem__, words(json.loads(body))))
    return whole({field: ids, "count": len(ids)})


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.blocks: OrderedDict[int, None] = OrderedDict()

    def admit(self, prompt: list[str] | list[int]) -> tuple[list[int], int, list[int]]:
        """Stores a prompt. Returns its blocks' hashes, how many of them were held, and the hashes that it evicted.

        The least recently used blocks are evicted first, and a prompt's tail before its head.
        """
        pieces = zip(*[iter(prompt)] * BLOCK_TOKENS, strict=False)
        hashes = list(itertools.accumulate(pieces, lambda last, piece: hash((last, piece)), initial=0))[1:]
        held = sum(1 for _ in itertools.takewhile(self.blocks.__contains__, hashes))
        for block in reversed(hashes):
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        return hashes, held, [self.blocks.popitem(last=False)[0] for _ in range(len(self.blocks) - self.capacity)]


class Worker:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.cache = PrefixCache(int(options.cache_tokens) // BLOCK_TOKENS)
        self.prefill_ends = 0.0
        # When the prefill of each unfinished request starts, and its prompt's length.
        self.requests: list[tuple[float, int]] = []
        self.first_token_seconds = 0.0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            while True:
                head, body = await read_message(reader)
                path = head.split(maxsplit=2)[1].decode()
                if path != CHAT:
                    writer.write(self.page(path, body))
                elif not self.options.instant and (request := json.loads(body)).get("stream"):
                    await self.generate(request, writer)
                else:
                    writer.write(unstreamed(len(body) // 4))

    async def generate(self, request: dict[str, Any], writer: asyncio.StreamWriter) -> None:
        arrival, prompt, output = time.monotonic(), words(request), request["max_tokens"]
        # The queue keeps the order of arrival, so the cache is now as this prompt's prefill will find it.
        cached = min(self.cache.admit(prompt)[1] * BLOCK_TOKENS, len(prompt) - 1)
        start = max(arrival, self.prefill_ends)
        first_token = self.prefill_ends = start + (len(prompt) - cached) / self.options.prefill_rate
        self.first_token_seconds += first_token - arrival
        self.requests.append((start, len(prompt)))
        writer.write(STREAM_HEAD)
        await asyncio.sleep(first_token - time.monotonic())
        writer.write(chunk(token_event(None)))
        await asyncio.sleep(first_token + (output - 1) / self.options.decode_rate - time.monotonic())
        usage = {"prompt_tokens": len(prompt), "completion_tokens": output, "total_tokens": len(prompt) + output}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        last = json.dumps(completion("chat.completion.chunk", [], usage=usage))
        writer.write(chunk(token_event("length"), last, "[DONE]") + END_OF_CHUNKS)
        self.requests.remove((start, len(prompt)))

    def page(self, path: str, body: bytes) -> bytes:
        match path.removeprefix(CHAT):
            case "/health":
                return whole("")
            case "/v1/models":
                return whole({"object": "list", "data": [{"id": "model", "object": "model", "owned_by": "vllm"}]})
            case "/metrics":
                return whole(self.metrics())
            case "/tokenize":
                return tokenized(body, "tokens")
            case "/render":
                return tokenized(body, "token_ids")
        return whole("", "404 Not Found")

    def metrics(self) -> str:
        now, blocks = time.monotonic(), self.cache.capacity
        running = [tokens for start, tokens in self.requests if start <= now]
        values = {
            "num_requests_running": len(running),
            "num_requests_waiting": len(self.requests) - len(running),
            "kv_cache_usage_perc": min(1, sum(running) / (blocks * BLOCK_TOKENS)),
            "time_to_first_token_seconds_sum": self.first_token_seconds,
        }
        lines = "".join(f'vllm:{name}{{model_name="model"}} {value}\n' for name, value in values.items())
        return f'{lines}vllm:cache_config_info{{block_size="{BLOCK_TOKENS}",num_gpu_blocks="{blocks}"}} 1\n'


@contextlib.contextmanager
def fake_workers(*flags: str) -> Iterator[list[str]]:
    """Runs this file in a process of its own, and yields the workers' URLs."""
    with subprocess.Popen([sys.executable, __file__, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            if not (urls := process.stdout.readline().split()):
                raise SystemExit("the fake workers did not start")
            yield urls
        finally:
            process.kill()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--cache-tokens", type=float, default=1e6, help="of each worker")
    parser.add_argument("--prefill-rate", type=float, default=20_000, help="uncached tokens a second, on each worker")
    parser.add_argument("--decode-rate", type=float, default=40, help="tokens a second, in each reply")
    parser.add_argument("--instant", action="store_true", help="answer at once, unstreamed, and cache nothing")
    options = parser.parse_args()
    servers = [await asyncio.start_server(Worker(options).serve, "127.0.0.1", 0) for _ in range(options.workers)]
    print(*(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in servers), flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
