"""Servers on loopback, for the benchmarks."""

import asyncio
import contextlib
import json
import shlex
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import AsyncIterator, Iterator
from http.client import HTTPResponse
from typing import Any

WORDS = "the loom weaves linen by day and wool at night in a hall near river town market with thread".split()
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def send(url: str, body: dict[str, Any]) -> HTTPResponse:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    response: HTTPResponse = OPENER.open(request, timeout=300)
    return response


def post(url: str, body: dict[str, Any]) -> Any:
    with send(url, body) as response:
        return json.load(response)


def get(url: str) -> Any:
    with OPENER.open(url, timeout=300) as response:
        return json.load(response)


def chat(url: str, body: dict[str, object]) -> HTTPResponse:
    return send(f"{url}/v1/chat/completions", {"model": "model", "temperature": 0, "ignore_eos": True, **body})


@contextlib.contextmanager
def running(*command: str) -> Iterator[str]:
    """Starts a kvloom command on a free port and yields its URL."""
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            log = ""
            while "listening on " not in log:
                if not (line := process.stderr.readline()):
                    raise SystemExit(f"{' '.join(command)} did not start:\n{log}")
                log += line
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield log.split("listening on ")[1].strip()
        finally:
            process.kill()


@contextlib.asynccontextmanager
async def router_process(kvloom: str, *arguments: str) -> AsyncIterator[tuple[int, int]]:
    """Starts `kvloom route` without blocking the loop that its workers may run in. Yields its process id and port."""
    process = await asyncio.create_subprocess_exec(kvloom, "route", "--port=0", *arguments, stderr=subprocess.PIPE)
    try:
        assert process.stderr
        await process.stderr.readuntil(b"listening on http://127.0.0.1:")
        yield process.pid, int(await process.stderr.readline())
    finally:
        process.kill()
        await process.wait()


@contextlib.contextmanager
def running_template(template: str, workers: list[str]) -> Iterator[str]:
    """Runs a command with the fields {port}, {metrics_port} and {worker_urls}. Gives its URL once it answers."""
    port = free_port()
    command = template.format(port=port, metrics_port=free_port(), worker_urls=" ".join(workers))
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(shlex.split(command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 120
            while not answers(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"did not start: {command}")
                time.sleep(0.1)
            yield url
        finally:
            process.kill()


@contextlib.contextmanager
def healthy(template: str) -> Iterator[tuple[str, int]]:
    """Runs a command with the field {port}. Gives its URL and its process id as soon as its /health answers."""
    port = free_port()
    command, url = shlex.split(template.replace("{port}", str(port))), f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), OPENER.open(f"{url}/health", timeout=300):
                    break
                time.sleep(0.01)
            else:
                raise SystemExit(f"did not start: {template}")
            yield url, process.pid
        finally:
            process.terminate()


def answers(url: str) -> bool:
    try:
        with chat(url, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def two_engines(kvloom: str, model: str, flags: str) -> Iterator[list[str]]:
    command = f"{kvloom} engine {model} --served-model-name model --threads 1 --port {{port}} {flags}"
    with running_template(command, []) as first, running_template(command, []) as second:
        yield [first, second]
