"""llm-d's layouts, installed from the chart before real engines."""

from programs import eventually, fetch

PREFILL, DECODE = "127.0.0.2", "127.0.0.3"


def deploy(install, engines, name, **values):
    """Returns the release, with the URLs of its Envoy and its sidecar."""
    workers = {"enabled": True, "replicas": {"prefill": 1}}
    release = install(name, pool={"targetPorts": [engines.port]}, workers=workers, **values)
    release.add_pod("prefill", PREFILL, "prefill")
    release.add_pod("decode", DECODE)
    own = [f"--host={DECODE}", f"--model-server-port={engines.decode.rsplit(':', 1)[1]}"]
    sidecar = release.start("sidecar", *release.arguments("decode", "sidecar"), *own, env=release.acting_as("sidecar"))
    picker = release.picker()
    url = release.envoy(picker)
    sidecar.says("the pool has changed")
    eventually(lambda: picker.health() == "SERVING" and fetch(f"{url}/v1/models").status == 200)
    return release, url, sidecar.url


def deploy_coordinator(install, engines, name, **values):
    """Returns its URL."""
    release, url, _ = deploy(install, engines, name, coordinator={"enabled": True, **values})
    env = {"COORDINATOR_SERVER_LISTEN_ADDR": "127.0.0.1:0", "COORDINATOR_GATEWAY_ADDRESS": url}
    return release.start("coordinator", *release.arguments("coordinator", "coordinator"), env=env).url


def splitting_at(tokens):
    return {"config": {"plugins": [{"type": "kvloom-profile-handler", "parameters": {"minSplitTokens": tokens}}]}}
