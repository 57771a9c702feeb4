"""The meanings of the metrics that llm-d's dashboards, alerts and autoscalers read."""

import json
import os
import re
import time
from pathlib import Path
from typing import Any

import pytest
from configs import SPLITTING
from programs import MODEL, Picker, Program, eventually, fetch, free_port
from stand_in import IDLE

HELLO = {"model": "m", "prompt": "hello"}
USAGE = {"usage": {"prompt_tokens": 70, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 64}}}
PAUSE = 0.2
PREDICTING = "plugins: [type: latency-scorer]"
PRECISE = "{type: precise-prefix-cache-producer, parameters: {kvEventsConfig: {podDiscoveryConfig: {socketPort: %d}}}}"


def serve(rig: Any, stream: bool, prompt: str = "hello", **headers: str) -> None:
    """One request, whose first chunk and whose last each come after a pause."""
    exchange = rig.ask({**HELLO, "prompt": prompt, "stream": stream}, headers=headers).verdict()
    exchange.body("request_body")
    exchange.respond()
    time.sleep(PAUSE)
    if stream:
        first = b'data: {"choices": [{"text": "a"}]}\n\n'
        exchange.send(response_body={"body": first}).chunks("response_body", len(first))
        time.sleep(PAUSE)
    last = (f"data: {json.dumps(USAGE)}\n\n" if stream else json.dumps(USAGE)).encode()
    exchange.send(response_body={"body": last, "end_of_stream": True}).body("response_body")
    exchange.outbox.put(None)
    list(exchange.replies)


def bounds(picker: Picker, name: str) -> list[float]:
    found = re.findall(rf'^llm_d_epp_{name}_bucket{{.*le="([\d.e-]+)"', fetch(picker.metrics_url).text, re.MULTILINE)
    return sorted(set(map(float, found)))


def test_the_latencies_of_streamed_and_unstreamed_requests(rig: Any) -> None:
    rig = rig()
    serve(rig, stream=False)
    serve(rig, stream=True)

    def read(series: str) -> float:
        return float(rig.picker.metric(f"llm_d_epp_request_{series}"))

    first = {kind: read(f'ttft_seconds_sum.*streaming="{kind}"') for kind in ["false", "true"]}
    assert min(first.values()) >= PAUSE
    assert [read(f"{name}_count") for name in ["streaming_tpot_seconds", "streaming_itl_seconds"]] == [1, 1]
    # Four of the five tokens come after the first, and an unstreamed reply ends with its first byte.
    later = read("duration_seconds_sum") - sum(first.values())
    assert read("streaming_tpot_seconds_sum") == pytest.approx(later / 4, rel=0.1)
    assert read("ntpot_seconds_sum") == pytest.approx(read("duration_seconds_sum") / 5)
    assert read("cached_tokens_sum") == 128
    assert bounds(rig.picker, "request_ttft_seconds")[7:] == [
        0.8,
        1,
        1.25,
        1.5,
        2,
        3,
        4,
        5,
        6,
        8,
        10,
        15,
        20,
        30,
        45,
        60,
        120,
    ]
    assert bounds(rig.picker, "request_streaming_tpot_seconds")[6:11] == [0.06, 0.08, 0.1, 0.125, 0.15]
    assert bounds(rig.picker, "request_output_tokens") == [1, *(2**power for power in range(3, 14))]
    assert rig.picker.metric('llm_d_epp_extproc_streams_total{code="OK"}') == 2
    assert "predicted_ttft_seconds_count" not in fetch(rig.picker.metrics_url).text


def test_a_predictor_shows_its_forecasts_and_the_objectives_that_were_missed(rig: Any) -> None:
    rig = rig(PREDICTING)
    for letter in "abc":
        serve(rig, True, letter * 4000, **{"x-llm-d-slo-ttft-ms": "100", "x-llm-d-slo-tpot-ms": "600000"})

    def mean(name: str) -> float:
        total, count = (rig.picker.metric(f"llm_d_epp_request_{name}_seconds_{part}") for part in ["sum", "count"])
        return float(total / count)

    assert 0.1 < mean("predicted_ttft") / mean("ttft") < 10
    assert 0.1 < mean("predicted_tpot") / mean("streaming_tpot") < 10
    assert [rig.picker.metric(f'llm_d_epp_request_slo_violation_total.*"{kind}"') for kind in ["ttft", "tpot"]] == [
        3,
        0,
    ]


def test_only_endpoints_with_fresh_metrics_are_ready_and_each_fault_is_counted(rig: Any) -> None:
    rig = rig(roles=["decode"] * 2)
    polls = 'llm_d_epp_datalayer_poll_errors_total{source_type="metrics-data-source"}'
    extracts = 'llm_d_epp_datalayer_extract_errors_total.*extractor_type="core-metrics-extractor"'
    rig.workers[0].metrics = IDLE.replace("waiting 0", "waiting 6")
    eventually(lambda: rig.picker.metric("llm_d_epp_average_queue_size") == 3)
    assert [rig.picker.metric(series) for series in ["llm_d_epp_ready_endpoints", extracts]] == [2, 0]
    rig.workers[1].metrics = "other 1\n"
    eventually(lambda: rig.picker.metric("llm_d_epp_average_queue_size") == 6)
    assert rig.picker.metric("llm_d_epp_ready_endpoints") == 1
    assert rig.picker.metric(extracts) > 0
    before = rig.picker.metric(polls)
    rig.workers[0].__exit__()
    eventually(lambda: rig.picker.metric("llm_d_epp_ready_endpoints") == 0)
    assert rig.picker.metric(polls) > before
    rig.list({})
    eventually(lambda: 'stage="decode"' not in fetch(rig.picker.metrics_url).text)
    assert rig.picker.metric('llm_d_epp_flow_control_pool_saturation{inference_pool="file",stage="effective"}') == 1


def test_a_prefill_endpoint_has_the_prompts_tokens_in_flight_until_the_first_token(rig: Any) -> None:
    rig = rig(SPLITTING, ["decode", "prefill"])
    exchange = rig.ask({**HELLO, "prompt": "a" * 4000, "stream": True}).verdict()

    def in_flight() -> list[float]:
        series = 'llm_d_epp_inflight_%s{endpoint_name="pod-%d".*producer_name="inflight-load-producer"'
        return [rig.picker.metric(series % pair) for pair in [("tokens", 1), ("requests", 1), ("requests", 0)]]

    assert in_flight() == [1000, 1, 1]
    exchange.body("request_body")
    exchange.respond()
    exchange.send(response_body={"body": b'data: {"choices": [{"text": "a"}]}\n\n'})
    eventually(lambda: in_flight() == [0, 0, 1])


def test_the_precise_index_counts_a_real_engines_blocks(binary: str, tmp_path: Path) -> None:
    port, listener = free_port(), f"tcp://127.0.0.1:{free_port()}"
    events = {"enable_kv_cache_events": True, "endpoint": listener, "topic": f"kv@127.0.0.1:{port}@{MODEL}"}
    flags = [f"--port={port}", "--threads=1", "--kv-cache-memory=64MiB", f"--kv-events-config={json.dumps(events)}"]
    producer = {"type": "precise-prefix-cache-producer", "parameters": {"kvEventsConfig": {"zmqEndpoint": listener}}}
    config = json.dumps({"apiVersion": "llm-d.ai/v1", "kind": "EndpointPickerConfig", "plugins": [producer]})
    (tmp_path / "pods").write_text(f"endpoints: [{{name: a, address: 127.0.0.1, port: {port}}}]")
    with (
        Picker(binary, f"--endpoints-file={tmp_path / 'pods'}", f"--config-text={config}") as picker,
        Program(binary, "engine", MODEL, *flags) as engine,
    ):
        prompts = ([first] * 40 for first in range(100, 1000))

        def admitted_after_a_request() -> float:
            fetch(f"{engine.url}/v1/completions", {"model": MODEL, "prompt": next(prompts), "max_tokens": 1})
            return float(picker.metric("llm_d_epp_kv_cache_index_admissions_total"))

        # Each prompt fills two blocks.
        assert eventually(admitted_after_a_request) % 2 == 0
        assert picker.metric(f'llm_d_epp_kv_cache_events_messages_received_total.*"127.0.0.1:{port}"') > 0
        eventually(lambda: picker.metric("llm_d_epp_ready_endpoints") == 1)
        assert picker.metric("llm_d_epp_datalayer_extract_errors_total") == 0


def test_a_publisher_that_cannot_be_dialled_is_counted(rig: Any) -> None:
    rig = rig(f"plugins: [{PRECISE % free_port()}]")
    eventually(lambda: rig.picker.metric('llm_d_epp_kv_cache_events_zmq_errors_total.*"connect"') > 0)
    assert rig.picker.metric("llm_d_epp_kv_cache_events_active_subscribers") == 1


@pytest.mark.skipif("KVLOOM_LLM_D" not in os.environ, reason="needs KVLOOM_LLM_D, a checkout of llm-d")
def test_every_series_that_llm_ds_guides_read_is_there(rig: Any) -> None:
    files = [path for path in Path(os.environ["KVLOOM_LLM_D"]).rglob("*") if path.suffix in [".yaml", ".json"]]
    lines = [line for path in files for line in path.read_text().splitlines() if not line.lstrip().startswith("#")]
    wanted = set(re.findall(r"llm_d_epp_\w+", "\n".join(lines)))
    rig = rig(f"plugins: [type: latency-scorer, {PRECISE % free_port()}]")
    for letter in "abc":
        serve(rig, True, letter * 4000)
    rig.route(b"not json")
    found = set(re.findall(r"^(\w+)[{ ]", fetch(rig.picker.metrics_url).text, re.MULTILINE))
    print(len(wanted), "series")
    # Events are applied as they are read, so they have no queue.
    assert wanted and wanted - found <= {"llm_d_epp_kv_cache_events_pool_queue_depth"}
