#!/usr/bin/env python3
"""Measures the CPU that `kvloom route` spends on a request, with the access log off and on.

Two routers stand before the same fake workers, which answer at once, so the router's own work is all there is. They
take turns in short rounds, so that a change in the machine's speed falls on both. Linux only.
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import tempfile

from fake_workers import END_OF_CHUNKS, STREAM_HEAD, read_message
from router_cpu import Router
from servers import WORDS, router_process

USAGE = {"prompt_tokens": 250, "completion_tokens": 20, "prompt_tokens_details": {"cached_tokens": 192}}
WHOLE = json.dumps({"choices": [{"index": 0, "message": {"content": "word " * 20}}], "usage": USAGE}).encode()
TOKEN = b'data: {"choices":[{"index":0,"delta":{"content":" word"}}]}\n\n'
EVENTS = [TOKEN] * 20 + [b"data: %s\n\n" % json.dumps({"choices": [], "usage": USAGE}).encode(), b"data: [DONE]\n\n"]
REPLIES = {
    False: b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(WHOLE), WHOLE),
    True: STREAM_HEAD + b"".join(b"%x\r\n%s\r\n" % (len(event), event) for event in EVENTS) + END_OF_CHUNKS,
}


async def worker(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
        while True:
            _, body = await read_message(reader)
            writer.write(REPLIES[b'"stream": true' in body])


def chat(rng: random.Random, is_streamed: bool) -> bytes:
    """About 1 KB, of which three quarters are one of 32 shared system prompts."""
    system = " ".join(random.Random(rng.randrange(32)).choices(WORDS, k=150))
    question = " ".join(rng.choices(WORDS, k=50))
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return json.dumps({"model": "model", "messages": messages, "stream": is_streamed}).encode()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="a release build of kvloom")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--requests", type=int, default=4000, help="in each round")
    parser.add_argument("--connections", type=int, default=32)
    options, rng = parser.parse_args(), random.Random(0)
    servers = [await asyncio.start_server(worker, "127.0.0.1", 0) for _ in range(2)]
    urls = [f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in servers]
    print("reply             off µs   on µs    rise  quartiles of the rounds' rise")
    for name, is_streamed in [("whole", False), ("20-token stream", True)]:
        with tempfile.NamedTemporaryFile() as log:
            async with (
                router_process(options.binary, *urls) as without,
                router_process(options.binary, *urls, "--access-log", log.name) as with_log,
            ):
                plain, logging = Router(*without), Router(*with_log)
                costs: dict[Router, list[float]] = {plain: [], logging: []}
                for _ in range(1 + options.rounds):
                    bodies = [chat(rng, is_streamed) for _ in range(options.requests)]
                    for target in rng.sample(list(costs), 2):
                        costs[target].append(await target.microseconds_each(bodies, options.connections))
            assert sum(1 for _ in log) == (1 + options.rounds) * options.requests, "the log has lost lines"
        # The first round warms up.
        off, on = costs[plain][1:], costs[logging][1:]
        low, rise, high = statistics.quantiles([after / before - 1 for before, after in zip(off, on, strict=True)])
        times = f"{statistics.median(off):7.1f} {statistics.median(on):7.1f}"
        print(f"{name:16} {times} {rise:+7.1%}  {low:+.1%} to {high:+.1%}", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
