#!/usr/bin/env python3
"""Write the reference outputs that the model's tests compare with: greedy continuations by transformers in float32.

usage: make_reference.py HuggingFaceTB/SmolLM2-135M-Instruct > crates/model/tests/data/smollm2-135m.jsonl
(needs torch and transformers)
"""

import json
import sys
from typing import Any

import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]

STEPS = 16
QUESTIONS = {
    "short": "How does a loom work?",
    "code": "Write a Python function that reverses a string.",
    "several-windows": " ".join(f"Shelf {n} holds {n * 7 % 23 + 2} spools." for n in range(1, 45))
    + " Describe this storeroom.",
}


def continuation(model: Any, prompt: list[int]) -> tuple[list[int], list[list[tuple[int, float]]]]:
    """Return the greedy tokens, and the five likeliest with their logprobs at each step."""
    tokens: list[int] = []
    steps = []
    cache = transformers.DynamicCache(config=model.config)
    for _ in range(STEPS):
        with torch.no_grad():
            output = model(
                torch.tensor([tokens[-1:] or prompt]), past_key_values=cache, use_cache=True, logits_to_keep=1
            )
        top = output.logits[0, -1].log_softmax(-1).topk(5)
        steps.append(
            [(int(token), round(float(value), 4)) for token, value in zip(top.indices, top.values, strict=True)]
        )
        tokens.append(steps[-1][0][0])
    return tokens, steps


def main() -> None:
    repository = sys.argv[1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    for name, question in QUESTIONS.items():
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        tokens, steps = continuation(model, prompt)
        case = {
            "id": name,
            "model": repository,
            "prompt_token_ids": prompt,
            "greedy_token_ids": tokens,
            "top_logprobs": steps,
        }
        print(json.dumps(case, separators=(",", ":")))


if __name__ == "__main__":
    main()
