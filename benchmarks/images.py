#!/usr/bin/env python3
"""First-token time on a new image and on the same image again, for running OpenAI-compatible servers.

Usage: benchmarks/images.py NAME=URL... [--size 1024x768] [--rounds 3] [--no-split] [--moved]   (needs pillow)

The servers take turns within each round, and all get the same JPEG. Times are medians, in seconds.
"""

import argparse
import base64
import io
import json
import statistics
import time
import urllib.request
from typing import Any

from PIL import Image  # type: ignore[import-not-found]

# What stands before and after the image. The last moves the image, so only its embeddings can be reused.
CASES = {
    "new": ("", "Describe this picture."),
    "cached": ("", "Which colour is there most of?"),
    "moved": ("Here is a picture that I took.", "Describe it."),
}
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def picture(size: tuple[int, int]) -> str:
    """Smooth random colours, as a data URL. No two calls give the same."""
    bands = [Image.effect_noise((24, 24), 80).resize(size, Image.Resampling.BICUBIC) for _ in range(3)]
    image = Image.merge("RGB", bands).rotate(time.time_ns() % 3600 / 10)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def first_token(url: str, image: str, case: str, fields: dict[str, Any]) -> tuple[float, int]:
    """The seconds that a reply of one token takes, and the prompt's length."""
    before, after = CASES[case]
    parts: list[dict[str, Any]] = [{"type": "text", "text": before}] if before else []
    parts += [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": after}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "temperature": 0, **fields}
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    began = time.perf_counter()
    with OPENER.open(request) as response:
        reply = json.load(response)
    return time.perf_counter() - began, reply["usage"]["prompt_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--size", default="1024x768", help="the image's width and height")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-split", action="store_true", help="one tile; vLLM needs --trust-request-mm-kwargs")
    parser.add_argument("--moved", action="store_true", help="also show the image after other text")
    arguments = parser.parse_args()
    servers = dict(server.split("=", 1) for server in arguments.servers)
    width, height = map(int, arguments.size.split("x"))
    fields = {"mm_processor_kwargs": {"do_image_splitting": False}} if arguments.no_split else {}

    cases = [case for case in CASES if case != "moved" or arguments.moved]
    runs: dict[tuple[str, str], list[tuple[float, int]]] = {(name, case): [] for name in servers for case in cases}
    for _ in range(arguments.rounds):
        image = picture((width, height))
        for (name, case), results in runs.items():
            results.append(first_token(servers[name], image, case, fields))

    print(f"{'server':12}{'tokens':>8}" + "".join(f"{case:>10}" for case in cases))
    for name in servers:
        medians = [statistics.median(seconds for seconds, _ in runs[name, case]) for case in cases]
        print(f"{name:12}{runs[name, 'new'][0][1]:8}" + "".join(f"{median:10.3f}" for median in medians))


if __name__ == "__main__":
    main()
