"""Reading data sets: the shapes of their rows, the files that hold them, and what is wrong with either."""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ling_edge.chat.messages import map_strings
from ling_edge.errors import LingEdgeError
from ling_edge.quant.calibration import text as calibration_text
from ling_edge.quant.calibration.corpus import read_documents, read_domains
from ling_edge.quant.calibration.documents import SkippedRows
from ling_edge.quant.calibration.json_reader import LONGEST_VALUE
from ling_edge.quant.evaluation import passages

ASK = "Name a planet."
SAY = "Mars, or 火星."
USER = {"role": "user", "content": ASK}
REPLY = {"role": "assistant", "content": SAY}
SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [USER, REPLY]
SHARE_GPT = [{"from": "human", "value": ASK}, {"from": "gpt", "value": SAY}]
WITH_CONTEXT = [{"role": "user", "content": f"{ASK}\n\nA red one."}, REPLY]
CALL = {"name": "add", "arguments": {"a": 1}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}


def read(tmp_path, content, name="data.jsonl"):
    """Returns the file's texts and lists of messages, and its skipped rows."""
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    skipped = SkippedRows()
    documents = [getattr(document, "messages", document) for document in read_documents(path, skipped)]
    return documents, skipped


def lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


SHAPES = {
    "messages": ({"id": 1, "messages": CHAT, "text": "rendered"}, CHAT),
    "messages in a string": ({"messages": json.dumps(CHAT)}, CHAT),
    "list of messages": (CHAT, CHAT),
    "content parts": ([{"role": "user", "content": [{"type": "text", "text": ASK}], "tool_calls": None}, REPLY], CHAT),
    "conversation": ({"conversation": CHAT, "model": "x"}, CHAT),
    "ShareGPT": ({"conversations": SHARE_GPT, "system": SYSTEM["content"], "tools": ""}, [SYSTEM, *CHAT]),
    "ShareGPT's system turn": ([{"from": "System", "value": SYSTEM["content"]}, *SHARE_GPT], [SYSTEM, *CHAT]),
    "ShareGPT's tool turns": (
        {
            "conversations": [
                SHARE_GPT[0],
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "2"},
            ]
        },
        [USER, CALLING, {"role": "tool", "content": "2"}],
    ),
    "calls in a string": ([USER, {"role": "assistant", "tool_calls": json.dumps([CALL])}], [USER, CALLING]),
    "Gemini": (
        {"contents": [{"role": "user", "parts": [{"text": ASK}]}, {"role": "model", "parts": [{"text": SAY}]}]},
        CHAT,
    ),
    "turns in pairs": ({"conversation": [{"input": ASK, "output": SAY}] * 2}, CHAT * 2),
    "turns as strings": ({"dialog": [ASK, SAY]}, CHAT),
    "Alpaca": ({"instruction": ASK, "input": "", "output": SAY}, CHAT),
    "Alpaca in full": (
        {"instruction": ASK, "input": "A red one.", "output": SAY, "system": "Be brief.", "history": [[ASK, SAY]]},
        [SYSTEM, *CHAT, *WITH_CONTEXT],
    ),
    "Dolly": ({"instruction": ASK, "context": "A red one.", "response": SAY, "category": "qa"}, WITH_CONTEXT),
    "completion": ({"prompt": ASK, "completion": SAY}, CHAT),
    "completion alone": ({"prompt": "", "completion": SAY}, SAY),
    "completion as messages": ({"prompt": [USER], "completion": [REPLY]}, CHAT),
    "response": ({"prompt": ASK, "response": SAY, "messages": None, "text": None}, CHAT),
    "capitals": ({"Question": ASK, "Answer": SAY}, CHAT),
    "a number as the answer": ({"problem": ASK, "answer": 0}, [USER, {"role": "assistant", "content": "0"}]),
    "reasoning": ({"query": ASK, "reasoning": "Hm.", "response": SAY}, [USER, REPLY | {"reasoning_content": "Hm."}]),
    "OpenOrca": ({"system_prompt": "Be brief.", "question": ASK, "response": SAY}, [SYSTEM, *CHAT]),
    "chosen text": ({"prompt": ASK, "chosen": SAY, "rejected": "No."}, CHAT),
    "chosen conversation": ({"prompt": ASK, "chosen": CHAT, "rejected": [USER]}, CHAT),
    "chosen turn": ({"conversations": SHARE_GPT[:1], "chosen": SHARE_GPT[1]}, CHAT),
    "chosen transcript": ({"chosen": f"\n\nHuman: {ASK}\n\nAssistant: {SAY}", "rejected": "No."}, CHAT),
    "text": ({"text": "a\u2028b", "instruction": ASK, "output": SAY}, "a\u2028b"),
    "content": ({"content": SAY, "documents": ["other"]}, SAY),
    "contents": ({"id": "7", "contents": f"[1] {SAY}"}, f"[1] {SAY}"),
    "a count of turns": ({"turns": 1, "prompt": ASK, "response": SAY}, CHAT),
    "turns and their answer": ({"conversation": [USER], "response": SAY}, CHAT),
    "string": (SAY, SAY),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_rows_as_data_sets_shape_them(tmp_path, shape):
    row, expected = SHAPES[shape]
    for name, content in {"a.jsonl": lines([row, row]), "a.json": json.dumps([row, row], indent=1)}.items():
        documents, skipped = read(tmp_path, content, name)
        assert documents == [expected, expected]
        assert skipped.count == 0


def test_tools_come_with_their_conversation(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(lines([{"conversations": SHARE_GPT, "tools": '[{"name": "add"}]'}]), encoding="utf-8")
    [conversation] = read_documents(path, SkippedRows())
    assert conversation.tools == [{"name": "add"}]


ROWS = [{"messages": CHAT}, {"text": SAY}]
CONTAINERS = {
    "JSON Lines from Windows": "\ufeff" + lines(ROWS, "\r\n\r\n"),
    "joined files": "".join("\ufeff" + lines([row]) for row in ROWS),
    "lines with commas": lines(ROWS, ",\n"),
    "an array on one line": json.dumps(ROWS),
    "an indented array": "\n" + json.dumps(ROWS, indent=2),
    "a row on each line of an array": f"[{json.dumps(ROWS[0])},\n{json.dumps(ROWS[1])}]",
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a wrapper": json.dumps({"version": 1, "tags": ["a"], "data": ROWS}, indent=2),
    "a wrapper of any name": json.dumps({"mine": ROWS}),
    "a wrapper with its columns' names": json.dumps({"columns": ["messages", "text"], "data": ROWS}),
    "splits": json.dumps({"train": ROWS[:1], "test": ROWS[1:]}),
    "rows by their ids": json.dumps(dict(enumerate(ROWS))),
    "the hub's viewer": json.dumps({"total": 2, "rows": [{"row_idx": 0, "row": row} for row in ROWS]}),
    "conversations that are rows": json.dumps({"conversations": ROWS}),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_any_container_under_any_name(tmp_path, container):
    data = CONTAINERS[container].encode()
    files = {"a.json": data, "a.JSONL": data, "a.json.gz": gzip.compress(data), "a.ndjson": gzip.compress(data)}
    for name, content in files.items():
        documents, skipped = read(tmp_path, content, name)
        assert documents == [CHAT, SAY]
        assert skipped.count == 0


@pytest.mark.parametrize("saved", [CHAT, {"messages": CHAT}])
def test_a_file_may_hold_a_single_conversation(tmp_path, saved):
    assert read(tmp_path, json.dumps(saved, indent=2), "chat.json")[0] == [CHAT]


def test_without_a_known_suffix_the_content_decides_and_txt_is_always_text(tmp_path):
    assert read(tmp_path, lines(ROWS), "download")[0] == [CHAT, SAY]
    assert read(tmp_path, json.dumps([ASK, SAY]), "download")[0] == [ASK, SAY]
    assert read(tmp_path, lines(ROWS), "a.txt")[0] == [lines(ROWS)]
    for text in ("[1] A note.\n", '{"cells": []}', "PAR1 is a gene.\n"):
        assert read(tmp_path, text, "notes.md")[0] == [text]
    assert read(tmp_path, gzip.compress(b"One.\r\nTwo."), "a.txt.gz")[0] == ["One.\nTwo."]


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="needs pipes with paths")
def test_a_pipe_is_read_once():
    reading, writing = os.pipe()
    os.write(writing, gzip.compress(lines([{"text": "One."}, {"text": "Two."}]).encode()))
    os.close(writing)
    try:
        [documents] = passages.Text.read(Path(f"/dev/fd/{reading}")).domains.values()
        assert list(documents) == ["One.", "Two."]
    finally:
        os.close(reading)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"messages": [', "not valid JSON"),
        (b'"Hello," she said.', "not valid JSON"),
        (b"[" * 500_000, "too deep"),
        (b'{"messages": ' + b"[" * 5000 + b"]" * 5000 + b"}", "not a list of messages"),
        (b"null", "It is null"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (b'{"text": null}', '"text" (empty)'),
        (b'{"messages": []}', '"messages" (empty)'),
        (b'{"prompt": "Hi", "answers": [{"text": "x"}]}', 'It has "prompt", "answers"'),
        (b'{"tokens": ["Red", "Mars", "."], "tags": ["O", "B-LOC", "O"]}', 'It has "tokens", "tags"'),
        (b'{"text": "' + b"cut " * 300_000, "not valid JSON"),
        (b'{"messages": [1]}', "not a list of messages"),
        (b'{"conversations": [{"from": "narrator", "value": "Hi"}]}', "role 'narrator'"),
        (b'[{"role": "user", "content": [{"type": "image_url"}]}]', "no images"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_unusable_rows_are_skipped_and_the_first_is_named(tmp_path, line, cause):
    documents, skipped = read(tmp_path, b"\n".join([b"", b'"One."', line, b"{}", b'"Two."']))
    assert documents == ["One.", "Two."]
    assert re.search(f"2 unusable rows.*data.jsonl, line 3: .*{re.escape(cause)}", str(skipped))


def test_a_row_of_an_array_is_named_by_its_own_line(tmp_path):
    _, skipped = read(tmp_path, json.dumps({"data": [{"text": "One."}, {"text": ""}]}, indent=1), "a.json")
    assert "a.json, line 6" in str(skipped)


def archive(kind):
    data = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(data, "w") as file:
            file.writestr("a.txt", SAY)
    else:
        with tarfile.open(fileobj=data, mode="w:gz") as file:
            file.addfile(tarfile.TarInfo("a.txt"))
    return data.getvalue()


REFUSALS = {
    "a.jsonl is empty": ("a.jsonl", "\n \n"),
    "a.txt is empty": ("a.txt", gzip.compress(b" ")),
    'no usable row.*It has "abstract"': ("63", lines([{"abstract": SAY}])),
    'no usable row.*line 1.*It has "title".*must be.*"instruction"': ("a.jsonl", lines([{"title": "x"}] * 2)),
    "no usable row.*not valid JSON": ("a.jsonl", "a,b\n1,2\n"),
    "line 1 is not valid JSON.*ends in .txt": ("a.json", "Just prose."),
    "line 15 is not valid JSON": ("a.json", json.dumps(ROWS, indent=2)[:-30]),
    "a.txt is not UTF-8": ("a.txt", b"caf\xe9"),
    "a.json is not UTF-8": ("a.json", "{}".encode("utf-16-le")),
    "truncated or damaged gzip.*ended": ("a.jsonl.gz", gzip.compress(lines(ROWS).encode())[:-12]),
    "damaged gzip": ("a.txt.gz", gzip.compress(b"text")[:10] + b"\xff" * 20),
    "table.*JSON Lines": ("a.csv", "prompt,response\na,b\n"),
    "a.tsv.gz is a table": ("a.tsv.gz", gzip.compress(b"a\tb\n")),
    "Parquet": ("a.parquet", b"PAR1\x15\x04\x15\x00"),
    "Arrow": ("a.arrow", b"\xff\xff\xff\xff\x10\x00"),
    "zstd": ("a.jsonl.zst", b"\x28\xb5\x2f\xfd\x04\x58"),
    "xz": ("a.xz", lzma.compress(b"text")),
    "bzip2": ("a.bz2", bz2.compress(b"text")),
    "zip archive": ("a.zip", archive("zip")),
    "tar archive": ("a.tar.gz", archive("tar")),
    "Git LFS pointer": ("a.txt", "version https://git-lfs.github.com/spec/v1\n"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_file_that_gives_nothing_is_refused_with_the_cause(tmp_path, message):
    name, content = REFUSALS[message]
    with pytest.raises(LingEdgeError, match=message):
        read(tmp_path, content, name)


KEYS = st.sampled_from(["text", "messages", "conversations", "data", "prompt", "chosen", "history", "role", "value"])
SCALARS = st.sampled_from([None, 0, True, "", "user", "function_call", "[]", "Human: Hi", "\ud800"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(VALUES)
def test_any_value_is_read_or_counted_and_harms_no_other_row(tmp_path, value):
    documents, skipped = read(tmp_path, f'"One."\n{json.dumps(value)}\n"Two."')
    assert (documents[0], documents[-1]) == ("One.", "Two.")
    assert len(documents) + skipped.count > 2


@pytest.mark.parametrize("name", [pytest.param("a.json", marks=pytest.mark.slow), "a.jsonl"])
def test_values_too_long_to_decode_at_once_are_read_in_parts(tmp_path, name):
    text = (700 * "word " + '"\\🦊\n') * (LONGEST_VALUE // 1300)
    rows = [{"text": text}, {"html": text, "text": "Kept."}, {"prompt": text, "completion": "No."}]
    documents, skipped = read(tmp_path, json.dumps({"count": 3, "mine": rows}) + '\n{"text": "Last."}', name)
    is_whole = "".join(documents[:-2]) == text  # pytest would take minutes to show a difference
    assert is_whole
    assert documents[-2:] == ["Kept.", "Last."]
    assert re.search("1 unusable row.*over 4,194,304 characters", str(skipped))


def test_a_long_array_that_was_cut_short_is_refused(tmp_path):
    with pytest.raises(LingEdgeError, match="line 10001 is not valid JSON"):
        read(tmp_path, "[" + lines([{"text": "word " * 200}] * 10_000, ",\n") + '{"text": "wo', "a.json")


@pytest.mark.parametrize(
    ("name", "opening", "block", "closing"),
    [
        pytest.param("line.txt", "", "word ", "", marks=pytest.mark.slow),
        ("array.json", "[", json.dumps({"text": "word " * 4000}) + ",", '"Last."]'),
        pytest.param("row.jsonl", '{"text": "', "word ", '"}', marks=pytest.mark.slow),
        pytest.param("rows.jsonl", "", lines([{"prompt": "word " * 400, "response": SAY}]), "", marks=pytest.mark.slow),
    ],
    ids=["line", "array", "row", "rows"],
)
def test_memory_does_not_grow_with_the_file(tmp_path, name, opening, block, closing):
    path = tmp_path / f"{name}.gz"
    megabyte = gzip.compress((block * (10**6 // len(block))).encode())
    path.write_bytes(gzip.compress(opening.encode()) + 100 * megabyte + gzip.compress(closing.encode()))
    tracemalloc.start()
    try:
        pieces = calibration_text.read_calibration(path, budget=1000)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(pieces) > 100
    assert peak < 50_000_000


def runs(folder, length=60):
    """Returns every run of characters in what was written for a folder, leaving aside JSON's own syntax."""
    strings = []
    for documents in read_domains(folder).values():
        for document in documents:
            map_strings(document if isinstance(document, str) else [document.messages, document.tools], strings.append)
    texts = (re.sub(r"\s+", " ", text) for text in strings if text)
    return {text[start : start + length] for text in texts for start in range(len(text) - length + 1)}


def test_the_evaluation_text_shares_nothing_with_the_calibration_text():
    in_both = len(runs(passages.DEFAULT_FOLDER) & runs(calibration_text.DEFAULT_FOLDER))
    assert in_both == 0


@pytest.mark.parametrize("folder", [passages.DEFAULT_FOLDER, calibration_text.DEFAULT_FOLDER])
def test_every_row_of_the_default_texts_is_usable(folder):
    [path] = folder.glob("*.jsonl")
    assert len(list(read_documents(path, SkippedRows()))) == path.read_bytes().count(b"\n")
