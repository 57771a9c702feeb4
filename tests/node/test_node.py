"""The images and the chart under a real kubelet. `scripts/test-node` runs this."""

import json
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest
from programs import MODEL, ROOT, eventually, fetch, total

sys.path.append(str(ROOT / "tests/cluster"))
from one_node import Node

pytestmark = pytest.mark.skipif("KVLOOM_NODE" not in os.environ, reason="run scripts/test-node")

HUB = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface")) / "hub"
ENGINE = ["--threads=1", "--kv-cache-memory=256MiB"]
CACHED_MODEL: dict[str, Any] = {
    "env": [{"name": "HF_HOME", "value": "/models"}, {"name": "HF_HUB_OFFLINE", "value": "1"}],
    "volumeMounts": [{"name": "models", "mountPath": "/models/hub", "readOnly": True}],
}
MODELS = {"name": "models", "hostPath": {"path": str(HUB)}}
PICKER = "apiVersion: llm-d.ai/v1\nkind: EndpointPickerConfig\nplugins: [type: queue-scorer]"
FILES = {
    "pods.yaml": "endpoints: []",
    "coordinator.yaml": "gateway: {address: 'http://127.0.0.1:1'}\npipeline: {steps: [type: decode]}",
}
FROM_FILE = ["--endpoints-file", "/config/pods.yaml"]
GRPC = {"grpc": {"port": 9003, "service": "readiness"}}


def http(path: str, port: int) -> dict[str, Any]:
    return {"httpGet": {"path": path, "port": port}}


@pytest.fixture(scope="module")
def whole_node(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Node]:
    with ExitStack() as stack:
        yield Node(stack, tmp_path_factory.mktemp("node"), os.environ["KVLOOM_NODE"])


@pytest.fixture
def node(whole_node: Node) -> Iterator[Node]:
    yield whole_node
    whole_node.describe()
    whole_node.kubectl("delete", "deployments,pods", "--all", "--now")


@pytest.mark.parametrize(
    ("target", "container", "probe"),
    [
        ("kvloom", {"args": ["serve", MODEL, "--host=0.0.0.0", *ENGINE], **CACHED_MODEL}, http("/health", 8000)),
        ("epp", {"args": [*FROM_FILE, "--zap-encoder", "json"]}, GRPC),
        ("epp", {"command": ["/app/epp", *FROM_FILE, "", ""], "args": ["--config-text", PICKER]}, GRPC),
        ("sidecar", {"args": ["--secure-serving=false", "--zap-log-level=1"]}, http("/health", 8000)),
        ("coordinator", {"args": ["--config", "/config/coordinator.yaml"]}, http("/readyz", 8080)),
    ],
)
def test_an_image_runs_as_its_own_user_and_passes_its_probe(
    node: Node, target: str, container: dict[str, Any], probe: dict[str, Any]
) -> None:
    confined = {"runAsNonRoot": True, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}
    own = {"name": "main", "image": f"localhost/{target}:test", "securityContext": confined}
    own |= {"volumeMounts": [{"name": "config", "mountPath": "/config"}], **container}
    own["readinessProbe"] = probe | {"periodSeconds": 1}
    spec = {"containers": [own], "volumes": [MODELS, {"name": "config", "configMap": {"name": "files"}}]}
    node.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "files"}, "data": FILES},
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": target}, "spec": spec},
    )
    node.kubectl("wait", "--for=condition=Ready", f"pod/{target}", "--timeout=120s")
    assert "Uid:\t65532\t65532" in node.kubectl("exec", target, "--", "cat", "/proc/1/status")


def values(**more: Any) -> dict[str, Any]:
    workers = {"enabled": True, "model": MODEL, "args": ENGINE, "replicas": {"decode": 1, "prefill": 1}}
    workers |= {**CACHED_MODEL, "volumes": [MODELS], "sharedMemory": "128Mi"}
    proxy = {"enabled": True, "image": "localhost/envoy:test"}
    return {"image": "localhost/kvloom:test", "workers": workers, "proxy": proxy, **more}


def answer(url: str, salt: str, tokens: int = 8) -> str:
    messages = [{"role": "user", "content": "Every word of this is read only once. " * 40 + "Count to 500."}]
    body = {"model": MODEL, "messages": messages, "cache_salt": salt, "temperature": 0, "stream": True}
    reply = fetch(f"{url}/v1/chat/completions", body | {"max_tokens": tokens, "ignore_eos": True})
    assert reply.status == 200, reply.text
    *events, last = [line.removeprefix("data: ") for line in reply.text.splitlines() if line]
    assert last == "[DONE]"
    return "".join(choice["delta"].get("content") or "" for event in events for choice in json.loads(event)["choices"])


def pod_of(node: Node, component: str) -> dict[str, Any]:
    return node.get("pods", f"-lapp.kubernetes.io/component={component}")["items"][0]


def metric(node: Node, component: str, series: str) -> float:
    return total(fetch(f"http://{pod_of(node, component)['status']['podIP']}:8000/metrics").text, series)


def test_the_chart_splits_a_request_and_a_deleted_pod_finishes_its_stream(node: Node) -> None:
    node.helm_install("split", values())
    url = node.service("split-epp")
    eventually(lambda: fetch(f"{url}/v1/models").status == 200)
    assert answer(url, "split") == answer(f"http://{pod_of(node, 'prefill')['status']['podIP']}:8000", "alone")
    assert metric(node, "decode", "kvloom_kv_blocks_pulled_total") > 0
    assert fetch(f"{url}:9090/metrics").status == 401
    decode = pod_of(node, "decode")["metadata"]["name"]
    assert node.kubectl("exec", decode, "-cengine", "--", "df", "--output=size", "-BM", "/dev/shm").split()[1] == "128M"
    with ThreadPoolExecutor() as threads:
        stream = threads.submit(answer, url, "leaving", 600)
        eventually(lambda: metric(node, "decode", "vllm:num_requests_running") == 1)
        node.kubectl("delete", "pod", decode, "--wait=false")
        assert not stream.done()
        assert stream.result()


def test_the_chart_runs_the_coordinators_layout(node: Node) -> None:
    node.helm_install("staged", values(coordinator={"enabled": True}))
    node.helm_install("staged", values(coordinator={"enabled": True, "gateway": node.service("staged-epp")}))
    url = node.service("staged-coordinator")
    eventually(lambda: len(node.get("pods", "-lapp.kubernetes.io/component=coordinator")["items"]) == 1)
    assert answer(url, "staged")
    assert metric(node, "decode", "kvloom_kv_blocks_pulled_total") > 0
    path = 'llm_d_coordinator_execution_path_total.*path="prefill-decode"'
    assert total(fetch(f"{url}:9090/metrics").text, path) == 1
