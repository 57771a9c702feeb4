"""The live page and a report of `bench`, in Chromium, before a real model."""

import json
import subprocess

import pytest
from browser import MARKUP, fits_a_phone, open_page, second_turn_reuses_the_first
from playwright.sync_api import expect
from programs import MODEL, Program, fetch


@pytest.fixture(scope="module")
def url(binary):
    flags = ["--workers=2", "--api-key=mine", "--api-key=theirs", "--served-model-name", MARKUP, "--port=0"]
    with Program(binary, "serve", MODEL, *flags) as server:
        yield server.url


def test_the_live_page_asks_for_a_key_and_shows_what_a_chat_reuses(url):
    theirs = {"prompt": "Their secret", "max_tokens": 1}
    assert fetch(f"{url}/v1/completions", theirs, {"x-api-key": "theirs"}).status == 200
    assert fetch(f"{url}/v1/completions", b"not JSON", {"x-api-key": "theirs"}).status == 400
    assert fetch(f"{url}/").status == 401
    with open_page(url) as page:
        for key, status in [("guess", "That key is not valid"), ("mine", "2 of 2 workers up")]:
            page.fill("#key", key)
            page.click("text=Open")
            expect(page.locator("#status")).to_contain_text(status)
        expect(page.locator("#workers tr").first).to_contain_text(MARKUP)

        second_turn_reuses_the_first(page)
        expect(page.locator("#recent tr")).to_have_count(2)
        figures = fetch(f"{url}/kvloom/live", headers={"authorization": "Bearer mine"}).text
        total = json.loads(figures)["total"]
        expect(page.locator("#hit-rate")).to_have_text(f"{total['cached_tokens'] / total['prompt_tokens']:.1%}")
        assert total["requests"] == 3 and total["cached_tokens"] > 0
        assert "secret" not in figures and "Say" not in figures
        assert fits_a_phone(page, "live")


def test_the_chat_offers_only_models_that_generate(binary):
    with (
        Program(binary, "serve", "sentence-transformers/all-MiniLM-L6-v2", MODEL, "--port=0") as server,
        open_page(server.url) as page,
    ):
        expect(page.locator("#status")).to_contain_text("2 of 2 workers up")
        assert page.locator("#model option").all_text_contents() == [MODEL]


def test_a_report_of_eight_requests_shows_each_of_them(binary, url, tmp_path):
    workload = ["--requests=8", "--concurrency=2", "--shared-tokens=32", "--input-tokens=8", "--output-tokens=4"]
    subprocess.run([binary, "bench", url, "--api-key=mine", *workload, "--html", tmp_path / "report.html"], check=True)
    with open_page((tmp_path / "report.html").as_uri()) as page:
        assert page.inner_text("#answer").startswith(f'"{MARKUP}" kept ')
        assert page.locator("th[scope=col]").last.inner_text().strip() == MARKUP
        assert [plot.locator("circle").count() for plot in page.locator("svg").all()] == [8] * 4
        assert page.inner_text("tr:has-text('errors') td") == "0"
        assert "With only 8 requests" in page.inner_text("main")
        assert fits_a_phone(page, "bench")
        assert page.locator(".scroll").evaluate("table => table.scrollWidth <= table.clientWidth")
