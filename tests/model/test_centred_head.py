"""A head that is stored less its mean row gives the logits of the whole one."""

import shutil
from itertools import product

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

import ling_edge
from ling_edge.engine.engine import Engine
from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.engine.sequence import Extras, Usage
from ling_edge.format.folder import ModelFolder
from ling_edge.format.head import mean_row, vocabulary_rows, with_mean
from ling_edge.format.schemes import INT4, INT5, INT6, INT8, ROTATED
from ling_edge.format.tensors import stored_files
from ling_edge.kernels.interface import Norm
from ling_edge.model.ling import Ling
from ling_edge.quant.convert import quantize
from ling_edge.quant.export.unpack import plain_tensors
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.rounding.head import round_head
from ling_edge.quant.rounding.matrices import round_matrix
from ling_edge.quant.sources.source import locate
from tests.support.backends import make_backend, relative_error
from tests.support.files import edit_tensor
from tests.support.oracle import published, transformers_model
from tests.support.sweep import sweep

PROMPT = [5, 900, 31, 5, 77, 1200, 31, 8, 9]


@pytest.fixture(scope="module")
def source(checkpoint, tmp_path_factory):
    """Its head's mean row is eight times as long as what is left of a row."""
    folder = shutil.copytree(checkpoint("short-flash"), tmp_path_factory.mktemp("mean") / "source")
    mean = torch.randn(published(folder)["lm_head.weight"].shape[1], generator=torch.Generator().manual_seed(0))
    edit_tensor(folder, "lm_head.weight", lambda head: head + (8 * head.std() * mean).bfloat16())
    return folder


@pytest.fixture(scope="module")
def folder(source):
    quantize(locate(source), source.parent / "model", Recipe(INT4, INT6, "fast"))
    return source.parent / "model"


@sweep("scheme, rows", product([INT5, INT6, ROTATED], [1, 63, 64, 1024, 1030]), quick=[(INT5, 1030), (ROTATED, 64)])
def test_the_mean_row_costs_the_other_rows_no_precision(scheme, rows):
    spread = torch.randn(rows, 256)
    weights = spread + 10 * torch.randn(256)
    stored = round_head(weights, scheme)
    assert (stored.rows, stored.tiles.shape) == (rows + 1, scheme.packed_shape(rows + 1, 256))
    restored = vocabulary_rows(stored).dequantize() + mean_row(stored)
    torch.testing.assert_close(with_mean(stored.dequantize().T, scheme).T, restored)
    assert (restored - weights).norm() < 1.3 * (round_matrix(spread, scheme).dequantize() - spread).norm()


def test_a_head_that_is_not_rotated_is_stored_as_it_is():
    weights = torch.randn(1100, 128) + 1
    assert torch.equal(round_head(weights, INT8).tiles, round_matrix(weights, INT8).tiles)


@sweep("backend", ["cpu", "triton"], quick=["cpu"])
def test_a_mean_row_in_the_last_tile_is_never_drawn(backend):
    """Along the mean row, its own logit is far above those of the centred rows."""
    backend = make_backend(backend)
    mean = torch.randn(256)
    stored = round_head((torch.randn(4100, 256) + 10 * mean).to(backend.device), INT6)
    head = vocabulary_rows(stored)
    sampler = Sampler(Sampling(0), torch.zeros(4100, device=backend.device), (), 1)
    x = mean[None].to(backend.device)
    norm = Norm(torch.ones_like(x[0]), 1e-6)
    drawn = backend.draw(backend.score(x, head, norm, sampler.buffers)[0], sampler.buffers, 0)
    assert drawn == with_mean(backend.linear(x, stored, norm=norm), INT6).argmax()


@sweep("backend", ["reference", "cpu", "triton"], quick=["reference", "cpu"])
def test_the_logits_are_those_of_transformers_and_not_only_the_probabilities(source, folder, backend):
    engine = Engine(Ling(ModelFolder(folder), make_backend(backend, wide_blocks=True)), 32)
    expected = transformers_model(source, folder)(torch.tensor([PROMPT])).logits[0]
    logits = torch.cat(list(engine.logits(PROMPT)))
    assert relative_error(logits.reshape(1, -1), expected.reshape(1, -1)) < (1e-4 if backend == "reference" else 0.05)


def test_the_repetition_penalty_and_the_callback_get_the_whole_logits(source, folder):
    oracle = transformers_model(source, folder)

    def greedy(penalty, centred=False):
        tokens = torch.tensor([PROMPT])
        for _ in range(6):
            logits = oracle(tokens).logits[:, -1]
            scores = RepetitionPenaltyLogitsProcessor(penalty)(tokens, logits - centred * logits.mean())
            tokens = torch.cat([tokens, scores.argmax(1, keepdim=True)], dim=1)
        return tokens[0, len(PROMPT) :].tolist()

    engine = ling_edge.load(folder, "reference").engine
    seen = []

    def generate(penalty, **options):
        return list(
            engine.generate(PROMPT, Sampling(0, max_tokens=6, repetition_penalty=penalty), (), Usage(), **options)
        )

    assert generate(0.7) == greedy(0.7) != greedy(0.7, centred=True)
    tokens = generate(1.0, extras=Extras(on_logits=lambda logits, _: seen.append(logits.clone())))
    assert tokens == generate(1.0) == greedy(1.0)
    expected = oracle(torch.tensor([PROMPT + tokens[:-1]])).logits[0, -6:]
    assert relative_error(torch.cat(seen)[-6:], expected) < 1e-4


def test_an_exported_head_has_its_mean_row_back(source, folder):
    model = ModelFolder(folder)
    tensors = {
        tensor.name: tensor for tensor in plain_tensors(model, stored_files(model.architecture)["ends.safetensors"])
    }
    assert relative_error(torch.cat(list(tensors["lm_head.weight"].pieces)), published(source)["lm_head.weight"]) < 0.01
