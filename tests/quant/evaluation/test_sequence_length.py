"""`eval --sequence-length`: how long sequences are made, and that reading them in chunks changes nothing."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import profile

import ling_edge
from ling_edge.chat.files import ChatFiles
from ling_edge.engine.engine import Engine
from ling_edge.format.folder import ModelFolder
from ling_edge.format.json_file import read_json
from ling_edge.model.ling import Ling
from ling_edge.model.state import State
from ling_edge.progress import no_progress
from ling_edge.quant.evaluation import reference
from ling_edge.quant.evaluation.passages import Text, cut_passages
from ling_edge.quant.evaluation.reference import Reference, Tracing
from ling_edge.quant.evaluation.trace import trace_model
from ling_edge.quant.sources.checkpoint import Checkpoint
from tests.support.backends import make_backend, relative_error
from tests.support.command import ling, refused
from tests.support.files import edit_json
from tests.support.oracle import transformers_model
from tests.support.ram import set_free_ram

CPU = torch.device("cpu")
FILES = ChatFiles(ling_edge.MINIATURE, read_json(ling_edge.MINIATURE / "config.json"))
AGAINST = "--reference", ling_edge.MINIATURE, "--no-noise-floor"


@settings(max_examples=15)
@given(st.lists(st.integers(1, 250), min_size=1, max_size=12), st.integers(513, 900))
def test_short_documents_are_joined_within_their_domain(sizes, length):
    documents = [f"{number % 10} " * size for number, size in enumerate(sizes)]
    passages = cut_passages(Text("two", {"a": documents, "b": ["x y z"]}), FILES, 8192, sequence_length=length)
    *full, last = [passage for passage in passages if passage.domain == "a"]
    tokens = [token for document in documents for token in FILES.vocabulary.encode(document)]
    assert [token for passage in (*full, last) for token in passage.targets] == tokens[1:]
    assert all(len(passage.inputs) == length for passage in full)
    assert list(passages[-1].tokens) == FILES.vocabulary.encode("x y z")


def test_a_document_that_fills_a_sequence_begins_one():
    long = "1 2 " * 400
    passages = cut_passages(Text("t", {"t": ["Hello there.", long]}), FILES, 8192, sequence_length=600)
    assert passages[0].inputs == FILES.vocabulary.encode(long)[:600]


def test_the_reference_in_chunks_equals_the_whole_model(checkpoint, monkeypatch):
    sequences = [torch.randint(2000, (length,)).tolist() for length in (61, 23)]  # the first ends in a chunk of one
    source = Checkpoint(checkpoint())
    whole = Tracing(Reference(source, CPU), sequences).finish(no_progress)
    for name, size in {"_ATTENTION_TOKENS": 20, "_SCORES_AT_ONCE": 1, "BATCH_TOKENS": 50}.items():
        monkeypatch.setattr(reference, name, size)
    chunked = Tracing(Reference(source, CPU), sequences).finish(no_progress)
    logits = chunked.states[:61] @ source.weights("lm_head.weight").float().T
    assert relative_error(logits, transformers_model(checkpoint())(torch.tensor(sequences[:1])).logits[0]) < 1e-4
    assert torch.equal(chunked.routes.sort().values, whole.routes.sort().values)


@pytest.mark.slow
def test_the_references_memory_is_not_quadratic():
    source = Checkpoint(ling_edge.MINIATURE)
    a = source.architecture
    layer = next(filter(a.is_mla, range(a.layers)))
    tokens = 6144
    routes = torch.empty(tokens, a.experts_per_token, dtype=torch.int16)
    with torch.no_grad(), profile(profile_memory=True) as profiler:
        Reference(source, CPU).run_layer(layer, torch.randn(tokens, a.hidden), [tokens], routes)
    assert max(event.self_cpu_memory_usage for event in profiler.events()) < 2 * tokens**2  # half of one head's scores


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.slow)])
def test_a_model_is_traced_in_the_chunks_of_its_plan(quantized, backend):
    backend = make_backend(backend, wide_blocks=True)
    model = Ling(ModelFolder(quantized("miniature")), backend)
    sequences = [list(range(40, 65)), list(range(12))]
    whole = [
        model.forward(model.embed(s).to(backend.device), State.alone(model.architecture, backend, len(s)))
        for s in sequences
    ]
    linear = backend.linear
    rows = set()
    backend.linear = lambda x, *more, **options: rows.add(len(x)) or linear(x, *more, **options)
    trace = trace_model(Engine(model, 32, prefill_chunk=16), sequences, "", no_progress)
    assert rows == {16, 9, 12}
    assert relative_error(trace.states, torch.cat(whole).cpu()) < 1e-2


def test_the_report_shows_the_later_positions(quantized, tmp_path):
    (tmp_path / "t.jsonl").write_text('{"text": "My name is Alice, and I live in Paris."}\n' * 100)
    options = "--text", tmp_path / "t.jsonl", "--max-tokens", 560, "--json", tmp_path / "r.json"

    def report(*length):
        result = ling("eval", quantized("miniature"), *AGAINST, *options, *length)
        return result, json.loads((tmp_path / "r.json").read_text())

    result, exact = report("--sequence-length", 530)
    assert (exact["sequence_length"], exact["tokens"], exact["sequences"]) == (530, 559, 2)
    assert "512-529" in result.out
    assert "No domain" not in result.err
    result, short = report("--sequence-length", "1K")  # the same tokens, which the cache must not confuse
    assert (short["sequence_length"], short["positions"][-1]["last"]) == (1024, 558)
    assert "sequence of 1,024 tokens: the longest has 559" in " ".join(result.err.split())
    assert short["reference_perplexity"] != exact["reference_perplexity"]


def test_a_length_beyond_the_context_or_the_ram_is_refused(quantized, tmp_path, monkeypatch):
    def refusal(model, length):
        return " ".join(refused("eval", model, *AGAINST, "--sequence-length", length).split())

    assert "from 1 to 8192" in refusal("absent", "9K")
    folder = shutil.copytree(quantized("miniature"), tmp_path / "model")
    edit_json(folder / "config.json", max_position_embeddings=600)
    assert "context of model is 600" in refusal(folder, 601)
    set_free_ram(monkeypatch, 20e6)
    assert "Give a --sequence-length under" in refusal(quantized("miniature"), "4K")
    assert not (tmp_path / "cache" / "references").exists()
