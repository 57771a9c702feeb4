#!/usr/bin/env python3
"""Races routers on a Mooncake trace or on recorded agent sessions, each before fake workers of its own.

`kvloom bench` sends the load and takes the times. So that a small machine can play a large fleet, prompts, replies and
caches are --shrink times as small, and the clock is --speedup times as fast. Flags and results are at full scale.

A router is a command with the fields {port} and {worker_urls}, and perhaps {metrics_port}, {valkey_url} and an empty
folder {dir}. With a prefix such as `4x `, that many replicas run, and each request goes to one of them at random.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import json
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fake_workers import fake_workers, read_message
from servers import OPENER, free_port, running_template


@dataclass
class Fleet:
    command: str
    routers: list[str]
    workers: list[str]

    def first_token_seconds(self) -> float:
        """The total time that requests have spent in the workers' queues and prefill."""
        pages = (OPENER.open(f"{url}/metrics").read().decode() for url in self.workers)
        return sum(float(re.findall(r"first_token_seconds_sum\S* (\S+)", page)[0]) for page in pages)


@contextlib.contextmanager
def valkey(binary: str) -> Iterator[str]:
    port = free_port()
    command = [binary, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not any("Ready to accept connections" in line for line in process.stdout or []):
                raise SystemExit(f"{binary} did not start")
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.kill()


def start_fleet(stack: contextlib.ExitStack, command: str, options: argparse.Namespace) -> Fleet:
    pace = options.speedup / options.shrink
    workers = stack.enter_context(
        fake_workers(
            f"--workers={options.workers}",
            f"--cache-tokens={options.cache_tokens / options.shrink}",
            f"--prefill-rate={options.prefill_rate * pace}",
            f"--decode-rate={options.decode_rate * pace}",
        )
    )
    replicas, template = re.findall(r"^(?:(\d+)x )?(.*)", command, re.DOTALL)[0]
    template = template.replace("{dir}", stack.enter_context(tempfile.TemporaryDirectory()))
    if "{valkey_url}" in template:
        template = template.replace("{valkey_url}", stack.enter_context(valkey(options.valkey)))
    routers = [stack.enter_context(running_template(template, workers)) for _ in range(int(replicas or 1))]
    return Fleet(command, routers, workers)


async def balance(routers: list[str], reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Passes one request to a random replica. The connection then closes, so the next request is drawn afresh."""
    with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
        head, body = await read_message(reader)
        reply, replica = await asyncio.open_connection("127.0.0.1", random.choice(routers).rpartition(":")[2])
        with contextlib.closing(replica):
            replica.write(head.removesuffix(b"\r\n") + b"connection: close\r\n\r\n" + body)
            while data := await reply.read(1 << 16):
                writer.write(data)


async def bench(kvloom: str, fleet: Fleet, flags: list[str]) -> Any:
    async with await asyncio.start_server(functools.partial(balance, fleet.routers), "127.0.0.1", 0) as balancer:
        url = f"http://127.0.0.1:{balancer.sockets[0].getsockname()[1]}" if fleet.routers[1:] else fleet.routers[0]
        command = [kvloom, "bench", url, "--model=model", "--json", *flags]
        process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
        report, _ = await process.communicate()
    return None if process.returncode else json.loads(report)


def write_trace(path: Path, options: argparse.Namespace) -> None:
    """Writes the chosen rows, with their times stretched to the load."""
    lines = options.data.read_text().splitlines()[options.offset :][: options.requests]
    rows = sorted(map(json.loads, lines), key=lambda row: row["timestamp"])
    # The conversation trace's clock ticks every 3 s. Requests that share a tick are spread evenly up to the next.
    ticks = [(tick, list(group)) for tick, group in itertools.groupby(rows, lambda row: row["timestamp"])]
    if len(ticks) < 2:
        raise SystemExit(f"the chosen rows of {options.data} span no time")
    for (tick, group), (next_tick, _) in itertools.pairwise(ticks):
        for place, row in enumerate(group):
            row["timestamp"] = tick + (next_tick - tick) * place / len(group)
    seconds = sum(row["input_length"] for row in rows) / (options.load * options.workers * options.prefill_rate)
    stretch = 1000 * seconds / (ticks[-1][0] - ticks[0][0])
    path.write_text("\n".join(json.dumps({**row, "timestamp": row["timestamp"] * stretch}) for row in rows))


def figures(report: dict[str, Any], fleet: Fleet, speedup: float) -> dict[str, str]:
    mean, p99, longest = (report[f"ttft_{name}_s"] * speedup for name in ["mean", "p99", "max"])
    common = {"hit rate": f"{report['hit_rate']:.1%}", "errors": str(report["errors"])}
    if "steps_per_minute" in report:
        steps, unserved = report["steps_per_minute"] / speedup, report["agents_unserved"]
        return {"steps a minute": f"{steps:.1f}", "longest wait": f"{longest:.0f} s", "unserved": unserved, **common}
    in_workers = fleet.first_token_seconds() * speedup / report["requests"]
    return {"mean first token": f"{mean:.2f} s", "in workers": f"{in_workers:.2f} s", "p99": f"{p99:.2f} s", **common}


async def race(commands: list[str], flags: list[str], options: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        fleets = [start_fleet(stack, command, options) for command in commands]
        # A router answers once it has found one worker, and may still be checking the others.
        time.sleep(2)
        reports = await asyncio.gather(*(bench(options.kvloom, fleet, flags) for fleet in fleets))
        if not all(reports):
            raise SystemExit("kvloom bench failed")
        for fleet, report in zip(fleets, reports, strict=True):
            row = ", ".join(f"{name} {value}" for name, value in figures(report, fleet, options.speedup).items())
            print(fleet.command, row, *report["error_causes"], sep="\n    ", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    kinds = parser.add_subparsers(dest="kind", required=True)
    trace, agents = (
        kinds.add_parser(kind, formatter_class=argparse.ArgumentDefaultsHelpFormatter) for kind in ["trace", "agents"]
    )
    for kind in trace, agents:
        kind.add_argument("kvloom", help="the binary that sends the load")
        kind.add_argument("data", type=Path, help="the trace, or the sessions")
        kind.add_argument("routers", nargs="+", help="their commands")
        kind.add_argument("--workers", type=int, help="before each router")
        kind.add_argument("--cache-tokens", type=int, default=1_000_000, help="of each worker")
        kind.add_argument("--prefill-rate", type=float, help="uncached tokens a second, on each worker")
        kind.add_argument("--decode-rate", type=float, help="tokens a second, in each reply")
        kind.add_argument("--speedup", type=float, help="of the clock")
        kind.add_argument("--shrink", type=int, default=8, help="divides all lengths")
        kind.add_argument("--seed", type=int, default=1, help="fixes the text, and each agent's sessions")
        kind.add_argument("--at-once", type=int, default=1, help="how many routers run side by side")
        kind.add_argument("--valkey", default="valkey-server", help="the binary to start for {valkey_url}")
    trace.add_argument("--load", type=float, default=1.0, help="prompt tokens over the fleet's prefill capacity")
    trace.add_argument("--offset", type=int, default=0, help="rows to skip")
    trace.add_argument("--requests", type=int, default=4000, help="rows to play")
    trace.set_defaults(workers=8, prefill_rate=20_000, decode_rate=40, speedup=10)
    agents.add_argument("--users", type=int, default=128, help="agents at once")
    agents.add_argument("--warmup", type=float, default=400, help="seconds that are not measured")
    agents.add_argument("--duration", type=float, default=1200, help="seconds that are measured")
    agents.set_defaults(workers=4, prefill_rate=10_000, decode_rate=1 / 0.015, speedup=20)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    flags = [f"--speedup={options.speedup}", f"--shrink={options.shrink}", f"--seed={options.seed}"]
    with tempfile.TemporaryDirectory() as folder:
        if options.kind == "trace":
            write_trace(trace := Path(folder, "trace.jsonl"), options)
            flags += [f"--trace={trace}"]
        else:
            flags += [f"--trace={options.data}", f"--agents={options.users}"]
            flags += [
                f"--warmup={options.warmup / options.speedup}",
                f"--duration={options.duration / options.speedup}",
            ]
        for first in range(0, len(options.routers), options.at_once):
            asyncio.run(race(options.routers[first:][: options.at_once], flags, options))


if __name__ == "__main__":
    main()
