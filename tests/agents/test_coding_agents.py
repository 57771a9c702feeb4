"""The real coding agents, with their default tools. `scripts/test-agents` installs them and runs this."""

import json
import os
import socket
from itertools import pairwise

import pytest
from coding_agents import MODEL, claude, codex, opencode
from programs import ROOT, Program, eventually, fetch
from wiretap import Wiretap

pytestmark = pytest.mark.skipif("KVLOOM_AGENTS" not in os.environ, reason="run scripts/test-agents")

NOTE = "Warp crosses weft, é 🧵"
PATCH = f"*** Begin Patch\n*** Add File: note.txt\n+{NOTE}\n*** End Patch\n"
CAT = ["exec_command", {"cmd": "cat note.txt"}]
# Codex offers custom tools and a tool search only to the models that it knows by name.
SCRIPTS = {
    "codex": (
        codex,
        "scripted",
        [["goals__get_goal", {}], ["exec_command", {"cmd": f"echo '{NOTE}' > note.txt"}], CAT],
    ),
    "codex-custom": (
        codex,
        "gpt-5.5",
        [["tool_search", {"query": "get_goal"}], ["goals__get_goal", {}], ["apply_patch", {"input": PATCH}], CAT],
    ),
    "claude": (
        claude,
        "scripted",
        [
            ["ToolSearch", {"query": "select:CronList", "max_results": 1}],
            ["CronList", {}],
            ["Write", {"file_path": "@/note.txt", "content": f"{NOTE}\n"}],
            ["Bash", {"command": "cat note.txt"}],
        ],
    ),
    "opencode": (
        opencode,
        "scripted",
        [["write", {"filePath": "@/note.txt", "content": f"{NOTE}\n"}], ["bash", {"command": "cat note.txt"}]],
    ),
}
# What shows that the agent knew the tool.
RESULTS = {
    "goals__get_goal": '"goal":null',
    "tool_search": '{"name":"goals__get_goal"',
    "ToolSearch": '{"name":"CronList"',
    "CronList": "No scheduled jobs",
}


@pytest.fixture
def home(tmp_path):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "the agents must not reach a network"
    (tmp_path / "project").mkdir()
    return tmp_path


@pytest.mark.parametrize(("agent", "model", "calls"), SCRIPTS.values(), ids=SCRIPTS)
def test_a_turn_runs_tools_with_a_scripted_worker(binary, home, agent, model, calls):
    script = json.dumps(calls).replace("@", str(home / "project"))
    with (
        Program(ROOT / "target/debug/examples/scripted_worker", model, script) as worker,
        Program(binary, "route", worker.url, "--port=0") as router,
        Wiretap(router.url) as tap,
    ):
        eventually(lambda: fetch(f"{router.url}/health").status == 200)
        answer = agent(home, tap.url, model, "Write a note, and read it back.")
    assert tap.statuses() == {200}
    assert (home / "project/note.txt").read_text() == f"{NOTE}\n"
    assert "The tool said:" in answer and NOTE in answer

    # Each request only adds to the one before, and has the model's reasoning and call as they were written.
    asked = [json.loads(line.removeprefix("asked ")) for line in worker.log if line.startswith("asked ")]
    steps = [step for step in asked if step["tools"]]
    assert len(steps) == len(calls) + 1
    for (before, after), (name, arguments) in zip(pairwise(steps), json.loads(script), strict=True):
        known = len(before["messages"])
        assert (after["tools"], after["messages"][:known]) == (before["tools"], before["messages"])
        reply = after["messages"][known]
        assert reply["reasoning"] == "Let me see."
        assert [call["function"] for call in reply["tool_calls"]] == [{"name": name, "arguments": arguments}]
        assert RESULTS.get(name, "") in after["messages"][known + 1]["content"]


@pytest.mark.parametrize("agent", [codex, claude, opencode])
def test_a_turn_ends_on_a_real_model(binary, home, agent):
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    with Program(binary, "serve", MODEL, "--port=0", env=offline) as server, Wiretap(server.url) as tap:
        eventually(lambda: fetch(f"{server.url}/health").status == 200)
        answer = agent(home, tap.url, MODEL, "What is the capital of France? Answer in one word.")
    print("The answer:", answer)
    assert tap.statuses() == {200} and answer.strip()
