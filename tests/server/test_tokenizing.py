"""/tokenize and /detokenize, in llama.cpp's form and in vLLM's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.server.harness import user

TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


def post(client, path, **body):
    return client.raw.post(path, json=body).raise_for_status().json()


@given(st.lists(st.sampled_from(["Hello", " ", "\n", "é", "世界", "🙂", "<|role_end|>", "<think>", "12"])).map("".join))
def test_text_comes_back_from_its_tokens_and_from_its_pieces(client, model, text):
    tokens = post(client, "/tokenize", content=text)["tokens"]
    assert tokens == model.encode(text)
    assert post(client, "/detokenize", tokens=tokens) == {"content": text, "prompt": text}
    entries = post(client, "/tokenize", content=text, with_pieces=True)["tokens"]
    assert [entry["id"] for entry in entries] == tokens
    pieces = [entry["piece"] for entry in entries]
    assert b"".join(piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces) == text.encode()


def test_markers_may_be_read_as_text(client, model):
    marker = "<|role_end|>"
    answer = post(client, "/tokenize", prompt=marker, add_special_tokens=True, return_token_strs=True)
    assert answer == {
        "tokens": model.encode(marker),
        "count": 1,
        "max_model_len": model.context,
        "token_strs": [marker],
    }
    spelt = post(client, "/tokenize", content=marker, parse_special=False)["tokens"]
    assert len(spelt) > 1
    assert post(client, "/detokenize", tokens=spelt)["content"] == marker


@pytest.mark.parametrize("fields", [{}, {"tools": [TOOL]}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_a_conversation_has_the_tokens_that_the_model_reads(client, engine, fields):
    engine.script = []
    post(client, "/v1/chat/completions", messages=user("Hi"), **fields)
    prompt, _ = engine.calls[0]
    assert post(client, "/tokenize", messages=user("Hi"), **fields)["tokens"] == prompt


def test_the_context_is_no_limit(client, model):
    assert post(client, "/tokenize", messages=user("a1" * model.context))["count"] > model.context


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {}),
        ("/tokenize", {"content": 5}),
        ("/tokenize", {"prompt": "a", "messages": user("a")}),
        ("/detokenize", {}),
        ("/detokenize", {"tokens": [-1]}),
        ("/detokenize", {"tokens": [2**70]}),
        ("/detokenize", {"tokens": ["a"]}),
    ],
)
def test_bad_input_is_refused(client, path, body):
    assert client.raw.post(path, json=body).status_code == 400
