#!/usr/bin/env python3
"""Write the attention that a question pays to each earlier token, from transformers' own weights in float32.

usage: make_attention_reference.py > crates/model/tests/data/attention.json    (needs torch and transformers)
"""

import json

import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = (
    "<|im_start|>user\nThe mill at Ashby was built in 1791 and wove linen. Its wheel stood idle after the flood of "
    "1852.\n\nThe dye works across the river used woad, and later indigo that came by barge from the coast.\n\n"
)
QUESTION = "When was the mill built?<|im_end|>\n<|im_start|>assistant\n"


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="eager")
    context, question = (tokenizer.encode(text, add_special_tokens=False) for text in (CONTEXT, QUESTION))
    with torch.no_grad():
        layers = model(torch.tensor([context + question]), output_attentions=True).attentions
    # Layer, head, question token, context token. The softmax is taken again over the context alone.
    weights = torch.cat(layers)[:, :, len(context) :, : len(context)]
    shares = (weights / weights.sum(-1, keepdim=True)).mean((0, 1, 2))
    print(json.dumps({"model": MODEL, "tokens": context + question, "shares": [round(x, 6) for x in shares.tolist()]}))


if __name__ == "__main__":
    main()
