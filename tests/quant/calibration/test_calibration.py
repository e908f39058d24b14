"""`quantize` with its methods, texts and size limit, on the trained miniature."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch

import ling_edge
from ling_edge.chat.files import ChatFiles
from ling_edge.cli.options import parse_size
from ling_edge.format.folder import ModelFolder
from ling_edge.format.json_file import read_json
from ling_edge.format.schemes import FP8, ROTATED
from ling_edge.model.ling import Ling
from ling_edge.model.state import State
from ling_edge.progress import no_progress
from ling_edge.quant.allocation.budget import layer_harms
from ling_edge.quant.calibration.layerwise import HiddenStates, Layer
from ling_edge.quant.calibration.text import draw_sequences, read_calibration
from ling_edge.quant.evaluation.accuracy import evaluate
from ling_edge.quant.evaluation.trace import trace_model
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.rounding.packer import Packer
from ling_edge.quant.sources.checkpoint import Checkpoint
from ling_edge.quant.sources.source import locate
from tests.support.backends import make_backend, relative_error
from tests.support.command import ling, refused
from tests.support.files import edit_tensor

MINIATURE = ling_edge.MINIATURE
HELD_OUT = MINIATURE / "held_out.txt"
FILES = ChatFiles(MINIATURE, read_json(MINIATURE / "config.json"))
CHAT = {"messages": [{"role": "user", "content": "Who are you?"}, {"role": "assistant", "content": "A miniature."}]}


def quantize(out, *options, source=MINIATURE):
    result = ling("quantize", source, out, "--no-report", *options)
    assert result.code == 0, result.err
    return ModelFolder(out)


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def fp8_layers(folder):
    return [folder.stored[name].layer for name, scheme in folder.schemes.items() if scheme is FP8]


def test_the_methods_rank_as_they_do_on_real_experts(quantized):
    ranked = [("fp8", "fast"), ("int4", "calibrated"), ("int4", "fast"), ("int4", "quanto")]
    folders = [quantized("miniature", "bf16", experts, "int8", method) for experts, method in ranked]
    report = evaluate(folders, locate(MINIATURE), max_tokens=4000, noise_floor=False)
    losses = [model.measurement.overall.kl_mean.value for model in report.models]
    assert losses == sorted(losses)


def test_one_command_calibrates_reports_and_writes_the_card(tmp_path):
    result = ling("quantize", MINIATURE, tmp_path / "out")
    folder = ModelFolder(tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text()
    coverage = folder.manifest.calibration
    assert (result.code, folder.manifest.method, coverage.text, coverage.tokens) == (0, "calibrated", "default", 32768)
    assert {name: sum(counts) for name, counts in coverage.routed.items()} == {
        f"layers.{layer}.experts": 4 * 32768 for layer in (1, 2, 3)
    }
    assert {folder.schemes[f"layers.{layer}.experts"] for layer in (1, 2, 3, 4)} == {ROTATED}
    mean_kl = next(line for line in result.out.splitlines() if line.startswith("KL")).split()[2]
    assert float(mean_kl) > 0 and mean_kl in card and str(tmp_path) not in card
    assert "Alice" in ling_edge.load(tmp_path / "out").chat("My name is Alice.", temperature=0).content


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_calibration_sees_what_the_finished_model_computes(quantized, backend):
    backend = make_backend(backend, wide_blocks=True)
    checkpoint = Checkpoint(MINIATURE)
    sequences = [list(range(40, 60)), list(range(9))]
    packer = Packer(checkpoint, Recipe(), backend.device)
    hidden_states = HiddenStates.embed(checkpoint, sequences)
    counts = []
    for index in range(4):
        layer = Layer(packer, backend, index)
        layer.attend(hidden_states)
        counts += [layer.calibration_inputs(hidden_states).counts] if layer.experts else []
        layer.round_experts()
        layer.feed_forward(hidden_states)
    model = Ling(ModelFolder(quantized("miniature")), backend)
    trace = trace_model(model, sequences, "", no_progress)
    whole = [model.forward(model.embed(s).to(backend.device), State(model.architecture, backend)) for s in sequences]
    assert relative_error(hidden_states.x, torch.cat(whole)) < 1e-3
    assert counts == [routes.flatten().bincount(minlength=16).tolist() for routes in trace.routes[1:]]


def test_a_text_of_one_token_leaves_no_expert_out(quantized, tmp_path):
    (tmp_path / "a.txt").write_text("a")
    assert (
        "only 1 of the 32,768"
        in ling("quantize", MINIATURE, tmp_path / "out", "--no-report", "--calibration", tmp_path / "a.txt").err
    )
    folder = ModelFolder(tmp_path / "out")
    assert [counts.count(0) for counts in folder.manifest.calibration.routed.values()] == [12, 12, 12]
    models = [tmp_path / "out", quantized("miniature", method="quanto")]
    ours, baseline = evaluate(models, locate(MINIATURE), max_tokens=2000, noise_floor=False).models
    assert ours.measurement.overall.kl_mean.value < baseline.measurement.overall.kl_mean.value


def test_conversations_calibrate_the_same_however_they_were_saved(tmp_path):
    (tmp_path / "windows").mkdir()
    (tmp_path / "chat.jsonl").write_text(2 * (json.dumps(CHAT) + "\n"))
    (tmp_path / "windows" / "chat.jsonl").write_text(
        2 * (json.dumps(CHAT) + "\r\n\r\n"), encoding="utf-8-sig", newline=""
    )
    clean, saved = (quantize(f / "out", "--calibration", f / "chat.jsonl") for f in (tmp_path, tmp_path / "windows"))
    assert clean.manifest.calibration.tokens == 2 * len(FILES.encode_conversation(CHAT["messages"], [], False, False))
    assert clean.manifest.checksums == saved.manifest.checksums


def test_a_long_text_is_sampled_from_end_to_end_and_cut_without_loss(tmp_path):
    text = "a b c\n" * 50_000 + "中" * 5000 + "x y z\n" * 50_000
    (tmp_path / "long.txt").write_text(text, encoding="utf-8")
    pieces = read_calibration(tmp_path / "long.txt")
    assert sorted("".join(pieces)) == sorted(text)
    sequences = draw_sequences(pieces, FILES, 30_000, context=700)
    drawn = "".join(piece for sequence in sequences for piece in FILES.vocabulary.decode(sequence))
    assert (sum(map(len, sequences)), max(map(len, sequences))) == (30_000, 700)
    assert 0.2 < drawn.count("a") / (drawn.count("a") + drawn.count("x")) < 0.8


def test_long_conversations_each_give_a_part(tmp_path):
    chats = ({"messages": [{"role": "user", "content": f"{letter} " * 9000}]} for letter in "bcfjkqvz")
    (tmp_path / "long.ndjson").write_text("\n".join(map(json.dumps, chats)))
    sequences = draw_sequences(read_calibration(tmp_path / "long.ndjson"), FILES, 8 * 2048, context=8192)
    assert {Counter("".join(FILES.vocabulary.decode(s)).split()).most_common(1)[0][0] for s in sequences} == set(
        "bcfjkqvz"
    )


def test_a_size_with_room_for_every_layer_needs_no_calibration(tmp_path):
    manifest = quantize(tmp_path / "out", "--max-size", "1GB").manifest
    assert (manifest.method, manifest.calibration) == (None, None)


def test_calibration_leaves_the_callers_precision_as_it_was(tmp_path):
    gpu, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = (gpu.fp32_precision, cpu.fp32_precision)
    gpu.fp32_precision = "tf32"
    try:
        quantize(tmp_path / "out", "--calibration", HELD_OUT)
        assert (gpu.fp32_precision, cpu.fp32_precision) == ("tf32", before[1])
    finally:
        gpu.fp32_precision = before[0]


@pytest.fixture
def lopsided(tmp_path):
    """Layer 2's experts add little, and layer 3's next to nothing."""
    source = shutil.copytree(MINIATURE, tmp_path / "lopsided")
    for expert in range(16):
        for layer, factor in ((1, 0.2), (3, 0.02)):
            edit_tensor(
                source, f"model.layers.{layer}.mlp.experts.{expert}.down_proj.weight", lambda t, f=factor: t * f
            )
    return source


def test_spare_bytes_go_to_the_layer_that_gains_most(lopsided, tmp_path):
    architecture = Checkpoint(lopsided).architecture
    recipe = Recipe(method="fast")
    limit = replace(recipe, fp8_layers=frozenset({1})).weight_bytes(architecture) + 400_000
    folder = quantize(tmp_path / "out", "--max-size", f"{limit / 1000}kB", source=lopsided)
    assert fp8_layers(folder) == [2] and size(folder.path) <= limit
    assert list(folder.manifest.calibration.routed) == ["layers.1.experts", "layers.3.experts"]
    packer = Packer(Checkpoint(lopsided), recipe, torch.device("cpu"))
    text = FILES.vocabulary.encode(HELD_OUT.read_text())
    harms = layer_harms(packer, make_backend("cpu"), [text[:500]], no_progress)
    assert harms[2] > harms[1] > harms[3]


@pytest.mark.parametrize(("limit", "layers"), [("6.0MB", 0), ("6.8MB", 2), ("7.5 mb", 3), ("1TB", 4)])
def test_the_folder_never_passes_its_limit(tmp_path, limit, layers):
    folder = quantize(tmp_path / "out", "--max-size", limit, "--method", "fast")
    assert size(folder.path) <= parse_size("", limit)
    assert len(fp8_layers(folder)) == layers and (4 in fp8_layers(folder)) == (layers == 4)


@pytest.mark.parametrize(("text", "value"), [("80GB", 80e9), ("80g", 80e9), (" 1.5 GiB", 1.5 * 2**30), (".5T", 5e11)])
def test_sizes(text, value):
    assert parse_size("", text) == value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--max-size", "1MB"], "more than --max-size 1.000 MB"),
        (["--max-size", "80"], "a number and a unit"),
        (["--max-size", "7,5GB"], "a number and a unit"),
        (["--max-size", "9GB", "--experts", "fp8"], "Drop --experts fp8"),
        (["--portable", "--dense", "int8"], "Drop --dense"),
        (["--portable", "--method", "quanto"], "another --method"),
        (["--calibration", HELD_OUT, "--method", "fast"], "fast method reads no text"),
        (["--calibration", HELD_OUT, "--experts", "fp8"], "fp8 experts need no text"),
        (["--calibration", MINIATURE / "config.json"], "ends in .jsonl"),
        (["--calibration", "absent.txt"], "absent.txt"),
        (["--calibration", MINIATURE / "model-00001-of-00003.safetensors"], "not UTF-8"),
    ],
)
def test_what_cannot_be_done_is_refused_before_anything_is_written(tmp_path, options, message):
    assert message in " ".join(refused("quantize", MINIATURE, tmp_path / "out", *options).split())
    assert not (tmp_path / "out").exists()


def test_an_int4_release_is_neither_calibrated_nor_upgraded(checkpoint, quantized, tmp_path):
    source = checkpoint("tiny", "int4")
    assert "keeps its own codes" in refused("quantize", source, tmp_path / "out", "--calibration", HELD_OUT)
    folder = quantize(tmp_path / "out", "--max-size", "1TB", source=source)
    assert folder.manifest.checksums == ModelFolder(quantized("tiny", "int4")).manifest.checksums


def test_activations_that_overflow_are_refused(tmp_path):
    source = shutil.copytree(MINIATURE, tmp_path / "source")
    edit_tensor(source, "model.layers.0.mlp.down_proj.weight", lambda tensor: torch.full_like(tensor, 3e38))
    assert "overflow by layer 1" in refused("quantize", source, tmp_path / "out", "--calibration", HELD_OUT)
    assert not (tmp_path / "out").exists()
