"""The access log, and the log's JSON format."""

import json
import resource
import signal
import subprocess
from datetime import UTC, datetime
from pathlib import Path

from operating import CHAT, SMALL, FakeWorker, Reply, chat, kvloom, lines, picked, post, sent
from programs import MODEL, eventually

TOKENS = "prompt_tokens cached_tokens completion_tokens estimated"


def test_a_line_says_who_used_what_and_holds_no_secret(binary: str, tmp_path: Path) -> None:
    log, key = tmp_path / "log", {"x_api_key": "hushed-key"}
    with (
        FakeWorker() as worker,
        kvloom(binary, "route", worker.url, "--api-key=hushed-key", "--access-log", log) as router,
    ):
        for probe in ["/health", "/metrics"]:
            assert Reply("GET", router.url + probe, **key).status == 200
        reply = post(f"{router.url}{CHAT}?key=hushed", chat(model="m", cache_salt="hushed"), **key)
        post(router.url + CHAT, chat(stream=True, stream_options={"include_usage": True}), **key)
        post(router.url + CHAT, chat(stream=True), **key)
        post(router.url + CHAT, chat(), x_api_key="hushed-guess")
        post(router.url + CHAT, b"hushed", **key)
        whole, stream, uncounted, refused, malformed = lines(log, 5)

    assert picked(whole, "client method path status outcome") == ("127.0.0.1", "POST", CHAT, 200, "completed")
    assert picked(whole, "tenant model worker miss") == ("key-1", "m", worker.url, "new")
    assert whole["request_id"] == reply.headers["x-request-id"]
    assert abs(datetime.now(UTC) - datetime.fromisoformat(whole["time"])).total_seconds() < 600
    assert picked(whole, TOKENS) == picked(stream, TOKENS) == (30, 16, 4, False)
    assert whole["ttft_ms"] is None and 0 < stream["ttft_ms"] <= stream["duration_ms"]
    assert picked(uncounted, "completion_tokens estimated") == (4, True) and uncounted["prompt_tokens"] > 0
    assert picked(refused, "status tenant prompt_tokens") == (401, None, None)
    assert picked(malformed, "status tenant outcome") == (400, "key-1", "completed")
    assert "hushed" not in log.read_text()


def test_a_clients_text_stays_text(binary: str, tmp_path: Path) -> None:
    log, model = tmp_path / "log", '"}\n{"status": 0\r\x1b[2J\x7f\x85\u2028\\ é 😀'
    with FakeWorker() as worker, kvloom(binary, "route", worker.url, "--access-log", log) as router:
        post(router.url + CHAT, chat(model=model), x_request_id='"},{')
        post(router.url + CHAT, chat(model="a" + "é" * 100_000))
        Reply("GET", router.url + "/%0a" + "x" * 10_000, x_request_id="\xff\t")
        odd, long, lost = lines(log, 3)
    assert picked(odd, "model request_id status") == (model, '"},{', 200)
    assert all(line.isprintable() for line in log.read_text().split("\n"))
    assert long["model"] == "a" + "é" * 127
    assert (lost["path"][:5], len(lost["path"]), lost["status"]) == ("/%0ax", 256, 404)


def test_hang_ups_and_broken_streams_are_told_apart(binary: str, tmp_path: Path) -> None:
    log = tmp_path / "log"
    with FakeWorker() as worker, kvloom(binary, "route", worker.url, "--access-log", log) as router:
        with sent("POST", router.url + CHAT, chat(model="m", act="hang")):
            eventually(lambda: worker.requests)
        lines(log, 1)
        with sent("POST", router.url + CHAT, chat(stream=True, act="stall")) as connection:
            with connection.getresponse() as response:
                response.readline()
        lines(log, 2)
        post(router.url + CHAT, chat(stream=True, act="die"))
        logged = lines(log, 3)
    assert [picked(line, "status outcome") for line in logged] == [
        (499, "cancelled"),
        (200, "cancelled"),
        (200, "failed"),
    ]
    assert picked(logged[0], "model worker") == ("m", worker.url)


def test_an_engines_counts_are_exact_for_every_api_even_if_a_stream_asks_for_none(binary: str, tmp_path: Path) -> None:
    log, short = tmp_path / "log", {"model": MODEL, "max_tokens": 3, "ignore_eos": True, "temperature": 0}
    with kvloom(binary, "serve", *SMALL, "--access-log", log) as server:
        prompt = post(server.url + CHAT, chat(**short)).json["usage"]["prompt_tokens"]
        for path in [CHAT, "/v1/messages"]:
            post(server.url + path, chat(**short, stream=True))
        post(
            server.url + "/v1/responses", {"input": chat()["messages"], "max_output_tokens": 3, "stream": True, **short}
        )
        cold, *warm = lines(log, 4)
    assert picked(cold, "model " + TOKENS) == (MODEL, prompt, 0, 3, False)
    assert [picked(line, TOKENS) for line in warm] == [(prompt, (prompt - 1) // 16 * 16, 3, False)] * 3


def test_a_full_disk_fails_no_request_and_leaves_every_line_whole(binary: str, tmp_path: Path) -> None:
    log = tmp_path / "log"
    ignoring_the_signal = ["sh", "-c", 'trap "" XFSZ; exec "$0" "$@"', binary]
    with FakeWorker() as worker, kvloom(*ignoring_the_signal, "route", worker.url, "--access-log", log) as router:
        url, pid = router.url + CHAT, router.process.pid
        # Past this size, writes fail as they do on a full disk: the first in the middle of a line.
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (500, resource.RLIM_INFINITY))
        assert [post(url, chat()).status for _ in range(50)] == [200] * 50
        router.says("cannot write the access log")
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        post(url, chat(model="last"))
        lost = int(router.says(r"written again, after losing (\d+) lines")[1])
        assert lines(log, 51 - lost)[-1]["model"] == "last"
    assert len(lines(log, 0)) == 51 - lost
    assert "".join(router.log).count("cannot write") == 1


def test_a_reader_that_has_stalled_holds_up_neither_requests_nor_the_exit(binary: str) -> None:
    with FakeWorker() as worker:
        command = [binary, "route", worker.url, "--port=0", "--access-log=-"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as router:
            try:
                url = next(line for line in router.stderr if "listening on" in line).split()[-1]
                # These are more than a pipe holds.
                assert {post(url + CHAT, chat(model="m" * 256)).status for _ in range(300)} == {200}
                router.terminate()
                assert router.wait(60) == 0
                assert json.loads(router.stdout.readline())["path"] == CHAT
            finally:
                router.kill()


def test_sighup_reopens_a_rotated_log_and_sigterm_writes_its_last_lines(binary: str, tmp_path: Path) -> None:
    log, rotated = tmp_path / "log", tmp_path / "log.1"
    with FakeWorker() as worker, kvloom(binary, "route", worker.url, "--access-log", log) as router:
        post(router.url + CHAT, chat(model="before"))
        lines(log, 1)
        log.rename(rotated)
        router.process.send_signal(signal.SIGHUP)
        eventually(log.exists)
        post(router.url + CHAT, chat(model="after"))
        router.process.terminate()
        assert router.process.wait() == 0
    assert [[line["model"] for line in lines(file, 0)] for file in (rotated, log)] == [["before"], ["after"]]


def test_the_log_can_be_json_down_to_a_failure_to_start(binary: str, tmp_path: Path) -> None:
    with FakeWorker() as worker, kvloom(binary, "route", worker.url, KVLOOM_LOG_FORMAT="json") as router:
        router.says("listening on")
    *_, last = map(json.loads, router.log)
    assert (last["level"], last["message"][:12]) == ("INFO", "listening on") and last["timestamp"]

    command = [binary, "route", worker.url, "--log-format=json", "--access-log", tmp_path / "missing/log"]
    failed = subprocess.run(command, capture_output=True)
    line = json.loads(failed.stderr)
    assert (failed.returncode, line["level"]) == (1, "ERROR")
    assert line["message"].startswith(f"cannot open the access log {tmp_path}/missing/log: No such file")
