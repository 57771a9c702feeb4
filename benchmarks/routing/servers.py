"""Servers on loopback, for the routing benchmarks."""

import contextlib
import json
import shlex
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from http.client import HTTPResponse

WORDS = "the loom weaves linen by day and wool at night in a hall near river town market with thread".split()
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def chat(url: str, body: dict[str, object]) -> HTTPResponse:
    data = json.dumps({"model": "model", "temperature": 0, "ignore_eos": True, **body}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", data, {"content-type": "application/json"})
    response: HTTPResponse = OPENER.open(request, timeout=300)
    return response


@contextlib.contextmanager
def running(template: str, workers: list[str]) -> Iterator[str]:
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


def answers(url: str) -> bool:
    try:
        with chat(url, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def two_engines(kvloom: str, model: str, flags: str) -> Iterator[list[str]]:
    command = f"{kvloom} engine {model} --served-model-name model --threads 1 --port {{port}} {flags}"
    with running(command, []) as first, running(command, []) as second:
        yield [first, second]
