"""A split request is one connected trace through each HTTP face. `tests/picker` has the picker's part."""

import signal
import socket
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path

import pytest
from operating import CHAT, SMALL, FakeWorker, chat, kvloom, lines, picked, post
from otlp import EAGER, Receiver, traceparent
from programs import MODEL, Program

ROOT = f"POST {CHAT}"


def split_trace(root: str, engine: str) -> set[str]:
    """`engine` is the span that an engine has for a request of its own, if it has one."""
    prefill, decode = (f"{root} > leg.{stage}" for stage in ("prefill", "decode"))
    steps = {prefill: ["queue", "prefill"], decode: ["pull_kv", "queue", "prefill", "decode"]}
    in_engines = {f"{leg}{engine} > engine.{step}" for leg in steps for step in steps[leg]}
    return {root, prefill, decode, prefill + engine, decode + engine, *in_engines}


@pytest.fixture(scope="module")
def receiver() -> Iterator[Receiver]:
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def engines(binary: str, receiver: Receiver) -> Iterator[list[Program]]:
    command = ["engine", *SMALL, f"--otlp-traces-endpoint=http://{receiver.http_address}/v1/traces"]
    with kvloom(binary, *command, **EAGER) as prefill, kvloom(binary, *command, **EAGER) as decode:
        yield [prefill, decode]


def request() -> dict[str, object]:
    return chat(model=MODEL, max_tokens=3, ignore_eos=True, cache_salt=f"hushed{uuid.uuid4()}")


def test_the_router(binary: str, receiver: Receiver, engines: list[Program], tmp_path: Path) -> None:
    prefill, decode = (engine.url for engine in engines)
    flags = ["--prefill", prefill, "--min-split-tokens=0", "--api-key=hushed", "--access-log", tmp_path / "log"]
    to_receiver = f"--otlp-traces-endpoint=grpc://{receiver.grpc_address}"
    with kvloom(binary, "route", decode, *flags, to_receiver, **EAGER) as router:
        post(
            router.url + CHAT,
            request() | {"stream": True, "stream_options": {"include_usage": True}},
            x_api_key="hushed",
        )
        [line] = lines(tmp_path / "log", 1)
        expected = split_trace(ROOT, f" > {ROOT}") | {f"{ROOT} > router.queue"}
        spans = receiver.trace(line["trace_id"], len(expected))

    assert set(spans) == expected and not any(span.is_error for span in spans.values())
    root, leg = spans[ROOT], spans[f"{ROOT} > leg.prefill"]
    assert (root.service, root.parent, leg.attributes["kvloom.worker"]) == ("kvloom-route", "", prefill)
    names = "kvloom.tenant gen_ai.request.model gen_ai.usage.input_tokens gen_ai.usage.output_tokens"
    assert picked(root.attributes, names) == ("key-1", MODEL, line["prompt_tokens"], 3)
    computed, decoded = (spans[f"{ROOT} > leg.{stage} > {ROOT} > engine.{stage}"] for stage in ("prefill", "decode"))
    assert root.start < leg.start < computed.start < computed.end < decoded.start < decoded.end < root.end
    assert computed.service == "kvloom-engine" and b"hushed" not in receiver.received


def test_the_sidecar(binary: str, receiver: Receiver, engines: list[Program], tmp_path: Path) -> None:
    prefill, decode = (engine.url.removeprefix("http://") for engine in engines)
    flags = ["--host=127.0.0.1", "--secure-proxy=false", f"--model-server-port={decode.split(':')[1]}", "--tracing"]
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{receiver.grpc_address}", "OTEL_SERVICE_NAME": "own"}
    trace, expected = uuid.uuid4().hex, split_trace(ROOT, f" > {ROOT}")
    with kvloom(binary, "sidecar", *flags, "--access-log", tmp_path / "log", **environment, **EAGER) as sidecar:
        sidecar.says("listening on")
        sidecar.process.send_signal(signal.SIGHUP)
        post(sidecar.url + CHAT, request(), x_prefiller_host_port=prefill, **traceparent(trace))
        spans = receiver.trace(trace, len(expected))
        assert picked(lines(tmp_path / "log", 1)[0], "model completion_tokens trace_id") == (MODEL, 3, trace)
    assert set(spans) == expected and spans[ROOT].service == "own"


def test_the_coordinator(binary: str, receiver: Receiver, engines: list[Program], tmp_path: Path) -> None:
    config, trace = tmp_path / "coordinator.yaml", uuid.uuid4().hex
    pipeline = "{kv_connector: kv-nixl, steps: [{type: prefill}, {type: decode}]}"
    config.write_text(f"gateway: {{address: '{engines[0].url}'}}\npipeline: {pipeline}")
    flags = ["--host=127.0.0.1", "--metrics-port=0", "--secure-serving=false", "--access-log", tmp_path / "log"]
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.http_address, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
    expected = split_trace(ROOT, f" > {ROOT}")
    with kvloom(binary, "coordinator", "--config", config, *flags, "--tracing", **environment, **EAGER) as coordinator:
        post(coordinator.url + CHAT, request(), **traceparent(trace))
        spans = receiver.trace(trace, len(expected))
        assert picked(lines(tmp_path / "log", 1)[0], "model completion_tokens trace_id") == (MODEL, 3, trace)
    assert set(spans) == expected and spans[ROOT].service == "kvloom-coordinator"


def test_serve_sends_its_last_spans_as_it_stops(binary: str, receiver: Receiver) -> None:
    trace, flags = uuid.uuid4().hex, ["--prefill=1", "--min-split-tokens=0"]
    to_receiver = f"--otlp-traces-endpoint=http://{receiver.http_address}"
    with kvloom(binary, "serve", *SMALL, *flags, to_receiver, OTEL_BSP_SCHEDULE_DELAY="3600000") as server:
        post(server.url + CHAT, request(), **traceparent(trace))
        server.process.terminate()
        assert server.process.wait() == 0
    assert set(receiver.trace(trace, 0)) == split_trace(ROOT, "") | {f"{ROOT} > router.queue"}


def test_a_clients_sampling_decision_is_kept(binary: str, receiver: Receiver) -> None:
    skipped, sampled = uuid.uuid4().hex, uuid.uuid4().hex
    to_receiver = f"--otlp-traces-endpoint=grpc://{receiver.grpc_address}"
    with FakeWorker() as worker, kvloom(binary, "route", worker.url, to_receiver, **EAGER) as router:
        post(router.url + CHAT, chat(), **traceparent(skipped, is_sampled=False))
        post(router.url + CHAT, chat(), tracestate="vendor=1", **traceparent(sampled))
        leg = receiver.trace(sampled, 3)[f"{ROOT} > leg.decode"]
    first, second = (headers for _, headers, _ in worker.requests)
    assert first["traceparent"].split("-")[1::2] == [skipped, "00"] and not receiver.trace(skipped, 0)
    assert (second["traceparent"], second["tracestate"]) == (f"00-{sampled}-{leg.id}-01", "vendor=1")


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_a_receiver_that_never_answers_holds_up_neither_requests_nor_the_exit(binary: str, scheme: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as silent, FakeWorker() as worker:
        to_silent = f"--otlp-traces-endpoint={scheme}://127.0.0.1:{silent.getsockname()[1]}"
        with kvloom(binary, "route", worker.url, to_silent, OTEL_EXPORTER_OTLP_TIMEOUT="3600000", **EAGER) as router:
            assert {post(router.url + CHAT, chat()).status for _ in range(100)} == {200}
            router.process.terminate()
            assert router.process.wait(60) == 0


def test_an_endpoint_must_be_a_url(binary: str) -> None:
    failed = subprocess.run([binary, "route", "--otlp-traces-endpoint=collector"], capture_output=True, text=True)
    assert failed.returncode == 2 and "grpc://HOST:4317" in failed.stderr
