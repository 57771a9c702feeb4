#!/usr/bin/env python3
"""Writes the image files that the tests read, and transformers' logprobs for one of them.

Usage: scripts/make_image_fixtures.py   (needs pillow, torch and transformers)
"""

import json
from pathlib import Path
from typing import Any

import torch  # type: ignore[import-not-found]
from PIL import Image, ImageDraw  # type: ignore[import-not-found]
from transformers import AutoModelForImageTextToText, AutoProcessor  # type: ignore[import-not-found]

CRATES = Path(__file__).parent.parent / "crates"
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ORIENTATION = 0x0112


def quarters(width: int, height: int) -> Image.Image:
    """Red and green above blue and white."""
    image = Image.new("RGB", (2, 2))
    image.putdata([(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)])
    return image.resize((width, height), Image.Resampling.NEAREST)


def write_formats(folder: Path) -> None:
    image = quarters(64, 32)
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    clear = image.convert("RGBA")
    clear.paste((0, 0, 0, 0), (32, 16, 64, 32))
    image.save(folder / "progressive.jpg", progressive=True)
    image.convert("L").save(folder / "grey.jpg")
    image.convert("CMYK").save(folder / "cmyk.jpg")
    for kind in ["jpg", "png", "webp"]:
        image.rotate(90, expand=True).save(folder / f"turned.{kind}", exif=exif)
    clear.save(folder / "alpha.png")
    clear.quantize(4).save(folder / "palette.png")
    image.save(folder / "lossy.webp")
    clear.save(folder / "alpha.webp", lossless=True)
    image.save(folder / "moving.gif", save_all=True, append_images=[image.rotate(180)])
    quarters(4032, 3024).save(folder / "12-megapixels.jpg", progressive=True, optimize=True, quality=50)


def write_reference(folder: Path) -> None:
    image = Image.new("RGB", (300, 130), "lightyellow")
    draw = ImageDraw.Draw(image)
    draw.ellipse((15, 20, 105, 110), fill="purple")
    draw.text((125, 35), "LOOM", fill="black", font_size=52)
    image.save(folder / "loom.png", optimize=True)

    question = "What word is written here?"
    options = {"size": {"longest_edge": 1024}}
    processor: Any = AutoProcessor.from_pretrained(MODEL, backend="pil")
    model: Any = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": question}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], return_tensors="pt", **options)
    output = model.generate(
        **inputs, max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    tops = [logits[0].log_softmax(-1).topk(5) for logits in output.logits]
    case = {
        "id": "loom",
        "image": "loom.png",
        "question": question,
        "do_image_splitting": True,
        **options,
        "prompt_token_ids": inputs["input_ids"][0].tolist(),
        "greedy_token_ids": [int(top.indices[0]) for top in tops],
        "top_logprobs": [
            [[int(i), round(float(p), 4)] for i, p in zip(t.indices, t.values, strict=True)] for t in tops
        ],
    }
    (folder / "smolvlm-256m.jsonl").write_text(json.dumps(case, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    for write, crate in [(write_formats, "media"), (write_reference, "kvloom")]:
        data = CRATES / crate / "tests" / "data"
        data.mkdir(exist_ok=True, parents=True)
        write(data)
