import pytest
from programs import MODEL, Program, fetch, total


@pytest.fixture(scope="session", params=["unsplit", "split"])
def url(binary, request):
    is_split = request.param == "split"
    flags = ["--prefill", "1", "--decode", "1", "--min-split-tokens", "0"] if is_split else []
    with Program(binary, "serve", MODEL, "--port=0", *flags) as server:
        yield server.url
        assert bool(total(fetch(f"{server.url}/metrics").text, "kvloom_kv_blocks_pulled_total")) == is_split
