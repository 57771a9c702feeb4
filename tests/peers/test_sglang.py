"""Real SGLang servers behind the router, and behind Envoy with the picker."""

import json
import random
from collections.abc import Iterator
from pathlib import Path

import checks
import pytest
from apis import APIS, CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES, STORY, Json, ask, body, new_question
from engines import BLOCK, CACHE_TOKENS, Engine, needs, publishing, sglang
from faces import Face, gateway, router
from programs import MODEL, eventually, fetch, free_port

pytestmark = needs("KVLOOM_SGLANG")

PATHS = [*APIS, GENERATE]
EVENTS, REPLAY = free_port(), free_port()
TEMPLATE = f"--chat-template {Path(__file__).with_name('tools.jinja')}"


@pytest.fixture(scope="module")
def engine() -> Iterator[Engine]:
    with sglang(f"{TEMPLATE} {publishing(EVENTS, REPLAY)}") as engine:
        yield engine.wait()


@pytest.fixture(scope="module")
def faces(binary: str, engine: Engine) -> Iterator[dict[str, Face]]:
    ports = {"podDiscoveryConfig": {"socketPort": EVENTS, "replaySocketPort": REPLAY}}
    precise = {"type": "precise-prefix-cache-producer", "parameters": {"kvEventsConfig": ports}}
    with (
        router(binary, engine.url, f"--kv-events={EVENTS}", f"--kv-events-replay={REPLAY}") as route,
        gateway(binary, {engine.port: "decode"}, [{"type": "kvloom-profile-handler"}, precise]) as epp,
    ):
        eventually(lambda: all(face.metric("kv_events_complete") for face in [route, epp]))
        yield {"route": route, "epp": epp}


def agrees(faces: dict[str, Face], engine: Engine, path: str, request: Json) -> int:
    """Sends a request behind the routers' backs, so that they know it by events alone. Returns the cached tokens."""
    predicted = [face.predicted(request) for face in faces.values()]
    answer = ask(engine.url, path, request)
    assert predicted == [(answer.cached_tokens, answer.prompt_tokens)] * len(faces)
    whole = ((answer.prompt_tokens - 1) // BLOCK * BLOCK, answer.prompt_tokens)
    eventually(lambda: all(face.predicted(request) == whole for face in faces.values()))
    return answer.cached_tokens


def learns_the_tokens(face: Face, engine: Engine, path: str, request: Json) -> None:
    """The router's tokens for a request are SGLang's, if it predicts a hit on all that SGLang has cached of it."""
    counters = ["untokenized_total", "prompt_tokens_total", "matched_tokens_total"]
    ask(engine.url, path, request)
    # The events of that request have been published by the time that a second is answered.
    ask(engine.url, path, request)
    before = [face.metric(name) for name in counters]
    answer = ask(face.url, path, request)
    added = [face.metric(name) - earlier for name, earlier in zip(counters, before, strict=True)]
    assert added == [0, answer.prompt_tokens, answer.cached_tokens] and answer.cached_tokens > 0


def test_its_cache_is_sized(faces: dict[str, Face]) -> None:
    """This comes first, since misses that the router did not expect lower the figure."""
    eventually(lambda: [face.metric("index_capacity_tokens") for face in faces.values()] == [CACHE_TOKENS] * 2)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("face", ["route", "epp"])
def test_each_api_is_answered_and_indexed(
    faces: dict[str, Face], engine: Engine, face: str, path: str, stream: bool
) -> None:
    checks.answers_as_the_engine_does(faces[face], engine, path, stream)
    learns_the_tokens(faces[face], engine, path, body(path, new_question(), stream, tokens=1))


SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "default": None}}}
TOOL = {"name": "weather", "description": "The weather in a city."}
TOOL_LOOPS: dict[str, Json] = {
    MESSAGES: {
        "max_tokens": 1,
        "system": [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Use tools."}],
        "tools": [TOOL | {"input_schema": SCHEMA}, {"name": "time", "input_schema": SCHEMA}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Zürich?"}, {"type": "text", "text": "Now."}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "text", "text": "I will look."},
                    {"type": "tool_use", "id": "a", "name": "weather", "input": {"when": 1.5, "city": "Zürich"}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Rain."}]},
                    {"type": "text", "text": STORY},
                ],
            },
        ],
    },
    RESPONSES: {
        "max_output_tokens": 1,
        "instructions": "Be brief.",
        "tools": [TOOL | {"type": "function", "parameters": SCHEMA}],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Zürich?"}]},
            {"role": "assistant", "content": "I will look."},
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city":"Zürich"}'},
            {"type": "function_call", "call_id": "b", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "Rain."},
            {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": STORY}]},
        ],
    },
}


@pytest.mark.parametrize("path", TOOL_LOOPS)
def test_a_tool_loop_is_indexed(faces: dict[str, Face], engine: Engine, path: str) -> None:
    learns_the_tokens(faces["route"], engine, path, {"model": MODEL, **TOOL_LOOPS[path]})


def test_its_own_routes_and_pages_are_understood(faces: dict[str, Face], engine: Engine) -> None:
    route = faces["route"]
    tokens = json.loads(fetch(f"{route.url}/v1/tokenize", {"prompt": "A loom"}).text)["tokens"]
    assert json.loads(fetch(f"{route.url}/v1/detokenize", {"tokens": tokens}).text)["text"] == "A loom"
    assert json.loads(fetch(f"{route.url}/model_info").text)["served_model_name"] == MODEL
    assert "GET /ready" in engine.said() and "GET /health" not in engine.said()


def agrees_through_evictions(faces: dict[str, Face], engine: Engine, seed: int, count: int) -> None:
    """Random prompts extend, fork and evict each other, and then the first three are asked again."""
    rng, sent, cached = random.Random(seed), [], []
    for _ in range(count):
        kept = rng.choice(sent)[: rng.randrange(150)] if sent else []
        sent.append(kept + [rng.randrange(100, 40000) for _ in range(rng.randrange(100, 250))])
        cached.append(agrees(faces, engine, COMPLETIONS, {"model": MODEL, "prompt": sent[-1], "max_tokens": 1}))
    again = [agrees(faces, engine, COMPLETIONS, {"model": MODEL, "prompt": one, "max_tokens": 1}) for one in sent[:3]]
    print("cached tokens:", cached, again)
    assert any(cached) and any(hit < len(one) - BLOCK for hit, one in zip(again, sent, strict=False))
    assert [face.metric("kv_events_malformed_total") for face in faces.values()] == [0, 0]


def test_the_index_agrees_through_evictions(faces: dict[str, Face], engine: Engine) -> None:
    agrees_through_evictions(faces, engine, seed=1, count=20)
    plain = body(CHAT, new_question(), stream=True, tokens=1)
    requests = [plain, plain | {"cache_salt": "tenant"}] * 2
    assert [agrees(faces, engine, CHAT, request) > 0 for request in requests] == [False, False, True, True]


def test_streams_and_the_index_survive_a_death(binary: str, faces: dict[str, Face], engine: Engine) -> None:
    greedy = [(path, body(path, checks.COUNTING, stream=True, tokens=40)) for path in PATHS]
    sampled = [(path, body(path, checks.COUNTING, stream=True, tokens=40, temperature=0.01)) for path in APIS[:2]]
    with sglang(TEMPLATE) as heir:
        heir.wait()
        warm = body(CHAT, new_question(), tokens=1)
        agrees(faces, engine, CHAT, warm)
        answers = checks.streams_through_a_death(binary, engine, heir, greedy + sampled)
        engine.start()
        expected = [ask(heir.url, *request).text for request in greedy + sampled]
    assert [(answer.text, answer.has_failed) for answer in answers] == [(text, False) for text in expected]

    engine.wait()
    eventually(lambda: all(face.metric("kv_events_complete") and face.metric("worker_up") for face in faces.values()))
    assert agrees(faces, engine, CHAT, warm) == 0
    agrees_through_evictions(faces, engine, seed=2, count=10)
