"""The chart's values for GPU engines and gateways, as the API server takes them. No pod starts."""

import json
import subprocess
from collections.abc import Callable
from typing import Any

import pytest
import yaml
from cluster import Cluster, Release, helm_template
from programs import ROOT, eventually, fetch

Object = dict[str, Any]


def render(values: Object, *files: str) -> subprocess.CompletedProcess[str]:
    command = [*helm_template("demo", "default"), *(f"-f{ROOT}/deploy/values/{file}.yaml" for file in files)]
    return subprocess.run(command, input=json.dumps(values), text=True, capture_output=True)


def objects(values: Object, *files: str) -> dict[tuple[str, str], Object]:
    result = render(values, *files)
    assert result.returncode == 0, result.stderr
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(result.stdout)}


def pod(found: dict[tuple[str, str], Object], name: str) -> Object:
    return found["Deployment", f"demo-{name}"]["spec"]["template"]["spec"]


@pytest.mark.parametrize("files", [["vllm"], ["vllm", "vllm-split"], ["sglang"], ["sglang", "sglang-split"]])
def test_an_engines_values_give_pods_that_can_have_a_gpu(cluster: Cluster, files: list[str]) -> None:
    found = objects({}, *files)
    cluster.kubectl("apply", "--dry-run=server", "--validate=strict", "-f-", stdin=yaml.safe_dump_all(found.values()))
    decode = pod(found, "decode")
    [engine] = decode["containers"]
    assert engine["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert {mount["mountPath"] for mount in engine["volumeMounts"]} == {"/models", "/dev/shm"}
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "16Gi"}} in decode["volumes"]
    assert decode["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert engine["livenessProbe"]["httpGet"] == {
        "path": "/ready" if files[0] == "sglang" else "/health",
        "port": 8200 if len(files) > 1 else 8000,
    }


def test_a_role_adds_to_the_common_lists_and_maps_and_leaves_the_other_role_alone() -> None:
    own = {"args": ["--b", 1000000], "resources": {"limits": {"nvidia.com/gpu": 4}}, "nodeSelector": {"gpu": "h200"}}
    workers = {"enabled": True, "replicas": {"prefill": 1}, "command": ["vllm", "serve"], "args": ["--a"]}
    workers |= {"resources": {"limits": {"nvidia.com/gpu": 1, "memory": "1Gi"}}, "roles": {"prefill": own}}
    found = objects({"workers": workers, "imagePullSecrets": [{"name": "registry"}], "coordinator": {"enabled": False}})
    decode, prefill = pod(found, "decode"), pod(found, "prefill")
    assert [one["containers"][0]["args"][3:] for one in [decode, prefill]] == [["--a"], ["--a", "--b", "1000000"]]
    assert [one["containers"][0]["resources"]["limits"] for one in [decode, prefill]] == [
        {"nvidia.com/gpu": count, "memory": "1Gi"} for count in [1, 4]
    ]
    assert [decode["nodeSelector"], prefill["nodeSelector"]] == [{}, {"gpu": "h200"}]
    assert all(pod(found, name)["imagePullSecrets"] == [{"name": "registry"}] for name in ["epp", "decode", "prefill"])


def test_each_gateway_gets_its_policies() -> None:
    def tls(flags: Object) -> Object:
        found = objects({"gateway": {"provider": "istio"}, "picker": {"flags": flags}})
        return found["DestinationRule", "demo-epp"]["spec"]["trafficPolicy"]["tls"]

    assert tls({}) == {"mode": "SIMPLE", "insecureSkipVerify": True}
    assert tls({"secure-serving": False}) == {"mode": "DISABLE"}
    gke = objects({"gateway": {"provider": "gke"}, "pool": {"name": "own", "targetPorts": [8001]}})
    check, backend = (gke[kind, "demo-pool"]["spec"] for kind in ["HealthCheckPolicy", "GCPBackendPolicy"])
    assert check["default"]["config"]["httpHealthCheck"] == {"requestPath": "/health", "port": 8001}
    assert (backend["targetRef"]["name"], backend["default"]["timeoutSec"]) == ("own", 3600)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gateway": {"provider": "other"}}, "must be istio, gke or empty"),
        ({"workers": {"enabled": True, "roles": {"prefil": {"args": []}}}}, "workers.roles has prefil"),
        ({"workers": {"enabled": True, "roles": {"decode": {"arg": []}}}}, "workers.roles.decode.arg is no setting"),
    ],
)
def test_a_misspelt_value_is_named(values: Object, message: str) -> None:
    assert message in render(values).stderr


def test_a_rollout_is_counted_beyond_the_pool(install: Callable[..., Release]) -> None:
    """The picker of one role must see whether the other role of a revision is ready."""
    gating = {"mode": "sum", "requiredRoles": ["prefill", "decode"]}
    screener = {"scope": {"labelSelector": "set in (a, b)"}, "revisionGating": gating}
    config = {"plugins": [{"type": "disaggregatedset-rollout-screener", "parameters": screener}]}
    release = install("rollout", picker={"config": config, "metricsAuth": False})
    picker = release.picker("--allow-experimental-plugins")
    url = release.envoy(picker)

    def add(name: str, host: str, role: str, **labels: str) -> None:
        own = {"disaggregatedset.x-k8s.io/role": role, "disaggregatedset.x-k8s.io/revision": "one"}
        release.add_pod(name, host, role, own | labels)

    def share() -> float:
        return picker.metric('llm_d_epp_disaggregatedset_revision_gating_share{revision="one"}')

    add("decode", "127.0.0.2", "decode", set="a")
    add("stranger", "127.0.0.3", "prefill", set="c", app="other")
    picker.says("endpoints=1")
    refusal = fetch(f"{url}/v1/completions", {"model": "m", "prompt": "hi"})
    assert (refusal.status, refusal.headers["x-llm-d-request-dropped-reason"]) == (503, "rejected-no-endpoints")
    add("prefill", "127.0.0.4", "prefill", set="b", app="other")
    eventually(lambda: share() == 1)
    release.set_status("prefill", ready=False)
    eventually(lambda: share() == 0)
