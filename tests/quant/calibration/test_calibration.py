"""`quantize` with its methods and texts, on the trained miniature."""

import gzip
import json
import shutil

import pytest
import torch

import ling_edge
from ling_edge.chat.files import ChatFiles
from ling_edge.engine.engine import Engine
from ling_edge.format.folder import ModelFolder
from ling_edge.format.json_file import read_json
from ling_edge.format.schemes import ROTATED
from ling_edge.kernels.reference import rms_norm
from ling_edge.model.ling import Ling
from ling_edge.model.state import State
from ling_edge.progress import no_progress
from ling_edge.quant.calibration.hessians import CalibrationInputs
from ling_edge.quant.calibration.layerwise import HiddenStates, Layer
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


@pytest.mark.parametrize("max_tokens", [4000, pytest.param(None, marks=pytest.mark.slow)])
def test_the_methods_rank_as_they_do_on_real_experts(quantized, max_tokens):
    ranked = [("fp8", "fast"), ("int4", "calibrated"), ("int4", "fast"), ("int4", "quanto")]
    folders = [quantized("miniature", "bf16", experts, "int8", method) for experts, method in ranked]
    report = evaluate(folders, locate(MINIATURE), max_tokens=max_tokens, noise_floor=False)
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
    assert float(mean_kl) > 0
    assert mean_kl in card
    assert str(tmp_path) not in card
    assert "Alice" in ling_edge.load(tmp_path / "out").chat("My name is Alice.", temperature=0).content


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.slow)])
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
        if layer.experts:
            counts.append(layer.calibration_inputs(hidden_states).counts)
        layer.round_experts()
        layer.feed_forward(hidden_states)
    model = Ling(ModelFolder(quantized("miniature")), backend)
    trace = trace_model(Engine(model), sequences, "", no_progress)
    whole = [
        model.forward(model.embed(s).to(backend.device), State.alone(model.architecture, backend, len(s)))
        for s in sequences
    ]
    assert relative_error(hidden_states.x, torch.cat(whole)) < 1e-3
    assert counts == [routes.flatten().bincount(minlength=16).tolist() for routes in trace.routes[1:]]


def test_the_experts_hessians_are_those_of_their_normalized_inputs(quantized):
    checkpoint = Checkpoint(MINIATURE)
    backend = make_backend("reference")
    hidden_states = HiddenStates.embed(checkpoint, [list(range(300))])
    x = hidden_states.x.clone()
    found = Layer(Packer(checkpoint, Recipe(), backend.device), backend, 1).calibration_inputs(hidden_states)
    _, block = Ling(ModelFolder(quantized("miniature")), backend).layers[1]
    bank, experts, weights, _ = backend.route(x, block.norm, *block.routing)
    expected = CalibrationInputs(rms_norm(x, block.norm), experts, weights, 16, bank.limit)
    busiest = int(experts.flatten().mode().values)
    gate_up = torch.randn(256, x.shape[1])
    for ours, theirs in zip(found.hessians(busiest, gate_up), expected.hessians(busiest, gate_up), strict=True):
        assert relative_error(ours, theirs) < 1e-2
    assert torch.equal(hidden_states.x, x)


@pytest.mark.slow
def test_a_text_of_one_token_leaves_no_expert_out(quantized, tmp_path):
    (tmp_path / "a.txt").write_text("a")
    options = "--no-report", "--dense", "int8", "--calibration", tmp_path / "a.txt"  # int8, as the baseline has
    result = ling("quantize", MINIATURE, tmp_path / "out", *options)
    assert "only 1 of the 32,768" in result.err
    folder = ModelFolder(tmp_path / "out")
    assert [counts.count(0) for counts in folder.manifest.calibration.routed.values()] == [12, 12, 12]
    models = [tmp_path / "out", quantized("miniature", method="quanto")]
    ours, baseline = evaluate(models, locate(MINIATURE), max_tokens=2000, noise_floor=False).models
    assert ours.measurement.overall.kl_mean.value < baseline.measurement.overall.kl_mean.value


def test_conversations_calibrate_the_same_however_they_were_saved(tmp_path):
    (tmp_path / "chat.jsonl").write_text(2 * (json.dumps(CHAT) + "\n"))
    pair = {"instruction": "Who are you?", "input": "", "output": "A miniature."}
    array = json.dumps([pair, {"text": ""}, pair], indent=2).replace("\n", "\r\n")
    (tmp_path / "chat.json.gz").write_bytes(gzip.compress(array.encode("utf-8-sig")))
    clean = quantize(tmp_path / "clean", "--calibration", tmp_path / "chat.jsonl")
    result = ling("quantize", MINIATURE, tmp_path / "saved", "--no-report", "--calibration", tmp_path / "chat.json.gz")
    saved = ModelFolder(tmp_path / "saved")
    assert result.err.count("Skipped 1 unusable row") == 1
    assert "of the 32,768 tokens that could be used" in result.err
    assert clean.manifest.calibration.tokens == 2 * len(FILES.encode_conversation(CHAT["messages"], [], False, False))
    assert clean.manifest.checksums == saved.manifest.checksums


def test_calibration_leaves_the_callers_precision_as_it_was(tmp_path):
    gpu, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = (gpu.fp32_precision, cpu.fp32_precision)
    gpu.fp32_precision = "tf32"
    try:
        quantize(tmp_path / "out", "--calibration", HELD_OUT)
        assert (gpu.fp32_precision, cpu.fp32_precision) == ("tf32", before[1])
    finally:
        gpu.fp32_precision = before[0]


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
        (["--calibration", MINIATURE / "config.json"], "no usable row"),
        (["--calibration", "absent.txt"], "absent.txt"),
        (["--calibration", MINIATURE / "model-00001-of-00003.safetensors"], "not UTF-8"),
    ],
)
def test_what_cannot_be_done_is_refused_before_anything_is_written(tmp_path, options, message):
    assert message in " ".join(refused("quantize", MINIATURE, tmp_path / "out", *options).split())
    assert not (tmp_path / "out").exists()


def test_an_int4_releases_experts_are_neither_calibrated_nor_upgraded(checkpoint, quantized, tmp_path):
    source = checkpoint("tiny", "int4")
    options = "--dense", "int8", "--calibration", HELD_OUT
    assert "keeps its own codes" in refused("quantize", source, tmp_path / "out", *options)
    folder = quantize(tmp_path / "out", "--max-size", "1TB", source=source)
    assert folder.manifest.checksums == ModelFolder(quantized("tiny", "int4")).manifest.checksums


def test_activations_that_overflow_are_refused(tmp_path):
    source = shutil.copytree(MINIATURE, tmp_path / "source")
    edit_tensor(source, "model.layers.0.mlp.down_proj.weight", lambda tensor: torch.full_like(tensor, 3e38))
    assert "overflow by layer 1" in refused("quantize", source, tmp_path / "out", "--calibration", HELD_OUT)
    assert not (tmp_path / "out").exists()
