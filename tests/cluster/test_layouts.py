"""llm-d's layouts from end to end, with real engines."""

import json
from types import SimpleNamespace

import pytest
import yaml
from programs import MODEL, Program, eventually, fetch, free_port, total

PREFILL, DECODE = "127.0.0.2", "127.0.0.3"
CHAT = "/v1/chat/completions"
PRECISE = """
plugins:
- {type: precise-prefix-cache-producer, parameters: {kvEventsConfig: {zmqEndpoint: "tcp://127.0.0.1:%d"}}}
- {type: prefix-cache-scorer, parameters: {prefixMatchInfoProducerName: precise-prefix-cache-producer}}
- {type: disagg-profile-handler, parameters: {deciders: {prefill: prefix-based-pd-decider}}}
- {type: prefix-based-pd-decider, parameters: {nonCachedTokens: 32}}
- type: prefill-filter
- type: decode-filter
schedulingProfiles:
- {name: prefill, plugins: [pluginRef: prefill-filter]}
- {name: decode, plugins: [pluginRef: decode-filter, pluginRef: prefix-cache-scorer]}
"""


@pytest.fixture(scope="module")
def engines(binary):
    """A sidecar finds its decode engine on localhost, and a pool's pods all have one port."""
    port, events = free_port(), free_port()
    common = [binary, "engine", MODEL, "--threads=1", "--kv-cache-memory=256MiB"]
    to_picker = {"endpoint": f"tcp://127.0.0.1:{events}", "topic": f"kv@{DECODE}:{port}@{MODEL}"}
    publishing = json.dumps({"enable_kv_cache_events": True, **to_picker})
    with (
        Program(*common, f"--host={PREFILL}", f"--port={port}") as prefill,
        Program(*common, "--port=0", f"--kv-events-config={publishing}") as decode,
    ):
        yield SimpleNamespace(port=port, events=events, prefill=prefill.url, decode=decode.url)


def deploy(install, engines, name, **values):
    """Returns the release, with the URLs of its Envoy and its sidecar."""
    workers = {"enabled": True, "replicas": {"prefill": 1}}
    release = install(name, pool={"targetPorts": [engines.port]}, workers=workers, **values)
    release.add_pod("prefill", PREFILL, "prefill")
    release.add_pod("decode", DECODE)
    own = [f"--host={DECODE}", f"--model-server-port={engines.decode.rsplit(':', 1)[1]}"]
    sidecar = release.start("sidecar", *release.arguments("decode", "sidecar"), *own, env=release.acting_as("sidecar"))
    picker = release.picker()
    url = release.envoy(picker)
    sidecar.says("the pool has changed")
    eventually(lambda: picker.health() == "SERVING" and fetch(f"{url}/v1/models").status == 200)
    return release, url, sidecar.url


def chat(salt):
    """Prompts with different salts share nothing."""
    messages = [{"role": "user", "content": "Every word of this is read only once. " * 4 + "What is France's capital?"}]
    return {"model": MODEL, "messages": messages, "cache_salt": salt, "temperature": 0, "max_tokens": 5, "stream": True}


def answer(url, body):
    reply = fetch(url + CHAT, body)
    assert reply.status == 200, reply.text
    *events, last = [line.removeprefix("data: ") for line in reply.text.splitlines() if line]
    assert last == "[DONE]"
    pieces = [choice["delta"].get("content") or "" for event in events for choice in json.loads(event)["choices"]]
    assert len(pieces) > 2
    return "".join(pieces)


def is_split(engines, url, body):
    """Whether the decode engine pulled KV. Either way, the answer must be the one that a single worker gives."""

    def pulled():
        return total(fetch(f"{engines.decode}/metrics").text, "kvloom_kv_blocks_pulled_total")

    before = pulled()
    assert answer(url, body) == answer(engines.prefill, body)
    return pulled() > before


def test_a_stream_goes_through_envoy_picker_sidecar_prefill_and_decode(install, engines):
    policy = {"plugins": [{"type": "kvloom-profile-handler", "parameters": {"minSplitTokens": 32}}]}
    release, url, sidecar = deploy(install, engines, "split", picker={"config": policy})
    assert is_split(engines, url, chat("Sidecar"))

    def naming(host):
        return fetch(sidecar + CHAT, chat("Named"), {"x-prefiller-host-port": f"{host}:{engines.port}"}).status

    assert [naming("127.0.0.4"), naming(PREFILL)] == [403, 200]
    release.kubectl("delete", "pod", "prefill")
    eventually(lambda: naming(PREFILL) == 403)


def test_the_decider_believes_the_decode_engines_events(install, engines):
    config = yaml.safe_load(PRECISE % engines.events)
    _, url, _ = deploy(install, engines, "precise", picker={"config": config})
    topics = iter(range(1000))

    def is_known_without_having_been_sent():
        body = chat(f"Direct {next(topics)}")
        answer(engines.decode, body)
        return fetch(url + CHAT, body, {"prefer": "if-available"}).status == 200

    eventually(is_known_without_having_been_sent)
    assert fetch(url + CHAT, chat("Precise"), {"prefer": "if-available"}).status == 412
    assert is_split(engines, url, chat("Precise"))


def test_a_stream_goes_through_the_coordinator(install, engines):
    release, url, _ = deploy(install, engines, "staged", coordinator={"enabled": True})
    env = {"COORDINATOR_SERVER_LISTEN_ADDR": "127.0.0.1:0", "COORDINATOR_GATEWAY_ADDRESS": url}
    coordinator = release.start("coordinator", *release.arguments("coordinator", "coordinator"), env=env)
    body = chat("Coordinator")
    assert is_split(engines, coordinator.url, body)
    served = total(fetch(f"{engines.prefill}/metrics").text, "vllm:request_success_total")
    answer(coordinator.url, body)
    assert total(fetch(f"{engines.prefill}/metrics").text, "vllm:request_success_total") == served
