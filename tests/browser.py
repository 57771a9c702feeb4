"""Opens kvloom's pages in Chromium."""

import contextlib
import os
import shutil
from pathlib import Path

from playwright.sync_api import expect, sync_playwright
from programs import PATIENCE

WIDE, PHONE = {"width": 1280, "height": 900}, {"width": 360, "height": 740}
# Text that changes the page's title if it is ever taken for HTML.
MARKUP = "<img src=x onerror=\"document.title='run'\"></script>"

expect.set_options(timeout=1000 * PATIENCE)


@contextlib.contextmanager
def open_page(url):
    """Fails if a script fails, if text is taken for HTML, or if anything outside `url` is asked for."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, faults = browser.new_page(viewport=WIDE), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda asked: asked.url.startswith(url) or faults.append(asked.url))
        page.goto(url)
        yield page
        assert not faults and page.title() != "run" and not page.locator("img").count()


def fits_a_phone(page, name):
    """Leaves the page narrow. If `KVLOOM_SCREENSHOTS` names a folder, a wide and a narrow picture go there."""
    for size in [WIDE, PHONE]:
        page.set_viewport_size(size)
        if folder := os.environ.get("KVLOOM_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{size['width']}.png"), full_page=True)
    return page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def send(page, message):
    page.fill("#message", message)
    page.click("#send")


def converse(page, message):
    """Sends a message on the live page, and waits for the end of the turn."""
    send(page, message)
    expect(page.locator("#send")).to_be_enabled()


def generate_with(page, **fields):
    """Adds fields to the page's chat requests, so that a real model's reply has a known length."""
    page.route("**/v1/chat/completions", lambda call: call.continue_(post_data=call.request.post_data_json | fields))


def second_turn_reuses_the_first(page):
    generate_with(page, temperature=0, max_tokens=16)
    for message in ["Say only yes. <img src=x>", "Say only no."]:
        converse(page, message)
    expect(page.locator("details")).to_have_count(2)
    assert "Say only yes." in page.inner_text("details[open] .reused")
    assert "Say only no." in page.inner_text("details[open] .computed")
    expect(page.locator("#recent tr:has-text('served')")).to_have_count(2)


def stop_a_long_reply(page):
    generate_with(page, ignore_eos=True, max_tokens=600)
    send(page, "Tell me a long story.")
    expect(page.locator(".user:has-text('story') ~ p:not(:empty)").first).to_be_visible()
    page.click("#stop")
    expect(page.locator("#recent tr").first).to_contain_text("cancelled")
    expect(page.locator("#running")).to_have_text("0")
