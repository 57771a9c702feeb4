"""The live page in Chromium, with a real router before workers whose replies are scripted."""

import contextlib
import signal
from types import SimpleNamespace

import pytest
from browser import MARKUP, converse, fits_a_phone, open_page, send
from chat_worker import ChatWorker, says, usage
from playwright.sync_api import expect
from programs import PATIENCE, Program, fetch

LONG_NAME = "an-organisation/A-Model-With-A-Long-Name-70B-Instruct"


@pytest.fixture
def fleet(binary):
    """Starts a router before a worker of each model, and opens its page."""

    def start(*models, flags=()):
        workers = [stack.enter_context(ChatWorker(model)) for model in models]
        router = Program(binary, "route", "--port=0", "--admin-key=admin", *flags, *(one.url for one in workers))
        page = stack.enter_context(open_page(stack.enter_context(router).url))
        expect(page.locator("#workers tr").last).to_contain_text(models[-1])
        return SimpleNamespace(page=page, router=router, worker=workers[0], workers=workers)

    with contextlib.ExitStack() as stack:
        yield start


def latest(page):
    return page.locator("#recent tr").first


def contents(chat):
    return [message["content"] for message in chat["messages"]]


def test_a_stopped_reply_is_cancelled_and_stays_in_the_conversation(fleet):
    one = fleet("m")
    one.worker.will(says("Once upon"), stalls=True)
    send(one.page, "A story")
    expect(one.page.locator(".assistant")).to_have_text("Once upon")
    one.page.click("#stop")
    assert one.worker.hung_up.wait(PATIENCE)
    expect(latest(one.page)).to_contain_text("cancelled")
    assert (one.page.inner_text(".note"), one.page.inner_text("#served")) == ("Stopped.", "0")

    one.worker.will(says("a time", "stop"))
    converse(one.page, "Go on")
    assert contents(one.worker.chats[1]) == ["A story", "Once upon", "Go on"]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_shown_and_only_the_server_cuts_a_reply(fleet, field):
    one = fleet("m")
    one.worker.will(says(**{field: MARKUP}), says(MARKUP, "length"), usage(40))
    converse(one.page, "Think")
    assert [one.page.inner_text(part) for part in [".reasoning", ".assistant"]] == [MARKUP] * 2
    assert one.page.inner_text(".note").startswith("Cut off")
    assert "max_tokens" not in one.worker.chats[0]


def test_the_end_of_a_reply_stays_in_view_above_a_long_prompt(fleet):
    one = fleet("m")
    one.worker.will(*[says("A line.\n")] * 60, says("The end.", "stop"), usage(40))
    converse(one.page, "Lines")
    log, reply = (one.page.locator(part).bounding_box() for part in ["#turns", ".assistant"])
    assert log["y"] + 100 < reply["y"] + reply["height"] < log["y"] + log["height"]


def test_a_failed_send_gives_the_message_back_and_is_shown_as_rejected(fleet):
    one = fleet("m")
    one.worker.will({"error": {"message": MARKUP}}, status=400)
    converse(one.page, "Too long")
    assert (one.page.inner_text("#turns .bad"), one.page.input_value("#message")) == (MARKUP, "Too long")
    expect(latest(one.page)).to_contain_text("rejected 400")

    one.worker.will(says("Yes", "stop"))
    converse(one.page, "Shorter")
    assert contents(one.worker.chats[1]) == ["Shorter"]


def test_the_chosen_model_outlasts_a_new_worker_and_leaves_room_to_type(fleet):
    two = fleet(f"{LONG_NAME}-1", f"{LONG_NAME}-2")
    two.page.select_option("#model", f"{LONG_NAME}-2")
    with ChatWorker("third") as third:
        fetch(f"{two.router.url}/kvloom/workers", {"url": third.url}, {"authorization": "Bearer admin"})
        expect(two.page.locator("#model option")).to_have_count(3)
        assert two.page.input_value("#model") == f"{LONG_NAME}-2"
        assert fits_a_phone(two.page, "models") and two.page.locator("#message").bounding_box()["width"] >= 128


def test_a_refused_request_is_listed_counted_and_explained(fleet):
    one = fleet("m")
    fetch(f"{one.router.url}/kvloom/workers/drain", {"url": one.worker.url}, {"authorization": "Bearer admin"})
    converse(one.page, "Anyone?")
    expect(latest(one.page)).to_contain_text("refused 503")
    assert [one.page.inner_text(tile) for tile in ["#refused", "#served"]] == ["1", "0"]
    assert "503 if no worker is up" in one.page.inner_text("#meanings")


def test_estimates_are_marked_and_a_miss_is_explained(fleet):
    one = fleet("m")
    for turn, cached in enumerate([40, None], 1):
        one.worker.will(says("Yes", "stop"), usage(cached))
        converse(one.page, "A question that no worker has seen. " * 10)
        expect(one.page.locator("#served")).to_have_text(str(turn))
        figures = ["#hit-rate", "#saved-tokens", "#recent td:nth-child(3)"]
        assert ["≈" in one.page.inner_text(figure) for figure in figures] == [cached is None] * 3
    assert one.page.inner_text("#workers td:nth-child(4)").startswith("≈")
    assert "new: No worker had seen these tokens" in one.page.inner_text("#meanings")


def test_the_hit_rate_is_that_of_the_last_ten_minutes(fleet):
    def with_older_misses(route):
        figures = route.fetch().json()
        figures["total"]["prompt_tokens"] += 900
        route.fulfill(json=figures)

    one = fleet("m")
    one.page.route("**/kvloom/live", with_older_misses)
    one.worker.will(says("Yes", "stop"), usage(40))
    converse(one.page, "Hello")
    expect(one.page.locator("#hit-rate + dd")).to_have_text("4.0% since the start")
    assert one.page.inner_text("#hit-rate") == "40.0%"
    one.page.unroute_all(behavior="wait")


def test_a_frozen_routers_figures_look_stale_until_it_answers(fleet):
    two = fleet("m", "m")
    for sent, status, opacity in [(signal.SIGSTOP, "figures are stale", "0.4"), (signal.SIGCONT, "2 of 2", "1")]:
        two.router.process.send_signal(sent)
        expect(two.page.locator("#status")).to_contain_text(status)
        expect(two.page.locator("section:has(#workers)")).to_have_css("opacity", opacity)
        assert fits_a_phone(two.page, sent.name)


def test_chat_turns_take_the_workers_in_turn_under_round_robin(fleet):
    two = fleet("m", "m", flags=["--policy=round-robin"])
    for worker in two.workers * 4:
        worker.will(says("Yes", "stop"), usage(40))
    for _ in range(4):
        converse(two.page, "Again")
    assert [[len(chat["messages"]) for chat in worker.chats] for worker in two.workers] == [[1, 5], [3, 7]]
