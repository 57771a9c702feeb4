import json
import re
import signal
import socket
import ssl
import uuid

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from programs import ROOT, Picker, eventually, fetch, open_channel

HELLO = {"model": "m", "prompt": "hello"}
ROUTING = [
    "x-llm-d-prefiller-host-port",
    "x-llm-d-encoder-hosts-ports",
    "x-llm-d-kv-cache-source-host-port",
    "x-prefiller-host-port",
    "x-encoder-hosts-ports",
    "x-data-parallel-host-port",
    "x-kv-cache-source-host-port",
    "x-kvloom-prefix",
]
SUBSET = "x-gateway-destination-endpoint-subset"
ONE_AT_A_TIME = """featureGates: [flowControl]
plugins: [{type: concurrency-detector, parameters: {maxConcurrency: 1}}]
flowControl: {saturationDetector: {pluginRef: concurrency-detector}, maxRequests: 1}"""


def test_a_long_body_comes_back_byte_for_byte_after_the_destination(rig):
    rig = rig()
    body = b'{"z": 1.50, "model":"m", "prompt": "' + "é".encode() * 200_000 + b'"}'
    exchange = rig.ask(body, headers=dict.fromkeys(ROUTING, "127.0.0.1:1")).verdict()
    assert exchange.destination == rig.addresses[0]
    assert exchange.metadata == {"envoy.lb": {"x-gateway-destination-endpoint": rig.addresses[0]}}
    assert exchange.common.clear_route_cache
    assert sorted(exchange.common.header_mutation.remove_headers) == sorted(ROUTING)
    assert int(exchange.headers["content-length"]) == len(body)
    assert uuid.UUID(exchange.headers["x-request-id"]).version == 4
    chunks = exchange.chunks("request_body")
    assert b"".join(chunk.body for chunk in chunks) == body
    assert max(len(chunk.body) for chunk in chunks) == 62_000


def test_trailers_end_either_body(rig):
    body = json.dumps(HELLO).encode()
    exchange = rig().ask(body, trailers=True).verdict()
    assert not exchange.chunks("request_body", len(body))[-1].end_of_stream
    assert next(exchange.replies).HasField("request_trailers")
    assert exchange.respond() == {"x-went-into-resp-headers": "true"}
    exchange.send(response_body={"body": b"ab"}).send(response_body={"body": b"c"}).send(response_trailers={})
    assert [(chunk.body, chunk.end_of_stream) for chunk in exchange.chunks("response_body", 3)] == [(b"abc", False)]
    assert next(exchange.replies).HasField("response_trailers")


def test_a_stream_is_echoed_at_once_and_counted(rig):
    rig = rig()
    eventually(lambda: rig.picker.metric("llm_d_epp_ready_endpoints") == 1)
    exchange = rig.ask({**HELLO, "model": 'a"\nb', "stream": True}).verdict()
    exchange.body("request_body")
    exchange.respond()
    for chunk in [b"da", b'ta: {"usage": {"prompt_tokens": 7, "comp', b'letion_tokens": 3}}\n\n']:
        assert exchange.send(response_body={"body": chunk}).chunks("response_body", len(chunk))[0].body == chunk
    assert rig.picker.metric("llm_d_epp_request_running") == 1
    assert exchange.send(response_body={"end_of_stream": True}).body("response_body") == b""
    for series, value in {
        r'inference_objective_request_total\{model_name="a\\"\\nb"': 1,
        "llm_d_epp_request_running": 0,
        "llm_d_epp_request_ttft_seconds_count": 1,
        "inference_objective_input_tokens_sum": 7,
        "llm_d_epp_request_output_tokens_sum": 3,
        "inference_pool_ready_pods": 1,
    }.items():
        assert rig.picker.metric(series) == value, series
    rig.route(b"not json")
    page = fetch(rig.picker.metrics_url).text
    for name in re.findall(r"llm_d_epp_\w+", (ROOT / "deploy/dashboard.json").read_text()):
        assert re.search(rf"^{name}[{{ ]", page, re.MULTILINE), name


def test_a_rewritten_model_is_restored_however_the_reply_is_cut(rig):
    exchange = rig().ask(b'{"model": "a", "prompt": "b"}', headers={"x-gateway-model-name-rewrite": "b"}).verdict()
    assert exchange.body("request_body") == b'{"model": "b", "prompt": "b"}'
    exchange.respond(**{"content-type": "text/event-stream"})
    reply = b'data: {"model": "%s","text":"\\"model\\":\\"b\\"","id":"b"}\n\ndata: {"model":"%s"}'
    for byte in reply % (b"b", b"b"):
        exchange.send(response_body={"body": bytes([byte])})
    assert exchange.send(response_body={"end_of_stream": True}).body("response_body") == reply % (b"a", b"a")


def test_refusals(rig):
    rig = rig("requestHandler: {parsers: [pluginRef: openai-parser]}", flags=["--max-body-size=1KiB"])
    for body, options, status, text in [
        (b"{not json", {}, 400, "BadRequest - The body is not valid JSON"),
        ({"prompt": "hi"}, {}, 400, "BadRequest - the body has no `model`"),
        (HELLO, {"path": "/v1/chat/completions?x=1"}, 400, "BadRequest - the body has no `messages`"),
        (HELLO, {"path": "/other"}, 400, "BadRequest - no parser"),
        ({**HELLO, "prompt": "a" * 2000}, {}, 413, "BadRequest - the body is larger"),
        (HELLO, {"headers": {"prefer": "x, If-Available"}}, 412, "PreconditionFailed"),
    ]:
        exchange = rig.route(body, **options)
        assert (exchange.status, exchange.error[: len(text) + 17]) == (status, f"inference error: {text}")
    rig.list({})
    eventually(lambda: "per_endpoint_queue_size{" not in fetch(rig.picker.metrics_url).text)
    for exchange in [rig.route(HELLO), rig.route(None)]:
        assert (exchange.status, exchange.headers) == (503, {"x-llm-d-request-dropped-reason": "rejected-no-endpoints"})
    assert rig.picker.health("inference-extension") == "SERVING"


@pytest.mark.parametrize("body", [HELLO, None])
def test_subset_hints(rig, body):
    rig = rig(roles=["decode"] * 3)
    first, _, last = rig.addresses
    for hint, expected in [([last], last), (f"127.0.0.9, {first}", first), ([], None), (["127.0.0.1:1"], None)]:
        for _ in range(4):
            exchange = rig.route(body, metadata={"envoy.lb.subset_hint": {SUBSET: hint}})
            assert (exchange.destination, exchange.status) == (expected, 200 if expected else 503)


def test_scraped_metrics_rank_the_fallbacks_and_the_one_that_served_keeps_the_prefix(rig):
    plugins = """plugins:
- type: kv-cache-utilization-scorer
- type: lora-affinity-scorer
- type: prefix-cache-scorer
- type: destination-endpoint-served-verifier
- {type: max-score-picker, parameters: {maxNumOfEndpoints: 2}}"""
    rig = rig(plugins, ["decode"] * 3, ["--emit-endpoint-scores"])
    adapters = 'vllm:lora_requests_info{max_lora="2",running_lora_adapters="%s",waiting_lora_adapters=""} %d\n'
    for worker, usage, running in zip(rig.workers, [0.5, 0.25, 0.75], ["x,y", "x,m", "x,y"], strict=True):
        worker.metrics = f'vllm:kv_cache_usage_perc{{a="b"}} {usage}\n{adapters % (running, 9)}{adapters % ("m", 1)}'

    def scores(body):
        scored = rig.route(body).metadata["envoy.lb"]["x-gateway-destination-endpoint-scores"]
        return [scored[address] for address in rig.addresses]

    eventually(lambda: scores({"model": "m", "prompt": ""}) == [0.5, 1.75, 0.25])
    exchange = rig.ask(HELLO).verdict()
    assert exchange.destination == f"{rig.addresses[1]},{rig.addresses[0]}"
    exchange.body("request_body")
    added = exchange.respond({"envoy.lb": {"x-gateway-destination-endpoint-served": rig.addresses[0]}})
    assert added["x-conformance-test-served-endpoint"] == rig.addresses[0]
    assert scores(HELLO) == [1.5, 1.75, 0.25]


def test_gpu_use_is_read_from_the_exporter(rig):
    config = """plugins:
- {type: dcgm-data-source, parameters: {port: %d}}
- type: dcgm-extractor
- type: endpoint-attribute-filter
  parameters:
    attribute: GPUUtilization
    algorithm: {type: threshold, threshold: {operator: LessThan, value: 0.9}}
dataLayer: {sources: [{pluginRef: dcgm-data-source, extractors: [pluginRef: dcgm-extractor]}]}"""
    exporter = rig().workers[0]
    rig = rig(config % exporter.server_port, ["decode"] * 2, ["--allow-experimental-plugins"])
    exporter.metrics = "".join(f'DCGM_FI_DEV_GPU_UTIL{{gpu="0",pod="pod-{pod}"}} 95\n' for pod in [0, 1])
    eventually(lambda: rig.route(HELLO).headers == {"x-llm-d-request-dropped-reason": "rejected-saturated"})
    exporter.metrics = exporter.metrics.replace("95", "10", 1)
    assert eventually(lambda: rig.route(HELLO).destination) == rig.addresses[0]


def test_a_split_request_names_its_prefill_worker_in_place_of_the_clients(rig):
    rig = rig(roles=["decode", "prefill"])
    exchange = rig.route({"model": "m", "prompt": "word " * 500}, headers={ROUTING[0]: "127.0.0.1:1"})
    assert [exchange.destination, exchange.headers[ROUTING[0]]] == rig.addresses


def test_a_hang_up_gives_back_its_place(rig):
    rig = rig(ONE_AT_A_TIME)
    running, waiting = rig.ask(HELLO).verdict(), rig.ask(HELLO)
    eventually(lambda: rig.picker.metric("llm_d_epp_flow_control_queue_size") == 1)
    refused = rig.route(HELLO)
    assert (refused.status, refused.headers["x-llm-d-request-dropped-reason"]) == (429, "rejected-saturated")
    waiting.replies.cancel()
    eventually(lambda: rig.picker.metric("llm_d_epp_flow_control_queue_size") == 0)
    last = rig.ask(HELLO)
    running.replies.cancel()
    assert last.verdict().status == 200


def test_draining_goes_unready_serves_on_and_at_last_refuses_who_waits(rig):
    rig = rig(ONE_AT_A_TIME, flags=["--drain-timeout", "1h", "--health-checking"])
    rig.picker.process.send_signal(signal.SIGTERM)
    eventually(lambda: rig.picker.health() == "NOT_SERVING")
    assert health_pb2_grpc.HealthStub(rig.channel).Check(health_pb2.HealthCheckRequest()).status == 1
    running, waiting = rig.ask(HELLO).verdict(), rig.ask(HELLO)
    assert running.status == 200
    eventually(lambda: rig.picker.metric("llm_d_epp_flow_control_queue_size") == 1)
    rig.picker.process.send_signal(signal.SIGTERM)
    assert waiting.verdict().headers == {"x-llm-d-request-dropped-reason": "rejected-shutting-down"}
    running.replies.cancel()
    assert rig.picker.process.wait() == 0


def test_a_bad_file_keeps_the_pool_and_a_bad_entry_is_left_out(rig):
    rig = rig(roles=["decode", "decode"])
    rig.file.write_text("endpoints: [")
    rig.picker.says("keeping the last endpoints")
    eventually(lambda: rig.picker.metric("llm_d_epp_ready_endpoints") == 2)
    good = f"{{name: b, address: 127.0.0.1, port: {rig.workers[1].server_port}}}"
    rig.file.write_text(f"\ufeffendpoints:\r\n- {{name: a, address: nowhere, port: '1'}}\r\n- {good}\r\n")
    rig.picker.says(r"leaving out an endpoint .* line 2, endpoints\[0\]")
    eventually(lambda: 'endpoint="b"' in fetch(rig.picker.metrics_url).text)
    assert rig.route(HELLO).destination == rig.addresses[1]


def test_limits_and_unknown_methods_are_grpc_errors(rig):
    rig = rig(flags=["--grpc-max-recv-msg-size=1KiB"])
    with pytest.raises(grpc.RpcError) as error:
        rig.route({**HELLO, "prompt": "a" * 2000})
    assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert rig.picker.metric('llm_d_epp_extproc_streams_total{code="ResourceExhausted"}') == 1
    with open_channel(rig.picker.health_address) as channel, pytest.raises(grpc.RpcError) as error:
        next(health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest()))
    assert error.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_tls_is_on_by_default_and_obeys_its_flags(binary, tmp_path):
    (tmp_path / "pods").write_text("endpoints: []")

    def shake_hands(*flags):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        context.set_alpn_protocols(["h2"])
        with Picker(binary, f"--endpoints-file={tmp_path / 'pods'}", *flags) as picker:
            with context.wrap_socket(socket.create_connection(picker.address.split(":"))) as stream:
                return stream.selected_alpn_protocol(), stream.cipher()[0]

    only = "--tls-cipher-suites=TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"
    tolerated = ["--zap-encoder", "json", "-v", "4", "--v=2", "--tracing=false", "--enable-pprof=true"]
    assert shake_hands(only, *tolerated) == ("h2", "ECDHE-RSA-AES128-GCM-SHA256")
    with pytest.raises(ssl.SSLError):
        shake_hands("--tls-min-version", "VersionTLS13")
