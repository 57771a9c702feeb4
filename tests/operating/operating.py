"""What the tests of logs, keys, traces and CORS share."""

import contextlib
import http.client
import json
import os
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from programs import MODEL, PATIENCE, Program, eventually

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SMALL = [MODEL, "--threads=1", "--kv-cache-memory=128MiB"]
USAGE = {"prompt_tokens": 30, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 16}}
TOKEN = b'data: {"choices":[{"index":0,"delta":{"content":"hushed"}}]}\n\n'
Json = dict[str, Any]


def kvloom(binary: str, *arguments: object, **environment: str) -> Program:
    return Program(binary, *arguments, "--port=0", env=os.environ | environment)


@contextlib.contextmanager
def sent(
    method: str, url: str, body: Json | bytes | None = None, **headers: str
) -> Iterator[http.client.HTTPConnection]:
    """Leaving the block hangs up. An underscore in a header's name stands for a hyphen."""
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=PATIENCE)) as connection:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        payload = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, url.split(parts.netloc, 1)[1], payload, named)
        yield connection


class Reply:
    def __init__(self, method: str, url: str, body: Json | bytes | None = None, **headers: str) -> None:
        with sent(method, url, body, **headers) as connection:
            response = connection.getresponse()
            self.status, self.headers, self.text = response.status, response.headers, response.read().decode()

    @property
    def json(self) -> Json:
        return json.loads(self.text)

    @property
    def cached(self) -> int:
        return self.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def post(url: str, body: Json | bytes = b"", **headers: str) -> Reply:
    return Reply("POST", url, body, **headers)


def chat(**fields: object) -> Json:
    return {"messages": [{"role": "user", "content": "hushed words of a long question " * 8}], **fields}


def lines(log: Path, count: int) -> list[Json]:
    """Waits for the log to have `count` lines."""
    eventually(lambda: log.read_text().count("\n") >= count)
    return [json.loads(line) for line in log.read_text().splitlines()]


def picked(line: Json, names: str) -> tuple[Any, ...]:
    return tuple(line[name] for name in names.split())


class FakeWorker(ThreadingHTTPServer):
    """A request's `act` says how it behaves: `hang` before the reply, `stall` or `die` in the middle of a stream."""

    def __init__(self, reset_path: str = "/reset_prefix_cache") -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.reset_path = f"http://127.0.0.1:{self.server_port}", reset_path
        self.requests: list[tuple[str, Any, Json]] = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    server: FakeWorker

    def do_GET(self) -> None:
        self.begin(200, "application/json")
        self.wfile.write(b"{}")

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        self.server.requests.append((self.path, self.headers, body))
        if not body:
            self.begin(200 if self.path == self.server.reset_path else 404, "text/plain")
        elif body.get("act") == "hang":
            self.rfile.read()
        elif not body.get("stream"):
            self.begin(200, "application/json")
            self.wfile.write(json.dumps({"choices": [{"text": "hushed"}], "usage": USAGE}).encode())
        else:
            self.begin(200, "text/event-stream")
            self.wfile.write(TOKEN * 3)
            if body.get("act") == "stall":
                self.rfile.read()
            elif body.get("act") != "die":
                usage = b"data: %s\n\n" % json.dumps({"choices": [], "usage": USAGE}).encode()
                self.wfile.write(usage * ("stream_options" in body) + b"data: [DONE]\n\n")

    def begin(self, status: int, kind: str) -> None:
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("access-control-allow-origin", "*")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass
