"""What the picker and the router make of a changing cluster. The workers are stand-ins."""

import json
import signal
import sys

import yaml
from programs import eventually, fetch, free_port
from stand_in import StandIn

HOSTS = ["127.0.0.2", "127.0.0.3"]


def ask(url, model="m", headers=None):
    reply = fetch(f"{url}/v1/completions", {"model": model, "prompt": ""}, headers)
    return json.loads(reply.text) if reply.status == 200 else reply.status


def reached(url):
    """Who answers twenty requests: hosts, or statuses."""
    replies = [ask(url) for _ in range(20)]
    return {reply if isinstance(reply, int) else reply["by"].split(":")[0] for reply in replies}


def with_workers(install, name, **values):
    port = free_port()
    release = install(name, pool={"targetPorts": [port, 1]}, **values)
    workers = [release.stack.enter_context(StandIn(host, port)) for host in HOSTS]

    def add_pod(number, **options):
        annotations = {"llm-d.ai/active-ports": str(port)}
        release.add_pod(f"pod-{number}", HOSTS[number], annotations=annotations, **options)

    return release, workers, add_pod


def test_picker_and_router_follow_pods_and_policies_across_a_restart_of_the_api_server(install, cluster):
    release, _, add_pod = with_workers(install, "follow")
    picker = release.picker()
    flags = ["--port=0", "--pool-name=follow", "--pool-namespace=follow"]
    urls = [release.envoy(picker), release.start("route", *flags, env=release.acting_as("epp")).url]

    def all_reach(*expected):
        for url in urls:
            eventually(lambda url=url: reached(url) == set(expected))

    eventually(lambda: picker.health() == "SERVING")
    all_reach(503)
    add_pod(0)
    add_pod(1, labels={"app": "other"})
    all_reach(HOSTS[0])
    add_pod(1)
    all_reach(*HOSTS)
    release.set_status("pod-0", ready=False)
    all_reach(HOSTS[1])

    cluster.server.kill()
    assert [reached(url) for url in urls] == [{HOSTS[1]}] * 2
    cluster.start()
    assert [reached(url) for url in urls] == [{HOSTS[1]}] * 2
    release.set_status("pod-0", ready=True)
    release.kubectl("delete", "pod", "pod-1")
    all_reach(HOSTS[0])

    def rule(target, *models):
        return {"matches": [{"model": {"value": model}} for model in models], "targets": [{"modelRewrite": target}]}

    release.add("InferenceModelRewrite", "a", {"poolRef": {"name": "other"}, "rules": [rule("wrong", "m")]})
    rules = [rule("any"), rule("exact", "m"), rule("late", "m")]
    release.add("InferenceModelRewrite", "b", {"poolRef": {"name": "follow"}, "rules": rules})
    for url in urls:
        eventually(lambda url=url: ask(url)["as"] == "exact")
        assert [ask(url, "n")[key] for key in ["model", "as"]] == ["n", "any"]
    # These workers have no metrics, so they count as saturated.
    release.add("InferenceObjective", "batch", {"poolRef": {"name": "follow"}, "priority": -1})
    eventually(lambda: ask(urls[0], headers={"x-llm-d-inference-objective": "batch"}) == 429)
    forged = {"x-llm-d-inference-objective": "unknown", "x-prefiller-host-port": "127.0.0.1:1"}
    reply = ask(urls[0], headers={**forged, "x-gateway-destination-endpoint": "127.0.0.1:1"})
    assert "x-prefiller-host-port" not in reply["headers"]

    tokens = [None, "wrong", release.kubectl("create", "token", "follow-epp").strip(), "test"]
    pages = [fetch(picker.metrics_url, headers=token and {"authorization": f"Bearer {token}"}) for token in tokens]
    assert [page.status for page in pages] == [401, 401, 403, 200]

    release.kubectl("delete", "inferencepool", "follow")
    eventually(lambda: picker.health() == "NOT_SERVING")
    all_reach(503)


def test_a_selector_needs_no_pool(install):
    release, workers, add_pod = with_workers(install, "select")
    add_pod(0, labels={"tier": "a"})
    add_pod(1, labels={"tier": "b"})
    flags = ["--endpoint-selector=tier in (b,c)", f"--endpoint-target-ports={workers[0].server_port}"]
    router = release.start("route", "--port=0", "--pool-namespace=select", *flags, env=release.acting_as("epp"))
    eventually(lambda: reached(router.url) == {HOSTS[1]})


def test_a_kubeconfig_may_sign_in_by_a_plugin(install, cluster):
    release, _, add_pod = with_workers(install, "plugin")
    add_pod(0)
    version = "client.authentication.k8s.io/v1"
    token = release.kubectl("create", "token", "plugin-epp").strip()
    credential = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}})
    plugin = {"apiVersion": version, "command": sys.executable, "args": ["-c", f"print({credential!r})"]}
    path = cluster.kubeconfig("plugin", "unused")
    config = yaml.safe_load(path.read_text())
    config["users"][0]["user"] = {"exec": {**plugin, "interactiveMode": "Never"}}
    path.write_text(yaml.safe_dump(config), encoding="utf-8-sig", newline="\r\n")
    router = release.start("route", "--port=0", "--pool-name=plugin/plugin", f"--kubeconfig={path}")
    eventually(lambda: reached(router.url) == {HOSTS[0]})


def test_a_follower_takes_over_from_a_leader_that_stops_or_dies(install):
    release, _, add_pod = with_workers(install, "elect", picker={"replicas": 3})
    add_pod(0)
    pickers = [release.picker("--drain-timeout=1h") for _ in range(3)]
    url = release.envoy(*pickers)

    def leaders():
        return [picker for picker in pickers if picker.health("readiness") == "SERVING"]

    assert [pickers[0].health(service) for service in ["liveness", "other"]] == ["SERVING", "SERVICE_UNKNOWN"]
    [leader] = eventually(leaders)
    eventually(lambda: reached(url) == {HOSTS[0]})
    for end in [signal.SIGTERM, signal.SIGKILL]:
        leader.process.send_signal(end)
        pickers.remove(leader)
        [leader] = eventually(leaders)
        eventually(lambda leader=leader: ask(url) != 500 and leader.metric("llm_d_epp_request_total", "test"))
        assert reached(url) == {HOSTS[0]}
    lease = json.loads(release.kubectl("get", "lease", "epp-elect-elect.llm-d.ai", "-ojson"))
    assert lease["spec"]["leaseTransitions"] >= 2
