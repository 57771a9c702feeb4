"""Real SGLang prefill and decode servers, of two data-parallel ranks each, which move KV by Mooncake over TCP."""

import contextlib
from collections.abc import Iterator

import pytest
from apis import APIS, CHAT, GENERATE, ask, body, new_question
from engines import Engine, needs, sglang
from faces import Face, gateway, router
from programs import Program, eventually, fetch, free_port

pytestmark = needs("KVLOOM_SGLANG")

BOOTSTRAP = free_port()
CONNECTOR = ["--kv-connector=sglang", f"--sglang-bootstrap-port={BOOTSTRAP}"]


@pytest.fixture(scope="module")
def engines() -> Iterator[tuple[Engine, Engine]]:
    common = "--dp-size 2 --disaggregation-transfer-backend mooncake_tcp --disaggregation-mode"
    with (
        sglang(f"{common} prefill --disaggregation-bootstrap-port {BOOTSTRAP}") as prefill,
        sglang(f"{common} decode --disaggregation-decode-retraction-backup cpu_tensor") as decode,
    ):
        yield prefill.wait(), decode.wait()


@pytest.fixture(scope="module")
def faces(binary: str, engines: tuple[Engine, Engine]) -> Iterator[dict[str, Face]]:
    (prefill, decode), port = engines, free_port()
    listen = ["--host=127.0.0.1", f"--port={port}", "--secure-proxy=false"]
    handler = {"type": "kvloom-profile-handler", "parameters": {"minSplitTokens": 0}}
    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(
            Program(binary, "sidecar", *listen, f"--model-server-port={decode.port}", *CONNECTOR)
        )
        route = router(binary, decode.url, f"--prefill={prefill.url}", "--data-parallel-size=2", *CONNECTOR)
        epp = gateway(binary, {prefill.port: "prefill", port: "decode"}, [handler])
        yield {"route": stack.enter_context(route), "epp": stack.enter_context(epp), "sidecar": Face(sidecar.url, "")}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [*APIS, GENERATE])
@pytest.mark.parametrize("face", ["route", "epp"])
def test_each_api_is_split(faces: dict[str, Face], face: str, path: str, stream: bool) -> None:
    """The decode server cannot compute a prompt, so a right answer shows that the KV came."""
    request = body(path, new_question(), stream)
    first, again = (ask(faces[face].url, path, request, {"x-data-parallel-rank": rank}) for rank in "01")
    assert "Paris" in first.text and first.text == again.text
    assert first.cached_tokens < first.prompt_tokens // 2


def test_both_prefill_ranks_have_served(faces: dict[str, Face], engines: tuple[Engine, Engine]) -> None:
    for _ in range(6):
        assert "Paris" in ask(faces["route"].url, CHAT, body(CHAT, new_question())).text
    assert all(faces["route"].metric(f'requests_total{{worker="{engines[0].url}@{rank}"') for rank in range(2))
    assert faces["route"].metric("failures_total") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_with_no_prefill_server_the_fleet_is_unavailable(
    faces: dict[str, Face], engines: tuple[Engine, Engine], stream: bool
) -> None:
    engines[0].kill()
    request = body(CHAT, new_question(), stream)
    assert fetch(faces["route"].url + CHAT, request).status == 503
    eventually(lambda: faces["route"].metric("worker_up") == 2)
    assert fetch(faces["route"].url + CHAT, request).status == 503
    # SGLang has opened a stream by the time that it refuses it.
    assert fetch(faces["sidecar"].url + CHAT, request).status == (200 if stream else 503)
