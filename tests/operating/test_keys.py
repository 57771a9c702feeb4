"""Named keys, their tenants' usage, and their salts."""

import signal
import subprocess
from pathlib import Path

import pytest
from operating import CHAT, SMALL, FakeWorker, Reply, chat, kvloom, lines, post
from programs import eventually, total

KEYS = """
- {name: alice, key: alice-key, salt: pepper}
- {name: alice, key: alice-spare, salt: pepper}
- {name: bob, key: bob-key, salt: 0123}
- {name: carol, key: carol-key}
- {name: dave, key: dave-key}
"""


@pytest.fixture
def keys(tmp_path: Path) -> Path:
    (tmp_path / "keys.yaml").write_text(KEYS)
    return tmp_path / "keys.yaml"


def test_usage_is_counted_by_tenant_and_workers_see_no_key(binary: str, keys: Path) -> None:
    keys.write_text(KEYS + "- {name: 'a \"quoted\\ name', key: odd}")
    with FakeWorker() as worker, kvloom(binary, "route", worker.url, "--api-keys", keys, "--api-key=flag") as router:
        for key in ["alice-key", "alice-spare", "flag", "odd"]:
            assert post(router.url + CHAT, chat(), authorization=f"Bearer {key}").status == 200
        post(router.url + CHAT, b"[", x_api_key="bob-key")
        post(router.url + CHAT, chat(stream=True), x_api_key="carol-key")
        page = Reply("GET", router.url + "/metrics", x_api_key="dave-key").text

    def usage(tenant: str) -> list[float]:
        names = ["requests", "estimated_requests", "prompt_tokens", "cached_tokens", "completion_tokens"]
        return [total(page, f'kvloom_tenant_{name}_total{{tenant="{tenant}"') for name in names]

    assert usage("alice") == [2, 0, 60, 32, 8]
    assert usage("key-1") == usage(r'a \\"quoted\\\\ name') == [1, 0, 30, 16, 4]
    assert 'kvloom_tenant_requests_total{tenant="bob",status="400"} 1\n' in page
    assert usage("carol")[:2] == [1, 1]
    assert 'kvloom_tenant_prompt_tokens_total{tenant="dave"} 0\n' in page
    seen = str([(headers.items(), body) for _, headers, body in worker.requests])
    assert "alice" not in seen + page.replace('"alice"', "") and "pepper" not in seen + page


def test_keys_follow_their_file_and_a_bad_file_changes_nothing(binary: str, keys: Path) -> None:
    with FakeWorker() as worker, kvloom(binary, "route", worker.url, "--api-keys", keys) as router:

        def statuses() -> list[int]:
            return [post(router.url + CHAT, chat(), x_api_key=key).status for key in ["alice-key", "new-key", ""]]

        assert statuses() == [200, 401, 401]
        keys.write_text("- {name: alice, key: new-key}")
        eventually(lambda: statuses() == [401, 200, 401])
        for spoil, cause in [(lambda: keys.write_text("- hushed"), "line 1"), (keys.unlink, "No such file")]:
            spoil()
            router.process.send_signal(signal.SIGHUP)
            router.says(f"keeping the old API keys: .*{cause}")
            assert statuses() == [401, 200, 401]
        keys.write_text("[]")
        eventually(lambda: statuses() == [401, 401, 401])
    assert "hushed" not in "".join(router.log)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("hushed", "it must be a YAML list"),
        ("alice: hushed", "it must be a YAML list"),
        ("- {name: a, key: hushed}\n- {name: b, key: [hushed}", "line 2"),
        ("- {name: a, key: hushed, key: hushed2}", "no field repeated"),
        ("- {hushed: a}", "entry 1: it has a field other than"),
        ("- {name: a}", "entry 1: it has no `key`"),
        ("- {key: hushed}", "entry 1: it has no `name`"),
        ("- name: a\n  key: hushed\n  salt:", "entry 1: `salt` is empty"),
        ("- {name: a, key: hushed key}", "entry 1: a key must be printable ASCII"),
        ('- {name: "a\\nb", key: hushed}', "entry 1: a name has 1 to 128 bytes"),
        ("- {name: a, key: hushed}\n- {name: b, key: hushed}", "entry 2 has the same key"),
        ("- {name: a, key: hushed, salt: hushed}\n- {name: a, key: b}", "entry 2 has the name of an earlier entry"),
        ("- {name: key-1, key: hushed}", "entry 1 has the name that stands for an --api-key"),
    ],
)
def test_a_bad_file_is_refused_without_being_quoted(binary: str, keys: Path, text: str, cause: str) -> None:
    keys.write_text(text)
    command = [binary, "route", "--port=0", "--admin-key=admin", "--api-key=flag", "--api-keys", keys]
    failed = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert failed.returncode == 1 and cause in failed.stderr and "hushed" not in failed.stderr


def test_check_lists_a_files_tenants(binary: str, keys: Path) -> None:
    listed = subprocess.check_output([binary, "check", keys], text=True)
    assert listed.split("\n  ") == [
        "API keys of",
        "alice (salted)",
        "alice (salted)",
        "bob (salted)",
        "carol",
        "dave\n",
    ]
    keys.write_text(KEYS + "- {name: eve, key: bob-key}")
    assert "entry 6 has the same key" in subprocess.run([binary, "check", keys], capture_output=True, text=True).stderr


def test_a_file_from_windows_reads_the_same_and_values_stay_as_typed(binary: str, keys: Path, tmp_path: Path) -> None:
    keys.write_bytes("\ufeff# Team\r\n\r\n- name: no\r\n  key: 007 \r\n\r\n- name: Zoë\r\n  key: 1e3\r\n".encode())
    log = tmp_path / "log"
    with FakeWorker() as worker, kvloom(binary, "route", worker.url, "--api-keys", keys, "--access-log", log) as router:
        for key in ["007", "1e3"]:
            post(router.url + CHAT, chat(), x_api_key=key)
        assert [line["tenant"] for line in lines(log, 2)] == ["no", "Zoë"]


def test_a_salt_keeps_a_tenants_cache_its_own(binary: str, keys: Path) -> None:
    with kvloom(binary, "serve", *SMALL, "--api-keys", keys, "--prefill=1", "--min-split-tokens=0") as server:

        def is_cached(key: str, **fields: str) -> bool:
            return post(server.url + CHAT, chat(max_tokens=2, **fields), x_api_key=key).cached > 0

        def is_explained_as_cached(key: str) -> bool:
            explained = post(server.url + "/kvloom/explain", chat(), x_api_key=key).json
            return explained["workers"][0]["matched_tokens"] > 0

        assert [is_cached("alice-key"), is_cached("alice-spare")] == [False, True]
        assert [is_explained_as_cached(key) for key in ["alice-key", "bob-key", "carol-key"]] == [True, False, False]
        assert [is_cached("bob-key"), is_cached("carol-key"), is_cached("dave-key")] == [False, False, True]
        assert [is_cached("alice-key", cache_salt="mine") for _ in range(2)] == [False, True]
        made = post(server.url + CHAT + "/render", chat(), x_api_key="alice-key").json["cache_salt"]
        for key in ["bob-key", "carol-key"]:
            assert not any(is_cached(key, cache_salt=salt) for salt in ["pepper", made, "mine"])

        stored = post(server.url + "/v1/responses", {"input": "Hi", "max_output_tokens": 2}, x_api_key="alice-key")
        url = f"{server.url}/v1/responses/{stored.json['id']}"
        statuses = [Reply("GET", url, x_api_key=key).status for key in ["alice-spare", "bob-key", "carol-key"]]
        assert statuses == [200, 404, 404]
