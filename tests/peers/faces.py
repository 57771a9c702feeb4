"""The router, and Envoy with the picker, before real engines."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import yaml
from apis import Json
from engines import Engine
from programs import ROOT, Picker, Program, eventually, fetch, free_port, total

ADMIN_KEY = "admin"
PARSERS = ["openai-parser", "anthropic-parser", "sglanghttp-parser", "passthrough-parser"]


@dataclass
class Face:
    url: str
    # Where its metrics and explanations are.
    pages: str

    def metric(self, name: str) -> float:
        return total(fetch(f"{self.pages}/metrics").text, f"kvloom_router_{name}")

    def predicted(self, request: Json) -> tuple[int, int]:
        """The cached and the total tokens of a prompt, by the first worker's index."""
        answer = json.loads(fetch(f"{self.pages}/kvloom/explain", request).text)
        return answer["workers"][0]["matched_tokens"], answer["prompt_tokens"]


@contextlib.contextmanager
def router(binary: str, *flags: object) -> Iterator[Face]:
    with Program(binary, "route", "--port=0", f"--admin-key={ADMIN_KEY}", *flags) as program:
        eventually(lambda: fetch(f"{program.url}/health").status == 200)
        yield Face(program.url, program.url)


@contextlib.contextmanager
def gateway(binary: str, ports: dict[int, str], plugins: list[Json]) -> Iterator[Face]:
    """Envoy with the chart's config, and a picker of the workers on `ports`, each of which has a role."""
    plugins = [*plugins, *({"type": name} for name in PARSERS)]
    config = {"apiVersion": "llm-d.ai/v1", "kind": "EndpointPickerConfig", "plugins": plugins}
    config["requestHandler"] = {"parsers": [{"pluginRef": name} for name in PARSERS]}
    with tempfile.NamedTemporaryFile("w") as pods:
        listed = [
            {"name": f"pod-{port}", "address": "127.0.0.1", "port": str(port), "labels": {"llm-d.ai/role": role}}
            for port, role in ports.items()
        ]
        yaml.safe_dump({"endpoints": listed}, pods)
        pods.flush()
        with Picker(binary, f"--endpoints-file={pods.name}", f"--config-text={json.dumps(config)}") as picker:
            envoy, port = yaml.safe_load((ROOT / "deploy/chart/files/envoy.yaml").read_text()), free_port()
            resources = envoy["static_resources"]
            resources["listeners"][0]["address"]["socket_address"] = {"address": "127.0.0.1", "port_value": port}
            [endpoint] = resources["clusters"][0]["load_assignment"]["endpoints"][0]["lb_endpoints"]
            endpoint["endpoint"]["address"]["socket_address"]["port_value"] = int(picker.address.split(":")[1])
            flags = ["--config-yaml", json.dumps(envoy), "--concurrency", 1, "--disable-hot-restart"]
            with Program(ROOT / ".tools/bin/envoy", *flags):
                eventually(lambda: fetch(f"http://127.0.0.1:{port}/v1/models").status == 200)
                yield Face(f"http://127.0.0.1:{port}", picker.pages)


def add_worker(face: Face, engine: Engine) -> None:
    reply = fetch(f"{face.url}/kvloom/workers", {"url": engine.url}, {"authorization": f"Bearer {ADMIN_KEY}"})
    assert reply.status < 300, reply.text
