import shutil
import threading

import pytest
from huggingface_hub import constants

import ling_edge
from ling_edge.quant.source import locate
from tests.command import ling, refused
from tests.files import edit_json
from tests.hub_server import Hub

GREETING = "Hello! How can I help you today?\n"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


def greet(name):
    return ling("chat", name, "--prompt", "Hi", "--temperature", 0)


def test_a_hub_id_is_announced_fetched_and_converted_once_for_each_revision(hub, monkeypatch):
    hub.publish("org/mini", ling_edge.MINIATURE, **{"modeling.py": b"raise SystemExit", "pytorch_model.bin": b"x"})
    first = greet("org/mini")
    assert first.out == GREETING
    assert "a download of 10.9 MB" in first.err
    assert "inclusionAI/Ling-3.0-tiny-int4" in first.err
    assert not {"modeling.py", "pytorch_model.bin"} & set(hub.downloaded)
    assert "will be quantized" not in greet("org/mini").err
    hub.publish("org/mini", ling_edge.MINIATURE, **{"generation_config.json": b"{}"})
    assert "will be quantized" in greet("org/mini").err
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert greet("org/mini").out == GREETING


def test_a_converted_repository_loads_as_it_is(hub, quantized, tmp_path, monkeypatch):
    hub.publish("org/converted", quantized("miniature"))
    assert greet("org/converted").out == GREETING
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert greet("org/converted").out == GREETING
    assert not (tmp_path / "cache").exists()


def test_quantize_and_eval_take_hub_ids(hub, tmp_path):
    hub.publish("org/mini", ling_edge.MINIATURE)
    assert ling("quantize", "org/mini", tmp_path / "out").code == 0
    assert "org/mini@" in ling("eval", tmp_path / "out", "--reference", "org/mini", "--max-tokens", 20).out


def test_the_wrong_repository_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    other = shutil.copytree(ling_edge.MINIATURE, tmp_path / "other")
    edit_json(other / "config.json", architectures=["BailingMoeV2ForCausalLM"])
    hub.publish("org/old", other)
    (other / "config.json").unlink()
    hub.publish("org/gguf", other)
    assert "Ling 2.x" in refused("chat", "org/old", "--prompt", "Hi")
    assert "has no config.json" in refused("chat", "org/gguf", "--prompt", "Hi")
    assert "neither a folder nor a hub repository" in refused("chat", "org/typo", "--prompt", "Hi")
    assert hub.downloaded == ["config.json"]


def test_a_commit_that_changes_only_the_card_downloads_nothing(hub):
    hub.publish("org/mini", ling_edge.MINIATURE)
    greet("org/mini")
    hub.publish("org/mini", ling_edge.MINIATURE, **{"README.md": b"new"})
    hub.downloaded.clear()
    assert "no download" in greet("org/mini").err
    assert hub.downloaded == []


def test_a_failed_update_or_a_deleted_download_leaves_the_model_usable_offline(hub, tmp_path):
    hub.publish("org/mini", ling_edge.MINIATURE)
    greet("org/mini")
    hub.publish("org/mini", ling_edge.MINIATURE, **{"generation_config.json": b"{}"})
    hub.failing = "generation_config"
    assert "Fetching org/mini from the hub failed" in refused("chat", "org/mini", "--prompt", "Hi")
    hub.failing = "/"
    assert greet("org/mini").out == GREETING
    shutil.rmtree(tmp_path / "hub")
    assert greet("org/mini").out == GREETING
    assert "failed" in refused("chat", "org/mini@other", "--prompt", "Hi")


def test_a_download_reports_its_bytes_on_the_thread_that_ctrl_c_reaches(hub):
    hub.publish("org/mini", ling_edge.MINIATURE)
    source, reports = locate("org/mini"), []
    size = source.download[1]
    source.fetch(lambda stage, done, total: reports.append((done, total, threading.current_thread())))
    assert 0 < reports[0][0] < size
    assert reports[-2] == (size, size, threading.current_thread())
