"""The live page and the report, in Chromium."""

import json
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright
from programs import MODEL, PATIENCE, Program, fetch

NAME = "<img src=x onerror=\"document.title='run'\"></script>"
KEY = {"authorization": "Bearer mine"}

expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def url(binary):
    flags = ["--workers=2", "--api-key=mine", "--api-key=theirs", "--served-model-name", NAME, "--port=0"]
    with Program(binary, "serve", MODEL, *flags) as server:
        yield server.url


@pytest.fixture
def page(url):
    """It fails a test if a script fails, or if anything is asked of another server."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, faults = browser.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda asked: asked.url.startswith((url, "file:")) or faults.append(asked.url))
        yield page
        assert not faults and page.title() != "run" and not page.locator("img").count()


def fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    return page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_live_page_asks_for_a_key_and_shows_what_a_chat_reuses(url, page):
    assert (
        fetch(f"{url}/v1/completions", {"prompt": "Their secret", "max_tokens": 1}, {"x-api-key": "theirs"}).status
        == 200
    )
    assert page.goto(url).status == 401
    for key, status in [("guess", "That key is not valid"), ("mine", "2 of 2 workers up")]:
        page.fill("#key", key)
        page.click("text=Open")
        expect(page.locator("#status")).to_contain_text(status)
    expect(page.locator("#workers tr").first).to_contain_text(NAME)

    for turn, message in enumerate(["Say only yes. <img src=x>", "Say only no."], 1):
        page.fill("#message", message)
        page.click("#send")
        expect(page.locator("details")).to_have_count(turn)
    expect(page.locator("details[open] .reused")).to_contain_text("Say only yes.")
    expect(page.locator("details[open] .computed")).to_contain_text("Say only no.")
    expect(page.locator("#recent tr")).to_have_count(2)

    figures = fetch(f"{url}/kvloom/live", headers=KEY).text
    total = json.loads(figures)["total"]
    expect(page.locator("#hit-rate")).to_have_text(f"{total['cached_tokens'] / total['prompt_tokens']:.1%}")
    assert total["requests"] == 3 and total["cached_tokens"] > 0 and "secret" not in figures and "Say" not in figures
    assert fits_a_phone(page)


def test_a_report_stands_alone(binary, url, page, tmp_path):
    workload = ["--requests=4", "--concurrency=2", "--shared-tokens=32", "--input-tokens=8", "--output-tokens=4"]
    subprocess.run([binary, "bench", url, "--api-key=mine", *workload, "--html", tmp_path / "report.html"], check=True)
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("th[scope=col]").last).to_have_text(NAME)
    expect(page.locator("section:has(svg)")).to_have_count(4)
    expect(page.locator("tr:has-text('errors') td")).to_have_text("0")
    assert fits_a_phone(page)
