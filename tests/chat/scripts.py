"""Scripted replies, fed straight to the parser and the guide with the miniature's tokenizer."""

import json
import re
from dataclasses import replace

import ling_edge
from ling_edge.chat.files import ChatFiles
from ling_edge.chat.grammars.compiler import Grammars
from ling_edge.chat.grammars.guide import prepare_guides
from ling_edge.chat.parsing.form import reply_form
from ling_edge.chat.parsing.parser import ReplyParser
from ling_edge.chat.parsing.tags import Tag
from ling_edge.chat.reply import Reply, ReplyStream, chat_events
from ling_edge.chat.settings import ChatSettings

CONFIG = json.loads((ling_edge.MINIATURE / "config.json").read_text())
FILES = ChatFiles(ling_edge.MINIATURE, CONFIG)
GRAMMARS = Grammars(FILES, CONFIG["vocab_size"])
ANY_TAG = re.compile(f"({'|'.join(map(re.escape, Tag))})")
STOP = GRAMMARS.masks.tags[Tag.TURN_END]
_BYTE_TOKENS = {GRAMMARS.masks.spellings[token]: token for token in range(256)}


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TEXT = {"type": "string"}
RUN = tool("run", {"properties": {"code": TEXT, "count": {"type": "integer"}}, "required": ["code"]})
CLOCK = tool("clock", {"properties": {}, "additionalProperties": False})
TOOLS = [RUN, CLOCK]


def call(name="run", **arguments):
    pairs = (f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}\n{''.join(pairs)}\n</tool_call>"


def encode(script, bytewise=False):
    """A `|` after a `<` cuts the tag, so that it is spelt in ordinary tokens: `<|/think>`, `<||role_end|>`."""
    tokens = []
    for part in ANY_TAG.split(script):
        if part in Tag:
            tokens.append(GRAMMARS.masks.tags[part])
        elif bytewise or "<|" in part:
            tokens += [_BYTE_TOKENS[bytes([byte])] for byte in part.replace("<|", "<").encode()]
        else:
            tokens += FILES.vocabulary.encode(part)
    return tokens


def form_of(tools=TOOLS, begun="", **settings):
    return replace(reply_form(ChatSettings(tools=tools, **settings)), begun=encode(begun))


def parse(script, cut_off=False, stop=(), **settings):
    """Returns the reply to a text or a list of tokens, with its `events`, its `finish` and its `calls`."""
    tokens = encode(script) if isinstance(script, str) else script
    reply = Reply()
    reply.usage.finish = "length" if cut_off else "stop"
    parser = ReplyParser(FILES.vocabulary.tokenizer, form_of(**settings), stop)
    events = chat_events(parser, (token for token in tokens), reply, lambda written: None)
    reply.events = list(ReplyStream(reply, events).events())
    reply.finish = reply.events[-1].reason
    reply.calls = [(each["function"]["name"], each["function"]["arguments"]) for each in reply.tool_calls]
    return reply


def new_guide(**settings):
    form = form_of(**settings)
    return prepare_guides(GRAMMARS, form)(form)


def allows(guide, token):
    forbidden = guide.forbidden()
    return forbidden is None or not forbidden[token]
