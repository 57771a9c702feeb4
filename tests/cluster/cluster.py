"""A real API server on etcd, and a real Envoy. There is no kubelet: tests write pods' statuses and start programs."""

import base64
import json
import os
import subprocess

import yaml
from programs import ROOT, Picker, Program, eventually, free_port

TOOLS = ROOT / ".tools/bin"
KINDS = {
    "InferencePool": "inference.networking.k8s.io/v1",
    "InferenceObjective": "llm-d.ai/v1alpha2",
    "InferenceModelRewrite": "llm-d.ai/v1alpha2",
}


def definition(kind):
    """With no schema. `KVLOOM_CRDS` names a folder of the real ones, to use instead."""
    (group, version), plural = KINDS[kind].split("/"), f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved, a test"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


class Cluster:
    def __init__(self, stack, folder, flags=None):
        """`flags` replace those of the API server."""
        self.stack, self.folder, self.port, self.flags = stack, folder, free_port(), flags or {}
        self.etcd, peers = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        urls = [f"--listen-client-urls={self.etcd}", f"--advertise-client-urls={self.etcd}"]
        stack.enter_context(Program(TOOLS / "etcd", f"--data-dir={folder}/etcd", f"--listen-peer-urls={peers}", *urls))
        subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key", "2048"], check=True)
        (folder / "tokens.csv").write_text("test,admin,1,system:masters\n")
        self.admin = self.kubeconfig("admin", "test")
        self.start()
        if real := os.environ.get("KVLOOM_CRDS"):
            self.kubectl("create", "-f", real)
        else:
            self.apply(*map(definition, KINDS))
        self.kubectl("wait", "--for=condition=Established", "--timeout=300s", "crd", "--all")

    def start(self):
        flags = {
            "etcd-servers": self.etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "endpoint-reconciler-type": "none",
            "cert-dir": self.folder,
            "token-auth-file": self.folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": "test",
            "service-account-key-file": self.folder / "accounts.key",
            "service-account-signing-key-file": self.folder / "accounts.key",
            "disable-admission-plugins": "ServiceAccount",
        }
        arguments = [f"--{name}={value}" for name, value in (flags | self.flags).items()]
        self.server = self.stack.enter_context(Program(TOOLS / "kube-apiserver", *arguments))
        self.server.says("Serving securely")
        eventually(lambda: self.kubectl("get", "--raw", "/readyz", check=False) == "ok")

    def kubeconfig(self, name, token):
        host = self.flags.get("advertise-address", "127.0.0.1")
        server = {"server": f"https://{host}:{self.port}", "certificate-authority": "apiserver.crt"}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name}}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": name, "user": {"token": token}}],
        }
        (self.folder / name).write_text(yaml.safe_dump(config))
        return self.folder / name

    def kubectl(self, *arguments, stdin=None, check=True):
        command = [TOOLS / "kubectl", f"--kubeconfig={self.admin}", f"--cache-dir={self.folder}/cache", *arguments]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True)
        assert result.returncode == 0 or not check, result.stderr
        return result.stdout

    def apply(self, *objects):
        self.kubectl("apply", "--server-side", "--validate=strict", "-f-", stdin=yaml.safe_dump_all(objects))


def helm_template(name, namespace):
    """The command that renders the chart with the values on its standard input."""
    return [TOOLS / "helm", "template", name, ROOT / "deploy/chart", "-n", namespace, "--kube-version=1.34", "-f-"]


class Release:
    """The chart, in a namespace of its own name. Its programs run with the chart's arguments and service accounts."""

    def __init__(self, stack, cluster, binary, name, values, template=None):
        """`template` is the command that renders another chart."""
        self.stack, self.cluster, self.binary, self.name = stack, cluster, binary, name
        rendered = subprocess.check_output(template or helm_template(name, name), input=json.dumps(values), text=True)
        objects = list(filter(None, yaml.safe_load_all(rendered)))
        self.objects = {(one["kind"], one["metadata"]["name"].removeprefix(f"{name}-")): one for one in objects}
        cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}, *objects)
        self.folder = cluster.folder / f"{name}-files"
        self.folder.mkdir()
        for one in objects:
            for file, text in one.get("data", {}).items():
                (self.folder / file).write_text(text)

    def kubectl(self, *arguments):
        return self.cluster.kubectl("-n", self.name, *arguments)

    def container(self, deployment, container):
        pod = self.objects["Deployment", deployment]["spec"]["template"]["spec"]
        [found] = [one for one in pod["containers"] + pod.get("initContainers", []) if one["name"] == container]
        return found

    def arguments(self, *container):
        return [argument.replace("/config/", f"{self.folder}/") for argument in self.container(*container)["args"]]

    def environment(self, *container):
        """The variables that the chart gives outright, or from a Secret."""
        found = {}
        for variable in self.container(*container)["env"]:
            if source := variable.get("valueFrom", {}).get("secretKeyRef"):
                secret = json.loads(self.kubectl("get", "secret", source["name"], "-ojson"))
                found[variable["name"]] = base64.b64decode(secret["data"][source["key"]]).decode()
            elif "value" in variable:
                found[variable["name"]] = variable["value"]
        return found

    def acting_as(self, account):
        name = f"{self.name}-{account}"
        return {**os.environ, "KUBECONFIG": str(self.cluster.kubeconfig(name, self.kubectl("create", "token", name)))}

    def start(self, *arguments, env=None):
        return self.stack.enter_context(Program(self.binary, *arguments, env=env))

    def picker(self, *flags, env=None):
        picker = Picker(self.binary, *self.arguments("epp", "epp"), *flags, env=self.acting_as("epp") | (env or {}))
        return self.stack.enter_context(picker)

    def envoy(self, *pickers):
        """Returns its URL. With several pickers, its health checks stand in for a Service's."""
        config, port = yaml.safe_load((self.folder / "envoy.yaml").read_text()), free_port()
        [listener], [cluster, _] = config["static_resources"]["listeners"], config["static_resources"]["clusters"]

        def at(port):
            return {"socket_address": {"address": "127.0.0.1", "port_value": int(port)}}

        def endpoint(picker):
            health = {"port_value": int(picker.health_address.split(":")[1])}
            return {"endpoint": {"address": at(picker.address.split(":")[1]), "health_check_config": health}}

        listener["address"] = at(port)
        cluster["load_assignment"]["endpoints"][0]["lb_endpoints"] = list(map(endpoint, pickers))
        if len(pickers) > 1:
            times = dict.fromkeys(["interval", "no_traffic_interval"], "0.1s") | {"timeout": "60s"}
            check = {"healthy_threshold": 1, "unhealthy_threshold": 1, "transport_socket_match_criteria": {"a": "b"}}
            cluster["health_checks"] = [{**times, **check, "grpc_health_check": {"service_name": "readiness"}}]
            raw = {"@type": "type.googleapis.com/envoy.extensions.transport_sockets.raw_buffer.v3.RawBuffer"}
            plain = {"name": "envoy.transport_sockets.raw_buffer", "typed_config": raw}
            cluster["transport_socket_matches"] = [{"name": "plain", "match": {"a": "b"}, "transport_socket": plain}]
            cluster["common_lb_config"] = {"healthy_panic_threshold": {"value": 0}}
        command = [TOOLS / "envoy", "--config-yaml", json.dumps(config), "--concurrency", 1, "--disable-hot-restart"]
        self.stack.enter_context(Program(*command)).says("starting workers")
        return f"http://127.0.0.1:{port}"

    def add(self, kind, name, spec, **metadata):
        metadata |= {"name": name, "namespace": self.name}
        self.cluster.apply({"apiVersion": KINDS.get(kind, "v1"), "kind": kind, "metadata": metadata, "spec": spec})

    def add_pod(self, name, host, role="decode", labels=None, **metadata):
        labels = {"app": self.name, "llm-d.ai/role": role, **(labels or {})}
        self.add("Pod", name, {"containers": [{"name": "worker", "image": "none"}]}, labels=labels, **metadata)
        self.set_status(name, ready=True, phase="Running", podIP=host, podIPs=[{"ip": host}])

    def set_status(self, pod, ready, **status):
        patch = {"status": {"conditions": [{"type": "Ready", "status": str(ready)}], **status}}
        self.kubectl("patch", "pod", pod, "--subresource=status", "--type=merge", "-p", json.dumps(patch))
