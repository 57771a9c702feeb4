"""CORS, as Chromium enforces it."""

import shutil
import subprocess

import pytest
from operating import CHAT, FakeWorker, Reply, chat, kvloom, post
from playwright.sync_api import sync_playwright

CALL = """async ([url, key, body]) => {
    try {
        const headers = {authorization: `Bearer ${key}`, "content-type": "application/json", "x-stainless-os": "any"};
        const reply = await fetch(url, {method: "POST", headers, body: JSON.stringify(body)});
        return [reply.status, reply.headers.get("x-kvloom-worker"), (await reply.text()).includes("[DONE]")];
    } catch {
        return "blocked";
    }
}"""


def test_a_page_of_an_allowed_origin_calls_with_its_key_and_others_are_blocked(binary: str) -> None:
    with (
        FakeWorker() as worker,
        FakeWorker() as other_site,
        kvloom(binary, "route", worker.url, "--api-key=key", "--allowed-origins", worker.url) as router,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page = browser.new_page()

        def call(site: FakeWorker, key: str) -> object:
            page.goto(site.url)
            return page.evaluate(CALL, [router.url + CHAT, key, chat(stream=True)])

        assert call(worker, "key") == [200, worker.url, True]
        assert call(worker, "wrong") == [401, None, False]
        assert call(other_site, "key") == "blocked"
        assert len(worker.requests) == 1


@pytest.mark.parametrize(
    ("flags", "allowed"),
    [
        ([], None),
        (["https://other.example"], None),
        (["*"], "*"),
        (['["https://other.example", "https://app.example"]'], "https://app.example"),
        (["tauri://localhost, HTTPS://App.Example:443/"], "https://app.example"),
        (["https://app.example", "https://other.example"], "https://app.example"),
    ],
)
def test_the_flag_alone_decides_whatever_a_worker_allows(binary: str, flags: list[str], allowed: str | None) -> None:
    flags = [f"--allowed-origins={origins}" for origins in flags]
    with FakeWorker() as worker, kvloom(binary, "route", worker.url, *flags) as router:
        url, origin = router.url + CHAT, "https://app.example"
        preflight = Reply("OPTIONS", url, origin=origin, access_control_request_method="POST")
        for reply in [preflight, post(url, chat(), origin=origin)]:
            assert reply.headers.get_all("access-control-allow-origin") == (allowed and [allowed])


@pytest.mark.parametrize("origin", ["app.example", "https://app.example/chat", "https://*.example", "null", ""])
def test_what_is_no_origin_is_refused(binary: str, origin: str) -> None:
    failed = subprocess.run([binary, "route", f"--allowed-origins={origin}"], capture_output=True, text=True)
    assert failed.returncode == 2 and "SCHEME://HOST" in failed.stderr
