"""What must hold whichever engine is behind kvloom."""

import contextlib
import http.client
import json

from apis import Answer, Json, ask, body, new_question
from engines import CACHE_TOKENS, Engine
from faces import Face, add_worker, router
from programs import PATIENCE, eventually

COUNTING = "Count from 1 to 100: 1, 2, 3, 4, 5, 6, 7, 8,"


def answers_as_the_engine_does(face: Face, engine: Engine, path: str, stream: bool) -> None:
    question = new_question()
    first, again = (ask(face.url, path, body(path, question, stream)) for _ in range(2))
    direct = ask(engine.url, path, body(path, question, stream))
    assert "Paris" in first.text and first.text == again.text == direct.text
    assert (again.prompt_tokens, again.cached_tokens) == (direct.prompt_tokens, direct.cached_tokens)
    assert again.cached_tokens > max(first.cached_tokens, again.prompt_tokens // 2)


def reaches_each_rank(face: Face, path: str) -> None:
    """A rank has cached only what it was itself sent. An engine that took its ranks in turn would miss twice."""
    request = body(path, new_question(), tokens=1)
    answers = [ask(face.url, path, request, {"x-data-parallel-rank": rank}) for rank in "1100"]
    assert [answer.cached_tokens > answer.prompt_tokens // 2 for answer in answers] == [False, True, False, True]


def knows_each_ranks_cache(face: Face) -> None:
    sizes = [face.metric(f'index_capacity_tokens{{worker="[^"]*@{rank}"') for rank in range(2)]
    assert sizes == [CACHE_TOKENS] * 2


def streams_through_a_death(
    binary: str, doomed: Engine, heir: Engine, requests: list[tuple[str, Json]]
) -> list[Answer]:
    """Kills `doomed` once each of the streams has some text. Returns all that each client was sent."""
    with router(binary, doomed.url) as face, contextlib.ExitStack() as stack:
        connections = [http.client.HTTPConnection(face.url.removeprefix("http://"), timeout=PATIENCE) for _ in requests]
        for connection, (path, request) in zip(connections, requests, strict=True):
            stack.callback(connection.close)
            connection.request("POST", path, json.dumps(request), {"content-type": "application/json"})
        replies = [connection.getresponse() for connection in connections]
        answers = [Answer(reply.headers) for reply in replies]
        for reply, answer in zip(replies, answers, strict=True):
            while len(answer.text) < 8:
                line = reply.readline()
                assert line, "the stream ended too soon"
                answer.read(line.decode())
        add_worker(face, heir)
        eventually(lambda: face.metric("worker_up") == 2)
        doomed.kill()
        for reply, answer in zip(replies, answers, strict=True):
            answer.read(reply.read().decode())
        print(*(f"{path}: {answer}" for (path, _), answer in zip(requests, answers, strict=True)), sep="\n")
        assert face.metric("broken_streams_total") == len(requests)
        return answers
