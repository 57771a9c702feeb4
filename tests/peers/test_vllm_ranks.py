"""A real vLLM server with two data-parallel ranks."""

import json
from collections.abc import Iterator

import checks
import pytest
from apis import CHAT, COMPLETIONS, MESSAGES, body, new_question
from engines import needs, vllm
from faces import Face, router
from programs import fetch

pytestmark = needs("KVLOOM_VLLM")


@pytest.fixture(scope="module")
def face(binary: str) -> Iterator[Face]:
    with (
        vllm("--data-parallel-size 2 --api-server-count 1") as engine,
        router(binary, engine.wait().url, "--data-parallel-size=2") as face,
    ):
        yield face


def test_each_ranks_cache_is_sized(face: Face) -> None:
    checks.knows_each_ranks_cache(face)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES])
def test_each_rank_is_reached(face: Face, path: str) -> None:
    """On `/v1/responses`, vLLM ignores the rank that it is asked for."""
    checks.reaches_each_rank(face, path)


def test_a_batch_of_chats_is_answered(face: Face) -> None:
    request = body(CHAT, new_question())
    reply = fetch(f"{face.url}{CHAT}/batch", request | {"messages": [request["messages"]] * 2})
    assert ["Paris" in choice["message"]["content"] for choice in json.loads(reply.text)["choices"]] == [True] * 2
