"""Replicas of `kvloom route` with a real Valkey, before stand-in workers."""

import contextlib
import json
import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from programs import Program, eventually, fetch, free_port, total
from stand_in import StandIn
from store import Valkey, completion, holders

ADMIN = {"authorization": "Bearer admin"}
LOST = "routing alone"


class Router(Program):
    def send(self, topic, **headers):
        """Returns the worker that answered."""
        reply = fetch(f"{self.url}/v1/completions", completion(topic), headers)
        assert reply.status == 200, reply.text
        return json.loads(reply.text)["by"]

    def holders(self, topic):
        return holders(self.url, topic)

    def metric(self, name):
        return total(fetch(f"{self.url}/metrics").text, f"kvloom_router_{name}")

    def workers(self):
        listed = json.loads(fetch(f"{self.url}/kvloom/workers", headers=ADMIN).text)["workers"]
        return {worker["url"].removeprefix("http://") for worker in listed if worker["up"] and not worker["draining"]}

    def order(self, route, worker):
        assert fetch(f"{self.url}/kvloom/{route}", {"url": f"http://{worker}"}, ADMIN).status == 200


class Rig:
    def __init__(self, stack, binary):
        self.start, self.binary = stack.enter_context, binary
        self.store, self.workers = self.start(Valkey()), [self.start(StandIn()) for _ in range(3)]
        self.addresses = [worker.address for worker in self.workers]

    def router(self, *flags, workers=None, store=None, env=None):
        urls = [f"http://{address}" for address in workers or self.addresses]
        env = {**os.environ, "KVLOOM_SHARED_STATE": store or self.store.url, **(env or {})}
        router = self.start(Router(self.binary, "route", "--port=0", *urls, *flags, env=env))
        router.says("listening on")
        return router


@pytest.fixture
def rig(binary):
    with contextlib.ExitStack() as stack:
        yield Rig(stack, binary)


def assert_shares(sender, receiver, topic):
    worker = sender.send(topic)
    assert eventually(lambda: receiver.holders(topic)) == [worker]
    assert receiver.send(topic) == worker


def test_a_replica_counts_its_peers_requests_in_what_caches_are_worth(rig):
    first, second = rig.router(), rig.router()
    assert second.metric("cache_worth_tokens") == 0 and second.metric('workers_needed{role="decode"}') == 3
    worker = first.send("topic")
    eventually(lambda: second.metric(f'cache_worth_tokens{{worker="http://{worker}"}}') > 0)


def test_replicas_follow_each_others_prefixes_and_a_new_one_starts_warm(rig):
    first, second = rig.router(), rig.router(workers=rig.addresses[::-1])
    for number in range(3):
        assert_shares(first, second, f"first{number}")
        assert_shares(second, first, f"second{number}")
    homes = {topic: first.holders(topic) for topic in ["first0", "first1", "second2"]}
    first.kill()
    second.kill()
    third = rig.router()
    assert {topic: third.holders(topic) for topic in homes} == homes


def test_the_store_holds_no_text_of_a_request(rig):
    first, second = [rig.router("--max-in-flight=1", "--conversation-affinity") for _ in range(2)]
    [worker.gate.clear() for worker in rig.workers]
    with ThreadPoolExecutor(4) as pool:
        names = {"x-session-id": "secret-session", "x-llm-d-inference-fairness-id": "secret-tenant"}
        sent = [pool.submit(first.send, f"secret{number}", **names) for number in range(4)]
        eventually(lambda: first.metric("queue_requests") == 1)
        [worker.gate.set() for worker in rig.workers]
        [one.result() for one in sent]
    eventually(lambda: all(second.holders(f"secret{number}") for number in range(4)))
    [stream] = rig.store.streams()
    entries = rig.store.ask("xrange", stream, "-", "+")
    assert len(entries) > 1000 and b"secret" not in entries


def test_a_slot_that_one_replica_has_taken_is_taken_for_all_until_it_dies(rig):
    first, second = [rig.router("--max-in-flight=1", workers=rig.addresses[:1]) for _ in range(2)]
    rig.workers[0].gate.clear()
    with ThreadPoolExecutor(2) as pool:
        pool.submit(first.send, "running")
        eventually(lambda: second.metric("requests_in_flight") == 1)
        waiting = pool.submit(second.send, "waiting")
        eventually(lambda: second.metric("queue_requests") == 1)
        first.kill()
        eventually(lambda: second.metric("requests_total") == 1)
        rig.workers[0].gate.set()
        assert waiting.result() == rig.addresses[0]
    eventually(lambda: second.metric("shared_state_peers") + second.metric("requests_in_flight") == 0)


def test_adds_and_drains_reach_running_replicas_and_later_ones(rig):
    kept, drained, added = rig.addresses
    first, second = [rig.router("--admin-key=admin", workers=[kept, drained]) for _ in range(2)]
    keyless = rig.router(workers=[kept, drained])
    first.order("workers", added)
    second.order("workers/drain", drained)
    eventually(lambda: first.workers() == second.workers() == {kept, added})
    keyless.says("has no --admin-key")
    eventually(lambda: keyless.metric("worker_up") == 1)

    rig.store.ask("flushall")
    eventually(lambda: first.metric("shared_state_losses") and first.metric("shared_state_up"))
    third = rig.router("--admin-key=admin", workers=[kept, drained])
    assert third.workers() == {kept, added}
    third.order("workers", drained)
    eventually(lambda: first.workers() == second.workers() == {kept, drained, added})


def test_fleets_on_one_store_stay_apart(rig):
    first, second = rig.router("--admin-key=admin"), rig.router("--admin-key=admin")
    others = [rig.router("--admin-key=admin", "--shared-state-name=other"), rig.router(workers=rig.addresses[:2])]
    assert_shares(first, second, "ours")
    assert len(rig.store.streams()) == 3
    assert [(other.holders("ours"), other.metric("shared_state_peers")) for other in others] == [([], 0)] * 2


@pytest.mark.parametrize("fault", ["kill", "freeze", "flush", "overwrite"])
def test_a_lost_store_fails_no_request_and_sharing_resumes(rig, fault):
    routers = first, second = rig.router(), rig.router()
    assert_shares(first, second, "before")
    if fault == "kill":
        rig.store.kill()
    elif fault == "freeze":
        rig.store.process.send_signal(signal.SIGSTOP)
    elif fault == "flush":
        rig.store.ask("flushall")
    else:
        rig.store.ask("eval", "redis.call('flushall') redis.call('set', ARGV[1], 'junk')", 0, *rig.store.streams())
    during = first.send("during")
    eventually(lambda: all(router.send("meanwhile") and router.metric("shared_state_losses") for router in routers))
    if fault in ["kill", "freeze"]:
        assert [router.metric("shared_state_up") for router in routers] == [0, 0]
        routers += (rig.router(),)
        assert routers[2].send("alone") in rig.addresses
        rig.start(Valkey(rig.store.port)) if fault == "kill" else rig.store.process.send_signal(signal.SIGCONT)
    eventually(lambda: all(router.metric("shared_state_up") for router in routers))
    for router in routers:
        assert eventually(lambda router=router: router.holders("during")) == [during]
        assert eventually(lambda router=router: router.holders("before")) == first.holders("before")
        assert sum(LOST in line for line in router.log) == 1
    assert_shares(second, first, "after")
    assert rig.router().holders("before") == first.holders("before")


def test_malformed_entries_are_counted_and_skipped(rig):
    first, second = rig.router(), rig.router()
    assert_shares(first, second, "before")
    [stream], rng = rig.store.streams(), random.Random(0)
    longest = """local best = '' for _, entry in ipairs(redis.call('xrange', KEYS[1], '-', '+')) do
        if #entry[2][2] > #best then best = entry[2][2] end end return best"""
    real = rig.store.ask("eval", longest, 1, stream)
    assert len(real) > 200
    # Past the header, by which the author would skip its own.
    places = [rng.randrange(32, len(real)) for _ in range(10)]
    damaged = [real[:at] + bytes([real[at] ^ 1 << rng.randrange(8)]) + real[at + 1 :] for at in places]
    junk = [b"", b"text", rng.randbytes(1 << 20), *damaged, *[real[:at] for at in places]]
    for entry in junk:
        rig.store.ask("xadd", stream, "*", "e", last=entry)
    rig.store.ask("xadd", stream, "*", "other", "fields", "and", "more")
    third = rig.router()
    assert (third.metric("shared_state_malformed"), third.holders("before")) == (len(junk) + 1, first.holders("before"))
    assert_shares(second, first, "after")
    assert [router.metric("shared_state_losses") for router in [first, second, third]] == [0, 0, 0]


def test_the_stream_is_trimmed_to_a_checkpoint_that_starts_a_replica_warm(rig):
    first = rig.router("--admin-key=admin", workers=rig.addresses[:2])
    first.order("workers", rig.addresses[2])
    homes = {f"topic{number}": [first.send(f"topic{number}")] for number in range(6)}
    [stream] = rig.store.streams()
    for _ in range(25):
        rig.store.ask("xadd", stream, "*", "e", last=bytes(1 << 20))
    eventually(lambda: int(rig.store.ask("memory", "usage", stream, "samples", 0)) < 12 << 20)
    first.kill()
    second = rig.router("--admin-key=admin", workers=rig.addresses[:2])
    assert {topic: second.holders(topic) for topic in homes} == homes
    assert 0 < int(rig.store.ask("ttl", stream)) <= 3600


def test_tls_and_passwords_work_and_no_password_is_logged(rig, tmp_path):
    store = rig.start(Valkey(password="hunter/2", certificates=tmp_path))
    trusting = {"SSL_CERT_FILE": str(store.trusted), "RUST_LOG": "trace"}
    right, wrong = [f"rediss://:{password}@127.0.0.1:{store.tls_port}" for password in ["hunter%2F2", "hunter3"]]
    first, second = [rig.router(store=right, env=trusting) for _ in range(2)]
    assert_shares(first, second, "private")
    refused, untrusting = rig.router(store=wrong, env=trusting), rig.router(store=right)
    refused.says(f"{LOST}.*WRONGPASS")
    untrusting.says(f"{LOST}.*certificate")
    assert refused.send("anyway") and untrusting.send("anyway")
    assert not any("hunter" in line for router in [first, refused, untrusting] for line in router.log)


@pytest.mark.parametrize("url", ["", "127.0.0.1:6379", "http://:hunter2@127.0.0.1", "redis://:hunter2@127.0.0.1:port"])
def test_a_bad_address_stops_the_start_without_being_repeated(binary, url):
    command = [binary, "route", "--port=0", f"http://127.0.0.1:{free_port()}", f"--shared-state={url}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0 and "--shared-state" in result.stderr and "redis://" in result.stderr
    assert "hunter2" not in result.stderr
