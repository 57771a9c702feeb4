"""llm-d's guides, with kvloom in place of its programs. The workers are stand-ins.

`KVLOOM_LLM_D` names a checkout of llm-d, and `KVLOOM_LLM_D_CHART` its router's gateway chart with its dependency built.
"""

import contextlib
import os
import re
import ssl
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import yaml
from cluster import TOOLS, Cluster, Release
from programs import ROOT, Program, eventually, fetch, free_port
from stand_in import IDLE, StandIn

GUIDES = Path(os.environ.get("KVLOOM_LLM_D", "/nowhere"))
CHART = os.environ.get("KVLOOM_LLM_D_CHART")
HOSTS = {"decode": "127.0.0.2", "prefill": "127.0.0.3", "encode": "127.0.0.4"}
SET = "disaggregatedset.x-k8s.io"


def mappings(node: Any) -> Iterator[dict[str, Any]]:
    """Every mapping in a document, also in the patches that it holds as text."""
    if isinstance(node, dict):
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from mappings(child)
    elif isinstance(node, str) and "name: routing-proxy" in node:
        yield from mappings(list(yaml.safe_load_all(node)))


def found(word: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    for path in sorted(GUIDES.rglob("*.yaml")):
        if word in (text := path.read_text()):
            yield from ((path, mapping) for mapping in mappings(list(yaml.safe_load_all(text))))


def named(path: Path, value: object) -> Any:
    return pytest.param(value, id=str(path.relative_to(GUIDES)))


def selects_pods(values: Path) -> bool:
    return "matchLabels" in yaml.safe_load(values.read_text()).get("router", {}).get("modelServers", {})


def layers(path: Path) -> list[Path]:
    """Values that select no pods are an overlay, on the first file beside them that does."""
    whole = [one for one in [path, *sorted(path.parent.glob("*values.yaml"))] if selects_pods(one)]
    return [GUIDES / "guides/recipes/router/base.values.yaml", *whole[:1], path]


VALUES = [path for path, one in found("router:") if "router" in one and "recipes" not in path.parts]
SIDECARS = [
    named(path, one["args"])
    for path, one in found("routing-proxy")
    if one.get("name") == "routing-proxy" and "args" in one
]
COORDINATORS = [
    named(path, one["coordinator.yaml"]) for path, one in found("coordinator.yaml") if "coordinator.yaml" in one
]


@pytest.mark.skipif(not CHART, reason="needs KVLOOM_LLM_D_CHART")
@pytest.mark.parametrize("values", [named(path, path) for path in VALUES])
def test_a_guides_picker_starts_with_its_own_arguments_and_rights_and_routes(
    cluster: Cluster, binary: str, values: Path
) -> None:
    name = f"guide-{VALUES.index(values)}"
    template = [TOOLS / "helm", "template", name, CHART, "-n", name, *(f"-f{path}" for path in layers(values)), "-f-"]
    bare = {"httpRoute": {"create": False}, "router": {"monitoring": {"prometheus": {"enabled": False}}}}
    if not any(map(selects_pods, layers(values))):
        bare["router"]["modelServers"] = {"matchLabels": {"app": name}}
    with contextlib.ExitStack() as stack:
        release = Release(stack, cluster, binary, name, bare, template)
        pool = release.objects["InferencePool", name]["spec"]
        port, arguments = pool["targetPorts"][0]["number"], release.arguments("epp", "epp")
        config = Path(arguments[arguments.index("--config-file") + 1])
        # The renderer is a Service of the cluster's.
        text = re.sub(r"(url: .?)http://[\w.:-]+", rf"\1http://{HOSTS['decode']}:{port}", config.read_text())
        config.write_text(text)
        labels = pool["selector"]["matchLabels"] | dict(re.findall(r'labelSelector: "(.+?)=(.+?)"', text))
        for role, host in HOSTS.items():
            stack.enter_context(StandIn(host, port, IDLE))
            own = {f"{SET}/role": role, f"{SET}/revision": "one"}
            release.add_pod(role, host, role, own | labels, annotations={"llm-d.ai/active-ports": str(port)})
        picker = release.picker()
        eventually(lambda: picker.health("readiness") == "SERVING")
        (release.folder / "envoy.yaml").write_text((ROOT / "deploy/chart/files/envoy.yaml").read_text())
        url, body = release.envoy(picker), {"model": "m", "prompt": "Every word is read once. " * 2000}
        reply = fetch(f"{url}/v1/completions", body)
        assert reply.status == 200, reply.text
        asked = yaml.safe_load(reply.text)
        if "disagg-profile-handler" in text and "prefill-filter" in text:
            assert asked["by"] == f"{HOSTS['decode']}:{port}"
            assert asked["headers"]["x-llm-d-prefiller-host-port"] == f"{HOSTS['prefill']}:{port}"
        if "header-profile-handler" in text:
            reply = fetch(f"{url}/v1/completions", body, {"x-llm-d-epp-profile": "prefill"})
            assert yaml.safe_load(reply.text)["by"] == f"{HOSTS['prefill']}:{port}"


def probe(url: str) -> int:
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with urllib.request.urlopen(url, context=context) as reply:
        return int(reply.status)


@pytest.mark.parametrize("arguments", SIDECARS)
def test_a_guides_sidecar_starts(binary: str, arguments: list[str]) -> None:
    arguments = [argument.replace("$(POD_IP)", "127.0.0.1") for argument in arguments]
    with Program(binary, "sidecar", *arguments, "--host=127.0.0.5") as sidecar:
        assert probe(f"{sidecar.url}/health") == 200


@pytest.mark.parametrize("config", COORDINATORS)
def test_a_guides_coordinator_starts_and_knows_every_key(binary: str, tmp_path: Path, config: str) -> None:
    (tmp_path / "c.yaml").write_text(re.sub(r'"[^"\n]*\$\{GATEWAY[^"]*"', f'"http://127.0.0.1:{free_port()}"', config))
    with Program(binary, "coordinator", "--config", tmp_path / "c.yaml", "--host=127.0.0.1", "--port=0") as coordinator:
        assert probe(f"{coordinator.url}/readyz") == 200
        assert "ignoring" not in "".join(coordinator.log)
