#!/usr/bin/env python3
"""Measures the CPU that routers spend on a chat request, before fake workers that answer at once.

The routers are pinned to one CPU, and the client and the workers to another. Routers take turns in short rounds, so
that a change in the machine's speed falls on all. Three quarters of a request is one of 32 shared conversations, and
the rest is new. Linux only.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from fake_workers import CHAT, fake_workers, read_message
from servers import WORDS, running_template

HEAD = (
    f"POST {CHAT} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n".encode()
)


class Router:
    def __init__(self, pid: int, port: int) -> None:
        self.pid, self.port = pid, port

    def cpu_seconds(self) -> float:
        """Of all its threads, those that have ended too, in user and in kernel mode."""
        # The id that clock_getcpuclockid(3) gives, which Python does not wrap.
        return time.clock_gettime(~self.pid << 3 | 2)

    def peak_mib(self) -> float:
        return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) / 1024

    async def converse(self, bodies: list[bytes]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with contextlib.closing(writer):
            for body in bodies:
                writer.write(HEAD % len(body) + body)
                head, _ = await read_message(reader)
                assert head.startswith(b"HTTP/1.1 200"), head

    async def microseconds_each(self, bodies: list[bytes], connections: int) -> float:
        before = self.cpu_seconds()
        await asyncio.gather(*(self.converse(bodies[first::connections]) for first in range(connections)))
        # Some work, such as writing a log, comes after the last reply.
        await asyncio.sleep(0.05)
        return 1e6 * (self.cpu_seconds() - before) / len(bodies)


@contextlib.contextmanager
def pinned_router(template: str, workers: list[str], cpu: int) -> Iterator[Router]:
    with tempfile.NamedTemporaryFile("r") as pid:
        wrapper = f"""sh -c 'echo $$ > "$0"; exec "$@"' {pid.name} taskset --cpu-list {cpu}"""
        with running_template(f"{wrapper} {template}", workers) as url:
            yield Router(int(pid.read()), int(url.rpartition(":")[2]))


def chats(size: int) -> Iterator[bytes]:
    """Endless requests of about `size` bytes, whose texts have line breaks and quotes to escape."""
    rng = random.Random(0)

    def text(length: int) -> str:
        return " ".join(rng.choices([*WORDS, '"so"\n'], k=length // 4))[:length]

    def request(system: str) -> bytes:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": f"NONCE {text(size // 4)}"}]
        return json.dumps({"model": "model", "messages": messages}).encode()

    conversations = [request(text(size * 3 // 4)) for _ in range(32)]
    while True:
        yield rng.choice(conversations).replace(b"NONCE", rng.randbytes(8).hex().encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routers", nargs="+", help="commands with {port}, {worker_urls} and maybe {metrics_port}")
    parser.add_argument("--kilobytes", type=int, nargs="+", default=[1, 32, 400], help="the sizes of requests")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=3000, help="in a round, or as many as make 100 MB")
    parser.add_argument("--connections", type=int, default=16)
    options, cpus = parser.parse_args(), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cpus)})
    print("   KB  median µs  least    most  peak MiB  router")
    for kilobytes in options.kilobytes:
        with fake_workers("--instant") as workers, contextlib.ExitStack() as stack:
            routers = [stack.enter_context(pinned_router(one, workers, min(cpus))) for one in options.routers]
            costs: dict[Router, list[float]] = {router: [] for router in routers}
            requests = chats(kilobytes * 1024)
            for _ in range(1 + options.rounds):
                bodies = [next(requests) for _ in range(min(options.requests, 100_000 // kilobytes))]
                for router in random.sample(routers, len(routers)):
                    costs[router].append(asyncio.run(router.microseconds_each(bodies, options.connections)))
            for router, command in zip(routers, options.routers, strict=True):
                # The first round warms up.
                rounds = costs[router][1:]
                times = f"{statistics.median(rounds):10.0f} {min(rounds):6.0f} {max(rounds):7.0f}"
                print(f"{kilobytes:5} {times} {router.peak_mib():9.0f}  {command}", flush=True)


if __name__ == "__main__":
    main()
