"""Starts real SGLang, vLLM and llama.cpp servers on CPU, installed as `docs/reference/other-engines.md` says."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Self

import pytest
from programs import MODEL, eventually, fetch, free_port

BLOCK = 16
CACHE_TOKENS = 1024
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": "127.0.0.1", "VLLM_HOST_IP": "127.0.0.1"}


def needs(variable: str) -> pytest.MarkDecorator:
    return pytest.mark.skipif(not os.environ.get(variable), reason=f"set {variable}")


def weights() -> Path:
    """The model's folder in the Hugging Face cache, where any kvloom command that has served it has put it."""
    hub = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"), "hub")
    return next(hub.glob(f"models--{MODEL.replace('/', '--')}/snapshots/*/model.safetensors")).parent


class Engine:
    """A server with all of its processes. Leaving its `with` block kills them, and shows the end of their log."""

    def __init__(self, variable: str, flags: str, env: dict[str, str], ready: str = "/health") -> None:
        self.port, self.ready = free_port(), ready
        self.url = f"http://127.0.0.1:{self.port}"
        self.command = shlex.split(f"{os.environ[variable]} {flags} --host 127.0.0.1 --port {self.port}")
        self.env = os.environ | LOOPBACK | {"HF_HUB_OFFLINE": "1"} | env
        self.log = tempfile.NamedTemporaryFile(suffix=".log")
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self.command, env=self.env, stdout=self.log, stderr=self.log, process_group=0)

    def said(self) -> str:
        return Path(self.log.name).read_text(errors="replace")

    def wait(self) -> Self:
        def is_ready() -> bool:
            assert self.process.poll() is None, self.said()[-8000:]
            return fetch(self.url + self.ready).status == 200

        eventually(is_ready)
        return self

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        print(self.url, "said:\n", self.said()[-3000:])
        self.log.close()


def sglang(flags: str = "") -> Engine:
    common = f"""-m sglang.launch_server --model-path {weights()} --served-model-name {MODEL} --device cpu
        --attention-backend torch_native --dtype float32 --disable-overlap-schedule --context-length {CACHE_TOKENS}
        --max-total-tokens {CACHE_TOKENS} --page-size {BLOCK} --enable-metrics --enable-cache-report"""
    env = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_CPU_OMP_THREADS_BIND": "0|1", "TORCHDYNAMO_DISABLE": "1"}
    return Engine("KVLOOM_SGLANG", f"{common} {flags}", env | {"OMP_NUM_THREADS": "1"}, ready="/ready")


def vllm(flags: str = "") -> Engine:
    common = f"""serve {weights()} --served-model-name {MODEL} --dtype bfloat16 --enforce-eager --block-size 32
        --max-model-len 512 --num-gpu-blocks-override {CACHE_TOKENS // 32} --kv-cache-memory-bytes 100000000
        --enable-prompt-tokens-details --enable-scale-out"""
    return Engine("KVLOOM_VLLM", f"{common} {flags}", {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_OMP_THREADS_BIND": "0|1"})


def llama_cpp() -> Engine:
    return Engine("KVLOOM_LLAMA_SERVER", f"--alias {MODEL} --threads 1 --parallel 8 --ctx-size 8192", {})


def publishing(port: int, replay_port: int) -> str:
    """The flag that has SGLang publish its KV events. It listens only if it is given every interface."""
    config = {"publisher": "zmq", "endpoint": f"tcp://*:{port}", "replay_endpoint": f"tcp://127.0.0.1:{replay_port}"}
    return f"--kv-events-config '{json.dumps(config)}'"
