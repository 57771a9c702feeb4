"""Replicas of the picker with a real Valkey."""

import pytest
from programs import eventually, open_channel
from store import Valkey, completion, holders

PROFILES = """
plugins: [{type: approx-prefix-cache-producer}, {type: prefix-cache-scorer}]
schedulingProfiles: [{name: default, plugins: [pluginRef: prefix-cache-scorer]}]
"""


@pytest.mark.parametrize("config", [None, PROFILES], ids=["policy", "profiles"])
def test_pickers_share_prefixes_and_load_over_tls_and_outlive_the_store(rig, tmp_path, monkeypatch, config):
    with Valkey(password="hunter2", certificates=tmp_path) as store:
        monkeypatch.setenv("SSL_CERT_FILE", str(store.trusted))
        first = rig(config, ["decode"] * 4, [f"--shared-state=rediss://:hunter2@127.0.0.1:{store.tls_port}"])
        homes = {topic: first.route(completion(topic)).destination for topic in ["alpha", "bravo", "charlie"]}
        with first.replica() as witness:
            eventually(lambda: holders(witness.pages, "charlie"))
        with first.replica() as second, open_channel(second.address) as channel:
            assert second.health() == "SERVING"
            assert {topic: holders(second.pages, topic)[0] for topic in homes} == homes

            running = first.ask(completion("running")).verdict()
            eventually(lambda: second.metric("kvloom_router_requests_in_flight") == 1)
            store.kill()
            second.says("routing alone")
            eventually(lambda: second.metric("kvloom_router_requests_in_flight") == 0)
            assert second.health() == "SERVING"
            assert first.route(completion("running"), channel=channel).destination == running.destination
            assert not any("hunter2" in line for line in second.log)
