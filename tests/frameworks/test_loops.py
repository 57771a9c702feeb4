"""Agent frameworks complete tool loops on real weights, with no call forced, and find each turn in the cache.

They need 7 GB of models, so they run only with KVLOOM_FRAMEWORKS=1, in an environment with this folder's requirements.
"""

import itertools
import json
import os
import time

import frameworks
import pytest
from programs import Program, eventually, fetch, total

pytestmark = pytest.mark.skipif(not os.environ.get("KVLOOM_FRAMEWORKS"), reason="set KVLOOM_FRAMEWORKS=1")

BLOCK = 16
INSTRUCTIONS = "You are a careful assistant. Use the tools to do what the user asks, then say what you did."
TASKS = [
    "What is the weather in Paris?",
    "Save a short poem about looms in poem.txt.",
    "Write a Python function that reverses a string to the file reverse.py.",
    "Read the file notes.txt and tell me what it says.",
    "Read the file city.txt, and then get the weather in the city that it names.",
    'Write a JSON config with a "host" and a "port" to config.json.',
    "What is the weather in Zürich and in Kraków?",
]


class Workspace:
    """Tools that note their results, and call `pause` before they return."""

    def __init__(self, pause):
        self.results = []

        def answer(text):
            self.results.append(text)
            pause()
            return text

        def get_weather(city: str) -> str:
            """Gives the current weather in a city."""
            return answer(f"It is foggy and 11 degrees in {city}.")

        def read_file(path: str) -> str:
            """Gives the text of a file."""
            return answer("Lyon" if "city" in path else "Order more linen thread on Friday.")

        def write_file(path: str, content: str) -> str:
            """Writes text to a file."""
            return answer(f"Wrote {len(content)} characters to {path}.")

        self.tools = [get_weather, read_file, write_file]


def serve(binary, model):
    return Program(binary, "serve", model, "--served-model-name=model", "--max-model-len=4096", "--port=0")


@pytest.fixture(scope="module")
def granite(binary):
    with serve(binary, "ibm-granite/granite-4.0-350m") as server:
        yield server.url


@pytest.fixture(scope="module")
def smollm3(binary):
    with serve(binary, "HuggingFaceTB/SmolLM3-3B") as server:
        yield server.url


@pytest.fixture(scope="module", params=[0, 1], ids=["instant_tools", "slow_tools"])
def tool_seconds(request):
    return request.param


@pytest.fixture(scope="module")
def loops(tool_seconds):
    """The turns of each loop that has been completed with such tools."""
    return []


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("framework", frameworks.ALL)
def test_a_framework_completes_a_tool_loop(granite, tool_seconds, loops, framework, task):
    workspace = Workspace(lambda: time.sleep(tool_seconds))
    body = {"max_tokens": 400, "max_output_tokens": 400, "cache_salt": f"{framework.__name__} {tool_seconds}"}
    answer, turns = framework(granite, INSTRUCTIONS, task, workspace.tools, body)
    print(turns, workspace.results, repr(answer))
    loops.append(turns)
    assert answer and workspace.results and "tool_call" not in answer


def test_those_loops_found_the_last_prompt_and_reply_cached(request, tool_seconds, loops):
    reason = "where the model insists on a \\u escape, only idle time can mend the call: 24 of 26 turns hit"
    request.applymarker(pytest.mark.xfail(tool_seconds == 0, reason=reason))
    missed = [last.prompt + last.reply - turn.cached for turns in loops for last, turn in itertools.pairwise(turns)]
    hits = sum(tokens <= BLOCK for tokens in missed)
    print(f"{hits} of {len(missed)} turns missed at most a block: {missed}")
    assert missed and hits >= 0.95 * len(missed)


@pytest.mark.parametrize("framework", frameworks.ALL)
def test_after_stripped_reasoning_and_a_pause_only_the_new_message_is_computed(smollm3, framework):
    def pause():
        time.sleep(0.5)
        eventually(lambda: total(fetch(f"{smollm3}/metrics").text, "kvloom_prompts_expected") == 0)

    def tokens(text):
        return json.loads(fetch(f"{smollm3}/tokenize", {"prompt": text}).text)["count"]

    def computed_ahead():
        return total(fetch(f"{smollm3}/metrics").text, "kvloom_tokens_computed_ahead_total")

    workspace, before = Workspace(pause), computed_ahead()
    body = {"thinking_token_budget": 24, "max_tokens": 200, "max_output_tokens": 200, "cache_salt": framework.__name__}
    task = "Save this line to poem.txt, and then say only Done: The loom weaves linen by day and wool at night."
    answer, turns = framework(smollm3, INSTRUCTIONS, task, workspace.tools[2:], body)
    print(turns, workspace.results, repr(answer))
    assert answer and len(workspace.results) == len(turns) - 1 > 0 and computed_ahead() > before
    for turn, result in zip(turns[1:], workspace.results, strict=True):
        new_message = tokens(f"<tool_response>\n{result}\n</tool_response><|im_end|>\n<|im_start|>assistant\n")
        assert turn.prompt - turn.cached <= new_message + BLOCK
