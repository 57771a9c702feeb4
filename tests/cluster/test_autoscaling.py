"""The chart's autoscaling, with Kubernetes' own controllers. The workers and the metrics adapter are stand-ins."""

import contextlib
import json
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml
from cluster import TOOLS, Cluster, Release, helm_template
from programs import Program, eventually, fetch, free_port
from stand_in import Handler, StandIn

HOSTS = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
COST = "controller.kubernetes.io/pod-deletion-cost"
EXTERNAL = "external.metrics.k8s.io"
NEEDED = "kvloom_router_workers_needed"


class Adapter(Handler):
    """Serves the picker's metric as Prometheus and its adapter would, under the labels of a ServiceMonitor."""

    def do_GET(self):
        url, version = urlsplit(self.path), f"{EXTERNAL}/v1beta1"
        if url.path.endswith(NEEDED):
            wanted = dict(pair.split("=") for pair in parse_qs(url.query)["labelSelector"][0].split(","))
            value = self.server.picker.metric(f'{NEEDED}{{role="{wanted.pop("role")}"}}')
            item = {"metricName": NEEDED, "timestamp": "2026-01-01T00:00:00Z", "value": str(int(value))}
            reply = {"kind": "ExternalMetricValueList", "apiVersion": version}
            reply["items"] = [item] if value and wanted == self.server.labels else []
        elif url.path == f"/apis/{version}":
            reply = {"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": version, "resources": []}
        else:
            return self.send_error(404)
        self.answer(json.dumps(reply))

    def end_headers(self):
        self.send_header("content-type", "application/json")
        super().end_headers()


def serve_metric(release, picker):
    server, folder = release.stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Adapter)), release.cluster.folder
    server.picker, server.labels = picker, {"namespace": release.name, "service": f"{release.name}-epp"}
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "apiserver.crt", folder / "apiserver.key")
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    release.stack.callback(server.shutdown)
    release.add("Service", "adapter", {"type": "ExternalName", "externalName": "localhost"})
    spec = {"group": EXTERNAL, "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 100}
    spec["service"] = {"namespace": release.name, "name": "adapter", "port": server.server_port}
    api = {"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": f"v1beta1.{EXTERNAL}"}}
    release.cluster.apply(api | {"spec": spec | {"insecureSkipTLSVerify": True}})


@pytest.fixture
def install_with_controllers(binary, tmp_path):
    """In a cluster of its own, since the controllers would act on every other test's release."""
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, tmp_path)
        flags = [f"--kubeconfig={cluster.admin}", "--leader-elect=false", "--secure-port=0"]
        flags += ["--controllers=deployment,replicaset,horizontalpodautoscaling"]
        flags += ["--horizontal-pod-autoscaler-sync-period=1s"]
        stack.enter_context(Program(TOOLS / "kube-controller-manager", *flags))
        yield lambda name, **values: Release(stack, cluster, binary, name, {"proxy": {"enabled": True}} | values)


def pods(release):
    listed = json.loads(release.kubectl("get", "pods", f"-lapp={release.name}", "-ojson"))["items"]
    return {pod["metadata"]["name"]: pod for pod in listed}


def costs(release):
    return {name: int(pod["metadata"].get("annotations", {}).get(COST, -1)) for name, pod in pods(release).items()}


def ask(url, prompt):
    reply = fetch(f"{url}/v1/completions", {"model": "m", "prompt": prompt})
    assert reply.status == 200, reply.text
    return json.loads(reply.text)["by"].split(":")[0]


def test_the_hpa_adds_workers_when_the_picker_asks_for_them(install_with_controllers):
    port, picker = free_port(), {"metricsAuth": False, "flags": {"max-in-flight": 1}}
    scaling, workers = {"enabled": True, "maxReplicas": {"decode": 3}}, {"enabled": True, "replicas": {"decode": 1}}
    values = {"pool": {"targetPorts": [port]}, "picker": picker, "workers": workers, "autoscaling": scaling}
    release = install_with_controllers("grow", **values)
    worker, picker = release.stack.enter_context(StandIn(HOSTS[0], port)), release.picker()
    [pod] = eventually(lambda: pods(release))
    release.set_status(pod, ready=True, phase="Running", podIP=HOSTS[0], podIPs=[{"ip": HOSTS[0]}])
    serve_metric(release, picker)
    url = release.envoy(picker)
    eventually(lambda: "ValidMetricFound" in release.kubectl("get", "hpa", "-ojson"))
    assert len(pods(release)) == 1

    # These prompts wait in the picker, and would take one worker several minutes.
    worker.gate.clear()
    with ThreadPoolExecutor(32) as pool:
        replies = [pool.submit(ask, url, f"{number:03} " * 100_000) for number in range(32)]
        try:
            eventually(lambda: len(pods(release)) == 3)
        finally:
            worker.gate.set()
    assert {reply.result() for reply in replies} == {HOSTS[0]}


def test_the_pod_whose_cache_is_worth_least_is_removed_first(install_with_controllers):
    port, scaling = free_port(), {"deletionCost": {"enabled": True, "interval": "1s"}}
    values = {"pool": {"targetPorts": [port]}, "workers": {"enabled": True, "replicas": {"decode": 3}}}
    release = install_with_controllers("shrink", picker={"metricsAuth": False}, autoscaling=scaling, **values)
    names = dict(zip(HOSTS, eventually(lambda: len(found := pods(release)) == 3 and found), strict=True))
    for host, name in names.items():
        release.stack.enter_context(StandIn(host, port))
        release.set_status(name, ready=True, phase="Running", podIP=host, podIPs=[{"ip": host}])
    picker = release.picker("--policy=round-robin")
    url = release.envoy(picker)
    eventually(lambda: picker.metric("kvloom_router_worker_up") == 3)
    # Nothing but the costs tells these pods apart, so both removals would be right by chance once in six times.
    large, small, middle = [names[ask(url, f"{size} " * size)] for size in [9000, 100, 1000]]

    def are_in_order():
        cost = costs(release)
        return 0 <= cost[small] < cost[middle] < cost[large]

    eventually(are_in_order)
    for left in [{large, middle}, {large}]:
        release.kubectl("scale", "deployment", "shrink-decode", f"--replicas={len(left)}")
        eventually(lambda left=left: len(pods(release)) == len(left))
        assert set(pods(release)) == left


def test_without_the_right_to_patch_pods_the_picker_says_so_and_serves_on(install):
    port = free_port()
    release = install("forbidden", pool={"targetPorts": [port]})
    release.stack.enter_context(StandIn(HOSTS[0], port))
    release.add_pod("worker", HOSTS[0])
    picker = release.picker("--pod-deletion-cost-interval=1s")
    url = release.envoy(picker)
    eventually(lambda: fetch(f"{url}/v1/models").status == 200)
    ask(url, "before")
    picker.says("cannot set the deletion cost of worker.*forbidden")
    assert ask(url, "after") == HOSTS[0] and costs(release) == {"worker": -1}


def render(**values):
    result = subprocess.run(helm_template("demo", "ns"), input=json.dumps(values), capture_output=True, text=True)
    objects = {
        (one["kind"], one["metadata"]["name"]): one["spec"]
        for one in yaml.safe_load_all(result.stdout)
        if "spec" in one
    }
    return objects or result.stderr


def test_keda_follows_each_role_and_wrong_values_are_refused():
    workers, keda = {"enabled": True, "replicas": {"prefill": 1}}, {"enabled": True, "kind": "ScaledObject"}
    objects = render(workers=workers, autoscaling=keda | {"prometheus": "http://prometheus:9090"})
    for role in ["decode", "prefill"]:
        [trigger] = objects["ScaledObject", f"demo-{role}"]["triggers"]
        assert trigger["metadata"]["query"] == f'max({NEEDED}{{namespace="ns",role="{role}",service="demo-epp"}})'
        assert "replicas" not in objects["Deployment", f"demo-{role}"]
    assert "autoscaling.prometheus" in render(workers=workers, autoscaling=keda)
    assert "autoscaling.kind" in render(workers=workers, autoscaling=keda | {"kind": "other"})
    assert "maxReplicas.decode" in render(workers=workers, autoscaling={"enabled": True, "maxReplicas": {"decode": 1}})


def test_an_engine_stops_within_its_pods_grace_period():
    def timeouts(**workers):
        pod = render(workers={"enabled": True, **workers})["Deployment", "demo-decode"]["template"]["spec"]
        flags = [flag for flag in pod["containers"][0]["args"] if flag.startswith("--shutdown-timeout")]
        return pod["terminationGracePeriodSeconds"], flags

    assert timeouts(terminationGracePeriodSeconds=300) == (300, ["--shutdown-timeout=295"])
    assert timeouts(args=["--shutdown-timeout=9"]) == (120, ["--shutdown-timeout=9"])
    assert timeouts(command=["vllm", "serve"]) == (120, [])


def test_a_sidecar_passes_handovers_on_only_for_a_kvloom_engine_behind_a_picker_that_fails_closed():
    def flags(workers=(), **values):
        pod = render(workers={"enabled": True, **dict(workers)}, **values)["Deployment", "demo-decode"]
        return [flag for flag in pod["template"]["spec"]["initContainers"][0]["args"] if "handover" in flag]

    assert flags() == ["--allow-handover"]
    assert flags(pool={"failureMode": "FailOpen"}) == []
    assert flags(workers={"command": ["vllm", "serve"]}) == []
    assert flags(sidecar={"flags": {"allow-handover": False}}) == ["--allow-handover=false"]
