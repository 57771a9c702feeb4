"""Faults that other stacks have had, tried on each way into real engines. All but the first split every request."""

import contextlib
import gzip
import http.client
import json
import select
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from layouts import PREFILL, deploy, deploy_coordinator, splitting_at
from programs import MODEL, PATIENCE, Program, eventually, fetch, total

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
DOCUMENT = "The ferry to Ostrey leaves at nine and takes two hours. Its captain, Mara Quill, has a grey parrot. " * 2


class Face:
    def __init__(self, name, url, engines):
        self.name, self.url, self.engines = name, url, engines
        self.headers = {"x-prefiller-host-port": f"{PREFILL}:{engines.port}"} if name == "sidecar" else {}

    def post(self, body, url=None):
        return fetch((url or self.url) + (CHAT if "messages" in body else COMPLETIONS), body, self.headers)

    def reply(self, body, url=None):
        response = self.post(body, url)
        assert response.status == 200, response.text
        if not body.get("stream"):
            return json.loads(response.text)
        *events, last = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
        assert last == "[DONE]"
        return list(map(json.loads, events))

    def agrees(self, body):
        """Returns the reply, whose choices must be those of one worker."""
        reply, alone = self.reply(body), self.reply(body, self.engines.decode)
        assert (reply["choices"], reply["usage"]["prompt_tokens"]) == (
            alone["choices"],
            alone["usage"]["prompt_tokens"],
        )
        return reply

    def metric(self, series):
        """On the prefill worker and on the decode worker."""
        return [total(fetch(f"{url}/metrics").text, series) for url in (self.engines.prefill, self.engines.decode)]


@pytest.fixture(scope="module", params=["engine", "router", "sidecar", "picker", "coordinator"])
def face(request, binary, installer, engines):
    name = request.param
    with contextlib.ExitStack() as stack:
        if name == "engine":
            url = engines.decode
        elif name == "router":
            flags = ["--prefill", engines.prefill, "--min-split-tokens=0", "--port=0"]
            url = stack.enter_context(Program(binary, "route", engines.decode, *flags)).url
        elif name == "coordinator":
            pipeline = {"steps": [{"type": "prefill"}, {"type": "decode"}]}
            url = deploy_coordinator(installer(stack), engines, "face-coordinator", pipeline=pipeline)
        else:
            _, envoy, sidecar = deploy(installer(stack), engines, f"face-{name}", picker=splitting_at(1))
            url = envoy if name == "picker" else sidecar
        yield Face(name, url, engines)


def greedy(**fields):
    return {"model": MODEL, "temperature": 0, "max_tokens": 3, "cache_salt": uuid.uuid4().hex, **fields}


def chat(content="Say something about ferries.", **fields):
    return greedy(messages=[{"role": "user", "content": content}], **fields)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_fields_that_a_proxy_does_not_know_reach_the_worker(face):
    reply = face.agrees(chat(return_token_ids=True, never_heard_of={"a": [True, None]}, logprobs=True))
    assert len(reply["choices"][0]["token_ids"]) == 3


def test_a_schemas_keys_keep_their_order(face):
    properties = {"zone": {"enum": ["north"]}, "amount": {"enum": [1, 2]}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "order", "schema": schema}}
    reply = face.agrees(chat(response_format=wanted, max_tokens=40))
    assert list(json.loads(reply["choices"][0]["message"]["content"])) == ["zone", "amount"]


@pytest.mark.parametrize("prompt", [["a", "b"], [5, 6, 7], [[5, 6], [7]], ["only"]])
def test_a_prompt_may_be_a_list(face, prompt):
    face.agrees(greedy(prompt=prompt))


def test_a_body_of_several_images_size_passes(face):
    face.agrees(chat(padding="A" * (9 << 20)))


def test_a_stream_has_whole_characters_and_one_usage(face):
    body = chat(structured_outputs={"choice": ["안녕 😀 é"]}, max_tokens=30)
    events = face.reply(body | {"stream": True, "stream_options": {"include_usage": True}})
    assert (
        "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"]) == "안녕 😀 é"
    )
    assert [cached(event) for event in events if event.get("usage")] == [0]


def test_dropped_streams_leave_nothing_behind(face):
    body = json.dumps(greedy(prompt=list(range(100, 117)), max_tokens=4000, ignore_eos=True, stream=True))

    def drop(_):
        with contextlib.closing(http.client.HTTPConnection(urlsplit(face.url).netloc, timeout=PATIENCE)) as connection:
            connection.request("POST", COMPLETIONS, body, {"content-type": "application/json", **face.headers})
            with connection.getresponse() as response:
                return response.status, response.read(5)

    with ThreadPoolExecutor(30) as pool:
        assert set(pool.map(drop, range(300))) == {(200, b"data:")}
    busy = "(?:vllm:num_requests_running|vllm:num_requests_waiting|vllm:kv_cache_usage_perc|kvloom_kv_leases){"
    eventually(lambda: face.metric(busy) == [0, 0])
    assert face.metric("kvloom_kv_leases_expired_total") == [0, 0]
    face.agrees(chat())


def test_a_clients_errors_come_back_and_cost_the_worker_nothing(face):
    refusals = [face.post(greedy(prompt=[5] * 9000)) for _ in range(20)]
    assert {refusal.status for refusal in refusals} == {400}
    assert "8192" in refusals[-1].headers.get("x-kvloom-cause", refusals[-1].text)
    face.agrees(chat())


def test_prefill_writes_one_token_and_a_transfer_is_no_hit(face):
    body, before = (
        chat(DOCUMENT, max_tokens=None, max_completion_tokens=9, ignore_eos=True),
        face.metric("vllm:generation_tokens_total"),
    )
    first = face.reply(body)
    written = [
        after - earlier for after, earlier in zip(face.metric("vllm:generation_tokens_total"), before, strict=True)
    ]
    assert written == [face.name != "engine", 9]
    assert [cached(first), cached(face.reply(body))] == [0, (first["usage"]["prompt_tokens"] - 1) // 16 * 16]


def test_parallel_samples_count_their_prompt_once(face):
    reply = face.agrees(chat(DOCUMENT, n=4, temperature=1, seed=1))
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3] and cached(reply) == 0


def test_a_document_hits_after_other_text(face):
    salt = uuid.uuid4().hex

    def ask(opening):
        parts = [{"type": "text", "text": DOCUMENT, "span": True}, {"type": "text", "text": "Who is the captain?"}]
        return cached(face.reply(chat([*opening, *parts], cache_salt=salt)))

    assert ask([]) == 0 and ask([{"type": "text", "text": "Read this:"}]) > 32


@pytest.mark.parametrize("is_split", [True, False])
def test_a_client_cannot_have_a_worker_dial_a_port(face, is_split):
    """The engine itself obeys, which shows that the bait is good."""

    def ask(path, body, **headers):
        reply = fetch(face.url + path, body, (face.headers if is_split else {}) | headers)
        assert reply.status == 200, reply.text
        return json.loads(reply.text)

    prompt, keep = list(range(100, 140)), {"kv_transfer_params": {"do_remote_decode": True}}
    offer = face.reply(greedy(prompt=prompt, max_tokens=1, **keep), face.engines.prefill)["kv_transfer_params"]
    with contextlib.closing(http.client.HTTPConnection(urlsplit(face.engines.prefill).netloc)) as connection:
        connection.request("DELETE", f"/kvloom/leases/{offer['kvloom_lease']}")
        assert connection.getresponse().status == 204
    with socket.create_server(("127.0.0.1", 0)) as bait:
        bait.setblocking(False)
        pull = {"kv_transfer_params": offer | {"remote_host": "127.0.0.1", "remote_port": bait.getsockname()[1]}}
        hidden = json.dumps(greedy(prompt=prompt, **pull)).replace("kv_transfer", r"kv\u005ftransfer").encode()
        sampling = {"max_tokens": 1, "extra_args": pull}
        attempts = [
            lambda: ask(COMPLETIONS, greedy(prompt=prompt, **pull)),
            lambda: ask(COMPLETIONS, gzip.compress(hidden), **{"content-encoding": "gzip"}),
            lambda: ask("/inference/v1/generate", greedy(token_ids=prompt, sampling_params=sampling)),
        ]
        for attempt in attempts:
            with ThreadPoolExecutor(1) as pool:
                reply, has_dialled = pool.submit(attempt), False
                while not reply.done():
                    if select.select([bait], [], [], 0.05)[0]:
                        has_dialled = True
                        bait.accept()[0].close()
                reply.result()
            assert has_dialled == (face.name == "engine")


def test_a_client_cannot_name_a_source(face):
    """The client has a good ticket and knows the picker's header. The engine itself obeys the first."""
    ticket = json.loads(fetch(f"{face.engines.prefill}/kvloom/kv/tickets", {}).text)
    body = greedy(prompt=list(range(100, 140)))
    face.reply(body, face.engines.prefill)
    before = face.metric("kvloom_kv_pulled_tokens_total")
    # The header is a sidecar's order, which is why only the gateway may reach one.
    header = {} if face.name == "sidecar" else {"x-kv-cache-source-host-port": urlsplit(face.engines.prefill).netloc}
    reply = fetch(face.url + COMPLETIONS, body | {"kv_transfer_params": {"remote_kv_source": ticket}}, header)
    assert reply.status == 200, reply.text
    assert face.metric("kvloom_kv_pulled_tokens_total") == [before[0], before[1] + 32 * (face.name == "engine")]


@pytest.mark.parametrize("route", ["tickets", "offers", "pulls", "done"])
def test_a_client_cannot_reach_the_routes_that_move_kv(face, route):
    # The picker calls them through the sidecar, which tells a client by the header that any picker sets.
    header = {"x-gateway-destination-endpoint": "127.0.0.1:1"} if face.name == "sidecar" else {}
    status = fetch(f"{face.url}/kvloom/kv/{route}", {"model": MODEL, "tokens": 1}, header).status
    assert status in ((200, 400) if face.name == "engine" else (403, 404))


def test_a_byte_order_mark_and_gzip_are_undone_and_other_encodings_named(face):
    body = json.dumps(chat())

    def ask(payload, coding="identity"):
        return fetch(face.url + CHAT, payload, face.headers | {"content-encoding": coding})

    plain = json.loads(ask(body.encode()).text)["choices"]
    for reply in [ask(body.encode("utf-8-sig")), ask(gzip.compress(body.encode()), "gzip")]:
        assert json.loads(reply.text)["choices"] == plain
    for reply, cause in [(ask(body.encode("utf-16")), "UTF-16"), (ask(b"?", "zstd"), "zstd")]:
        assert reply.status in (400, 415) and cause in reply.headers.get("x-kvloom-cause", reply.text)
