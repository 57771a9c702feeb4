"""The picker has real engines pull from each other, one behind a sidecar and one not."""

import json
import uuid

from layouts import deploy
from programs import MODEL, fetch, total

SCATTERING = {
    "config": {"plugins": [{"type": "p2p-source-producer"}, {"type": "random-picker"}]},
    "flags": {"allow-experimental-plugins": True},
}


def test_an_engine_pulls_from_the_source_that_the_picker_names_with_or_without_a_sidecar(install, engines):
    _, url, _ = deploy(install, engines, "pulls", picker=SCATTERING)

    def metric(series):
        return [total(fetch(f"{engine}/metrics").text, series) for engine in (engines.prefill, engines.decode)]

    body = {"model": MODEL, "prompt": list(range(100, 250)), "max_tokens": 3, "temperature": 0, "logprobs": 2}
    for _ in range(40):
        salted = body | {"cache_salt": uuid.uuid4().hex}
        cold, *later = [json.loads(fetch(f"{url}/v1/completions", salted).text) for _ in range(3)]
        for reply in later:
            assert (reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]) == (
                cold["choices"],
                144,
            )
        if all(metric("kvloom_kv_pulled_tokens_total")):
            break
    assert all(metric("kvloom_kv_pulled_tokens_total"))
    assert metric("kvloom_kv_pulls_failed_total") == [0, 0]
