"""The picker passes the cache of a real engine that leaves to one that stays."""

import json

import pytest
import yaml
from programs import MODEL, Program, eventually, fetch


@pytest.mark.parametrize("cause", ["replaced in the pool", "stopped"])
def test_a_conversation_goes_on_from_its_heirs_cache(rig, binary, cause):
    def engine():
        return Program(binary, "engine", MODEL, "--threads=1", "--port=0")

    def enlist(*engines):
        ports = [one.url.rsplit(":", 1)[1] for one in engines]
        pods = [{"name": f"pod-{port}", "address": "127.0.0.1", "port": port} for port in ports]
        pool.file.write_text(yaml.safe_dump({"endpoints": pods}))

    def is_routed_to(one):
        verdict = pool.route({"model": MODEL, "prompt": list(range(500, 540))})
        return f"http://{verdict.destination}" == one.url and "x-kvloom-prefix" in verdict.headers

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

    with engine() as old, engine() as new:
        pool = rig(roles=())
        enlist(old)
        eventually(lambda: is_routed_to(old))
        assert cached_tokens(160) == 0
        if cause == "stopped":
            enlist(old, new)
            eventually(lambda: pool.picker.metric("kvloom_router_worker_up") == 2)
            old.process.terminate()
        else:
            enlist(new)
        pool.picker.says("has handed over 160 tokens")
        old.kill()
        assert cached_tokens(200) == 160
