"""Starts programs on loopback, and talks to them."""

import http.client
import json
import re
import socket
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[1]
PATIENCE = 300


def eventually(condition):
    """Returns the first true value of `condition`, which may fail to connect until then."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        try:
            if value := condition():
                return value
        except (OSError, http.client.HTTPException, grpc.RpcError):
            pass
        time.sleep(0.05)
    raise TimeoutError(condition)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def fetch(url, body=None, headers=None):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=PATIENCE)
    try:
        payload = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = {"content-type": "application/json", **(headers or {})}
        connection.request("GET" if body is None else "POST", parts.path, payload, headers)
        response = connection.getresponse()
        return SimpleNamespace(status=response.status, headers=response.headers, text=response.read().decode())
    finally:
        connection.close()


def total(page, series):
    """The sum of the samples whose lines match the start of the pattern `series`."""
    return sum(float(value) for value in re.findall(rf"^{series}.* (\S+)$", page, re.MULTILINE))


class Program:
    """Leaving its `with` block kills it. Its log shows if a test fails."""

    def __init__(self, *command, env=None):
        self.command, self.log = [str(part) for part in command], []
        self.process = subprocess.Popen(self.command, stderr=subprocess.PIPE, text=True, env=env)
        self.reader = threading.Thread(target=lambda: self.log.extend(self.process.stderr), daemon=True)
        self.reader.start()

    def says(self, pattern):
        def found():
            is_running = self.reader.is_alive()
            match = re.search(pattern, "".join(self.log))
            assert match or is_running, "".join(self.log)
            return match

        return eventually(found)

    @property
    def url(self):
        return self.says(r"listening on (\S+)")[1]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        print(*self.command[:2], "said:\n", *self.log[-15:])


class Picker(Program):
    def __init__(self, binary, *flags, env=None):
        ports = ["--grpc-port=0", "--grpc-health-port=0", "--metrics-port=0"]
        super().__init__(binary, "epp", "--host=127.0.0.1", *ports, *flags, env=env)

    @property
    def address(self):
        return urlsplit(self.url).netloc

    @property
    def health_address(self):
        return self.says(r"health checks are at http://(\S+)")[1]

    @property
    def metrics_url(self):
        return self.says(r"metrics are at (\S+)")[1]

    @property
    def pages(self):
        return self.metrics_url.removesuffix("/metrics")

    def metric(self, series, token=None):
        return total(fetch(self.metrics_url, headers=token and {"authorization": f"Bearer {token}"}).text, series)

    def health(self, service=""):
        with open_channel(self.health_address) as channel:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        return health_pb2.HealthCheckResponse.ServingStatus.Name(answer.status)


def open_channel(address):
    return grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])
