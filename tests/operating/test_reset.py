"""`/reset_prefix_cache`."""

from operating import CHAT, COMPLETIONS, SMALL, FakeWorker, chat, kvloom, post, sent
from programs import eventually

RESET = "/reset_prefix_cache"


def test_a_reset_empties_every_rank_and_the_routers_index(binary: str) -> None:
    ranks = "--data-parallel-size=2"
    with (
        kvloom(binary, "engine", *SMALL, ranks, "--api-key=inner") as engine,
        kvloom(
            binary, "route", engine.url, ranks, "--worker-api-key=inner", "--api-key=user", "--admin-key=admin"
        ) as router,
    ):

        def ask() -> list[tuple[bool, str]]:
            body = chat(max_tokens=4, temperature=0)
            replies = [post(router.url + CHAT, body, x_api_key="user", x_data_parallel_rank=rank) for rank in "01"]
            assert len({reply.json["choices"][0]["message"]["content"] for reply in replies}) == 1
            return [(reply.cached > 0, reply.headers["x-kvloom-rank"]) for reply in replies]

        def indexed() -> list[bool]:
            explained = post(router.url + "/kvloom/explain", chat(), x_api_key="user").json
            return [worker["matched_tokens"] > 0 for worker in explained["workers"]]

        ask()
        assert post(router.url + RESET, x_api_key="user").status == post(engine.url + RESET).status == 401
        assert post(engine.url + RESET, x_api_key="inner", x_gateway_destination_endpoint="pod").status == 403
        assert ask() == [(True, "0"), (True, "1")] and indexed() == [True, True]

        reset = post(router.url + RESET, x_api_key="admin")
        assert reset.json == {"success": True, "workers": [{"url": engine.url, "success": True, "error": None}]}
        assert indexed() == [False, False]
        cold = post(router.url + CHAT, chat(max_tokens=1), x_api_key="user", x_data_parallel_rank="1")
        assert cold.cached == 0


def test_a_running_request_keeps_its_blocks_and_its_reply(binary: str) -> None:
    body = {"prompt": list(range(1000, 1040)), "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with kvloom(binary, "engine", *SMALL) as engine:
        with sent("POST", engine.url + COMPLETIONS, body) as connection, connection.getresponse() as stream:
            stream.readline()
            assert post(engine.url + RESET).json == {"success": False}
            assert post(engine.url + COMPLETIONS, body | {"max_tokens": 1, "stream": False}).cached == 32
            assert all(b"error" not in stream.readline() for _ in range(20))
        eventually(lambda: post(engine.url + RESET).json["success"])
        assert post(engine.url + COMPLETIONS, body | {"max_tokens": 1, "stream": False}).cached == 0


def test_the_router_speaks_vllms_and_sglangs_routes_and_names_a_worker_that_has_neither(binary: str) -> None:
    with FakeWorker() as vllm, FakeWorker("/flush_cache") as sglang, FakeWorker("/none") as other:
        with kvloom(binary, "route", vllm.url, sglang.url, other.url, "--admin-key=admin") as router:
            reset = post(router.url + RESET, x_api_key="admin")
        with kvloom(binary, "route", vllm.url) as router:
            assert post(router.url + RESET).status == 403
    assert (reset.status, reset.json["success"]) == (502, False)
    assert [worker["success"] for worker in reset.json["workers"]] == [True, True, False]
    assert "VLLM_SERVER_DEV_MODE" in reset.json["workers"][2]["error"]
    assert [path for path, headers, _ in vllm.requests if "x-api-key" not in headers] == [RESET]
