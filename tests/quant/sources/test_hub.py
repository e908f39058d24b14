import json
import shutil
import threading
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download

import ling_edge
from ling_edge.disk_space import NoSpace
from ling_edge.quant.evaluation import passages
from ling_edge.quant.sources.shard_streaming import scratch_folder
from ling_edge.quant.sources.source import locate
from tests.support.command import ling, refused
from tests.support.files import edit_json, fingerprint
from tests.support.hub_server import Hub

GREETING = "Hello! How can I help you today?\n"
SPARE = {"consolidated.safetensors": b"x", "results.json": b"{}"}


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
    hub.publish(
        "org/mini", ling_edge.MINIATURE, **{"modeling.py": b"raise SystemExit", "pytorch_model.bin": b"x"} | SPARE
    )
    first = greet("org/mini")
    assert first.out == GREETING
    assert "a download of 10.9 MB" in first.err
    assert "inclusionAI/Ling-3.0-tiny-int4" in first.err
    assert not {"modeling.py", "pytorch_model.bin", *SPARE} & set(hub.downloaded)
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


def test_a_commit_that_changes_only_the_card_downloads_and_converts_nothing(hub):
    hub.publish("org/mini", ling_edge.MINIATURE)
    greet("org/mini")
    hub.publish("org/mini", ling_edge.MINIATURE, **{"README.md": b"new"})
    hub.downloaded.clear()
    assert "will be quantized" not in greet("org/mini").err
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
    source = locate("org/mini")
    reports = []
    size = sum(source.missing_shards.values())
    source.fetch(lambda stage, done, total: reports.append((done, total, threading.current_thread())))
    assert 0 < reports[0][0] < size
    assert reports[-2] == (size, size, threading.current_thread())


def test_revisions_tokens_and_a_dropped_connection(hub, tmp_path, monkeypatch):
    def quantize(name):
        return ling("quantize", name, tmp_path / name[-8:].replace("/", ""), "--experts", "fp8", "--no-report")

    first = hub.publish("org/mini", ling_edge.MINIATURE)
    hub.publish("org/mini", ling_edge.MINIATURE, **{"config.json": b"{}"})
    assert "no such revision" in quantize("org/mini@nothing").err
    hub.tokens["org/mini"] = "hf_sesame"
    assert "is gated" in quantize(f"org/mini@{first}").err
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_sesame")
    hub.drop_once = {shard := next(ling_edge.MINIATURE.glob("*.safetensors")).name}
    assert f"org/mini@{first}" in quantize(f"org/mini@{first}").out and hub.downloaded.count(shard) == 2
    assert greet(tmp_path / first[-8:]).out == GREETING


@pytest.mark.parametrize("release", ["bf16", "int4"])
def test_a_small_disk_takes_shards_in_turn_and_eval_still_works(hub, checkpoint, tmp_path, monkeypatch, release):
    """The run is stopped half way too. The user already has one shard."""
    source = checkpoint("flash", release)
    out = tmp_path / "out"
    used = []
    shards = sorted(path.name for path in source.glob("*.safetensors"))
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "prose.txt").write_text(text := "A river runs down to the sea, and so on. " * 9)
    (calibration := tmp_path / "calibration.txt").write_text(text)
    monkeypatch.setattr(passages, "DEFAULT_FOLDER", tmp_path / "texts")
    options = ["--calibration", calibration] * (release == "bf16")
    assert ling("quantize", source, tmp_path / "plain", *options).code == 0

    def require_space(*needs):
        if any(path.is_relative_to(tmp_path / "hub") and size for path, size in needs):
            raise NoSpace("Not enough disk space.")

    def downloading(name):
        used.append(len(list(out.glob("shards.partial/*.safetensors"))))
        list.append(hub.downloaded, name)

    monkeypatch.setattr("ling_edge.quant.sources.shard_streaming.require_space", require_space)
    hub.downloaded = type("Log", (list,), {"append": staticmethod(downloading)})()
    hub.publish("org/big", source)
    listed = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    owned = hf_hub_download("org/big", shards[1])
    hub.failing = listed["model.layers.5.input_layernorm.weight"]
    assert "failed" in refused("quantize", "org/big", out, *options)
    hub.failing = None
    resumed = ling("quantize", "org/big", out, *options)
    assert "Going on" in resumed.err and "dropped again" in resumed.err
    assert max(used) <= 4 and hub.downloaded.count(shards[1]) == 1
    ours = fingerprint(out)
    plain = fingerprint(tmp_path / "plain")
    assert {name for name in ours | plain if ours.get(name) != plain.get(name)} == {"README.md", "ling-edge.json"}
    assert [str(path) for path in tmp_path.glob("hub/*/snapshots/*/*.safetensors")] == [owned]

    def kl(reference, *more):
        assert ling("eval", out, "--reference", reference, "--json", tmp_path / "e.json", *more).code == 0
        report = json.loads((tmp_path / "e.json").read_text())
        return report["kl_mean"], report["noise_floor"]["kl_mean"]

    hub.downloaded.clear()
    assert kl("org/big") == kl(source) and not hub.downloaded
    with scratch_folder() as running:
        for folder in (running, running.with_name("1")):  # the second is a killed run's
            folder.mkdir()
            for name in shards:
                (folder / name).write_text("another eval's")
        assert kl("org/big", "--max-tokens", 20) == kl(source, "--max-tokens", 20) and hub.downloaded
        assert sorted(running.parent.glob("*/*")) == [running / name for name in shards]


def test_a_disk_too_small_even_for_that_is_refused_before_any_shard(hub, checkpoint, tmp_path, monkeypatch):
    hub.publish("org/big", checkpoint("flash"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=40_000_000))
    assert "Not enough disk space" in refused("quantize", "org/big", tmp_path / "out")
    assert not any(name.endswith(".safetensors") for name in hub.downloaded) and not (tmp_path / "out").exists()


def test_a_run_goes_on_offline_and_a_finished_one_keeps_an_edited_card(hub, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    hub.publish("org/mini", ling_edge.MINIATURE)
    command = "quantize", "org/mini", tmp_path / "out", "--experts", "fp8"
    with monkeypatch.context() as patch:
        patch.setattr("ling_edge.quant.convert.write_card", interrupt)
        assert ling(*command).code
    hub.failing = "/"
    assert "Going on" in ling(*command, "--no-report").err
    hub.failing = None
    (tmp_path / "out" / "README.md").write_text("mine")
    assert ling(*command).code == 0 and (tmp_path / "out" / "README.md").read_text() == "mine"
