"""A real SGLang server with two data-parallel ranks."""

from collections.abc import Iterator

import checks
import pytest
from apis import APIS, GENERATE
from engines import needs, sglang
from faces import Face, router

pytestmark = needs("KVLOOM_SGLANG")


@pytest.fixture(scope="module")
def face(binary: str) -> Iterator[Face]:
    with sglang("--dp-size 2") as engine, router(binary, engine.wait().url, "--data-parallel-size=2") as face:
        yield face


def test_each_ranks_cache_is_sized(face: Face) -> None:
    checks.knows_each_ranks_cache(face)


@pytest.mark.parametrize("path", [*APIS, GENERATE])
def test_each_rank_is_reached(face: Face, path: str) -> None:
    checks.reaches_each_rank(face, path)
