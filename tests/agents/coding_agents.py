"""Runs each coding agent for one turn, set up as docs/guides/agents.md says, in its own home, with no real key."""

import json
import os
import subprocess

from programs import Program

MODEL = "ibm-granite/granite-4.0-350m"
CONTEXT = 32768
PATIENCE = 900


def download_model():
    with Program(os.environ["KVLOOM_BINARY"], "engine", MODEL, "--port=0") as engine:
        engine.says("loaded")


def codex(home, url, model, prompt):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
model = "{model}"
model_provider = "kvloom"
model_context_window = {CONTEXT}
check_for_update_on_startup = false
analytics.enabled = false

[model_providers.kvloom]
name = "kvloom"
base_url = "{url}/v1"
env_key = "KVLOOM_API_KEY"
""")
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox=workspace-write", prompt]
    return run(home, command, KVLOOM_API_KEY="none")


def claude(home, url, model, prompt):
    return run(
        home,
        ["claude", "--print", prompt, "--permission-mode=acceptEdits"],
        ANTHROPIC_BASE_URL=url,
        ANTHROPIC_AUTH_TOKEN="none",
        ANTHROPIC_MODEL=model,
        ANTHROPIC_DEFAULT_HAIKU_MODEL=model,
        ANTHROPIC_DEFAULT_SONNET_MODEL=model,
        ANTHROPIC_DEFAULT_OPUS_MODEL=model,
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        DISABLE_AUTOUPDATER="1",
        DISABLE_TELEMETRY="1",
    )


def opencode(home, url, model, prompt):
    options = {"baseURL": f"{url}/v1", "apiKey": "none"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {model: {}}}
    config = {"model": f"kvloom/{model}", "provider": {"kvloom": provider}, "autoupdate": False, "share": "disabled"}
    (home / "project/opencode.json").write_text(json.dumps(config))
    return run(home, ["opencode", "run", prompt], OPENCODE_DISABLE_MODELS_FETCH="1")


def run(home, command, **settings):
    """The agent's answer."""
    path = f"{os.environ['KVLOOM_AGENTS']}/node_modules/.bin:{os.environ['PATH']}"
    env = {"HOME": str(home), "PATH": path, **settings}
    return subprocess.check_output(
        command, cwd=home / "project", env=env, stdin=subprocess.DEVNULL, text=True, timeout=PATIENCE
    )
