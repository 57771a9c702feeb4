"""A worker whose chat replies are a test's to write."""

import json
import queue
import threading

from stand_in import Handler, StandIn

USAGE = {"prompt_tokens": 100, "completion_tokens": 1}


def says(text=None, finish=None, **delta):
    return {"choices": [{"index": 0, "delta": {"content": text, **delta}, "finish_reason": finish}]}


def usage(cached=None):
    details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
    return {"choices": [], "usage": USAGE | details}


class ChatWorker(StandIn):
    def __init__(self, model):
        super().__init__()
        self.RequestHandlerClass, self.model = ChatHandler, model
        self.url = f"http://{self.address}"
        self.replies, self.chats = queue.SimpleQueue(), []
        self.hung_up = threading.Event()

    def will(self, *events, status=200, stalls=False):
        """Writes the next reply. One that `stalls` stays open until its client hangs up."""
        self.replies.put((status, events, stalls))


class ChatHandler(Handler):
    def do_GET(self):
        self.answer(json.dumps({"data": [{"id": self.server.model}]}) if self.path == "/v1/models" else "")

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path != "/v1/chat/completions":
            return self.answer(json.dumps({"tokens": list(range(100)), "prompt": "A line of the prompt.\n" * 50}))
        self.server.chats.append(asked)
        status, events, stalls = self.server.replies.get()
        self.send_response(status)
        self.send_header("content-type", "text/event-stream" if status == 200 else "application/json")
        self.end_headers()
        for event in events:
            self.wfile.write((f"data: {json.dumps(event)}\n\n" if status == 200 else json.dumps(event)).encode())
        if stalls:
            self.rfile.read()
            self.server.hung_up.set()
        elif status == 200:
            self.wfile.write(b"data: [DONE]\n\n")
