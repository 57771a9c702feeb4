"""A worker that computes nothing: its metrics are a test's to set, and its answer is what it was asked."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

IDLE = "vllm:num_requests_waiting 0\nvllm:num_requests_running 0\nvllm:kv_cache_usage_perc 0\n"


class StandIn(ThreadingHTTPServer):
    def __init__(self, host="127.0.0.1", port=0, metrics=""):
        super().__init__((host, port), Handler)
        self.metrics, self.address = metrics, f"{host}:{self.server_port}"
        # While it is cleared, requests wait.
        self.gate = threading.Event()
        self.gate.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, *_):
        """Its callers are killed in mid-sentence."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(self.server.metrics if self.path == "/metrics" else "{}")

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        size = "transfer-encoding" in self.headers
        while size:
            size = int(self.rfile.readline(), 16)
            body += self.rfile.read(size + 2)[:size]
        asked = json.loads(body)
        self.server.gate.wait()
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = {"model": asked["model"], "as": asked["model"], "by": self.server.address, "headers": headers}
        self.answer(json.dumps(reply))

    def answer(self, text):
        self.send_response(200)
        self.send_header("content-length", len(text.encode()))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
