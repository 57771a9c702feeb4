import contextlib
import re
import subprocess
import threading
import urllib.request

import pytest
from programs import MODEL


@contextlib.contextmanager
def running(command):
    """Starts a server on a free loopback port and yields its URL."""
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                print(line, end="")
                if "listening on " in line:
                    threading.Thread(target=process.stderr.read, daemon=True).start()
                    yield line.split("listening on ")[1].strip()
                    return
            pytest.fail("the server did not start")
        finally:
            process.kill()


@pytest.fixture(scope="session", params=["unsplit", "split"])
def url(binary, request):
    is_split = request.param == "split"
    flags = ["--prefill", "1", "--decode", "1", "--min-split-tokens", "0"] if is_split else []
    with running([binary, "serve", MODEL, *flags]) as url:
        yield url
        with urllib.request.urlopen(f"{url}/metrics") as page:
            pulled = re.findall(r"^kvloom_kv_blocks_pulled_total\S* (\d+)", page.read().decode(), re.MULTILINE)
        assert any(map(int, pulled)) == is_split
