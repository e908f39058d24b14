"""The server before its model has loaded."""

import json
import subprocess
import sys
import urllib.error
import urllib.request

import anthropic
import openai
import pytest

from tests.server.harness import answer, answering, loading, user
from tests.support.command import refused
from tests.support.waiting import PATIENCE


def test_it_answers_with_its_progress_until_it_is_ready(model):
    with loading() as client:
        client.service.report("Quantizing", 3, 12)
        health = client.raw.get("/health")
        assert (health.status_code, health.headers["retry-after"]) == (503, "5")
        assert health.json() == {"status": "loading", "stage": "Quantizing", "done": 3, "total": 12}
        with pytest.raises(openai.InternalServerError, match="Quantizing: 25%") as error:
            client.responses.create(model="any", input="Hi")
        assert error.value.response.headers["retry-after"] == "5"
        with pytest.raises(anthropic.APIStatusError, match="Quantizing: 25%"):
            client.anthropic.models.list()
        assert client.raw.get("/").status_code == 200
        with answering(client, model):
            assert client.raw.get("/health").json() == {"status": "ok"}
            assert answer(client, "What is 2 + 3?").content == "2 + 3 = 5."


def test_a_client_that_sends_a_long_body_and_then_reads_gets_the_refusal():
    body = json.dumps({"messages": user("a" * 20_000_000)}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # which asks for `Connection: close`
    with loading() as client, pytest.raises(urllib.error.HTTPError, match="503") as error:
        opener.open(f"http://127.0.0.1:{client.port}/v1/chat/completions", body, PATIENCE)
    error.value.close()


def test_listening_needs_no_torch():
    program = """
import sys
import ling_edge.cli.main, ling_edge.server.monitoring.log_format, ling_edge.server.monitoring.stderr
import ling_edge.server.running
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=PATIENCE).returncode == 0


def test_a_failed_load_ends_with_one_line(tmp_path):
    error = refused("serve", tmp_path / "missing", "--port", 0)
    assert error.startswith("Error: ") and error.count("\n") == 1


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("temperature", "nan"),
        ("top_p", 0),
        ("top_k", -2),
        ("min_p", 2),
        ("max_tokens", 0),
        ("presence_penalty", 3),
        ("frequency_penalty", -3),
        ("repetition_penalty", 0),
        ("seed", -1),
    ],
)
def test_a_wrong_default_is_refused_before_the_model_is_looked_for(option, value):
    flag = "--" + option.replace("_", "-")
    assert refused("serve", "no-such-model", "--port", 0, flag, value).startswith(f"Error: {option} is ")
