"""The same seeded requests and worker behaviour give the same placements in the proxy, the picker and the simulator.

Each request is sent once the one before it has had its first token. Some replies end there, and the others never do,
so both the caches and the load decide.
"""

import contextlib
import http.client
import json
import random
import subprocess
import threading
from urllib.parse import urlsplit

import pytest
from programs import PATIENCE, Program, eventually, fetch, total
from stand_in import Handler, StandIn

DECODERS, REQUESTS, BLOCK, ENDLESS, SEED = 4, 20, 512, 100_000, 7
CHAT = "/v1/chat/completions"
TOKEN = b'data: {"choices": [{"index": 0, "delta": {"content": "a"}}]}\n\n'
END = b'data: {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n'
HEAD = "apiVersion: llm-d.ai/v1\nkind: EndpointPickerConfig\n"
LLM_D = """plugins:
- {type: disagg-profile-handler, parameters: {deciders: {prefill: prefix-based-pd-decider}}}
- {type: prefix-based-pd-decider, parameters: {nonCachedTokens: 1000}}
- type: decode-filter
- type: prefill-filter
- type: prefix-cache-scorer
- type: active-request-scorer
schedulingProfiles:
- {name: decode, plugins: [pluginRef: decode-filter, pluginRef: prefix-cache-scorer, pluginRef: active-request-scorer]}
- {name: prefill, plugins: [pluginRef: prefill-filter, pluginRef: prefix-cache-scorer]}
"""
SPEEDS = {
    **dict.fromkeys(["request_s", "prefill_pair_s", "decode_token_s", "decode_pair_s", "transfer_token_s"], 0),
    **{"version": 1, "source": "a test", "step_s": 0.01, "prefill_token_s": 1e-5, "cache_tokens": 1 << 22},
    **{"max_batch_tokens": 8192, "max_sequences": 64, "message_tokens": 0, "preamble_tokens": 0},
}


def trace(seed):
    """Rows of a Mooncake trace: new conversations under two system prompts, and later turns of earlier ones."""
    rng, rows, ids = random.Random(seed), [], iter(range(2, 1000))
    for number in range(REQUESTS):
        start = rng.choice(rows)["hash_ids"] if rows and rng.random() < 0.4 else [rng.randrange(2)]
        blocks = start + [next(ids) for _ in range(rng.randint(1, 3))]
        output = rng.choice([1, ENDLESS])
        rows.append(
            {
                "timestamp": 1000 * number,
                "input_length": BLOCK * len(blocks),
                "output_length": output,
                "hash_ids": blocks,
            }
        )
    return rows


def body(row):
    """With its role, each message is as many bytes as the router counts for one block."""
    messages = [{"role": "user", "content": f"{block} ".ljust(4 * BLOCK - 4, "x")} for block in row["hash_ids"]]
    return {"model": "m", "messages": messages, "stream": True, "max_tokens": row["output_length"]}


class Streaming(Handler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not asked["stream"]:
            return self.answer('{"choices": [], "kv_transfer_params": {}}')
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write(TOKEN)
        if asked["max_tokens"] == ENDLESS:
            self.server.stopped.wait()
        self.wfile.write(END)


def by_proxy(binary, rows, prefillers, flags):
    with contextlib.ExitStack() as stack:
        workers, stopped = [stack.enter_context(StandIn()) for _ in range(DECODERS + prefillers)], threading.Event()
        stack.callback(stopped.set)
        for worker in workers:
            worker.RequestHandlerClass, worker.stopped = Streaming, stopped
        urls = [f"http://{worker.address}" for worker in workers]
        listed = urls[:DECODERS] + [f"--prefill={url}" for url in urls[DECODERS:]]
        router = stack.enter_context(Program(binary, "route", *listed, "--port=0", f"--routing-seed={SEED}", *flags))
        placements, running = [], 0
        for row in rows:
            connection = http.client.HTTPConnection(urlsplit(router.url).netloc, timeout=PATIENCE)
            stack.callback(connection.close)
            connection.request("POST", CHAT, json.dumps(body(row)), {"content-type": "application/json"})
            reply = connection.getresponse()
            assert reply.readline() == TOKEN[:-1]
            running += row["output_length"] == ENDLESS
            if row["output_length"] != ENDLESS:
                reply.read()
            eventually(lambda n=running: total(fetch(f"{router.url}/metrics").text, "kvloom_router_requests_in") == n)
            names = [reply.headers[name] for name in ["x-kvloom-worker", "x-kvloom-prefill"]]
            placements.append([name and urls.index(name) for name in names])
        return placements


def by_picker(rig, rows):
    placements = []
    for row in rows:
        exchange = rig.ask(body(row), CHAT).verdict()
        exchange.body("request_body")
        exchange.respond()
        exchange.send(response_body={"body": TOKEN}).chunks("response_body", len(TOKEN))
        if row["output_length"] != ENDLESS:
            exchange.send(response_body={"body": END, "end_of_stream": True}).body("response_body")
        names = [exchange.destination, exchange.headers.get("x-prefiller-host-port")]
        placements.append([name and rig.addresses.index(name) for name in names])
    return placements


def by_simulator(binary, rows, prefillers, flags, folder):
    """A report counts each decode worker's requests, so a request's worker is the one whose count it raises."""
    (folder / "trace").write_text("\n".join(map(json.dumps, rows)))
    (folder / "speeds").write_text(json.dumps(SPEEDS))
    command = [binary, "simulate", "trace", "--calibration=speeds", "--json", f"--seed={SEED}", *flags]
    command += [f"--workers={DECODERS}", f"--prefill={prefillers}"]
    placements = []
    for count in range(1, len(rows) + 1):
        run = json.loads(subprocess.check_output([*command, f"--requests={count}"], cwd=folder))["runs"][0]
        counts = [run["requests_by_worker"][f"worker-{worker}"] for worker in range(DECODERS)]
        placements += [worker for worker in range(DECODERS) if counts[worker] > placements.count(worker)]
    return placements


@pytest.mark.parametrize("config", [None, LLM_D], ids=["cost", "llm-d"])
@pytest.mark.parametrize(("seed", "prefillers"), [(0, 0), (3, 0), (2, 4)])
def test_every_driver_places_alike(binary, rig, tmp_path, config, seed, prefillers):
    rows, file = trace(seed), tmp_path / "config"
    file.write_text(HEAD + (config or ""))
    flags = [f"--picker-config={file}"] if config else []
    simulated = by_simulator(binary, rows, prefillers, flags, tmp_path)
    picked = by_picker(rig(config, ["decode"] * DECODERS + ["prefill"] * prefillers, [f"--routing-seed={SEED}"]), rows)
    assert by_proxy(binary, rows, prefillers, flags) == picked
    assert [decode for decode, _ in picked] == simulated

    used = [worker for legs in picked for worker in legs if worker is not None]
    assert len(set(simulated)) == DECODERS
    assert any(prefill for _, prefill in picked) == (prefillers > 0)
    # After eight first tokens the cost policy goes by a worker's own timings, which no test can hold steady.
    assert config or max(map(used.count, used)) <= 8
