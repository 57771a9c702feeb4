#!/usr/bin/env python3
"""Runs NVIDIA Dynamo's KV router before the fake workers of router_race.py, and gives it their KV events.

Dynamo reaches only its own workers, so each fake worker gets an adapter. The adapter turns token ids back into text
and forwards it. It also keeps a copy of the worker's LRU cache, and publishes every block that is stored or evicted
the moment that the request arrives. The tokenizer makes a token of every word, as the fake workers do.

Run it with a Python that has ai-dynamo 1.6.1. Flags that it does not know go to Dynamo's frontend.
"""

import argparse
import asyncio
import ctypes
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp
from dynamo.llm import KvEventPublisher, ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime
from fake_workers import BLOCK_TOKENS, CHAT, PrefixCache

# Every word that `kvloom bench` can send is in the file that makes its text.
BENCH_TEXT = Path(__file__).parents[1] / "crates/bench/src/load/text.rs"
WORDS = ["<unk>", "<eos>", *sorted(set(re.findall(r"\b[a-z]+\b", BENCH_TEXT.read_text())))]
PR_SET_PDEATHSIG = 1


def write_model(folder: Path) -> None:
    """The files from which Dynamo builds its preprocessor."""
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "unk_token": "<unk>", "vocab": {word: n for n, word in enumerate(WORDS)}},
    }
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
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
        self.http, self.url, self.cache, self.events = http, url, PrefixCache(capacity), events

    def publish(self, ids: list[int]) -> None:
        hashes, held, evicted = self.cache.admit(ids)
        if new := hashes[held:]:
            tokens = ids[held * BLOCK_TOKENS : len(hashes) * BLOCK_TOKENS]
            self.events.publish_stored(tokens, [BLOCK_TOKENS] * len(new), new, hashes[held - 1] if held else None)
        if evicted:
            self.events.publish_removed(evicted)

    async def generate(self, request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        ids, token = list(request["token_ids"]), [WORDS.index("the")]
        messages = [{"role": "user", "content": " ".join(map(WORDS.__getitem__, ids))}]
        body = {"messages": messages, "max_tokens": request["stop_conditions"]["max_tokens"], "stream": True}
        async with self.http.post(f"{self.url}{CHAT}", json=body) as reply:
            self.publish(ids)
            await reply.content.readline()
            yield {"token_ids": token}
            *_, last, _done = re.findall(rb"data: (.*)", await reply.read())
        yield {"token_ids": token, "finish_reason": "length", "completion_usage": json.loads(last)["usage"]}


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
    command += ["--router-min-initial-workers", str(len(args.workers)), *frontend_flags]
    # The race ends this process with SIGKILL, so the kernel must end the frontend.
    prctl = ctypes.CDLL(None).prctl
    with subprocess.Popen(command, preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL)) as frontend:
        try:
            asyncio.run(serve_all(args.workers, args.dir / "model"))
        finally:
            frontend.kill()


if __name__ == "__main__":
    main()
