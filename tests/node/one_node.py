"""A one-node cluster of real parts: the control plane, a kubelet on containerd, and kube-proxy. It has no DNS."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import yaml
from cluster import TOOLS, Cluster
from programs import ROOT, Program, eventually

TARGETS = ["kvloom", "epp", "sidecar", "coordinator"]
CNI_PLUGINS = ["/opt/cni/bin", "/usr/lib/cni"]
POD_NETWORK = "10.244.0.0/24"
SOCKET = "/run/containerd/containerd.sock"
CONTAINERD = """
version = 2
root = "{folder}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{plugins}"
conf_dir = "{folder}/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{BinaryName = "{folder}/runc"}}
"""


def run(*command: object) -> str:
    return subprocess.check_output([str(part) for part in command], text=True).strip()


class Node(Cluster):
    """The cgroups are read-only, so runc works as it would without root, and no resource limits are enforced."""

    def __init__(self, stack: ExitStack, folder: Path, address: str) -> None:
        flags = {"bind-address": "0.0.0.0", "advertise-address": address, "endpoint-reconciler-type": "lease"}
        flags |= {"disable-admission-plugins": "", "service-cluster-ip-range": "10.96.0.0/24"}
        flags |= {"kubelet-preferred-address-types": "InternalIP"}
        super().__init__(stack, folder, flags)
        self.start_containerd()
        self.load_images()
        self.component(
            "kube-controller-manager",
            "--leader-elect=false",
            "--secure-port=0",
            f"--root-ca-file={folder}/apiserver.crt",
            f"--flex-volume-plugin-dir={folder}/plugins",
        )
        self.component("kube-scheduler", "--leader-elect=false", "--secure-port=0")
        conntrack = ["max-per-core=0", "tcp-timeout-established=0", "tcp-timeout-close-wait=0"]
        self.component("kube-proxy", "--hostname-override=node", *(f"--conntrack-{flag}" for flag in conntrack))
        self.start_kubelet(address)
        eventually(lambda: self.kubectl("get", "serviceaccount", "default", check=False))
        eventually(lambda: self.kubectl("wait", "--for=condition=Ready", "node/node", check=False))
        stack.callback(self.kubectl, "delete", "deployments,pods", "--all", "--now", check=False)

    def component(self, name: str, *flags: str) -> None:
        self.stack.enter_context(Program(TOOLS / name, f"--kubeconfig={self.admin}", *flags))

    def start_containerd(self) -> None:
        (self.folder / "runc").write_text(f'#!/bin/sh\nexec {shutil.which("runc")} --rootless=true "$@"\n')
        (self.folder / "runc").chmod(0o755)
        addresses = {"type": "host-local", "subnet": POD_NETWORK, "routes": [{"dst": "0.0.0.0/0"}]}
        network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]}
        (self.folder / "cni").mkdir()
        (self.folder / "cni/pods.conflist").write_text(json.dumps(network))
        plugins = next(filter(os.path.isdir, CNI_PLUGINS))
        (self.folder / "containerd.toml").write_text(CONTAINERD.format(folder=self.folder, plugins=plugins))
        daemon = Program("containerd", f"--config={self.folder}/containerd.toml")
        self.stack.enter_context(daemon).says("successfully booted")

    def load_images(self) -> None:
        """No registry is reached, so the sandbox's image and Envoy's are made here, from the product's."""
        envoy = max((ROOT / ".tools/envoy").rglob("envoy"), key=lambda path: path.stat().st_size)
        for name, entry_point in {"pause": ["sleep", "infinity"], "envoy": ["/envoy"]}.items():
            container = run("buildah", "from", "--pull-never", "localhost/kvloom")
            if name == "envoy":
                run("buildah", "copy", container, envoy, "/envoy")
            run("buildah", "config", "--cmd=[]", f"--entrypoint={json.dumps(entry_point)}", container)
            run("buildah", "commit", "--quiet", "--rm", container, f"localhost/{name}")
            self.stack.callback(run, "buildah", "rmi", f"localhost/{name}")
        layout = self.folder / "images"
        for name in ["pause", "envoy", *TARGETS]:
            target = f"oci:{layout}:localhost/{name}:test"
            run("buildah", "push", "--quiet", "--disable-compression", f"localhost/{name}", target)
        with subprocess.Popen(["tar", "-cC", layout, "."], stdout=subprocess.PIPE) as archive:
            subprocess.run(["ctr", "--namespace=k8s.io", "images", "import", "-"], stdin=archive.stdout, check=True)
        shutil.rmtree(layout)

    def start_kubelet(self, address: str) -> None:
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "containerRuntimeEndpoint": f"unix://{SOCKET}",
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failSwapOn": False,
            "evictionHard": {"memory.available": "1Mi"},
            "imageGCHighThresholdPercent": 100,
            "volumePluginDir": f"{self.folder}/plugins",
            "resolvConf": "",
        }
        (self.folder / "kubelet.yaml").write_text(yaml.safe_dump(config))
        self.component(
            "kubelet",
            f"--config={self.folder}/kubelet.yaml",
            f"--root-dir={self.folder}/kubelet",
            f"--node-ip={address}",
            "--hostname-override=node",
        )

    def get(self, *what: str) -> Any:
        return json.loads(self.kubectl("get", *what, "-ojson"))

    def helm_install(self, name: str, values: dict[str, Any]) -> None:
        """Installs or upgrades the chart, and waits until all its pods are ready."""
        command = [TOOLS / "helm", "upgrade", "--install", name, ROOT / "deploy/chart", f"--kubeconfig={self.admin}"]
        subprocess.run([*command, "-f-"], input=json.dumps(values), text=True, check=True)
        self.kubectl("rollout", "status", "deployment", f"-lapp.kubernetes.io/instance={name}", "--timeout=200s")

    def service(self, name: str) -> str:
        return f"http://{self.get('service', name)['spec']['clusterIP']}"

    def describe(self) -> None:
        print(self.kubectl("get", "pods,events", check=False))
        for pod in self.get("pods")["items"]:
            print(
                self.kubectl("logs", pod["metadata"]["name"], "--all-containers", "--prefix", "--tail=8", check=False)
            )
