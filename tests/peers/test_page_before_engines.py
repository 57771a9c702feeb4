"""The live page in Chromium, before other engines and before a model that reasons."""

import os

import pytest
from browser import converse, fits_a_phone, open_page, second_turn_reuses_the_first, stop_a_long_reply
from engines import llama_cpp, needs, sglang, vllm
from faces import router
from playwright.sync_api import expect
from programs import Program

ENGINES = {sglang: "KVLOOM_SGLANG", vllm: "KVLOOM_VLLM", llama_cpp: "KVLOOM_LLAMA_SERVER"}


@pytest.mark.parametrize("start", [pytest.param(start, marks=needs(name)) for start, name in ENGINES.items()])
def test_a_chat_shows_its_reuse_and_can_be_stopped(binary: str, start) -> None:
    with start() as engine, router(binary, engine.wait().url) as face, open_page(face.url) as page:
        expect(page.locator("#workers")).to_contain_text("SmolLM2")
        second_turn_reuses_the_first(page)
        stop_a_long_reply(page)
        assert fits_a_phone(page, start.__name__)


@needs("KVLOOM_REASONING_MODEL")
def test_reasoning_comes_apart_from_the_answer(binary: str) -> None:
    model = [os.environ["KVLOOM_REASONING_MODEL"], "--quantization=int8", "--max-model-len=2048"]
    with Program(binary, "serve", *model, "--port=0") as server, open_page(server.url) as page:
        converse(page, "What is 2 + 2? Think in one short sentence.")
        reasoning, answer = (page.inner_text(part) for part in [".reasoning", ".assistant"])
        assert reasoning.strip() and "think>" not in reasoning + answer and ("4" in answer or "four" in answer)
        stop_a_long_reply(page)
        assert fits_a_phone(page, "reasoning")
