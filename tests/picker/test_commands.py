import json
import subprocess

import pytest

HEAD = "apiVersion: llm-d.ai/v1alpha1\nkind: EndpointPickerConfig\n"
COORDINATOR = "gateway: {address: 'http://127.0.0.1:1'}\npipeline: {steps: [type: decode]}\n"


@pytest.fixture
def run(binary, tmp_path):
    def run(text, *arguments):
        (tmp_path / "c.yaml").write_text(text)
        return subprocess.run([binary, *arguments], capture_output=True, text=True, cwd=tmp_path, timeout=300)

    return run


def test_check_prints_what_a_config_comes_to(run):
    picker = run(f"{HEAD}plugins: [type: topology-extractor]", "check", "c.yaml")
    assert json.loads(picker.stdout)["schedulingProfiles"][0]["plugins"] == [{"pluginRef": "max-score-picker"}]
    assert "--allow-experimental-plugins for topology-extractor" in picker.stderr
    sidecar = run("port: 8123\nkv-connector: mooncake", "check", "c.yaml")
    assert (picker.returncode, sidecar.returncode) == (0, 0)
    assert "8123" in sidecar.stdout
    assert json.loads(run(COORDINATOR, "check", "c.yaml").stdout)["server"]["listen_addr"] == ":8080"


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (f"{HEAD}plugins:\n- type: x", "check c.yaml", "c.yaml: line 4, plugins[0].type: unknown plugin type `x`"),
        ("port: 1\nprot: 2", "check c.yaml", "unknown field `prot`"),
        ("enable-ssrf-protection: true", "check c.yaml", "requires --inference-pool"),
        (COORDINATOR + "server: {port: 1}", "check c.yaml", "unknown field server.port"),
        ("", "check other.yaml", "other.yaml: No such file"),
        ("", "epp", "give --pool-name, --endpoint-selector or --endpoints-file"),
        ("", "epp --pool-name=a --total-queued-requests-metric=b", "flags are gone"),
        ("", "epp --pool-name=a --pool-group=b", "--pool-group must be"),
        ("kind: Config", "epp --pool-name=a --kubeconfig=c.yaml", "c.yaml: it has no current context"),
        (f"{HEAD}plugins: [type: agent-identity]", "epp --config-file c.yaml", "--allow-experimental-plugins"),
        ("endpoints:\n- {name: a, address: 127.0.0.1, port: x}", "epp --endpoints-file c.yaml", "line 2, endpoints[0]"),
    ],
)
def test_a_fault_ends_a_command_with_its_cause(run, text, arguments, message):
    result = run(text, *arguments.split())
    assert result.returncode == 1
    assert message in result.stderr
