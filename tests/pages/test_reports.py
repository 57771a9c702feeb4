"""The reports of `simulate`, in Chromium."""

import contextlib
import json
import subprocess

import pytest
from browser import fits_a_phone, open_page

CHATS = "--workload multi-turn --rate 40 --input-tokens 2000"
LOOKS = "lines => lines.map(line => [line.firstChild.textContent, getComputedStyle(line).color])"


@pytest.fixture
def simulate(binary, tmp_path):
    """Gives a run's JSON and its page."""

    def run(flags):
        file = tmp_path / "report.html"
        output = subprocess.check_output([binary, "simulate", *flags.split(), "--json", "--html", file])
        return json.loads(output), stack.enter_context(open_page(file.as_uri()))

    with contextlib.ExitStack() as stack:
        yield run


def plot(page, title):
    return page.get_by_role("img", name=title, exact=True)


def colours(plot):
    return dict(plot.locator(".line").evaluate_all(LOOKS))


def ticks(plot, axis):
    return plot.locator(f".{axis} text").all_text_contents()


@pytest.mark.parametrize("sizes", ["2,4", "2,3,4"])
def test_each_run_has_a_colour_of_its_own_in_every_plot(simulate, sizes):
    report, page = simulate(f"--workers {sizes} --policy all")
    first, *others = map(colours, page.locator("svg").all())
    assert len(set(first.values())) == len(report["runs"]) == 5 * len(sizes.split(","))
    assert others == [first] * 3
    assert fits_a_phone(page, f"policies-{sizes}")


def test_a_comparison_names_and_marks_its_best_run(simulate):
    report, page = simulate(f"{CHATS} --requests 1500 --workers 2,4 --policy all")
    best = report["runs"][report["best_run"]]
    assert best["attainment"] == max(run["attainment"] for run in report["runs"])
    assert page.inner_text("#answer") == report["answer"]
    assert report["answer"].startswith(f'The best of 10 runs is "{best["name"]}", which kept {best["attainment"]:.1%}')
    assert page.text_content("th.best") == f"best {best['name']}"
    assert page.locator(".line.best title").all_text_contents() == [best["name"]] * 4

    assert fits_a_phone(page, "comparison")
    label = page.locator("th[scope=row]").first
    before = label.bounding_box()["x"]
    assert page.locator(".scroll").evaluate("table => (table.scrollLeft = 1000, table.scrollLeft)") > 300
    assert label.bounding_box()["x"] == before


def test_a_tie_goes_to_the_smaller_fleet(simulate):
    report, _ = simulate("--workers 8,2,4 --rate 1")
    assert [run["attainment"] for run in report["runs"]] == [1, 1, 1] and report["best_run"] == 1


def test_an_overloaded_run_leaves_the_others_legible(simulate):
    report, page = simulate(f"{CHATS} --requests 1500 --workers 2,16")
    slow, fast = (run["ttft_p90_s"] for run in report["runs"])
    first_tokens = plot(page, "Time to first token")
    assert slow > 50 * fast and "time to first token (log scale)" in first_tokens.text_content()
    assert first_tokens.locator(".line.best").bounding_box()["width"] > 30
    assert all(tick.endswith((" ms", " s")) for tick in ticks(first_tokens, "x"))
    targets = page.locator(".target text").all_text_contents()
    assert targets == ["target 5 s", "target 100 ms", "target 5 s"]
    assert fits_a_phone(page, "overloaded")


def test_a_plan_answers_in_workers_and_explains_a_split(simulate):
    report, page = simulate(f"{CHATS} --requests 400 --plan")
    smallest = min(run["workers"] + run["prefill_workers"] for run in report["runs"])
    assert report["answer"].startswith(f"It takes {smallest} workers to keep 90% of requests within the targets: ")
    [split] = [run for run in report["runs"] if run["prefill_workers"]]
    [unsplit] = [run for run in report["runs"] if not run["prefill_workers"]]
    explanation = f'"{split["name"]}" is the routing policy cost, with {split["prefill_workers"]} prefill worker'
    assert explanation in page.inner_text("main")

    sizes, runs = plot(page, "Requests within the targets, by fleet size"), colours(plot(page, "Time to first token"))
    assert colours(sizes) == {"cost, best split": runs[split["name"]], "cost, unsplit": runs[unsplit["name"]]}
    assert all(tick.isdigit() for tick in ticks(sizes, "x"))
    assert sizes.locator(".target text").text_content() == "target 90%"
    assert fits_a_phone(page, "plan")


def test_a_small_autoscaled_fleet_is_counted_in_whole_workers(simulate):
    _, page = simulate(
        f"{CHATS} --requests 1500 --workers 1 --autoscale kvloom,queue=0.5 --max-workers 2 --startup-time 5"
    )
    assert ticks(plot(page, "Workers, over the run"), "y") == ["0", "1", "2"]
    assert fits_a_phone(page, "autoscaled")
