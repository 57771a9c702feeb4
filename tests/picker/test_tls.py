"""The flags that guard the ports of the picker, the sidecar and the coordinator, tried with OpenSSL as the peer."""

import socket
import ssl
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from programs import Picker, Program, eventually, fetch, free_port, total
from stand_in import IDLE, Handler, StandIn

COORDINATOR = "gateway: {address: 'http://127.0.0.1:1'}\npipeline: {steps: [type: decode]}\n"


def certify(folder: Path) -> Path:
    folder.mkdir()
    names = ["-subj", f"/CN={folder.name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    names += ["-addext", "basicConstraints=critical,CA:FALSE"]
    files = ["-keyout", folder / "tls.key", "-out", folder / "tls.crt"]
    subprocess.run(["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names, *files], check=True)
    return folder


def cipher_of_tls12(url: str, folder: Path) -> str:
    context, parts = ssl.create_default_context(cafile=folder / "tls.crt"), urlsplit(url)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with context.wrap_socket(
        socket.create_connection(("127.0.0.1", parts.port)), server_hostname="127.0.0.1"
    ) as stream:
        return stream.cipher()[0]


@pytest.mark.parametrize("command", ["sidecar", "coordinator"])
def test_both_ports_keep_to_the_versions_and_suites(binary: str, tmp_path: Path, command: str) -> None:
    main, metrics = certify(tmp_path / "main"), certify(tmp_path / "metrics")
    (tmp_path / "c.yaml").write_text(COORDINATOR)
    flags = ["--host=127.0.0.1", "--port=0", "--secure-serving", f"--cert-path={main}", "--zap-log-level=1", ""]
    flags += [f"--metrics-port={free_port()}", f"--metrics-cert-dir={metrics}"]
    flags += [f"--config={tmp_path / 'c.yaml'}"] * (command == "coordinator")

    def ports(program: Program) -> list[tuple[str, Path]]:
        return [(program.url, main), (program.says(r"metrics are at (\S+)")[1], metrics)]

    with Program(binary, command, *flags, "--tls-cipher-suites=TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256") as program:
        assert [cipher_of_tls12(*port) for port in ports(program)] == ["ECDHE-RSA-CHACHA20-POLY1305"] * 2
    with Program(binary, command, *flags, "--tls-min-version=VersionTLS13") as program:
        for port in ports(program):
            with pytest.raises(ssl.SSLError):
                cipher_of_tls12(*port)
    for flag, message in [("--tls-min-version=1.3", "is no TLS version"), ("false", "takes its value after `=`")]:
        assert message in subprocess.run([binary, command, *flags, flag], capture_output=True, text=True).stderr


def test_envoys_port_serves_only_clients_whose_certificate_is_trusted(binary: str, tmp_path: Path) -> None:
    server, friend, stranger = (certify(tmp_path / name) for name in ["server", "friend", "stranger"])
    (tmp_path / "pods").write_text("endpoints: []")
    flags = [f"--endpoints-file={tmp_path / 'pods'}", f"--client-ca-file={friend}/tls.crt", "--health-checking"]

    def is_served(picker: Picker, client: Path | None) -> bool:
        identity = [(client / name).read_bytes() for name in ["tls.key", "tls.crt"]] if client else []
        credentials = grpc.ssl_channel_credentials((server / "tls.crt").read_bytes(), *identity)
        with grpc.secure_channel(picker.address, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
            return health_pb2_grpc.HealthStub(channel).Check.future(health_pb2.HealthCheckRequest()).exception() is None

    with Picker(binary, *flags, f"--cert-path={server}") as picker:
        assert [is_served(picker, client) for client in [friend, stranger, None]] == [True, False, False]
    plain = subprocess.run([binary, "epp", *flags, "--secure-serving=false"], capture_output=True, text=True)
    assert "--client-ca-file needs --secure-serving" in plain.stderr


class Elsewhere(Handler):
    def do_GET(self) -> None:
        self.answer(IDLE if self.path == "/own/metrics" else "")


def test_kserves_command_line_scrapes_workers_over_tls(binary: str, tmp_path: Path) -> None:
    folder, context = certify(tmp_path / "worker"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    (tmp_path / "epp").symlink_to(binary)
    with StandIn() as worker:
        worker.socket, worker.RequestHandlerClass = context.wrap_socket(worker.socket, server_side=True), Elsewhere
        (tmp_path / "pods").write_text(f"endpoints: [{{name: a, address: 127.0.0.1, port: {worker.server_port}}}]")
        flags = ["--host=127.0.0.1", "--grpc-port", "0", "", "--grpc-health-port=0", "", "--metrics-port=0"]
        flags += [f"--endpoints-file={tmp_path / 'pods'}", "--model-server-metrics-scheme=https", "--cert-path", ""]
        flags += ["--model-server-metrics-path=/own/metrics"]

        def metric(program: Program, series: str) -> float:
            return float(total(fetch(program.says(r"metrics are at (\S+)")[1]).text, f"llm_d_epp_{series}"))

        with Program(tmp_path / "epp", *flags) as picker:
            eventually(lambda: metric(picker, "ready_endpoints") == 1)
        with Program(tmp_path / "epp", *flags, "--model-server-metrics-https-insecure-skip-verify=false") as picker:
            eventually(lambda: metric(picker, "datalayer_poll_errors_total") > 1)
            assert metric(picker, "ready_endpoints") == 0
