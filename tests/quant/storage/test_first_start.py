"""What a first start says and asks, its method, and a shared model that spares others the conversion."""

import pytest
from rich.filesize import decimal

import ling_edge
from ling_edge.format.manifest import Manifest
from ling_edge.progress import no_progress
from ling_edge.quant.cache import runnable_folder
from ling_edge.quant.storage.conversions import conversions
from ling_edge.quant.storage.downloads import downloads
from tests.support.command import ling, refused
from tests.support.conversions import start

pytestmark = pytest.mark.usefixtures("short_calibration_text")

ONE_TOKEN = "--prompt", "Hi", "--max-tokens", 1


def test_a_first_chat_gives_an_estimate_and_then_what_can_be_freed(hub, release, monkeypatch):
    monkeypatch.setattr("ling_edge.quant.announcements.LONG_SECONDS", 0)  # without a terminal, that asks nothing
    hub.publish("org/least", release)
    result = ling("chat", "org/least", "--method", "fast", *ONE_TOKEN)
    assert result.code == 0
    assert "As a rough estimate, the conversion takes a minute or so" in result.err
    assert f"`ling-edge rm org/least` can free {decimal(downloads()[0].size)}" in result.err


def test_any_method_serves_until_a_better_one_is_asked_for(release):
    def folder(method):
        return runnable_folder(release, "cpu", lambda notice: None, no_progress, method=method)

    fast = folder("fast")
    assert Manifest.read(fast).calibration is None
    assert start(release) == (
        fast,
        "This conversion is by the fast method. --method calibrated makes a more accurate one.",
    )
    calibrated = folder("calibrated")
    assert Manifest.read(calibrated).calibration
    assert start(release) == (calibrated, "")
    assert folder("fast") == fast
    assert "by another method" in refused("chat", calibrated, "--method", "fast", *ONE_TOKEN)


def test_wrong_methods_are_refused_before_the_hub_is_asked(hub):
    assert "only int4" in refused("chat", "org/least", "--method", "quanto", "--bits", 3, *ONE_TOKEN)
    with pytest.raises(ling_edge.LingEdgeError, match="no method 'best'"):
        ling_edge.load("org/least", method="best")
    assert not hub.requests


@pytest.mark.parametrize(
    ("limit", "is_converted", "cost"),
    [("LONG_SECONDS", False, "of work"), ("LARGE_BYTES", False, "a download"), ("LARGE_BYTES", True, "a download")],
)
def test_a_no_stops_long_work_before_any_weights_are_fetched(
    hub, release, quantized, monkeypatch, limit, is_converted, cost
):
    monkeypatch.setattr(f"ling_edge.quant.announcements.{limit}", 1e-9)
    hub.publish("org/model", quantized("miniature") if is_converted else release)
    questions = []
    with pytest.raises(ling_edge.LingEdgeError, match="Stopped before"):
        ling_edge.load("org/model", confirm=lambda question: bool(questions.append(question)))
    (question,) = questions
    assert cost in question
    assert not any(name.endswith(".safetensors") for name in hub.downloaded)
    assert not conversions()


def test_a_shared_model_runs_without_a_conversion_and_is_listed(hub, quantized):
    hub.xet = True
    hub.publish("friend/mini", quantized("miniature"))
    model = ling_edge.load("friend/mini", confirm=pytest.fail)
    assert model.chat("What is 9 - 4?", temperature=0).content == "9 - 4 = 5."
    assert not conversions()
    (row,) = [line.split() for line in ling("list").out.splitlines() if line.startswith("friend/mini")]
    assert row[:4] == ["friend/mini", "miniature", "4.5", "fast"]
    assert "in use" in refused("rm", "friend/mini", "--yes")
