"""The reference and the figures of `eval`, against transformers' whole model."""

import gc
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from transformers import BailingHybridForCausalLM

import ling_edge
from ling_edge.chat.files import ChatFiles
from ling_edge.format.json_file import read_json
from ling_edge.model.ling import Ling
from ling_edge.progress import no_progress
from ling_edge.quant.evaluation import accuracy, reference
from ling_edge.quant.evaluation.passages import Text
from ling_edge.quant.evaluation.reference import Reference, Tracing
from ling_edge.quant.evaluation.trace import compare_logits
from ling_edge.quant.sources.checkpoint import Checkpoint
from ling_edge.quant.sources.source import locate
from tests.support.backends import mean_kl, relative_error
from tests.support.damage import flip_byte
from tests.support.files import edit_json, edit_tensor
from tests.support.oracle import transformers_model

CPU = torch.device("cpu")
DEFAULT = Text.read()
HELD_OUT = Text.read(ling_edge.MINIATURE / "held_out.txt")
FILES = ChatFiles(ling_edge.MINIATURE, read_json(ling_edge.MINIATURE / "config.json"))


def observed(model, tokens):
    """Returns logits [T, V], each layer's output [L, T, D], and the routes [T, R] of each layer with experts."""
    layer_outputs = []
    routes = []
    hooks = []
    for layer in model.model.layers:
        hooks.append(layer.register_forward_hook(lambda _, __, out: layer_outputs.append(out[0])))
        if hasattr(layer.mlp, "gate"):
            hooks.append(layer.mlp.gate.register_forward_hook(lambda _, __, out: routes.append(out[2])))
    logits = model(torch.tensor([tokens])).logits[0]
    for hook in hooks:
        hook.remove()
    return logits, torch.stack(layer_outputs), torch.stack(routes)


def overlap(ours, theirs):
    rows = list(zip(ours.tolist(), theirs.tolist(), strict=True))
    return sum(len(set(a) & set(b)) / len(b) for a, b in rows) / len(rows)


@pytest.mark.parametrize("model", ["tiny", pytest.param("flash", marks=pytest.mark.slow)])
def test_the_layer_by_layer_reference_equals_the_whole_model(checkpoint, model):
    sequences = [torch.randint(2000, (length,)).tolist() for length in (70, 1, 17)]
    source = Checkpoint(checkpoint(model))
    layerwise = Reference(source, CPU)
    states = Tracing(layerwise, sequences).finish(no_progress).states
    logits = layerwise.head(source.weights("lm_head.weight"))(states).split([70, 1, 17])
    for sequence, found in zip(sequences, logits, strict=True):
        assert relative_error(found, transformers_model(checkpoint(model))(torch.tensor([sequence])).logits[0]) < 1e-4


def test_the_noise_floor_is_that_of_transformers_in_bf16():
    source = Checkpoint(ling_edge.MINIATURE)
    tokens = FILES.vocabulary.encode(DEFAULT.domains["prose"][0])[:200]
    config = reference.transformers_config(source)
    whole = BailingHybridForCausalLM.from_pretrained(source.folder, config=config, dtype=torch.bfloat16)

    def trace(dtype):
        """Returns the first layer's output at the last token, and the logits."""
        layerwise = Reference(source, CPU, dtype)
        found = Tracing(layerwise, [tokens]).finish(no_progress)
        return found.layer_outputs[0, :1], layerwise.head(source.weights("lm_head.weight"))(found.states)

    with torch.no_grad():
        their_logits, their_outputs, _ = observed(whole, tokens)
        exact_output, exact_logits = trace(torch.float32)
        output, logits = trace(torch.bfloat16)
    expected = their_outputs[0, -1:].float()
    assert relative_error(output, expected) < relative_error(exact_output, expected)
    assert torch.equal(logits, logits.bfloat16().float())
    our_error = (logits - exact_logits).norm(dim=1).median().item()
    their_error = (their_logits.float() - exact_logits).norm(dim=1).median().item()
    assert our_error == pytest.approx(their_error, rel=0.15)


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the test above already runs so")
def test_the_noise_floor_on_a_processor_without_bf16_instructions():
    code = f"from {__name__} import test_the_noise_floor_is_that_of_transformers_in_bf16 as test; test()"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    assert subprocess.run([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[3]).returncode == 0


def test_scores_of_a_known_pair():
    ours, theirs = [0.1, 0.4, 0.2, 0.15, 0.05, 0.07, 0.03], [0.5, 0.1, 0.01, 0.02, 0.2, 0.09, 0.08]
    divergence = sum(p * math.log(p / q) for p, q in zip(theirs, ours, strict=True))
    found = compare_logits(torch.tensor([ours]).log() + 3, torch.tensor([theirs]).log(), torch.tensor([1]))
    assert found[:, 0].tolist() == pytest.approx([divergence, 0, 3 / 5, -math.log(0.4), -math.log(0.1)], rel=1e-5)


def test_the_report_matches_a_direct_computation(checkpoint, quantized, tmp_path):
    source = shutil.copytree(checkpoint(), tmp_path / "source")
    edit_json(source / "config.json", max_position_embeddings=100)  # which limits the sequences
    folder = shutil.copytree(quantized(), tmp_path / "model")
    architecture = locate(checkpoint()).architecture
    counts = [0, 0, *[5] * (architecture.experts - 2)]
    edit_json(folder / "ling-edge.json", calibration=dict(text="t", tokens=9, routed={"layers.2.experts": counts}))
    text = Text("two", {name: DEFAULT.domains[name] for name in ("prose", "code")})
    options = dict(max_tokens=242, batch_tokens=150, noise_floor=False, device="reference")
    [report] = accuracy.evaluate([folder], locate(source), text, **options).models

    encode = ling_edge.load(folder).encode
    prose, code = (encode(documents[0])[:121] for documents in text.domains.values())
    windows = [prose[:100], prose[100:120], code[:100], code[100:120]]
    targets = torch.tensor(prose[1:] + code[1:])

    def observed_over_windows(model):
        logits, outputs, routes = zip(*(observed(model, window) for window in windows), strict=True)
        return torch.cat(logits), torch.cat(outputs, dim=1), torch.cat(routes, dim=1)

    ours, our_states, our_routes = observed_over_windows(transformers_model(checkpoint(), quantized()))
    theirs, their_states, their_routes = observed_over_windows(transformers_model(checkpoint()))
    kl = (theirs.softmax(1) * (theirs.log_softmax(1) - ours.log_softmax(1))).sum(1)
    losses = [torch.nn.functional.cross_entropy(logits, targets).exp().item() for logits in (ours, theirs)]
    found = report.measurement
    overall = report.measurement.overall
    assert (overall.tokens, overall.sequences) == (240, 4)
    assert [overall.kl_mean.value, overall.kl_median.value, overall.kl_p99.value, overall.kl_max] == pytest.approx(
        [kl.mean().item(), *kl.quantile(torch.tensor([0.5, 0.99, 1])).tolist()], rel=1e-2
    )
    assert found.domains["code"].kl_mean.value == pytest.approx(mean_kl(ours[120:], theirs[120:]), rel=1e-2)
    for estimate, top in ((overall.top1_agreement, 1), (overall.top5_agreement, 5)):
        assert estimate.value == pytest.approx(overlap(ours.topk(top).indices, theirs.topk(top).indices), abs=0.005)
    assert [overall.perplexity, overall.reference_perplexity] == pytest.approx(losses, rel=1e-3)
    assert overall.perplexity_change.value == pytest.approx(losses[0] / losses[1] - 1, abs=1e-4)

    assert [(span.first, span.last) for span in found.positions] == [(0, 7), (8, 15), (16, 31), (32, 63), (64, 99)]
    later = [*range(16, 32), *range(116, 120), *range(136, 152), *range(236, 240)]
    assert found.positions[2].kl_mean.value == pytest.approx(kl[later].mean().item(), rel=1e-2)
    sampled = [3, 35, 67, 99, 119, 123, 155, 187, 219, 239]
    errors = ((our_states - their_states).norm(dim=2) / their_states.norm(dim=2))[:, sampled].mean(1)
    assert [layer.hidden_state_error for layer in found.layers] == pytest.approx(errors.tolist(), rel=1e-2)
    agreements = list(map(overlap, our_routes, their_routes))
    assert [layer.route_agreement for layer in found.layers] == pytest.approx([None, *agreements], abs=2e-3)
    assert overall.route_agreement.value == pytest.approx(sum(agreements) / len(agreements), abs=2e-3)
    assert report.calibration.unreached == {"layers.2.experts": [0, 1]}
    assert report.calibration.unreached_route_share == pytest.approx(
        (their_routes[1] < 2).sum().item() / their_routes.numel()
    )


def models_in_memory():
    return sum(type(thing) is Ling for thing in gc.get_objects())


@pytest.mark.slow
def test_more_bits_lose_less_and_one_model_is_in_memory_at_a_time(quantized):
    counts = []

    def count_models(stage, done, total):
        if stage == "Running the quantized model" and done == 0:
            counts.append(models_in_memory())

    folders = [quantized("miniature", "bf16", *r) for r in [("fp8", "bf16"), ("int4", "int8"), ("int4", "int4")]]
    gc.collect()
    before = models_in_memory()
    report = accuracy.evaluate(folders, locate(ling_edge.MINIATURE), HELD_OUT, max_tokens=600, progress=count_models)
    assert counts == [before + 1] * 3
    losses = [model.measurement.overall.kl_mean.value for model in report.models]
    assert 0 < losses[0] < losses[1] < losses[2] < 0.05
    assert 0 < report.noise_floor.overall.kl_mean.value < losses[2]
    assert report.models[0].kl_over_first is None
    assert report.models[2].kl_over_first.value == pytest.approx(losses[2] / losses[0])


def test_the_reference_runs_again_only_for_another_source_or_text(quantized, tmp_path):
    source = shutil.copytree(ling_edge.MINIATURE, tmp_path / "source")

    def passes(max_tokens=40):
        stages = set()
        options = dict(max_tokens=max_tokens, progress=lambda stage, *_: stages.add(stage))
        report = accuracy.evaluate([quantized("miniature")], locate(source), HELD_OUT, **options)
        return sum(stage.startswith("Running the reference") for stage in stages), report

    count, first = passes()
    assert count == 2
    assert passes() == (0, first)
    assert passes(41)[0] == 2
    edit_tensor(source, "model.norm.weight", lambda weights: 2 * weights)
    count, changed = passes()
    assert count == 2
    assert changed != first


def test_one_pass_over_the_logits_scores_all_models_as_each_would_be_alone(quantized, monkeypatch):
    whole_head = reference._HEAD_BLOCK
    monkeypatch.setattr(reference, "_HEAD_BLOCK", 100)  # several blocks, of which the last is short
    folders = [quantized("miniature"), quantized("miniature", "bf16", "int4", "int4")]
    passes = []

    def count(stage, done, total):
        if stage == "Comparing the predictions" and done == 0:
            passes.append(total)

    def measure(models, **options):
        return accuracy.evaluate(models, locate(ling_edge.MINIATURE), HELD_OUT, max_tokens=139, **options)

    together = measure(folders, progress=count)
    assert len(passes) == 1
    monkeypatch.setattr(reference, "_HEAD_BLOCK", whole_head)
    for folder, found in zip(folders, together.models, strict=True):
        [alone] = measure([folder], noise_floor=False).models
        expected = alone.measurement.overall
        assert found.measurement.overall.kl_mean.value == pytest.approx(expected.kl_mean.value, rel=1e-3)
        assert found.measurement.overall.perplexity == pytest.approx(expected.perplexity, rel=1e-5)


def test_a_model_that_is_overwritten_while_it_is_measured_gets_no_figures(quantized, tmp_path):
    folder = shutil.copytree(quantized("miniature"), tmp_path / "model")

    def overwrite(stage, done, total):
        if stage == "Running the quantized model" and done == 2:
            flip_byte(folder / "layer-03.safetensors")

    source = locate(ling_edge.MINIATURE)
    with pytest.raises(ling_edge.DamagedModel, match="overwritten"):
        accuracy.evaluate(
            [folder], source, HELD_OUT, max_tokens=50, noise_floor=False, device="cpu", progress=overwrite
        )


@pytest.mark.skipif(sys.platform != "linux", reason="lists the process's mapped files")
def test_the_layers_are_unmapped_before_the_heads_are_compared(quantized, tmp_path):
    folder = shutil.copytree(quantized("miniature"), tmp_path / "model")
    mapped = set()

    def look(stage, done, total):
        if stage == "Comparing the predictions":
            mapped.update(Path(region.path) for region in psutil.Process().memory_maps())

    source = locate(ling_edge.MINIATURE)
    accuracy.evaluate([folder], source, HELD_OUT, max_tokens=50, noise_floor=False, device="cpu", progress=look)
    assert [path.name for path in mapped if path.parent == folder] == ["ends.safetensors"]
