"""The log and the metrics, which say much about a request and nothing of its text."""

import io
import logging
import re
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from ling_edge.server.monitoring.log_format import logging_to
from ling_edge.server.monitoring.record import RequestRecord
from ling_edge.server.monitoring.request_log import log_request
from ling_edge.server.monitoring.stderr import BackgroundWriter
from tests.server.harness import loading, running, send, user
from tests.support.waiting import PATIENCE, wait_for


@pytest.fixture
def log():
    lines = []
    with logging_to(lines.append):
        yield lines


def scrape(client):
    families = text_string_to_metric_families(client.raw.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {(each.name.removeprefix("ling_edge_"), *each.labels.values()): each.value for each in samples}


def test_the_log_and_the_metrics_agree_with_what_clients_are_told(model, log):
    with running(model) as client:
        messages = user("My name is Alice.")
        first = client.chat.completions.create(model="any", messages=messages, temperature=0)
        messages += [first.choices[0].message.to_dict(), *user("What is my name?")]
        second = client.chat.completions.create(model="any", messages=messages, temperature=0)
        metrics = scrape(client)
    usages = [first.usage, second.usage]
    assert second.usage.prompt_tokens_details.cached_tokens > 0
    for line, usage in zip(log, usages, strict=True):
        cached = usage.prompt_tokens_details.cached_tokens
        counts = rf"prompt={usage.prompt_tokens} cached={cached}\(\d+%\) generated={usage.completion_tokens}"
        times = r"prefill=[\d.]+tok/s decode=[\d.]+tok/s queued=[\d.]+s time=[\d.]+s"
        assert re.fullmatch(rf"[\d: -]+ POST /v1/chat/completions 200 {counts} {times}", line)
    assert metrics["http_requests_total", "/v1/chat/completions", "POST", "200"] == 2
    assert metrics["prompt_tokens_total",] == sum(usage.prompt_tokens for usage in usages)
    assert metrics["generation_tokens_total",] == sum(usage.completion_tokens for usage in usages)
    assert metrics["prompt_tokens_cached_total",] == sum(each.prompt_tokens_details.cached_tokens for each in usages)
    assert 0 < metrics["time_to_first_token_seconds_sum",] < metrics["e2e_request_latency_seconds_sum",]


def test_no_text_or_key_reaches_the_log_even_through_an_error(model, engine, log):
    private = "".join(reversed("etavirp"))  # a traceback quotes source lines, so no line spells it
    headers = {"x-api-key": "the-key"}
    with running(model, "the-key") as client:

        def post(path="/v1/chat/completions", **fields):
            return client.raw.post(path, json={"messages": user(private)} | fields, headers=headers)

        engine.script = model.encode(private)
        post(f"/v1/messages?q={private}", max_tokens=9, stream=True)
        post(messages=[{"role": private, "content": private}])
        post("/the-key/v1")
        client.raw.get(f"/v1/models/{private}", headers={"x-api-key": private})
        engine.script = KeyError(private)
        assert private in post(stream=True).text
    text = "\n".join(log)
    assert re.findall(r"(?:GET|POST) \S+ (\d+)", text) == ["200", "400", "404", "401", "500"]
    assert "in generate" in text and "KeyError" in text
    assert private not in text and "the-key" not in text


def test_a_client_that_leaves_in_the_middle_of_its_body_shows_as_having_left(client, log):
    send(client.port, missing_bytes=1, prompt="a").close()
    wait_for(lambda: log)
    assert " 499 client_left " in log[0]


def test_an_ignored_field_is_shown_once_and_cannot_forge_a_line(model, engine, log):
    engine.script = [5]
    with running(model) as client:
        for _ in range(2):
            client.raw.post("/v1/completions", json={"prompt": "a", "odd_hint\n\x1b[2J": 1}).raise_for_status()
    assert sum("odd_hint" in line for line in log) == 1
    assert all(line.isprintable() for line in log)


@given(st.text(max_size=300), st.text(max_size=300))
def test_any_path_and_origin_stay_within_one_short_line(path, origin):
    lines = []
    with logging_to(lines.append):
        log_request(RequestRecord("GET", f"/{path}", f"x{origin}", sent_status=403), None)
        logging.getLogger("ling_edge.server.protocols").info("%s", path)
    assert re.fullmatch(r"\S+ \S+ GET /[!-~]{0,79} 403 origin=[!-~]{1,80} time=0\.00s", lines[0])
    assert lines[1].isprintable()


def test_polls_are_counted_but_not_logged_and_clients_choose_no_label(log):
    with loading() as client:
        for number in range(3):
            client.raw.get("/health")
            client.raw.get(f"/v1/models/{number}")
            client.raw.request(f"ODD{number}", f"/{number}")
        metrics = scrape(client)
    assert {key[1:]: value for key, value in metrics.items() if key[0] == "http_requests_total"} == {
        ("/health", "GET", "503"): 3,
        ("/v1/models/{name}", "GET", "503"): 3,
        ("none", "other", "404"): 3,
    }
    assert metrics["model_ready",] == 0
    assert len(log) == 6


def test_the_queue_and_clients_that_leave_are_seen(model, engine, log):
    engine.scheduler.parallel = 1
    endless = {"prompt": "a", "max_tokens": -1, "logit_bias": {5: 100}}
    with running(model) as client:

        def gauges():
            metrics = scrape(client)
            return [metrics[name,] for name in ("model_ready", "num_requests_running", "num_requests_waiting")]

        with send(client.port, **endless), send(client.port, **endless, stream=True):
            wait_for(lambda: gauges() == [1, 1, 1])
        wait_for(lambda: len(log) == 2 and gauges() == [1, 0, 0])
    assert all(" 499 client_left " in line for line in log)


def test_a_stderr_that_nobody_reads_loses_lines_and_holds_nothing_up():
    entered = threading.Event()
    released = threading.Event()

    class Stuck(io.StringIO):
        def write(self, text):
            entered.set()
            assert released.wait(PATIENCE)
            return super().write(text)

    target = Stuck()
    writer = BackgroundWriter(target, backlog=2)
    writer.write("first\n")
    assert entered.wait(PATIENCE)
    for number in range(100):
        writer.write(f"{number}\n")
    released.set()
    writer.finish()
    *kept, gap = target.getvalue().splitlines()
    assert kept == ["first", "0", "1"]
    assert "missing" in gap
