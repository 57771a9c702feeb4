import json
import os
import subprocess

import pytest
from programs import MODEL, ROOT


@pytest.fixture(scope="session")
def binary():
    """The `kvloom` that `cargo test` builds, brought up to date, or the one in `KVLOOM_BINARY`."""
    if given := os.environ.get("KVLOOM_BINARY"):
        return given
    build = ["cargo", "test", "--workspace", "--test", "commands", "--no-run", "--message-format", "json"]
    messages = map(json.loads, subprocess.check_output(build, cwd=ROOT).splitlines())
    return next(m["executable"] for m in messages if m.get("executable") and m["target"]["kind"] == ["bin"])


@pytest.fixture(scope="session")
def model():
    return MODEL
