"""The chart with several active pickers, behind a real Envoy."""

import signal

from programs import eventually, fetch, free_port
from stand_in import StandIn
from store import Valkey, completion, holders

HOSTS = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]


def deploy(install, name, **shared):
    port, picker = free_port(), {"replicas": 2, "metricsAuth": False}
    release = install(name, pool={"targetPorts": [port]}, picker=picker, sharedState={"enabled": True, **shared})
    for number, host in enumerate(HOSTS):
        release.stack.enter_context(StandIn(host, port))
        release.add_pod(f"worker-{number}", host)
    return release


def ready_picker(release, env):
    picker = release.picker("--drain-timeout=1h", env=env)
    eventually(lambda: picker.health("readiness") == "SERVING")
    return picker


def ask(url, topic):
    reply = fetch(f"{url}/v1/completions", completion(topic))
    assert reply.status == 200, reply.text


def test_pickers_share_through_the_charts_valkey_and_a_new_one_is_ready_only_when_warm(install):
    release = deploy(install, "active", valkey={"password": "p@ss word/+"})
    password = release.environment("store", "valkey")["PASSWORD"]
    flags = [argument.replace("$(PASSWORD)", password) for argument in release.arguments("store", "valkey")]
    store = release.stack.enter_context(Valkey(flags=flags))
    assert store.ask("get", "anything").startswith(b"NOAUTH")
    url = release.environment("epp", "epp")["KVLOOM_SHARED_STATE"]
    env = {"KVLOOM_SHARED_STATE": url.replace("active-store:6379", f"127.0.0.1:{store.port}")}
    pickers = [ready_picker(release, env) for _ in range(2)]
    gateway, topics = release.envoy(*pickers), [f"topic{number}" for number in range(6)]
    eventually(lambda: fetch(f"{gateway}/v1/models").status == 200)
    [ask(gateway, topic) for topic in topics]

    def homes(picker):
        return [holders(picker.pages, topic) for topic in topics]

    eventually(lambda: all(homes(pickers[0])) and homes(pickers[0]) == homes(pickers[1]))
    assert homes(ready_picker(release, env)) == homes(pickers[0])
    pickers[0].process.send_signal(signal.SIGTERM)
    [ask(gateway, topic) for topic in topics]
    assert all(len(workers) == 1 for workers in homes(pickers[1]))

    assert release.objects["Deployment", "epp"]["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert ("PodDisruptionBudget", "epp") in release.objects
    assert not any("leases" in rule["resources"] for rule in release.objects["Role", "epp"]["rules"])


def test_pickers_share_through_the_operators_store(install, tmp_path):
    release = deploy(install, "theirs", existingSecret="redis", caSecret="redis")
    assert ("Deployment", "store") not in release.objects
    store = release.stack.enter_context(Valkey(password="hunter2", certificates=tmp_path))
    url = f"--from-literal=url=rediss://:hunter2@127.0.0.1:{store.tls_port}"
    release.kubectl("create", "secret", "generic", "redis", url, f"--from-file=ca.crt={store.trusted}")
    env = release.environment("epp", "epp")
    pod = release.objects["Deployment", "epp"]["spec"]["template"]["spec"]
    assert {"name": "store-ca", "secret": {"secretName": "redis"}} in pod["volumes"]
    [mount] = [one["mountPath"] for one in pod["containers"][0]["volumeMounts"] if one["name"] == "store-ca"]
    assert env["SSL_CERT_FILE"] == f"{mount}/ca.crt"
    first, second = [ready_picker(release, env | {"SSL_CERT_FILE": str(store.trusted)}) for _ in range(2)]
    ask(release.envoy(first), "topic")
    assert eventually(lambda: holders(second.pages, "topic")) == holders(first.pages, "topic")
