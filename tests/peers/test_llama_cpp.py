"""Real llama.cpp servers behind the router, and behind Envoy with the picker."""

import json
from collections.abc import Iterator

import checks
import pytest
from apis import APIS, CHAT, ask, body, new_question
from engines import Engine, llama_cpp, needs
from faces import Face, gateway, router
from programs import fetch

pytestmark = needs("KVLOOM_LLAMA_SERVER")


@pytest.fixture(scope="module")
def engine() -> Iterator[Engine]:
    with llama_cpp() as engine:
        yield engine.wait()


@pytest.fixture(scope="module", params=["route", "epp"])
def face(binary: str, engine: Engine, request: pytest.FixtureRequest) -> Iterator[Face]:
    with (
        router(binary, engine.url)
        if request.param == "route"
        else gateway(binary, {engine.port: "decode"}, [{"type": "kvloom-profile-handler"}]) as face
    ):
        yield face


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", APIS)
def test_each_api_is_answered(face: Face, engine: Engine, path: str, stream: bool) -> None:
    checks.answers_as_the_engine_does(face, engine, path, stream)


def test_its_own_routes_are_forwarded(face: Face) -> None:
    reply = fetch(f"{face.url}/completion", {"prompt": new_question(), "n_predict": 4, "temperature": 0})
    assert "Paris" in json.loads(reply.text)["content"]
    reply = fetch(f"{face.url}/apply-template", {"messages": [{"role": "user", "content": "Hi"}]})
    assert json.loads(reply.text)["prompt"].endswith("Hi<|im_end|>\n<|im_start|>assistant\n")


def test_a_prompt_returns_to_the_server_that_holds_it(binary: str, engine: Engine) -> None:
    with llama_cpp() as other, router(binary, engine.url, other.wait().url) as face:
        requests = [body(CHAT, new_question()) for _ in range(3)]
        first, again = ([ask(face.url, CHAT, request) for request in requests] for _ in range(2))
    workers = [[answer.headers["x-kvloom-worker"] for answer in answers] for answers in [first, again]]
    assert workers[0] == workers[1] and len(set(workers[0])) == 2


def test_streams_survive_a_death(binary: str, engine: Engine) -> None:
    greedy = [(path, body(path, checks.COUNTING, stream=True, tokens=100)) for path in APIS]
    sampled = [(path, body(path, checks.COUNTING, stream=True, tokens=100, temperature=0.01)) for path in APIS[:2]]
    with llama_cpp() as doomed:
        answers = checks.streams_through_a_death(binary, doomed.wait(), engine, greedy + sampled)
    expected = [ask(engine.url, *request).text for request in greedy + sampled]
    assert [(answer.text, answer.has_failed) for answer in answers] == [(text, False) for text in expected]
