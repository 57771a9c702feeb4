import contextlib
import json
from types import SimpleNamespace

import pytest
from cluster import TOOLS, Cluster, Release
from layouts import DECODE, PREFILL
from programs import MODEL, Program, free_port


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    assert (TOOLS / "envoy").exists(), "run scripts/test-tools first"
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("cluster"))


@pytest.fixture(scope="session")
def installer(cluster, binary):
    """Given an exit stack, the function that installs a release for as long as that lasts."""
    proxy = {"proxy": {"enabled": True}}
    return lambda stack: lambda name, **values: Release(stack, cluster, binary, name, proxy | values)


@pytest.fixture
def install(installer):
    with contextlib.ExitStack() as stack:
        yield installer(stack)


@pytest.fixture(scope="module")
def engines(binary):
    """A sidecar finds its decode engine on localhost, and a pool's pods all have one port."""
    port, events = free_port(), free_port()
    common = [binary, "engine", MODEL, "--threads=1", "--kv-cache-memory=256MiB"]
    to_picker = {"endpoint": f"tcp://127.0.0.1:{events}", "topic": f"kv@{DECODE}:{port}@{MODEL}"}
    publishing = json.dumps({"enable_kv_cache_events": True, **to_picker})
    with (
        Program(*common, f"--host={PREFILL}", f"--port={port}") as prefill,
        Program(*common, "--port=0", f"--kv-events-config={publishing}") as decode,
    ):
        yield SimpleNamespace(port=port, events=events, prefill=prefill.url, decode=decode.url)
