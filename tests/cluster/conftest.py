import contextlib

import pytest
from cluster import TOOLS, Cluster, Release


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    assert (TOOLS / "envoy").exists(), "run scripts/cluster-tools first"
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("cluster"))


@pytest.fixture
def install(cluster, binary):
    with contextlib.ExitStack() as stack:
        yield lambda name, **values: Release(stack, cluster, binary, name, {"proxy": {"enabled": True}, **values})
