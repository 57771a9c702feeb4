"""llm-d's layouts from end to end, with real engines."""

import json

import yaml
from layouts import PREFILL, deploy, deploy_coordinator, splitting_at
from programs import MODEL, eventually, fetch, total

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


def chat(salt):
    """Prompts with different salts share nothing."""
    messages = [{"role": "user", "content": "Every word of this is read only once. " * 4 + "What is France's capital?"}]
    return {"model": MODEL, "messages": messages, "cache_salt": salt, "temperature": 0, "max_tokens": 5, "stream": True}


def answer(url, body):
    reply = fetch(url + CHAT, body)
    assert reply.status == 200, reply.text
    *events, last = [line.removeprefix("data: ") for line in reply.text.splitlines() if line.startswith("data: ")]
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
    release, url, sidecar = deploy(install, engines, "split", picker=splitting_at(32))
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
    url = deploy_coordinator(install, engines, "staged")
    body = chat("Coordinator")
    assert is_split(engines, url, body)
    served = total(fetch(f"{engines.prefill}/metrics").text, "vllm:request_success_total")
    answer(url, body)
    assert total(fetch(f"{engines.prefill}/metrics").text, "vllm:request_success_total") == served
