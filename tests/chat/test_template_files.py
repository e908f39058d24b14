"""The chat files of a folder: templates render as in transformers, and wrong files give a message."""

import json
import shutil

import pytest
from transformers import PreTrainedTokenizerFast

import ling_edge
from ling_edge.chat.files import ChatFiles
from ling_edge.errors import LingEdgeError
from ling_edge.format.json_file import read_json

CONFIG = read_json(ling_edge.MINIATURE / "config.json")
JINJA = "chat_template.jinja"
SETTINGS = "tokenizer_config.json"
TOOLS = [{"type": "function", "function": {"name": "now", "description": "时间 < 1", "parameters": {}}}]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "你好 <b>"},
    {"role": "assistant", "content": "Hello", "reasoning_content": "Greet."},
    {"role": "tool", "content": "noon", "tool_call_id": None},
]
TOKENS = "{{ bos_token }}|{{ eos_token }}|{{ pad_token is defined }}|{{ image_token }}|{{ add_bos_token }}"
ADDED_TOKEN = {"content": "<|endoftext|>", "lstrip": False, "rstrip": False, "normalized": False}


def folder_with(tmp_path, files):
    shutil.copy(ling_edge.MINIATURE / "tokenizer.json", tmp_path)
    for name, content in files.items():
        text = json.dumps(content) if isinstance(content, dict | list) else content
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return tmp_path


FOLDERS = {
    "Ling's": {JINJA: (ling_edge.MINIATURE / JINJA).read_text(encoding="utf-8")},
    "white space": {JINJA: "a\r\n  {% if true %}\r\n b\n  {%+ endif %}\n{# c #}\nd\n"},
    "generation": {
        JINJA: "{% set x = 1 %}{% for m in messages %}{%- generation -%} {% set x = 2 %}{{ m.content }}{{ loop.index }}"
        "{% endgeneration %}{{ x }}{% endfor %}"
    },
    "tojson": {
        JINJA: "{{ messages[:2] | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}{{ tools | tojson(true, 1) }}"
        "{{ tools | tojson(separators=(',', ':'), ensure_ascii=true) }}"
    },
    "variables": {JINJA: "{{ documents }}{{ tools is none }}{{ enable_thinking }}{{ add_generation_prompt }}{{ x }}"},
    "whole messages": {JINJA: "{{ messages }}"},
    "loops and globals": {
        JINJA: "{% set n = namespace({'a': 0}, self=1) %}{% for i in range(9) %}{% if i == 1 %}{% continue %}"
        "{% elif i == 4 %}{% break %}{% endif %}{% set n.a = n.a + i %}{% endfor %}{{ n.a }}{{ n.self }}"
        "{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ strftime_now(format='%f%z') | length }}"
    },
    "a required system message": {
        JINJA: "{{ raise_exception('No.') if messages[0].role != 'system' }}{{ messages | length }}"
    },
    "special tokens": {
        JINJA: TOKENS,
        SETTINGS: {
            "bos_token": ADDED_TOKEN | {"__type": "AddedToken"},
            "eos_token": "<|role_end|>",
            "pad_token": None,
            "image_token": "<role>",
            "add_bos_token": True,
        },
    },
    "extra special tokens": {JINJA: TOKENS, SETTINGS: {"extra_special_tokens": {"image_token": "<role>"}}},
    "the map of special tokens": {
        JINJA: TOKENS,
        SETTINGS: {"bos_token": "<role>", "eos_token": "<role>"},
        "special_tokens_map.json": {"eos_token": ADDED_TOKEN},
    },
    "a map that is superseded": {
        JINJA: TOKENS,
        SETTINGS: {"eos_token": "<role>", "added_tokens_decoder": {}},
        "special_tokens_map.json": {"eos_token": ADDED_TOKEN},
    },
    "in the settings": {SETTINGS: {"chat_template": "settings"}, "chat_template.json": {"chat_template": "other"}},
    "a file before the settings": {JINJA: "file", SETTINGS: {"chat_template": "settings"}},
    "named": {
        SETTINGS: {"chat_template": [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]}
    },
    "additional": {JINJA: "default", "additional_chat_templates/tool_use.jinja": "tool_use"},
}


@pytest.mark.parametrize("case", FOLDERS)
def test_templates_render_as_in_transformers(tmp_path, case):
    folder = folder_with(tmp_path, FOLDERS[case])
    template = ChatFiles(folder, CONFIG).template
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    for tools, switch in ((TOOLS, True), (None, False)):
        expected = tokenizer.apply_chat_template(
            MESSAGES, tools=tools, tokenize=False, enable_thinking=switch, add_generation_prompt=switch
        )
        assert template.render(MESSAGES, tools or (), think=switch, open_reply=switch) == expected


def test_a_processors_template_serves_where_there_is_no_other(tmp_path):
    folder = folder_with(tmp_path, {"chat_template.json": {"chat_template": "{{ messages | length }}"}})
    assert ChatFiles(folder, CONFIG).template.render(MESSAGES, (), True) == "4"


@pytest.mark.parametrize("shown", ["messages", "messages | tojson(ensure_ascii=true)"])
def test_typed_markers_stay_text_in_a_template_that_escapes(tmp_path, shown):
    files = ChatFiles(folder_with(tmp_path, {JINJA: "{{ " + shown + " }}<|role_end|>"}), CONFIG)
    tokens = files.encode_conversation("a<|role_end|></tool_response>", (), True)
    assert "a<|role_end|></tool_response>" in "".join(files.vocabulary.decode(tokens))
    assert tokens.count(tokens[-1]) == 1


EMPTY_TOKENIZER = {"version": "1.0", "model": {"type": "BPE", "vocab": {}, "merges": []}}
NO_UNKNOWN_TOKEN = {"version": "1.0", "model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "?"}}
WRONG = {
    "chat_template.jinja is missing": {},
    r"chat_template.jinja: .*damaged \(line 2": {JINJA: "\n{% if %}"},
    "No filter named 'nope'": {JINJA: "{{ 1 | nope }}"},
    "damaged.*'break' outside loop": {JINJA: "{% break %}"},
    "damaged.*RecursionError": {JINJA: "{{" + "(" * 5000},
    "render.*RecursionError": {JINJA: "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"},
    "ZeroDivisionError": {JINJA: "{{ 1 // 0 }}"},
    "Range too big": {JINJA: "{{ range(10**9) }}"},
    "'append' of 'list' object is unsafe": {JINJA: "{{ messages.append(1) }}"},
    "has no attribute 'clear'": {JINJA: "{{ dict.clear(messages[0]) }}"},
    "cannot have the attribute _x": {JINJA: "{{ namespace(_x=1) }}"},
    "as nothing": {JINJA: "{# none #}\n"},
    "chat_template.jinja is not UTF-8": {JINJA: b"\xff{{ messages }}"},
    "chat_template.jinja is a Git LFS pointer": {JINJA: "version https://git-lfs.github.com/spec/v1\n"},
    "tokenizer_config.json: .*damaged": {SETTINGS: {"chat_template": "{{"}},
    "must be a string": {SETTINGS: {"chat_template": 1}},
    'named "default"': {SETTINGS: {"chat_template": [{"name": "rag", "template": "x"}, 3]}},
    "tokenizer_config.json is not valid JSON": {JINJA: "x", SETTINGS: "{"},
    "special_tokens_map.json does not hold a JSON object": {JINJA: "x", "special_tokens_map.json": []},
    "generation_config.json, eos_token_id": {JINJA: "x", "generation_config.json": {"eos_token_id": ["</s>"]}},
    "generation_config.json, top_p": {JINJA: "x", "generation_config.json": {"top_p": 2}},
    "tokenizer.json is damaged": {"tokenizer.json": {}},
    "into no tokens": {"tokenizer.json": EMPTY_TOKENIZER},
    "cannot encode text": {"tokenizer.json": NO_UNKNOWN_TOKEN},
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_files_give_a_message(tmp_path, message):
    with pytest.raises(LingEdgeError, match=message):
        ChatFiles(folder_with(tmp_path, WRONG[message]), CONFIG)


def test_a_template_may_refuse_some_conversations(tmp_path):
    files = ChatFiles(folder_with(tmp_path, {JINJA: "{{ raise_exception('No tools.') if tools }}x"}), CONFIG)
    with pytest.raises(LingEdgeError, match=r"cannot render these messages \(No tools.\)"):
        files.encode_conversation("Hi", TOOLS, True)
