#!/usr/bin/env python3
"""Counts the prompt tokens that real engines compute for the same conversations, with and without a rolling restart."""

import argparse
import contextlib
import random
import subprocess
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from routers import Outcome, conversation, converse
from servers import OPENER, free_port, running


class Engine:
    """An engine that keeps its port when it is restarted."""

    def __init__(self, command: list[str]) -> None:
        port = free_port()
        self.url, self.command = f"http://127.0.0.1:{port}", [*command, "--port", str(port)]
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self.command, stderr=subprocess.DEVNULL)
        while self.process.poll() is None:
            with contextlib.suppress(OSError), OPENER.open(f"{self.url}/health"):
                return
            time.sleep(0.1)
        raise SystemExit(f"did not start: {' '.join(self.command)}")

    def close(self) -> None:
        self.process.kill()


def restart_in_turn(engines: list[Engine], users: list[Future[list[Outcome]]], gap: float) -> None:
    for engine in engines:
        time.sleep(gap)
        engine.process.terminate()
        engine.process.wait()
        engine.start()
    if all(user.done() for user in users):
        raise SystemExit("the conversations ended before the restarts; give more --turns")


def computed_tokens(args: argparse.Namespace, restarts: bool, router_flags: list[str]) -> int:
    """Any request that fails ends the run."""
    rng = random.Random(args.seed)
    command = [args.kvloom, "engine", args.model, "--served-model-name", "model", "--threads", "1"]
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(contextlib.closing(Engine(command))) for _ in range(args.workers)]
        url = stack.enter_context(running(args.kvloom, "route", *(engine.url for engine in engines), *router_flags))
        pool = stack.enter_context(ThreadPoolExecutor(args.users))
        talk = partial(converse, url, "restarts")
        users = [pool.submit(talk, conversation(rng, args.turns, args.pause)) for _ in range(args.users)]
        if restarts:
            restart_in_turn(engines, users, args.gap)
        return sum(turn.prompt - turn.cached for user in users for turn in user.result())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kvloom", help="the binary")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--users", type=int, default=8)
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument("--pause", type=float, default=1.0, help="mean seconds before a turn")
    parser.add_argument("--gap", type=float, default=6.0, help="seconds before each restart")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    quiet = computed_tokens(args, False, [])
    print(f"{'quiet':32} {quiet:7} tokens computed", flush=True)
    for name, flags in [("restarted", []), ("restarted, with --no-pulls", ["--no-pulls"])]:
        tokens = computed_tokens(args, True, flags)
        print(f"{name:32} {tokens:7} {tokens / quiet - 1:+.1%}", flush=True)


if __name__ == "__main__":
    main()
