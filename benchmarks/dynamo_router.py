#!/usr/bin/env python3
"""Runs NVIDIA Dynamo's KV router before the fake workers of a trace replay, and gives it their KV events.

Dynamo reaches only its own workers, so each fake worker gets an adapter. The adapter turns token ids back into text
and forwards it. It also keeps a copy of the worker's LRU cache, and publishes every block that is stored or evicted
the moment that the request arrives. The tokenizer makes a token of every four letters, as the fake workers count.

Run it with a Python that has ai-dynamo 1.6.1. Flags that it does not know go to Dynamo's frontend.
"""

import argparse
import asyncio
import itertools
import json
import os
import re
import string
import subprocess
import sys
from collections import OrderedDict
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp
from dynamo.llm import KvEventPublisher, ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime

BLOCK_TOKENS = 16
WORDS = [
    "<unk>",
    "<eos>",
    "job-",
    *string.digits,
    *map("".join, itertools.product(string.ascii_lowercase + " ", repeat=4)),
]


def write_model(folder: Path) -> None:
    """The files from which Dynamo builds its preprocessor."""
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "FixedLength", "length": 4},
        "decoder": {"type": "Fuse"},
        "model": {"type": "WordLevel", "unk_token": "<unk>", "vocab": {word: n for n, word in enumerate(WORDS)}},
    }
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 1 << 20}
    files = {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"chat_template": template, "eos_token": "<eos>"},
        "config.json": {**config, "eos_token_id": 1, "vocab_size": len(WORDS)},
    }
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


class Adapter:
    def __init__(self, http: aiohttp.ClientSession, url: str, capacity: int, events: KvEventPublisher) -> None:
        self.http, self.url, self.capacity, self.events = http, url, capacity, events
        self.blocks: OrderedDict[int, None] = OrderedDict()

    def admit(self, ids: list[int]) -> None:
        """Stores a prompt as the worker does: the oldest blocks go first, and a prompt's tail before its head."""
        pieces = zip(*[iter(ids)] * BLOCK_TOKENS, strict=False)
        hashes = list(itertools.accumulate(pieces, lambda last, piece: hash((last, piece)), initial=0))[1:]
        held = sum(1 for _ in itertools.takewhile(self.blocks.__contains__, hashes))
        for block in reversed(hashes):
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        if new := hashes[held:]:
            tokens = ids[held * BLOCK_TOKENS : len(hashes) * BLOCK_TOKENS]
            self.events.publish_stored(tokens, [BLOCK_TOKENS] * len(new), new, hashes[held - 1] if held else None)
        if evicted := [self.blocks.popitem(last=False)[0] for _ in range(len(self.blocks) - self.capacity)]:
            self.events.publish_removed(evicted)

    async def generate(self, request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        """The reply's first token is the worker's name for the job, by which the replay finds its record."""
        ids = list(request["token_ids"])
        body = {"messages": [{"role": "user", "content": "".join(WORDS[token] for token in ids)}], "stream": True}
        async with self.http.post(f"{self.url}/v1/chat/completions", json=body) as reply:
            self.admit(ids)
            if job := re.search(rb"job-(\d+)", await reply.content.readline()):
                yield {"token_ids": [WORDS.index(word) for word in ["job-", *job[1].decode()]]}
            await reply.read()
        yield {"token_ids": [WORDS.index("0")], "finish_reason": "stop"}


async def serve(http: aiohttp.ClientSession, url: str, model: Path) -> None:
    async with http.get(f"{url}/metrics") as metrics, http.get(f"{url}/v1/models") as models:
        capacity = int(re.findall(r'num_gpu_blocks="(\d+)"', await metrics.text())[0])
        name = (await models.json())["data"][0]["id"]
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp")
    endpoint = runtime.endpoint("dynamo.backend.generate")
    config = ModelRuntimeConfig()
    config.total_kv_blocks, config.enable_local_indexer = capacity, True
    events = KvEventPublisher(endpoint, kv_block_size=BLOCK_TOKENS, enable_local_indexer=True)
    await register_model(
        ModelInput.Tokens,
        ModelType.Chat,
        endpoint,
        str(model),
        name,
        worker_type=WorkerType.Aggregated,
        kv_cache_block_size=BLOCK_TOKENS,
        runtime_config=config,
    )
    await endpoint.serve_endpoint(Adapter(http, url, capacity, events).generate)


async def serve_all(urls: list[str], model: Path) -> None:
    connections = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connections, timeout=aiohttp.ClientTimeout()) as http:
        await asyncio.gather(*(serve(http, url, model) for url in urls))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", required=True, help="the router's port")
    parser.add_argument("--dir", required=True, type=Path, help="an empty folder for the model and for discovery")
    parser.add_argument("--workers", required=True, nargs="+", metavar="URL")
    args, frontend_flags = parser.parse_known_args()

    hosts = ["DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST"]
    os.environ.update(dict.fromkeys(hosts, "127.0.0.1"), DYN_FILE_KV=str(args.dir / "kv"), DYN_EVENT_PLANE="zmq")
    os.environ.setdefault("DYN_LOG", "warn")
    write_model(args.dir / "model")
    command = [sys.executable, "-m", "dynamo.frontend", "--discovery-backend", "file", "--router-mode", "kv"]
    command += ["--http-host", "127.0.0.1", "--http-port", args.port]
    with subprocess.Popen(
        [*command, "--router-min-initial-workers", str(len(args.workers)), *frontend_flags]
    ) as frontend:
        try:
            asyncio.run(serve_all(args.workers, args.dir / "model"))
        finally:
            frontend.kill()


if __name__ == "__main__":
    main()
