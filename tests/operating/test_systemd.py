"""The sample unit's command, run with the unit's environment and no other."""

import configparser
import os
import shlex
import signal
from pathlib import Path

from operating import CHAT, chat, lines, picked, post
from programs import MODEL, ROOT, Program


def test_the_unit_serves_with_no_home_and_survives_a_reload(binary: str, tmp_path: Path) -> None:
    text = (ROOT / "deploy/systemd/kvloom.service").read_text()
    folders = {specifier: tmp_path / specifier for specifier in "CEL"}
    for specifier, folder in folders.items():
        (folder / "kvloom").mkdir(parents=True)
        text = text.replace(f"%{specifier}", str(folder))
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(text)
    environment = dict([unit["Service"]["Environment"].split("=")]) | {"HF_HUB_OFFLINE": "1"}
    # The model is found only if kvloom looks in the unit's cache directory.
    (folders["C"] / "kvloom/huggingface").symlink_to(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"))
    (folders["E"] / "kvloom/kvloom.yaml").write_text(f"model: {MODEL}\nport: 0\nthreads: 1\nkv-cache-memory: 128MiB")
    (folders["E"] / "kvloom/keys.yaml").write_text("- {name: alice, key: key}")

    with Program(binary, *shlex.split(unit["Service"]["ExecStart"])[1:], env=environment) as server:
        url = server.url + CHAT
        server.process.send_signal(signal.SIGHUP)
        server.says("read 1 API keys")
        assert post(url, chat(max_tokens=1), x_api_key="key").status == 200
        assert picked(lines(folders["L"] / "kvloom/access.log", 1)[0], "tenant status") == ("alice", 200)
