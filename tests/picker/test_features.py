"""Routing features that the picker shares with the proxy, and llm-d's configs on the proxy."""

import json
import subprocess

import pytest
from configs import SPLITTING
from programs import Program, eventually, fetch
from stand_in import StandIn

CHAT = "/v1/chat/completions"
HELLO = {"model": "m", "prompt": "hello"}
HEAD = "apiVersion: llm-d.ai/v1\nkind: EndpointPickerConfig\n"


def saying(*parts):
    return {"model": "m", "messages": [{"role": "user", "content": list(parts)}]}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def page(rig, path, body=None):
    return json.loads(fetch(rig.picker.metrics_url.replace("/metrics", path), body).text)


def test_a_new_conversation_starts_where_the_fewest_tokens_live_and_stays_there(rig):
    rig = rig(roles=["decode"] * 2, flags=["--conversation-affinity", "--token-aware-placement"])

    def home(name, words):
        return rig.route(saying(text(words)), CHAT, {"x-conversation-id": name}).destination

    heavy = home("heavy", "h" * 40_000)
    assert heavy not in [home(name, name) for name in "abc"]
    assert home("heavy", "something else") == heavy


@pytest.mark.parametrize(
    "asking",
    [
        lambda words: saying(text(words), text("d" * 4000, span=True)),
        lambda words: saying(text(f"{words}###{'d' * 4000}###Why?")),
    ],
)
def test_an_explanation_counts_the_documents_that_a_worker_holds(rig, asking):
    rig = rig(roles=["decode"] * 2, flags=["--auto-spans=###"])
    holder = rig.route(asking("One"), CHAT).destination
    answer = page(rig, "/kvloom/explain", asking("Another"))
    spans = {worker["worker"]: worker["matched_span_tokens"] for worker in answer["workers"]}
    assert answer["choice"] == f"http://{holder}"
    assert (spans.pop(answer["choice"]), list(spans.values())) == (pytest.approx(1000, abs=1), [0])


def test_a_request_follows_documents_that_were_warmed(rig):
    rig, document = rig(roles=["decode"] * 2), "d" * 4000
    holder = rig.route({"model": "m", "spans": [document]}, "/kvloom/spans").destination
    assert rig.route(saying(text(document, span=True)), CHAT).destination == holder


def test_a_body_that_no_parser_reads_is_still_given_a_prefill_worker(rig):
    config = "requestHandler: {parsers: [pluginRef: passthrough-parser]}\n" + SPLITTING
    rig = rig(config, ["decode", "prefill"])
    headers = rig.route(HELLO).headers
    assert headers["x-prefiller-host-port"] == headers["x-llm-d-prefiller-host-port"] == rig.addresses[1]


def test_each_image_returns_to_its_encoder(rig):
    rig = rig(roles=["decode", "encode", "encode"])

    def encoders(*urls):
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return rig.route(saying(text("Hi"), *parts), CHAT).headers.get("x-encoder-hosts-ports")

    first, second = encoders("a", "b").split(",")
    assert {first, second} == set(rig.addresses[1:])
    assert [encoders("b", "a"), encoders("b"), encoders()] == [f"{second},{first}", second, None]


def test_a_bodys_priority_orders_the_queue_and_a_time_limit_sheds_from_it(rig):
    rig = rig(flags=["--max-in-flight=1", "--max-queue-time=1s"])
    running = rig.ask(HELLO).verdict()
    assert rig.picker.metric("llm_d_epp_request_running") == 1
    waiting = []
    for priority in [5, -5]:
        waiting.append(rig.ask({**HELLO, "priority": priority}))
        eventually(lambda: rig.picker.metric("kvloom_router_queue_requests") == len(waiting))
    assert rig.route({"model": "m", "prompt": "x" * 100_000, "priority": 9}).status == 429
    running.outbox.put(None)
    assert waiting[1].verdict().status == 200
    assert page(rig, "/kvloom/live")["held"] == 1


def test_the_live_page_shows_what_was_picked(rig):
    rig = rig()
    rig.route(HELLO)
    figures = eventually(lambda: (figures := page(rig, "/kvloom/live"))["recent"] and figures)
    assert (figures["recent"][0]["worker"], figures["chat"]) == (f"http://{rig.addresses[0]}", False)
    assert "Recent requests" in fetch(rig.picker.metrics_url.replace("/metrics", "/")).text


def test_the_live_page_tells_served_cancelled_rejected_and_refused_requests_apart(rig):
    rig, token = rig(), b'data: {"choices":[{"text":"a"}]}\n\n'
    for status, body, is_whole in [("200", token, True), ("200", token, False), ("400", b"{}", True)]:
        exchange = rig.ask({**HELLO, "stream": True}).verdict()
        exchange.body("request_body")
        exchange.respond(**{":status": status})
        exchange.send(response_body={"body": body, "end_of_stream": is_whole}).outbox.put(None)
        list(exchange.replies)
    assert rig.route(b"not JSON").status == 400
    shown = [(one["outcome"], one["status"]) for one in reversed(page(rig, "/kvloom/live")["recent"])]
    assert shown == [("served", 200), ("abandoned", 200), ("rejected", 400), ("refused", 400)]


def test_a_rank_is_reached_through_the_primary_port(rig):
    rig = rig("plugins: [{type: data-parallel-profile-handler, parameters: {primaryPort: 7000}}]")
    exchange = rig.route(HELLO)
    assert (exchange.destination, exchange.headers["x-data-parallel-host-port"]) == ("127.0.0.1:7000", rig.addresses[0])


def test_the_proxy_scores_workers_by_their_metrics_and_keeps_sessions(binary, tmp_path):
    (tmp_path / "c").write_text(HEAD + "plugins: [type: session-affinity-filter, type: queue-scorer]")
    with StandIn(metrics="vllm:num_requests_waiting 9\n") as busy, StandIn() as idle:
        urls = [f"http://{worker.address}" for worker in [busy, idle]]
        with Program(binary, "route", *urls, "--port=0", f"--picker-config={tmp_path / 'c'}") as router:

            def scores():
                answer = json.loads(fetch(f"{router.url}/kvloom/explain", HELLO).text)
                return [worker["score"] for worker in answer["workers"]]

            eventually(lambda: scores() == [0, 1])
            token = fetch(f"{router.url}/v1/completions", HELLO).headers["x-session-token"]
            idle.metrics = "vllm:num_requests_waiting 99\n"
            eventually(lambda: scores() == [1, 0])
            replies = [fetch(f"{router.url}/v1/completions", HELLO, own) for own in [{}, {"x-session-token": token}]]
            assert [reply.headers["x-kvloom-worker"] for reply in replies] == urls


def test_the_proxy_admits_by_flow_control(binary, tmp_path):
    (tmp_path / "c").write_text(HEAD + "featureGates: [flowControl]\nflowControl: {defaultRequestTTL: 100ms}")
    with (
        StandIn(metrics="vllm:num_requests_waiting 9\n") as worker,
        Program(binary, "route", f"http://{worker.address}", "--port=0", f"--picker-config={tmp_path / 'c'}") as router,
    ):
        refused = fetch(f"{router.url}/v1/completions", HELLO)
        assert (refused.status, "waited too long" in refused.text) == (429, True)
        worker.metrics = "vllm:num_requests_waiting 0\n"
        eventually(lambda: fetch(f"{router.url}/v1/completions", HELLO).status == 200)


@pytest.mark.parametrize("command", [["route", "http://127.0.0.1:1", "--port=0"], ["simulate"]])
def test_a_policys_flag_is_refused_beside_profiles(binary, tmp_path, command):
    (tmp_path / "c").write_text(HEAD + "plugins: [type: queue-scorer]")
    flags = [f"--picker-config={tmp_path / 'c'}", "--max-in-flight=1"]
    run = subprocess.run([binary, *command, *flags], capture_output=True, text=True, timeout=300)
    assert (run.returncode, "would have no effect" in run.stderr) == (1, True)
