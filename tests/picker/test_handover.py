"""The picker passes the cache of a real engine that leaves to one that stays."""

import contextlib
import json
from http.client import HTTPConnection

import pytest
import yaml
from programs import MODEL, Program, eventually, fetch


def engine(binary):
    return Program(binary, "engine", MODEL, "--threads=1", "--port=0")


def enlist(pool, *engines):
    ports = [one.url.rsplit(":", 1)[1] for one in engines]
    pods = [{"name": f"pod-{port}", "address": "127.0.0.1", "port": port} for port in ports]
    pool.file.write_text(yaml.safe_dump({"endpoints": pods}))


def is_routed_to(pool, one):
    verdict = pool.route({"model": MODEL, "prompt": list(range(500, 540))})
    return f"http://{verdict.destination}" == one.url and "x-kvloom-prefix" in verdict.headers


@pytest.mark.parametrize("cause", ["replaced in the pool", "stopped"])
def test_a_conversation_goes_on_from_its_heirs_cache(rig, binary, cause):
    def cached_tokens(length):
        body = {"model": MODEL, "prompt": list(range(100, 100 + length)), "max_tokens": 1}
        verdict = pool.route(body, headers={"x-kvloom-prefix": "forged"})
        assert verdict.headers["x-kvloom-prefix"] != "forged"
        reply = fetch(
            f"http://{verdict.destination}/v1/completions",
            body,
            {"x-kvloom-prefix": verdict.headers["x-kvloom-prefix"]},
        )
        return json.loads(reply.text)["usage"]["prompt_tokens_details"]["cached_tokens"]

    with engine(binary) as old, engine(binary) as new:
        pool = rig(roles=())
        enlist(pool, old)
        eventually(lambda: is_routed_to(pool, old))
        assert cached_tokens(160) == 0
        if cause == "stopped":
            enlist(pool, old, new)
            eventually(lambda: pool.picker.metric("kvloom_router_worker_up") == 2)
            old.process.terminate()
        else:
            enlist(pool, new)
        pool.picker.says("has handed over 160 tokens")
        old.kill()
        assert cached_tokens(200) == 160


def test_a_busy_pod_that_leaves_is_a_source_until_it_comes_back(rig, binary):
    body = {"model": MODEL, "prompt": list(range(100, 400)), "max_tokens": 7000, "ignore_eos": True, "stream": True}
    with engine(binary) as old, engine(binary) as new:
        pool = rig(roles=())
        enlist(pool, old)
        eventually(lambda: is_routed_to(pool, old))
        pool.route(body)
        with contextlib.closing(HTTPConnection(old.url.removeprefix("http://"))) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), {"x-kvloom-prefix": "1"})
            connection.getresponse().read(1)
            enlist(pool, new)
            eventually(lambda: is_routed_to(pool, new))

            def pulls_from_old():
                explained = json.loads(fetch(pool.picker.metrics_url.replace("/metrics", "/kvloom/explain"), body).text)
                return explained["source"] is not None

            eventually(pulls_from_old)
            enlist(pool, old)
            eventually(lambda: is_routed_to(pool, old))
            eventually(lambda: pool.picker.metric("kvloom_router_worker_up") == 1)
