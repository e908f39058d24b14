import math
import os
import shutil
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import BailingHybridForCausalLM

import ling_edge
from ling_edge.chat.files import ChatFiles
from ling_edge.format.json_file import read_json
from ling_edge.progress import no_progress
from ling_edge.quant.calibration import fast_matmul
from ling_edge.quant.evaluation import accuracy, passages, reference, reference_cache, reference_run
from ling_edge.quant.evaluation.passages import Text, cut_passages
from ling_edge.quant.evaluation.reference import Reference, Tracing
from ling_edge.quant.evaluation.trace import compare_logits
from ling_edge.quant.sources.checkpoint import Checkpoint
from ling_edge.quant.sources.source import locate
from tests.support.backends import mean_kl, relative_error
from tests.support.files import edit_json, truncate
from tests.support.oracle import transformers_model

CPU = torch.device("cpu")
DEFAULT = Text.read()
HELD_OUT = Text.read(ling_edge.MINIATURE / "held_out.txt")
FILES = ChatFiles(ling_edge.MINIATURE, read_json(ling_edge.MINIATURE / "config.json"))


def observed(model, tokens):
    """Logits [T, V], each layer's stream [L, T, D], and the experts [T, R] of each layer that has them."""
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


def shared(ours, theirs):
    rows = list(zip(ours.tolist(), theirs.tolist(), strict=True))
    return sum(len(set(a) & set(b)) / len(b) for a, b in rows) / len(rows)


@pytest.mark.parametrize("model", ["tiny", "flash"])
def test_the_layer_by_layer_reference_equals_the_whole_model(checkpoint, model):
    sequences = [torch.randint(2000, (length,)).tolist() for length in (70, 1, 17)]
    side = Reference(source := Checkpoint(checkpoint(model)), CPU)
    states = Tracing(side, sequences).finish(no_progress).states
    logits = side.head(source.weights("lm_head.weight"))(states).split([70, 1, 17])
    for sequence, found in zip(sequences, logits, strict=True):
        assert relative_error(found, transformers_model(checkpoint(model))(torch.tensor([sequence])).logits[0]) < 1e-4


@pytest.mark.parametrize("native", [True, False])
def test_the_noise_floor_is_that_of_transformers_in_bf16(monkeypatch, native):
    monkeypatch.setattr(fast_matmul, "_NATIVE_BF16", native)
    source = Checkpoint(ling_edge.MINIATURE)
    tokens = FILES.vocabulary.encode(DEFAULT.domains["prose"][0])[:200]
    config = reference.transformers_config(source)
    whole = BailingHybridForCausalLM.from_pretrained(source.folder, config=config, dtype=torch.bfloat16)
    with torch.no_grad():
        expected = observed(whole, tokens)[1][0, -1:].float()
        exact, rounded = (Reference(source, CPU, dtype) for dtype in (torch.float32, torch.bfloat16))
        traces = [Tracing(side, [tokens]).finish(no_progress) for side in (exact, rounded)]
        logits = [
            side.head(source.weights("lm_head.weight"))(trace.states)
            for side, trace in zip((exact, rounded), traces, strict=True)
        ]
        theirs = whole(torch.tensor([tokens])).logits[0].float()
    assert relative_error(traces[1].layer_outputs[0, :1], expected) < relative_error(
        traces[0].layer_outputs[0, :1], expected
    )
    assert torch.equal(logits[1], logits[1].bfloat16().float())
    errors = [(side - logits[0]).norm(dim=1).median().item() for side in (logits[1], theirs)]
    assert errors[0] == pytest.approx(errors[1], rel=0.15)


def test_scores_of_a_known_pair():
    ours, theirs = [0.1, 0.4, 0.2, 0.15, 0.05, 0.07, 0.03], [0.5, 0.1, 0.01, 0.02, 0.2, 0.09, 0.08]
    divergence = sum(p * math.log(p / q) for p, q in zip(theirs, ours, strict=True))
    found = compare_logits(torch.tensor([ours]).log() + 3, torch.tensor([theirs]).log(), torch.tensor([1]))
    assert found[:, 0].tolist() == pytest.approx([divergence, 0, 3 / 5, -math.log(0.4), -math.log(0.1)], rel=1e-5)


def test_the_report_matches_a_direct_computation(checkpoint, quantized, tmp_path, monkeypatch):
    monkeypatch.setattr(passages, "SEQUENCE_TOKENS", 100)
    monkeypatch.setattr(reference_run, "_BATCH_TOKENS", 150)
    folder = shutil.copytree(quantized(), tmp_path / "model")
    architecture = locate(checkpoint()).architecture
    counts = [0, 0, *[5] * (architecture.experts - 2)]
    edit_json(folder / "ling-edge.json", calibration=dict(text="t", tokens=9, routed={"layers.2.experts": counts}))
    text = Text("two", {name: DEFAULT.domains[name] for name in ("prose", "code")})
    report = accuracy.evaluate([folder], locate(checkpoint()), text, max_tokens=242, device="reference").models[0]

    encode = ling_edge.load(folder).encode
    prose, code = (encode(documents[0])[:121] for documents in text.domains.values())
    windows = [prose[:100], prose[100:120], code[:100], code[100:120]]
    targets = torch.tensor(prose[1:] + code[1:])
    (ours, our_streams, our_routes), (theirs, their_streams, their_routes) = (
        map(torch.cat, zip(*(observed(model, window) for window in windows), strict=True), (0, 1, 1))
        for model in (transformers_model(checkpoint(), quantized()), transformers_model(checkpoint()))
    )
    kl = (theirs.softmax(1) * (theirs.log_softmax(1) - ours.log_softmax(1))).sum(1)
    losses = [torch.nn.functional.cross_entropy(side, targets).exp().item() for side in (ours, theirs)]
    found = report.measurement
    overall = report.measurement.overall
    assert (overall.tokens, overall.sequences) == (240, 4)
    assert [overall.kl_mean.value, overall.kl_median.value, overall.kl_p99.value, overall.kl_max] == pytest.approx(
        [kl.mean().item(), *kl.quantile(torch.tensor([0.5, 0.99, 1])).tolist()], rel=1e-2
    )
    assert found.domains["code"].kl_mean.value == pytest.approx(mean_kl(ours[120:], theirs[120:]), rel=1e-2)
    for estimate, top in ((overall.top1_agreement, 1), (overall.top5_agreement, 5)):
        assert estimate.value == pytest.approx(shared(ours.topk(top).indices, theirs.topk(top).indices), abs=0.005)
    assert [overall.perplexity, overall.reference_perplexity] == pytest.approx(losses, rel=1e-3)
    assert overall.perplexity_change.value == pytest.approx(losses[0] / losses[1] - 1, abs=1e-4)

    assert [(span.first, span.last) for span in found.positions] == [(0, 7), (8, 15), (16, 31), (32, 63), (64, 99)]
    later = [*range(16, 32), *range(116, 120), *range(136, 152), *range(236, 240)]
    assert found.positions[2].kl_mean.value == pytest.approx(kl[later].mean().item(), rel=1e-2)
    sampled = [3, 35, 67, 99, 119, 123, 155, 187, 219, 239]
    errors = ((our_streams - their_streams).norm(dim=2) / their_streams.norm(dim=2))[:, sampled].mean(1)
    assert [layer.stream_error for layer in found.layers] == pytest.approx(errors.tolist(), rel=1e-2)
    agreements = list(map(shared, our_routes, their_routes))
    assert [layer.route_agreement for layer in found.layers] == pytest.approx([None, *agreements], abs=2e-3)
    assert overall.route_agreement.value == pytest.approx(sum(agreements) / len(agreements), abs=2e-3)
    assert report.calibration.unreached == {"layers.2.experts": [0, 1]}
    assert report.calibration.unreached_route_share == pytest.approx(
        (their_routes[1] < 2).sum().item() / their_routes.numel()
    )


def test_more_bits_lose_less_and_one_model_is_in_memory_at_a_time(quantized, monkeypatch):
    alive = weakref.WeakSet()
    trace_model = accuracy.trace_model

    def alone(model, *arguments):
        assert not alive
        alive.add(model)
        return trace_model(model, *arguments)

    monkeypatch.setattr(accuracy, "trace_model", alone)
    folders = [quantized("miniature", "bf16", *r) for r in [("fp8", "bf16"), ("int4", "int8"), ("int4", "int4")]]
    report = accuracy.evaluate(folders, locate(ling_edge.MINIATURE), HELD_OUT, max_tokens=600)
    losses = [model.measurement.overall.kl_mean.value for model in report.models]
    assert 0 < losses[0] < losses[1] < losses[2] < 0.05
    assert 0 < report.noise_floor.overall.kl_mean.value < losses[2]
    assert report.models[0].kl_over_first is None
    assert report.models[2].kl_over_first.value == pytest.approx(losses[2] / losses[0])


@given(st.integers(2, 3000))
def test_max_tokens_is_shared_among_the_domains(limit):
    text = Text("three", {"short": ["Hello there."], "a": ["1 2 " * 2000], "b": ["3 4 " * 2000]})
    used = dict.fromkeys(text.domains, 0)
    for passage in cut_passages(text, FILES, 8192, limit):
        used[passage.domain] += len(passage.targets) + (not used[passage.domain])
    assert sum(used.values()) == limit or limit < 6
    assert abs(used["a"] - used["b"]) <= 1 or limit < 6
    assert 2 <= sum(used.values()) <= limit


def test_the_reference_runs_again_only_for_another_source_or_text(quantized, tmp_path, monkeypatch):
    source = shutil.copytree(ling_edge.MINIATURE, tmp_path / "source")
    runs = []
    trace = Tracing.finish
    monkeypatch.setattr(Tracing, "finish", lambda *arguments: runs.append(1) or trace(*arguments))

    def passes(max_tokens=40):
        runs.clear()
        report = accuracy.evaluate([quantized("miniature")], locate(source), HELD_OUT, max_tokens=max_tokens)
        return len(runs), report

    count, first = passes()
    assert (count, passes()) == (2, (0, first))
    assert passes(41)[0] == 2
    os.utime(next(source.glob("*.safetensors")), ns=(0, 0))
    assert passes() == (2, first)


def entry(key, value=1.0):
    return reference_cache.cached(key, lambda: {"x": torch.full([1000], value)})["x"].unique().tolist()


@pytest.mark.parametrize("damage", [truncate, lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\0")])
def test_a_damaged_entry_is_computed_again(tmp_path, damage):
    assert (entry("a"), entry("a", 2.0)) == ([1], [1])
    damage(*(tmp_path / "cache" / "references").iterdir())
    assert (entry("a", 3.0), entry("a", 4.0)) == ([3], [3])


def test_a_cache_that_cannot_be_written_is_no_failure(tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert (entry("a"), entry("a", 2.0)) == ([1], [2])


def test_the_least_recently_used_entry_goes_first(tmp_path, monkeypatch):
    monkeypatch.setattr(reference_cache, "LIMIT_BYTES", 9000)
    folder = tmp_path / "cache" / "references"
    for key in "abac":
        entry(key)
        (folder / "notes.txt").write_text("mine")
        for path in folder.iterdir():  # the clock may be too coarse to tell them apart
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert [entry(key, 2.0) for key in "acb"] == [[1], [1], [2]]
    assert len(list(folder.iterdir())) == 3
    assert (folder / "notes.txt").exists()
