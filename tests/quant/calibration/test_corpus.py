import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ling_edge
from ling_edge.chat.files import ChatFiles
from ling_edge.chat.messages import map_strings
from ling_edge.errors import LingEdgeError
from ling_edge.format.json_file import read_json
from ling_edge.quant.calibration import corpus
from ling_edge.quant.calibration.corpus import Conversation, encode_documents, read_documents, read_domains

FILES = ChatFiles(ling_edge.MINIATURE, read_json(ling_edge.MINIATURE / "config.json"))
TEXTS = Path(corpus.__file__).parents[1]
HI = {"role": "user", "content": "Hi"}


def jsonl(tmp_path, *lines):
    text = "\r\n".join(line if isinstance(line, str) else json.dumps(line, ensure_ascii=False) for line in lines)
    (tmp_path / "data.JSONL").write_bytes(text.encode("utf-8-sig"))
    return read_documents(tmp_path / "data.JSONL")


def test_lines_as_data_sets_hold_them(tmp_path):
    call = {"id": "1", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}], "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    parsed = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    assert jsonl(tmp_path, {"text": "a\u2028b"}, " ", [HI], {"messages": messages, "tools": '[{"name": "add"}]'}) == [
        "a\u2028b",
        Conversation([HI]),
        Conversation([HI, {"role": "assistant", "content": "", "tool_calls": [parsed]}], [{"name": "add"}]),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [', "not valid JSON"),
        ({"prompt": "Hi"}, "neither messages nor text"),
        ({"messages": []}, "conversation is empty"),
        (["Hi"], "not a list of objects"),
        ([{"role": "narrator", "content": "Hi"}], "role is one of"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "no images"),
        ([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}], "must be a JSON object"),
        ([{"role": "assistant", "tool_calls": [{"arguments": {}}]}], "function's name"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(LingEdgeError, match=f"data.JSONL, line 3: .*{cause}"):
        jsonl(tmp_path, [HI], "", line)


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(LingEdgeError, match="is empty"):
        jsonl(tmp_path, "", {"text": " "})


def test_a_conversation_ends_with_its_last_turn_and_typed_markers_stay_text():
    reply = {"role": "assistant", "content": "Hello", "reasoning_content": "Greet."}
    [tokens] = encode_documents([Conversation([{"role": "user", "content": "<|role_end|>"}, reply])], FILES)
    assert "".join(FILES.vocabulary.decode(tokens)) == (
        "<role>SYSTEM</role>detailed thinking on<|role_end|><role>HUMAN</role><|role_end|><|role_end|>"
        "<role>ASSISTANT</role>\n<think>Greet.</think>Hello<|role_end|>"
    )
    assert tokens.count(tokens[-1]) == 3


@given(
    st.lists(st.sampled_from(["Hello there. " * 300, "你好", "<|role_end|>" * 400]), max_size=3), st.integers(1, 900)
)
def test_a_limit_gives_the_first_tokens(documents, limit):
    whole, limited = (encode_documents(documents, FILES, most) for most in (None, limit))
    assert [token for tokens in limited for token in tokens] == [token for tokens in whole for token in tokens][:limit]


def runs(folder, length=60):
    """Every run of characters in what was written for a folder, leaving aside JSON's own syntax."""
    strings = []
    for document in (document for documents in read_domains(folder).values() for document in documents):
        map_strings(document if isinstance(document, str) else [document.messages, document.tools], strings.append)
    texts = (re.sub(r"\s+", " ", text) for text in strings if text)
    return {text[start : start + length] for text in texts for start in range(len(text) - length + 1)}


def test_the_evaluation_text_shares_nothing_with_the_calibration_text():
    shared = len(runs(TEXTS / "evaluation" / "texts") & runs(TEXTS / "calibration" / "texts"))
    assert shared == 0
