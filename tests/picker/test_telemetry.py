"""The picker's `--tracing` and its access log."""

import json
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from otlp import EAGER, Receiver, traceparent
from programs import eventually

ROOT = "POST /v1/completions"


def test_a_request_has_a_line_and_a_span_that_the_workers_spans_hang_from(
    rig: Callable[..., Any], monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    trace, log = uuid.uuid4().hex, tmp_path / "log"
    with Receiver() as receiver:
        for name, value in {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{receiver.grpc_address}", **EAGER}.items():
            monkeypatch.setenv(name, value)
        picker = rig(flags=["--tracing=true", f"--access-log={log}"])
        headers = {":method": "POST", "authorization": "Bearer hushed", **traceparent(trace)}
        exchange = picker.ask({"model": "m", "prompt": "hushed"}, headers=headers).verdict()
        exchange.body("request_body")
        exchange.respond()
        reply = {"choices": [{"text": "hushed"}], "usage": {"prompt_tokens": 5, "completion_tokens": 2}}
        exchange.send(response_body={"body": json.dumps(reply).encode(), "end_of_stream": True}).body("response_body")
        spans = receiver.trace(trace, 2)
        assert picker.route(b"hushed", headers={":method": "POST"}).status == 400
        eventually(lambda: log.read_text().count("\n") == 2)

    assert set(spans) == {ROOT, f"{ROOT} > router.queue"} and spans[ROOT].service == "kvloom-epp"
    assert exchange.headers["traceparent"] == f"00-{trace}-{spans[ROOT].id}-01"
    served, refused = map(json.loads, log.read_text().splitlines())
    expected = {"status": 200, "outcome": "completed", "model": "m", "prompt_tokens": 5, "trace_id": trace}
    assert served | expected == served and picker.addresses[0] in served["worker"]
    assert refused["status"] == 400 and b"hushed" not in receiver.received + log.read_bytes()
