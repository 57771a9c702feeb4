#!/usr/bin/env python
"""Measures the CPU that `kvloom epp` spends on a long prompt, and its time to choose among many endpoints.

Long prompts come through a real Envoy; for the rest it plays Envoy's part over gRPC. The workers are stand-ins. Run it
with `.venv/bin/python`, after `scripts/test-tools`.
"""

import argparse
import contextlib
import json
import queue
import random
import re
import resource
import statistics
import subprocess
import tempfile
import threading
import urllib.request
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import grpc
import yaml
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingRequest
from envoy.service.ext_proc.v3.external_processor_pb2_grpc import ExternalProcessorStub
from servers import free_port, post

SCORERS = {"queue-scorer": 2, "kv-cache-utilization-scorer": 2, "prefix-cache-scorer": 3}
LLM_D = {
    "apiVersion": "llm-d.ai/v1",
    "kind": "EndpointPickerConfig",
    "plugins": [{"type": name} for name in SCORERS],
    "schedulingProfiles": [{"name": "p", "plugins": [{"pluginRef": n, "weight": w} for n, w in SCORERS.items()]}],
}
CONFIGS = {"kvloom's policy": "", "llm-d's default scorers": json.dumps(LLM_D)}
ROOT = Path(__file__).parents[1]
RANDOM = random.Random(0)
WORDS = ["".join(RANDOM.choices("abcdefghijklmnopqrstuvwxyz", k=7)) for _ in range(5000)]


def text(size: int) -> str:
    return "\n".join(" ".join(RANDOM.choices(WORDS, k=10)) for _ in range(size // 80))


def chat(*messages: str) -> dict[str, Any]:
    return {"model": "m", "messages": [{"role": "user", "content": message} for message in messages]}


class Worker(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer(
            f"vllm:num_requests_waiting {RANDOM.randrange(4)}\nvllm:kv_cache_usage_perc {RANDOM.random() / 2}\n"
        )

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("content-length", 0)))
        while "transfer-encoding" in self.headers and self.rfile.read(int(self.rfile.readline(), 16) + 2) != b"\r\n":
            pass
        self.answer("{}")

    def answer(self, page: str) -> None:
        self.wfile.write(f"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {len(page)}\r\n\r\n{page}".encode())


def worker() -> int:
    """Returns its port."""
    server = HTTPServer(("127.0.0.1", 0), Worker)
    threading.Thread(target=server.serve_forever, args=[3600], daemon=True).start()
    return server.server_port


class Picker:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        assert process.stderr
        self.pid, log = process.pid, ""
        while "listening on" not in log:
            log += next(process.stderr)
        self.metrics = re.findall(r"metrics are at (\S+)", log)[0]
        self.port = int(log.rsplit(":", 1)[1])
        channel = grpc.insecure_channel(f"127.0.0.1:{self.port}", [("grpc.enable_http_proxy", 0)])
        self.stub = ExternalProcessorStub(channel)

    def ask(self, *messages: str) -> None:
        body = json.dumps(chat(*messages)).encode()
        outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        path = {"headers": [{"key": ":path", "raw_value": b"/v1/chat/completions"}]}
        outbox.put(ProcessingRequest(request_headers={"headers": path}))
        outbox.put(ProcessingRequest(request_body={"body": body, "end_of_stream": True}))
        outbox.put(ProcessingRequest(response_headers={}))
        outbox.put(ProcessingRequest(response_body={"body": b"{}", "end_of_stream": True}))
        outbox.put(None)
        assert list(self.stub.Process(iter(outbox.get, None)))[0].HasField("request_headers")

    def cpu(self) -> float:
        """In seconds, of all its threads, in user and kernel mode."""
        return (
            sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{self.pid}/task").glob("*/schedstat")) / 1e9
        )

    def choosing(self) -> float:
        """In seconds, on the clock, so far."""
        with urllib.request.urlopen(self.metrics) as page:
            return float(re.findall(r"llm_d_epp_scheduler_e2e_duration_seconds_sum (\S+)", page.read().decode())[0])


@contextlib.contextmanager
def picker(binary: str, config: str, endpoints: int) -> Iterator[Picker]:
    with tempfile.NamedTemporaryFile("w") as pods:
        listed = [{"name": f"w{number}", "address": "127.0.0.1", "port": worker()} for number in range(endpoints)]
        json.dump({"endpoints": listed}, pods)
        pods.flush()
        flags = "--host=127.0.0.1 --grpc-port=0 --grpc-health-port=0 --metrics-port=0 --secure-serving=false".split()
        flags += ["--refresh-metrics-interval=1h", f"--endpoints-file={pods.name}", f"--config-text={config}"]
        with subprocess.Popen([binary, "epp", *flags], stderr=subprocess.PIPE, text=True) as process:
            try:
                yield Picker(process)
            finally:
                process.kill()


@contextlib.contextmanager
def envoy(target: Picker) -> Iterator[str]:
    """With the chart's config, less TLS. Yields its URL."""
    config, port = yaml.safe_load((ROOT / "deploy/chart/files/envoy.yaml").read_text()), free_port()
    [listener], [cluster, _] = config["static_resources"]["listeners"], config["static_resources"]["clusters"]
    listener["address"]["socket_address"] = {"address": "127.0.0.1", "port_value": port}
    [endpoint] = cluster["load_assignment"]["endpoints"][0]["lb_endpoints"]
    endpoint["endpoint"]["address"]["socket_address"]["port_value"] = target.port
    del cluster["transport_socket"]
    flags = ["--config-yaml", json.dumps(config), "--concurrency", "1", "--disable-hot-restart"]
    with subprocess.Popen([ROOT / ".tools/bin/envoy", *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr and any("starting workers" in line for line in process.stderr)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def long_prompt(target: Picker, url: str) -> float:
    prompts = [text(400_000) for _ in range(20)]
    before = target.cpu()
    for prompt in prompts:
        post(f"{url}/v1/chat/completions", chat(prompt))
    return (target.cpu() - before) / len(prompts)


def choice(target: Picker, system: str) -> float:
    """Half of the requests are second turns."""
    before = target.choosing()
    for _ in range(100):
        question = text(2000)
        target.ask(system, question)
        target.ask(system, question, text(2000))
    return (target.choosing() - before) / 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="a release build of kvloom")
    binary = parser.parse_args().binary
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for name, config in CONFIGS.items():
        with picker(binary, config, 8) as target, envoy(target) as url:
            rounds = [1e3 * long_prompt(target, url) for _ in range(7)]
        print(f"{name}: {statistics.median(rounds):.2f} ms of CPU for 400 KB ({min(rounds):.2f} to {max(rounds):.2f})")
        with picker(binary, config, 1000) as target:
            system = text(4000)
            rounds = [1e6 * choice(target, system) for _ in range(15)][8:]
        print(f"{name}: {statistics.median(rounds):.0f} µs to choose of 1,000 ({min(rounds):.0f} to {max(rounds):.0f})")


if __name__ == "__main__":
    main()
