"""A real Valkey, through which replicas share state."""

import json
import subprocess

from programs import ROOT, Program, eventually, fetch, free_port

TOOLS = ROOT / ".tools/bin"


class Valkey(Program):
    """With `certificates`, a folder for them, it also takes TLS on `tls_port`. `trusted` is its authority's file."""

    def __init__(self, port=None, password=None, certificates=None, flags=()):
        self.port, self.password = port or free_port(), password
        flags = [*flags, "--bind", "127.0.0.1", "--port", self.port, "--save", "", "--loglevel", "warning"]
        if password:
            flags += ["--requirepass", password]
        if certificates:
            self.tls_port, self.trusted = free_port(), certificates / "store.crt"
            key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", certificates / "key"]
            uses = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
            request = ["openssl", "req", "-x509", "-subj", "/CN=store", *key, *uses, "-out", self.trusted]
            subprocess.run(request, check=True, capture_output=True)
            flags += ["--tls-port", self.tls_port, "--tls-auth-clients", "no"]
            flags += ["--tls-cert-file", self.trusted, "--tls-key-file", certificates / "key"]
        super().__init__(TOOLS / "valkey-server", *flags)
        eventually(lambda: self.ask("ping") or self.process.poll() is not None)
        assert self.process.poll() is None, self.log

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}"

    def ask(self, *words, last=None):
        """Runs a command, whose `last` argument may be any bytes."""
        flags = ["--raw", "-h", "127.0.0.1", "-p", self.port] + ["-x"] * (last is not None)
        flags += ["--no-auth-warning", "-a", self.password] if self.password else []
        command = [str(word) for word in [TOOLS / "valkey-cli", *flags, *words]]
        return subprocess.run(command, input=last, capture_output=True).stdout.removesuffix(b"\n")

    def streams(self):
        return sorted(key for key in self.ask("keys", "*").decode().split() if ":replica:" not in key)


def completion(topic):
    """Prompts of different topics share no prefix."""
    return {"model": "m", "prompt": f"{topic} " * 200}


def holders(url, topic):
    """The workers that a replica believes to have a topic's prompt."""
    reply = fetch(f"{url}/kvloom/explain", completion(topic))
    workers = json.loads(reply.text)["workers"] if reply.status == 200 else []
    return [worker["worker"].removeprefix("http://") for worker in workers if worker["matched_tokens"] > 150]
