"""Cutting the evaluation text into passages."""

import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ling_edge
from ling_edge.chat.files import ChatFiles
from ling_edge.errors import LingEdgeError
from ling_edge.format.json_file import read_json
from ling_edge.quant.evaluation.passages import Text, cut_passages

FILES = ChatFiles(ling_edge.MINIATURE, read_json(ling_edge.MINIATURE / "config.json"))


@settings(max_examples=15)
@given(st.integers(2, 3000))
def test_max_tokens_is_shared_among_the_domains(limit):
    text = Text("three", {"short": ["Hello there."], "a": ["1 2 " * 2000], "b": ["3 4 " * 2000]})
    used = dict.fromkeys(text.domains, 0)
    for passage in cut_passages(text, FILES, 8192, limit):
        if not used[passage.domain]:
            used[passage.domain] = 1  # the first token is no target
        used[passage.domain] += len(passage.targets)
    assert sum(used.values()) == limit or limit < 6
    assert abs(used["a"] - used["b"]) <= 1 or limit < 6
    assert 2 <= sum(used.values()) <= limit


def test_a_file_is_read_only_as_far_as_max_tokens_needs(tmp_path):
    path = tmp_path / "cut short.jsonl.gz"
    path.write_bytes(gzip.compress(b'{"text": "Hello there."}\n' * 10_000)[:-10])
    tokens = FILES.vocabulary.encode("Hello there.")
    found = cut_passages(Text.read(path), FILES, 8192, 2 * len(tokens))
    assert [(passage.domain, passage.targets) for passage in found] == [("cut short", tokens[1:])] * 2
    with pytest.raises(LingEdgeError, match="truncated"):
        cut_passages(Text.read(path), FILES, 8192)


def test_a_file_whose_rows_the_template_all_refuses_says_why(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "Hi", "response": "Hello", "tools": [1]}')
    with pytest.raises(LingEdgeError, match=r"no usable row.*line 1: Each tool must"):
        cut_passages(Text.read(tmp_path / "a.jsonl"), FILES, 8192)
