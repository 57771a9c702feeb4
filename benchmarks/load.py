#!/usr/bin/env python
"""Measures `kvloom route` with many open streams, with a client that reads nothing, and at ten times its capacity.

The workers are fakes in this process: one prompt at a time, at a fixed pace. Linux only.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import resource
import statistics
import time
from collections.abc import AsyncIterator
from pathlib import Path

from servers import WORDS, router_process

PREFILL_SECONDS = 0.02
WORKERS = 2
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"
EVENT = b'data: {"choices":[{"index":0,"delta":{"content":" word"}}]}\n\n'
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Worker:
    """A request's `max_tokens` picks its reply: 1 ends after its prefill, 2 stays open, and 3 never stops writing."""

    def __init__(self) -> None:
        self.free_at = 0.0

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            length = re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
            kind = json.loads(await reader.readexactly(int(length[1])))["max_tokens"] if length else 0
            if kind == 1:
                self.free_at = max(self.free_at, time.monotonic()) + PREFILL_SECONDS
                await asyncio.sleep(self.free_at - time.monotonic())
            writer.write(HEAD + EVENT)
            if kind == 2:
                await reader.read()
            while kind == 3:
                writer.write(EVENT * 1000)
                await writer.drain()
            writer.write(b"data: [DONE]\n\n")


class Router:
    def __init__(self, pid: int, port: int) -> None:
        self.pid, self.port = pid, port

    def mebibytes(self, field: str = "VmRSS") -> float:
        return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) / 1024

    async def send(self, kind: int) -> tuple[int, Connection]:
        """A chat of about 1 KB. Returns at the reply's status, which comes with its first token."""
        messages = [{"role": "user", "content": " ".join(random.choices(WORDS, k=200))}]
        body = json.dumps({"messages": messages, "stream": True, "max_tokens": kind}).encode()
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
        return int((await reader.readline()).split()[1]), (reader, writer)

    async def time(self) -> tuple[int, float]:
        began = time.monotonic()
        status, (_, writer) = await self.send(1)
        writer.close()
        return status, time.monotonic() - began


@contextlib.asynccontextmanager
async def router(binary: str, *flags: str) -> AsyncIterator[Router]:
    servers = [await asyncio.start_server(Worker().answer, "127.0.0.1", 0, backlog=4096) for _ in range(WORKERS)]
    urls = [f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in servers]
    async with router_process(binary, *urls, *flags) as (pid, port):
        yield Router(pid, port)


async def open_streams(target: Router, count: int) -> None:
    streams = [reply for _ in range(count // 100) for reply in await asyncio.gather(*map(target.send, [2] * 100))]
    assert {status for status, _ in streams} == {200}
    print(f"{len(streams)} open streams: {target.mebibytes('VmHWM'):.0f} MiB at the peak")
    for _, (_, writer) in streams:
        writer.close()


async def slow_reader(target: Router) -> None:
    async def usual() -> str:
        times = [(await target.time())[1] for _ in range(100)]
        return f"others' first token {1000 * statistics.median(times):.1f} ms, {target.mebibytes():.1f} MiB"

    print("before a client stops reading:", await usual())
    _, (_, writer) = await target.send(3)
    for _ in range(2):
        await asyncio.sleep(5)
        print("  later:", await usual())
    writer.close()


async def overload(target: Router, seconds: int, deadline: float) -> None:
    capacity, began, sent = WORKERS / PREFILL_SECONDS, time.monotonic(), []
    for number in range(int(10 * capacity * seconds)):
        await asyncio.sleep(began + number / (10 * capacity) - time.monotonic())
        sent.append(asyncio.create_task(target.time()))
    ends = await asyncio.gather(*sent)
    served, shed = ([wait for status, wait in ends if status == wanted] for wanted in (200, 429))
    assert len(served) + len(shed) == len(ends), {status for status, _ in ends}
    share = 1 / capacity / (time.monotonic() - began)
    good = sum(wait <= deadline for wait in served)
    print(f"  served {share * len(served):.0%} of capacity, and {share * good:.0%} within {deadline} s;", end=" ")
    print(f"shed {len(shed)} of {len(ends)}, p99 in {1000 * statistics.quantiles(shed, n=100)[98]:.0f} ms")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="a release build of kvloom")
    parser.add_argument("--streams", type=int, default=10_000)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    async with router(options.binary) as target:
        await open_streams(target, options.streams)
    async with router(options.binary) as target:
        await slow_reader(target)
    for flags in [[], ["--max-queue-time=1s"]]:
        print("at ten times capacity, with", *flags or ["the default queue"])
        async with router(options.binary, *flags) as target:
            await overload(target, seconds=10, deadline=5)


if __name__ == "__main__":
    asyncio.run(main())
